/* Zones, and the addresses that clients give and get. */
#pragma once

#include "base/netlink.h"

#include <roi/zone.h>

/* Checks that the device can work in the zone, and takes a reference for netns_drop(). */
roi_status zone_hold(const roi_device *device, roi_zone zone);

/* False for NULL, and in zone 0 for an interface that the settings keep from the device. */
bool zone_uses(const roi_device *device, roi_zone zone, const struct net_interface *interface);

/* It is given, and IPv4 or IPv6. */
roi_status check_address(const struct sockaddr *address);

/* Checks it too. */
roi_status address_read(union address *address, const struct sockaddr *given);
void address_store(struct sockaddr_storage *storage, const union address *address);
