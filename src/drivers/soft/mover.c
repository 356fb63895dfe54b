#include "drivers/soft/mover.h"

#include "base/clock.h"
#include "base/log.h"
#include "drivers/soft/cq.h"

#include <stdlib.h>
#include <string.h>

#define LEASE_TICK MILLISECOND
#define TURN_TIME (10 * MICROSECOND)
#define VISITS_PER_CLOCK 4
#define REVIEW_PERIOD SECOND
/* How long the thread keeps looking after a burst, which spares the sender a wake-up for the next. */
#define SPIN_TIME (50 * MICROSECOND)
/* How long a mover stays with the thread after a lease held something up. It doubles if that recurs. */
#define SHORTEST_BAN (2 * MILLISECOND)
#define LONGEST_BAN (512 * MILLISECOND)

struct lessor {
	struct actor actor;
	struct lock lock;
	struct list leases;
	struct lessor *next;
};

static _Atomic(struct lessor *) lessors;

static void expire(struct mover *mover)
{
	mover->polled = false;
	mover->lease_expired = true;
	actor_kick(&mover->actor);
}

static void lessor_run(struct actor *actor, uint32_t events)
{
	struct lessor *lessor = CONTAINER_OF(actor, struct lessor, actor);

	(void)events;
	lock_take(&lessor->lock);
	LIST_EACH(node, &lessor->leases) {
		struct mover *mover = CONTAINER_OF(node, struct mover, lease);

		if (!atomic_exchange_explicit(&mover->polled, false, memory_order_relaxed))
			expire(mover);
	}
	if (!list_is_empty(&lessor->leases))
		actor_wake_by(actor, clock_now() + LEASE_TICK);
	lock_release(&lessor->lock);
}

void leases_give_up_idle(void)
{
	for (struct lessor *lessor = lessors; lessor; lessor = lessor->next) {
		if (!lock_try(&lessor->lock))
			continue;
		LIST_EACH(node, &lessor->leases) {
			struct mover *mover = CONTAINER_OF(node, struct mover, lease);

			if (pthread_equal(mover->leaseholder, pthread_self()) &&
			    !mover->lease_expired &&
			    !atomic_exchange_explicit(&mover->polled_lately, false,
						      memory_order_relaxed))
				expire(mover);
		}
		lock_release(&lessor->lock);
	}
}

void lessors_start(void)
{
	lessors = NULL;
}

static struct lessor *find_lessor(const struct roi_loop *loop)
{
	struct lessor *lessor = lessors;

	while (lessor && lessor->actor.loop != loop)
		lessor = lessor->next;
	return lessor;
}

struct lessor *lessor_of(struct roi_loop *loop)
{
	static const struct actor_ops ops = {.run = lessor_run};
	struct lessor *lessor = find_lessor(loop);

	if (lessor || !(lessor = calloc(1, sizeof *lessor)))
		return lessor;
	actor_init(&lessor->actor, &ops, loop);
	list_init(&lessor->leases);
	lessor->next = lessors;
	lessors = lessor;
	return lessor;
}

static bool is_leased(const struct mover *mover)
{
	return atomic_load_explicit(&mover->leased, memory_order_relaxed);
}

static void watch_link(struct mover *mover, bool waiting)
{
	struct link *link = mover->link;
	uint32_t events = is_leased(mover) ? 0 : link->events;

	if (mover->input_paused && events)
		events = (events & ~(uint32_t)EPOLLIN) | (mover->hung_up ? 0 : EPOLLRDHUP);
	if (mover->output_broken)
		events &= ~(uint32_t)EPOLLOUT;

	int error = actor_watch(&mover->actor, link->fd, events);

	if (UNLIKELY(error)) {
		log_warn("cannot watch the connection to %s, so it is polled: %s",
			 address_text(&link->peer).text, strerror(error));
		actor_wake_by(&mover->actor, clock_now() + LEASE_TICK);
	}
	if (!waiting && !mover->link_waiting)
		return;
	mover->link_waiting = waiting;
	if (link->ops->set_waiting(link, waiting) && !mover->input_paused)
		mover->unfinished = true;
}

