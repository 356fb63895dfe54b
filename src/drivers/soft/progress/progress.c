#include "drivers/soft/progress/progress.h"

#include "base/cores.h"
#include "base/settings.h"
#include "drivers/soft/progress/cq.h"
#include "drivers/soft/progress/guest.h"

#include <stdlib.h>
#include <string.h>

enum { SPINS_PER_CLOCK = 4 };

struct lease_timer {
	struct actor actor;
	struct lock lock;
	struct list leases;
	struct lease_timer *next;
};

static _Atomic(struct lease_timer *) lease_timers;

struct polling unpolled;

#define ANY_OUTPUT (TO(OUTPUT_IDLE) | TO(OUTPUT_GATHERING) | TO(OUTPUT_BLOCKED) | TO(OUTPUT_BROKEN))

const struct state output_states[] = {
	[OUTPUT_IDLE] = {"idle", ANY_OUTPUT},
	[OUTPUT_GATHERING] = {"gathering", ANY_OUTPUT},
	[OUTPUT_BLOCKED] = {"blocked", ANY_OUTPUT},
	[OUTPUT_BROKEN] = {"broken", TO(OUTPUT_IDLE)},
};

static void set_owner(struct progress_source *source, enum progress_owner to)
{
	static const struct state owners[] = {
		[OWNER_THREAD] = {"thread", TO(OWNER_POSTER) | TO(OWNER_POLLER) | TO(OWNER_NONE)},
		[OWNER_POSTER] = {"poster", TO(OWNER_THREAD) | TO(OWNER_POLLER)},
		[OWNER_POLLER] = {"poller", TO(OWNER_THREAD) | TO(OWNER_POSTER)},
		[OWNER_NONE] = {"none", 0},
	};

	assert(progress_is_mine(source));
	state_change(owners, "owner of", source->number, source->owner, to);
	source->owner = to;
}

static void expire(struct progress_source *source)
{
	source->polled = false;
	source->lease_expired = true;
	actor_kick(&source->actor);
}

static void lease_timer_run(struct actor *actor, uint32_t events)
{
	struct lease_timer *lease_timer = CONTAINER_OF(actor, struct lease_timer, actor);

	bool has_expired = false;

	(void)events;
	lock_take(&lease_timer->lock);
	LIST_EACH(node, &lease_timer->leases) {
		struct progress_source *source = CONTAINER_OF(node, struct polling, lease)->source;

		if (!atomic_exchange_explicit(&source->polled, false, memory_order_relaxed)) {
			expire(source);
			has_expired = true;
		}
	}

	bool goes_on = !list_is_empty(&lease_timer->leases);
	uint64_t now = clock_now();

	lock_release(&lease_timer->lock);
	/* A poller that keeps its leases is not held up for a look at the load. */
	if (has_expired || cores_crowding() > 1)
		cores_review(now);
	if (goes_on)
		actor_wake_by(actor, now + lease_tick(cores_crowding()));
}

void leases_give_up_idle(void)
{
	for (struct lease_timer *lease_timer = lease_timers; lease_timer;
	     lease_timer = lease_timer->next) {
		if (!lock_try(&lease_timer->lock))
			continue;
		LIST_EACH(node, &lease_timer->leases) {
			struct progress_source *source =
				CONTAINER_OF(node, struct polling, lease)->source;

			if (pthread_equal(polling_of(source)->leaseholder, pthread_self()) &&
			    !source->lease_expired &&
			    !atomic_exchange_explicit(&source->polled_lately, false,
						      memory_order_relaxed))
				expire(source);
		}
		lock_release(&lease_timer->lock);
	}
}

void lease_timers_start(void)
{
	lease_timers = NULL;
}

static struct lease_timer *find_lease_timer(const struct roi_loop *loop)
{
	struct lease_timer *lease_timer = lease_timers;

	while (lease_timer && lease_timer->actor.loop != loop)
		lease_timer = lease_timer->next;
	return lease_timer;
}

struct lease_timer *lease_timer_of(struct roi_loop *loop)
{
	static const struct actor_ops ops = {.run = lease_timer_run};
	struct lease_timer *lease_timer = find_lease_timer(loop);

	if (lease_timer || !(lease_timer = calloc(1, sizeof *lease_timer)))
		return lease_timer;
	actor_init(&lease_timer->actor, &ops, loop);
	list_init(&lease_timer->leases);
	lease_timer->next = lease_timers;
	lease_timers = lease_timer;
	return lease_timer;
}

