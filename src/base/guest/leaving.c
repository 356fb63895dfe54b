/* _exit() and exec are safe in a signal handler, and sending is not. So their caller only wakes one of
 * our threads, and waits for it. */
#include "base/guest/leaving.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/guest/intercept.h"
#include "base/lock.h"
#include "base/loop.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PATIENCE SECOND
#define RETRY (MILLISECOND / 10)

enum { MAX_STEPS = 4 };

static leaving_step *_Atomic steps[MAX_STEPS];

/* Each holds the process that it is true of. A child of vfork() sees its parent's. */
static _Atomic pid_t served, ending, ended;

static struct actor server;
static int bell;
static atomic_uint asked, answered;
static _Atomic uint64_t wanted_until;
static const void *_Atomic leaver;

void leaving_add(leaving_step *step)
{
	for (int i = 0; i < MAX_STEPS; i++) {
		leaving_step *there = NULL;

		if (atomic_compare_exchange_strong(&steps[i], &there, step) || there == step)
			return;
	}
	assert(false && "there is room for every step");
}

const void *leaving_thread(void)
{
	return leaver;
}

static bool run_steps(enum leaving how, int *done)
{
	while (*done < MAX_STEPS && (!steps[*done] || steps[*done](how)))
		++*done;
	return *done == MAX_STEPS;
}

static void serve(struct actor *actor, uint32_t events)
{
	static unsigned begun;
	static int done;
	eventfd_t count;

	if (events)
		eventfd_read(bell, &count);

	unsigned request = asked;

	if (request == answered || clock_now() >= wanted_until)
		return;
	if (begun != request)
		done = 0;
	begun = request;
	if (run_steps(ending == served ? LEAVING_AT_ONCE : LEAVING_BY_EXEC, &done))
		answered = request;
	else
		actor_wake_by(actor, clock_now() + RETRY);
}

int leaving_serve_on(struct roi_loop *loop)
{
	static const struct actor_ops ops = {.run = serve};
	static struct roi_loop *serving;

	if (serving == loop)
		return 0;
	bell = FD_OWN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	actor_init(&server, &ops, loop);

	int error = bell < 0 ? errno : actor_watch(&server, bell, EPOLLIN);

	if (error) {
		fd_close(bell);
		return error;
	}
	serving = loop;
	served = getpid();
	return 0;
}

static void ask_and_wait(void)
{
	uint64_t deadline = clock_now() + PATIENCE, one = 1;
	int saved = errno;

	wanted_until = deadline;
	leaver = &lock_thread_is_ours;

	unsigned request = ++asked;

	FD_USE(bell, SYSTEM_CALL(SYS_write, number, (long)&one, sizeof one));
	for (unsigned rounds = 0; (int)(answered - request) < 0 && clock_now() < deadline;)
		back_off(&rounds);
	errno = saved;
}

static bool is_served(void)
{
	return served == SYSTEM_CALL(SYS_getpid, 0) && ended != served;
}

static bool on_exit_group(struct system_call *call)
{
	(void)call;
	if (is_served()) {
		ending = served;
		ask_and_wait();
	}
	return false;
}

/* A search of PATH tries many files that are not there. */
static bool on_exec(struct system_call *call)
{
	if (is_served() && (call->number != SYS_execve ||
			    SYSTEM_CALL(SYS_faccessat, AT_FDCWD, call->arguments[0], F_OK) != -ENOENT))
		ask_and_wait();
	return false;
}

__attribute__((destructor)) static void before_exit(void)
{
	uint64_t deadline = clock_now() + PATIENCE;
	int done = 0;

	leaver = &lock_thread_is_ours;
	for (unsigned rounds = 0; !run_steps(LEAVING_BY_EXIT, &done) && clock_now() < deadline;)
		back_off(&rounds);
	ended = getpid();
}

bool leaving_guard(void)
{
	return intercept(SYS_exit_group, on_exit_group) && intercept(SYS_execve, on_exec) &&
	       intercept(SYS_execveat, on_exec);
}
