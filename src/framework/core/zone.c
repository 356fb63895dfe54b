#include "framework/core/zone.h"

#include "base/netns.h"
#include "base/settings.h"
#include "framework/core/device.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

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

bool zone_uses(const roi_device *device, roi_zone zone, const struct net_interface *interface)
{
	const char *own = device->own_interface;

	return interface &&
	       (zone || interface_is_listed(interface, *own ? own : settings()->interface));
}

roi_status address_read(union address *address, const struct sockaddr *given)
{
	*address = (union address){0};
	TRY(check_address(given));
	address_from_sockaddr(address, given);
	return ROI_OK;
}

void address_store(struct sockaddr_storage *storage, const union address *address)
{
	memset(storage, 0, sizeof(*storage));
	if (address->any.sa_family)
		memcpy(storage, address, address_length(address));
}

roi_status check_address(const struct sockaddr *address)
{
	CHECK_GIVEN(address);
	if (address->sa_family != AF_INET && address->sa_family != AF_INET6)
		return fail(ROI_INVALID, "address family %d is neither IPv4 nor IPv6",
			    address->sa_family);
	return ROI_OK;
}
