/* Queue pairs and their states. */
#include "drivers/kernel/kernel.h"

#include <stdlib.h>
#include <string.h>

_Static_assert((int)ROI_QP_ERROR == IBV_QPS_ERR && (int)ROI_QP_SET_PEER_QP_NUMBER == IBV_QP_DEST_QPN &&
		       (int)ROI_QP_SET_ROUTE == IBV_QP_AV,
	       "states and changes keep InfiniBand's values");

static void qp_free(struct kernel_qp *qp)
{
	request_table_free(&qp->sends);
	request_table_free(&qp->receives);
	pthread_mutex_destroy(&qp->lock);
	free(qp);
}

static struct kernel_qp *qp_new(roi_qp *handle, roi_device *device, const roi_qp_attr *attr)
{
	struct kernel_qp *qp = calloc(1, sizeof(*qp));
	if (!qp)
		return NULL;
	qp->handle = handle;
	qp->device = roi_driver_get(device);
	qp->attr = *attr;
	qp->send_cq = roi_driver_get(attr->send_cq);
	qp->receive_cq = roi_driver_get(attr->receive_cq);
	list_init(&qp->held);
	pthread_mutex_init(&qp->lock, NULL);
	if (request_table_init(&qp->sends, attr->send_requests, qp) &&
	    request_table_init(&qp->receives, attr->srq ? 0 : attr->receive_requests, qp))
		return qp;
	qp_free(qp);
	return NULL;
}

static roi_status qp_open(struct kernel_qp *qp, struct ibv_pd *pd)
{
	static const enum ibv_qp_type types[] = {
		[ROI_QP_RC] = IBV_QPT_RC, [ROI_QP_UC] = IBV_QPT_UC, [ROI_QP_UD] = IBV_QPT_UD};
	const roi_qp_attr *attr = &qp->attr;
	const struct kernel_srq *srq = attr->srq ? roi_driver_get(attr->srq) : NULL;
	struct ibv_qp_init_attr init = {
		.qp_context = qp->handle,
		.send_cq = qp->send_cq->cq,
		.recv_cq = qp->receive_cq->cq,
		.srq = srq ? srq->srq : NULL,
		.cap = {attr->send_requests, qp->receives.size, attr->send_sge,
			srq ? 0 : attr->receive_sge, attr->inline_size},
		.qp_type = types[attr->type],
		.sq_sig_all = (attr->flags & ROI_QP_SIGNAL_ALL) != 0,
	};
	qp->qp = stock.ibv_create_qp(pd, &init);
	if (!qp->qp)
		return stock_fail("ibv_create_qp", 0);
	qp->number = qp->qp->qp_num;
	if (!srq || kernel_cq_add_receiver(qp->receive_cq, qp))
		return ROI_OK;
	stock.ibv_destroy_qp(qp->qp);
	return kernel_no_memory();
}

static roi_status qp_create(roi_qp *const *handles, uint32_t count, roi_device *device, roi_pd *pd,
			    const roi_qp_attr *attr, uint32_t *number)
{
	(void)count; /* 1, since the device reports no ranges */
	struct kernel_qp *qp = qp_new(handles[0], device, attr);
	if (!qp)
		return kernel_no_memory();
	roi_status status = qp_open(qp, roi_driver_get(pd));
	if (status != ROI_OK) {
		qp_free(qp);
		return status;
	}
	*number = qp->number;
	roi_driver_set(handles[0], qp);
	return ROI_OK;
}

static void forget_work(struct kernel_qp *qp)
{
	kernel_work_release(qp, false);
	pthread_mutex_lock(&qp->lock);
	kernel_cq_clean(qp->send_cq, qp->number);
	if (qp->receive_cq != qp->send_cq)
		kernel_cq_clean(qp->receive_cq, qp->number);
	request_table_clear(&qp->sends);
	request_table_clear(&qp->receives);
	pthread_mutex_unlock(&qp->lock);
}

/* Destroying or resetting may drop completions unseen, and some name a shared queue's entries. */
static void drain_shared_receives(struct kernel_qp *qp)
{
	if (qp->attr.srq)
		kernel_cq_clean(qp->receive_cq, UINT32_MAX);
}

static roi_status qp_destroy(roi_qp *handle)
{
	struct kernel_qp *qp = roi_driver_get(handle);
	kernel_connection_abandon(qp);
	drain_shared_receives(qp);
	int error = stock.ibv_destroy_qp(qp->qp);
	if (error)
		return stock_fail("ibv_destroy_qp", error);
	forget_work(qp);
	if (qp->attr.srq)
		kernel_cq_remove_receiver(qp->receive_cq, qp);
	qp_free(qp);
	return ROI_OK;
}

static enum ibv_mtu mtu_code(uint32_t bytes)
{
	for (unsigned code = IBV_MTU_256; code <= IBV_MTU_4096; code++)
		if (bytes == 128U << code)
			return code;
	return 0; /* which the kernel refuses */
}

