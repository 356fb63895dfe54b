#include "drivers/soft/queues/send_queue.h"

#include "base/opcode.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/queues/qp.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/transmit.h"

#include <string.h>

#define OPCODE(name) (1U << ROI_OP_##name)
#define USE_OWN_QKEY (1U << 31)

enum {
	LOCAL_OPCODES = OPCODE(BIND) | OPCODE(INVALIDATE) | OPCODE(FAST_REGISTER),
	RELIABLE_OPCODES = OPCODE(SEND) | OPCODE(WRITE) | OPCODE(READ) | OPCODE(FETCH_ADD) |
			   OPCODE(COMPARE_SWAP) | LOCAL_OPCODES,
	KNOWN_FLAGS = 2 * ROI_SEND_ALL_OR_NONE - 1,
	ATOMIC_SIZE = 8,
};

static const uint32_t opcodes_of_type[] = {
	[ROI_QP_RC] = RELIABLE_OPCODES, [ROI_QP_UC] = OPCODE(SEND) | OPCODE(WRITE) | LOCAL_OPCODES,
	[ROI_QP_UD] = OPCODE(SEND),	[ROI_QP_XRC_SEND] = RELIABLE_OPCODES,
	[ROI_QP_XRC_RECEIVE] = 0,	[ROI_QP_DDP] = OPCODE(SEND) | OPCODE(WRITE) | LOCAL_OPCODES,
};

const char *request_name(const struct request *request)
{
	return opcode_names[request->opcode];
}

roi_status send_queue_create(struct send_queue *queue, const roi_qp_attr *attr)
{
	size_t room = MAX(attr->send_sge * sizeof(roi_sge), (attr->inline_size + 7) & ~7U);

	if (attr->type == ROI_QP_UD)
		room += sizeof(struct destination);
	queue->ring.stride = (uint32_t)(sizeof(struct request) + room);
	return ring_resize(&queue->ring, attr->send_requests);
}

COLD static roi_status explain_refusal(const struct qp *qp, const roi_send *send)
{
	if (qp->state < ROI_QP_RTS)
		return fail(ROI_BAD_STATE, "a send cannot be posted in state %s",
			    qp_state_name(qp->state));
	if (send->opcode >= COUNT_OF(opcode_names) || (send->flags & ~(uint32_t)KNOWN_FLAGS))
		return fail(ROI_INVALID, "the request has an unknown opcode (%d) or flag (in %#x)",
			    (int)send->opcode, send->flags);
	if (!(opcodes_of_type[qp->attr.type] >> send->opcode & 1))
		return fail(ROI_INVALID, "a queue pair of type %s cannot do a %s",
			    qp_type_name(qp->attr.type), opcode_names[send->opcode]);
	return fail(
		ROI_QUEUE_FULL,
		"the send queue is full, with %u requests; %u of them are unsignalled and finished, "
		"and keep their slots until a signalled one completes",
		qp->sq.ring.capacity, qp->sq.completed - qp->sq.ring.first);
}

static inline roi_status copy_inline(const struct qp *qp, struct request *request, const roi_send *send)
{
	size_t length = 0;

	for (const roi_sge *sge = send->sge; sge < send->sge + send->sge_count; sge++) {
		uint8_t *to = (uint8_t *)request->sge + length;
		const void *from = (const void *)(uintptr_t)sge->address;

		length += sge->length;
		if (UNLIKELY(length > qp->attr.inline_size))
			return fail(ROI_LIMIT,
				    "the inline data is longer than the queue pair's %u bytes",
				    qp->attr.inline_size);
		if (sge->length)
			memcpy(to, from, sge->length);
	}
	request->length = (uint32_t)length;
	return ROI_OK;
}

static inline roi_status copy_list(const struct qp *qp, struct request *request, const roi_send *send)
{
	uint64_t length = 0;

	if (UNLIKELY(send->sge_count > qp->attr.send_sge))
		return fail(ROI_LIMIT, "the request has %u scatter entries, and its queue takes %u",
			    send->sge_count, qp->attr.send_sge);
	if (UNLIKELY(send->opcode == ROI_OP_READ && send->sge_count > MAX_READ_SGE))
		return fail(ROI_LIMIT, "the Read has %u scatter entries, and a Read takes %d",
			    send->sge_count, MAX_READ_SGE);
	for (uint32_t i = 0; i < send->sge_count; i++) {
		copy_sge(&request->sge[i], &send->sge[i]);
		length += send->sge[i].length;
	}
	request->sge_count = send->sge_count;
	request->length = (uint32_t)MIN(length, UINT32_MAX);
	return ROI_OK;
}

