/* The process's drivers, adapters and clients.
 *
 * The registry's lock guards the lists that join clients, adapters and open devices. Drivers take it
 * under their own locks, so no driver is called while it is held. */
#pragma once

#include "base/monitor.h"
#include "framework/core/device.h"

/* All that the folders below fabric/ know of the fabric manager's client. */
struct fabric_hooks {
	roi_status (*device_opening)(roi_device *device);
	void (*device_closing)(roi_device *device);
	void (*describe_port)(const roi_device *device, roi_port_attr *port);
	/* Of a partition that the port is in: whether this address is a member in its own right. */
	bool (*has_partition)(const roi_device *device, const roi_gid *gid, uint16_t pkey);
	void (*addresses_changed)(void); /* called under a driver's locks */
	void (*multicast_attached)(roi_qp *qp, const roi_gid *group);
	void (*multicast_detached)(roi_qp *qp, const roi_gid *group);
	void (*forked)(void); /* in the child */
};

/* NULL until the first client attaches. */
extern const struct fabric_hooks *_Atomic fabric_hooks;

/* Starts the drivers, once in each process. */
roi_status registry_start(const struct fabric_hooks *hooks);

void registry_add_client(roi_client *client);
void registry_remove_client(roi_client *client);

/* Sets `device->adapter`, which stays until registry_release(). */
roi_status registry_claim(roi_device *device, const char *name);
void registry_release(roi_device *device);

/* From now on the device gets its adapter's events. */
void registry_publish(roi_device *device);

/* False past the last. */
bool registry_name(uint32_t index, char name[ROI_NAME_SIZE]);

resource_counter registry_count_resources;

/* Starts the built-in driver and the plug-ins. A failed call can be repeated. */
roi_status drivers_start(void);
void drivers_forget(void);

/* Loads the checker if the settings ask for it. Then it can wrap the operations of each adapter. */
roi_status checking_start(void);
void checking_wrap(struct adapter *adapter);

/* Copies a driver's table, and fills the gaps with ROI_NOT_SUPPORTED. */
void driver_ops_complete(roi_driver_ops *ops, const roi_driver_ops *given);
