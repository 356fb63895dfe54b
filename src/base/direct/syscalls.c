/* libroi's own copies of libc's I/O calls, which go straight to the kernel. They are hidden, so every
 * layer inside the library binds to them and nothing outside does.
 *
 * libc's are cancellation points, and a thread cancelled inside a poll would keep our locks for ever.
 * They can also be interposed: librspreload would turn our sockets into RDMA sockets. The calls that
 * wait on a program's behalf, read() and poll(), are left out so that they stay cancellable.
 *
 * Sanitizers need to see libc's calls, so their builds leave this file out. */
#include <stdint.h>
#include <sys/syscall.h>

/* Declared here, since unistd.h would declare the names below too. */
long syscall(long number, ...);

/* Every argument of these calls is an integer or a pointer, and so travels as a long. */
#define DIRECT(name, number, ...)                                                          \
	long direct_##name(long a, long b, long c, long d, long e, long f) __asm__(#name); \
	long direct_##name(long a, long b, long c, long d, long e, long f)                 \
	{                                                                                  \
		(void)a, (void)b, (void)c, (void)d, (void)e, (void)f;                      \
		return syscall(number, __VA_ARGS__);                                       \
	}

DIRECT(socket, SYS_socket, a, b, c)
DIRECT(bind, SYS_bind, a, b, c)
DIRECT(listen, SYS_listen, a, b)
DIRECT(accept4, SYS_accept4, a, b, c, d)
DIRECT(connect, SYS_connect, a, b, c)
DIRECT(shutdown, SYS_shutdown, a, b)
DIRECT(getsockname, SYS_getsockname, a, b, c)
DIRECT(getpeername, SYS_getpeername, a, b, c)
DIRECT(getsockopt, SYS_getsockopt, a, b, c, d, e)
DIRECT(setsockopt, SYS_setsockopt, a, b, c, d, e)
DIRECT(send, SYS_sendto, a, b, c, d, 0L, 0L)
DIRECT(sendto, SYS_sendto, a, b, c, d, e, f)
DIRECT(sendmsg, SYS_sendmsg, a, b, c)
DIRECT(sendmmsg, SYS_sendmmsg, a, b, c, d)
DIRECT(recv, SYS_recvfrom, a, b, c, d, 0L, 0L)
DIRECT(recvfrom, SYS_recvfrom, a, b, c, d, e, f)
DIRECT(recvmsg, SYS_recvmsg, a, b, c)
DIRECT(readv, SYS_readv, a, b, c)
DIRECT(write, SYS_write, a, b, c)
DIRECT(writev, SYS_writev, a, b, c)
DIRECT(close, SYS_close, a)
DIRECT(fcntl, SYS_fcntl, a, b, c)
DIRECT(epoll_create1, SYS_epoll_create1, a)
DIRECT(epoll_ctl, SYS_epoll_ctl, a, b, c, d)
DIRECT(epoll_wait, SYS_epoll_pwait, a, b, c, d, 0L, 0L)
DIRECT(fallocate, SYS_fallocate, a, b, c, d)
DIRECT(nanosleep, SYS_nanosleep, a, b)
DIRECT(getrandom, SYS_getrandom, a, b, c)

int direct_eventfd_read(int fd, uint64_t *value) __asm__("eventfd_read");
int direct_eventfd_read(int fd, uint64_t *value)
{
	return syscall(SYS_read, fd, value, sizeof *value) < 0 ? -1 : 0;
}

int direct_eventfd_write(int fd, uint64_t value) __asm__("eventfd_write");
int direct_eventfd_write(int fd, uint64_t value)
{
	return syscall(SYS_write, fd, &value, sizeof value) < 0 ? -1 : 0;
}
