#ifndef ROI_FRAMEWORK_ZONE_H
#define ROI_FRAMEWORK_ZONE_H

#include <roi/zone.h>

/* Checks that the device can work in the zone, and takes a reference for netns_drop(). */
roi_status zone_hold(const roi_device *device, roi_zone zone);

/* It is given, and IPv4 or IPv6. */
roi_status check_address(const struct sockaddr *address);

#endif
