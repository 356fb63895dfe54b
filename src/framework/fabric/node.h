/* This process as a node of the fabric: its open devices, and its share of the policy.
 * The manager's lock (manager_client.h) guards it. */
#pragma once

#include "framework/fabric/manager_client.h"
#include "framework/fabric/notice.h"
#include "framework/host/registry.h"

/* An open device. */
struct member {
	struct list entered;
	roi_device *device;
	bool is_open;	   /* so that changes are news to it */
	bool has_new_keys; /* and has not been told */
	struct notices notices;
};

extern const struct fabric_hooks node_hooks;

/* These take the lock themselves. */

/* Checks that the device is a member, and gives the deadline of a client's timeout. */
roi_status node_begin(roi_device *device, int timeout_ms, uint64_t *deadline);

/* Gives at least one record, or fails. */
roi_status node_find(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
		     struct answer *answer);
roi_status node_find_first(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
			   struct fabric_message *record);

/* These need the lock held. */

struct list *node_members(void);
void node_describe(struct fabric_node *description);

/* The node has registered; `again` if an earlier connection's offers have been lost. */
void node_find_manager(uint64_t master, const struct fabric_share *share, bool again);
void node_take_share(const struct fabric_share *share);