static roi_status copy_atomic(struct request *request, const roi_send *send)
{
	bool masked = send->flags & ROI_SEND_MASKED, adds = send->opcode == ROI_OP_FETCH_ADD;

	if (request->length < ATOMIC_SIZE)
		return fail(ROI_INVALID, "an atomic needs 8 bytes for its result, and has %u",
			    request->length);
	request->length = ATOMIC_SIZE;
	request->atomic.operand = send->atomic.operand;
	request->atomic.operand_mask = masked ? send->atomic.operand_mask : adds ? 0 : UINT64_MAX;
	request->atomic.compare = adds ? 0 : send->atomic.compare;
	request->atomic.compare_mask = masked && !adds ? send->atomic.compare_mask : UINT64_MAX;
	return ROI_OK;
}

static roi_status copy_destination(const struct qp *qp, struct request *request, const roi_send *send)
{
	if (!send->datagram.ah)
		return fail(ROI_INVALID, "a datagram needs an address handle");
	if (send->flags & ROI_SEND_INVALIDATE)
		return fail(ROI_INVALID, "a datagram cannot invalidate a key");

	struct destination *to = request_destination(&qp->sq, request);

	*to = *(const struct destination *)roi_driver_get(send->datagram.ah);
	to->qp_number = send->datagram.qp_number & QP_NUMBER_MASK;
	to->qkey = send->datagram.qkey & USE_OWN_QKEY ? qp->params.qkey : send->datagram.qkey;
	return ROI_OK;
}

static roi_status copy_local(struct request *request, const roi_send *send)
{
	request->length = 0;
	if (send->opcode == ROI_OP_INVALIDATE) {
		request->remote_key = send->invalidate.key;
	} else if (send->opcode == ROI_OP_BIND) {
		if (!send->bind.mw)
			return fail(ROI_INVALID, "a bind needs a window");
		request->bind = (struct bind_request){
			.address = send->bind.address,
			.length = send->bind.length,
			.key = region_key_with_tag(send->bind.mw, send->bind.key_tag),
			.region_key = send->bind.region_key,
			.access = send->bind.access,
			.zero_based = send->bind.zero_based,
		};
	} else {
		if (!send->fast_register.mr || !send->fast_register.area)
			return fail(ROI_INVALID, "a fast registration needs a key and an area");
		request->fast_register = (struct fast_register_request){
			.iova = send->fast_register.iova,
			.key = region_key_with_tag(send->fast_register.mr, send->fast_register.key_tag),
			.access = send->fast_register.access,
		};
		return fast_register_copy_area(&request->fast_register, send->fast_register.area);
	}
	return ROI_OK;
}

static inline roi_status copy_operands(const struct qp *qp, struct request *request,
				       const roi_send *send)
{
	if (UNLIKELY(request_is_local(request)))
		return copy_local(request, send);
	if (request_has_response(request))
		request->flags &= (uint8_t) ~(ROI_SEND_INLINE | ROI_SEND_IMMEDIATE);

	roi_status status = request->flags & ROI_SEND_INLINE ? copy_inline(qp, request, send)
							     : copy_list(qp, request, send);

	if (UNLIKELY(status))
		return status;
	if (qp->attr.type == ROI_QP_UD)
		return copy_destination(qp, request, send);
	if (UNLIKELY(qp->attr.type == ROI_QP_DDP) && send->remote_srq >= DDP_QUEUES)
		return fail(ROI_LIMIT, "DDP queue %u is not below %d", send->remote_srq, DDP_QUEUES);
	return send->opcode > ROI_OP_READ ? copy_atomic(request, send) : ROI_OK;
}

static inline void copy_head(const struct qp *qp, struct request *request, const roi_send *send)
{
	request->id = send->id;
	request->opcode = (uint8_t)send->opcode;
	request->flags =
		(uint8_t)(send->flags | (qp->attr.flags & ROI_QP_SIGNAL_ALL ? ROI_SEND_SIGNALED : 0));
	request->status = ROI_WC_OK;
	request->done = false;
	request->injection = INJECTED_NOTHING;
	request->remote_key = send->remote_key;
	request->remote_address = send->remote_address;
	request->immediate = send->immediate;
	request->remote_srq = send->remote_srq;
}

