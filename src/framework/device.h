/* Clients, the devices that drivers have added (adapters), and their open instances.
 *
 * The registry's lock guards the lists that join the three. Drivers take it under their own locks, so
 * no driver is called while it is held. */
#ifndef ROI_FRAMEWORK_DEVICE_H
#define ROI_FRAMEWORK_DEVICE_H

#include "framework/event.h"

enum { MAX_ADAPTERS = 64, PRESENCE_EVENTS = 2, DEVICE_EVENTS = 6 };

struct adapter {
	const roi_driver *driver;
	void *data;
	char name[ROI_NAME_SIZE];
	/* Every call goes through this copy, so it is the place to wrap a driver. Only `pkeys_set`
	 * may be NULL. */
	roi_driver_ops ops;
	roi_driver_ops unchecked_ops; /* what the checker has wrapped */
	atomic_bool present;
	unsigned opens;
	struct list devices;
	atomic_uint objects[KINDS];
};

struct roi_client {
	struct object object;
	struct list attached;
	roi_client_class client_class;
	char name[ROI_NAME_SIZE];
	struct event_queue queue;
	struct {
		struct event_source events;
		struct event_slot slots[PRESENCE_EVENTS];
	} presence[MAX_ADAPTERS];
};

struct roi_device {
	struct object object;
	roi_client *client;
	struct adapter *adapter;
	struct list opened;
	roi_device_attr attr; /* as it was on opening, for its limits and flags */
	struct event_source events;
	struct event_slot slots[DEVICE_EVENTS];
	_Atomic(struct key_block *) key_pool;
	atomic_int spare_keys;
	struct member *member; /* of the node, if it follows a fabric manager */
};

/* Starts the drivers, once in each process. */
roi_status registry_start(void);

void registry_add_client(roi_client *client);
void registry_remove_client(roi_client *client);

/* Sets `device->adapter`, which stays until registry_release(). */
roi_status registry_claim(roi_device *device, const char *name);
void registry_release(roi_device *device);

/* From now on the device gets its adapter's events. */
void registry_publish(roi_device *device);

/* False past the last. */
bool registry_name(uint32_t index, char name[ROI_NAME_SIZE]);

/* Starts the built-in driver and the plug-ins. A failed call can be repeated. */
roi_status drivers_start(void);
void drivers_forget(void);

/* A bare name is a file in the directory roi/ beside this library. */
void locate_module(const char *file, char *path, size_t room);

/* Loads the checker if the settings ask for it. Then it can wrap the operations of each adapter. */
roi_status checking_start(void);
void checking_wrap(struct adapter *adapter);

/* Copies a driver's table, and fills the gaps with ROI_NOT_SUPPORTED. */
void driver_ops_complete(roi_driver_ops *ops, const roi_driver_ops *given);

roi_status check_version(uint32_t version, const char *who);

/* Whether the port is in the key's partition, as a full or a limited member. */
bool device_find_partition(roi_device *device, uint16_t wanted, uint16_t *index);

/* ROI_NOT_SUPPORTED unless the device has this one of enum roi_device_flags. */
roi_status device_require(const roi_device *device, uint32_t flag, const char *feature);

#endif
