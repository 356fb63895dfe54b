#include "drivers/soft/memory/region_cache.h"

#include "drivers/soft/queues/qp.h"

/* A program that goes through many regions would otherwise pay for a replacement with each message. */
enum { MISSES_PER_REPLACEMENT = 32 };

static void release(struct qp *qp, size_t place)
{
	struct hold *hold = &qp->holds.entries[place];
	struct link *link = qp->progress.link;
	struct key *key = hold->key;

	if (!key)
		return;
	if (hold->granted)
		link->ops->revoke(link, qp->holds.keys[place].name);
	lock_take(&key->cached_lock);
	list_remove(&hold->node);
	lock_release(&key->cached_lock);
	hold->key = NULL;
	qp->holds.keys[place] = (struct held_key){0};
}

/* The place of a key, or of an unused entry for NULL, or CACHED_REGIONS. */
static size_t place_of(const struct holds *holds, const struct key *key)
{
	size_t place = 0;

	while (place < CACHED_REGIONS && holds->entries[place].key != key)
		place++;
	return place;
}

/* The key is pinned, so whoever revokes it will find the hold. */
static size_t take(struct qp *qp, struct key *key)
{
	struct holds *holds = &qp->holds;
	size_t place = place_of(holds, NULL);

	if (place == CACHED_REGIONS)
		place = holds->next++ % CACHED_REGIONS;
	release(qp, place);
	holds->entries[place] = (struct hold){.key = key, .qp = qp};
	holds->keys[place] =
		(struct held_key){key->stag, key->access, key->pd, key->iova, key->length, key->memory};
	lock_take(&key->cached_lock);
	list_append(&key->holds, &holds->entries[place].node);
	lock_release(&key->cached_lock);
	return place;
}

static bool is_ordinary(const struct key *key)
{
	return key->kind == KEY_REGION && !key->guarded;
}

COLD static const struct held_key *miss(struct holds *holds, uint32_t name)
{
	if (place_of(holds, NULL) == CACHED_REGIONS && ++holds->misses % MISSES_PER_REPLACEMENT)
		return NULL;

	struct key *key = key_pin_unchecked(name);
	const struct held_key *held = NULL;

	if (key && is_ordinary(key))
		held = &holds->keys[take(CONTAINER_OF(holds, struct qp, holds), key)];
	if (key)
		key_unpin(key);
	return held;
}

const struct held_key *region_cache_find(struct holds *holds, uint32_t name)
{
	for (size_t place = 0; place < CACHED_REGIONS; place++)
		if (holds->keys[place].name == name)
			return &holds->keys[place];
	return miss(holds, name);
}

void region_cache_grant(struct qp *qp, struct key *key)
{
	struct link *link = qp->progress.link;
	uint32_t rights = key->access & qp->params.access;

	if (!is_ordinary(key) || qp->attr.type != ROI_QP_RC)
		return;

	size_t place = place_of(&qp->holds, key);
	struct hold *hold = &qp->holds.entries[place < CACHED_REGIONS ? place : take(qp, key)];

	if (hold->granted)
		return;
	hold->granted = true;
	link->ops->grant(link, &(struct link_grant){
				       .stag = key->stag,
				       .readable = rights & ROI_ACCESS_REMOTE_READ,
				       .writable = rights & ROI_ACCESS_REMOTE_WRITE,
				       .offset = key->iova,
				       .length = key->length,
				       .memory = key->memory,
			       });
}

void region_cache_clear(struct qp *qp)
{
	for (size_t place = 0; place < CACHED_REGIONS; place++)
		release(qp, place);
}

static struct qp *first_holder(struct key *key)
{
	lock_take(&key->cached_lock);

	struct hold *hold = LIST_FIRST_OF(&key->holds, struct hold, node);
	struct qp *qp = hold ? hold->qp : NULL;

	if (qp)
		actor_ref(&qp->progress.actor);
	lock_release(&key->cached_lock);
	return qp;
}

void region_caches_forget(struct key *key)
{
	for (struct qp *qp; (qp = first_holder(key));) {
		lock_take(&qp->progress.lock);

		size_t place = place_of(&qp->holds, key);

		if (place < CACHED_REGIONS)
			release(qp, place);
		lock_release(&qp->progress.lock);
		actor_unref(&qp->progress.actor);
	}
}

static struct held_key *held_by(struct hold *hold)
{
	return &hold->qp->holds.keys[hold - hold->qp->holds.entries];
}

/* False if nothing holds the key. A queue pair keeps its link for as long as it is in the list. */
static bool spoil_holds(struct key *key)
{
	lock_take(&key->cached_lock);

	bool is_held = key->guarded && !list_is_empty(&key->holds);

	for (struct list *node = key->holds.next; is_held && node != &key->holds; node = node->next) {
		struct hold *hold = CONTAINER_OF(node, struct hold, node);
		struct link *link = hold->qp->progress.link;

		held_by(hold)->pd = NULL;
		if (link->ops->revoke)
			link->ops->revoke(link, held_by(hold)->name);
	}
	lock_release(&key->cached_lock);
	return is_held;
}

static bool is_in_use(struct key *key)
{
	bool in_use = false;

	lock_take(&key->cached_lock);
	LIST_EACH(node, &key->holds) {
		struct hold *hold = CONTAINER_OF(node, struct hold, node);

		in_use |= hold->qp->holds.in_use == held_by(hold)->name;
	}
	lock_release(&key->cached_lock);
	return in_use;
}

bool region_caches_evict(struct key *key, bool may_give_up)
{
	bool waits = true;

	if (!spoil_holds(key))
		return true;
	fence_other_threads();
	for (unsigned rounds = 0; waits && is_in_use(key);)
		waits = back_off_unless_tired(&rounds, may_give_up);
	return waits;
}
