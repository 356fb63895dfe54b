/* The paths that a zone's routes choose. */
#include "base/netns.h"
#include "framework/core/device.h"
#include "framework/core/sized.h"
#include "framework/core/zone.h"

#include <errno.h>
#include <string.h>

static roi_status refuse_route(int error, roi_zone zone, const union address *destination,
			       const char *which)
{
	if (error == ENETUNREACH || error == EHOSTUNREACH || error == EACCES || error == EINVAL)
		return fail(ROI_UNREACHABLE, "zone %u has no %s to %s", zone, which,
			    address_text(destination).text);
	return fail_errno(error, "cannot find a route to %s", address_text(destination).text);
}

static int find_best(roi_zone zone, const union address *destination, struct net_route *route)
{
	int error = route_find(zone, destination, 0, route);

	return error || route->source.any.sa_family ? error : ENETUNREACH;
}

static int find_other(roi_zone zone, const union address *destination, const struct network *network,
		      uint32_t avoided, struct net_route *route)
{
	for (size_t i = 0; i < network->interface_count; i++) {
		const struct net_interface *interface = &network->interfaces[i];

		if (interface->index != avoided && interface->running && zone_uses(zone, interface) &&
		    route_find(zone, destination, interface->index, route) == 0 &&
		    route->source.any.sa_family)
			return 0;
	}
	return ENETUNREACH;
}

/* `avoided` is an interface's index, or 0 for the best path. */
static roi_status find_path(roi_zone zone, const union address *destination, uint32_t avoided,
			    roi_path *path)
{
	struct network network;
	struct net_route route;
	int error = network_read(zone, &network);

	if (!error)
		error = avoided ? find_other(zone, destination, &network, avoided, &route)
				: find_best(zone, destination, &route);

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

	roi_status status = find_path(zone, &target, avoided, &found);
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

/* Connecting a datagram socket sends nothing, and chooses just as a connection will. */
static int find_source(roi_zone zone, union address destination, struct sockaddr_storage *source)
{
	int fd = netns_socket(zone, destination.any.sa_family, SOCK_DGRAM, 0);
	union address local;
	socklen_t length = sizeof(local);
	int error = 0;

	if (!address_port(&destination))
		address_set_port(&destination, 1);
	if (fd < 0 || connect(fd, &destination.any, address_length(&destination)) < 0 ||
	    getsockname(fd, &local.any, &length) < 0) {
		error = errno;
	} else {
		address_set_port(&local, 0);
		address_store(source, &local);
	}
	fd_close(fd);
	return error;
}

roi_status roi_route_source(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			    struct sockaddr_storage *source)
{
	union address target;

	TRY(object_check(device, KIND_DEVICE));
	TRY(address_read(&target, destination));
	CHECK_GIVEN(source);
	TRY(zone_hold(device, zone));

	int error = find_source(zone, target, source);
	netns_drop(zone);
	return error ? refuse_route(error == EAFNOSUPPORT || error == EADDRNOTAVAIL ? ENETUNREACH
										    : error,
				    zone, &target, "route")
		     : ROI_OK;
}
