/* Clients, the devices that drivers have added (adapters), and their open instances. */
#pragma once

#include "framework/core/event.h"

#include <net/if.h>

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
	PARENT_OBJECT;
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
	PARENT_OBJECT;
	roi_client *client;
	struct adapter *adapter;
	struct list opened;
	roi_device_attr attr;		 /* as it was on opening, for its limits and flags */
	char own_interface[IF_NAMESIZE]; /* from the nics setting, or "" */
	struct event_source events;
	struct event_slot slots[DEVICE_EVENTS];
	_Atomic(struct key_block *) key_pool;
	atomic_int spare_keys;
	struct member *member; /* of the node, if it follows a fabric manager */
};

roi_status check_version(uint32_t version, const char *who);

/* Whether the port is in the key's partition, as a full or a limited member. */
bool device_find_partition(roi_device *device, uint16_t wanted, uint16_t *index);

bool device_find_gid(roi_device *device, const roi_gid *wanted, uint32_t *index);

/* ROI_NOT_SUPPORTED unless the device has this one of enum roi_device_flags. */
roi_status device_require(const roi_device *device, uint32_t flag, const char *feature);
