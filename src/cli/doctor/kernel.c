/* The checks of what an old kernel or a sandbox may lack. Each costs a feature, and none the device. */
#include "base/fd.h"
#include "base/guest/reach.h"
#include "base/netlink.h"
#include "cli/doctor/doctor.h"
#include "stream/tcp.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool closes(int fd)
{
	return fd >= 0 && !close(fd);
}

bool has_memory_files(void)
{
	return closes(memfd_create("roi-doctor", MFD_CLOEXEC));
}

static bool tells_of_addresses(void)
{
	int fd = network_watch();

	fd_close(fd);
	return fd >= 0;
}

static bool looks_up_routes(void)
{
	union address loopback = {
		.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};

	return route_find(0, &loopback, 0, &(struct net_route){0}) != EOPNOTSUPP;
}

static bool lends_ports(void)
{
	return !tcp_reuse_is_fixed_at_bind();
}

static bool tells_of_tcp(void)
{
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	struct tcp_info info = {0};
	/* Linux gives even a new socket a segment size. */
	bool tells = !ioctl(fd, SIOCOUTQ, &(int){0}) &&
		     !getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) &&
		     info.tcpi_snd_mss;

	return closes(fd) && tells;
}

static bool bounds_retries(void)
{
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	bool bounds = !setsockopt(fd, IPPROTO_TCP, TCP_RTO_MAX_MS, &(int){1000}, sizeof(int));

	return closes(fd) && bounds;
}

static bool has_fine_timers(void)
{
	return syscall(SYS_epoll_pwait2, -1, NULL, 1, NULL, NULL, 0) < 0 && errno != ENOSYS &&
	       errno != EPERM;
}

static bool has_membarrier(void)
{
	return !syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0);
}

static bool writes_by_force(void)
{
	char byte = 0;

	return reach_by_force(&byte, &(char){1}, 1, true);
}

static const struct {
	const char *check;
	bool (*is_there)(void);
	const char *cost;
} features[] = {
	{"addresses", tells_of_addresses,
	 "changes are not announced, so a program keeps the addresses and port state that it started "
	 "with"},
	{"routes", looks_up_routes,
	 "they cannot be looked up, so there are no alternate paths, and an absent host shows only on "
	 "connecting"},
	{"port-reuse", lends_ports,
	 "SO_REUSEADDR is fixed at bind, so a clash of TCP ports shows only on listening"},
	{"tcp-info", tells_of_tcp,
	 "TCP does not say what is unacknowledged, so a silent host is noticed only when TCP gives up, "
	 "and an exit cannot wait for delivery"},
	{"tcp-retries", bounds_retries,
	 "no TCP_RTO_MAX_MS (Linux 6.15), so traffic may resume up to two minutes after a long outage"},
	{"populate", reach_can_populate,
	 "no MADV_POPULATE (Linux 5.14), so registering memory takes a system call for each page"},
	{"timers", has_fine_timers, "no epoll_pwait2 (Linux 5.11), so timers are rounded up to 1 ms"},
	{"membarrier", has_membarrier,
	 "refused, so every post and poll takes an atomic instruction more"},
	{"memfd", has_memory_files,
	 "refused, so there is no shared memory, and the device's files in /sys cannot be opened"},
	{"forced-write", writes_by_force,
	 "/proc/self/mem cannot be written, so a request fails on memory that was protected after it "
	 "was registered"},
};

void check_kernel(void)
{
	bool lacks_any = false;

	for (size_t i = 0; i < COUNT_OF(features); i++) {
		if (features[i].is_there())
			continue;
		doctor_find(features[i].check, VERDICT_NOTE, NULL, "%s", features[i].cost);
		lacks_any = true;
	}
	if (!lacks_any)
		doctor_find("kernel", VERDICT_OK, NULL, "it has all that roi uses");
}
