#include "drivers/soft/memory/key.h"

#include "base/pool.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/device/capacity.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
	FIRST_SLOTS = 256,
	MOST_SLOTS = 1 << (32 - KEY_TAG_BITS),
	RANDOM_BATCH = 64,
};

struct table {
	struct table *older; /* kept, since a reader may still be in it */
	uint32_t mask;
	_Atomic(struct key *) slots[];
};

static struct table empty_table;
static _Atomic(struct table *) table;
static struct pool pools[MAX_KEY_POOL / POOL_SLOTS];
static uint32_t pool_size;

static struct {
	pthread_mutex_t mutex;
	uint32_t count;
	struct key *free;
	uint32_t random[RANDOM_BATCH];
	unsigned random_left;
} keys;

void keys_start(void)
{
	memset(&keys, 0, sizeof keys);
	pthread_mutex_init(&keys.mutex, NULL);
	table = &empty_table;
	pool_size = settings()->key_pool;
	for (uint32_t first = 0; first < pool_size; first += POOL_SLOTS)
		pools[first / POOL_SLOTS] = (struct pool){0};
}

static _Atomic(struct key *) *slot_of(struct table *in, uint32_t stag)
{
	return &in->slots[(stag >> KEY_TAG_BITS) & in->mask];
}

static struct key *look_up(uint32_t stag)
{
	struct table *current = atomic_load_explicit(&table, memory_order_acquire);

	return current->mask ? atomic_load_explicit(slot_of(current, stag), memory_order_acquire)
			     : NULL;
}

/* Names that differ in their low bits still differ with one bit more, so doubling cannot collide. */
static bool make_room(void)
{
	struct table *old = table;
	uint32_t old_slots = old->mask ? old->mask + 1 : 0, slots = MAX(2 * old_slots, FIRST_SLOTS);

	if (keys.count < old_slots / 2)
		return true;

	struct table *grown =
		slots <= MOST_SLOTS ? calloc(1, sizeof *grown + slots * sizeof grown->slots[0]) : NULL;

	if (!grown)
		return false;
	grown->older = old;
	grown->mask = slots - 1;
	for (uint32_t i = 0; i < old_slots; i++) {
		struct key *key = old->slots[i];

		if (key)
			atomic_store_explicit(slot_of(grown, key->stag), key, memory_order_relaxed);
	}
	table = grown;
	return true;
}

/* RFC 5040, 8.1.1, item 8. No tag may make a key 0 or all ones, which programs use for "none". */
static uint32_t draw_stag(void)
{
	for (;;) {
		if (!keys.random_left) {
			random_fill(keys.random, sizeof keys.random);
			keys.random_left = RANDOM_BATCH;
		}

		uint32_t stag = keys.random[--keys.random_left], index = stag >> KEY_TAG_BITS;

		if (index && index != MOST_SLOTS - 1 && !look_up(stag))
			return stag;
	}
}

static struct key *new_key(void)
{
	struct key *key = calloc(1, sizeof *key);

	if (key)
		list_init(&key->cached);
	return key;
}

static struct key *enter_key(void)
{
	struct key *key = NULL;

	pthread_mutex_lock(&keys.mutex);
	if (make_room())
		key = keys.free ? keys.free : new_key();
	if (key) {
		keys.free = key == keys.free ? key->next_free : keys.free;
		keys.count++;
		key->stag = draw_stag();
		*slot_of(table, key->stag) = key;
	}
	pthread_mutex_unlock(&keys.mutex);
	return key;
}

static struct key *assign(struct key *key, enum key_kind kind, const roi_pd *pd)
{
	if (key) {
		key->view.pd = pd;
		key->kind = kind;
	}
	return key;
}

struct key *key_create(enum key_kind kind, const roi_pd *pd)
{
	return assign(enter_key(), kind, pd);
}

struct key *key_create_pooled(enum key_kind kind, const roi_pd *pd)
{
	struct key *key = NULL;

	for (uint32_t first = 0; !key && first < pool_size; first += POOL_SLOTS)
		key = pool_take(&pools[first / POOL_SLOTS]);
	return assign(key, kind, pd);
}

static void fill(struct pool *pool, uint32_t slots)
{
	for (size_t i = 0; i < slots && pool->at_most < slots; i++) {
		struct key *key = pool_slot_is_free(pool, i) ? enter_key() : NULL;

		if (key && !pool_put(pool, i, key))
			key_destroy(key);
	}
}

void keys_fill_pool(void)
{
	for (uint32_t first = 0; first < pool_size; first += POOL_SLOTS)
		fill(&pools[first / POOL_SLOTS], MIN(pool_size - first, (uint32_t)POOL_SLOTS));
}

void key_destroy(struct key *key)
{
	lock_take(&key->lock);
	key->kind = KEY_FREE;
	lock_release(&key->lock);

	pthread_mutex_lock(&keys.mutex);
	*slot_of(table, key->stag) = NULL;
	keys.count--;
	key->next_free = keys.free;
	keys.free = key;
	pthread_mutex_unlock(&keys.mutex);
}

struct key *key_find_locked(uint32_t stag)
{
	struct key *key = look_up(stag);

	if (!key)
		return NULL;
	lock_take(&key->lock);
	if (key->kind != KEY_FREE && (key->stag ^ stag) >> KEY_TAG_BITS == 0)
		return key;
	lock_release(&key->lock);
	return NULL;
}

void key_publish(struct key *key, uint32_t stag)
{
	key->stag = stag;
	key->valid = stag;
}

void key_revoke(struct key *key)
{
	key->valid = 0;
	for (unsigned rounds = 0; key->pins;)
		back_off(&rounds);
}

