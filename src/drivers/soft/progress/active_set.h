/* The sources that a completion queue's polls move: those with recent traffic, and at most
 * ACTIVE_SOURCES. The vector's thread serves the others, so a poll costs the same however many are
 * idle. */
#pragma once

#include "drivers/soft/progress/progress.h"

enum { ACTIVE_SOURCES = 64, TENDING_STEP = 64 };

struct active_entry {
	struct progress_source *source;
	unsigned activity; /* at the last sweep */
	unsigned idle_sweeps;
};

struct active_set {
	/* Under the queue's poll lock. */
	unsigned count;
	unsigned polls_since_arming, polls_since_clock, idle_polls, tendings;
	unsigned activity;	       /* of all members, when the clock was last read */
	uint32_t tended_at, filled_to; /* the queue's head and tail, at the last look at its members */
	uint64_t sweep_at, idle_since;
	struct lease_timer *lease_timer;

	/* Under its fill lock, since a source is offered while its own lock is held. */
	atomic_uint offered_count;
	atomic_uint claimed; /* members and offers together */

	struct active_entry entries[ACTIVE_SOURCES];
	struct progress_source *offered[ACTIVE_SOURCES];
};

/* With the source's lock held. */
void active_set_offer(struct cq *cq, struct progress_source *source);

/* The next four are called with the poll lock held. */

/* Polls the members. True if polls have found nothing for so long that others should have the CPU. */
bool active_set_poll(struct cq *cq);

/* A program that works through a backlog finds the queue empty too seldom to keep its leases, or to
 * send what it has posted meanwhile. So this is called after every TENDING_STEP completions. */
void active_set_tend(struct cq *cq);
void active_set_end_leases(struct cq *cq, bool is_armed); /* then but for this thread's as a waiter */
void active_set_clear(struct cq *cq);

/* Lets other threads run, in case the one awaited is among them. With no lock held. */
void active_set_give_way(void);
