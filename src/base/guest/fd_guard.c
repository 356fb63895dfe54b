/* Keeps the program's close(), close_range() and dup2() off the library's descriptors. To the program
 * each call succeeds as if it had done what was asked.
 *
 * A child of vfork() shares this memory but has descriptors of its own, so its calls are left alone. */
#include "base/clock.h"
#include "base/fd.h"
#include "base/fd_table.h"
#include "base/guest/intercept.h"
#include "base/guest/last_thread.h"
#include "base/lock.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Only a signal handler that has interrupted a use of the descriptor waits so long. */
#define MOVE_PATIENCE (2 * SECOND)
#define MOVE_ATTEMPT (20 * MILLISECOND)

enum { RANGE_UNSHARE = 2, STATUS_SIZE = 512 };

static bool is_programs_call(void)
{
	return !(fd_table->holder == pthread_self() && fd_table->changes % 2) &&
	       SYSTEM_CALL(SYS_getpid, 0) == fd_table->process;
}

static bool is_open(int number)
{
	return SYSTEM_CALL(SYS_fcntl, number, F_GETFD) != -EBADF;
}

static int name_at(int number)
{
	const struct fd_slot *slot = fd_slot(number);
	int name = slot ? slot->name : 0;

	return name && !fd_is_absent(fd_known(name)) ? name : 0;
}

enum whose { NOBODYS, PROGRAMS, OURS };

/* It takes no lock: closing may block, and a number that the program has open cannot become ours. */
static enum whose whose(int number)
{
	for (unsigned rounds = 0;; back_off(&rounds)) {
		unsigned changes = fd_table->changes;
		enum whose found = name_at(number) ? OURS : is_open(number) ? PROGRAMS : NOBODYS;

		if (changes % 2 == 0 && changes == fd_table->changes)
			return found;
	}
}

static void tell_of_closing(int number)
{
	struct fd_slot *slot = fd_slot(number);

	if (!slot || !slot->closing || fd_has_parted())
		return;

	void (*closing)(int) = atomic_exchange(&slot->closing, NULL);

	if (closing)
		closing(number);
}

static bool try_to_exclude_users(struct fd_slot *slot)
{
	uint64_t deadline = clock_now() + MOVE_ATTEMPT, one = 1;

	slot->users |= FD_MOVING;
	if (slot->waker)
		SYSTEM_CALL(SYS_write, fd_number(slot->waker), (long)&one, sizeof one);
	for (unsigned rounds = 0; clock_now() < deadline; back_off(&rounds))
		if (slot->users == FD_MOVING)
			return true;
	slot->users &= ~(unsigned)FD_MOVING;
	return false;
}

/* One user may be waiting for another, as a read of an eventfd is for the write. So those that were
 * kept out are let in between attempts. */
static bool exclude_users(struct fd_slot *slot)
{
	uint64_t deadline = clock_now() + MOVE_PATIENCE;

	while (!try_to_exclude_users(slot)) {
		if (clock_now() > deadline)
			return false;
		SYSTEM_CALL(SYS_nanosleep, (long)&(struct timespec){.tv_nsec = MILLISECOND});
	}
	return true;
}

/* epoll knows a descriptor by its number as well as its file. */
static long change_watches(int name, int operation, int number)
{
	const struct fd_slot *slot = fd_known(name);
	long error = 0;

	for (int i = 0; i < FD_WATCHES; i++) {
		struct epoll_event event = {.events = slot->watches[i].events, .data.fd = name};
		int epoll = slot->watches[i].epoll;

		if (epoll && !error)
			error = SYSTEM_CALL(SYS_epoll_ctl, fd_number(epoll), operation, number,
					    (long)&event);
	}
	return error;
}

static long move_unused(int name, int number)
{
	int copy = fd_copy_aside(number);
	long error = copy < 0 ? -errno : change_watches(name, EPOLL_CTL_ADD, copy);

	change_watches(name, EPOLL_CTL_DEL, error ? copy : number);
	if (error)
		SYSTEM_CALL(SYS_close, copy);
	else
		fd_settle(name, copy);
	return error;
}

/* Under the lock. Afterwards `number` is open still, and is the program's. */
static long give_up(int number)
{
	int name = name_at(number), saved = errno;
	struct fd_slot *slot = fd_known(name);

	/* It stays where it is for the other threads. */
	if (fd_has_parted()) {
		slot->late = true;
		return 0;
	}

	long error = exclude_users(slot) ? move_unused(name, number) : -EBUSY;

	if (error && slot->shared) {
		fd_settle(name, FD_LOST);
		error = 0;
	}
	slot->users &= ~(unsigned)FD_MOVING;
	errno = saved;
	return error;
}

/* Under the lock. */
static bool must_stay_open(int number)
{
	int name = name_at(number);

	return name && (!fd_known(name)->shared || give_up(number));
}

static bool on_close(struct system_call *call)
{
	int number = (int)call->arguments[0];

	if (number < 0 || !is_programs_call())
		return false;

	enum whose owner = whose(number);

	if (owner == PROGRAMS) {
		tell_of_closing(number);
		return false;
	}
	call->result = -EBADF;
	if (owner == OURS) {
		fd_lock();
		if (name_at(number))
			call->result = must_stay_open(number) ? 0 : system_call_run(call);
		fd_unlock();
	}
	return true;
}

