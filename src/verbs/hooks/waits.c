/* poll() and epoll_wait() on a completion channel. The thread that waits moves the traffic meanwhile,
 * so that a message wakes it directly (see roi_progress()). The call's result is always libc's own. */
#include "base/clock.h"
#include "verbs/core/waited.h"
#include "verbs/hooks/hook.h"

#include <poll.h>
#include <sys/epoll.h>

#define NO_LIMIT UINT64_MAX

static uint64_t from_ms(int timeout)
{
	return timeout < 0 ? NO_LIMIT : (uint64_t)timeout * MILLISECOND;
}

static int to_ms(uint64_t left)
{
	return left == NO_LIMIT ? -1 : (int)((left + MILLISECOND - 1) / MILLISECOND);
}

static bool concerns_channel(const struct pollfd *fds, nfds_t count)
{
	for (nfds_t i = 0; waited_any && fds && i < count; i++)
		if (is_waited(fds[i].fd))
			return true;
	return false;
}

/* Takes the time that it used off `*left`. ROI_OK means that something may be ready. */
static roi_status help(const struct pollfd *fds, nfds_t count, uint64_t *left)
{
	uint64_t began = *left && *left != NO_LIMIT ? clock_now() : 0;
	int saved = errno;
	roi_status status = roi_progress(fds, (uint32_t)MIN(count, UINT32_MAX), *left);

	if (began)
		*left -= MIN(clock_now() - began, *left);
	errno = saved;
	return status;
}

/* The body of a hook. `call` is libc's, which waits for as long as the variable `wait` says. */
#define WAIT_ON(fds, count, timeout, call)                                         \
	for (uint64_t left = (timeout);;) {                                        \
		roi_status status = help(fds, count, &left);                       \
		uint64_t wait = status == ROI_OK ? 0 : left;                       \
		int ready = status == ROI_INTERRUPTED ? result_of(EINTR) : (call); \
                                                                                   \
		if (ready || wait == left)                                         \
			return ready;                                              \
	}

HOOK(int, poll, struct pollfd *fds, nfds_t count, int timeout)
{
	if (LIKELY(!concerns_channel(fds, count)))
		return NEXT(poll)(fds, count, timeout);
	WAIT_ON(fds, count, from_ms(timeout), NEXT(poll)(fds, count, to_ms(wait)))
}

HOOK(int, __poll_chk, struct pollfd *fds, nfds_t count, int timeout, size_t size)
{
	return size / sizeof *fds < count ? NEXT(__poll_chk)(fds, count, timeout, size)
					  : hook_poll(fds, count, timeout);
}

/* With a mask, signals must come in the call and nowhere else, so those calls are left alone. */
HOOK(int, ppoll, struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
	if (LIKELY(!concerns_channel(fds, count)) || mask ||
	    (timeout &&
	     ((uint64_t)timeout->tv_sec > INT32_MAX || (uint64_t)timeout->tv_nsec >= SECOND)))
		return NEXT(ppoll)(fds, count, timeout, mask);
	WAIT_ON(fds, count,
		timeout ? (uint64_t)timeout->tv_sec * SECOND + (uint64_t)timeout->tv_nsec : NO_LIMIT,
		NEXT(ppoll)(fds, count,
			    wait == NO_LIMIT ? NULL
					     : &(struct timespec){(time_t)(wait / SECOND),
								  (long)(wait % SECOND)},
			    NULL))
}

HOOK(int, epoll_wait, int set, struct epoll_event *events, int room, int timeout)
{
	struct pollfd readable = {set, POLLIN, 0};

	if (LIKELY(!is_waited(set)))
		return NEXT(epoll_wait)(set, events, room, timeout);
	WAIT_ON(&readable, 1, from_ms(timeout), NEXT(epoll_wait)(set, events, room, to_ms(wait)))
}

HOOK(int, epoll_pwait, int set, struct epoll_event *events, int room, int timeout, const sigset_t *mask)
{
	return is_waited(set) && !mask ? hook_epoll_wait(set, events, room, timeout)
				       : NEXT(epoll_pwait)(set, events, room, timeout, mask);
}

HOOK(int, epoll_ctl, int set, int operation, int fd, struct epoll_event *event)
{
	if (UNLIKELY(is_waited(fd)) && operation == EPOLL_CTL_ADD)
		waited_mark(set, true);
	return NEXT(epoll_ctl)(set, operation, fd, event);
}

/* Signal handlers make these calls, and dlsym() is not safe there. */
__attribute__((constructor)) static void find_definitions(void)
{
	(void)NEXT(poll);
	(void)NEXT(__poll_chk);
	(void)NEXT(ppoll);
}
