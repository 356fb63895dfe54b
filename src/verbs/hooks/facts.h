/* What sysfs and netlink tell of a device. It comes from the verbs, so that all three agree. */
#pragma once

#include "base/monitor.h"
#include "verbs/core/face.h"

struct facts {
	struct device *device;
	unsigned index; /* the device's */
	struct ibv_context *context;
	struct ibv_device_attr attr;
	struct ibv_port_attr port;
	bool has_usage;
	struct monitor_device usage;
};

/* False if there is no such device. Otherwise facts_end() must follow. */
bool facts_gather(unsigned device, struct facts *facts);
void facts_end(struct facts *facts);

static inline bool facts_is_infiniband(const struct facts *facts)
{
	return facts->port.link_layer == IBV_LINK_LAYER_INFINIBAND;
}

/* The sum over this user's processes on this host. In a cluster its totals have those that have ended
 * too. A stopped process cannot answer, and is left out. */
const struct monitor_device *facts_usage(struct facts *facts);

/* Visits those processes' queue pairs on the device. */
typedef void qp_visitor(const struct monitor_qp *qp, pid_t owner, void *context);
void facts_each_qp(const struct facts *facts, qp_visitor *visit, void *context);
