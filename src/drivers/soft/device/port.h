/* The software device's port: its interfaces, and their addresses as GIDs. Any thread may call. */
#pragma once

#include "base/address.h"

#include <roi/driver.h>

#define SOFT_DEVICE_NAME "roi0"

enum { PORT_MTU = 4096, PORT_GIDS = 256 };

/* Reads the interfaces, forgetting any earlier state: it is called from the driver's `start`.
 * `on_change` will be called after each change, with no lock held. */
roi_status port_start(const roi_driver *driver, void (*on_change)(void));

/* Follows changes from now on, and raises their events. Called whenever the device is opened. */
roi_status port_follow(void);

roi_status port_query(roi_device *device, roi_port_attr *attr);
roi_status port_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry);

/* Fills in `interface` and `guid`. */
void port_describe(roi_device_attr *attr);

/* The address at a GID index, with its scope, and its interface unless that is NULL. False if empty. */
bool port_source(uint32_t gid_index, union address *address, uint32_t *interface_index);

/* Whether the address is this host's, on any interface. */
bool port_is_local(const union address *address);

/* Has the port down whatever its interfaces do, or ends that. */
void port_force_down(bool down);

/* Raises an event of the whole device. */
void port_raise(roi_event_code code);

/* Whether a local address still exists, on an interface that is up and has a carrier. */
bool port_is_running(const union address *address);

/* Whether the interface setting lets connections use this local address. */
bool port_allows(const union address *address);
