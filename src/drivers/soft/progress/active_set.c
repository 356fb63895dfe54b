#include "drivers/soft/progress/active_set.h"

#include "base/cores.h"
#include "base/fd.h"
#include "drivers/soft/progress/cq.h"
#include "drivers/soft/progress/waiter.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	/* A program that arms the queue after a few polls would only pay for taking leases. */
	POLLS_BEFORE_LEASE = 8,
	/* Around its arming it finds the queue empty once or twice, and then its wait moves the
	   traffic. */
	POLLS_BEFORE_WAIT = 2,
	POLLS_PER_CLOCK = 32,
	/* Up to this many sockets, trying each is cheaper than asking which is ready. */
	DIRECT_SOCKETS = 2,
	TENDINGS_PER_POLL = 32,
	IDLE_SWEEPS = 2,
	/* With no traffic at all, this many stay, so that the next message is not left to the thread.
	 */
	KEPT_WHEN_QUIET = 8,
};

static _Thread_local uint64_t crowded_until;

static bool can_be_polled(struct progress_source *source)
{
	if (source->polling != &unpolled)
		return true;

	struct polling *polling = calloc(1, sizeof *polling);

	if (!polling)
		return false;
	polling->source = source;
	source->polling = polling;
	return true;
}

void active_set_offer(struct cq *cq, struct progress_source *source)
{
	struct active_set *active = &cq->active;
	size_t place = 0;

	while (place < CQS_PER_SOURCE && polling_of(source)->active_in[place])
		place++;
	if (place == CQS_PER_SOURCE || active->claimed == ACTIVE_SOURCES || !can_be_polled(source))
		return;
	lock_take(&cq->fill_lock);
	if (active->claimed < ACTIVE_SOURCES) {
		active->claimed++;
		actor_ref(&source->actor);
		polling_of(source)->active_in[place] = cq;
		active->offered[active->offered_count] = source;
		active->offered_count++;
	}
	lock_release(&cq->fill_lock);
}

static void admit_offered(struct cq *cq)
{
	struct active_set *active = &cq->active;

	if (LIKELY(!atomic_load_explicit(&active->offered_count, memory_order_relaxed)))
		return;
	lock_take(&cq->fill_lock);
	for (unsigned i = 0; i < active->offered_count; i++)
		active->entries[active->count++] = (struct active_entry){.source = active->offered[i]};
	active->offered_count = 0;
	lock_release(&cq->fill_lock);
}

static void evict(struct cq *cq, unsigned index)
{
	struct progress_source *source = cq->active.entries[index].source;

	progress_lock(source);
	progress_end_lease(source);
	for (size_t i = 0; i < CQS_PER_SOURCE; i++)
		if (polling_of(source)->active_in[i] == cq)
			polling_of(source)->active_in[i] = NULL;
	progress_unlock(source);
	actor_unref(&source->actor);
	cq->active.entries[index] = cq->active.entries[--cq->active.count];
	cq->active.claimed--;
}

static void sweep(struct cq *cq)
{
	struct active_set *active = &cq->active;
	bool any_active = false;

	for (struct active_entry *entry = active->entries; entry < active->entries + active->count;
	     entry++) {
		unsigned activity = entry->source->activity;

		entry->idle_sweeps = activity == entry->activity ? entry->idle_sweeps + 1 : 0;
		entry->activity = activity;
		any_active |= !entry->idle_sweeps;
	}
	for (unsigned i = active->count; i--;) {
		const struct active_entry *entry = &active->entries[i];
		bool in_the_way = any_active || active->count > KEPT_WHEN_QUIET;

		if (progress_owner(entry->source) == OWNER_NONE ||
		    (entry->idle_sweeps >= IDLE_SWEEPS && in_the_way))
			evict(cq, i);
	}
}

/* What was unfinished stays so. It may be input that the link has buffered, which no descriptor shows.
 */
static void poll_output(struct progress_source *source)
{
	bool was_unfinished = source->unfinished;

	source->only_sends = true;
	progress_poll(source);
	source->only_sends = false;
	source->unfinished |= was_unfinished;
}

static inline void poll_source(struct active_set *active, struct progress_source *source,
			       bool takes_input)
{
	if (!progress_try_lock(source))
		return;

	enum progress_owner owner = progress_owner(source);

	/* It may have become a guest since it was offered. */
	if (LIKELY(owner != OWNER_NONE && !progress_is_guest(source))) {
		if (UNLIKELY(owner != OWNER_POLLER))
			atomic_store_explicit(&polling_of(source)->was_asked, true,
					      memory_order_relaxed);
		if (UNLIKELY(owner != OWNER_POLLER) && !source->is_dozing &&
		    (owner == OWNER_POSTER || active->polls_since_arming >= POLLS_BEFORE_LEASE))
			progress_lease(source, active->lease_timer, OWNER_POLLER);
		if (takes_input || !progress_is_leased(source))
			progress_poll(source);
		else
			poll_output(source);
		progress_rearm(source);
		/* Again, since a poll that moves bulk can outlast a tick of the lease. */
		atomic_store_explicit(&source->polled, true, memory_order_relaxed);
	}
	progress_unlock(source);
}