static void watch_link(struct progress_source *source, bool waiting)
{
	struct link *link = source->link;
	uint32_t events = progress_is_leased(source) ? 0 : link->events;

	if (source->input_paused && events)
		events = (events & ~(uint32_t)EPOLLIN) | (source->hung_up ? 0 : EPOLLRDHUP);
	if (source->output == OUTPUT_BROKEN)
		events &= ~(uint32_t)EPOLLOUT;

	int error = actor_watch(&source->actor, link->fd, events);

	if (UNLIKELY(error)) {
		log_warn("cannot watch the connection to %s, so it is polled: %s",
			 address_text(&link->peer).text, strerror(error));
		actor_wake_by(&source->actor, clock_now() + LEASE_TICK);
	}
	if (!waiting && !source->link_waiting)
		return;
	source->link_waiting = waiting;
	if (link->ops->set_waiting(link, waiting) && !source->input_paused)
		source->unfinished = true;
}

/* One at a time: a joint load of flags just written waits for every earlier store, the ring's too. */
static inline bool has_left_work(const volatile struct progress_source *source)
{
	return source->unfinished || source->owes_ack ||
	       (unsigned)source->output - OUTPUT_GATHERING <= OUTPUT_BLOCKED - OUTPUT_GATHERING;
}

/* Carrying one out may bring another to light. */
void progress_carry_out_failure(struct progress_source *source)
{
	while (source->has_failure) {
		source->has_failure = false;
		source->ops->on_failure(source);
	}
}

static uint64_t health_check_period(const struct progress_source *source)
{
	return source->times_silences ? SHORTEST_SILENCE : HEALTH_CHECK_PERIOD;
}

void progress_rearm(struct progress_source *source)
{
	assert(progress_is_mine(source));
	if (UNLIKELY(source->has_failure))
		progress_carry_out_failure(source);
	if (progress_is_guest(source)) {
		guest_settle(source);
		source = source->host;
	}

	struct link *link = source->link;
	bool leased = progress_is_leased(source);

	if (link) {
		if (!leased || (source->link_waiting && !source->is_dozing))
			watch_link(source, !leased && !source->spin_until);
		if (UNLIKELY(!source->check_at) && source->activity != source->checked_activity) {
			source->check_at = clock_now() + health_check_period(source);
			actor_wake_by(&source->actor, source->check_at);
		}
		if (UNLIKELY(link->deadline))
			actor_wake_by(&source->actor, link->deadline);
		atomic_store_explicit(&source->poll_fd, link->in_memory ? -1 : link->fd,
				      memory_order_relaxed);
	}
	if (has_left_work(source) || (link && link->has_input))
		atomic_store_explicit(&source->has_work, true, memory_order_relaxed);
	if (UNLIKELY(source->wants_control) || (!leased && source->unfinished) ||
	    (UNLIKELY(source->is_dozing) && has_left_work(source)))
		actor_kick(&source->actor);
}

bool progress_gathers_for_thread(struct progress_source *host)
{
	struct polling *polling = polling_of(host);

	if (progress_owner(host) != OWNER_THREAD || polling == &unpolled)
		return false;

	uint64_t now = clock_now();

	if (atomic_exchange_explicit(&polling->was_asked, false, memory_order_relaxed))
		polling->posts.last_at = 0;
	if (!post_run_extend(&polling->posts, host->segments, now))
		return false;
	if (host->output == OUTPUT_IDLE)
		actor_wake_by(&host->actor, now + GATHER_TIME);
	return true;
}

void progress_move(struct progress_source *source)
{
	struct progress_source *host = source->host;

	if (host != source)
		guest_enlist(source);
	host->has_work = true;
	progress_poll(host);
	/* The guest may have left it meanwhile. */
	progress_rearm(host);
}

void progress_wake(struct progress_source *source)
{
	source->has_work = true;
	actor_kick(&source->actor);
}

static bool any_queue_is_armed(const struct progress_source *source)
{
	for (size_t i = 0; i < CQS_PER_SOURCE; i++) {
		const struct cq *cq =
			atomic_load_explicit(&polling_of(source)->active_in[i], memory_order_relaxed);

		if (cq && cq_is_armed(cq))
			return true;
	}
	return false;
}

