/* A progress source is something with traffic to move: a lane, a queue pair, or a flow of datagrams.
 *
 * Its vector's thread serves it, unless a polling thread holds its lease. A lease keeps the thread from
 * waking for every packet, lets posts gather and acknowledgements wait for a ride, and ends one to two
 * milliseconds after the last poll, or later where cores are crowded (lease_tick()).
 *
 * A source whose link is a channel is the guest of that channel's lane (guest.h). It takes the lane's
 * lock for its own, so that sending and receiving need only the one, and the lane moves its traffic. */
#pragma once

#include "base/lock.h"
#include "base/state.h"
#include "drivers/soft/device/timing.h"
#include "link/link.h"

#include <pthread.h>

/* Of an enum that each queue pair holds. */
#define ONE_BYTE __attribute__((packed))

/* The most completion queues whose polls can move one source. */
enum { CQS_PER_SOURCE = 16 };

struct cq;
struct lease_timer;
struct progress_source;

/* All but `control` and `free` are called with the lock held. */
struct progress_ops {
	/* Sends what waits and takes what has come, within a budget. Without `has_work`, only
	 * input can be new. */
	void (*poll)(struct progress_source *source, bool has_work);
	/* Does what is due, on the thread, after a poll. Returns the next deadline. */
	uint64_t (*on_timer)(struct progress_source *source, uint64_t now);
	/* On the thread, if `wants_control` was set. */
	void (*control)(struct progress_source *source);
	void (*free)(struct progress_source *source);
	/* From progress_rearm(), if `has_failure` was set. */
	void (*on_failure)(struct progress_source *source);
};

/* Who moves its traffic. */
enum ONE_BYTE progress_owner {
	OWNER_THREAD,
	OWNER_POSTER, /* leased to a program that streams long posts, and may not poll */
	OWNER_POLLER, /* leased to one that polls, so posts may gather */
	OWNER_NONE,   /* it is closed */
	OWNER_WAITER, /* only asked for: OWNER_POLLER, though its queues are armed (waiter.h) */
};

/* Below OUTPUT_BLOCKED, the link takes more. */
enum ONE_BYTE output_state {
	OUTPUT_IDLE,
	OUTPUT_GATHERING, /* it waits in the link for company */
	OUTPUT_BLOCKED,	  /* it waits for room */
	OUTPUT_BROKEN,	  /* only input is left, for as long as this link lasts */
};

/* What a source needs once a completion queue's polls move it, which a guest's never do. */
struct polling {
	_Atomic(struct cq *) active_in[CQS_PER_SOURCE];
	struct progress_source *source;
	struct lease_timer *lease_timer;
	pthread_t leaseholder;
	_Atomic(const void *)
		waiter;	   /* the thread that has the lease as one, as base/lock.h names it */
	struct list lease; /* in the lease timer's list, under its lock */
	struct lease_ban ban;
	uint64_t served_at;
	struct post_run posts;
	atomic_bool was_asked; /* the program has polled or armed since its last post */
};

extern struct polling unpolled;

struct progress_source {
	_Atomic(struct lock *) lock;  /* `own_lock`, or that of the last lane that hosted it */
	struct progress_source *host; /* itself, or its lane */
	struct link *link;	      /* or NULL */
	const struct progress_ops *ops;
	_Atomic(struct polling *) polling; /* `unpolled` at first */

	/* Pollers read these without the lock. A guest's are unused, but for OWNER_NONE. */
	_Atomic enum progress_owner owner;
	atomic_bool polled;	   /* since the lease timer last looked */
	atomic_bool polled_lately; /* since its leaseholder last had nothing to do */
	atomic_bool has_work;	   /* a poll is due whatever the descriptor says */
	atomic_int poll_fd;	   /* -1 if only a poll can tell whether input waits */
	atomic_uint activity;	   /* rises with traffic */

	/* What a poll or a post leaves for progress_rearm(). */
	enum output_state output;
	bool unfinished;   /* a budget ran out */
	bool owes_ack;	   /* an acknowledgement waits for a ride */
	bool input_paused; /* nothing can be taken now */
	bool has_failure, wants_control;
	bool is_in_blocked; /* of its host's two lists */

	/* From here to `checked_activity`, only a host's count. */
	bool was_quiet;	     /* the last poll found nothing */
	bool has_posted;     /* a guest has, since the last poll */
	bool times_silences; /* so its link's health is checked often */
	bool is_dozing;	     /* its waiter sleeps on its descriptor */
	bool on_thread;	     /* during a poll by the vector's thread */
	bool only_sends;     /* during one that had better leave the input */
	bool hung_up;	     /* the peer closed while input was paused */
	bool link_waiting;   /* what the link was last told */
	atomic_bool lease_expired;
	unsigned served;   /* Writes, Reads and atomics carried out for the peer */
	unsigned segments; /* of data that came in; a long one counts as several */
	uint64_t spin_until;
	uint64_t check_at;
	unsigned checked_activity;
	uint32_t number;       /* for traces: the queue pair's */
	struct list in_host;   /* while a guest waits for its turn */
	struct list on_vector; /* in its completion queue's list, under the control lock */
	struct actor actor;
	struct lock own_lock;
};

