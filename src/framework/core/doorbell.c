#include "framework/core/doorbell.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

roi_status doorbell_open(struct doorbell *doorbell)
{
	*doorbell = (struct doorbell){.fd = FD_SHARE(eventfd(0, EFD_CLOEXEC))};
	return doorbell->fd < 0 ? fail_errno(errno, "cannot make an eventfd") : ROI_OK;
}

void doorbell_raise(struct doorbell *doorbell)
{
	doorbell->rings++;
}

void doorbell_ring(const struct doorbell *doorbell)
{
	eventfd_write(doorbell->fd, 1);
}

void doorbell_lower(struct doorbell *doorbell)
{
	uint64_t count;

	/* A ring may still be on its way. libc's poll() would let the thread be cancelled here. */
	while (doorbell->rings) {
		if (eventfd_read(doorbell->fd, &count) == 0)
			doorbell->rings -= MIN(count, doorbell->rings);
		else if (errno == EAGAIN || errno == EINTR)
			FD_USE(doorbell->fd, syscall(SYS_ppoll, &(struct pollfd){number, POLLIN, 0}, 1,
						     NULL, NULL, 0));
		else
			doorbell->rings = 0;
	}
}

uint64_t deadline_after(int timeout_ms)
{
	return timeout_ms < 0 ? 0 : clock_now() + (uint64_t)timeout_ms * MILLISECOND;
}

/* poll() would not hear of it if the descriptor moved, so it looks again now and then. */
roi_status doorbell_wait(const struct doorbell *doorbell, uint64_t deadline, const char *awaited)
{
	struct pollfd readable = {fd_number(doorbell->fd), POLLIN, 0};
	uint64_t now = clock_now(), left = deadline ? MIN(deadline - now, SECOND) : SECOND;

	if (deadline && now >= deadline)
		return fail(ROI_TIMEOUT, "no %s came in time", awaited);

	struct timespec timeout = timespec_of(left);
	int ready = ppoll(&readable, 1, &timeout, NULL);

	if (ready < 0 && errno == EINTR)
		return fail(ROI_INTERRUPTED, "a signal came before any %s", awaited);
	if (ready < 0 || (readable.revents & POLLNVAL && readable.fd == fd_number(doorbell->fd)))
		return fail_errno(ready < 0 ? errno : EBADF, "cannot wait for the next %s", awaited);
	return ROI_OK;
}
