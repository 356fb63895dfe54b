#include "base/netlink.h"

#include "base/fd.h"
#include "base/netlink_message.h"
#include "base/netns.h"
#include "base/util.h"

#include <errno.h>
#include <linux/neighbour.h>
#include <linux/rtnetlink.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { REPLY_SIZE = 32768, REPLY_TIMEOUT_MS = 5000, DUMP_ATTEMPTS = 4 };
enum { WATCH_BUFFER = 1 << 20, CHANGES_AT_ONCE = 1024 };

union request {
	struct nlmsghdr header;
	char bytes[128];
};

struct route_search {
	struct net_route route;
	uint32_t metric;
	bool found;
	bool default_only;
};

enum step { STEP_FAILED, STEP_DONE, STEP_MORE }; /* a failure sets errno */
typedef enum step message_taker(const struct nlmsghdr *message, void *data);

/* Returns the zeroed header of the request's family. */
static void *request_start(union request *request, uint16_t type, uint16_t flags, size_t header_size)
{
	memset(request, 0, sizeof(*request));
	return message_start(&request->header, type, NLM_F_REQUEST | flags, header_size);
}

/* What follows the mark of an interrupted dump is still true, so it is only noted. */
static enum step take_each(const char *bytes, size_t length, message_taker *take, void *data,
			   bool *interrupted)
{
	enum step step = STEP_MORE;

	for (size_t at = 0; step == STEP_MORE && at + NLMSG_HDRLEN <= length;) {
		const struct nlmsghdr *message = (const void *)(bytes + at);

		if (message->nlmsg_len < NLMSG_HDRLEN || message->nlmsg_len > length - at)
			break;
		at += NLMSG_ALIGN(message->nlmsg_len);
		*interrupted |= message->nlmsg_flags & NLM_F_DUMP_INTR;
		if (message->nlmsg_type == NLMSG_ERROR) {
			errno = -((const struct nlmsgerr *)NLMSG_DATA(message))->error;
			return errno ? STEP_FAILED : STEP_DONE;
		}
		if (message->nlmsg_type == NLMSG_DONE)
			return STEP_DONE;
		if (message->nlmsg_type >= NLMSG_MIN_TYPE)
			step = take(message, data);
	}
	return step;
}

/* EINTR means that the kernel's table changed during a dump, which may then have skipped entries. */
static int read_replies(int fd, char *reply, message_taker *take, void *data)
{
	bool interrupted = false;

	for (;;) {
		ssize_t length = recv(fd, reply, REPLY_SIZE, 0);

		if (length < 0 && errno != EAGAIN && errno != EINTR)
			return errno;
		if (length < 0) {
			if (poll(&(struct pollfd){fd_number(fd), POLLIN, 0}, 1, REPLY_TIMEOUT_MS) == 0)
				return ETIMEDOUT;
			continue;
		}

		enum step step = take_each(reply, (size_t)length, take, data, &interrupted);

		if (step == STEP_FAILED)
			return errno;
		if (step == STEP_DONE)
			return interrupted ? EINTR : 0;
	}
}

static int ask(roi_zone zone, const struct nlmsghdr *request, message_taker *take, void *data)
{
	int fd = netns_socket(zone, AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);

	if (fd < 0)
		return errno;

	char *reply = malloc(REPLY_SIZE);
	int error = ENOMEM;
	if (reply && send(fd, request, request->nlmsg_len, 0) < 0)
		error = errno;
	else if (reply)
		error = read_replies(fd, reply, take, data);
	free(reply);
	fd_close(fd);
	return error;
}

static enum step take_nothing(const struct nlmsghdr *message, void *data)
{
	(void)message, (void)data;
	return STEP_MORE;
}

int network_change(struct nlmsghdr *request)
{
	request->nlmsg_flags |= NLM_F_REQUEST | NLM_F_ACK;
	return ask(0, request, take_nothing, NULL);
}