ALWAYS_INLINE void progress_lock(struct progress_source *source)
{
	for (;;) {
		struct lock *lock = atomic_load_explicit(&source->lock, memory_order_acquire);

		lock_take(lock);
		if (LIKELY(lock == atomic_load_explicit(&source->lock, memory_order_relaxed)))
			return;
		lock_release(lock);
	}
}

ALWAYS_INLINE bool progress_try_lock(struct progress_source *source)
{
	struct lock *lock = atomic_load_explicit(&source->lock, memory_order_acquire);

	if (!lock_try(lock))
		return false;
	if (LIKELY(lock == atomic_load_explicit(&source->lock, memory_order_relaxed)))
		return true;
	lock_release(lock);
	return false;
}

ALWAYS_INLINE void progress_unlock(struct progress_source *source)
{
	lock_release(atomic_load_explicit(&source->lock, memory_order_relaxed));
}

/* For assertions, and where a wrong "yes" is harmless: see lock_is_mine(). */
static inline bool progress_is_mine(const struct progress_source *source)
{
	return lock_is_mine(source->lock);
}

static inline bool progress_is_guest(const struct progress_source *source)
{
	return source->host != source;
}

void progress_init(struct progress_source *source, const struct progress_ops *ops,
		   struct roi_loop *loop);

static inline struct polling *polling_of(const struct progress_source *source)
{
	return atomic_load_explicit(&source->polling, memory_order_acquire);
}

static inline enum progress_owner progress_owner(const struct progress_source *source)
{
	return atomic_load_explicit(&source->owner, memory_order_relaxed);
}

static inline bool progress_is_leased(const struct progress_source *source)
{
	return progress_owner(source) == OWNER_POSTER || progress_owner(source) == OWNER_POLLER;
}

/* Asks for a poll soon. It needs no lock. */
void progress_wake(struct progress_source *source);

/* Ends this thread's leases on what it has stopped polling: the other end of what it now waits for may
 * be among them. With no lock held. */
void leases_give_up_idle(void);

/* What times the leases of a loop. With the control lock held. NULL if out of memory. */
struct lease_timer *lease_timer_of(struct roi_loop *loop);
void lease_timers_start(void);

/* The rest are called with the lock held. */

/* Ends its leases and timers for good. The caller still drops its reference. */
void progress_close(struct progress_source *source);

/* With the control lock held too. Attaching a channel exchanges the lock that is held for its lane's.
 */
void progress_attach(struct progress_source *source, struct link *link);
struct link *progress_detach(struct progress_source *source);

extern const struct state output_states[];

static inline void progress_set_output(struct progress_source *source, enum output_state to)
{
	if (source->output == OUTPUT_BROKEN && source->link)
		return;
	state_change(output_states, "output of", source->number, source->output, to);
	source->output = to;
}

/* For a source that is no guest. */
static inline void progress_poll(struct progress_source *source)
{
	bool has_work = atomic_load_explicit(&source->has_work, memory_order_relaxed);

	assert(progress_is_mine(source));
	/* This may swallow a wake, whose kick still brings the thread. */
	atomic_store_explicit(&source->has_work, false, memory_order_relaxed);
	source->unfinished = source->has_posted = false;
	source->ops->poll(source, has_work || !progress_is_leased(source) || source->on_thread);
}

bool progress_gathers_for_thread(struct progress_source *host);

/* Notes a post, and says whether it may wait in the link for the next poll. The first after a poll goes
 * at once, unless it `follows` others that are still in flight. */
static inline bool progress_gathers(struct progress_source *source, bool follows)
{
	struct progress_source *host = source->host;
	bool gathers = progress_owner(host) == OWNER_POLLER
			       ? follows || host->has_posted
			       : !source->link->in_memory && progress_gathers_for_thread(host);

	host->has_posted = progress_is_guest(source);
	return gathers;
}

/* Polls any source, by way of its host, with work to do. */
void progress_move(struct progress_source *source);

/* Carries out a failure that was recorded, and makes sure that someone will do what is left. Every use
 * of the link ends with it. */
void progress_rearm(struct progress_source *source);

/* The first half of that. */
void progress_carry_out_failure(struct progress_source *source) COLD;

/* Notes traffic, which keeps it in the active sets and has the link's health checked. */
static inline void progress_note_traffic(struct progress_source *source)
{
	atomic_uint *activity = &source->host->activity;

	atomic_store_explicit(activity, atomic_load_explicit(activity, memory_order_relaxed) + 1,
			      memory_order_relaxed);
}

/* Gives the lease to the caller, as OWNER_POSTER or OWNER_POLLER, unless the thread is needed. */
void progress_lease(struct progress_source *source, struct lease_timer *timer, enum progress_owner as);

/* Takes or renews the lease and takes input, for a caller that is too busy posting to poll. The source
 * must be in its queues' active sets, so that arming them ends the lease. */
void progress_poll_in_post(struct progress_source *source);

/* Its waiter is about to sleep, and has woken. The first is false if there is work to do instead. */
bool progress_doze(struct progress_source *source);
void progress_end_doze(struct progress_source *source);

/* Gives the source back to the thread, and sends what has gathered. */
void progress_end_lease(struct progress_source *source);
