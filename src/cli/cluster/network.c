/* The networks. Each is a bridge in init's namespace, with a veth pair to each host. */
#include "base/clock.h"
#include "base/netlink.h"
#include "base/netlink_message.h"
#include "cli/cluster/cluster.h"
#include "cli/common/namespace.h"
#include "cli/common/output.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/neighbour.h>
#include <linux/veth.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define CARRIER_PATIENCE (30 * SECOND)

enum {
	INIT = 1,
	LOOPBACK = 1,
	PREFIX_LENGTH = 24,
	MAC_SIZE = 6,
	MANAGEMENT_MTU = 1500,
	RAIL_MTU = 9000
};

union request {
	struct nlmsghdr header;
	char bytes[256];
};

struct port_name {
	char text[IF_NAMESIZE];
};

/* 10.0.NETWORK.HOST, so that every port has a LID of its own. */
struct in_addr address_of(unsigned host, unsigned network)
{
	return (struct in_addr){htonl(10U << 24 | network << 8 | host)};
}

unsigned host_at(const struct plan *plan, struct in_addr address)
{
	unsigned host = ntohl(address.s_addr) & 0xff, network = ntohl(address.s_addr) >> 8 & 0xff;

	return host <= plan->hosts && network < plan->networks &&
			       address_of(host, network).s_addr == address.s_addr
		       ? host
		       : 0;
}

/* Of a network's bridge, and of a host's end on it. New namespaces may have tunnels below this. */
static int index_of(unsigned network)
{
	return 100 + (int)network;
}

/* If both ends of a pair had one index, the kernel would take up to a second to tell of its carrier. */
static int port_index(unsigned host, unsigned network)
{
	return (int)host * 1000 + index_of(network);
}

static struct port_name port_name(unsigned host, unsigned network)
{
	struct port_name name;

	snprintf(name.text, sizeof(name.text), "port%d", port_index(host, network));
	return name;
}

static void add_mac(struct nlmsghdr *message, uint16_t type, struct in_addr address)
{
	uint8_t mac[MAC_SIZE] = {0x02, 0};

	memcpy(mac + 2, &address, sizeof(address));
	message_add(message, type, mac, sizeof(mac));
}

static struct nlmsghdr *start_link(union request *request, uint16_t flags, int index, bool up)
{
	struct ifinfomsg *info = message_start(&request->header, RTM_NEWLINK, flags, sizeof(*info));

	*info = (struct ifinfomsg){
		.ifi_index = index, .ifi_flags = up ? IFF_UP : 0, .ifi_change = IFF_UP};
	return &request->header;
}

static int set_up(int index, bool up)
{
	return network_change(start_link(&(union request){.bytes = {0}}, 0, index, up));
}

/* Without it, GID tables are complete at once, and the switches are silent. A kernel may lack it. */
static void disable_ipv6(const char *interface)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "/proc/sys/net/ipv6/conf/%s/disable_ipv6", interface);
	write_file(path, 0, "1");
}

static int make_switch(unsigned network)
{
	union request request = {.bytes = {0}};
	struct nlmsghdr *message =
		start_link(&request, NLM_F_CREATE | NLM_F_EXCL, index_of(network), true);

	message_add_text(message, IFLA_IFNAME, "switch%d");

	struct rtattr *info = message_nest(message, IFLA_LINKINFO);

	message_add_text(message, IFLA_INFO_KIND, "bridge");

	struct rtattr *data = message_nest(message, IFLA_INFO_DATA);

	message_add_u8(message, IFLA_BR_MCAST_SNOOPING, 0);
	message_end_nest(message, data);
	message_end_nest(message, info);
	return network_change(message);
}

static int refuse_link(const char *kind, int error)
{
	return complain(EXIT_FAILURE, "cannot make a %s link: %s%s", kind, strerror(error),
			error == EOPNOTSUPP ? "; the kernel needs the module of that name" : "");
}

int make_switches(const struct plan *plan)
{
	int error = 0;

	disable_ipv6("default");
	for (unsigned network = 0; !error && network < plan->networks; network++)
		error = make_switch(network);
	return error ? refuse_link("bridge", error) : EXIT_SUCCESS;
}