bool key_drain(struct key *key, bool is_patient)
{
	bool waits = true;

	key->drainers++;
	for (unsigned rounds = 0; waits && key->pins;)
		waits = back_off_unless_tired(&rounds, is_patient);
	key->drainers--;
	return waits;
}

struct key *key_pin_unchecked(uint32_t stag)
{
	struct key *key = look_up(stag);

	if (!key || !stag || atomic_load_explicit(&key->valid, memory_order_relaxed) != stag)
		return NULL;
	key->pins++;
	if (UNLIKELY(key->valid != stag)) {
		key->pins--;
		return NULL;
	}
	if (UNLIKELY(key->region))
		key->region->pins++;
	return key;
}

struct key *key_pin_next(uint32_t *slot)
{
	struct table *current = table;

	while (current->mask && *slot <= current->mask) {
		struct key *key = current->slots[(*slot)++];

		if (key && (key = key_pin_unchecked(key->valid)))
			return key;
	}
	return NULL;
}

static void note_stream(struct key *key, uint64_t qp_serial)
{
	uint64_t known = 0;

	if (key->stream != qp_serial &&
	    !atomic_compare_exchange_strong(&key->stream, &known, qp_serial))
		key->stream = KEY_MANY_STREAMS;
}

static inline enum refusal check(const struct key *key, const struct key_scope *scope, uint32_t right,
				 uint64_t address, uint64_t length)
{
	if (key->region && !(right & REMOTE_RIGHTS))
		return REFUSAL_BAD_KEY;
	if (key->qp_serial && key->qp_serial != scope->qp_serial)
		return REFUSAL_WRONG_SCOPE;
	return view_check(&key->view, scope->pd, right, address, length);
}

enum refusal key_pin(uint32_t stag, const struct key_scope *scope, uint32_t right, uint64_t address,
		     uint64_t length, struct key **key)
{
	*key = key_pin_unchecked(stag);
	if (!*key)
		return REFUSAL_BAD_KEY;

	enum refusal refusal = check(*key, scope, right, address, length);

	if (refusal)
		key_unpin(*key);
	else if (UNLIKELY((*key)->kind == KEY_FAST_REGION) && (right & REMOTE_RIGHTS))
		note_stream(*key, scope->qp_serial);
	return refusal;
}

/* Of the lowest. */
static const char *right_name(uint32_t rights)
{
	switch (rights & -rights) {
	case ROI_ACCESS_LOCAL_WRITE:
		return "local write";
	case ROI_ACCESS_REMOTE_WRITE:
		return "remote write";
	case ROI_ACCESS_REMOTE_READ:
		return "remote read";
	case ROI_ACCESS_REMOTE_ATOMIC:
		return "remote atomic";
	case ROI_ACCESS_FLUSH_GLOBAL:
		return "global flush";
	case ROI_ACCESS_FLUSH_PERSISTENT:
		return "persistent flush";
	default:
		return "window bind";
	}
}

static void explain_bounds(char *text, size_t size, const struct key *key, uint64_t address,
			   uint64_t length)
{
	bool before = address < key->view.iova;
	uint64_t excess = before ? key->view.iova - address
				 : address - key->view.iova + length - key->view.length;

	if (excess > length) {
		stack_format(text, size,
			     "%" PRIu64 " bytes at %#" PRIx64 " lie outside key %#x (%" PRIu64
			     " bytes at %#" PRIx64 ")",
			     length, address, key->stag, key->view.length, key->view.iova);
		return;
	}
	stack_format(text, size,
		     "%" PRIu64 " bytes at %#" PRIx64 " %s %" PRIu64 " byte%s %s key %#x (%" PRIu64
		     " bytes at %#" PRIx64 ")",
		     length, address, before ? "start" : "run", excess, excess == 1 ? "" : "s",
		     before ? "before the start of" : "past the end of", key->stag, key->view.length,
		     key->view.iova);
}

static const char *why_unreached(struct key *key, uint64_t address, uint64_t length)
{
	const struct pages *pages = &key_owner(key)->pages;

	if (key->on_demand)
		return "are not mapped for this access";
	if (pages->key && pages_are_lost(pages, view_memory(&key->view, address), length))
		return "were unmapped or freed while they were registered";
	return "cannot be reached: their pages are protected against this access, cut from their file, "
	       "or gone";
}

void key_explain(char *text, size_t size, uint32_t stag, const struct key_scope *scope, uint32_t right,
		 uint64_t address, uint64_t length)
{
	struct key *key = key_pin_unchecked(stag);

	if (!key) {
		stack_format(text, size, "key %#x is not registered, or has been revoked", stag);
		return;
	}
	switch (check(key, scope, right, address, length)) {
	case REFUSAL_BAD_KEY:
		stack_format(text, size, "key %#x is a window's, and so is not a local key", stag);
		break;
	case REFUSAL_WRONG_SCOPE:
		stack_format(text, size, "key %#x belongs to another %s", stag,
			     key->view.pd == scope->pd ? "queue pair" : "protection domain");
		break;
	case REFUSAL_NO_RIGHT:
		stack_format(text, size, "key %#x lacks the %s right", stag,
			     right_name(right & ~key->view.access));
		break;
	case REFUSAL_WRAP:
		stack_format(text, size, "%" PRIu64 " bytes at %#" PRIx64 " wrap past the last address",
			     length, address);
		break;
	case REFUSAL_BOUNDS:
		explain_bounds(text, size, key, address, length);
		break;
	default:
		stack_format(text, size, "%" PRIu64 " bytes at %#" PRIx64 " under key %#x %s", length,
			     address, stag, why_unreached(key, address, length));
	}
	key_unpin(key);
}
