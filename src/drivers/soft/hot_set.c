#include "drivers/soft/hot_set.h"

#include "base/clock.h"
#include "base/fd.h"
#include "drivers/soft/cq.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	/* A program that arms the queue after a few polls would only pay for taking leases. */
	POLLS_BEFORE_LEASE = 8,
	POLLS_PER_CLOCK = 32,
	/* Up to this many sockets, trying each is cheaper than asking which is ready. */
	DIRECT_SOCKETS = 2,
	IDLE_SWEEPS = 2,
	/* With no traffic at all, this many stay, so that the next message is not left to the thread.
	 */
	KEPT_WHEN_QUIET = 8,
};

#define SWEEP_PERIOD (4 * MILLISECOND)
#define PATIENCE (20 * MICROSECOND)
/* A yield that lasts this long went to a thread that does not yield back. */
#define LONG_YIELD MILLISECOND
#define CROWDED_TIME (100 * MILLISECOND)
/* Longer than a nap, so that two ends that nap in turn meet again. */
#define CROWDED_PATIENCE (200 * MICROSECOND)
#define NAP (20 * MICROSECOND)

static _Thread_local uint64_t crowded_until;

void hot_set_offer(struct cq *cq, struct mover *mover)
{
	struct hot_set *hot = &cq->hot;
	size_t place = 0;

	while (place < MOVER_QUEUES && mover->hot_in[place])
		place++;
	if (place == MOVER_QUEUES || hot->claimed == HOT_MOVERS)
		return;
	lock_take(&cq->fill_lock);
	if (hot->claimed < HOT_MOVERS) {
		hot->claimed++;
		actor_hold(&mover->actor);
		mover->hot_in[place] = cq;
		hot->offered[hot->offered_count] = mover;
		hot->offered_count++;
	}
	lock_release(&cq->fill_lock);
}

static void admit_offered(struct cq *cq)
{
	struct hot_set *hot = &cq->hot;

	if (LIKELY(!atomic_load_explicit(&hot->offered_count, memory_order_relaxed)))
		return;
	lock_take(&cq->fill_lock);
	for (unsigned i = 0; i < hot->offered_count; i++)
		hot->entries[hot->count++] = (struct hot_entry){.mover = hot->offered[i]};
	hot->offered_count = 0;
	lock_release(&cq->fill_lock);
}

static void evict(struct cq *cq, unsigned index)
{
	struct mover *mover = cq->hot.entries[index].mover;

	lock_take(&mover->lock);
	mover_end_lease(mover);
	for (size_t i = 0; i < MOVER_QUEUES; i++)
		if (mover->hot_in[i] == cq)
			mover->hot_in[i] = NULL;
	lock_release(&mover->lock);
	actor_drop(&mover->actor);
	cq->hot.entries[index] = cq->hot.entries[--cq->hot.count];
	cq->hot.claimed--;
}

static void sweep(struct cq *cq)
{
	struct hot_set *hot = &cq->hot;
	bool any_active = false;

	for (struct hot_entry *entry = hot->entries; entry < hot->entries + hot->count; entry++) {
		unsigned activity = entry->mover->activity;

		entry->idle_sweeps = activity == entry->activity ? entry->idle_sweeps + 1 : 0;
		entry->activity = activity;
		any_active |= !entry->idle_sweeps;
	}
	for (unsigned i = hot->count; i--;) {
		const struct hot_entry *entry = &hot->entries[i];
		bool in_the_way = any_active || hot->count > KEPT_WHEN_QUIET;

		if (entry->mover->closed || (entry->idle_sweeps >= IDLE_SWEEPS && in_the_way))
			evict(cq, i);
	}
}

static inline void visit(struct hot_set *hot, struct mover *mover)
{
	if (!lock_try(&mover->lock))
		return;
	if (LIKELY(!mover->closed)) {
		if (UNLIKELY(!mover->leased) && hot->polls_since_arming >= POLLS_BEFORE_LEASE)
			mover_lease(mover, hot->lessor);
		mover->may_gather = atomic_load_explicit(&mover->leased, memory_order_relaxed);
		mover_visit(mover);
		mover_settle(mover);
		/* Again, since a visit that moves bulk can outlast a tick of the lease. */
		atomic_store_explicit(&mover->polled, true, memory_order_relaxed);
	}
	lock_release(&mover->lock);
}

