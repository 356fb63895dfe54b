/* The query of local addresses. */
#include "base/gid.h"
#include "base/netns.h"
#include "framework/core/device.h"
#include "framework/core/sized.h"
#include "framework/core/zone.h"
#include "framework/host/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct source_list {
	roi_source *entries;
	uint32_t count;
};

static bool matches(const roi_device *device, const roi_source_filter *filter,
		    const union address *address)
{
	roi_gid gid = address_gid(address);

	return (!filter->family || filter->family == address->any.sa_family) &&
	       (gid_is_zero(&filter->gid) || gid_equals(&filter->gid, &gid)) &&
	       (!filter->pkey || fabric_hooks->has_partition(device, &gid, filter->pkey));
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
	address_store(&added->address, address);
	memcpy(added->interface, interface->name, sizeof(interface->name));
	for (roi_source *earlier = entries; earlier < added; earlier++)
		if (gid_equals(&earlier->gid, &added->gid))
			earlier->flags = added->flags = ROI_IPADDR_DUPLICATE;
	list->entries = entries;
	list->count++;
	return true;
}

static roi_status add_zone(struct source_list *list, roi_device *device, roi_zone zone,
			   const roi_source_filter *filter)
{
	struct network network;
	int error = network_read(zone, &network);

	for (size_t i = 0; !error && i < network.address_count; i++) {
		const struct net_address *entry = &network.addresses[i];
		const struct net_interface *interface =
			network_interface(&network, entry->interface_index);

		if (zone_uses(device, zone, interface) && matches(device, filter, &entry->address) &&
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
		status = add_zone(list, device, zones[i], filter);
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
	if (wanted.pkey && !device_find_partition(device, wanted.pkey, &(uint16_t){0}))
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
