#include "base/netlink.h"

#include "base/fd.h"
#include "base/netns.h"
#include "base/util.h"

#include <errno.h>
#include <libmnl/libmnl.h>
#include <linux/rtnetlink.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { REPLY_SIZE = 32768, REPLY_TIMEOUT_MS = 5000, DUMP_ATTEMPTS = 16 };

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

/* Returns the zeroed header of the request's family. */
static void *request_start(union request *request, uint16_t type, uint16_t flags, size_t header_size)
{
	memset(request, 0, sizeof(*request));
	struct nlmsghdr *header = mnl_nlmsg_put_header(request);

	header->nlmsg_type = type;
	header->nlmsg_flags = NLM_F_REQUEST | flags;
	return mnl_nlmsg_put_extra_header(header, header_size);
}

/* EINTR means that the kernel's table changed during a dump. */
static int read_replies(int fd, char *reply, mnl_cb_t take, void *data)
{
	for (;;) {
		ssize_t length = recv(fd, reply, REPLY_SIZE, 0);

		if (length < 0 && errno != EAGAIN && errno != EINTR)
			return errno;
		if (length < 0) {
			if (poll(&(struct pollfd){fd_number(fd), POLLIN, 0}, 1, REPLY_TIMEOUT_MS) == 0)
				return ETIMEDOUT;
			continue;
		}
		int result = mnl_cb_run(reply, (size_t)length, 0, 0, take, data);
		if (result != MNL_CB_OK)
			return result == MNL_CB_STOP ? 0 : errno;
	}
}

static int ask(roi_zone zone, const union request *request, mnl_cb_t take, void *data)
{
	int fd = netns_socket(zone, AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);

	if (fd < 0)
		return errno;

	char *reply = malloc(REPLY_SIZE);
	int error = ENOMEM;
	if (reply && send(fd, request, request->header.nlmsg_len, 0) < 0)
		error = errno;
	else if (reply)
		error = read_replies(fd, reply, take, data);
	free(reply);
	fd_close(fd);
	return error;
}

static const struct nlattr *find_attribute(const void *payload, size_t length, uint16_t type)
{
	const char *end = (const char *)payload + length;

	for (const struct nlattr *attribute = payload;
	     mnl_attr_ok(attribute, (int)(end - (const char *)attribute));
	     attribute = mnl_attr_next(attribute))
		if (mnl_attr_get_type(attribute) == type)
			return attribute;
	return NULL;
}

static const struct nlattr *attribute_of(const struct nlmsghdr *message, size_t header_size,
					 uint16_t type)
{
	const char *first = mnl_nlmsg_get_payload_offset(message, header_size);

	return find_attribute(first, (size_t)((const char *)message + message->nlmsg_len - first),
			      type);
}

/* Leaves `value` alone if the attribute is missing or too long. */
static bool read_value(const struct nlattr *attribute, void *value, size_t room)
{
	if (!attribute || mnl_attr_get_payload_len(attribute) > room)
		return false;
	memcpy(value, mnl_attr_get_payload(attribute), mnl_attr_get_payload_len(attribute));
	return true;
}

static union address read_address(const struct nlattr *attribute, int family, uint32_t interface_index)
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

static int take_interface(const struct nlmsghdr *message, void *data)
{
	const struct ifinfomsg *info = mnl_nlmsg_get_payload(message);
	struct network *network = data;
	struct net_interface interface = {
		.index = (uint32_t)info->ifi_index,
		.running = (info->ifi_flags & IFF_UP) && (info->ifi_flags & IFF_RUNNING),
	};
	struct net_interface *all =
		reallocarray(network->interfaces, network->interface_count + 1, sizeof(*all));

	if (!all)
		return MNL_CB_ERROR;
	read_value(attribute_of(message, sizeof(*info), IFLA_IFNAME), interface.name, IF_NAMESIZE);
	read_value(attribute_of(message, sizeof(*info), IFLA_MTU), &interface.mtu, sizeof(uint32_t));
	read_value(attribute_of(message, sizeof(*info), IFLA_ADDRESS), interface.mac,
		   sizeof(interface.mac));
	all[network->interface_count++] = interface;
	network->interfaces = all;
	return MNL_CB_OK;
}

static int take_address(const struct nlmsghdr *message, void *data)
{
	const struct ifaddrmsg *info = mnl_nlmsg_get_payload(message);
	struct network *network = data;
	/* On a point-to-point link IFA_ADDRESS is the far end. */
	const struct nlattr *local = attribute_of(message, sizeof(*info), IFA_LOCAL);
	union address address =
		read_address(local ? local : attribute_of(message, sizeof(*info), IFA_ADDRESS),
			     info->ifa_family, info->ifa_index);

	if (!address.any.sa_family || (info->ifa_flags & (IFA_F_TENTATIVE | IFA_F_DADFAILED)))
		return MNL_CB_OK;

	struct net_address *all =
		reallocarray(network->addresses, network->address_count + 1, sizeof(*all));
	if (!all)
		return MNL_CB_ERROR;
	all[network->address_count++] = (struct net_address){address, info->ifa_index};
	network->addresses = all;
	return MNL_CB_OK;
}