static inline roi_status enqueue(struct qp *qp, const roi_send *send)
{
	struct ring *ring = &qp->sq.ring;

	if (UNLIKELY(qp->state < ROI_QP_RTS || send->opcode >= COUNT_OF(opcode_names) ||
		     !(opcodes_of_type[qp->attr.type] >> send->opcode & 1) ||
		     (send->flags & ~(uint32_t)KNOWN_FLAGS) || ring_is_full(ring)))
		return explain_refusal(qp, send);

	struct request *request = ring_at(ring, ring->end);

	copy_head(qp, request, send);

	roi_status status = copy_operands(qp, request, send);

	if (UNLIKELY(injecting) && !status)
		inject_into_request(qp, request);
	ring->end += !status;
	return status;
}

/* Frees what the requests from this one on still own. */
COLD static void drop_from(struct send_queue *queue, uint32_t index)
{
	for (; index != queue->ring.end; index++) {
		struct request *request = send_queue_at(queue, index);

		if (request->opcode == ROI_OP_FAST_REGISTER)
			fast_register_drop(&request->fast_register);
	}
}

/* It releases the lock. */
NEVER_INLINE roi_status post_any(struct qp *qp, const roi_send *requests, uint32_t count,
				 uint32_t *posted)
{
	roi_status status = ROI_OK;
	uint32_t taken = 0;

	while (taken < count && !(status = enqueue(qp, &requests[taken])))
		taken++;
	if (UNLIKELY(status) && (requests[0].flags & ROI_SEND_ALL_OR_NONE)) {
		drop_from(&qp->sq, qp->sq.ring.end - taken);
		qp->sq.ring.end -= taken;
		taken = 0;
	}
	if (UNLIKELY(qp->state >= ROI_QP_SEND_ERROR))
		send_queue_flush(qp, ROI_WC_FLUSHED);
	else if (qp->attr.type == ROI_QP_UD)
		datagram_transmit(qp);
	else if (taken)
		transmit_posted(qp);
	progress_rearm(&qp->progress);
	lock_release(&qp->progress.lock);
	*posted = taken;
	return status;
}

/* A Send or Write of one piece on a working connection, which nothing in enqueue() would refuse. */
static inline bool is_usual(const struct qp *qp, const roi_send *send)
{
	return send->opcode <= ROI_OP_WRITE && send->sge_count == 1 &&
	       !(send->flags & ~(uint32_t)KNOWN_FLAGS) && qp->attr.type <= ROI_QP_UC &&
	       atomic_load_explicit(&qp->state, memory_order_relaxed) == ROI_QP_RTS &&
	       !ring_is_full(&qp->sq.ring) && !injecting &&
	       (send->flags & ROI_SEND_INLINE ? send->sge->length - 1 < qp->attr.inline_size
					      : qp->attr.send_sge != 0);
}

roi_status send_post(roi_qp *handle, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	struct qp *qp = roi_driver_get(handle);

	lock_take(&qp->progress.lock);
	if (UNLIKELY(count != 1 || !is_usual(qp, requests)))
		return post_any(qp, requests, count, posted);

	/* The reader has that line, and fetching it takes as long as the rest of the post. */
	if (qp->progress.link && qp->out.acked == qp->out.sequence)
		prefetch_to_write(qp->progress.link->next_line);

	struct request *request = ring_at(&qp->sq.ring, qp->sq.ring.end++);
	const roi_sge *sge = requests->sge;

	*posted = 1;
	copy_head(qp, request, requests);
	request->length = sge->length;
	request->sge_count = 1;
	if (request->flags & ROI_SEND_INLINE)
		memcpy(request->sge, (const void *)(uintptr_t)sge->address, sge->length);
	else
		copy_sge(request->sge, sge);
	if (!transmit_defer(qp, request)) {
		transmit_posted(qp);
		progress_rearm(&qp->progress);
	}
	lock_release(&qp->progress.lock);
	return ROI_OK;
}

struct request *send_queue_next(struct qp *qp)
{
	const struct send_queue *queue = &qp->sq;
	roi_qp_state state = atomic_load_explicit(&qp->state, memory_order_relaxed);
	uint32_t end = state == ROI_QP_RTS     ? queue->ring.end
		       : state == ROI_QP_DRAIN ? queue->drain_end
					       : queue->sent;

	if (queue->sent == end || queue->halted)
		return NULL;