/* One at a time: a joint load of flags just written waits for every earlier store, the ring's too. */
static inline bool has_left_work(const volatile struct mover *mover)
{
	return mover->unfinished || mover->holding || mover->owes_ack || mover->blocked;
}

void mover_settle(struct mover *mover)
{
	struct link *link = mover->link;
	bool leased = is_leased(mover);

	if (link) {
		if (!leased || mover->link_waiting)
			watch_link(mover, !leased && !mover->spin_until);
		if (UNLIKELY(!mover->review_at) && mover->activity != mover->reviewed_activity) {
			mover->review_at = clock_now() + REVIEW_PERIOD;
			actor_wake_by(&mover->actor, mover->review_at);
		}
		if (UNLIKELY(link->deadline))
			actor_wake_by(&mover->actor, link->deadline);
		atomic_store_explicit(&mover->poll_fd, link->in_memory ? -1 : link->fd,
				      memory_order_relaxed);
	}
	if (has_left_work(mover) || (link && link->has_input))
		atomic_store_explicit(&mover->has_work, true, memory_order_relaxed);
	if (UNLIKELY(mover->wants_control) || (!leased && mover->unfinished))
		actor_kick(&mover->actor);
}

void mover_prod(struct mover *mover)
{
	mover->has_work = true;
	actor_kick(&mover->actor);
}

static bool any_queue_is_armed(const struct mover *mover)
{
	for (size_t i = 0; i < MOVER_QUEUES; i++) {
		const struct cq *cq = atomic_load_explicit(&mover->hot_in[i], memory_order_relaxed);

		if (cq && cq_is_armed(cq))
			return true;
	}
	return false;
}

void mover_lease(struct mover *mover, struct lessor *lessor)
{
	if (!mover->link || any_queue_is_armed(mover))
		return;

	uint64_t now = clock_now();

	if (now < mover->unleasable_until)
		return;
	mover->leased = true;
	mover->lease_expired = false;
	mover->spin_until = 0;
	mover->lessor = lessor;
	mover->leaseholder = pthread_self();
	watch_link(mover, false);
	lock_take(&lessor->lock);
	list_append(&lessor->leases, &mover->lease);
	actor_wake_by(&lessor->actor, now + LEASE_TICK);
	lock_release(&lessor->lock);
}

void mover_stand_in_for_poll(struct mover *mover)
{
	struct lessor *lessor = is_leased(mover) ? NULL : find_lessor(mover->actor.loop);

	if (lessor)
		mover_lease(mover, lessor);
	/* Arming does not wait for a post, so it may have missed the lease. */
	if (any_queue_is_armed(mover))
		mover_end_lease(mover);
	if (!is_leased(mover))
		return;
	atomic_store_explicit(&mover->polled, true, memory_order_relaxed);
	atomic_store_explicit(&mover->polled_lately, true, memory_order_relaxed);
	mover->ops->visit(mover, mover->blocked || mover->owes_ack);
}

static void drop_lease(struct mover *mover)
{
	if (!is_leased(mover))
		return;
	mover->leased = false;
	mover->may_gather = false;
	lock_take(&mover->lessor->lock);
	list_remove(&mover->lease);
	lock_release(&mover->lessor->lock);
}

void mover_end_lease(struct mover *mover)
{
	if (!is_leased(mover))
		return;
	drop_lease(mover);
	if (mover->has_work)
		mover_visit(mover);
	mover_settle(mover);
}

/* The program polled and then turned away, while the peer or its own posts were waiting. */
static void ban_leases(struct mover *mover, uint64_t now)
{
	bool recurs = now < mover->unleasable_until + 2 * mover->unleasable_for + 4 * LEASE_TICK;

	mover->unleasable_for = recurs ? MIN(4 * mover->unleasable_for, LONGEST_BAN) : SHORTEST_BAN;
	mover->unleasable_until = now + mover->unleasable_for;
}

static void tend_link(struct mover *mover, uint32_t events, uint64_t now)
{
	struct link *link = mover->link;

	if (mover->input_paused && (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)))
		mover->hung_up = true;
	link->ops->tend(link, events, now);
}

