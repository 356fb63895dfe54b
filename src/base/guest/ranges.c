/* The tree is a treap, ordered by start, in which each node knows the last end below it. This file is
 * never instrumented: see call_handler. */
#include "base/guest/ranges.h"

#include "base/guest/intercept.h"

#include <sys/syscall.h>
#include <time.h>

enum { LEFT, RIGHT };
enum { SPINS = 256, NAP_NS = 50000, NAPS_OF_PATIENCE = 10000 };

void ranges_init(struct ranges *set)
{
	/* In a child, handlers are running already. A lock that is stuck is as good as taken. */
	ranges_lock_unless_stuck(set);
	set->process = SYSTEM_CALL(SYS_getpid, 0);
	set->root = NULL;
	list_init(&set->recent);
	set->recent_start = UINTPTR_MAX;
	set->recent_end = 0;
	ranges_unlock(set);
}

bool ranges_are_ours(const struct ranges *set)
{
	return set->process == SYSTEM_CALL(SYS_getpid, 0);
}

static void nap(void)
{
	SYSTEM_CALL(SYS_nanosleep, (long)&(struct timespec){.tv_nsec = NAP_NS});
}

/* Otherwise it gives the holder. */
static bool try_lock(struct ranges *set, pthread_t *holder)
{
	*holder = 0;
	return atomic_compare_exchange_strong_explicit(&set->holder, holder, pthread_self(),
						       memory_order_acquire, memory_order_relaxed);
}

bool ranges_lock_unless_stuck(struct ranges *set)
{
	pthread_t holder;

	for (uint64_t turn, last_turn = 0, tries = 0; !try_lock(set, &holder); last_turn = turn) {
		turn = set->turns + 1;
		tries = turn == last_turn ? tries + 1 : 0;
		if (tries < SPINS)
			continue;
		if (tries == SPINS + NAPS_OF_PATIENCE)
			set->stuck_turn = turn;
		if (holder == pthread_self() || set->stuck_turn == turn || !ranges_are_ours(set))
			return false;
		nap();
	}
	return true;
}

void ranges_lock(struct ranges *set)
{
	while (!ranges_lock_unless_stuck(set))
		nap();
}

void ranges_unlock(struct ranges *set)
{
	atomic_store_explicit(&set->turns, atomic_load_explicit(&set->turns, memory_order_relaxed) + 1,
			      memory_order_relaxed);
	atomic_store_explicit(&set->holder, 0, memory_order_release);
}

static uint64_t priority(const struct range *range)
{
	uint64_t hash = (uintptr_t)range * 0x9e3779b97f4a7c15;

	return (hash ^ hash >> 32) * 0xd6e8feb86659fd93;
}

static bool is_before(const struct range *range, struct range_cursor cursor)
{
	return range->start != cursor.start ? range->start < cursor.start
					    : (uintptr_t)range < cursor.identity;
}

static struct range *summed(struct range *node)
{
	node->last_end = node->end;
	for (int side = LEFT; side <= RIGHT; side++)
		if (node->children[side])
			node->last_end = MAX(node->last_end, node->children[side]->last_end);
	return node;
}

static struct range *with(struct range *node, struct range *range)
{
	if (!node)
		return summed(range);

	int side = is_before(node, range_cursor_at(range)) ? RIGHT : LEFT;
	struct range *child = node->children[side] = with(node->children[side], range);

	if (priority(child) <= priority(node))
		return summed(node);
	node->children[side] = child->children[!side];
	child->children[!side] = summed(node);
	return summed(child);
}

static struct range *joined(struct range *left, struct range *right)
{
	if (!left || !right)
		return left ? left : right;
	if (priority(left) > priority(right)) {
		left->children[RIGHT] = joined(left->children[RIGHT], right);
		return summed(left);
	}
	right->children[LEFT] = joined(left, right->children[LEFT]);
	return summed(right);
}

static struct range *without(struct range *node, const struct range *range)
{
	if (node == range)
		return joined(node->children[LEFT], node->children[RIGHT]);

	int side = is_before(node, range_cursor_at(range)) ? RIGHT : LEFT;

	node->children[side] = without(node->children[side], range);
	return summed(node);
}

void ranges_add(struct ranges *set, struct range *range)
{
	range->place = RANGE_RECENT;
	list_append(&set->recent, &range->recent);
	set->recent_start = MIN(set->recent_start, range->start);
	set->recent_end = MAX(set->recent_end, range->end);
}

void ranges_remove(struct ranges *set, struct range *range)
{
	if (range->place == RANGE_RECENT)
		list_remove(&range->recent);
	else if (range->place == RANGE_IN_TREE)
		set->root = without(set->root, range);
	range->place = RANGE_OUTSIDE;
}

static void sort_recent(struct ranges *set)
{
	for (struct range *range; (range = LIST_FIRST_OF(&set->recent, struct range, recent));) {
		list_remove(&range->recent);
		range->children[LEFT] = range->children[RIGHT] = NULL;
		range->place = RANGE_IN_TREE;
		set->root = with(set->root, range);
	}
	set->recent_start = UINTPTR_MAX;
	set->recent_end = 0;
}

static struct range *first_in(struct range *node, const struct range_cursor *from, uintptr_t start,
			      uintptr_t end)
{
	for (; node && node->last_end > start; node = node->children[RIGHT]) {
		if (is_before(node, *from))
			continue;

		struct range *found = first_in(node->children[LEFT], from, start, end);

		if (found || node->start >= end)
			return found;
		if (node->end > start)
			return node;
	}
	return NULL;
}

struct range *ranges_find(struct ranges *set, struct range_cursor from, uintptr_t start, uintptr_t end)
{
	if (start >= end)
		return NULL;
	if (start < set->recent_end && end > set->recent_start)
		sort_recent(set);
	return first_in(set->root, &from, start, end);
}
