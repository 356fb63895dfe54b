/* A set of address ranges, which may overlap. A handler of system calls (base/guest/intercept.h) may
 * use it: it allocates nothing, and its lock cannot hang the caller. */
#pragma once

#include "base/list.h"

#include <pthread.h>
#include <stdatomic.h>

struct range {
	uintptr_t start, end;

	enum { RANGE_OUTSIDE, RANGE_RECENT, RANGE_IN_TREE } place;
	union {
		struct list recent;
		struct {
			struct range *children[2];
			uintptr_t last_end; /* in its subtree */
		};
	};
};

/* Most ranges leave before anything near them is looked for, so they wait in a list until then. */
struct ranges {
	_Atomic pthread_t holder; /* of the lock, or 0 */
	_Atomic uint64_t turns, stuck_turn;
	long process;
	struct range *root;
	struct list recent;
	uintptr_t recent_start, recent_end;
};

/* A position in the order of ranges, which outlasts the range. All zeros is before the first. */
struct range_cursor {
	uintptr_t start, identity;
};

/* Empties the set, and makes it this process's. */
void ranges_init(struct ranges *set);

/* False in a child of fork(), which has a copy of its parent's set. */
bool ranges_are_ours(const struct ranges *set);

void ranges_lock(struct ranges *set);
void ranges_unlock(struct ranges *set);

/* For a handler. False if the holder cannot go on: it was left behind by fork(), or a signal has
 * interrupted it, as a garbage collector's does. Only the first to find another thread stuck waits,
 * for about a second. */
bool ranges_lock_unless_stuck(struct ranges *set);

/* The rest are called with the lock held. */

void ranges_add(struct ranges *set, struct range *range);

/* Does nothing to a range that is outside. */
void ranges_remove(struct ranges *set, struct range *range);

/* The first range from the cursor on that overlaps [start, end), or NULL. */
struct range *ranges_find(struct ranges *set, struct range_cursor from, uintptr_t start, uintptr_t end);

static inline struct range_cursor range_cursor_at(const struct range *range)
{
	return (struct range_cursor){range->start, (uintptr_t)range};
}

static inline struct range_cursor range_cursor_after(const struct range *range)
{
	return (struct range_cursor){range->start, (uintptr_t)range + 1};
}
