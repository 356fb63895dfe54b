/* This process as a node of the fabric: its open devices, and its share of the policy.
 * The manager's lock (manager.h) guards it. */
#ifndef ROI_FRAMEWORK_NODE_H
#define ROI_FRAMEWORK_NODE_H

#include "framework/device.h"
#include "framework/manager.h"
#include "framework/notice.h"

/* An open device. */
struct member {
	struct list entered;
	roi_device *device;
	bool is_open; /* so that changes are news to it */
	struct notices notices;
};

/* These take the lock themselves. */

/* Makes a device that is being opened a member, if there is a manager and its driver follows one. */
roi_status node_enter(roi_device *device);
void node_leave(roi_device *device);

/* Of enum roi_port_caps. */
uint32_t node_port_caps(const roi_device *device);

/* Checks that the device is a member, and gives the deadline of a client's timeout. */
roi_status node_begin(roi_device *device, int timeout_ms, uint64_t *deadline);

/* Gives at least one record, or fails. */
roi_status node_find(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
		     struct answer *answer);
roi_status node_find_first(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
			   struct fabric_message *record);

/* In a child of fork(). */
void node_forget(void);

/* These need the lock held. */

struct list *node_members(void);
void node_describe(struct fabric_node *description);

/* The node has registered; `again` if an earlier connection's offers have been lost. */
void node_find_manager(uint64_t master, const struct fabric_share *share, bool again);
void node_take_share(const struct fabric_share *share);

#endif
