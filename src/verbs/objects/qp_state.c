/* Modifying and querying queue pairs. */
#include "verbs/objects/calls.h"

#include <stdlib.h>

_Static_assert(SAME(IBV_QPS_RTS, ROI_QP_RTS) && SAME(IBV_QPS_SQD, ROI_QP_DRAIN) &&
		       SAME(IBV_QPS_ERR, ROI_QP_ERROR) && SAME(IBV_MIG_ARMED, ROI_MIGRATION_ARMED) &&
		       SAME(IBV_QP_AV, ROI_QP_SET_ROUTE) &&
		       SAME(IBV_QP_RQ_PSN, ROI_QP_SET_RECEIVE_PSN) &&
		       SAME(IBV_QP_DEST_QPN, ROI_QP_SET_PEER_QP_NUMBER),
	       "states and masks pass through unchanged");

enum { KNOWN_CHANGES = (IBV_QP_DEST_QPN << 1) - 1, LOW_24_BITS = 0xffffff };

static const char modify_verb[] = "ibv_modify_qp";

struct ibv_qp_cap qp_capacity(const roi_qp_attr *attr)
{
	return (struct ibv_qp_cap){
		.max_send_wr = attr->send_requests,
		.max_recv_wr = attr->receive_requests,
		.max_send_sge = attr->send_sge,
		.max_recv_sge = attr->receive_sge,
		.max_inline_data = attr->inline_size,
	};
}

/* Like the kernel, it drops the top bits of a PSN and the rights that a queue pair has no use for. */
static roi_qp_params plain_params(const struct ibv_qp_attr *attr)
{
	return (roi_qp_params){
		.size = sizeof(roi_qp_params),
		.state = (roi_qp_state)attr->qp_state,
		.current_state = (roi_qp_state)attr->cur_qp_state,
		.notify_drained = attr->en_sqd_async_notify,
		.pkey_index = attr->pkey_index,
		.access = attr->qp_access_flags & REMOTE_ACCESS,
		.qkey = attr->qkey,
		.peer_qp_number = attr->dest_qp_num,
		.receive_psn = attr->rq_psn & LOW_24_BITS,
		.send_psn = attr->sq_psn & LOW_24_BITS,
		.read_depth = attr->max_rd_atomic,
		.peer_read_depth = attr->max_dest_rd_atomic,
		.min_rnr_timer = attr->min_rnr_timer,
		.timeout = attr->timeout,
		.retry_count = attr->retry_cnt,
		.rnr_retry = attr->rnr_retry,
		.migration = (roi_migration)attr->path_mig_state,
		.send_requests = attr->cap.max_send_wr,
		.receive_requests = attr->cap.max_recv_wr,
	};
}

static int translate_params(const struct ibv_qp_attr *attr, uint32_t mask, roi_qp_params *params)
{
	*params = plain_params(attr);
	if (check_mask(modify_verb, "attr_mask", mask, KNOWN_CHANGES) ||
	    (mask & IBV_QP_PORT && check_port(modify_verb, attr->port_num)) ||
	    (mask & IBV_QP_AV && route_from_path(modify_verb, &attr->ah_attr, &params->route)) ||
	    (mask & IBV_QP_ALT_PATH &&
	     route_from_path(modify_verb, &attr->alt_ah_attr, &params->alternate_route)))
		return errno;
	if (mask & IBV_QP_PATH_MTU) {
		if (attr->path_mtu < IBV_MTU_256 || attr->path_mtu > IBV_MTU_4096)
			return face_refuse(modify_verb, EINVAL, "path_mtu %u is not an enum ibv_mtu",
					   attr->path_mtu);
		params->path_mtu = 128U << attr->path_mtu;
	}
	return 0;
}

static int make_room_for_alternate(struct endpoint *endpoint)
{
	pthread_mutex_lock(&face_lock);
	if (!endpoint->alternate_path)
		endpoint->alternate_path = calloc(1, sizeof(*endpoint->alternate_path));
	bool has_room = endpoint->alternate_path;
	pthread_mutex_unlock(&face_lock);
	return has_room ? 0 : face_refuse(modify_verb, ENOMEM, "out of memory");
}

