#include "drivers/soft/progress/waiter.h"

#include "base/cores.h"
#include "base/fd.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	MOST_SOURCES = 32,
	MOST_DESCRIPTORS = 64, /* of the caller's */
	/* While spinning on rings or on one socket, the caller's are looked at once in this many
	   rounds. */
	ROUNDS_PER_LOOK = 8,
	/* Enough for every acknowledgement that waits for a ride to give up. */
	POLLS_BEFORE_SLEEP = 20,
	IDLE_WAITS = 4096,
};

struct followed {
	struct progress_source *source; /* with a reference */
	struct lease_timer *timer;
	unsigned activity, idle_waits;
};

struct waiter {
	unsigned generation, count;
	bool is_waiting, was_interrupted;
	sigset_t mask; /* the caller's */
	uint64_t left_at;
	struct spin_record spin;
	struct followed followed[MOST_SOURCES];
	const struct pollfd *callers;
	struct pollfd fds[MOST_SOURCES + MOST_DESCRIPTORS]; /* the sources', then the caller's */
};

_Thread_local unsigned waiter_notifications;

static _Thread_local struct waiter *own __attribute__((tls_model("initial-exec")));
static pthread_key_t thread_end;

static void let_go(struct progress_source *source)
{
	if (!waiter_has(source))
		return;
	progress_lock(source);
	if (waiter_has(source))
		progress_end_lease(source);
	progress_unlock(source);
}

static void unfollow(struct waiter *waiter, unsigned index)
{
	let_go(waiter->followed[index].source);
	actor_unref(&waiter->followed[index].source->actor);
	waiter->followed[index] = waiter->followed[--waiter->count];
}

static void end_thread(void *argument)
{
	struct waiter *waiter = argument;

	while (waiter->count && waiter->generation == fork_generation)
		unfollow(waiter, 0);
	own = NULL;
	free(waiter);
}

static void make_key(void)
{
	pthread_key_create(&thread_end, end_thread);
}

bool waiter_follow(struct progress_source *source, struct lease_timer *timer)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (waiter_has(source))
		return true;
	if (UNLIKELY(!own)) {
		pthread_once(&once, make_key);
		if (!(own = calloc(1, sizeof *own)))
			return false;
		pthread_setspecific(thread_end, own);
	}
	if (UNLIKELY(own->generation != fork_generation))
		*own = (struct waiter){.generation = fork_generation};
	for (unsigned i = own->count; i--;) {
		if (own->followed[i].source == source)
			return false;
		if (progress_owner(own->followed[i].source) == OWNER_NONE)
			unfollow(own, i);
	}
	if (own->count < MOST_SOURCES) {
		actor_ref(&source->actor);
		own->followed[own->count++] = (struct followed){source, timer, 0, 0};
	}
	return false;
}

/* Takes or renews the leases, and says on how many it has one. */
static unsigned take_leases(struct waiter *waiter)
{
	unsigned held = 0;

	for (unsigned i = waiter->count; i--;) {
		struct followed *followed = &waiter->followed[i];
		struct progress_source *source = followed->source;
		unsigned activity = atomic_load_explicit(&source->activity, memory_order_relaxed);

		followed->idle_waits = activity == followed->activity ? followed->idle_waits + 1 : 0;
		followed->activity = activity;
		if (progress_owner(source) == OWNER_NONE || followed->idle_waits > IDLE_WAITS) {
			unfollow(waiter, i);
			continue;
		}
		if (!progress_is_leased(source) && progress_try_lock(source)) {
			if (progress_owner(source) == OWNER_THREAD && !progress_is_guest(source))
				progress_lease(source, followed->timer, OWNER_WAITER);
			progress_unlock(source);
		}
		held += waiter_has(source);
	}
	return held;
}

/* `events` are what a sleep found on its descriptor. */
static void move(struct progress_source *source, uint32_t events)
{
	if (!progress_try_lock(source))
		return;
	if (waiter_has(source)) {
		if (events)
			source->link->ops->on_event(source->link, events, 0);
		progress_poll(source);
		progress_rearm(source);
	}
	progress_unlock(source);
}

