#include "base/loop.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/lock.h"
#include "base/valgrind.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { EVENTS_PER_WAIT = 64, KICKS_PER_TURN = 64 };

struct roi_loop {
	char name[16];
	bool pinned;
	cpu_set_t cpus;
	pthread_mutex_t starting;
	atomic_bool started;
	_Atomic pid_t thread_id;
	int epoll_fd, wake_fd;

	/* It guards the rest, and nothing else is taken under it. */
	struct lock lock;
	struct actor **by_fd;
	size_t by_fd_size;
	struct heap timers;
	struct list kicked;
	bool asleep;
	uint64_t sleep_deadline;
	uint64_t served_until; /* deadlines up to this time have been, or are being, served */
};

struct roi_loop *loop_create(const char *thread_name, const cpu_set_t *cpus)
{
	struct roi_loop *loop = calloc(1, sizeof *loop);

	if (!loop)
		return NULL;
	snprintf(loop->name, sizeof loop->name, "%s", thread_name);
	loop->pinned = cpus != NULL;
	if (cpus)
		loop->cpus = *cpus;
	pthread_mutex_init(&loop->starting, NULL);
	loop->epoll_fd = loop->wake_fd = -1;
	list_init(&loop->kicked);
	return loop;
}

pid_t loop_thread_id(const struct roi_loop *loop)
{
	return loop->thread_id;
}

/* Releases the lock, and wakes the thread if it would sleep past `deadline`. */
static void release_and_wake(struct roi_loop *loop, uint64_t deadline)
{
	bool wake = loop->asleep && (!loop->sleep_deadline || deadline < loop->sleep_deadline);

	if (wake)
		loop->asleep = false;
	lock_release(&loop->lock);
	if (wake)
		eventfd_write(loop->wake_fd, 1);
}

/* Runs an actor found under the lock, which is released meanwhile. */
static void run_unlocked(struct roi_loop *loop, struct actor *actor, uint32_t events)
{
	actor_ref(actor);
	lock_release(&loop->lock);
	actor->ops->run(actor, events);
	actor_unref(actor);
	lock_take(&loop->lock);
}

static void run_due(struct roi_loop *loop)
{
	uint64_t now = heap_first(&loop->timers) ? clock_now() : 0;
	struct heap_node *timer;

	loop->served_until = now;
	while ((timer = heap_first(&loop->timers)) && timer->key <= now) {
		struct actor *actor = CONTAINER_OF(timer, struct actor, timer);

		heap_remove(&loop->timers, timer);
		actor->deadline = 0;
		run_unlocked(loop, actor, 0);
	}
}

/* An actor that kicks itself again waits for the next turn, behind the descriptors. */
static void run_kicked(struct roi_loop *loop)
{
	const struct list *last = loop->kicked.prev;

	for (int turn = 0; turn < KICKS_PER_TURN && !list_is_empty(&loop->kicked); turn++) {
		struct list *node = loop->kicked.next;

		list_remove(node);
		run_unlocked(loop, CONTAINER_OF(node, struct actor, kicked), 0);
		if (node == last)
			break;
	}
}

static int wait_for_events(const struct roi_loop *loop, struct epoll_event *events, bool sleep,
			   uint64_t deadline)
{
	static atomic_bool only_milliseconds;

	if (!sleep || !deadline)
		return epoll_wait(loop->epoll_fd, events, EVENTS_PER_WAIT, sleep ? -1 : 0);

	uint64_t now = clock_now(), left = deadline > now ? deadline - now : 0;

	/* Older releases of valgrind print a warning at the call. */
	if (!only_milliseconds && !valgrind_is_watching()) {
		struct timespec timeout = {(time_t)(left / SECOND), (long)(left % SECOND)};
		long count = FD_USE(loop->epoll_fd, syscall(SYS_epoll_pwait2, number, events,
							    EVENTS_PER_WAIT, &timeout, NULL, 0));

		if (count >= 0 || errno == EINTR)
			return (int)count;
		only_milliseconds = true;
	}
	left = MIN((left + MILLISECOND - 1) / MILLISECOND, INT32_MAX);
	return epoll_wait(loop->epoll_fd, events, EVENTS_PER_WAIT, (int)left);
}

static void run_descriptors(struct roi_loop *loop)
{
	struct epoll_event events[EVENTS_PER_WAIT];
	const struct heap_node *timer = heap_first(&loop->timers);
	uint64_t deadline = timer ? timer->key : 0;
	bool sleep = list_is_empty(&loop->kicked);

	loop->asleep = sleep;
	loop->sleep_deadline = deadline;
	lock_release(&loop->lock);
	int count = wait_for_events(loop, events, sleep, deadline);
	lock_take(&loop->lock);
	loop->asleep = false;

	for (int i = 0; i < count; i++) {
		int fd = events[i].data.fd;

		if (fd != loop->wake_fd && loop->by_fd[fd])
			run_unlocked(loop, loop->by_fd[fd], events[i].events);
	}
}

static void *loop_main(void *argument)
{
	struct roi_loop *loop = argument;

	lock_thread_is_ours = true;
	if (loop->pinned)
		sched_setaffinity(0, sizeof loop->cpus, &loop->cpus);
	thread_ask_for_short_slice();
	loop->thread_id = gettid();

	lock_take(&loop->lock);
	for (;;) {
		run_descriptors(loop);
		run_due(loop);
		run_kicked(loop);
	}
	return NULL;
}