/* A turn of the loop takes as long as a dozen messages in memory, so a stream gets more than one visit.
 */
static void keep_visiting(struct mover *mover, uint64_t until)
{
	do
		for (int i = 0; i < VISITS_PER_CLOCK; i++)
			mover_visit(mover);
	while (!mover->polled && clock_now() < until);
}

static void visit_on_thread(struct mover *mover, uint64_t now)
{
	bool expired = is_leased(mover) && mover->lease_expired && !mover->polled;
	bool held = mover->holding;
	unsigned served = mover->served, segments = mover->segments;

	mover->lease_expired = false;
	if (expired)
		drop_lease(mover);
	mover->on_thread = true;
	mover_visit(mover);
	if (mover->spin_until && mover->link && mover->link->in_memory)
		keep_visiting(mover, now + TURN_TIME);
	mover->on_thread = false;
	if (expired && (held || mover->served != served))
		ban_leases(mover, now);

	unsigned moved = mover->segments - segments;
	bool was_spinning = mover->spin_until;

	if (is_leased(mover) || mover->polled || !mover->link)
		mover->spin_until = 0;
	else if (moved > 2 || (moved && mover->spin_until))
		mover->spin_until = clock_now() + SPIN_TIME;
	else if (now >= mover->spin_until)
		mover->spin_until = 0;
	mover->unfinished |= was_spinning && !mover->spin_until && mover->owes_ack;
	if (!is_leased(mover))
		atomic_store_explicit(&mover->polled, false, memory_order_relaxed);
}

/* A link is reviewed each second while it has traffic or asks for it, and then left alone. */
static void review_link(struct mover *mover, uint64_t now)
{
	if (!mover->link || !mover->review_at || now < mover->review_at)
		return;

	unsigned activity = mover->activity;
	bool again = mover->link->ops->review(mover->link, now) || activity != mover->reviewed_activity;

	mover->reviewed_activity = activity;
	mover->review_at = again ? now + REVIEW_PERIOD : 0;
}

static void mover_run(struct actor *actor, uint32_t events)
{
	struct mover *mover = CONTAINER_OF(actor, struct mover, actor);

	lock_take(&mover->lock);
	if (mover->closed) {
		lock_release(&mover->lock);
		return;
	}

	uint64_t now = clock_now();

	if (mover->link)
		tend_link(mover, events, now);
	review_link(mover, now);
	visit_on_thread(mover, now);
	actor_wake_by(actor, earlier_deadline(mover->ops->attend(mover, now), mover->review_at));

	bool wants_control = mover->wants_control;

	mover->wants_control = false;
	mover_settle(mover);
	if (mover->spin_until)
		actor_kick(actor);
	lock_release(&mover->lock);
	if (wants_control)
		mover->ops->control(mover);
}

static void mover_free(struct actor *actor)
{
	struct mover *mover = CONTAINER_OF(actor, struct mover, actor);

	mover->ops->free(mover);
}

void mover_init(struct mover *mover, const struct mover_ops *ops, struct roi_loop *loop)
{
	static const struct actor_ops actor_ops = {.run = mover_run, .free = mover_free};

	mover->ops = ops;
	mover->lock.may_favour = true;
	mover->poll_fd = -1;
	actor_init(&mover->actor, &actor_ops, loop);
}

void mover_close(struct mover *mover)
{
	drop_lease(mover);
	mover->closed = true;
	actor_stop(&mover->actor);
}

void mover_attach(struct mover *mover, struct link *link)
{
	mover->link = link;
	link->owner = &mover->actor;
	mover->link_waiting = true;
	/* Input may have come in with the handshake's last bytes. */
	mover->unfinished = true;
	mover_note_traffic(mover);
}

struct link *mover_detach(struct mover *mover)
{
	struct link *link = mover->link;

	drop_lease(mover);
	actor_watch(&mover->actor, -1, 0);
	mover->link = NULL;
	mover->poll_fd = -1;
	mover->unfinished = mover->holding = mover->owes_ack = mover->blocked = false;
	mover->input_paused = mover->output_broken = mover->hung_up = false;
	mover->spin_until = mover->review_at = 0;
	return link;
}
