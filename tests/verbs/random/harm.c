/* The system calls are made directly, or ThreadSanitizer would report the races that are intended. */
#include "harm.h"

#include "model.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/syscall.h>

#define DESCRIPTORS 128
/* More than any start-up moves, since no CRC guards that. */
#define START_UP_BYTES (16 * KIB)
#define FEWEST_HARMS 3

struct harm harm;

static bool is_set(const char *variable, const char *value)
{
	return getenv(variable) && !strcmp(getenv(variable), value);
}

bool lanes_may_lose(void)
{
	return is_set("ROI_LINK", "tcp");
}

bool harm_is_due(void)
{
	return lanes_may_lose() && (harm.resets < FEWEST_HARMS ||
				    (is_set("ROI_CRC", "on") && harm.garblings < FEWEST_HARMS));
}

static bool carries_a_lane(int fd)
{
	struct tcp_info info = {0};
	socklen_t size = sizeof(info);

	return syscall(SYS_getsockopt, fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 &&
	       info.tcpi_bytes_acked + info.tcpi_bytes_received > START_UP_BYTES;
}

/* Noise sent on a connection that has been reset would take the error, and leave roi an orderly end. So
 * each is struck once, at one end. */
static bool claim(int fd)
{
	static atomic_uint struck[256];
	struct sockaddr_in6 local, peer;

	if (syscall(SYS_getsockname, fd, &local, &(socklen_t){sizeof(local)}) != 0 ||
	    syscall(SYS_getpeername, fd, &peer, &(socklen_t){sizeof(peer)}) != 0)
		return false;

	unsigned ports = ntohs(local.sin6_port ^ peer.sin6_port);

	return atomic_exchange_explicit(&struck[ports % COUNT(struck)], ports, memory_order_relaxed) !=
	       ports;
}

static void strike(int fd, bool garbles, uint32_t noise)
{
	if (garbles)
		harm.garblings += syscall(SYS_sendto, fd, commons.pool + noise, noise,
					  MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0) > 0;
	else
		harm.resets += syscall(SYS_connect, fd, &(struct sockaddr){.sa_family = AF_UNSPEC},
				       sizeof(struct sockaddr)) == 0;
}

void harm_a_lane(void)
{
	uint32_t choice = below(UINT32_MAX), noise = 1 + below(200), count = 0;
	bool garbles = below(2) && is_set("ROI_CRC", "on");
	int found[DESCRIPTORS];

	if (!lanes_may_lose())
		return;
	/* One that was inherited is not closed on exec. */
	for (int fd = 0; fd < DESCRIPTORS; fd++)
		if (syscall(SYS_fcntl, fd, F_GETFD) == FD_CLOEXEC && carries_a_lane(fd))
			found[count++] = fd;
	if (count > harm.most_sockets)
		harm.most_sockets = count;

	/* The number may be another's by now, which a copy's cannot become. */
	int copy = count ? (int)syscall(SYS_fcntl, found[choice % count], F_DUPFD_CLOEXEC, DESCRIPTORS)
			 : -1;

	if (copy < 0)
		return;
	if (carries_a_lane(copy) && claim(copy))
		strike(copy, garbles, noise);
	syscall(SYS_close, copy);
}
