/* A mover is something with traffic to move: a queue pair, or a connection that carries datagrams.
 *
 * Its vector's thread serves it, unless a polling thread holds its lease. A lease keeps the thread from
 * waking for every packet, lets posts gather and acknowledgements wait for a ride, and ends one to two
 * milliseconds after the last poll. */
#ifndef ROI_SOFT_MOVER_H
#define ROI_SOFT_MOVER_H

#include "base/lock.h"
#include "link/link.h"

#include <pthread.h>

/* The most completion queues whose polls can move one mover. */
enum { MOVER_QUEUES = 4 };

struct cq;
struct lessor;
struct mover;

struct mover_ops {
	/* Sends what waits and takes what has come, within a budget. Without `has_work`, only
	 * input can be new. With the lock held. */
	void (*visit)(struct mover *mover, bool has_work);
	/* Does what is due, on the thread, after a visit. Returns the next deadline. With the lock
	 * held. */
	uint64_t (*attend)(struct mover *mover, uint64_t now);
	/* On the thread with no lock held, if `wants_control` was set. */
	void (*control)(struct mover *mover);
	void (*free)(struct mover *mover);
};

struct mover {
	struct lock lock;
	struct link *link; /* or NULL */
	const struct mover_ops *ops;

	/* Pollers read these without the lock. */
	atomic_bool leased, closed;
	atomic_bool polled;	   /* since the lessor last looked */
	atomic_bool polled_lately; /* since its leaseholder last had nothing to do */
	atomic_bool has_work;	   /* a visit is due whatever the descriptor says */
	atomic_int poll_fd;	   /* -1 if only a visit can tell whether input waits */
	atomic_uint activity;	   /* rises with traffic */
	_Atomic(struct cq *) hot_in[MOVER_QUEUES];

	/* Set by the owner, for mover_settle(). */
	bool unfinished;    /* a budget ran out */
	bool holding;	    /* output waits in the link for company */
	bool blocked;	    /* output waits for room */
	bool owes_ack;	    /* an acknowledgement waits for a ride */
	bool input_paused;  /* nothing can be taken now */
	bool output_broken; /* only input is left */
	bool wants_control;
	unsigned served;   /* Writes, Reads and atomics carried out for the peer */
	unsigned segments; /* of data that came in; a long one counts as several */

	bool may_gather;   /* it is leased to a program that polls, and not only posts */
	bool on_thread;	   /* during a visit by the vector's thread */
	bool hung_up;	   /* the peer closed while input was paused */
	bool link_waiting; /* what the link was last told */
	atomic_bool lease_expired;
	struct lessor *lessor;
	pthread_t leaseholder;
	struct list lease; /* in the lessor's list, under its lock */
	uint64_t unleasable_until, unleasable_for;
	uint64_t spin_until;
	uint64_t review_at;
	unsigned reviewed_activity;
	struct actor actor;
};

void mover_init(struct mover *mover, const struct mover_ops *ops, struct roi_loop *loop);

/* The rest are called with the lock held. */

/* Ends its leases and timers for good. The caller still drops its reference. */
void mover_close(struct mover *mover);

void mover_attach(struct mover *mover, struct link *link);
struct link *mover_detach(struct mover *mover);

static inline void mover_visit(struct mover *mover)
{
	bool has_work = atomic_load_explicit(&mover->has_work, memory_order_relaxed);

	/* This may swallow a prod, whose kick still brings the thread. */
	atomic_store_explicit(&mover->has_work, false, memory_order_relaxed);
	mover->unfinished = false;
	mover->ops->visit(mover, has_work || !mover->leased || mover->on_thread);
}

/* Makes sure that someone will do what is left. Every use of the link ends with it. */
void mover_settle(struct mover *mover);

/* Notes traffic, which keeps it in the sets that pollers visit and has the link reviewed. */
static inline void mover_note_traffic(struct mover *mover)
{
	unsigned activity = atomic_load_explicit(&mover->activity, memory_order_relaxed);

	atomic_store_explicit(&mover->activity, activity + 1, memory_order_relaxed);
}

/* Asks for a visit soon. It needs no lock. */
void mover_prod(struct mover *mover);

/* Gives the lease to a poller, unless the thread is needed. */
void mover_lease(struct mover *mover, struct lessor *lessor);

/* Takes or renews the lease and takes input, for a caller that is too busy posting to poll. The mover
 * must be in its queues' hot sets, so that arming them ends the lease. */
void mover_stand_in_for_poll(struct mover *mover);

/* Gives the mover back to the thread, and sends what was held. */
void mover_end_lease(struct mover *mover);

/* Ends this thread's leases on what it has stopped polling: the other end of what it now waits for may
 * be among them. With no lock held. */
void leases_give_up_idle(void);

/* The lessor that times leases on a loop. With the control lock held. NULL if out of memory. */
struct lessor *lessor_of(struct roi_loop *loop);
void lessors_start(void);

#endif
