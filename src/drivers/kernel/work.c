/* Posting work requests. */
#include "drivers/kernel/kernel.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(roi_sge) == sizeof(struct ibv_sge) &&
		       offsetof(roi_sge, key) == offsetof(struct ibv_sge, lkey),
	       "scatter lists go to the device as they are");

/* A send that waits for its connection. Inline data follows the scatter list. */
struct held_send {
	struct list node;
	struct ibv_send_wr request;
	struct ibv_sge sge[KERNEL_MAX_SGE];
	uint8_t data[];
};

static roi_status refuse(const char *what)
{
	return roi_driver_fail(ROI_NOT_SUPPORTED, "the kernel driver cannot post %s", what);
}

static roi_status translate_atomic(const roi_send *from, struct ibv_send_wr *to)
{
	if (from->flags & ROI_SEND_MASKED)
		return refuse("masked atomics");
	bool add = from->opcode == ROI_OP_FETCH_ADD;
	to->opcode = add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
	to->wr.atomic.remote_addr = from->remote_address;
	to->wr.atomic.rkey = from->remote_key;
	to->wr.atomic.compare_add = add ? from->atomic.operand : from->atomic.compare;
	to->wr.atomic.swap = from->atomic.operand;
	return ROI_OK;
}

static roi_status translate_message(const struct kernel_qp *qp, const roi_send *from,
				    struct ibv_send_wr *to)
{
	to->opcode = from->flags & ROI_SEND_IMMEDIATE ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
	if (from->flags & ROI_SEND_INVALIDATE) {
		if (from->flags & ROI_SEND_IMMEDIATE)
			return refuse("a Send with both immediate data and invalidation");
		to->opcode = IBV_WR_SEND_WITH_INV;
		to->invalidate_rkey = from->remote_key;
	}
	if (qp->attr.type != ROI_QP_UD)
		return ROI_OK;
	if (!from->datagram.ah)
		return roi_driver_fail(ROI_INVALID, "a datagram needs an address handle");
	to->wr.ud.ah = roi_driver_get(from->datagram.ah);
	to->wr.ud.remote_qpn = from->datagram.qp_number;
	to->wr.ud.remote_qkey = from->datagram.qkey;
	return ROI_OK;
}

static roi_status translate_opcode(const struct kernel_qp *qp, const roi_send *from,
				   struct ibv_send_wr *to)
{
	switch (from->opcode) {
	case ROI_OP_SEND:
		return translate_message(qp, from, to);
	case ROI_OP_WRITE:
		to->opcode = from->flags & ROI_SEND_IMMEDIATE ? IBV_WR_RDMA_WRITE_WITH_IMM
							      : IBV_WR_RDMA_WRITE;
		break;
	case ROI_OP_READ:
		to->opcode = IBV_WR_RDMA_READ;
		break;
	case ROI_OP_FETCH_ADD:
	case ROI_OP_COMPARE_SWAP:
		return translate_atomic(from, to);
	case ROI_OP_BIND:
	case ROI_OP_INVALIDATE:
	case ROI_OP_FAST_REGISTER:
		return refuse("binds, fast registrations or invalidations");
	case ROI_OP_ATOMIC_WRITE:
	case ROI_OP_FLUSH:
		return refuse("Atomic Writes or Flushes");
	default:
		return roi_driver_fail(ROI_INVALID, "%d is not the opcode of a send", from->opcode);
	}
	to->wr.rdma.remote_addr = from->remote_address;
	to->wr.rdma.rkey = from->remote_key;
	return ROI_OK;
}

static unsigned send_flags(uint32_t flags)
{
	return (flags & ROI_SEND_SIGNALED ? IBV_SEND_SIGNALED : 0) |
	       (flags & ROI_SEND_FENCE ? IBV_SEND_FENCE : 0) |
	       (flags & ROI_SEND_SOLICITED ? IBV_SEND_SOLICITED : 0) |
	       (flags & ROI_SEND_INLINE ? IBV_SEND_INLINE : 0);
}

