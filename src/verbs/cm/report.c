/* libroi's connection events, as the kernel reports their like on RoCE or on iWARP. */
#include "verbs/cm/internal.h"

#include "base/log.h"

#include <string.h>

/* InfiniBand's reasons for a rejection, and its statuses of a datagram look-up. */
enum { REJECT_NO_SERVICE = 8, REJECT_BY_PROGRAM = 28 };
enum { LOOKUP_NO_SERVICE = 1, LOOKUP_REJECTED = 2 };

static uint8_t copy_private_data(uint8_t *to, const roi_connection_info *info, enum cm_room room)
{
	uint32_t length = MIN(info->private_data_length, UINT8_MAX);

	if (length < info->private_data_length)
		log_warn("rdma_cm: the peer sent %u bytes of private data, and an event holds %u",
			 info->private_data_length, length);
	memcpy(to, info->private_data, length);
	return (uint8_t)(face_is_iwarp() ? length : MAX(length, room));
}

static void give_private_data(struct cm_event *event, const roi_connection_info *info,
			      enum cm_room room)
{
	struct rdma_ucm_conn_param *conn = &event->body.param.conn;
	struct rdma_ucm_ud_param *ud = &event->body.param.ud;

	if (cm_is_datagram(event->id))
		ud->private_data_len = copy_private_data(ud->private_data, info, room);
	else
		conn->private_data_len = copy_private_data(conn->private_data, info, room);
}

/* Takes what the peer's request or reply says. */
static void meet_peer(struct cm_id *id, const roi_connection_info *info,
		      struct rdma_ucm_conn_param *conn)
{
	id->has_peer = true;
	id->read_depth = conn->initiator_depth = info->read_depth;
	id->peer_read_depth = conn->responder_resources = info->peer_read_depth;
	id->peer_qp_number = conn->qp_num =
		info->peer_qp_number ? info->peer_qp_number : ROI_QP_NUMBER_CONNECTED;
	conn->flow_control = !(info->hints & ROI_HINT_NO_FLOW_CONTROL);
	conn->srq = !!(info->hints & ROI_HINT_SRQ);
	conn->retry_count = id->state == CM_REQUESTED ? id->retry_count : 0;
	id->rnr_retry = conn->rnr_retry_count = info->rnr_retry;
}

static struct cm_id *new_request(const struct cm_id *listener, const roi_connection_info *info)
{
	struct cm_id *id = cm_id_new(listener->qp_type);

	if (!id)
		return NULL;
	id->state = CM_REQUESTED;
	id->has_route = true;
	/* On RoCE the request's path serves both directions. */
	id->traffic_class = info->traffic_class ? info->traffic_class : listener->traffic_class;
	id->ack_timeout = listener->ack_timeout;
	id->retry_count = info->retry_count;
	address_from_sockaddr(&id->local, (const struct sockaddr *)&info->local);
	address_from_sockaddr(&id->peer, (const struct sockaddr *)&info->peer);
	cm_id_locate(id);
	return id;
}

/* False if the request cannot be taken. */
static bool report_request(struct cm_id *listener, roi_connection *connection,
			   const roi_connection_info *info, struct list *doomed)
{
	struct cm_id *id = new_request(listener, info);

	if (!id)
		return false;
	struct cm_event *event = cm_event_post(listener, CM_CONNECT_REQUEST, 0);
	if (!event) {
		cm_id_unlink(id, doomed);
		return false;
	}
	id->connection = connection;
	roi_connection_set_context(connection, cm_context(id));
	event->request = id;
	event->body.id = id->handle;
	give_private_data(event, info, cm_is_datagram(id) ? CM_ROOM_LOOKUP : CM_ROOM_REQUEST);
	if (!cm_is_datagram(id))
		meet_peer(id, info, &event->body.param.conn);
	return true;
}

static void report_lookup(struct cm_id *id, const roi_connection_info *info)
{
	struct cm_event *event = cm_event_post(id, CM_ESTABLISHED, 0);

	if (!event)
		return;
	event->body.param.ud.qp_num = info->peer_qp_number;
	event->body.param.ud.qkey = info->peer_qkey;
	event->body.param.ud.ah_attr = cm_route_to(id, &id->peer);
	give_private_data(event, info, CM_ROOM_LOOKUP_REPLY);
}

