#include "drivers/soft/memory/region_cache.h"

#include <stdlib.h>

/* A program that goes through many regions would otherwise pay for a replacement with each message. */
enum { MISSES_PER_REPLACEMENT = 32 };

/* So many queue pairs get a set with their first message. Further ones must be busy first. */
enum { READY_SETS = 64 };

static struct region_set empty_set;
static atomic_uint sets;

void region_cache_init(struct region_cache *cache, struct progress_source *source)
{
	*cache = (struct region_cache){.set = &empty_set, .source = source};
}

static bool earns_set(struct region_cache *cache)
{
	if (cache->set != &empty_set)
		return true;
	if (sets >= READY_SETS && ++cache->misses % MISSES_PER_REPLACEMENT)
		return false;

	struct region_set *set = calloc(1, sizeof *set);

	if (!set)
		return false;
	cache->set = set;
	sets++;
	return true;
}

static struct cached_region *region_of(struct cache_entry *entry)
{
	return &entry->cache->set->regions[entry - entry->cache->set->entries];
}

static void release(struct cache_entry *entry)
{
	if (!entry || !entry->key)
		return;

	struct link *link = entry->cache->source->link;

	if (entry->granted)
		link->ops->revoke(link, region_of(entry)->stag);
	lock_take(&entry->key->cached_lock);
	list_remove(&entry->node);
	lock_release(&entry->key->cached_lock);
	entry->key = NULL;
	*region_of(entry) = (struct cached_region){0};
}

/* A key's entry, or an unused one for NULL, or NULL. */
static struct cache_entry *entry_of(struct region_cache *cache, const struct key *key)
{
	for (size_t i = 0; i < CACHED_REGIONS; i++)
		if (cache->set->entries[i].key == key)
			return &cache->set->entries[i];
	return NULL;
}

/* The key is pinned, so whoever revokes it will find the entry. */
static struct cache_entry *enter(struct region_cache *cache, struct key *key)
{
	struct cache_entry *entry = entry_of(cache, NULL);

	assert(progress_is_mine(cache->source) && key->pins);
	if (!entry)
		entry = &cache->set->entries[cache->next++ % CACHED_REGIONS];
	release(entry);
	*entry = (struct cache_entry){.key = key, .cache = cache};
	*region_of(entry) = (struct cached_region){key->stag, key->view};
	lock_take(&key->cached_lock);
	list_append(&key->cached, &entry->node);
	lock_release(&key->cached_lock);
	return entry;
}

static bool is_ordinary(const struct key *key)
{
	return key->kind == KEY_REGION && !key->guarded;
}

COLD static const struct cached_region *miss(struct region_cache *cache, uint32_t stag)
{
	if (!earns_set(cache) || (!entry_of(cache, NULL) && ++cache->misses % MISSES_PER_REPLACEMENT))
		return NULL;

	struct key *key = key_pin_unchecked(stag);
	const struct cached_region *region =
		key && is_ordinary(key) ? region_of(enter(cache, key)) : NULL;

	if (key)
		key_unpin(key);
	return region;
}

const struct cached_region *region_cache_find(struct region_cache *cache, uint32_t stag)
{
	for (size_t i = 0; i < CACHED_REGIONS; i++)
		if (cache->set->regions[i].stag == stag)
			return &cache->set->regions[i];
	return miss(cache, stag);
}

void region_cache_grant(struct region_cache *cache, struct key *key, uint32_t rights)
{
	struct link *link = cache->source->link;
	struct cache_entry *entry = entry_of(cache, key);

	if (!is_ordinary(key) || (entry && entry->granted) || !earns_set(cache))
		return;
	(entry ? entry : enter(cache, key))->granted = true;
	rights &= key->view.access;
	link->ops->grant(link, &(struct link_grant){
				       .stag = key->stag,
				       .readable = rights & ROI_ACCESS_REMOTE_READ,
				       .writable = rights & ROI_ACCESS_REMOTE_WRITE,
				       .offset = key->view.iova,
				       .length = key->view.length,
				       .memory = key->view.memory,
			       });
}

void region_cache_clear(struct region_cache *cache)
{
	if (cache->set == &empty_set)
		return;
	for (size_t i = 0; i < CACHED_REGIONS; i++)
		release(&cache->set->entries[i]);
	free(cache->set);
	cache->set = &empty_set;
	sets--;
}

/* With a reference to its source. */
static struct region_cache *first_cache_with(struct key *key)
{
	lock_take(&key->cached_lock);

	struct cache_entry *entry = LIST_FIRST_OF(&key->cached, struct cache_entry, node);
	struct region_cache *cache = entry ? entry->cache : NULL;

	if (cache)
		actor_ref(&cache->source->actor);
	lock_release(&key->cached_lock);
	return cache;
}

void region_caches_forget(struct key *key)
{
	for (struct region_cache *cache; (cache = first_cache_with(key));) {
		progress_lock(cache->source);
		release(entry_of(cache, key));
		progress_unlock(cache->source);
		actor_unref(&cache->source->actor);
	}
}

/* Under the list's lock. False if the key is in no cache. A source keeps its link for as long as it is
 * in the key's list. */
static bool spoil_entries(struct key *key)
{
	bool is_cached = key->guarded && !list_is_empty(&key->cached);

	for (struct list *node = key->cached.next; is_cached && node != &key->cached;
	     node = node->next) {
		struct cache_entry *entry = CONTAINER_OF(node, struct cache_entry, node);
		struct link *link = entry->cache->source->link;

		/* No domain has that address. */
		__atomic_store_n(&region_of(entry)->view.pd, (const roi_pd *)entry, __ATOMIC_SEQ_CST);
		if (link->ops->revoke)
			link->ops->revoke(link, region_of(entry)->stag);
	}
	return is_cached;
}

static bool may_be_in_use(struct key *key)
{
	bool in_use = false;

	if (!lock_try(&key->cached_lock))
		return true;
	LIST_EACH(node, &key->cached) {
		struct cache_entry *entry = CONTAINER_OF(node, struct cache_entry, node);

		in_use |= entry->cache->in_use == region_of(entry)->stag;
	}
	lock_release(&key->cached_lock);
	return in_use;
}

bool region_caches_evict(struct key *key, bool is_patient)
{
	if (!lock_take_unless_tired(&key->cached_lock, is_patient))
		return false;

	bool is_cached = spoil_entries(key), waits = true;

	lock_release(&key->cached_lock);
	if (!is_cached)
		return true;
	fence_other_threads();
	for (unsigned rounds = 0; waits && may_be_in_use(key);)
		waits = back_off_unless_tired(&rounds, is_patient);
	return waits;
}
