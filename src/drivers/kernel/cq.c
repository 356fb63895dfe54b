/* Completion queues. */
#include "drivers/kernel/kernel.h"

#include <endian.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

enum { POLL_BATCH = 16 };

static roi_wc_status status_of(enum ibv_wc_status status)
{
	static const roi_wc_status statuses[] = {
		[IBV_WC_LOC_LEN_ERR] = ROI_WC_LOCAL_LENGTH_ERR,
		[IBV_WC_LOC_QP_OP_ERR] = ROI_WC_LOCAL_OP_ERR,
		[IBV_WC_LOC_PROT_ERR] = ROI_WC_LOCAL_PROTECTION_ERR,
		[IBV_WC_WR_FLUSH_ERR] = ROI_WC_FLUSHED,
		[IBV_WC_MW_BIND_ERR] = ROI_WC_MEM_MGT_OP_ERR,
		[IBV_WC_BAD_RESP_ERR] = ROI_WC_BAD_RESPONSE_ERR,
		[IBV_WC_LOC_ACCESS_ERR] = ROI_WC_LOCAL_ACCESS_ERR,
		[IBV_WC_REM_INV_REQ_ERR] = ROI_WC_REMOTE_INVALID_ERR,
		[IBV_WC_REM_ACCESS_ERR] = ROI_WC_REMOTE_ACCESS_ERR,
		[IBV_WC_REM_OP_ERR] = ROI_WC_REMOTE_OP_ERR,
		[IBV_WC_RETRY_EXC_ERR] = ROI_WC_RETRY_EXCEEDED_ERR,
		[IBV_WC_RNR_RETRY_EXC_ERR] = ROI_WC_RNR_EXCEEDED_ERR,
	};
	if (status == IBV_WC_SUCCESS)
		return ROI_WC_OK;
	return status < COUNT_OF(statuses) && statuses[status] ? statuses[status] : ROI_WC_GENERAL_ERR;
}

static int compare_numbers(const void *left, const void *right)
{
	uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
	return (a > b) - (a < b);
}

static void describe_arrival(const struct ibv_wc *wc, roi_completion *completion)
{
	if (wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM)
		completion->opcode = ROI_OP_RECEIVE_WRITE;
	completion->length = wc->byte_len;
	completion->source_qp = wc->src_qp;
	completion->pkey_index = wc->pkey_index;
	if (wc->wc_flags & IBV_WC_WITH_IMM) {
		completion->flags |= ROI_WC_IMMEDIATE;
		completion->immediate = be32toh(wc->imm_data);
	}
	if (wc->wc_flags & IBV_WC_WITH_INV) {
		completion->flags |= ROI_WC_INVALIDATED;
		completion->invalidated_key = wc->invalidated_rkey;
	}
}

static void translate(struct kernel_cq *cq, const struct ibv_wc *wc, roi_completion *completion)
{
	struct request_entry *entry = (struct request_entry *)(uintptr_t)wc->wr_id;
	struct kernel_qp *qp = entry->table->qp;
	if (!qp) {
		struct kernel_qp **found = tfind(&wc->qp_num, &cq->shared_receivers, compare_numbers);
		qp = found ? *found : NULL;
	}
	*completion = (roi_completion){
		.id = entry->id,
		.status = status_of(wc->status),
		.opcode = entry->opcode,
		.length = entry->length,
		.qp_number = qp ? qp->number : wc->qp_num,
		.qp_context = qp ? qp->attr.context : NULL,
	};
	if (entry->opcode == ROI_OP_RECEIVE && wc->status == IBV_WC_SUCCESS) {
		describe_arrival(wc, completion);
		if (qp && qp->attr.type == ROI_QP_UD && (wc->wc_flags & IBV_WC_GRH))
			completion->flags |= ROI_WC_NETWORK_HEADER;
	}
	request_table_retire(entry);
}

static uint32_t take_from_device(struct kernel_cq *cq, roi_completion *completions, uint32_t room)
{
	struct ibv_wc batch[POLL_BATCH];
	uint32_t count = 0;
	for (int got = POLL_BATCH; got == POLL_BATCH && count < room;) {
		got = ibv_poll_cq(cq->cq, (int)MIN(room - count, POLL_BATCH), batch);
		for (int i = 0; i < got; i++)
			translate(cq, &batch[i], &completions[count++]);
	}
	return count;
}

static uint32_t take_early(struct kernel_cq *cq, roi_completion *completions, uint32_t room)
{
	uint32_t count = MIN(room, cq->early_count);
	cq->early_count -= count;
	memcpy(completions, cq->early, count * sizeof(*cq->early));
	memmove(cq->early, cq->early + count, cq->early_count * sizeof(*cq->early));
	return count;
}

