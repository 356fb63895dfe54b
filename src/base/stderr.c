/* The calls go straight to the kernel: libc's can be cancelled, and the verbs face hooks them. */
#include "base/stderr.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define PATIENCE (100 * MILLISECOND)
#define SIGNAL_BIT(number) (UINT64_C(1) << ((number)-1))

static atomic_bool stalled;

static bool await_room(uint64_t time)
{
	struct pollfd room = {STDERR_FILENO, POLLOUT, 0};

	return syscall(SYS_ppoll, &room, 1, &(struct timespec){.tv_nsec = (long)time}, NULL, 0) > 0;
}

/* O_NONBLOCK on the stream itself would reach the program, and all who share the stream with it. */
static int open_without_blocking(void)
{
	long flags = syscall(SYS_fcntl, STDERR_FILENO, F_GETFL);

	/* Opening the master of a pseudo-terminal again would make another. */
	if ((flags & O_ACCMODE) == O_RDONLY || !syscall(SYS_ioctl, STDERR_FILENO, TIOCGPTN, &(int){0}))
		return -1;
	return fd_open("/proc/thread-self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY);
}

static long write_through_own_descriptor(const char *text, size_t length)
{
	int fd = open_without_blocking();

	if (fd < 0 && await_room(0))
		return syscall(SYS_write, STDERR_FILENO, text, MIN(length, PIPE_BUF));
	if (fd < 0) {
		errno = EAGAIN;
		return -1;
	}

	long written = FD_USE(fd, syscall(SYS_write, number, text, length));

	fd_close(fd);
	return written;
}

static long write_to_pipe(const char *text, size_t length)
{
	struct iovec all = {(void *)text, length};
	long written = syscall(SYS_pwritev2, STDERR_FILENO, &all, 1, -1L, -1L, RWF_NOWAIT);

	/* Named pipes do not take the flag, nor do any before Linux 6.4. */
	if (written < 0 && errno != EAGAIN && errno != EPIPE)
		return write_through_own_descriptor(text, length);
	return written;
}

static long write_without_blocking(const char *text, size_t length)
{
	struct stat status;

	if (syscall(SYS_fstat, STDERR_FILENO, &status) != 0)
		return -1;
	if (S_ISSOCK(status.st_mode))
		return syscall(SYS_sendto, STDERR_FILENO, text, length, MSG_DONTWAIT, NULL, 0);
	if (S_ISFIFO(status.st_mode))
		return write_to_pipe(text, length);
	if (S_ISCHR(status.st_mode) && isatty(STDERR_FILENO))
		return write_through_own_descriptor(text, length);
	return syscall(SYS_write, STDERR_FILENO, text, length);
}

/* Returns 0 or an errno. */
static int write_in_time(const char *text, size_t length)
{
	uint64_t deadline = stalled ? 0 : clock_now() + PATIENCE;

	while (length) {
		long written = write_without_blocking(text, length);

		if (written > 0) {
			text += written;
			length -= (size_t)written;
			continue;
		}
		if (written < 0 && errno != EAGAIN && errno != EINTR)
			return errno;

		uint64_t now = clock_now();

		if (now >= deadline)
			return EAGAIN;
		await_room(deadline - now);
	}
	return 0;
}

bool stderr_write(const char *text, size_t length)
{
	/* With SIGTTOU blocked, a terminal takes the text and does not stop a background job. */
	uint64_t ours = SIGNAL_BIT(SIGPIPE) | SIGNAL_BIT(SIGXFSZ) | SIGNAL_BIT(SIGTTOU);
	uint64_t before = 0, pending = 0;

	syscall(SYS_rt_sigprocmask, SIG_BLOCK, &ours, &before, sizeof ours);
	syscall(SYS_rt_sigpending, &pending, sizeof pending);

	int error = write_in_time(text, length);
	uint64_t raised = error == EPIPE   ? SIGNAL_BIT(SIGPIPE)
			  : error == EFBIG ? SIGNAL_BIT(SIGXFSZ)
					   : 0;

	/* One that was pending already is the program's. */
	if (raised & ~pending)
		syscall(SYS_rt_sigtimedwait, &raised, NULL, &(struct timespec){0}, sizeof raised);
	syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, NULL, sizeof before);
	stalled = error == EAGAIN;
	return !error;
}
