/* What rdma_cm's events do to a connection. */
#include "drivers/kernel/connection.h"

#include <stdlib.h>
#include <string.h>

/* InfiniBand's reason for a rejection that the peer's program chose. */
enum { REJECTED_BY_CONSUMER = 28 };

static void keep_private_data(roi_connection_info *info, const struct rdma_conn_param *peer)
{
	info->private_data_length = peer->private_data ? peer->private_data_len : 0;
	if (info->private_data_length)
		memcpy(info->private_data, peer->private_data, info->private_data_length);
}

/* The kernel has already turned the peer's depths round, to be this end's. */
static void keep_answer(roi_connection_info *info, const struct rdma_conn_param *peer)
{
	keep_private_data(info, peer);
	info->read_depth = MIN(info->read_depth, peer->initiator_depth);
	info->peer_read_depth = MIN(info->peer_read_depth, peer->responder_resources);
}

static bool offer_to_program(struct kernel_connection *listener, const struct rdma_cm_event *event)
{
	struct kernel_device *device = listener->device;
	if (!connection_is_on(device, event->id))
		return false;
	struct kernel_connection *request = calloc(1, sizeof(*request));
	if (!request)
		return false;
	request->device = device;
	request->id = event->id;
	request->phase = PHASE_ASKED;
	request->info.read_depth = (uint8_t)MIN(device->limits.max_qp_init_rd_atom, UINT8_MAX);
	request->info.peer_read_depth = (uint8_t)MIN(device->limits.max_qp_rd_atom, UINT8_MAX);
	keep_answer(&request->info, &event->param.conn);
	event->id->context = request;
	if (roi_driver_connect_request(listener->handle, request, &request->handle) == ROI_OK)
		return true;
	free(request);
	return false;
}

static roi_status on_address(struct kernel_connection *connection)
{
	if (!connection_is_on(connection->device, connection->id))
		return roi_driver_fail(ROI_UNREACHABLE, "the route to the peer leaves by device %s",
				       connection->id->verbs->device->name);
	return stock_check("rdma_resolve_route",
			   stock.rdma_resolve_route(connection->id, connection->timeout_ms));
}

static roi_status on_established(struct kernel_connection *connection)
{
	connection->phase = PHASE_CONNECTED;
	kernel_work_release(connection->qp, true);
	roi_driver_event(connection->handle, ROI_CONNECTED_EVENT, ROI_OK);
	return ROI_OK;
}

static roi_status on_response(struct kernel_connection *connection, const struct rdma_cm_event *event)
{
	keep_answer(&connection->info, &event->param.conn);
	roi_status status = connection_ready_qp(connection);
	if (status == ROI_OK)
		status = stock_check("rdma_establish", stock.rdma_establish(connection->id));
	return status == ROI_OK ? on_established(connection) : status;
}

static roi_status on_rejected(struct kernel_connection *connection, const struct rdma_cm_event *event)
{
	keep_private_data(&connection->info, &event->param.conn);
	/* iWARP reports a closed port and a rejection alike, but only a program sends data. */
	if (event->status == REJECTED_BY_CONSUMER ||
	    (connection->device->iwarp && connection->info.private_data_length))
		return roi_driver_fail(ROI_REJECTED, "the peer's program rejected the connection");
	return roi_driver_fail(ROI_REFUSED, "the peer refused the connection, for reason %d",
			       event->status);
}

/* Takes an attempt one step on. A failure ends it. */
static roi_status advance(struct kernel_connection *connection, const struct rdma_cm_event *event)
{
	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		return on_address(connection);
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		return stock_check("rdma_connect",
				   stock.rdma_connect(connection->id, &connection->offer));
	case RDMA_CM_EVENT_CONNECT_RESPONSE:
		return on_response(connection, event);
	case RDMA_CM_EVENT_ESTABLISHED:
		if (event->param.conn.private_data_len)
			keep_private_data(&connection->info, &event->param.conn);
		return on_established(connection);
	case RDMA_CM_EVENT_REJECTED:
		return on_rejected(connection, event);
	case RDMA_CM_EVENT_ADDR_ERROR:
	case RDMA_CM_EVENT_ROUTE_ERROR:
	case RDMA_CM_EVENT_UNREACHABLE:
		return roi_driver_fail(ROI_UNREACHABLE, "the peer cannot be reached: %s",
				       strerror(abs(event->status)));
	case RDMA_CM_EVENT_CONNECT_ERROR:
	case RDMA_CM_EVENT_DISCONNECTED:
		return roi_driver_fail(ROI_CONNECTION_LOST, "the connection was lost while being made");
	default:
		return ROI_OK;
	}
}

static void apply(struct kernel_connection *connection, const struct rdma_cm_event *event)
{
	roi_status status = ROI_OK;
	if (connection->phase != PHASE_PENDING && connection->phase != PHASE_CONNECTED)
		return;
	if (event->event == RDMA_CM_EVENT_DEVICE_REMOVAL)
		status = roi_driver_fail(ROI_DEVICE_GONE, "the device was removed");
	else if (connection->phase == PHASE_PENDING)
		status = advance(connection, event);
	if (status != ROI_OK || event->event == RDMA_CM_EVENT_DISCONNECTED)
		connection_end(connection, status);
}

void kernel_connection_dispatch(struct kernel_device *device)
{
	struct rdma_cm_event *event;
	pthread_mutex_lock(&device->lock);
	if (stock.rdma_get_cm_event(device->connection_events, &event) == 0) {
		struct rdma_cm_id *unwanted = NULL;
		if (event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
			apply(event->id->context, event);
		else if (!offer_to_program(event->listen_id->context, event))
			unwanted = event->id;
		stock.rdma_ack_cm_event(event);
		if (unwanted) {
			stock.rdma_reject(unwanted, NULL, 0);
			stock.rdma_destroy_id(unwanted);
		}
	}
	pthread_mutex_unlock(&device->lock);
}