/* Leaves `value` alone if the attribute is missing or too long. */
static bool read_value(const struct rtattr *attribute, void *value, size_t room)
{
	if (!attribute || length_of(attribute) > room)
		return false;
	memcpy(value, RTA_DATA(attribute), length_of(attribute));
	return true;
}

static union address read_address(const struct rtattr *attribute, int family, uint32_t interface_index)
{
	union address address;

	memset(&address, 0, sizeof(address));
	if (family == AF_INET && read_value(attribute, &address.v4.sin_addr, 4))
		address.any.sa_family = AF_INET;
	if (family == AF_INET6 && read_value(attribute, &address.v6.sin6_addr, 16)) {
		address.any.sa_family = AF_INET6;
		if (IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
			address.v6.sin6_scope_id = interface_index;
	}
	return address;
}

/* Adds, changes or removes an interface. */
static enum step take_interface(const struct nlmsghdr *message, void *data)
{
	const struct ifinfomsg *info = NLMSG_DATA(message);
	struct network *network = data;
	struct net_interface *interface =
		(struct net_interface *)network_interface(network, (uint32_t)info->ifi_index);

	/* A bridge tells of its ports in the same messages. */
	if (info->ifi_family != AF_UNSPEC)
		return STEP_MORE;
	if (message->nlmsg_type == RTM_DELLINK) {
		if (interface)
			*interface = network->interfaces[--network->interface_count];
		return STEP_MORE;
	}
	if (!interface) {
		struct net_interface *all =
			reallocarray(network->interfaces, network->interface_count + 1, sizeof(*all));

		if (!all)
			return STEP_FAILED;
		network->interfaces = all;
		interface = &all[network->interface_count++];
		*interface = (struct net_interface){.index = (uint32_t)info->ifi_index};
	}
	interface->running = (info->ifi_flags & IFF_UP) && (info->ifi_flags & IFF_RUNNING);
	read_value(attribute_of(message, sizeof(*info), IFLA_IFNAME), interface->name, IF_NAMESIZE);
	read_value(attribute_of(message, sizeof(*info), IFLA_MTU), &interface->mtu, sizeof(uint32_t));
	read_value(attribute_of(message, sizeof(*info), IFLA_ADDRESS), interface->mac,
		   sizeof(interface->mac));
	return STEP_MORE;
}

static struct net_address read_entry(const struct nlmsghdr *message)
{
	const struct ifaddrmsg *info = NLMSG_DATA(message);
	/* On a point-to-point link IFA_ADDRESS is the far end. */
	const struct rtattr *local = attribute_of(message, sizeof(*info), IFA_LOCAL);
	const struct rtattr *far_end = attribute_of(message, sizeof(*info), IFA_ADDRESS);
	struct net_address entry = {
		.address = read_address(local ? local : far_end, info->ifa_family, info->ifa_index),
		.interface_index = info->ifa_index,
	};

	if (info->ifa_family == AF_INET) {
		entry.prefix_length = info->ifa_prefixlen;
		read_value(far_end, &entry.far_end, sizeof(entry.far_end));
	}
	return entry;
}

/* The entry's index, or the count. The search starts at `from`, and goes round. */
static size_t find_entry(const struct network *network, const struct net_address *entry, size_t from)
{
	for (size_t step = 0; step < network->address_count; step++) {
		size_t i = (from + step) % network->address_count;
		const struct net_address *other = &network->addresses[i];

		if (other->far_end == entry->far_end && other->prefix_length == entry->prefix_length &&
		    other->interface_index == entry->interface_index &&
		    address_same_host(&other->address, &entry->address))
			return i;
	}
	return network->address_count;
}

static bool add_entry(struct network *network, const struct net_address *entry)
{
	struct net_address *all =
		reallocarray(network->addresses, network->address_count + 1, sizeof(*all));
	size_t at = network->address_count;

	if (!all)
		return false;
	while (at && all[at - 1].address.any.sa_family > entry->address.any.sa_family)
		at--;
	memmove(&all[at + 1], &all[at], (network->address_count++ - at) * sizeof(*all));
	all[at] = *entry;
	network->addresses = all;
	return true;
}

static bool gives_usable_address(const struct nlmsghdr *message)
{
	const struct ifaddrmsg *info = NLMSG_DATA(message);

	return message->nlmsg_type == RTM_NEWADDR &&
	       (info->ifa_family == AF_INET || info->ifa_family == AF_INET6) &&
	       !(info->ifa_flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED));
}