	struct request *request = send_queue_at(queue, queue->sent);

	return UNLIKELY(request->injection) && inject_holds_back(qp, request) ? NULL : request;
}

void send_queue_halt(struct qp *qp, roi_wc_status status, const char *cause)
{
	struct request *request = send_queue_at(&qp->sq, qp->sq.sent++);

	if (!request->status)
		qp_report(qp, "%s %#llx failed: %s", request_name(request),
			  (unsigned long long)request->id, cause);
	request->status = (uint8_t)status;
	qp->sq.halted = true;
	/* An unreliable connection outlives a message that is cut short. The next says that it is new.
	 */
	qp->out.replay |= qp->out.offset && !qp_is_reliable(qp);
	qp->out.offset = 0;
	qp->out.immediate_is_next = false;
}

ALWAYS_INLINE void complete(struct qp *qp, const struct request *request, roi_wc_status status)
{
	qp->sq.ring.first = qp->sq.completed;
	qp_complete(qp, qp->send_cq,
		    &(roi_completion){
			    .id = request->id,
			    .status = status,
			    .opcode = request->opcode,
			    .length = request->length,
			    .flags = request->flags & ROI_SEND_IMMEDIATE ? ROI_WC_IMMEDIATE : 0,
		    });
}

/* Passes over acknowledged Sends and Writes that give no completion, which make up most of a stream. */
static inline void pass_unsignalled(struct qp *qp)
{
	const struct ring ring = qp->sq.ring;
	uint32_t at = qp->sq.completed, sent = qp->sq.sent, acked = qp->out.acked;
	uint64_t bytes = 0;

	for (; at != sent; at++) {
		const struct request *request = ring_at(&ring, at);

		if (request->opcode > ROI_OP_WRITE || (request->flags & ROI_SEND_SIGNALED) ||
		    request->status || request->done || (int32_t)(acked - request->sequence) <= 0)
			break;
		bytes += request->length;
	}
	qp->counters.messages_sent += at - qp->sq.completed;
	qp->counters.bytes_sent += bytes;
	qp->sq.completed = at;
}

/* Gives the status of a failed request that is next to complete. */
static inline roi_wc_status complete_finished(struct qp *qp)
{
	struct send_queue *queue = &qp->sq;

	while (queue->completed != queue->sent) {
		const struct request *request = send_queue_at(queue, queue->completed);

		if (UNLIKELY(request->status))
			return request->status;
		if (!request->done && (request_has_response(request) ||
				       (int32_t)(qp->out.acked - request->sequence) <= 0))
			break;
		queue->completed++;
		if (LIKELY(!request_is_local(request))) {
			qp->counters.messages_sent++;
			*(request->opcode == ROI_OP_READ ? &qp->counters.bytes_read
							 : &qp->counters.bytes_sent) += request->length;
		}
		if (request->flags & ROI_SEND_SIGNALED)
			complete(qp, request, ROI_WC_OK);
		else
			pass_unsignalled(qp);
	}
	return ROI_WC_OK;
}

void send_queue_retire(struct qp *qp)
{
	if (UNLIKELY(complete_finished(qp))) {
		qp_enter_send_error(qp);
	} else if (UNLIKELY(qp->params.draining) && qp->sq.completed == qp->sq.drain_end) {
		qp->params.draining = false;
		if (qp->params.notify_drained)
			roi_driver_event(qp->handle, ROI_QP_DRAINED_EVENT, ROI_OK);
	}
}

/* A request that has failed keeps its status, even behind earlier ones that are flushed. */
void send_queue_flush(struct qp *qp, roi_wc_status status)
{
	struct send_queue *queue = &qp->sq;
	roi_wc_status own = complete_finished(qp);

	drop_from(queue, queue->completed);
	for (status = own ? own : status; queue->completed != queue->ring.end;
	     status = ROI_WC_FLUSHED) {
		bool has_failed = queue->halted && queue->completed + 1 == queue->sent &&
				  status == ROI_WC_FLUSHED;
		const struct request *request = send_queue_at(queue, queue->completed++);

		complete(qp, request, has_failed ? request->status : status);
	}
	send_queue_drop_all(queue);
}

void send_queue_drop_all(struct send_queue *queue)
{
	drop_from(queue, queue->completed);
	queue->ring.first = queue->completed = queue->sent = queue->drain_end = queue->ring.end;
	queue->halted = false;
}
