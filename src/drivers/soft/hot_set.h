/* The movers that a completion queue's polls visit: those with recent traffic, and at most HOT_MOVERS.
 * The vector's thread serves the others, so a poll costs the same however many are idle. */
#ifndef ROI_SOFT_HOT_SET_H
#define ROI_SOFT_HOT_SET_H

#include "drivers/soft/mover.h"

enum { HOT_MOVERS = 64 };

struct hot_entry {
	struct mover *mover;
	unsigned activity; /* at the last sweep */
	unsigned idle_sweeps;
};

struct hot_set {
	/* Under the queue's poll lock. */
	unsigned count;
	unsigned polls_since_arming, polls_since_clock, idle_polls;
	unsigned activity; /* of all members, when the clock was last read */
	uint64_t sweep_at, idle_since;
	struct lessor *lessor;

	/* Under its fill lock, since a mover is offered while its own lock is held. */
	atomic_uint offered_count;
	atomic_uint claimed; /* members and offers together */

	struct hot_entry entries[HOT_MOVERS];
	struct mover *offered[HOT_MOVERS];
};

/* With the mover's lock held. */
void hot_set_offer(struct cq *cq, struct mover *mover);

/* The next three are called with the poll lock held. */

/* Visits the members. True if polls have found nothing for so long that others should have the CPU. */
bool hot_set_move(struct cq *cq);
void hot_set_end_leases(struct cq *cq);
void hot_set_clear(struct cq *cq);

/* Lets other threads run, in case the one awaited is among them. With no lock held. */
void hot_set_give_way(void);

#endif
