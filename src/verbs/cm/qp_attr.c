/* The attributes with which librdmacm, or the program, moves a queue pair through its states. */
#include "verbs/cm/internal.h"

static void for_init(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	attr->qp_attr_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
	if (cm_is_datagram(id)) {
		attr->qp_attr_mask |= IBV_QP_QKEY;
		attr->qkey = CM_QKEY;
		return;
	}
	attr->qp_attr_mask |= IBV_QP_ACCESS_FLAGS;
	if (id->has_peer || id->state == CM_DIALLING)
		attr->qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
	if (id->peer_read_depth)
		attr->qp_access_flags |=
			IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC | FLUSH_ACCESS;
}

static void for_rtr(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	attr->qp_attr_mask =
		IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	attr->ah_attr = cm_route_to(id, &id->peer);
	attr->path_mtu = cm_path_mtu(id);
	/* Until it is accepted, a real number would make it a queue pair connected by hand. */
	attr->dest_qp_num = id->state == CM_REQUESTED ? ROI_QP_NUMBER_CONNECTED : id->peer_qp_number;
	if (id->qp_type == IBV_QPT_RC || id->qp_type == IBV_QPT_XRC_RECV) {
		attr->qp_attr_mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
		attr->max_dest_rd_atomic = id->peer_read_depth;
	}
}

static void for_rts(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	attr->qp_attr_mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
	if (id->qp_type == IBV_QPT_UC)
		return;
	attr->qp_attr_mask |= IBV_QP_TIMEOUT;
	attr->timeout = id->ack_timeout;
	if (id->qp_type == IBV_QPT_XRC_RECV)
		return;
	attr->qp_attr_mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	attr->retry_cnt = id->retry_count;
	attr->rnr_retry = id->rnr_retry;
	attr->max_rd_atomic = id->read_depth;
}

/* The connection moves the queue pair on from ROI_QP_INIT, so the later steps change nothing. */
static void for_iwarp(const struct cm_id *id, struct ib_uverbs_qp_attr *attr)
{
	if (attr->qp_state != IBV_QPS_INIT)
		return;
	for_init(id, attr);
	attr->qp_access_flags =
		IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
}

int cm_init_qp_attr(struct cm_call *call)
{
	struct ib_uverbs_qp_attr *attr = &call->out.qp_attr;
	const struct cm_id *id = call->id;
	uint32_t state = call->in.init_qp_attr.qp_state;

	if (!cm_id_has_device(id))
		return face_refuse("rdma_init_qp_attr", EINVAL, "the id has no local address yet");
	if (state != IBV_QPS_INIT && state != IBV_QPS_RTR && state != IBV_QPS_RTS)
		return EINVAL;
	attr->qp_state = state;
	attr->port_num = ONLY_PORT;
	if (face_is_iwarp())
		for_iwarp(id, attr);
	else if (state == IBV_QPS_INIT || cm_is_datagram(id))
		for_init(id, attr);
	else if (!id->has_peer)
		return face_refuse("rdma_init_qp_attr", EINVAL, "the peer has not answered yet");
	else if (state == IBV_QPS_RTR)
		for_rtr(id, attr);
	else
		for_rts(id, attr);
	return 0;
}
