/* The paths that a zone's routes choose. */
#include "base/netns.h"
#include "framework/core/device.h"
#include "framework/core/sized.h"
#include "framework/core/zone.h"

#include <errno.h>
#include <string.h>

enum { DISCARD_PORT = 9 };

static roi_status refuse_route(int error, roi_zone zone, const union address *destination,
			       const char *which)
{
	if (error == ENETUNREACH || error == EHOSTUNREACH || error == EACCES || error == EINVAL)
		return fail(ROI_UNREACHABLE, "zone %u has no %s to %s", zone, which,
			    address_text(destination).text);
	return fail_errno(error, "cannot find a route to %s", address_text(destination).text);
}

static bool is_confined(const roi_device *device, roi_zone zone, const union address *destination)
{
	return *device->own_interface && !zone && !address_is_loopback(destination);
}

static int find_best(roi_zone zone, const union address *destination, struct net_route *route)
{
	int error = route_find(zone, destination, 0, route);

	return error || route->source.any.sa_family ? error : ENETUNREACH;
}

/* Through one of the device's interfaces. An alternate must be running. */
static int find_other(const roi_device *device, roi_zone zone, const union address *destination,
		      const struct network *network, uint32_t avoided, struct net_route *route)
{
	for (size_t i = 0; i < network->interface_count; i++) {
		const struct net_interface *interface = &network->interfaces[i];

		if (interface->index != avoided && (interface->running || !avoided) &&
		    zone_uses(device, zone, interface) &&
		    route_find(zone, destination, interface->index, route) == 0 &&
		    route->source.any.sa_family)
			return 0;
	}
	return ENETUNREACH;
}

/* `avoided` is an interface's index, or 0 for the best path. */
static roi_status find_path(const roi_device *device, roi_zone zone, const union address *destination,
			    uint32_t avoided, roi_path *path)
{
	struct network network;
	struct net_route route;
	int error = network_read(zone, &network);

	if (!error)
		error = avoided ? find_other(device, zone, destination, &network, avoided, &route)
				: find_best(zone, destination, &route);
	if (!error && !avoided && route.has_next_hop && is_confined(device, zone, destination))
		error = find_other(device, zone, destination, &network, 0, &route);

	const struct net_interface *interface =
		error ? NULL : network_interface(&network, route.interface_index);
	if (interface) {
		*path = ROI_STRUCT(roi_path, .zone = zone, .interface_index = interface->index,
				   .mtu = route.mtu ? route.mtu : interface->mtu);
		address_store(&path->source, &route.source);
		address_store(&path->destination, destination);
		address_store(&path->gateway, &route.gateway);
		memcpy(path->interface, interface->name, sizeof(interface->name));
	}
	network_free(&network);
	return interface ? ROI_OK
			 : refuse_route(error ? error : ENETUNREACH, zone, destination,
					avoided ? "other route" : "route");
}

static roi_status query_path(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			     uint32_t avoided, roi_path *path)
{
	union address target;
	roi_path found;

	TRY(object_check(device, KIND_DEVICE));
	TRY(address_read(&target, destination));
	TRY(zone_hold(device, zone));

	roi_status status = find_path(device, zone, &target, avoided, &found);
	netns_drop(zone);
	return status ? status : SIZED_WRITE(path, &found);
}

roi_status roi_path_query(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			  roi_path *path)
{
	return query_path(device, zone, destination, 0, path);
}

roi_status roi_path_query_alternate(roi_device *device, const roi_path *primary, roi_path *path)
{
	roi_path first;

	TRY(SIZED_READ(&first, primary));
	if (!first.interface_index)
		return fail(ROI_INVALID, "`primary` did not come from roi_path_query()");
	return query_path(device, first.zone, (struct sockaddr *)&first.destination,
			  first.interface_index, path);
}

/* Connecting a datagram socket sends nothing, and chooses just as a connection will. It fills in a
 * wildcard `source`. Gives the socket, or -1 with errno. */
static int open_probe(roi_zone zone, union address *source, union address destination)
{
	int fd = netns_socket(zone, destination.any.sa_family, SOCK_DGRAM, 0);

	address_set_port(source, 0);
	address_set_port(&destination, DISCARD_PORT);
	if (fd < 0 ||
	    (!address_is_wildcard(source) && bind(fd, &source->any, address_length(source)) < 0) ||
	    connect(fd, &destination.any, address_length(&destination)) < 0 ||
	    getsockname(fd, &source->any, &(socklen_t){sizeof(*source)}) < 0) {
		fd_close(fd);
		return -1;
	}
	address_set_port(source, 0);
	return fd;
}

/* Without privilege, only a packet makes the kernel seek a neighbour. This one goes no further. */
static void send_probe(int fd, int family)
{
	if (family == AF_INET)
		setsockopt(fd, IPPROTO_IP, IP_TTL, &(int){1}, sizeof(int));
	else
		setsockopt(fd, IPPROTO_IPV6, IPV6_UNICAST_HOPS, &(int){1}, sizeof(int));
	send(fd, "", 0, 0);
}

/* A next hop that is not sought even after a probe is on a link that has no neighbours, as a tunnel. */
static roi_status check_next_hop(roi_zone zone, int fd, const union address *source,
				 const union address *destination)
{
	struct net_route route;

	if (address_is_loopback(destination) || route_find_from(zone, source, destination, &route) ||
	    !route.has_next_hop)
		return ROI_OK;

	union address hop = route.gateway.any.sa_family ? route.gateway : *destination;
	enum neighbour_state state = neighbour_find(zone, &hop, route.interface_index);

	if (state == NEIGHBOUR_UNKNOWN) {
		send_probe(fd, destination->any.sa_family);
		state = neighbour_find(zone, &hop, route.interface_index);
	}
	address_set_port(&hop, 0);
	return state == NEIGHBOUR_SOUGHT
		       ? fail(ROI_TIMEOUT, "%s has not answered on its link", address_text(&hop).text)
		       : ROI_OK;
}

static roi_status find_source(roi_device *device, roi_zone zone, union address from,
			      const struct sockaddr *destination, bool seeks_next_hop,
			      struct sockaddr_storage *source)
{
	union address target;

	TRY(object_check(device, KIND_DEVICE));
	TRY(address_read(&target, destination));
	CHECK_GIVEN(source);
	if (!seeks_next_hop && is_confined(device, zone, &target)) {
		roi_path path;

		TRY(find_path(device, zone, &target, 0, &path));
		*source = path.source;
		return ROI_OK;
	}
	TRY(zone_hold(device, zone));

	int fd = open_probe(zone, &from, target);
	roi_status status = ROI_OK;

	if (fd < 0)
		status = refuse_route(errno == EAFNOSUPPORT || errno == EADDRNOTAVAIL ? ENETUNREACH
										      : errno,
				      zone, &target, "route");
	else if (seeks_next_hop)
		status = check_next_hop(zone, fd, &from, &target);
	if (!status)
		address_store(source, &from);
	fd_close(fd);
	netns_drop(zone);
	return status;
}

roi_status roi_route_source(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			    struct sockaddr_storage *source)
{
	return find_source(device, zone, (union address){0}, destination, false, source);
}

roi_status roi_route_resolve(roi_device *device, roi_zone zone, const struct sockaddr *from,
			     const struct sockaddr *destination, struct sockaddr_storage *source)
{
	union address bound = {0};

	if (from)
		TRY(address_read(&bound, from));
	return find_source(device, zone, bound, destination, true, source);
}
