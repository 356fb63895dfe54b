/* The program's calls on a connection. */
#include "drivers/kernel/connection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_BACKLOG = 128, RESOLVE_TIMEOUT_MS = 5000, MOST_RETRIES = 7 };

static struct kernel_connection *enter(roi_connection *handle)
{
	struct kernel_connection *connection = roi_driver_get(handle);
	stock_enter();
	pthread_mutex_lock(&connection->device->lock);
	return connection;
}

static roi_status leave(struct kernel_connection *connection, roi_status status)
{
	pthread_mutex_unlock(&connection->device->lock);
	return status;
}

static roi_status wrong_phase(const char *action)
{
	return roi_driver_fail(ROI_BAD_STATE, "the connection is in no state to %s", action);
}

bool connection_is_on(const struct kernel_device *device, const struct rdma_cm_id *id)
{
	return !id->verbs || strcmp(id->verbs->device->name, device->context->device->name) == 0;
}

static roi_status move_qp(struct kernel_connection *connection, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = {.qp_state = state};
	int changes;
	if (stock.rdma_init_qp_attr(connection->id, &attr, &changes))
		return stock_fail("rdma_init_qp_attr", 0);
	attr.max_rd_atomic = connection->info.read_depth;
	attr.max_dest_rd_atomic = connection->info.peer_read_depth;
	return stock_check("ibv_modify_qp", stock.ibv_modify_qp(connection->qp->qp, &attr, changes));
}

roi_status connection_ready_qp(struct kernel_connection *connection)
{
	roi_status status = move_qp(connection, IBV_QPS_INIT);
	if (connection->device->iwarp)
		return status;
	if (status == ROI_OK)
		status = move_qp(connection, IBV_QPS_RTR);
	return status == ROI_OK ? move_qp(connection, IBV_QPS_RTS) : status;
}

static void let_go_of_qp(struct kernel_connection *connection)
{
	if (connection->qp)
		connection->qp->connection = NULL;
	connection->qp = NULL;
}

static void stop(struct kernel_connection *connection)
{
	struct kernel_qp *qp = connection->qp;
	stock.rdma_disconnect(connection->id);
	connection->phase = PHASE_ENDED;
	let_go_of_qp(connection);
	if (!qp)
		return;
	stock.ibv_modify_qp(qp->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
	kernel_work_release(qp, true);
}

void connection_end(struct kernel_connection *connection, roi_status status)
{
	if (connection->phase == PHASE_ENDED)
		return;
	if (status != ROI_OK)
		snprintf(connection->info.cause, sizeof(connection->info.cause), "%s",
			 roi_last_error());
	bool was_connected = connection->phase == PHASE_CONNECTED;
	stop(connection);
	roi_driver_event(connection->handle,
			 was_connected ? ROI_DISCONNECTED_EVENT : ROI_CONNECT_FAILED_EVENT, status);
}

/* The program gives the connection up, which is an orderly end only once it is made. */
static void hang_up(struct kernel_connection *connection)
{
	roi_status status = ROI_OK;
	if (connection->phase == PHASE_PENDING)
		status = roi_driver_fail(ROI_CONNECTION_LOST, "the program ended the attempt");
	connection_end(connection, status);
}

void kernel_connection_abandon(struct kernel_qp *qp)
{
	pthread_mutex_lock(&qp->device->lock);
	struct kernel_connection *connection = qp->connection;
	if (connection) {
		let_go_of_qp(connection);
		hang_up(connection);
	}
	pthread_mutex_unlock(&qp->device->lock);
}

static roi_status set_option(struct rdma_cm_id *id, int option, int value)
{
	return stock_check("rdma_set_option",
			   stock.rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof(value)));
}

static roi_status open_id(struct kernel_connection *connection, uint32_t flags)
{
	stock_enter();
	if (stock.rdma_create_id(connection->device->connection_events, &connection->id, connection,
				 RDMA_PS_TCP))
		return stock_fail("rdma_create_id", 0);
	roi_status status =
		set_option(connection->id, RDMA_OPTION_ID_AFONLY, !!(flags & ROI_CONNECTION_V6_ONLY));
	if (status == ROI_OK && (flags & ROI_CONNECTION_SHARE_PORT))
		status = set_option(connection->id, RDMA_OPTION_ID_REUSEADDR, 1);
	if (status != ROI_OK)
		stock.rdma_destroy_id(connection->id);
	return status;
}