static struct ibv_qp_attr params_to_verbs(const roi_qp_params *params)
{
	return (struct ibv_qp_attr){
		.qp_state = (enum ibv_qp_state)params->state,
		.cur_qp_state = (enum ibv_qp_state)params->current_state,
		.en_sqd_async_notify = params->notify_drained,
		.qp_access_flags = kernel_access(params->access),
		.pkey_index = params->pkey_index,
		.port_num = KERNEL_PORT,
		.qkey = params->qkey,
		.ah_attr = kernel_route_to_verbs(&params->route),
		.path_mtu = mtu_code(params->path_mtu),
		.dest_qp_num = params->peer_qp_number,
		.rq_psn = params->receive_psn,
		.sq_psn = params->send_psn,
		.max_rd_atomic = params->read_depth,
		.max_dest_rd_atomic = params->peer_read_depth,
		.min_rnr_timer = params->min_rnr_timer,
		.timeout = params->timeout,
		.retry_cnt = params->retry_count,
		.rnr_retry = params->rnr_retry,
	};
}

static roi_status qp_modify(roi_qp *handle, const roi_qp_params *params, uint32_t changes)
{
	struct kernel_qp *qp = roi_driver_get(handle);
	if (changes & (ROI_QP_SET_ALTERNATE_ROUTE | ROI_QP_SET_MIGRATION | ROI_QP_SET_CAPACITY))
		return roi_driver_fail(ROI_NOT_SUPPORTED,
				       "the kernel driver cannot migrate or resize a queue pair");
	struct ibv_qp_attr attr = params_to_verbs(params);
	bool resets = (changes & ROI_QP_SET_STATE) && params->state == ROI_QP_RESET;
	if (resets)
		drain_shared_receives(qp);
	int error = stock.ibv_modify_qp(qp->qp, &attr, (int)changes);
	if (error)
		return stock_fail("ibv_modify_qp", error);
	if (resets) {
		kernel_connection_abandon(qp);
		forget_work(qp);
	}
	if ((changes & ROI_QP_SET_STATE) && params->state == ROI_QP_ERROR)
		kernel_work_release(qp, true);
	return ROI_OK;
}

static roi_route route_from_verbs(const struct ibv_global_route *header)
{
	roi_route route = {
		.source_gid_index = header->sgid_index,
		.flow_label = header->flow_label,
		.traffic_class = header->traffic_class,
		.hop_limit = header->hop_limit,
	};
	memcpy(route.gid.raw, header->dgid.raw, sizeof(route.gid.raw));
	return route;
}

static roi_qp_params params_from_verbs(const struct ibv_qp_attr *attr)
{
	return ROI_STRUCT(
		roi_qp_params, .state = (roi_qp_state)attr->qp_state, .draining = attr->sq_draining,
		.pkey_index = attr->pkey_index, .access = kernel_access(attr->qp_access_flags),
		.qkey = attr->qkey, .route = route_from_verbs(&attr->ah_attr.grh),
		.path_mtu = attr->path_mtu ? 128U << attr->path_mtu : 0,
		.peer_qp_number = attr->dest_qp_num, .receive_psn = attr->rq_psn,
		.send_psn = attr->sq_psn, .read_depth = attr->max_rd_atomic,
		.peer_read_depth = attr->max_dest_rd_atomic, .min_rnr_timer = attr->min_rnr_timer,
		.timeout = attr->timeout, .retry_count = attr->retry_cnt, .rnr_retry = attr->rnr_retry);
}

static roi_status qp_query(roi_qp *handle, roi_qp_params *params)
{
	struct kernel_qp *qp = roi_driver_get(handle);
	struct ibv_qp_attr attr = {0};
	struct ibv_qp_init_attr init;
	int everything = ((ROI_QP_SET_PEER_QP_NUMBER << 1) - 1) & ~ROI_QP_SET_ALTERNATE_ROUTE;
	int error = stock.ibv_query_qp(qp->qp, &attr, everything, &init);
	if (error)
		return stock_fail("ibv_query_qp", error);
	*params = params_from_verbs(&attr);
	pthread_mutex_lock(&qp->lock);
	if (qp->holding)
		params->state = ROI_QP_RTS;
	pthread_mutex_unlock(&qp->lock);
	params->current_state = params->state;
	params->send_requests = qp->sends.size;
	params->receive_requests = qp->receives.size;
	return ROI_OK;
}

static union ibv_gid gid_to_verbs(const roi_gid *gid)
{
	union ibv_gid result;
	memcpy(result.raw, gid->raw, sizeof(result.raw));
	return result;
}

static roi_status multicast_attach(roi_qp *handle, const roi_gid *group)
{
	const struct kernel_qp *qp = roi_driver_get(handle);
	union ibv_gid gid = gid_to_verbs(group);
	return stock_check("ibv_attach_mcast", stock.ibv_attach_mcast(qp->qp, &gid, 0));
}

static roi_status multicast_detach(roi_qp *handle, const roi_gid *group)
{
	const struct kernel_qp *qp = roi_driver_get(handle);
	union ibv_gid gid = gid_to_verbs(group);
	return stock_check("ibv_detach_mcast", stock.ibv_detach_mcast(qp->qp, &gid, 0));
}

void kernel_qp_ops(roi_driver_ops *ops)
{
	ops->qp_create = qp_create;
	ops->qp_destroy = qp_destroy;
	ops->qp_modify = qp_modify;
	ops->qp_query = qp_query;
	ops->multicast_attach = multicast_attach;
	ops->multicast_detach = multicast_detach;
}