static int make_cable(const char *interface, unsigned host, unsigned network, int namespace)
{
	uint32_t mtu = network == MANAGEMENT ? MANAGEMENT_MTU : RAIL_MTU;
	union request request = {.bytes = {0}};
	struct nlmsghdr *message =
		start_link(&request, NLM_F_CREATE | NLM_F_EXCL, port_index(host, network), true);

	message_add_text(message, IFLA_IFNAME, port_name(host, network).text);
	message_add_u32(message, IFLA_MTU, mtu);
	message_add_u32(message, IFLA_MASTER, (uint32_t)index_of(network));

	struct rtattr *info = message_nest(message, IFLA_LINKINFO);

	message_add_text(message, IFLA_INFO_KIND, "veth");

	struct rtattr *data = message_nest(message, IFLA_INFO_DATA);
	struct rtattr *peer = message_add(message, VETH_INFO_PEER,
					  &(struct ifinfomsg){.ifi_index = index_of(network)},
					  sizeof(struct ifinfomsg));

	message_add_text(message, IFLA_IFNAME, interface);
	message_add_u32(message, IFLA_MTU, mtu);
	message_add_u32(message, IFLA_NET_NS_FD, (uint32_t) namespace);
	add_mac(message, IFLA_ADDRESS, address_of(host, network));
	message_end_nest(message, peer);
	message_end_nest(message, data);
	message_end_nest(message, info);
	return network_change(message);
}

static int add_address(unsigned host, unsigned network)
{
	union request request = {.bytes = {0}};
	struct ifaddrmsg *info =
		message_start(&request.header, RTM_NEWADDR, NLM_F_CREATE, sizeof(*info));

	*info = (struct ifaddrmsg){AF_INET, PREFIX_LENGTH, .ifa_index = (uint32_t)index_of(network)};
	message_add_u32(&request.header, IFA_LOCAL, address_of(host, network).s_addr);
	message_add_u32(&request.header, IFA_BROADCAST, address_of(0xff, network).s_addr);
	return network_change(&request.header);
}

/* All namespaces together may learn only 1,024 neighbours by default. Permanent ones do not count. */
static int add_neighbour(unsigned host, unsigned network)
{
	union request request = {.bytes = {0}};
	struct ndmsg *info = message_start(&request.header, RTM_NEWNEIGH, NLM_F_CREATE, sizeof(*info));

	*info = (struct ndmsg){AF_INET, .ndm_ifindex = index_of(network), .ndm_state = NUD_PERMANENT};
	message_add_u32(&request.header, NDA_DST, address_of(host, network).s_addr);
	add_mac(&request.header, NDA_LLADDR, address_of(host, network));
	return network_change(&request.header);
}

static int await_carrier(const char *interface, bool wanted)
{
	uint64_t deadline = clock_now() + CARRIER_PATIENCE;
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), error = 0;
	struct ifreq request = {0};

	if (fd < 0)
		return errno;
	snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", interface);
	while (!(error = ioctl(fd, SIOCGIFFLAGS, &request) ? errno
			 : clock_now() > deadline	   ? ETIMEDOUT
							   : 0) &&
	       (request.ifr_flags & IFF_UP) && !(request.ifr_flags & IFF_RUNNING) == wanted)
		poll(NULL, 0, 1);
	close(fd);
	return error;
}

static int raise_interface(const struct plan *plan, unsigned host, unsigned network)
{
	disable_ipv6(plan->on[network].interface);

	int error = add_address(host, network);

	if (!error)
		error = set_up(index_of(network), true);
	if (!error)
		error = await_carrier(plan->on[network].interface, true);
	for (unsigned other = 1; !error && other <= plan->hosts; other++)
		error = other == host ? 0 : add_neighbour(other, network);
	return error;
}

int connect_host(const struct plan *plan, unsigned host)
{
	int own = unshare(CLONE_NEWNET) ? -1 : open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC),
	    error = 0;

	if (own < 0 || !enter_namespace(INIT, "net"))
		return explain_refusal("make a network namespace");
	for (unsigned network = 0; !error && network < plan->networks; network++)
		error = make_cable(plan->on[network].interface, host, network, own);
	if (error)
		return refuse_link("veth", error);
	error = setns(own, CLONE_NEWNET) ? errno : set_up(LOOPBACK, true);
	close(own);
	for (unsigned network = 0; !error && network < plan->networks; network++)
		error = raise_interface(plan, host, network);
	return error ? complain(EXIT_FAILURE, "cannot set up the links of " HOST_NAME ": %s", host,
				strerror(error))
		     : EXIT_SUCCESS;
}

/* The switch's end goes down, so the host loses its carrier and keeps its addresses and routes. */
int set_cable(const struct plan *plan, unsigned host, unsigned network, bool plugged)
{
	int error = enter_namespace(INIT, "net") ? set_up(port_index(host, network), plugged) : errno;

	if (!error)
		error = enter_namespace(plan->keepers[host], "net")
				? await_carrier(plan->on[network].interface, plugged)
				: errno;
	return error ? complain(EXIT_FAILURE, "cannot %s %s of " HOST_NAME ": %s",
				plugged ? "mend" : "cut", plan->on[network].interface, host,
				strerror(error))
		     : EXIT_SUCCESS;
}
