/* A source is something with traffic to move: a queue pair, or a connection that carries datagrams.
 *
 * Its vector's thread serves it, unless a polling thread holds its lease. A lease keeps the thread from
 * waking for every packet, lets posts gather and acknowledgements wait for a ride, and ends one to two
 * milliseconds after the last poll. */
#ifndef ROI_SOFT_PROGRESS_H
#define ROI_SOFT_PROGRESS_H

#include "base/lock.h"
#include "link/link.h"

#include <pthread.h>

/* The most completion queues whose polls can move one source. */
enum { CQS_PER_SOURCE = 4 };

struct cq;
struct lease_timer;
struct progress_source;

struct progress_ops {
	/* Sends what waits and takes what has come, within a budget. Without `has_work`, only
	 * input can be new. With the lock held. */
	void (*poll)(struct progress_source *source, bool has_work);
	/* Does what is due, on the thread, after a visit. Returns the next deadline. With the lock
	 * held. */
	uint64_t (*on_timer)(struct progress_source *source, uint64_t now);
	/* On the thread with no lock held, if `wants_control` was set. */
	void (*control)(struct progress_source *source);
	void (*free)(struct progress_source *source);
};

struct progress_source {
	struct lock lock;
	struct link *link; /* or NULL */
	const struct progress_ops *ops;

	/* Pollers read these without the lock. */
	atomic_bool leased, closed;
	atomic_bool polled;	   /* since the lease timer last looked */
	atomic_bool polled_lately; /* since its leaseholder last had nothing to do */
	atomic_bool has_work;	   /* a visit is due whatever the descriptor says */
	atomic_int poll_fd;	   /* -1 if only a visit can tell whether input waits */
	atomic_uint activity;	   /* rises with traffic */
	_Atomic(struct cq *) active_in[CQS_PER_SOURCE];

	/* Set by the owner, for progress_rearm(). */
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
	struct lease_timer *lease_timer;
	pthread_t leaseholder;
	struct list lease; /* in the lease timer's list, under its lock */
	uint64_t unleasable_until, unleasable_for;
	uint64_t spin_until;
	uint64_t check_at;
	unsigned checked_activity;
	struct actor actor;
};

void progress_init(struct progress_source *source, const struct progress_ops *ops,
		   struct roi_loop *loop);

/* The rest are called with the lock held. */

/* Ends its leases and timers for good. The caller still drops its reference. */
void progress_close(struct progress_source *source);

void progress_attach(struct progress_source *source, struct link *link);
struct link *progress_detach(struct progress_source *source);

static inline void progress_poll(struct progress_source *source)
{
	bool has_work = atomic_load_explicit(&source->has_work, memory_order_relaxed);

	/* This may swallow a prod, whose kick still brings the thread. */
	atomic_store_explicit(&source->has_work, false, memory_order_relaxed);
	source->unfinished = false;
	source->ops->poll(source, has_work || !source->leased || source->on_thread);
}

/* Makes sure that someone will do what is left. Every use of the link ends with it. */
void progress_rearm(struct progress_source *source);

/* Notes traffic, which keeps it in the sets that pollers visit and has the link reviewed. */
static inline void progress_note_traffic(struct progress_source *source)
{
	unsigned activity = atomic_load_explicit(&source->activity, memory_order_relaxed);

	atomic_store_explicit(&source->activity, activity + 1, memory_order_relaxed);
}

/* Asks for a visit soon. It needs no lock. */
void progress_wake(struct progress_source *source);

/* Gives the lease to a poller, unless the thread is needed. */
void progress_lease(struct progress_source *source, struct lease_timer *lease_timer);

/* Takes or renews the lease and takes input, for a caller that is too busy posting to poll. The source
 * must be in its queues' active sets, so that arming them ends the lease. */
void progress_poll_in_post(struct progress_source *source);

/* Gives the source back to the thread, and sends what was held. */
void progress_end_lease(struct progress_source *source);

/* Ends this thread's leases on what it has stopped polling: the other end of what it now waits for may
 * be among them. With no lock held. */
void leases_give_up_idle(void);

/* The lease timer that times leases on a loop. With the control lock held. NULL if out of memory. */
struct lease_timer *lease_timer_of(struct roi_loop *loop);
void lease_timers_start(void);

#endif
