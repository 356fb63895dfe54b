/* The few regions that a connected queue pair holds on to. It uses them under its own lock with no pin,
 * which saves two atomic instructions a message, and it may grant them to a peer on this host, which
 * then copies by itself while this end is not polling.
 *
 * Only ordinary regions are held. They are revoked only by calls that hold no queue pair's lock, so
 * revoking can take the lock of each queue pair that holds one. */
#ifndef ROI_SOFT_REGION_CACHE_H
#define ROI_SOFT_REGION_CACHE_H

#include "drivers/soft/memory/key.h"

enum { CACHED_REGIONS = 4 };

struct qp;

struct hold {
	struct key *key; /* NULL when unused */
	bool granted;
	struct qp *qp;
	struct list node; /* in its key's list, under the key's `cached_lock` */
};

/* What an access is checked against. Only an eviction changes it while the key is held. */
struct held_key {
	uint32_t name, access;	  /* 0 when unused */
	const roi_pd *_Atomic pd; /* NULL once it is evicted */
	uint64_t iova, length;
	uint8_t *memory;
};

struct holds {
	struct held_key keys[CACHED_REGIONS];
	_Atomic uint32_t in_use; /* the key whose memory is being touched, or 0 */
	unsigned misses, next;	 /* to be replaced */
	struct hold entries[CACHED_REGIONS];
};

/* All but the last two are called with the queue pair's lock held, and while it has a link. */

/* The key, if it is held or worth holding from now on, or NULL. */
const struct held_key *region_cache_find(struct holds *holds, uint32_t name);

static inline void region_cache_finish(struct holds *holds)
{
	atomic_store_explicit(&holds->in_use, 0, memory_order_release);
}

/* The memory for an access through a key that is held. NULL says nothing of the access: pin the key.
 * The pointer lasts until region_cache_finish(), or the next call here. */
ALWAYS_INLINE uint8_t *region_cache_memory(const struct key_scope *scope, uint32_t right,
					   const roi_sge *sge)
{
	const struct held_key *key = scope->holds->keys;

	/* region_caches_evict() supplies the fence. */
	atomic_store_explicit(&scope->holds->in_use, sge->key, memory_order_release);
	atomic_signal_fence(memory_order_seq_cst);
	if (key->name != sge->key && (++key)->name != sge->key)
		key = region_cache_find(scope->holds, sge->key);
	if (UNLIKELY(!key || atomic_load_explicit(&key->pd, memory_order_relaxed) != scope->pd ||
		     (key->access & right) != right ||
		     !range_covers(key->iova, key->length, sge->address, sge->length))) {
		region_cache_finish(scope->holds);
		return NULL;
	}
	return key->memory + (sge->address - key->iova);
}

/* The peer has just used this pinned key rightly. */
void region_cache_grant(struct qp *qp, struct key *key);

void region_cache_clear(struct qp *qp);

/* After key_revoke(), with no lock held. */
void region_caches_forget(struct key *key);

/* Once the key is guarded and drained: ends the accesses that go past its pins. It takes no queue
 * pair's lock, so any may be held. False if it gave up waiting. */
bool region_caches_evict(struct key *key, bool may_give_up);

#endif