static int launch(struct roi_loop *loop)
{
	loop->epoll_fd = FD_OWN(epoll_create1(EPOLL_CLOEXEC));
	loop->wake_fd = FD_OWN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));

	/* Edge-triggered, so that it never needs reading. */
	struct epoll_event wake = {.events = EPOLLIN | EPOLLET, .data.fd = loop->wake_fd};
	bool ready = loop->epoll_fd >= 0 && loop->wake_fd >= 0 &&
		     !epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, loop->wake_fd, &wake);

	if (ready)
		fd_set_waker(loop->epoll_fd, loop->wake_fd);

	int error = ready ? thread_start(loop->name, loop_main, loop) : errno;

	if (error) {
		fd_close(loop->epoll_fd);
		fd_close(loop->wake_fd);
		return error;
	}
	for (unsigned rounds = 0; !loop->thread_id;)
		back_off(&rounds);
	loop->started = true;
	return 0;
}

int loop_start(struct roi_loop *loop)
{
	if (loop->started)
		return 0;
	pthread_mutex_lock(&loop->starting);
	int error = loop->started ? 0 : launch(loop);
	pthread_mutex_unlock(&loop->starting);
	return error;
}

void actor_init(struct actor *actor, const struct actor_ops *ops, struct roi_loop *loop)
{
	*actor = (struct actor){.ops = ops, .loop = loop, .references = 1, .fd = -1};
}

void actor_ref(struct actor *actor)
{
	atomic_fetch_add_explicit(&actor->references, 1, memory_order_relaxed);
}

void actor_unref(struct actor *actor)
{
	if (atomic_fetch_sub_explicit(&actor->references, 1, memory_order_acq_rel) == 1)
		actor->ops->free(actor);
}

static struct roi_loop *lock_loop_of(struct actor *actor)
{
	for (;;) {
		struct roi_loop *loop = actor->loop;

		lock_take(&loop->lock);
		if (actor->loop == loop)
			return loop;
		lock_release(&loop->lock);
	}
}

static bool assign_fd(struct roi_loop *loop, int fd, struct actor *actor)
{
	bool room = true;

	lock_take(&loop->lock);
	if ((size_t)fd >= loop->by_fd_size) {
		size_t size = round_up_power_of_two((uint32_t)fd + 1);
		struct actor **table = reallocarray(loop->by_fd, size, sizeof(struct actor *));

		room = table != NULL;
		if (room) {
			while (loop->by_fd_size < size)
				table[loop->by_fd_size++] = NULL;
			loop->by_fd = table;
		}
	}
	if (room)
		loop->by_fd[fd] = actor;
	lock_release(&loop->lock);
	return room;
}

int actor_watch(struct actor *actor, int fd, uint32_t events)
{
	struct roi_loop *loop = actor->loop;

	if (fd < 0 || !events || actor->stopped) {
		fd = -1;
		events = 0;
	}
	if (fd == actor->fd && events == actor->events)
		return 0;
	if (actor->fd >= 0 && actor->fd != fd) {
		epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, actor->fd, NULL);
		assign_fd(loop, actor->fd, NULL);
		actor->fd = -1;
		actor->events = 0;
	}
	if (fd < 0)
		return 0;

	struct epoll_event event = {.events = events, .data.fd = fd};
	bool fresh = actor->fd < 0;

	if (fresh && !assign_fd(loop, fd, actor))
		return ENOMEM;
	if (epoll_ctl(loop->epoll_fd, fresh ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, fd, &event)) {
		int error = errno;

		if (fresh)
			assign_fd(loop, fd, NULL);
		return error;
	}
	actor->fd = fd;
	actor->events = events;
	return 0;
}

void actor_wake_by(struct actor *actor, uint64_t deadline)
{
	uint64_t set = actor->deadline;

	if (!deadline || (set && set <= deadline))
		return;

	struct roi_loop *loop = lock_loop_of(actor);

	set = actor->deadline;
	if (actor->stopped || (set && set <= deadline)) {
		lock_release(&loop->lock);
		return;
	}
	if (set)
		heap_remove(&loop->timers, &actor->timer);
	/* One that keeps asking for a time in the past must not keep the thread from all others. */
	heap_insert(&loop->timers, &actor->timer, MAX(deadline, loop->served_until + 1));
	actor->deadline = deadline;
	release_and_wake(loop, deadline);
}

void actor_kick(struct actor *actor)
{
	struct roi_loop *loop = lock_loop_of(actor);

	if (!actor->stopped && !list_is_linked(&actor->kicked))
		list_append(&loop->kicked, &actor->kicked);
	release_and_wake(loop, 0);
}

static void forget(struct roi_loop *loop, struct actor *actor)
{
	if (actor->deadline)
		heap_remove(&loop->timers, &actor->timer);
	actor->deadline = 0;
	list_remove(&actor->kicked);
}

void actor_move(struct actor *actor, struct roi_loop *loop)
{
	int fd = actor->fd;
	uint32_t events = actor->events;

	if (actor->loop == loop)
		return;
	actor_watch(actor, -1, 0);

	struct roi_loop *old = lock_loop_of(actor);

	forget(old, actor);
	actor->loop = loop;
	lock_release(&old->lock);

	actor_watch(actor, fd, events);
	actor_kick(actor);
}

void actor_stop(struct actor *actor)
{
	actor_watch(actor, -1, 0);

	struct roi_loop *loop = lock_loop_of(actor);

	forget(loop, actor);
	actor->stopped = true;
	lock_release(&loop->lock);
}
