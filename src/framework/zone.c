/* Zones, and the queries of their routes and addresses. */
#include "framework/zone.h"

#include "base/netlink.h"
#include "base/netns.h"
#include "base/settings.h"
#include "framework/device.h"
#include "framework/sized.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PARTITION_MASK = 0x7fff };

struct source_list {
	roi_source *entries;
	uint32_t count;
};

static roi_status refuse_zone(roi_zone zone)
{
	return fail(ROI_NOT_FOUND, "zone %u is not open", zone);
}

roi_status zone_hold(const roi_device *device, roi_zone zone)
{
	if (zone)
		TRY(device_require(device, ROI_HCA_ZONES, "zones"));
	return netns_hold(zone) ? ROI_OK : refuse_zone(zone);
}

roi_status roi_zone_open(const char *name, roi_zone *zone)
{
	char path[PATH_MAX];

	CHECK_GIVEN(name);
	CHECK_GIVEN(zone);
	snprintf(path, sizeof(path), "%s%s", strchr(name, '/') ? "" : "/run/netns/", name);
	return netns_open(path, zone);
}

roi_status roi_zone_close(roi_zone zone)
{
	return netns_drop(zone) ? ROI_OK : refuse_zone(zone);
}

/* The interface setting names interfaces of zone 0. */
static bool is_usable(roi_zone zone, const struct net_interface *interface)
{
	return interface && (zone || interface_is_listed(interface, settings()->interface));
}

static void store(struct sockaddr_storage *storage, const union address *address)
{
	memset(storage, 0, sizeof(*storage));
	if (address->any.sa_family)
		memcpy(storage, address, address_length(address));
}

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

		if (interface->index != avoided && interface->running && is_usable(zone, interface) &&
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
		store(&path->source, &route.source);
		store(&path->destination, destination);
		store(&path->gateway, &route.gateway);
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
	TRY(check_address(destination));
	address_from_sockaddr(&target, destination);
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
		store(source, &local);
	}
	fd_close(fd);
	return error;
}

roi_status roi_route_source(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			    struct sockaddr_storage *source)
{
	union address target;

	TRY(object_check(device, KIND_DEVICE));
	TRY(check_address(destination));
	CHECK_GIVEN(source);
	address_from_sockaddr(&target, destination);
	TRY(zone_hold(device, zone));

	int error = find_source(zone, target, source);
	netns_drop(zone);
	return error ? refuse_route(error == EAFNOSUPPORT || error == EADDRNOTAVAIL ? ENETUNREACH
										    : error,
				    zone, &target, "route")
		     : ROI_OK;
}

static bool has_partition(roi_device *device, uint16_t wanted)
{
	uint16_t pkey;

	for (uint32_t i = 0; device->object.ops->pkey_query(device, i, &pkey) == ROI_OK; i++)
		if (((pkey ^ wanted) & PARTITION_MASK) == 0)
			return true;
	return false;
}

static bool matches(const roi_source_filter *filter, const union address *address)
{
	static const roi_gid any;
	roi_gid gid = address_gid(address);

	return (!filter->family || filter->family == address->any.sa_family) &&
	       (!memcmp(&filter->gid, &any, sizeof(any)) || !memcmp(&filter->gid, &gid, sizeof(gid)));
}

static bool add_source(struct source_list *list, roi_zone zone, const union address *address,
		       const struct net_interface *interface)
{
	roi_source *entries = reallocarray(list->entries, list->count + 1, sizeof(*entries));

	if (!entries)
		return false;

	roi_source *added = &entries[list->count];
	*added = (roi_source){
		.gid = address_gid(address), .zone = zone, .interface_index = interface->index};
	store(&added->address, address);
	memcpy(added->interface, interface->name, sizeof(interface->name));
	for (roi_source *earlier = entries; earlier < added; earlier++)
		if (!memcmp(&earlier->gid, &added->gid, sizeof(roi_gid)))
			earlier->flags = added->flags = ROI_IPADDR_DUPLICATE;
	list->entries = entries;
	list->count++;
	return true;
}

static roi_status add_zone(struct source_list *list, roi_zone zone, const roi_source_filter *filter)
{
	struct network network;
	int error = network_read(zone, &network);

	for (size_t i = 0; !error && i < network.address_count; i++) {
		const struct net_address *entry = &network.addresses[i];
		const struct net_interface *interface =
			network_interface(&network, entry->interface_index);

		if (is_usable(zone, interface) && matches(filter, &entry->address) &&
		    !add_source(list, zone, &entry->address, interface))
			error = ENOMEM;
	}
	network_free(&network);
	return error ? fail_errno(error, "cannot list the addresses of zone %u", zone) : ROI_OK;
}

static roi_status add_zones(struct source_list *list, roi_device *device,
			    const roi_source_filter *filter)
{
	roi_zone zones[NETNS_MAX + 1] = {filter->zone};
	bool all = filter->zone == ROI_ALL_ZONES;
	uint32_t count = all ? netns_list(zones) : 1;

	for (uint32_t i = 0; i < count; i++) {
		roi_status status = zone_hold(device, zones[i]);

		if (status && all)
			continue;
		TRY(status);
		status = add_zone(list, zones[i], filter);
		netns_drop(zones[i]);
		TRY(status);
	}
	return list->count ? ROI_OK : fail(ROI_NOT_FOUND, "no source address matches");
}

roi_status roi_source_query(roi_device *device, const roi_source_filter *filter, roi_source **sources,
			    uint32_t *count)
{
	struct source_list list = {0};
	roi_source_filter wanted;

	TRY(object_check(device, KIND_DEVICE));
	TRY(SIZED_READ(&wanted, filter));
	CHECK_GIVEN(sources);
	CHECK_GIVEN(count);
	if (wanted.family && wanted.family != AF_INET && wanted.family != AF_INET6)
		return fail(ROI_INVALID, "address family %d is neither IPv4 nor IPv6", wanted.family);
	if (wanted.pkey && !has_partition(device, wanted.pkey))
		return fail(ROI_NOT_FOUND, "the port is not in partition %#x", wanted.pkey);

	roi_status status = add_zones(&list, device, &wanted);
	if (status) {
		free(list.entries);
		return status;
	}
	*sources = list.entries;
	*count = list.count;
	return ROI_OK;
}

void roi_source_free(roi_source *sources)
{
	free(sources);
}