static uint64_t length_of(const roi_send *request)
{
	uint64_t length = 0;
	for (uint32_t i = 0; i < request->sge_count; i++)
		length += request->sge[i].length;
	return length;
}

static roi_status check_list(uint32_t count, uint32_t limit)
{
	if (count <= limit)
		return ROI_OK;
	return roi_driver_fail(ROI_LIMIT, "the scatter list has %u entries; the queue takes %u", count,
			       limit);
}

static roi_status translate(const struct kernel_qp *qp, const roi_send *from, struct ibv_send_wr *to)
{
	if (check_list(from->sge_count, qp->attr.send_sge) != ROI_OK)
		return ROI_LIMIT;
	if (from->flags >= 2 * ROI_SEND_ALL_OR_NONE)
		return roi_driver_fail(ROI_INVALID, "the request has an unknown flag (in %#x)",
				       from->flags);
	if (from->flags & ROI_SEND_ALL_OR_NONE)
		return roi_driver_fail(ROI_NOT_SUPPORTED, "a kernel device cannot post all or none");
	/* A Read or atomic has no data to copy, and a device may not ignore the flag. */
	uint32_t flags =
		from->opcode > ROI_OP_WRITE ? from->flags & ~(uint32_t)ROI_SEND_INLINE : from->flags;
	if ((flags & ROI_SEND_INLINE) && length_of(from) > qp->attr.inline_size)
		return roi_driver_fail(ROI_LIMIT, "the queue pair takes %u bytes of inline data",
				       qp->attr.inline_size);
	if ((from->flags & ROI_SEND_IMMEDIATE) && from->immediate > UINT32_MAX)
		return refuse("more than 32 bits of immediate data");
	*to = (struct ibv_send_wr){
		.sg_list = (struct ibv_sge *)from->sge,
		.num_sge = (int)from->sge_count,
		.send_flags = send_flags(flags),
		.imm_data = htobe32((uint32_t)from->immediate),
	};
	return translate_opcode(qp, from, to);
}

static roi_status hold(struct kernel_qp *qp, const struct ibv_send_wr *request)
{
	struct held_send *held = malloc(sizeof(*held) + qp->attr.inline_size);
	if (!held)
		return kernel_no_memory();
	held->request = *request;
	held->request.sg_list = held->sge;
	uint8_t *data = held->data;
	for (int i = 0; i < request->num_sge; i++) {
		struct ibv_sge *sge = &held->sge[i];
		memcpy(sge, &request->sg_list[i], sizeof(*sge));
		if (request->send_flags & IBV_SEND_INLINE) {
			sge->addr = (uintptr_t)memcpy(data, (void *)(uintptr_t)sge->addr, sge->length);
			data += sge->length;
		}
	}
	list_append(&qp->held, &held->node);
	return ROI_OK;
}

static roi_status queue_full(const struct request_table *table)
{
	return roi_driver_fail(ROI_QUEUE_FULL, "all %u slots of the queue are in use", table->size);
}

static roi_status send_one(struct kernel_qp *qp, const roi_send *from)
{
	/* Some providers would take it, and keep it. */
	if (!qp->holding && qp->qp->state < IBV_QPS_RTS && !qp->device->iwarp)
		return roi_driver_fail(ROI_BAD_STATE, "the queue pair is not ready to send");
	struct ibv_send_wr request, *refused;
	roi_status status = translate(qp, from, &request);
	if (status != ROI_OK)
		return status;
	struct request_entry *entry = request_table_claim(&qp->sends, from->id, from->opcode);
	if (!entry)
		return queue_full(&qp->sends);
	entry->length = (uint32_t)length_of(from);
	request.wr_id = (uintptr_t)entry;
	if (UNLIKELY(qp->holding))
		status = hold(qp, &request);
	else
		status = stock_check("ibv_post_send", ibv_post_send(qp->qp, &request, &refused));
	if (status != ROI_OK)
		request_table_return(entry);
	return status;
}