static enum step take_dumped_address(const struct nlmsghdr *message, void *data)
{
	struct net_address entry = read_entry(message);

	return !gives_usable_address(message) || add_entry(data, &entry) ? STEP_MORE : STEP_FAILED;
}

static enum step take_change(const struct nlmsghdr *message, void *data)
{
	struct network *network = data;

	if (message->nlmsg_type == RTM_NEWLINK || message->nlmsg_type == RTM_DELLINK)
		return take_interface(message, network);
	if (message->nlmsg_type != RTM_NEWADDR && message->nlmsg_type != RTM_DELADDR)
		return STEP_MORE;

	struct net_address entry = read_entry(message);
	size_t at = find_entry(network, &entry, 0);

	if (gives_usable_address(message))
		return at < network->address_count || add_entry(network, &entry) ? STEP_MORE
										 : STEP_FAILED;
	/* An interrupted dump may have given it twice. */
	for (; at < network->address_count; at = find_entry(network, &entry, at))
		memmove(&network->addresses[at], &network->addresses[at + 1],
			(--network->address_count - at) * sizeof(entry));
	return STEP_MORE;
}

/* Dumps again while changes interrupt it. What one dump skips, another gives. */
static int read_interfaces(roi_zone zone, struct network *network)
{
	union request request;
	int error = EINTR;

	request_start(&request, RTM_GETLINK, NLM_F_DUMP, sizeof(struct ifinfomsg));
	for (int attempt = 0; attempt < DUMP_ATTEMPTS && error == EINTR; attempt++)
		error = ask(zone, &request.header, take_interface, network);
	return error;
}

/* Two dumps have nearly the same order, so each search starts where the last one ended. */
static bool add_missing(struct network *network, const struct network *dump)
{
	for (size_t i = 0, from = 0; i < dump->address_count; i++) {
		size_t at = find_entry(network, &dump->addresses[i], from);

		if (at < network->address_count)
			from = at;
		else if (!add_entry(network, &dump->addresses[i]))
			return false;
	}
	return true;
}

/* Likewise, but a whole dump replaces the earlier ones. */
static int read_addresses(roi_zone zone, struct network *network)
{
	union request request;
	int error = EINTR;

	request_start(&request, RTM_GETADDR, NLM_F_DUMP, sizeof(struct ifaddrmsg));
	for (int attempt = 0; attempt < DUMP_ATTEMPTS && error == EINTR; attempt++) {
		struct network dump = {0};

		error = ask(zone, &request.header, take_dumped_address, &dump);
		if (!error || !attempt) {
			free(network->addresses);
			network->addresses = dump.addresses;
			network->address_count = dump.address_count;
			continue;
		}
		if (!add_missing(network, &dump))
			error = ENOMEM;
		network_free(&dump);
	}
	return error;
}

int network_read(roi_zone zone, struct network *network)
{
	*network = (struct network){0};

	int error = read_interfaces(zone, network);

	network->is_doubtful = error == EINTR;
	if (!error || error == EINTR)
		error = read_addresses(zone, network);
	network->is_doubtful |= error == EINTR;
	if (!error || error == EINTR)
		return 0;
	network_free(network);
	return error;
}

static void *copy_array(const void *array, size_t count, size_t size)
{
	void *copy = reallocarray(NULL, count + 1, size);

	return copy && count ? memcpy(copy, array, count * size) : copy;
}