static roi_status connection_create(roi_connection *handle, roi_device *device_handle,
				    const roi_connection_attr *attr)
{
	struct kernel_device *device = roi_driver_get(device_handle);
	if (!device->connection_events)
		return roi_driver_fail(ROI_NOT_SUPPORTED, "the kernel's rdma_ucm module is not loaded");
	if (attr->flags & (ROI_CONNECTION_MANUAL | ROI_CONNECTION_DATAGRAM | ROI_CONNECTION_CONFIRM))
		return roi_driver_fail(
			ROI_NOT_SUPPORTED,
			"the kernel driver has no manual connections or datagram look-ups");
	if (attr->flags & (ROI_CONNECTION_IB_SPACE | ROI_CONNECTION_IPOIB_SPACE))
		return roi_driver_fail(ROI_NOT_SUPPORTED, "the kernel driver has only one port space");
	if (attr->flags & ROI_CONNECTION_ANY_DEVICE)
		return roi_driver_fail(ROI_NOT_SUPPORTED, "a kernel device's connections are its own");
	struct kernel_connection *connection = calloc(1, sizeof(*connection));
	if (!connection)
		return kernel_no_memory();
	connection->handle = handle;
	connection->device = device;
	roi_status status = open_id(connection, attr->flags);
	if (status == ROI_OK)
		roi_driver_set(handle, connection);
	else
		free(connection);
	return status;
}

static void connection_destroy(roi_connection *handle)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase == PHASE_ASKED)
		stock.rdma_reject(connection->id, NULL, 0);
	if (connection->phase == PHASE_PENDING || connection->phase == PHASE_CONNECTED)
		stop(connection);
	stock.rdma_destroy_id(connection->id);
	leave(connection, ROI_OK);
	free(connection);
}

static roi_status connection_bind(roi_connection *handle, const struct sockaddr *address)
{
	struct kernel_connection *connection = enter(handle);
	if (stock.rdma_bind_addr(connection->id, (struct sockaddr *)address))
		return leave(connection, stock_fail("rdma_bind_addr", 0));
	if (!connection_is_on(connection->device, connection->id))
		return leave(connection,
			     roi_driver_fail(ROI_ADDRESS_NOT_LOCAL, "the address is on device %s",
					     connection->id->verbs->device->name));
	return leave(connection, ROI_OK);
}

static roi_status connection_listen(roi_connection *handle, uint32_t backlog)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase != PHASE_NEW || !rdma_get_local_addr(connection->id)->sa_family)
		return leave(connection, wrong_phase("listen"));
	if (stock.rdma_listen(connection->id, backlog ? (int)MIN(backlog, INT32_MAX) : DEFAULT_BACKLOG))
		return leave(connection, stock_fail("rdma_listen", 0));
	connection->phase = PHASE_LISTENING;
	return leave(connection, ROI_OK);
}

static uint8_t depth(uint8_t wanted, int most)
{
	return (uint8_t)MIN(wanted ? wanted : KERNEL_MAX_READ_DEPTH, most);
}

static roi_status check_qp(const struct kernel_qp *qp)
{
	if (!qp || qp->attr.type != ROI_QP_RC)
		return roi_driver_fail(ROI_NOT_SUPPORTED,
				       "on the kernel driver a connection needs a reliable queue pair");
	if (qp->connection || qp->qp->state > IBV_QPS_INIT)
		return roi_driver_fail(ROI_BAD_STATE, "the queue pair is past its INIT state");
	return ROI_OK;
}

/* Makes this end's offer, within the depths that `info` holds. */
static void make_offer(struct kernel_connection *connection, const roi_connect_params *params)
{
	roi_connection_info *info = &connection->info;
	info->read_depth = depth(params->read_depth, info->read_depth);
	info->peer_read_depth = depth(params->peer_read_depth, info->peer_read_depth);
	connection->offer = (struct rdma_conn_param){
		.private_data = connection->offered_data,
		.private_data_len = (uint8_t)params->private_data_length,
		.initiator_depth = info->read_depth,
		.responder_resources = info->peer_read_depth,
		.retry_count = MOST_RETRIES,
		.rnr_retry_count = ROI_RNR_FOREVER,
		.srq = connection->qp->attr.srq != NULL,
		.qp_num = connection->qp->number,
	};
	if (connection->offer.private_data_len)
		memcpy(connection->offered_data, params->private_data,
		       connection->offer.private_data_len);
}