static roi_status post_send(roi_qp *handle, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	struct kernel_qp *qp = roi_driver_get(handle);
	roi_status status = ROI_OK;
	pthread_mutex_lock(&qp->lock);
	for (*posted = 0; *posted < count && (status = send_one(qp, &requests[*posted])) == ROI_OK;)
		++*posted;
	pthread_mutex_unlock(&qp->lock);
	return status;
}

void kernel_work_hold(struct kernel_qp *qp)
{
	pthread_mutex_lock(&qp->lock);
	qp->holding = true;
	pthread_mutex_unlock(&qp->lock);
}

void kernel_work_release(struct kernel_qp *qp, bool post)
{
	bool lost = false;
	pthread_mutex_lock(&qp->lock);
	qp->holding = false;
	LIST_EACH(node, &qp->held) {
		struct held_send *held = CONTAINER_OF(node, struct held_send, node);
		struct ibv_send_wr *refused;
		if (post && !lost)
			lost = ibv_post_send(qp->qp, &held->request, &refused) != 0;
		free(held);
	}
	list_init(&qp->held);
	pthread_mutex_unlock(&qp->lock);
	if (lost) {
		stock.ibv_modify_qp(qp->qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR},
				    IBV_QP_STATE);
		roi_driver_event(qp->handle, ROI_QP_FATAL_EVENT, ROI_FAILURE);
	}
}

/* Posts to `srq` if that is not NULL, else to the table's queue pair. */
static roi_status receive_one(struct request_table *table, const struct kernel_srq *srq,
			      const roi_receive *from)
{
	if (check_list(from->sge_count, srq ? srq->sge : table->qp->attr.receive_sge) != ROI_OK)
		return ROI_LIMIT;
	struct request_entry *entry = request_table_claim(table, from->id, ROI_OP_RECEIVE);
	if (!entry)
		return queue_full(table);
	struct ibv_recv_wr *refused, request = {
					     .wr_id = (uintptr_t)entry,
					     .sg_list = (struct ibv_sge *)from->sge,
					     .num_sge = (int)from->sge_count,
				     };
	int error = srq ? ibv_post_srq_recv(srq->srq, &request, &refused)
			: ibv_post_recv(table->qp->qp, &request, &refused);
	if (error)
		request_table_return(entry);
	return stock_check("ibv_post_recv", error);
}

static roi_status receive_all(struct request_table *table, const struct kernel_srq *srq,
			      const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	roi_status status = ROI_OK;
	while (*posted < count && (status = receive_one(table, srq, &requests[*posted])) == ROI_OK)
		++*posted;
	return status;
}

static roi_status post_receive(roi_qp *handle, const roi_receive *requests, uint32_t count,
			       uint32_t *posted)
{
	struct kernel_qp *qp = roi_driver_get(handle);
	*posted = 0;
	if (qp->attr.srq)
		return roi_driver_fail(ROI_INVALID,
				       "the queue pair takes receives from a shared queue");
	if (qp->qp->state == IBV_QPS_RESET)
		return roi_driver_fail(ROI_BAD_STATE, "a queue pair in reset takes no receive");
	pthread_mutex_lock(&qp->lock);
	roi_status status = receive_all(&qp->receives, NULL, requests, count, posted);
	pthread_mutex_unlock(&qp->lock);
	return status;
}

static roi_status srq_post(roi_srq *handle, const roi_receive *requests, uint32_t count,
			   uint32_t *posted)
{
	struct kernel_srq *srq = roi_driver_get(handle);
	*posted = 0;
	pthread_mutex_lock(&srq->lock);
	roi_status status = receive_all(&srq->receives, srq, requests, count, posted);
	pthread_mutex_unlock(&srq->lock);
	return status;
}

void kernel_work_ops(roi_driver_ops *ops)
{
	ops->post_send = post_send;
	ops->post_receive = post_receive;
	ops->srq_post = srq_post;
}
