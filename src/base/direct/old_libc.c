#include "base/direct/old_libc.h"

#include "base/clock.h"
#include "base/util.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#if !__GLIBC_PREREQ(2, 30)
pid_t gettid(void)
{
	return (pid_t)syscall(SYS_gettid);
}

ssize_t getdents64(int fd, void *entries, size_t room)
{
	return syscall(SYS_getdents64, fd, entries, room);
}

static uint64_t nanoseconds_of(const struct timespec *time)
{
	return (uint64_t)time->tv_sec * SECOND + (uint64_t)time->tv_nsec;
}

static uint64_t time_on(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return nanoseconds_of(&now);
}

/* The condition keeps the wall's time. If that is set forward, the wait only seems to be woken. */
int pthread_cond_clockwait(pthread_cond_t *condition, pthread_mutex_t *mutex, clockid_t clock,
			   const struct timespec *until)
{
	uint64_t deadline = nanoseconds_of(until), now = time_on(clock);
	uint64_t left = deadline > now ? MIN(deadline - now, INT64_MAX) : 0;
	struct timespec on_the_wall = timespec_of(time_on(CLOCK_REALTIME) + left);
	int error = pthread_cond_timedwait(condition, mutex, &on_the_wall);

	return error == ETIMEDOUT && time_on(clock) < deadline ? 0 : error;
}
#endif

#if !__GLIBC_PREREQ(2, 32)
const char *strerrordesc_np(int error)
{
	return error >= 0 && error < _sys_nerr ? _sys_errlist[error] : NULL;
}
#endif
