/* The checks of the machine and its network. */
#include "base/error.h"
#include "base/netlink.h"
#include "base/settings.h"
#include "cli/common/ask.h"
#include "cli/common/options.h"
#include "cli/doctor/doctor.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	AMPLE_DESCRIPTORS = 4096,
	AMPLE_TCP_BUFFER = 4 << 20,
	AMPLE_UDP_BUFFER = 4 << 20,
	ETHERNET_MTU = 1500,
	PORTS_TRIED = 1024,
	TEXT_SIZE = 512,
};

/* The number at a place in a file's first line, or -1. */
static long long number_in(const char *path, int place)
{
	FILE *file = fopen(path, "re");
	char line[TEXT_SIZE] = "", *at = line, *end;
	long long number = -1;

	if (!file)
		return -1;
	if (!fgets(line, sizeof(line), file))
		line[0] = '\0';
	fclose(file);
	for (int i = 0; i <= place; i++, at = end) {
		number = strtoll(at, &end, 10);
		if (end == at)
			return -1;
	}
	return number;
}

static void check_cpus(void)
{
	long long quota = number_in("/sys/fs/cgroup/cpu.max", 0);
	long long period = number_in("/sys/fs/cgroup/cpu.max", 1);
	cpu_set_t allowed;
	double cpus = sched_getaffinity(0, sizeof(allowed), &allowed)
			      ? (double)sysconf(_SC_NPROCESSORS_ONLN)
			      : CPU_COUNT(&allowed);

	if (quota > 0 && period > 0)
		cpus = MIN(cpus, (double)quota / (double)period);
	if (cpus >= 2)
		doctor_find("cpus", VERDICT_OK, NULL, "%g may be used", cpus);
	else
		doctor_find("cpus", VERDICT_WARNING,
			    "Allow a CPU for each thread that polls, and one more.",
			    "only %g may be used, so threads that poll take turns", cpus);
}

static void check_load(void)
{
	long cpus = sysconf(_SC_NPROCESSORS_ONLN);
	double load;

	if (getloadavg(&load, 1) == 1 && load > (double)cpus)
		doctor_find("load", VERDICT_WARNING, "Measure again when the host is quiet.",
			    "%.1f on %ld CPUs, so threads wait their turn and latency suffers", load,
			    cpus);
}

static void check_descriptors(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);

	bool ample = limit.rlim_max >= AMPLE_DESCRIPTORS;

	doctor_find("descriptors", ample ? VERDICT_OK : VERDICT_WARNING,
		    ample ? NULL : "Raise the hard limit (ulimit -Hn). roi raises the soft one itself.",
		    "up to %llu, and each peer needs a few", (unsigned long long)limit.rlim_max);
}

/* A child tries its parent, as Yama would always let a parent try its child. Gives a wait status. */
static int try_direct_copy(void)
{
	static char byte;
	struct iovec span = {&byte, 1};
	pid_t parent = getpid(), child = fork();
	int status = W_EXITCODE(EAGAIN, 0);

	if (!child) {
		setrlimit(RLIMIT_CORE, &(struct rlimit){0});
		_exit(process_vm_writev(parent, &span, 1, &span, 1, 0) == 1 ? 0 : errno);
	}
	if (child > 0)
		waitpid(child, &status, 0);
	return status;
}

static void check_direct_copy(void)
{
	const char *check = "direct-copy";

	if (!settings()->direct_copy) {
		doctor_find(check, VERDICT_NOTE, NULL, "turned off by the setting");
		return;
	}

	long long yama = number_in("/proc/sys/kernel/yama/ptrace_scope", 0);
	int status = try_direct_copy();

	if (WIFSIGNALED(status))
		doctor_find(check, VERDICT_FAILED, "Set --direct-copy off, or allow the call.",
			    "a seccomp filter kills a process that calls process_vm_writev");
	else if (!status)
		doctor_find(check, VERDICT_OK, NULL, "one process may copy straight into another");
	else if (yama > 0 && WEXITSTATUS(status) == EPERM)
		doctor_find(check, VERDICT_NOTE,
			    "kernel.yama.ptrace_scope=0 would allow it, and also let any process of a "
			    "user inspect the others.",
			    "Yama forbids it, so shared memory uses its ring alone");
	else
		doctor_find(check, VERDICT_NOTE,
			    "Allow process_vm_readv and process_vm_writev in the seccomp profile.",
			    "refused (%s), so shared memory uses its ring alone",
			    strerror(WEXITSTATUS(status)));
}

void check_machine(void)
{
	check_cpus();
	check_load();
	check_descriptors();
	check_direct_copy();
}

static bool has_address(const struct network *network, const struct net_interface *interface,
			bool *leads_out)
{
	bool has = false;

	for (size_t i = 0; i < network->address_count; i++) {
		if (network->addresses[i].interface_index != interface->index)
			continue;
		has = true;
		*leads_out |= !address_is_loopback(&network->addresses[i].address);
	}
	return has;
}