void progress_lease(struct progress_source *source, struct lease_timer *timer, enum progress_owner as)
{
	if (progress_is_leased(source)) {
		set_owner(source, as);
		return;
	}
	if (!source->link || source->polling == &unpolled ||
	    (as != OWNER_WAITER && any_queue_is_armed(source)))
		return;

	uint64_t now = clock_now();

	if (now < polling_of(source)->ban.until)
		return;
	set_owner(source, as == OWNER_WAITER ? OWNER_POLLER : as);
	polling_of(source)->waiter = as == OWNER_WAITER ? &lock_thread_is_ours : NULL;
	source->lease_expired = false;
	source->spin_until = 0;
	polling_of(source)->lease_timer = timer;
	polling_of(source)->leaseholder = pthread_self();
	watch_link(source, false);
	lock_take(&timer->lock);
	list_append(&timer->leases, &polling_of(source)->lease);
	actor_wake_by(&timer->actor, now + lease_tick(cores_crowding()));
	lock_release(&timer->lock);
}

void progress_poll_in_post(struct progress_source *source)
{
	struct lease_timer *lease_timer =
		progress_is_leased(source) ? NULL : find_lease_timer(source->actor.loop);

	if (lease_timer)
		progress_lease(source, lease_timer, OWNER_POSTER);
	/* Arming does not wait for a post, so it may have missed the lease. */
	if (!polling_of(source)->waiter && any_queue_is_armed(source))
		progress_end_lease(source);
	if (!progress_is_leased(source))
		return;
	atomic_store_explicit(&source->polled, true, memory_order_relaxed);
	atomic_store_explicit(&source->polled_lately, true, memory_order_relaxed);
	source->ops->poll(source, source->output == OUTPUT_BLOCKED || source->owes_ack);
	progress_rearm(source);
}

static void drop_lease(struct progress_source *source)
{
	if (!progress_is_leased(source))
		return;
	set_owner(source, OWNER_THREAD);
	polling_of(source)->waiter = NULL;
	source->is_dozing = false;
	lock_take(&polling_of(source)->lease_timer->lock);
	list_remove(&polling_of(source)->lease);
	lock_release(&polling_of(source)->lease_timer->lock);
}

/* Other threads' posts must not gather meanwhile, and what they leave is the vector's thread's. */
bool progress_doze(struct progress_source *source)
{
	struct link *link = source->link;

	set_owner(source, OWNER_POSTER);
	source->is_dozing = source->link_waiting = true;
	return !link->ops->set_waiting(link, true) && !source->unfinished && !source->owes_ack &&
	       source->output != OUTPUT_GATHERING;
}

void progress_end_doze(struct progress_source *source)
{
	if (!source->is_dozing)
		return;
	source->is_dozing = false;
	source->polled = source->has_work = true;
	set_owner(source, OWNER_POLLER);
	watch_link(source, false);
}

void progress_end_lease(struct progress_source *source)
{
	if (!progress_is_leased(source))
		return;
	drop_lease(source);
	if (source->has_work)
		progress_poll(source);
	progress_rearm(source);
}

static void pass_events(struct progress_source *source, uint32_t events, uint64_t now)
{
	struct link *link = source->link;

	if (source->input_paused && (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)))
		source->hung_up = true;
	link->ops->on_event(link, events, now);
}

/* A turn of the loop takes as long as a dozen messages in memory, so a stream gets more than one poll.
 */
static void keep_polling(struct progress_source *source, uint64_t until)
{
	do
		for (int i = 0; i < SPINS_PER_CLOCK; i++)
			progress_poll(source);
	while (!source->polled && !source->has_failure && clock_now() < until);
}

