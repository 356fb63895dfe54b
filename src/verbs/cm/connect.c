/* The commands that make and end connections. report.c tells how they turn out. */
#include "verbs/cm/internal.h"

enum { REJECT_BY_PROGRAM = 28, REJECT_VENDOR_OPTION = 35 };

static int check_room(const char *verb, uint32_t length, enum cm_room room)
{
	if (face_is_iwarp() || length <= room)
		return 0;
	return face_refuse(verb, EINVAL,
			   "%u bytes of private data are more than the %d that RoCE carries", length,
			   room);
}

/* A number that names no connected type of queue pair leaves the connection with private data alone.
 * Programs that connect their queue pairs by hand give such a number. */
static roi_qp *connected_qp(uint32_t number)
{
	roi_qp_attr attr = ROI_STRUCT(roi_qp_attr);
	roi_qp *qp = face_find_qp(number);

	return qp && roi_qp_query(qp, &attr, NULL) == ROI_OK && attr.type != ROI_QP_UD ? qp : NULL;
}

static roi_connect_params translate(const struct cm_id *id, const struct rdma_ucm_conn_param *param)
{
	roi_connect_params params =
		ROI_STRUCT(roi_connect_params, .private_data = param->private_data,
			   .private_data_length = param->private_data_len,
			   .traffic_class = id->traffic_class, .qp_number = param->qp_num);

	if (cm_is_datagram(id)) {
		params.qkey = CM_QKEY;
		return params;
	}
	params.qp = connected_qp(param->qp_num);
	params.read_depth = param->initiator_depth;
	params.peer_read_depth = param->responder_resources;
	params.hints =
		(param->flow_control ? 0 : ROI_HINT_NO_FLOW_CONTROL) | (param->srq ? ROI_HINT_SRQ : 0);
	params.retry_count = MIN(param->retry_count, CM_MAX_RETRIES);
	params.peer_rnr_retry = MIN(param->rnr_retry_count, CM_MAX_RETRIES);
	return params;
}

int cm_connect(struct cm_call *call)
{
	const struct rdma_ucm_conn_param *param = &call->in.connect.conn_param;
	struct cm_id *id = call->id;

	if (id->state != CM_ROUTE_KNOWN || !param->valid)
		return face_refuse("rdma_connect", EINVAL,
				   "it must come once, after the route is resolved");
	int error = check_room("rdma_connect", param->private_data_len,
			       cm_is_datagram(id) ? CM_ROOM_LOOKUP : CM_ROOM_REQUEST);
	if (error)
		return error;
	roi_connect_params params = translate(id, param);
	roi_status status = roi_connection_dial(id->connection, &id->peer.any, &params);
	if (status != ROI_OK)
		return face_failed("rdma_connect", status);
	id->state = CM_DIALLING;
	id->read_depth = params.read_depth;
	id->peer_read_depth = params.peer_read_depth;
	id->retry_count = params.retry_count;
	return 0;
}

static int accept_request(struct cm_id *id, const struct rdma_ucm_accept *in)
{
	if (id->state != CM_REQUESTED)
		return face_refuse("rdma_accept", EINVAL,
				   "the id is not a request that waits for an answer");
	int error = check_room("rdma_accept", in->conn_param.private_data_len,
			       cm_is_datagram(id) ? CM_ROOM_LOOKUP_REPLY : CM_ROOM_REPLY);
	if (error)
		return error;
	roi_connect_params params = translate(id, &in->conn_param);
	roi_status status = roi_connection_accept(id->connection, &params);
	if (status != ROI_OK)
		return face_failed("rdma_accept", status);
	id->uid = in->uid;
	id->state = CM_ACCEPTING;
	id->read_depth = params.read_depth;
	id->peer_read_depth = params.peer_read_depth;
	return 0;
}

/* With no parameters it is the asking end's word that its queue pair is ready, as in rdma_establish().
 */
int cm_accept(struct cm_call *call)
{
	struct cm_id *id = call->id;

	if (call->in.accept.conn_param.valid)
		return accept_request(id, &call->in.accept);
	if (id->state != CM_CONNECTED && id->state != CM_ENDED)
		return EINVAL;
	roi_connection_accept(id->connection, &ROI_STRUCT(roi_connect_params));
	return 0;
}

static int hang_up(struct cm_id *id, const char *verb)
{
	roi_status status = roi_connection_disconnect(id->connection);

	return status == ROI_OK ? 0 : face_failed(verb, status);
}

int cm_reject(struct cm_call *call)
{
	const struct rdma_ucm_reject *in = &call->in.reject;
	struct cm_id *id = call->id;

	if (in->reason && in->reason != REJECT_BY_PROGRAM && in->reason != REJECT_VENDOR_OPTION)
		return EINVAL;
	int error = check_room("rdma_reject", in->private_data_len,
			       cm_is_datagram(id) ? CM_ROOM_LOOKUP_REPLY : CM_ROOM_REJECT);
	if (error)
		return error;
	/* InfiniBand lets either end withdraw after the reply. Here the connection stands by then. */
	if (id->state == CM_ACCEPTING || id->state == CM_CONNECTED)
		return cm_is_datagram(id) ? EINVAL : hang_up(id, "rdma_reject");
	if (id->state != CM_REQUESTED)
		return face_refuse("rdma_reject", EINVAL,
				   "the id is not a request that waits for an answer");
	roi_status status =
		roi_connection_reject(id->connection, in->private_data, in->private_data_len);
	if (status != ROI_OK)
		return face_failed("rdma_reject", status);
	id->state = CM_FAILED;
	return 0;
}

int cm_disconnect(struct cm_call *call)
{
	struct cm_id *id = call->id;
	bool first_call = !id->disconnect_called;

	switch (id->state) {
	case CM_IDLE:
	case CM_BOUND:
	case CM_SEEKING:
	case CM_ADDRESS_KNOWN:
	case CM_ROUTE_KNOWN:
		return EINVAL;
	case CM_ACCEPTING:
	case CM_CONNECTED:
		id->disconnect_called = true;
		return cm_is_datagram(id) ? 0 : hang_up(id, "rdma_disconnect");
	case CM_ENDED:
		id->disconnect_called = true;
		if (first_call)
			cm_timewait_enter(id);
		return hang_up(id, "rdma_disconnect");
	default:
		return 0;
	}
}

/* On InfiniBand this makes up for a lost last message of the handshake. None is lost here. */
int cm_notify(struct cm_call *call)
{
	enum cm_state state = call->id->state;

	if (face_is_iwarp())
		return 0;
	if (call->in.notify.event == IBV_EVENT_COMM_EST && state == CM_ACCEPTING)
		return 0;
	return call->in.notify.event == IBV_EVENT_COMM_EST && state == CM_CONNECTED ? EISCONN : EINVAL;
}