int network_copy(struct network *copy, const struct network *network)
{
	*copy = *network;
	copy->interfaces =
		copy_array(network->interfaces, network->interface_count, sizeof(*copy->interfaces));
	copy->addresses =
		copy_array(network->addresses, network->address_count, sizeof(*copy->addresses));
	if (copy->interfaces && copy->addresses)
		return 0;
	network_free(copy);
	return ENOMEM;
}

void network_free(struct network *network)
{
	free(network->interfaces);
	free(network->addresses);
	*network = (struct network){0};
}

const struct net_interface *network_interface(const struct network *network, uint32_t index)
{
	for (size_t i = 0; i < network->interface_count; i++)
		if (network->interfaces[i].index == index)
			return &network->interfaces[i];
	return NULL;
}

bool net_address_covers(const struct net_address *entry, const union address *address)
{
	if (entry->address.any.sa_family != AF_INET || address->any.sa_family != AF_INET)
		return false;

	uint64_t difference = ntohl(entry->address.v4.sin_addr.s_addr ^ address->v4.sin_addr.s_addr);

	return !(difference >> (32 - entry->prefix_length));
}

bool interface_is_listed(const struct net_interface *interface, const char *list)
{
	if (!*list)
		return true;
	for (const char *name = list; *name; name += *name == ',') {
		size_t length = strcspn(name, ",");

		if (length == strlen(interface->name) && !memcmp(name, interface->name, length))
			return true;
		name += length;
	}
	return false;
}

static struct net_route read_route(const struct nlmsghdr *message)
{
	const struct rtmsg *info = NLMSG_DATA(message);
	const struct rtattr *metrics = attribute_of(message, sizeof(*info), RTA_METRICS);
	const struct rtattr *hops = attribute_of(message, sizeof(*info), RTA_MULTIPATH);
	struct net_route route = {.has_next_hop = info->rtm_type == RTN_UNICAST};

	read_value(attribute_of(message, sizeof(*info), RTA_OIF), &route.interface_index,
		   sizeof(uint32_t));
	if (hops && length_of(hops) >= sizeof(struct rtnexthop)) {
		const struct rtnexthop *first = RTA_DATA(hops);

		route.interface_index = (uint32_t)first->rtnh_ifindex;
	}
	route.source = read_address(attribute_of(message, sizeof(*info), RTA_PREFSRC), info->rtm_family,
				    route.interface_index);
	route.gateway = read_address(attribute_of(message, sizeof(*info), RTA_GATEWAY),
				     info->rtm_family, route.interface_index);
	if (metrics)
		read_value(find_attribute(RTA_DATA(metrics), length_of(metrics), RTAX_MTU), &route.mtu,
			   sizeof(uint32_t));
	return route;
}

static enum step take_route(const struct nlmsghdr *message, void *data)
{
	const struct rtmsg *info = NLMSG_DATA(message);
	struct route_search *search = data;
	uint32_t metric = 0;

	if (search->default_only &&
	    (info->rtm_dst_len || info->rtm_table != RT_TABLE_MAIN || info->rtm_type != RTN_UNICAST))
		return STEP_MORE;
	read_value(attribute_of(message, sizeof(*info), RTA_PRIORITY), &metric, sizeof(metric));
	if (!search->found || metric < search->metric) {
		search->route = read_route(message);
		search->metric = metric;
		search->found = true;
	}
	return search->default_only ? STEP_MORE : STEP_DONE;
}

/* Gives the address's length in bits. */
static unsigned char put_address(union request *request, uint16_t type, const union address *address)
{
	if (address->any.sa_family == AF_INET) {
		message_add(&request->header, type, &address->v4.sin_addr, 4);
		return 32;
	}
	message_add(&request->header, type, &address->v6.sin6_addr, 16);
	return 128;
}