static bool on_dup(struct system_call *call)
{
	int from = (int)call->arguments[0], to = (int)call->arguments[1];

	if (from == to || !is_programs_call() || !is_open(from))
		return false;
	if (whose(to) == PROGRAMS) {
		tell_of_closing(to);
		return false;
	}
	fd_lock();

	bool was_ours = name_at(to);

	call->result = was_ours ? give_up(to) : 0;
	if (!call->result && (call->result = system_call_run(call)) < 0 && was_ours)
		SYSTEM_CALL(SYS_close, to);
	fd_unlock();
	return true;
}

/* No descriptor has a number this high. The limit will do, but may be a billion. */
static unsigned long table_size(void)
{
	char text[STATUS_SIZE] = "";
	struct rlimit limit = {0};
	long status = SYSTEM_CALL(SYS_openat, AT_FDCWD, (long)"/proc/thread-self/status", O_CLOEXEC);

	SYSTEM_CALL(SYS_read, status, (long)text, sizeof text - 1);
	SYSTEM_CALL(SYS_close, status);
	getrlimit(RLIMIT_NOFILE, &limit);

	const char *size = strstr(text, "\nFDSize:");

	return size ? strtoul(size + strlen("\nFDSize:"), NULL, 10) : limit.rlim_max;
}

/* On an old kernel, libc's closefrom() would go on by calls that are not seen here. */
static void close_span(unsigned first, unsigned last)
{
	if (!SYSTEM_CALL(SYS_close_range, first, last, 0))
		return;
	for (unsigned long number = first, end = MIN(last + 1UL, table_size()); number < end; number++)
		SYSTEM_CALL(SYS_close, (long)number);
}

static void close_around_ours(unsigned first, unsigned last)
{
	unsigned start = first;

	/* A copy may land in the range, so all move before any closes. */
	for (unsigned number = first; number <= last && number < (unsigned)fd_table->end; number++)
		must_stay_open((int)number);
	for (unsigned number = first; number <= last && number < (unsigned)fd_table->end; number++) {
		if (!name_at((int)number))
			continue;
		if (start < number)
			close_span(start, number - 1);
		start = number + 1;
	}
	if (start <= last)
		close_span(start, last);
}

static bool is_private(int number)
{
	int name = name_at(number);

	return name && !fd_known(name)->shared;
}

static long part(void)
{
	fd_lock();

	long error = fd_part();

	fd_unlock();
	return error;
}

/* A program with one thread shares its descriptors with nobody that it knows of. Parting them from
 * our threads' would keep open what it closes, and hide from those threads what it opens. */
static bool on_unshare(struct system_call *call)
{
	if (!(call->arguments[0] & CLONE_FILES) || !is_programs_call())
		return false;
	call->arguments[0] &= ~CLONE_FILES;
	call->result = system_call_run(call);
	if (!call->result && program_threads() != 1)
		call->result = part();
	return true;
}

static bool program_has_any(unsigned first, unsigned last)
{
	fd_lock();

	unsigned long number = first, end = MIN(last + 1UL, table_size());

	while (number < end && (!is_open((int)number) || is_private((int)number)))
		number++;
	fd_unlock();
	return number < end;
}

static bool on_close_range(struct system_call *call)
{
	unsigned first = (unsigned)call->arguments[0], last = (unsigned)call->arguments[1];
	unsigned flags = (unsigned)call->arguments[2];

	if (first > last || !is_programs_call())
		return false;
	call->result = 0;
	/* The flag is to keep the range open for other threads. Often there are none, or it is empty.
	 */
	if (flags & RANGE_UNSHARE && program_threads() != 1) {
		if (program_has_any(first, last))
			call->result = part();
		else if (flags == RANGE_UNSHARE)
			return true;
	}
	call->arguments[2] = flags &= ~(unsigned)RANGE_UNSHARE;
	/* Ours are close-on-exec already. */
	if (call->result || flags)
		return call->result;
	for (unsigned number = first; number <= last && number < (unsigned)fd_table->end; number++)
		tell_of_closing((int)number);
	fd_lock();
	close_around_ours(first, last);
	fd_unlock();
	return true;
}

static bool on_query(struct system_call *call)
{
	if (call->arguments[0] == FD_TABLE_QUERY &&
	    !strcmp((const char *)call->arguments[1], ROI_VERSION))
		*(struct fd_table **)call->arguments[2] = fd_table;
	return false;
}

/* The first handler to be registered is the last to run before fork(), so none can hold it up. */
__attribute__((constructor)) static void follow_forks_early(void)
{
	fd_follow_forks();
}

bool fd_guard(void)
{
	fd_follow_forks();
	fd_table->process = getpid();
#ifdef SYS_dup2
	if (!intercept(SYS_dup2, on_dup))
		return false;
#endif
	return intercept(SYS_close, on_close) && intercept(SYS_dup3, on_dup) &&
	       intercept(SYS_close_range, on_close_range) && intercept(SYS_unshare, on_unshare) &&
	       intercept(SYS_getppid, on_query);
}