/* From here the queue pair takes receives, and its sends wait. */
static roi_status take_qp(struct kernel_connection *connection, const roi_connect_params *params)
{
	struct kernel_qp *qp = params->qp ? roi_driver_get(params->qp) : NULL;
	roi_status status = check_qp(qp);
	if (status != ROI_OK)
		return status;
	struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = KERNEL_PORT};
	int changes = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT |
		      (connection->device->iwarp ? 0 : IBV_QP_PKEY_INDEX);
	int error = stock.ibv_modify_qp(qp->qp, &attr, changes);
	if (error)
		return stock_fail("ibv_modify_qp", error);
	kernel_work_hold(qp);
	qp->connection = connection;
	connection->qp = qp;
	connection->phase = PHASE_PENDING;
	make_offer(connection, params);
	return ROI_OK;
}

static roi_status connection_dial(roi_connection *handle, const struct sockaddr *address,
				  const roi_connect_params *params)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase != PHASE_NEW)
		return leave(connection, wrong_phase("dial"));
	connection->info.read_depth = depth(0, connection->device->limits.max_qp_init_rd_atom);
	connection->info.peer_read_depth = depth(0, connection->device->limits.max_qp_rd_atom);
	roi_status status = take_qp(connection, params);
	if (status != ROI_OK)
		return leave(connection, status);
	uint8_t traffic_class = params->traffic_class;
	stock.rdma_set_option(connection->id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
			      sizeof(traffic_class));
	connection->timeout_ms =
		params->timeout_ms ? (int)MIN(params->timeout_ms, INT32_MAX) : RESOLVE_TIMEOUT_MS;
	if (stock.rdma_resolve_addr(connection->id, NULL, (struct sockaddr *)address,
				    connection->timeout_ms))
		connection_end(connection, stock_fail("rdma_resolve_addr", 0));
	return leave(connection, ROI_OK);
}

static roi_status connection_accept(roi_connection *handle, const roi_connect_params *params)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase != PHASE_ASKED)
		return leave(connection, wrong_phase("accept"));
	roi_status status = take_qp(connection, params);
	if (status != ROI_OK)
		return leave(connection, status);
	status = connection_ready_qp(connection);
	if (status == ROI_OK && stock.rdma_accept(connection->id, &connection->offer))
		status = stock_fail("rdma_accept", 0);
	if (status != ROI_OK) {
		stock.rdma_reject(connection->id, NULL, 0);
		connection_end(connection, status);
	}
	return leave(connection, ROI_OK);
}

static roi_status connection_reject(roi_connection *handle, const void *private_data, uint32_t length)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase != PHASE_ASKED)
		return leave(connection, wrong_phase("reject"));
	if (stock.rdma_reject(connection->id, private_data, (uint8_t)length))
		return leave(connection, stock_fail("rdma_reject", 0));
	connection->phase = PHASE_ENDED;
	return leave(connection, ROI_OK);
}

static roi_status connection_disconnect(roi_connection *handle)
{
	struct kernel_connection *connection = enter(handle);
	if (connection->phase < PHASE_PENDING)
		return leave(connection, wrong_phase("disconnect"));
	hang_up(connection);
	return leave(connection, ROI_OK);
}

static roi_status connection_query(roi_connection *handle, roi_connection_info *info)
{
	struct kernel_connection *connection = enter(handle);
	*info = connection->info;
	info->size = sizeof(*info);
	info->local = connection->id->route.addr.src_storage;
	info->peer = connection->id->route.addr.dst_storage;
	return leave(connection, ROI_OK);
}

void kernel_connection_ops(roi_driver_ops *ops)
{
	ops->connection_create = connection_create;
	ops->connection_destroy = connection_destroy;
	ops->connection_bind = connection_bind;
	ops->connection_listen = connection_listen;
	ops->connection_dial = connection_dial;
	ops->connection_accept = connection_accept;
	ops->connection_reject = connection_reject;
	ops->connection_disconnect = connection_disconnect;
	ops->connection_query = connection_query;
}
