/* Posting to a send queue: checking a request, copying it in, and starting it on its way. */
#include "base/opcode.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/transmit.h"

#include <string.h>

#define OPCODE(name) (1U << ROI_OP_##name)
#define USE_OWN_QKEY (1U << 31)

enum {
	LOCAL_OPCODES = OPCODE(BIND) | OPCODE(INVALIDATE) | OPCODE(FAST_REGISTER),
	RELIABLE_OPCODES = OPCODE(SEND) | OPCODE(WRITE) | OPCODE(READ) | OPCODE(FETCH_ADD) |
			   OPCODE(COMPARE_SWAP) | OPCODE(ATOMIC_WRITE) | OPCODE(FLUSH) | LOCAL_OPCODES,
	KNOWN_FLAGS = 2 * ROI_SEND_ALL_OR_NONE - 1,
	ATOMIC_SIZE = 8,
};

static const uint32_t opcodes_of_type[] = {
	[ROI_QP_RC] = RELIABLE_OPCODES, [ROI_QP_UC] = OPCODE(SEND) | OPCODE(WRITE) | LOCAL_OPCODES,
	[ROI_QP_UD] = OPCODE(SEND),	[ROI_QP_XRC_SEND] = RELIABLE_OPCODES,
	[ROI_QP_XRC_RECEIVE] = 0,	[ROI_QP_DDP] = OPCODE(SEND) | OPCODE(WRITE) | LOCAL_OPCODES,
};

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