static roi_status cq_poll(roi_cq *handle, roi_completion *completions, uint32_t room, uint32_t *count)
{
	struct kernel_cq *cq = roi_driver_get(handle);
	pthread_mutex_lock(&cq->lock);
	*count = UNLIKELY(cq->early_count) ? take_early(cq, completions, room) : 0;
	*count += take_from_device(cq, completions + *count, room - *count);
	pthread_mutex_unlock(&cq->lock);
	if (*count == 0 && UNLIKELY(cq->overrun))
		return roi_driver_fail(ROI_CQ_OVERRUN, "the completion queue overflowed");
	return ROI_OK;
}

static bool make_early_room(struct kernel_cq *cq)
{
	if (cq->early_count < cq->early_room)
		return true;
	uint32_t room = MAX(2 * cq->early_room, POLL_BATCH);
	roi_completion *early = reallocarray(cq->early, room, sizeof(*early));
	if (!early)
		return false;
	cq->early = early;
	cq->early_room = room;
	return true;
}

/* Not every device removes a queue pair's completions with it, and they point into its request tables.
 */
void kernel_cq_clean(struct kernel_cq *cq, uint32_t qp_number)
{
	pthread_mutex_lock(&cq->lock);
	uint32_t kept = 0;
	for (uint32_t i = 0; i < cq->early_count; i++)
		if (cq->early[i].qp_number != qp_number)
			cq->early[kept++] = cq->early[i];
	cq->early_count = kept;

	roi_completion completion;
	for (int left = cq->cq->cqe; left > 0 && take_from_device(cq, &completion, 1); left--) {
		if (completion.qp_number == qp_number)
			continue;
		if (make_early_room(cq))
			cq->early[cq->early_count++] = completion;
		else
			cq->overrun = true;
	}
	pthread_mutex_unlock(&cq->lock);
}

bool kernel_cq_add_receiver(struct kernel_cq *cq, struct kernel_qp *qp)
{
	pthread_mutex_lock(&cq->lock);
	bool added = tsearch(qp, &cq->shared_receivers, compare_numbers) != NULL;
	pthread_mutex_unlock(&cq->lock);
	return added;
}

void kernel_cq_remove_receiver(struct kernel_cq *cq, struct kernel_qp *qp)
{
	pthread_mutex_lock(&cq->lock);
	tdelete(qp, &cq->shared_receivers, compare_numbers);
	pthread_mutex_unlock(&cq->lock);
}

static roi_status cq_create(roi_cq *handle, roi_device *device_handle, const roi_cq_attr *attr)
{
	const struct kernel_device *device = roi_driver_get(device_handle);
	struct kernel_cq *cq = calloc(1, sizeof(*cq));
	if (!cq)
		return kernel_no_memory();
	cq->handle = handle;
	int interrupt = (int)(attr->handler_id - 1) % MAX(device->context->num_comp_vectors, 1);
	cq->cq = stock.ibv_create_cq(device->context, (int)attr->entries, cq, device->completions,
				     interrupt);
	if (!cq->cq) {
		free(cq);
		return stock_fail("ibv_create_cq", 0);
	}
	pthread_mutex_init(&cq->lock, NULL);
	roi_driver_set(handle, cq);
	return ROI_OK;
}

static void cq_destroy(roi_cq *handle)
{
	struct kernel_cq *cq = roi_driver_get(handle);
	stock.ibv_destroy_cq(cq->cq);
	pthread_mutex_destroy(&cq->lock);
	free(cq->early);
	free(cq);
}

/* A new handler id moves the handler, which is the framework's. The interrupt stays where it is. */
static roi_status cq_modify(roi_cq *handle, const roi_cq_attr *attr, uint32_t changes)
{
	struct kernel_cq *cq = roi_driver_get(handle);
	if (!(changes & ROI_CQ_SET_ENTRIES))
		return ROI_OK;
	pthread_mutex_lock(&cq->lock);
	int error = stock.ibv_resize_cq(cq->cq, (int)attr->entries);
	pthread_mutex_unlock(&cq->lock);
	return stock_check("ibv_resize_cq", error);
}

static roi_status cq_arm(roi_cq *handle, bool solicited_only)
{
	const struct kernel_cq *cq = roi_driver_get(handle);
	return stock_check("ibv_req_notify_cq", ibv_req_notify_cq(cq->cq, solicited_only));
}

void kernel_cq_ops(roi_driver_ops *ops)
{
	ops->cq_create = cq_create;
	ops->cq_destroy = cq_destroy;
	ops->cq_modify = cq_modify;
	ops->cq_poll = cq_poll;
	ops->cq_arm = cq_arm;
}
