/* The software devices and their ports: their interfaces, and the addresses there as GIDs. Any thread
 * may call. */
#pragma once

#include "base/nics.h"
#include "drivers/soft/device/gid_table.h"

#include <roi/driver.h>
#include <stdatomic.h>

enum { PORT_MTU = 4096, MANAGED_PKEYS = 64 };

/* One device of the nics setting. It stands behind the handles of open devices and protection domains.
 * Numbers of queue pairs, keys, listeners and threads are the process's, and all devices share them. */
struct nic {
	struct nic_spec spec;
	uint64_t guid;
	atomic_uint opens;
	/* See partition.h. */
	_Atomic uint16_t pkeys[MANAGED_PKEYS];
	bool has_policy;
	/* Only port.c touches these. */
	bool active, held_down;
	struct gid_table gids;
};

extern struct nic nics[MAX_NICS];
extern unsigned nic_count;

#define EACH_NIC(name) for (struct nic * (name) = nics; (name) < nics + nic_count; (name)++)

static inline unsigned nic_index(const struct nic *nic)
{
	return (unsigned)(nic - nics);
}

static inline bool nic_has_own_interface(const struct nic *nic)
{
	return *nic->spec.interface;
}

/* Makes the devices and reads the interfaces, forgetting any earlier state: it is called from the
 * driver's `start`. `on_change` will be called after each change, with no lock held. */
roi_status ports_start(const roi_driver *driver, void (*on_change)(void));

/* Follows changes from now on, and raises their events. Called whenever a device is opened. */
roi_status ports_follow(void);

bool port_is_active(const struct nic *nic);
roi_status port_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry);

/* Fills in `interface` and `guid`. */
void port_describe(const struct nic *nic, roi_device_attr *attr);

/* What is at GID index 0. */
struct net_address port_main_address(const struct nic *nic);

/* The address at a GID index, with its scope, and its interface unless that is NULL. False if empty. */
bool port_source(const struct nic *nic, uint32_t gid_index, union address *address,
		 uint32_t *interface_index);

/* For a device with an interface of its own, turns a wildcard `local` into the address there from which
 * to reach `peer`. `nic` may be NULL. */
roi_status port_choose_source(const struct nic *nic, const union address *peer, union address *local);

/* Has the port down whatever its interfaces do, or ends that. */
void port_force_down(struct nic *nic, bool down);

/* Raises an event of the whole device. */
void port_raise(const struct nic *nic, roi_event_code code);

/* Whether the settings let the device's connections use this local address. */
bool port_serves(const struct nic *nic, const union address *address);

/* The rest concern all devices. */

/* Whether any serves the address, and whether there can be an address that none serves. */
bool port_allows(const union address *address);
bool ports_are_confined(void);

/* Whether the address is this host's, on any interface. */
bool port_is_local(const union address *address);

/* Whether a local address still exists, on an interface that is up and has a carrier. */
bool port_is_running(const union address *address);

/* The index of the interface to which a connection between two addresses is bound, or 0. */
uint32_t port_binding(const union address *local, const union address *peer);
