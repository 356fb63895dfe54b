/* libroi's own copies of libc's I/O calls, which go straight to the kernel. They are hidden, so every
 * layer inside the library binds to them and nothing outside does.
 *
 * libc's are cancellation points, and a thread cancelled inside a poll would keep our locks for ever.
 * They can also be interposed: librspreload would turn our sockets into RDMA sockets. The calls that
 * wait on a program's behalf, read() and poll(), are left out so that they stay cancellable.
 *
 * They take a descriptor's name (base/fd.h), but for close(). Sanitizers need to see libc's calls, so
 * in their builds these go on to those. */
#include "base/fd.h"
#include "base/system_call.h"
#include "base/valgrind.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdint.h>
#include <sys/syscall.h>

/* Declared here, since unistd.h would declare the names below too. */
long syscall(long number, ...);

#ifdef ROI_SANITIZED
#define CALL(name, call, ...)                                  \
	({                                                     \
		static long (*_Atomic function)(long, ...);    \
		if (!function)                                 \
			function = dlsym(RTLD_DEFAULT, #name); \
		function(__VA_ARGS__);                         \
	})
#else
#define CALL(name, call, ...) syscall(call, __VA_ARGS__)
#endif

/* Every argument of these calls is an integer or a pointer, and so travels as a long. */
#define DEFINE(name, result)                                                               \
	long direct_##name(long a, long b, long c, long d, long e, long f) __asm__(#name); \
	long direct_##name(long a, long b, long c, long d, long e, long f)                 \
	{                                                                                  \
		(void)a, (void)b, (void)c, (void)d, (void)e, (void)f;                      \
		return result;                                                             \
	}
#define DIRECT(name, call, ...) DEFINE(name, CALL(name, call, __VA_ARGS__))
#define ON_FD(name, call, ...) DEFINE(name, FD_USE((int)a, CALL(name, call, (long)number, __VA_ARGS__)))
/* A program may send bytes that it never set, such as padding. */
#define SENDING(name, call, ...)                                                                    \
	DEFINE(name, FD_USE((int)a, valgrind_is_watching()                                          \
					    ? with_errno(UNCHECKED_CALL(call, number, __VA_ARGS__)) \
					    : CALL(name, call, (long)number, __VA_ARGS__)))

DIRECT(socket, SYS_socket, a, b, c)
ON_FD(bind, SYS_bind, b, c)
ON_FD(listen, SYS_listen, b)
ON_FD(accept4, SYS_accept4, b, c, d)
ON_FD(connect, SYS_connect, b, c)
ON_FD(shutdown, SYS_shutdown, b)
ON_FD(getsockname, SYS_getsockname, b, c)
ON_FD(getpeername, SYS_getpeername, b, c)
ON_FD(getsockopt, SYS_getsockopt, b, c, d, e)
ON_FD(setsockopt, SYS_setsockopt, b, c, d, e)
SENDING(send, SYS_sendto, b, c, d, 0L, 0L)
SENDING(sendto, SYS_sendto, b, c, d, e, f)
SENDING(sendmsg, SYS_sendmsg, b, c)
SENDING(sendmmsg, SYS_sendmmsg, b, c, d)
ON_FD(recv, SYS_recvfrom, b, c, d, 0L, 0L)
ON_FD(recvfrom, SYS_recvfrom, b, c, d, e, f)
ON_FD(recvmsg, SYS_recvmsg, b, c)
ON_FD(readv, SYS_readv, b, c)
ON_FD(write, SYS_write, b, c)
SENDING(writev, SYS_writev, b, c)
DIRECT(close, SYS_close, a)
ON_FD(fcntl, SYS_fcntl, b, c)
DIRECT(epoll_create1, SYS_epoll_create1, a)
ON_FD(ioctl, SYS_ioctl, b, c)
ON_FD(ftruncate, SYS_ftruncate, b)
ON_FD(flock, SYS_flock, b)
ON_FD(fchmod, SYS_fchmod, b)
ON_FD(setns, SYS_setns, b)
ON_FD(epoll_wait, SYS_epoll_pwait, b, c, d, 0L, 0L)
ON_FD(fallocate, SYS_fallocate, b, c, d)
DIRECT(nanosleep, SYS_nanosleep, a, b)
DIRECT(getrandom, SYS_getrandom, a, b, c)

int direct_eventfd_read(int fd, uint64_t *value) __asm__("eventfd_read");
int direct_eventfd_read(int fd, uint64_t *value)
{
	return FD_USE(fd, (int)CALL(read, SYS_read, number, value, sizeof *value)) < 0 ? -1 : 0;
}

int direct_eventfd_write(int fd, uint64_t value) __asm__("eventfd_write");
int direct_eventfd_write(int fd, uint64_t value)
{
	return FD_USE(fd, (int)CALL(write, SYS_write, number, &value, sizeof value)) < 0 ? -1 : 0;
}

/* An event starts with its bits. A deletion has none. */
int direct_epoll_ctl(int epoll, int operation, int fd, const uint32_t *events) __asm__("epoll_ctl");
int direct_epoll_ctl(int epoll, int operation, int fd, const uint32_t *events)
{
	struct fd_use watched = fd_acquire(fd);
	int result = FD_USE(
		epoll, (int)CALL(epoll_ctl, SYS_epoll_ctl, number, operation, watched.number, events));

	if (!result)
		fd_note_watch(fd, epoll, events ? *events : 0);
	fd_release(watched);
	return result;
}