static void poll_on_thread(struct progress_source *source, uint64_t now)
{
	bool expired = progress_is_leased(source) && source->lease_expired && !source->polled;
	bool had_gathered = source->output == OUTPUT_GATHERING,
	     had_waiter = polling_of(source)->waiter && !source->is_dozing;
	unsigned served = source->served, segments = source->segments;

	source->lease_expired = false;
	if (expired)
		drop_lease(source);
	source->on_thread = true;
	progress_poll(source);
	if (source->spin_until && source->link)
		keep_polling(source, now + TURN_TIME);
	source->on_thread = false;
	/* The program polled and then turned away, while the peer or its own posts were waiting. */
	if (expired &&
	    (had_gathered || source->served != served || (had_waiter && source->segments != segments)))
		ban_leases(&polling_of(source)->ban, cores_crowding(), now);

	unsigned moved = source->segments - segments;
	bool was_spinning = source->spin_until;

	/* Lone requests that keep coming are worth staying awake for, as a burst is. */
	if (source->served != served && !was_spinning && source->polling != &unpolled) {
		if (now - polling_of(source)->served_at < 2 * SPIN_TIME && cores_are_free(now))
			moved += SEGMENTS_OF_A_BURST;
		polling_of(source)->served_at = now;
	}

	if (moved >= SEGMENTS_OF_A_BURST && !was_spinning)
		cores_review(now);
	if (progress_is_leased(source) || source->polled || !source->link || cores_crowding() > 1)
		source->spin_until = 0;
	else
		source->spin_until =
			spin_deadline(source->spin_until, moved, moved ? clock_now() : now);
	source->unfinished |= was_spinning && !source->spin_until && source->owes_ack;
	if (!progress_is_leased(source))
		atomic_store_explicit(&source->polled, false, memory_order_relaxed);
}

/* A link is checked each second while it has traffic or asks for it, and then left alone. */
static void check_health(struct progress_source *source, uint64_t now)
{
	if (!source->link || !source->check_at || now < source->check_at)
		return;

	unsigned activity = source->activity;
	bool again = source->link->ops->check_health(source->link, now) ||
		     activity != source->checked_activity;

	source->checked_activity = activity;
	source->check_at = again ? now + health_check_period(source) : 0;
}

static void progress_run(struct actor *actor, uint32_t events)
{
	struct progress_source *source = CONTAINER_OF(actor, struct progress_source, actor);

	progress_lock(source);
	if (source->owner == OWNER_NONE) {
		progress_unlock(source);
		return;
	}

	uint64_t now = clock_now();
	struct progress_source *host = source->host;

	if (host != source) {
		guest_enlist(source);
		host->has_work = true;
	} else if (source->link) {
		pass_events(source, events, now);
		check_health(source, now);
	}
	poll_on_thread(host, now);
	if (source->has_failure)
		progress_rearm(source);
	actor_wake_by(actor, earlier_deadline(source->ops->on_timer(source, now), source->check_at));

	bool wants_control = source->wants_control;

	source->wants_control = false;
	progress_rearm(source);
	if (host != source->host)
		progress_rearm(host);
	if (host->spin_until)
		actor_kick(&host->actor);
	progress_unlock(source);
	if (wants_control)
		source->ops->control(source);
}

static void progress_free(struct actor *actor)
{
	struct progress_source *source = CONTAINER_OF(actor, struct progress_source, actor);

	guest_drop_lock(source);
	if (source->polling != &unpolled)
		free(source->polling);
	source->ops->free(source);
}

void progress_init(struct progress_source *source, const struct progress_ops *ops,
		   struct roi_loop *loop)
{
	static const struct actor_ops actor_ops = {.run = progress_run, .free = progress_free};

	source->ops = ops;
	source->host = source;
	source->polling = &unpolled;
	source->lock = &source->own_lock;
	source->own_lock.may_bias = true;
	source->times_silences = settings()->timeouts == TIMEOUTS_EXACT || settings_want_checks();
	source->poll_fd = -1;
	actor_init(&source->actor, &actor_ops, loop);
}

void progress_close(struct progress_source *source)
{
	drop_lease(source);
	set_owner(source, OWNER_NONE);
	actor_stop(&source->actor);
}

void progress_attach(struct progress_source *source, struct link *link)
{
	if (link->host) {
		drop_lease(source);
		guest_join(source, link->host);
		link->guest = source;
	}
	source->link = link;
	link->owner = &source->actor;
	source->link_waiting = true;
	/* Input may have come in with the handshake's last bytes. */
	source->unfinished = true;
	progress_note_traffic(source);
}

struct link *progress_detach(struct progress_source *source)
{
	struct link *link = source->link;

	if (progress_is_guest(source))
		guest_leave(source);
	drop_lease(source);
	actor_watch(&source->actor, -1, 0);
	source->link = NULL;
	source->poll_fd = -1;
	progress_set_output(source, OUTPUT_IDLE);
	source->unfinished = source->owes_ack = source->input_paused = source->hung_up = false;
	source->spin_until = source->check_at = 0;
	return link;
}
