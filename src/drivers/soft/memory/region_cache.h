/* The few regions that a connected queue pair has lately used. It uses them under its own lock with no
 * pin, which saves two atomic instructions a message, and it may grant them to a peer on this host,
 * which then copies by itself while this end is not polling.
 *
 * Only ordinary regions are cached. They are revoked only by calls that hold no queue pair's lock, so
 * revoking can take the lock of each queue pair that has one. */
#pragma once

#include "drivers/soft/memory/key.h"
#include "drivers/soft/progress/progress.h"

enum { CACHED_REGIONS = 4 };

/* Only an eviction changes it while it is cached. */
struct cached_region {
	uint32_t stag; /* 0 when unused */
	struct key_view view;
};

struct region_set {
	struct cached_region regions[CACHED_REGIONS];

	/* For each region, what the data path does not need. */
	struct cache_entry {
		struct key *key; /* NULL when unused */
		bool granted;
		struct region_cache *cache;
		struct list node; /* in its key's list, under the key's `cached_lock` */
	} entries[CACHED_REGIONS];
};

struct region_cache {
	struct region_set *set; /* one that is always empty, until it has earned its own */
	struct progress_source *source;
	_Atomic uint32_t in_use; /* the STag whose memory is being touched, or 0 */
	uint8_t misses, next;	 /* to be replaced */
};

void region_cache_init(struct region_cache *cache, struct progress_source *source);

/* All but the last two are called with the source's lock held, and while it has a link. */

/* The region, if it is cached or worth caching from now on, or NULL. */
const struct cached_region *region_cache_find(struct region_cache *cache, uint32_t stag);

static inline void region_cache_finish(struct region_cache *cache)
{
	atomic_store_explicit(&cache->in_use, 0, memory_order_release);
}

/* The memory for an access through a cached region. NULL says nothing of the access: pin the key. The
 * pointer lasts until region_cache_finish(), or the next call here. */
ALWAYS_INLINE uint8_t *region_cache_memory(struct region_cache *cache, const roi_pd *pd, uint32_t right,
					   const roi_sge *sge)
{
	const struct cached_region *region = cache->set->regions;

	/* region_caches_evict() supplies the fence. */
	atomic_store_explicit(&cache->in_use, sge->key, memory_order_release);
	atomic_signal_fence(memory_order_seq_cst);
	if (region->stag != sge->key && (++region)->stag != sge->key)
		region = region_cache_find(cache, sge->key);
	if (LIKELY(region && !view_check(&region->view, pd, right, sge->address, sge->length)))
		return view_memory(&region->view, sge->address);
	region_cache_finish(cache);
	return NULL;
}

/* Whether a cached region allows the access, and has been granted if `wants_grant`. */
static inline bool region_cache_allows(struct region_cache *cache, const roi_pd *pd, uint32_t right,
				       const roi_sge *sge, bool wants_grant)
{
	if (!region_cache_memory(cache, pd, right, sge))
		return false;
	region_cache_finish(cache);
	for (size_t i = 0; wants_grant && i < CACHED_REGIONS; i++)
		wants_grant =
			cache->set->regions[i].stag != sge->key || !cache->set->entries[i].granted;
	return !wants_grant;
}

/* The peer has just used this pinned key rightly, through a queue pair that allows `rights`. */
void region_cache_grant(struct region_cache *cache, struct key *key, uint32_t rights);

void region_cache_clear(struct region_cache *cache);

/* After key_revoke(), with no lock held. */
void region_caches_forget(struct key *key);

/* Once the key is guarded and drained: ends the accesses that go past its pins. It takes no source's
 * lock, so any may be held. False if it gave up waiting. */
bool region_caches_evict(struct key *key, bool is_patient);