static void poll_ready_sockets(struct active_set *active, const uint8_t *places, struct pollfd *sockets,
			       unsigned count)
{
	bool ask = count > DIRECT_SOCKETS;

	/* Not through libc, where the thread could be cancelled with our lock held. */
	if (ask && syscall(SYS_ppoll, sockets, count, &(struct timespec){0}, NULL, 0) <= 0)
		return;
	for (unsigned i = 0; i < count; i++)
		if (!ask || sockets[i].revents)
			poll_source(active, active->entries[places[i]].source, true);
}

static void poll_all(struct active_set *active)
{
	uint8_t places[ACTIVE_SOURCES]; /* not pointers, since this may be a fibre's stack */
	struct pollfd sockets[ACTIVE_SOURCES];
	unsigned socket_count = 0;

	for (unsigned i = 0; i < active->count; i++) {
		struct progress_source *source = active->entries[i].source;
		int fd = atomic_load_explicit(&source->poll_fd, memory_order_relaxed);

		if (UNLIKELY(active->polls_since_arming < POLLS_BEFORE_WAIT) && waiter_has(source))
			continue;
		atomic_store_explicit(&source->polled, true, memory_order_relaxed);
		atomic_store_explicit(&source->polled_lately, true, memory_order_relaxed);
		if (fd < 0 || source->has_work || !progress_is_leased(source)) {
			poll_source(active, source, true);
		} else {
			places[socket_count] = (uint8_t)i;
			sockets[socket_count++] =
				(struct pollfd){.fd = fd_number(fd), .events = POLLIN};
		}
	}
	if (socket_count)
		poll_ready_sockets(active, places, sockets, socket_count);
}

static unsigned total_activity(const struct active_set *active)
{
	unsigned total = 0;

	for (unsigned i = 0; i < active->count; i++)
		total += active->entries[i].source->activity;
	return total;
}

static bool look_at_clock(struct cq *cq)
{
	struct active_set *active = &cq->active;
	uint64_t now = clock_now();
	unsigned activity = total_activity(active);

	if (active->idle_polls < POLLS_PER_CLOCK || activity != active->activity)
		active->idle_since = now;
	active->activity = activity;
	active->polls_since_clock = 0;
	if (now >= active->sweep_at) {
		active->sweep_at = now + sweep_period(cores_crowding());
		sweep(cq);
	}
	return poller_gives_way(&active->idle_since, crowded_until, now);
}

bool active_set_poll(struct cq *cq)
{
	struct active_set *active = &cq->active;

	admit_offered(cq);
	poll_all(active);
	active->tended_at = atomic_load_explicit(&cq->head, memory_order_relaxed);
	active->filled_to = atomic_load_explicit(&cq->tail, memory_order_relaxed);
	active->polls_since_arming += active->polls_since_arming < POLLS_BEFORE_LEASE;
	active->idle_polls += active->idle_polls < POLLS_PER_CLOCK;
	return UNLIKELY(++active->polls_since_clock >= POLLS_PER_CLOCK) && look_at_clock(cq);
}

/* Most input waits until the backlog has gone, since it would use up the program's receives. */
void active_set_tend(struct cq *cq)
{
	struct active_set *active = &cq->active;

	active->tended_at = cq->head;
	if (cq_is_armed(cq))
		return;
	if ((int32_t)(active->tended_at - active->filled_to) >= TENDING_STEP ||
	    ++active->tendings % TENDINGS_PER_POLL == 0) {
		active_set_poll(cq);
		return;
	}
	for (unsigned i = 0; i < active->count; i++) {
		struct progress_source *source = active->entries[i].source;

		source->polled = source->polled_lately = true;
		if (source->has_work)
			poll_source(active, source, false);
	}
}

void active_set_end_leases(struct cq *cq, bool is_armed)
{
	admit_offered(cq);
	cq->active.polls_since_arming = 0;
	for (unsigned i = 0; i < cq->active.count; i++) {
		struct progress_source *source = cq->active.entries[i].source;

		atomic_store_explicit(&polling_of(source)->was_asked, true, memory_order_relaxed);
		if ((is_armed && waiter_follow(source, cq->active.lease_timer)) ||
		    !progress_is_leased(source))
			continue;
		progress_lock(source);
		progress_end_lease(source);
		progress_unlock(source);
	}
}

void active_set_clear(struct cq *cq)
{
	admit_offered(cq);
	while (cq->active.count)
		evict(cq, 0);
}

void active_set_give_way(void)
{
	leases_give_up_idle();

	uint64_t start = clock_now();

	if (start < crowded_until) {
		nanosleep(&(struct timespec){.tv_nsec = NAP}, NULL);
		return;
	}
	sched_yield();
	crowded_until = crowded_after_yield(start, clock_now());
}