/* `source` may be NULL. */
static int look_up(roi_zone zone, const union address *source, const union address *destination,
		   uint32_t interface_index, unsigned flags, struct net_route *route)
{
	union request request;
	struct rtmsg *info = request_start(&request, RTM_GETROUTE, 0, sizeof(*info));
	struct route_search search = {0};

	info->rtm_family = (unsigned char)destination->any.sa_family;
	info->rtm_flags = flags;
	info->rtm_dst_len = put_address(&request, RTA_DST, destination);
	if (source)
		info->rtm_src_len = put_address(&request, RTA_SRC, source);
	if (info->rtm_family == AF_INET6 && !interface_index)
		interface_index = destination->v6.sin6_scope_id;
	if (interface_index)
		message_add(&request.header, RTA_OIF, &interface_index, sizeof interface_index);

	int error = ask(zone, &request.header, take_route, &search);
	*route = search.route;
	return error;
}

int route_find(roi_zone zone, const union address *destination, uint32_t interface_index,
	       struct net_route *route)
{
	/* Given an interface, IPv4 takes any destination to be on its link, so ask for a real route. */
	int error = interface_index
			    ? look_up(zone, NULL, destination, interface_index, RTM_F_FIB_MATCH, route)
			    : 0;

	if (!error)
		error = look_up(zone, NULL, destination, interface_index, 0, route);
	if (!error && interface_index && route->interface_index != interface_index)
		error = ENETUNREACH;
	return error;
}

int route_find_from(roi_zone zone, const union address *source, const union address *destination,
		    struct net_route *route)
{
	return look_up(zone, source, destination, 0, 0, route);
}

static enum step take_neighbour(const struct nlmsghdr *message, void *data)
{
	const struct ndmsg *info = NLMSG_DATA(message);
	enum neighbour_state *state = data;

	if (info->ndm_state & NUD_INCOMPLETE)
		*state = NEIGHBOUR_SOUGHT;
	else if (info->ndm_state != NUD_NONE && !(info->ndm_state & NUD_FAILED))
		*state = NEIGHBOUR_KNOWN;
	return STEP_DONE;
}

enum neighbour_state neighbour_find(roi_zone zone, const union address *address,
				    uint32_t interface_index)
{
	union request request;
	struct ndmsg *info = request_start(&request, RTM_GETNEIGH, 0, sizeof(*info));
	enum neighbour_state state = NEIGHBOUR_UNKNOWN;

	info->ndm_family = (unsigned char)address->any.sa_family;
	info->ndm_ifindex = (int)interface_index;
	put_address(&request, NDA_DST, address);

	int error = ask(zone, &request.header, take_neighbour, &state);
	return error && error != ENOENT ? NEIGHBOUR_KNOWN : state;
}

int route_find_default(int family, struct net_route *route)
{
	union request request;
	struct rtmsg *info = request_start(&request, RTM_GETROUTE, NLM_F_DUMP, sizeof(*info));
	struct route_search search = {.default_only = true};

	info->rtm_family = (unsigned char)family;
	int error = ask(0, &request.header, take_route, &search);
	*route = search.route;
	if (error && error != EINTR)
		return error;
	return search.found ? 0 : ENETUNREACH;
}

int network_watch(void)
{
	struct sockaddr_nl groups = {
		.nl_family = AF_NETLINK,
		.nl_groups = RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR,
	};
	int fd = netns_socket(0, AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);

	if (fd >= 0 && bind(fd, (struct sockaddr *)&groups, sizeof(groups)) < 0) {
		fd_close(fd);
		return -1;
	}
	if (fd >= 0)
		setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){WATCH_BUFFER}, sizeof(int));
	return fd;
}

int network_follow(int fd, struct network *network)
{
	char *notice = malloc(REPLY_SIZE);
	int error = notice ? 0 : ENOMEM;

	for (int count = 0; !error && count < CHANGES_AT_ONCE; count++) {
		ssize_t length = recv(fd, notice, REPLY_SIZE, 0);

		if (length < 0 || take_each(notice, (size_t)length, take_change, network,
					    &(bool){false}) == STEP_FAILED)
			error = errno;
	}
	free(notice);
	return error == EAGAIN ? 0 : error;
}

void network_watch_clear(int fd)
{
	char discarded;

	while (recv(fd, &discarded, 1, 0) >= 0 || errno == ENOBUFS)
		;
}