/* Signals come here alone. Elsewhere a handler would not end the wait, and one that is slow or jumps
 * away would keep a lane locked. */
static int poll_unmasked(struct waiter *waiter, unsigned count, uint64_t time)
{
	struct timespec timeout = timespec_of(time);
	/* Not through libc, whose call is the one that may have brought the thread here. */
	int ready = (int)syscall(SYS_ppoll, waiter->fds, count, &timeout, &waiter->mask,
				 (size_t)(NSIG / 8));

	waiter->was_interrupted |= ready < 0 && errno == EINTR;
	return ready;
}

static void hold_signals(struct waiter *waiter)
{
	static const int faults[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS};
	sigset_t held;

	sigfillset(&held);
	for (size_t i = 0; i < COUNT_OF(faults); i++)
		sigdelset(&held, faults[i]);
	pthread_sigmask(SIG_BLOCK, &held, &waiter->mask);
	waiter->was_interrupted = false;
}

static int ask(struct waiter *waiter, unsigned count, uint64_t time)
{
	/* Each time, since a source may have been dropped. */
	memcpy(waiter->fds + waiter->count, waiter->callers, count * sizeof *waiter->callers);
	return poll_unmasked(waiter, waiter->count + count, time);
}

static bool callers_are_ready(const struct waiter *waiter, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		if (waiter->fds[waiter->count + i].revents)
			return true;
	return false;
}

/* One round with no sleep. True after a signal, or if it `looks` and a descriptor of the caller's is
 * ready. */
static bool move_all(struct waiter *waiter, unsigned count, bool looks, unsigned notifications)
{
	unsigned sockets = 0;

	for (unsigned i = 0; i < waiter->count; i++)
		sockets += waiter_has(waiter->followed[i].source) &&
			   waiter->followed[i].source->poll_fd >= 0;
	for (unsigned i = 0; i < waiter->count; i++) {
		struct progress_source *source = waiter->followed[i].source;
		int fd = atomic_load_explicit(&source->poll_fd, memory_order_relaxed);

		waiter->fds[i] = (struct pollfd){-1, POLLIN, 0};
		if (!waiter_has(source))
			continue;
		atomic_store_explicit(&source->polled, true, memory_order_relaxed);
		atomic_store_explicit(&source->polled_lately, true, memory_order_relaxed);
		if (fd < 0 || sockets == 1 || source->has_work)
			move(source, 0);
		else
			waiter->fds[i].fd = fd_number(fd);
	}
	if (sockets <= 1 && (!looks || notifications != waiter_notifications))
		return false;
	if (ask(waiter, count, 0) <= 0)
		return waiter->was_interrupted;
	for (unsigned i = 0; i < waiter->count; i++)
		if (waiter->fds[i].revents)
			move(waiter->followed[i].source, 0);
	return callers_are_ready(waiter, count);
}

/* Sends all that waits for a poll, and has the link wake this thread. False if there is work to do. */
static bool prepare_to_sleep(struct progress_source *source, struct pollfd *fd)
{
	*fd = (struct pollfd){.fd = -1};
	if (!waiter_has(source))
		return true;
	progress_lock(source);
	for (int i = 0; waiter_has(source) && source->has_work && i < POLLS_BEFORE_SLEEP; i++) {
		progress_poll(source);
		progress_rearm(source);
		if (source->output == OUTPUT_BLOCKED && !source->unfinished)
			break;
	}

	bool is_idle = !waiter_has(source) || progress_doze(source);

	if (waiter_has(source))
		*fd = (struct pollfd){fd_number(source->link->fd), (short)source->link->events, 0};
	progress_unlock(source);
	return is_idle;
}

static void wake(struct progress_source *source, const struct pollfd *fd)
{
	if (fd->fd < 0)
		return;
	progress_lock(source);
	/* Its lease may have expired, and another thread may be dozing on it. */
	if (waiter_has(source))
		progress_end_doze(source);
	progress_unlock(source);
	if (fd->revents)
		move(source, (uint32_t)fd->revents);
}