static int read_once(roi_zone zone, struct network *network)
{
	union request request;

	*network = (struct network){0};
	request_start(&request, RTM_GETLINK, NLM_F_DUMP, sizeof(struct ifinfomsg));
	int error = ask(zone, &request, take_interface, network);
	if (!error) {
		request_start(&request, RTM_GETADDR, NLM_F_DUMP, sizeof(struct ifaddrmsg));
		error = ask(zone, &request, take_address, network);
	}
	if (error)
		network_free(network);
	return error;
}

int network_read(roi_zone zone, struct network *network)
{
	int error = EINTR;

	for (int attempt = 0; attempt < DUMP_ATTEMPTS && error == EINTR; attempt++)
		error = read_once(zone, network);
	return error;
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
	const struct rtmsg *info = mnl_nlmsg_get_payload(message);
	const struct nlattr *metrics = attribute_of(message, sizeof(*info), RTA_METRICS);
	const struct nlattr *hops = attribute_of(message, sizeof(*info), RTA_MULTIPATH);
	struct net_route route = {0};

	read_value(attribute_of(message, sizeof(*info), RTA_OIF), &route.interface_index,
		   sizeof(uint32_t));
	if (hops && mnl_attr_get_payload_len(hops) >= sizeof(struct rtnexthop)) {
		const struct rtnexthop *first = mnl_attr_get_payload(hops);

		route.interface_index = (uint32_t)first->rtnh_ifindex;
	}
	route.source = read_address(attribute_of(message, sizeof(*info), RTA_PREFSRC), info->rtm_family,
				    route.interface_index);
	route.gateway = read_address(attribute_of(message, sizeof(*info), RTA_GATEWAY),
				     info->rtm_family, route.interface_index);
	if (metrics)
		read_value(find_attribute(mnl_attr_get_payload(metrics),
					  mnl_attr_get_payload_len(metrics), RTAX_MTU),
			   &route.mtu, sizeof(uint32_t));
	return route;
}

static int take_route(const struct nlmsghdr *message, void *data)
{
	const struct rtmsg *info = mnl_nlmsg_get_payload(message);
	struct route_search *search = data;
	uint32_t metric = 0;

	if (search->default_only &&
	    (info->rtm_dst_len || info->rtm_table != RT_TABLE_MAIN || info->rtm_type != RTN_UNICAST))
		return MNL_CB_OK;
	read_value(attribute_of(message, sizeof(*info), RTA_PRIORITY), &metric, sizeof(metric));
	if (!search->found || metric < search->metric) {
		search->route = read_route(message);
		search->metric = metric;
		search->found = true;
	}
	return search->default_only ? MNL_CB_OK : MNL_CB_STOP;
}

static int look_up(roi_zone zone, const union address *destination, uint32_t interface_index,
		   unsigned flags, struct net_route *route)
{
	union request request;
	struct rtmsg *info = request_start(&request, RTM_GETROUTE, 0, sizeof(*info));
	struct route_search search = {0};

	info->rtm_family = (unsigned char)destination->any.sa_family;
	info->rtm_flags = flags;
	if (info->rtm_family == AF_INET) {
		info->rtm_dst_len = 32;
		mnl_attr_put(&request.header, RTA_DST, 4, &destination->v4.sin_addr);
	} else {
		info->rtm_dst_len = 128;
		mnl_attr_put(&request.header, RTA_DST, 16, &destination->v6.sin6_addr);
		if (!interface_index)
			interface_index = destination->v6.sin6_scope_id;
	}
	if (interface_index)
		mnl_attr_put_u32(&request.header, RTA_OIF, interface_index);

	int error = ask(zone, &request, take_route, &search);
	*route = search.route;
	return error;
}

int route_find(roi_zone zone, const union address *destination, uint32_t interface_index,
	       struct net_route *route)
{
	/* Given an interface, IPv4 takes any destination to be on its link, so ask for a real route. */
	int error = interface_index
			    ? look_up(zone, destination, interface_index, RTM_F_FIB_MATCH, route)
			    : 0;

	if (!error)
		error = look_up(zone, destination, interface_index, 0, route);
	if (!error && interface_index && route->interface_index != interface_index)
		error = ENETUNREACH;
	return error;
}

int route_find_default(int family, struct net_route *route)
{
	union request request;
	struct rtmsg *info = request_start(&request, RTM_GETROUTE, NLM_F_DUMP, sizeof(*info));
	struct route_search search = {.default_only = true};

	info->rtm_family = (unsigned char)family;
	int error = ask(0, &request, take_route, &search);
	*route = search.route;
	return error || search.found ? error : ENETUNREACH;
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
	return fd;
}

void network_watch_clear(int fd)
{
	char discarded;

	while (recv(fd, &discarded, 1, 0) >= 0 || errno == ENOBUFS)
		;
}