ALWAYS_INLINE roi_status copy_inline(const struct qp *qp, struct request *request, const roi_sge *list,
				     uint32_t count)
{
	size_t length = 0;

	for (const roi_sge *sge = list; sge < list + count; sge++) {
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

ALWAYS_INLINE roi_status copy_list(const struct qp *qp, struct request *request, const roi_sge *list,
				   uint32_t count)
{
	uint64_t length = 0;

	if (UNLIKELY(count > qp->attr.send_sge))
		return fail(ROI_LIMIT, "the request has %u scatter entries, and its queue takes %u",
			    count, qp->attr.send_sge);
	if (UNLIKELY(count > MAX_READ_SGE && request->opcode == ROI_OP_READ))
		return fail(ROI_LIMIT, "the Read has %u scatter entries, and a Read takes %d", count,
			    MAX_READ_SGE);
	for (uint32_t i = 0; i < count; i++) {
		copy_sge(&request->sge[i], &list[i]);
		length += list[i].length;
	}
	request->sge_count = count;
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

/* An Atomic Write or a Flush. */
static roi_status copy_listless(struct request *request, const roi_send *send)
{
	bool writes = send->opcode == ROI_OP_ATOMIC_WRITE;
	uint32_t asked = send->flush.access;

	request->sge_count = 0;
	request->length = writes ? ATOMIC_SIZE : 0;
	request->atomic.operand = writes ? send->atomic.operand : send->flush.length;
	request->atomic.compare = request->atomic.operand_mask = request->atomic.compare_mask = 0;
	if (writes)
		return ROI_OK;
	if (!asked || (asked & ~(uint32_t)FLUSH_RIGHTS))
		return fail(ROI_INVALID, "a Flush must be global, persistent or both");
	request->atomic.compare = (asked & ROI_ACCESS_FLUSH_GLOBAL ? FLUSH_GLOBAL : 0) |
				  (asked & ROI_ACCESS_FLUSH_PERSISTENT ? FLUSH_PERSISTENT : 0) |
				  (send->flush.whole_region ? FLUSH_WHOLE_REGION : 0);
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
	if (qp->attr.type == ROI_QP_UD)
		return copy_destination(qp, request, send);
	if (UNLIKELY(qp->attr.type == ROI_QP_DDP) && send->remote_srq >= DDP_QUEUES)
		return fail(ROI_LIMIT, "DDP queue %u is not below %d", send->remote_srq, DDP_QUEUES);
	return send->opcode > ROI_OP_READ ? copy_atomic(request, send) : ROI_OK;
}

/* A Send or Write of one piece on a working connection. */
static inline bool is_usual(const struct qp *qp, const roi_send *send)
{
	return send->opcode <= ROI_OP_WRITE && send->sge_count == 1 && qp->attr.type <= ROI_QP_UC &&
	       qp_state(qp) == ROI_QP_RTS && !marking_requests;
}

/* `usual` is a constant, which leaves out all that such a request cannot need. */
ALWAYS_INLINE roi_status enqueue(struct qp *qp, const roi_send *send, bool usual)
{
	struct ring *ring = &qp->sq.ring;
	struct request *request = ring_at(ring, ring->end);
	uint32_t pieces = usual ? 1 : send->sge_count;
	roi_status status;

	if (UNLIKELY((send->flags & ~(uint32_t)KNOWN_FLAGS) || ring_is_full(ring) ||
		     (!usual && (qp->state < ROI_QP_RTS || send->opcode >= COUNT_OF(opcode_names) ||
				 !(opcodes_of_type[qp->attr.type] >> send->opcode & 1)))))
		return explain_refusal(qp, send);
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
	if (!usual && request_has_response(request))
		request->flags &= (uint8_t) ~(ROI_SEND_INLINE | ROI_SEND_IMMEDIATE);
	if (!usual && UNLIKELY(request_is_local(request)))
		status = copy_local(request, send);
	else if (!usual && UNLIKELY(send->opcode >= ROI_OP_ATOMIC_WRITE))
		status = copy_listless(request, send);
	else if (request->flags & ROI_SEND_INLINE)
		status = copy_inline(qp, request, send->sge, pieces);
	else
		status = copy_list(qp, request, send->sge, pieces);
	if (!usual && !status && send->opcode <= ROI_OP_COMPARE_SWAP)
		status = copy_operands(qp, request, send);
	if (!usual && !status && UNLIKELY(marking_requests))
		inject_into_request(qp, request);
	ring->end += !status;
	return status;
}

/* It releases the lock. */
NEVER_INLINE roi_status post_any(struct qp *qp, const roi_send *requests, uint32_t count,
				 uint32_t *posted)
{
	roi_status status = ROI_OK;
	uint32_t taken = 0;

	while (taken < count && !(status = enqueue(qp, &requests[taken], false)))
		taken++;
	if (UNLIKELY(status) && (requests[0].flags & ROI_SEND_ALL_OR_NONE)) {
		send_queue_take_back(&qp->sq, taken);
		taken = 0;
	}
	if (UNLIKELY(qp->state >= ROI_QP_SEND_ERROR))
		send_queue_flush(qp, ROI_WC_FLUSHED);
	else if (qp->attr.type == ROI_QP_UD)
		datagram_transmit(qp);
	else if (taken)
		transmit_posted(qp);
	progress_rearm(&qp->progress);
	progress_unlock(&qp->progress);
	*posted = taken;
	return status;
}

roi_status send_post(roi_qp *handle, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	struct qp *qp = roi_driver_get(handle);

	progress_lock(&qp->progress);
	if (UNLIKELY(count != 1 || !is_usual(qp, requests)))
		return post_any(qp, requests, count, posted);

	/* Among 1,024 queue pairs the payload is not cached: 1.2 times the rate in memory. */
	__builtin_prefetch((const void *)(uintptr_t)requests->sge->address);
	/* The reader has that line. Asking for it now takes a tenth off the latency. */
	if (qp->progress.link && qp->out.acked == qp->out.sequence)
		prefetch_to_write(qp->progress.link->next_line);

	const struct request *request = send_queue_at(&qp->sq, qp->sq.ring.end);
	roi_status status = enqueue(qp, requests, true);

	*posted = !status;
	if (LIKELY(!status) && !transmit_defer(qp, request)) {
		transmit_posted(qp);
		progress_rearm(&qp->progress);
	}
	progress_unlock(&qp->progress);
	return status;
}
