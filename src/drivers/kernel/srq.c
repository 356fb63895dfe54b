/* Shared receive queues. */
#include "drivers/kernel/kernel.h"

#include <stdlib.h>

static void srq_free(struct kernel_srq *srq)
{
	request_table_free(&srq->receives);
	pthread_mutex_destroy(&srq->lock);
	free(srq);
}

static void srq_destroy(roi_srq *handle)
{
	struct kernel_srq *srq = roi_driver_get(handle);
	stock.ibv_destroy_srq(srq->srq);
	srq_free(srq);
}

static roi_status srq_modify(roi_srq *handle, const roi_srq_attr *attr, uint32_t changes)
{
	const struct kernel_srq *srq = roi_driver_get(handle);
	if (changes & ROI_SRQ_SET_REQUESTS)
		return roi_driver_fail(ROI_NOT_SUPPORTED,
				       "the kernel driver cannot resize a shared receive queue");
	if (!(changes & ROI_SRQ_SET_LIMIT))
		return ROI_OK;
	struct ibv_srq_attr limit = {.srq_limit = attr->limit};
	return stock_check("ibv_modify_srq", stock.ibv_modify_srq(srq->srq, &limit, IBV_SRQ_LIMIT));
}

static roi_status srq_create(roi_srq *handle, roi_pd *pd, const roi_srq_attr *attr)
{
	struct kernel_srq *srq = calloc(1, sizeof(*srq));
	if (!srq)
		return kernel_no_memory();
	srq->sge = attr->sge;
	pthread_mutex_init(&srq->lock, NULL);
	if (!request_table_init(&srq->receives, attr->requests, NULL)) {
		srq_free(srq);
		return kernel_no_memory();
	}
	struct ibv_srq_init_attr init = {handle, {attr->requests, attr->sge, 0}};
	srq->srq = stock.ibv_create_srq(roi_driver_get(pd), &init);
	if (!srq->srq) {
		srq_free(srq);
		return stock_fail("ibv_create_srq", 0);
	}
	roi_driver_set(handle, srq);
	roi_status status = srq_modify(handle, attr, attr->limit ? ROI_SRQ_SET_LIMIT : 0);
	if (status != ROI_OK)
		srq_destroy(handle);
	return status;
}

static roi_status srq_query(roi_srq *handle, roi_srq_attr *attr)
{
	const struct kernel_srq *srq = roi_driver_get(handle);
	struct ibv_srq_attr found = {0};
	int error = stock.ibv_query_srq(srq->srq, &found);
	attr->requests = srq->receives.size;
	attr->limit = found.srq_limit;
	return stock_check("ibv_query_srq", error);
}

void kernel_srq_ops(roi_driver_ops *ops)
{
	ops->srq_create = srq_create;
	ops->srq_destroy = srq_destroy;
	ops->srq_modify = srq_modify;
	ops->srq_query = srq_query;
}