static void remember_paths(struct endpoint *endpoint, const struct ibv_qp_attr *attr, uint32_t mask)
{
	pthread_mutex_lock(&face_lock);
	if (mask & IBV_QP_AV)
		endpoint->path = attr->ah_attr;
	if (mask & IBV_QP_ALT_PATH) {
		*endpoint->alternate_path = attr->alt_ah_attr;
		endpoint->alternate_timeout = attr->alt_timeout;
	}
	pthread_mutex_unlock(&face_lock);
}

/* Threads may query one queue pair at once, and each stores what it saw. */
static void note_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	__atomic_store_n(&qp->state, state, __ATOMIC_RELAXED);
}

EXPORT int ibv_modify_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int attr_mask)
{
	struct qp *qp = FACE(qp, ibv);
	uint32_t mask = (uint32_t)attr_mask;
	roi_qp_params params;

	if (check_alive(modify_verb, &qp->object) || translate_params(attr, mask, &params) ||
	    (mask & IBV_QP_ALT_PATH && make_room_for_alternate(qp->endpoint)) ||
	    face_result(modify_verb, roi_qp_modify(qp->handle, &params, mask)))
		return errno;
	remember_paths(qp->endpoint, attr, mask);
	if (mask & IBV_QP_STATE)
		note_state(ibv, attr->qp_state);
	return 0;
}

static struct ibv_qp_attr plain_attr(const roi_qp_params *params)
{
	return (struct ibv_qp_attr){
		.qp_state = (enum ibv_qp_state)params->state,
		.cur_qp_state = (enum ibv_qp_state)params->state,
		.path_mtu = params->path_mtu ? (enum ibv_mtu)(__builtin_ctz(params->path_mtu) - 7) : 0,
		.path_mig_state = (enum ibv_mig_state)params->migration,
		.qkey = params->qkey,
		.rq_psn = params->receive_psn,
		.sq_psn = params->send_psn,
		.dest_qp_num = params->peer_qp_number,
		.qp_access_flags = params->access,
		.pkey_index = params->pkey_index,
		.en_sqd_async_notify = params->notify_drained,
		.sq_draining = params->draining,
		.max_rd_atomic = params->read_depth,
		.max_dest_rd_atomic = params->peer_read_depth,
		.min_rnr_timer = params->min_rnr_timer,
		.port_num = ONLY_PORT,
		.timeout = params->timeout,
		.retry_cnt = params->retry_count,
		.rnr_retry = params->rnr_retry,
	};
}

/* The mask is only a hint, so everything is reported. */
EXPORT int ibv_query_qp(struct ibv_qp *ibv, struct ibv_qp_attr *attr, int attr_mask,
			struct ibv_qp_init_attr *init)
{
	struct qp *qp = FACE(qp, ibv);
	roi_qp_attr own = {.size = sizeof(own)};
	roi_qp_params params = {.size = sizeof(params)};

	if (check_alive(__func__, &qp->object) ||
	    face_result(__func__, roi_qp_query(qp->handle, &own, &params)))
		return errno;
	*attr = plain_attr(&params);
	attr->cap = qp_capacity(&own);
	pthread_mutex_lock(&face_lock);
	attr->ah_attr = qp->endpoint->path;
	if (qp->endpoint->alternate_path)
		attr->alt_ah_attr = *qp->endpoint->alternate_path;
	attr->alt_port_num = attr->alt_ah_attr.port_num;
	attr->alt_timeout = qp->endpoint->alternate_timeout;
	pthread_mutex_unlock(&face_lock);
	*init = (struct ibv_qp_init_attr){
		.qp_context = ibv->qp_context,
		.send_cq = ibv->send_cq,
		.recv_cq = ibv->recv_cq,
		.srq = ibv->srq,
		.cap = attr->cap,
		.qp_type = ibv->qp_type,
		.sq_sig_all = !!(own.flags & ROI_QP_SIGNAL_ALL),
	};
	if (attr_mask & IBV_QP_STATE)
		note_state(ibv, attr->qp_state);
	return 0;
}

/* A message's last byte lands last, but the bytes before it land in any order. */
EXPORT int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	(void)qp;
	(void)opcode;
	(void)flags;
	return 0;
}
