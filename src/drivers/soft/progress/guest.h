/* A source that hosts others, and their turns. With the host's lock held, unless it says otherwise. */
#pragma once

#include "drivers/soft/progress/progress.h"

struct progress_host {
	struct progress_source source;
	struct list ready, blocked; /* guests with something left to do, and those that wait for room */
	unsigned guests;
};

static inline struct progress_host *host_of(const struct progress_source *guest)
{
	return CONTAINER_OF(guest->host, struct progress_host, source);
}

static inline bool progress_has_neighbours(const struct progress_source *source)
{
	return progress_is_guest(source) && host_of(source)->guests > 1;
}

/* With no lock. False if out of memory. */
bool host_init(struct progress_host *host, const struct progress_ops *ops, struct roi_loop *loop);
void guests_start(void);

/* These three are progress.c's. */
void guest_join(struct progress_source *guest, struct progress_source *host);
void guest_leave(struct progress_source *guest);
void guest_drop_lock(struct progress_source *source);

/* Has the host give the guest a turn at its next poll. */
void guest_enlist(struct progress_source *guest);

/* Passes what the guest has left undone on to its host. */
ALWAYS_INLINE void guest_settle(struct progress_source *guest)
{
	/* One at a time: a joint load of flags just written waits for every earlier store. */
	const volatile struct progress_source *left = guest;

	if (left->unfinished || left->owes_ack ||
	    (unsigned)left->output - OUTPUT_GATHERING <= OUTPUT_BLOCKED - OUTPUT_GATHERING)
		guest_enlist(guest);
	if (UNLIKELY(left->wants_control))
		actor_kick(&guest->actor);
}

/* The host polls one guest, which may leave it meanwhile. */
ALWAYS_INLINE void guest_visit(struct progress_source *guest, bool has_work)
{
	guest->ops->poll(guest, has_work);
	if (UNLIKELY(guest->has_failure))
		progress_carry_out_failure(guest);
	if (LIKELY(progress_is_guest(guest)))
		guest_settle(guest);
	else
		progress_rearm(guest);
}