/* librdmacm answers CM_CONNECT_RESPONSE by moving the queue pair, and then reports CM_ESTABLISHED. */
static void report_reply(struct cm_id *id, const roi_connection_info *info)
{
	struct cm_event *event =
		cm_event_post(id, face_is_iwarp() ? CM_ESTABLISHED : CM_CONNECT_RESPONSE, 0);

	if (!event)
		return;
	give_private_data(event, info, CM_ROOM_REPLY);
	meet_peer(id, info, &event->body.param.conn);
}

static void report_connected(struct cm_id *id, const roi_connection_info *info)
{
	if (id->state == CM_ACCEPTING)
		cm_event_post(id, CM_ESTABLISHED, 0);
	else if (cm_is_datagram(id))
		report_lookup(id, info);
	else
		report_reply(id, info);
	id->state = CM_CONNECTED;
}

static struct cm_event *post_refusal(struct cm_id *id, bool by_program)
{
	if (cm_is_datagram(id))
		return cm_event_post(id, CM_UNREACHABLE,
				     by_program ? LOOKUP_REJECTED : LOOKUP_NO_SERVICE);
	if (face_is_iwarp())
		return cm_event_post(id, CM_REJECTED, -ECONNREFUSED);
	return cm_event_post(id, CM_REJECTED, by_program ? REJECT_BY_PROGRAM : REJECT_NO_SERVICE);
}

static void report_failure(struct cm_id *id, roi_status status, const roi_connection_info *info)
{
	struct cm_event *event;

	switch (status) {
	case ROI_REFUSED:
	case ROI_REJECTED:
	/* The kernel rejects for a program that has gone. */
	case ROI_CONNECTION_LOST:
		event = post_refusal(id, status != ROI_REFUSED);
		if (event && id->state == CM_DIALLING)
			give_private_data(event, info,
					  cm_is_datagram(id) ? CM_ROOM_LOOKUP_REPLY : CM_ROOM_REJECT);
		break;
	case ROI_TIMEOUT:
	case ROI_UNREACHABLE:
		cm_event_post(id, CM_UNREACHABLE, -ETIMEDOUT);
		break;
	default:
		cm_event_post(id, cm_is_datagram(id) ? CM_UNREACHABLE : CM_CONNECT_ERROR,
			      -face_errno(status));
	}
	id->state = CM_FAILED;
}

static void report_end(struct cm_id *id)
{
	id->state = CM_ENDED;
	cm_event_post(id, CM_DISCONNECTED, 0);
	if (id->disconnect_called)
		cm_timewait_enter(id);
}

static bool expects_events(const struct cm_id *id)
{
	if (cm_is_datagram(id))
		return id->state == CM_DIALLING;
	return id->state == CM_DIALLING || id->state == CM_ACCEPTING || id->state == CM_CONNECTED;
}

/* An event may overtake its id's destruction, so it carries a handle and not a pointer. */
static struct cm_id *id_of(const roi_event *event, const roi_connection *connection)
{
	struct cm_id *id = cm_id_find((uint32_t)(uintptr_t)event->context);

	return id && id->connection == connection ? id : NULL;
}

static void on_request(const roi_event *event, const roi_connection_info *info)
{
	struct list doomed;

	list_init(&doomed);
	cm_lock();
	struct cm_id *listener = id_of(event, event->listener);
	bool taken = listener && report_request(listener, event->connection, info, &doomed);
	cm_unlock();
	cm_ids_free(&doomed);
	if (!taken)
		roi_connection_destroy(event->connection);
}

static void on_outcome(const roi_event *event, const roi_connection_info *info)
{
	cm_lock();
	struct cm_id *id = id_of(event, event->connection);
	if (id && expects_events(id)) {
		if (event->code == ROI_CONNECTED_EVENT)
			report_connected(id, info);
		else if (event->code == ROI_CONNECT_FAILED_EVENT)
			report_failure(id, event->status, info);
		else
			report_end(id);
	}
	cm_unlock();
}

void cm_report(const roi_event *event)
{
	roi_connection_info info = ROI_STRUCT(roi_connection_info);

	roi_connection_query(event->connection, &info);
	if (event->code == ROI_CONNECT_REQUEST_EVENT)
		on_request(event, &info);
	else
		on_outcome(event, &info);
}
