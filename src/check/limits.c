/* What roi allows and common adapters do not. */
#include "check/records.h"

#include <string.h>

enum {
	/* Those of Intel's E810. */
	COMMON_INLINE = 101,
	COMMON_SGE = 13,
	/* What rdma_cm carries on InfiniBand and RoCE. */
	REQUEST_DATA = 56,
	LOOKUP_DATA = 180,
	REPLY_DATA = 196,
	REJECT_DATA = 148,
};

static void check(const struct stack *stack, uint32_t value, uint32_t limit, const char *what,
		  const char *where)
{
	if (value <= limit)
		return;
	if (!stack)
		stack = stack_here();
	records_lock();
	report(WARNING("adapter-limit", {"called", stack}), "%u %s are more than the %u that %s", value,
	       what, limit, where);
	records_unlock();
}

void limits_check_queue(const struct stack *created, uint32_t sge, uint32_t inline_size)
{
	check(created, sge, COMMON_SGE, "scatter entries", "some common adapters take");
	check(created, inline_size, COMMON_INLINE, "bytes of inline data", "some common adapters take");
}

void limits_check_route(const roi_route *route)
{
	if (memcmp(&route->gid, &(roi_gid){0}, sizeof(route->gid)) != 0)
		return;

	const struct stack *stack = stack_here();

	records_lock();
	report(WARNING("adapter-limit", {"called", stack}),
	       "the address has no GID, which roi takes for this host; RoCE needs is_global and the "
	       "peer's GID");
	records_unlock();
}

static void check_private_data(uint32_t length, uint32_t limit)
{
	check(NULL, length, limit, "bytes of private data", "InfiniBand and RoCE carry");
}

static roi_status dial(roi_connection *connection, const struct sockaddr *address,
		       const roi_connect_params *params)
{
	/* With no queue pair it may be a datagram look-up, which has more room. */
	check_private_data(params->private_data_length, params->qp ? REQUEST_DATA : LOOKUP_DATA);
	return DRIVER(connection)->connection_dial(connection, address, params);
}

static roi_status accept_request(roi_connection *request, const roi_connect_params *params)
{
	check_private_data(params->private_data_length, REPLY_DATA);
	return DRIVER(request)->connection_accept(request, params);
}

static roi_status reject_request(roi_connection *request, const void *private_data, uint32_t length)
{
	check_private_data(length, REJECT_DATA);
	return DRIVER(request)->connection_reject(request, private_data, length);
}

void limits_wrap(roi_driver_ops *ops)
{
	ops->connection_dial = dial;
	ops->connection_accept = accept_request;
	ops->connection_reject = reject_request;
}