static void report_interfaces(const struct network *network)
{
	char list[TEXT_SIZE] = "", absent[INTERFACE_TEXT_SIZE];
	bool leads_out = false, is_small = false;

	for (size_t i = 0; i < network->interface_count; i++) {
		const struct net_interface *interface = &network->interfaces[i];
		size_t used = strlen(list);

		if (!interface->running || !interface_is_listed(interface, settings()->interface) ||
		    !has_address(network, interface, &leads_out))
			continue;
		is_small |= interface->mtu < ETHERNET_MTU;
		snprintf(list + used, sizeof(list) - used, "%s%s (MTU %u)", used ? ", " : "",
			 interface->name, interface->mtu);
	}
	if (find_absent_interface(absent))
		doctor_find("interfaces", VERDICT_FAILED,
			    "Change --interface or --nics. `ip link` lists the names.",
			    "this host has no interface \"%s\"", absent);
	else if (!*list)
		doctor_find("interfaces", VERDICT_FAILED, "Bring one up, or change --interface.",
			    "none that roi may use is up with an address");
	else if (!leads_out)
		doctor_find("interfaces", VERDICT_NOTE, NULL, "%s only: no other host can be reached",
			    list);
	else
		doctor_find("interfaces", is_small ? VERDICT_NOTE : VERDICT_OK,
			    is_small ? "An MTU below 1500 costs bandwidth. --interface leaves one out."
				     : NULL,
			    "%s", list);
}

static void check_interfaces(void)
{
	struct network network;
	int error = network_read(0, &network);

	if (error) {
		doctor_find("interfaces", VERDICT_FAILED, "Allow NETLINK_ROUTE sockets.",
			    "cannot list them: %s", strerror(error));
		return;
	}
	report_interfaces(&network);
	network_free(&network);
}

/* It is only bound, so nothing can connect. */
static bool port_is_free(uint16_t port)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	bool is_free = fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof(address));

	if (fd >= 0)
		close(fd);
	return is_free;
}

static void check_ports(void)
{
	static const char kernel_range[] = "/proc/sys/net/ipv4/ip_local_port_range";
	struct port_range range = settings()->port_range;
	unsigned free_count = 0;

	if (!range.first) {
		doctor_find("ports", VERDICT_OK, NULL,
			    "queue pairs listen on any of %lld-%lld; behind a firewall, choose fewer "
			    "with --port-range",
			    number_in(kernel_range, 0), number_in(kernel_range, 1));
		return;
	}
	for (unsigned port = range.first; port <= range.last && free_count < PORTS_TRIED; port++)
		free_count += port_is_free((uint16_t)port);
	doctor_find("ports", free_count ? VERDICT_OK : VERDICT_FAILED,
		    free_count ? NULL : "Choose a wider --port-range, above 1023.",
		    "%s%u of %u-%u free; a process takes one for each 256 queue pairs",
		    free_count == PORTS_TRIED ? "at least " : "", free_count, range.first, range.last);
}

static void check_buffers(void)
{
	long long tcp = MIN(number_in("/proc/sys/net/ipv4/tcp_rmem", 2),
			    number_in("/proc/sys/net/ipv4/tcp_wmem", 2));
	long long udp = number_in("/proc/sys/net/core/rmem_max", 0);
	bool ample = tcp >= AMPLE_TCP_BUFFER;

	if (tcp >= 0)
		doctor_find(
			"tcp-buffers", ample ? VERDICT_OK : VERDICT_WARNING,
			ample ? NULL
			      : "Raise the last number of net.ipv4.tcp_rmem and tcp_wmem to 4194304 or "
				"more.",
			"up to %lld KiB, or at most %.1f GB/s across a round trip of 1 ms", tcp / 1024,
			(double)tcp / 1e6);
	ample = udp >= AMPLE_UDP_BUFFER;
	if (udp >= 0)
		doctor_find(
			"udp-buffers", ample ? VERDICT_OK : VERDICT_NOTE,
			ample ? NULL
			      : "Bursts of multicast may be dropped. sysctl net.core.rmem_max=4194304 "
				"gives them room.",
			"up to %lld KiB", udp / 1024);
}

static void check_protocol(const char *check, int protocol, const char *advice)
{
	int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, protocol);

	if (fd < 0) {
		doctor_find(check, VERDICT_NOTE, advice, "the kernel has none: %s", strerror(errno));
		return;
	}
	close(fd);
	doctor_find(check, VERDICT_OK, NULL, "the kernel has it");
}

void check_manager(void)
{
	struct fabric_channel *channel;
	struct fabric_welcome welcome;

	if (!*settings()->manager)
		return;
	if (ask_connect(settings()->manager, &channel, &welcome)) {
		doctor_find("manager", VERDICT_FAILED,
			    "Start `roi manager` there, or change --manager.", "%s", error_message());
		return;
	}
	ask_close(channel);
	doctor_find("manager", VERDICT_OK, NULL, "a master answers");
}

void check_network(void)
{
	check_interfaces();
	check_ports();
	check_buffers();
	check_protocol("mptcp", IPPROTO_MPTCP, NULL);
	check_protocol("sctp", IPPROTO_SCTP,
		       "only --link sctp would use it, and that runs on usrsctp without it");
}