static void visit_ready_sockets(struct hot_set *hot, struct mover **movers, struct pollfd *sockets,
				unsigned count)
{
	bool ask = count > DIRECT_SOCKETS;

	/* Not through libc, where the thread could be cancelled with our lock held. */
	if (ask && syscall(SYS_ppoll, sockets, count, &(struct timespec){0}, NULL, 0) <= 0)
		return;
	for (unsigned i = 0; i < count; i++)
		if (!ask || sockets[i].revents)
			visit(hot, movers[i]);
}

static void visit_all(struct hot_set *hot)
{
	struct mover *movers[HOT_MOVERS];
	struct pollfd sockets[HOT_MOVERS];
	unsigned socket_count = 0;

	for (unsigned i = 0; i < hot->count; i++) {
		struct mover *mover = hot->entries[i].mover;
		int fd = atomic_load_explicit(&mover->poll_fd, memory_order_relaxed);

		atomic_store_explicit(&mover->polled, true, memory_order_relaxed);
		atomic_store_explicit(&mover->polled_lately, true, memory_order_relaxed);
		if (fd < 0 || mover->has_work || !mover->leased) {
			visit(hot, mover);
		} else {
			movers[socket_count] = mover;
			sockets[socket_count++] =
				(struct pollfd){.fd = fd_number(fd), .events = POLLIN};
		}
	}
	if (socket_count)
		visit_ready_sockets(hot, movers, sockets, socket_count);
}

static unsigned total_activity(const struct hot_set *hot)
{
	unsigned total = 0;

	for (unsigned i = 0; i < hot->count; i++)
		total += hot->entries[i].mover->activity;
	return total;
}

static bool look_at_clock(struct cq *cq)
{
	struct hot_set *hot = &cq->hot;
	uint64_t now = clock_now();
	unsigned activity = total_activity(hot);

	if (hot->idle_polls < POLLS_PER_CLOCK || activity != hot->activity)
		hot->idle_since = now;
	hot->activity = activity;
	hot->polls_since_clock = 0;
	if (now >= hot->sweep_at) {
		hot->sweep_at = now + SWEEP_PERIOD;
		sweep(cq);
	}
	if (now - hot->idle_since < PATIENCE)
		return false;
	if (now >= crowded_until)
		return true;
	if (now - hot->idle_since < CROWDED_PATIENCE)
		return false;
	hot->idle_since = now;
	return true;
}

bool hot_set_move(struct cq *cq)
{
	struct hot_set *hot = &cq->hot;

	admit_offered(cq);
	visit_all(hot);
	hot->polls_since_arming += hot->polls_since_arming < POLLS_BEFORE_LEASE;
	hot->idle_polls += hot->idle_polls < POLLS_PER_CLOCK;
	return UNLIKELY(++hot->polls_since_clock >= POLLS_PER_CLOCK) && look_at_clock(cq);
}

void hot_set_end_leases(struct cq *cq)
{
	admit_offered(cq);
	cq->hot.polls_since_arming = 0;
	for (unsigned i = 0; i < cq->hot.count; i++) {
		struct mover *mover = cq->hot.entries[i].mover;

		if (!mover->leased)
			continue;
		lock_take(&mover->lock);
		mover_end_lease(mover);
		lock_release(&mover->lock);
	}
}

void hot_set_clear(struct cq *cq)
{
	admit_offered(cq);
	while (cq->hot.count)
		evict(cq, 0);
}

/* Yielding suits a crowd of pollers. Beside threads that compute it gives up a whole slice each time,
 * while a short sleep earns the CPU back as soon as it ends. */
void hot_set_give_way(void)
{
	leases_give_up_idle();

	uint64_t start = clock_now();

	if (start < crowded_until) {
		nanosleep(&(struct timespec){.tv_nsec = NAP}, NULL);
		return;
	}
	sched_yield();

	uint64_t now = clock_now();

	if (now - start > LONG_YIELD)
		crowded_until = now + CROWDED_TIME;
}