/* As ppoll(). */
static int sleep_once(struct waiter *waiter, unsigned count, uint64_t time, unsigned notifications)
{
	bool is_idle = true;

	for (unsigned i = 0; i < waiter->count; i++)
		is_idle &= prepare_to_sleep(waiter->followed[i].source, &waiter->fds[i]);

	int ready = ask(waiter, count, is_idle && notifications == waiter_notifications ? time : 0);

	for (unsigned i = 0; i < waiter->count; i++)
		wake(waiter->followed[i].source, &waiter->fds[i]);
	return ready;
}

/* Yielding lets a peer run that the scheduler has put on the same core. */
static bool spin(struct waiter *waiter, unsigned count, uint64_t until, unsigned notifications)
{
	for (unsigned round = 1;; round++) {
		bool looks = round % ROUNDS_PER_LOOK == 0;

		if (move_all(waiter, count, looks, notifications) ||
		    notifications != waiter_notifications)
			return true;
		if (looks && clock_now() >= until)
			return false;
		if (looks && round > ROUNDS_PER_LOOK)
			sched_yield();
	}
}

static roi_status wait_leased(struct waiter *waiter, unsigned count, uint64_t began, uint64_t timeout)
{
	unsigned notifications = waiter_notifications;

	if (move_all(waiter, count, false, notifications) || notifications != waiter_notifications)
		return ROI_OK;
	if (!timeout)
		return ROI_TIMEOUT;
	if (spin_is_worthwhile(&waiter->spin) && cores_are_free(began)) {
		bool has_paid = spin(waiter, count, began + MIN(timeout, SPIN_TIME), notifications);

		spin_note_outcome(&waiter->spin, has_paid);
		if (has_paid)
			return ROI_OK;
	}
	for (uint64_t now, deadline = began + MIN(timeout, LONGEST_DOZE);
	     (now = clock_now()) < deadline;) {
		int ready = sleep_once(waiter, count, deadline - now, notifications);

		if (notifications != waiter_notifications ||
		    (ready > 0 && callers_are_ready(waiter, count))) {
			spin_note_sleep(&waiter->spin, clock_now() - began);
			return ROI_OK;
		}
		if (ready < 0 || !take_leases(waiter))
			break;
		if (move_all(waiter, count, false, notifications))
			return ROI_OK;
	}
	return notifications != waiter_notifications ? ROI_OK : ROI_TIMEOUT;
}

/* A signal handler may call poll() while its thread is in a verb. */
static bool has_interrupted_a_verb(const struct waiter *waiter)
{
	for (unsigned i = 0; i < waiter->count; i++)
		if (progress_is_mine(waiter->followed[i].source))
			return true;
	return false;
}

static bool has_leases(const struct waiter *waiter)
{
	for (unsigned i = 0; i < waiter->count; i++)
		if (waiter_has(waiter->followed[i].source))
			return true;
	return false;
}

roi_status waiter_wait(const struct pollfd *fds, uint32_t count, uint64_t timeout_ns)
{
	struct waiter *waiter = own;

	if (!waiter || waiter->generation != fork_generation || waiter->is_waiting ||
	    has_interrupted_a_verb(waiter))
		return ROI_TIMEOUT;

	uint64_t now = clock_now();
	roi_status status = ROI_TIMEOUT;
	/* For a lone message, taking a lease costs more than it saves. */
	bool helps =
		waiter->count && count <= MOST_DESCRIPTORS && now - waiter->left_at < BUSY_WAIT_GAP;

	waiter->left_at = now;
	if (!helps && !has_leases(waiter))
		return status;
	hold_signals(waiter);
	waiter->is_waiting = true;
	if (helps && take_leases(waiter)) {
		waiter->callers = fds;
		status = wait_leased(waiter, count, now, timeout_ns);
		waiter->left_at = clock_now();
	}
	if (status == ROI_TIMEOUT && timeout_ns) {
		for (unsigned i = 0; i < waiter->count; i++)
			let_go(waiter->followed[i].source);
		poll_unmasked(waiter, 0, 0);
	}
	/* Even after a notification, which may be for a descriptor that is not the caller's. */
	if (waiter->was_interrupted && timeout_ns)
		status = ROI_INTERRUPTED;
	waiter->is_waiting = false;
	pthread_sigmask(SIG_SETMASK, &waiter->mask, NULL);
	return status;
}
