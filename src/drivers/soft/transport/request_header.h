/* What a request puts in its segments' headers, on the fast path or step by step. Headers are filled in
 * place, from zeros: copying one that was just written a field at a time stalls. */
#pragma once

#include "drivers/soft/queues/qp.h"

enum { TAGGED = -1 };

/* The untagged queue whose MSN the request takes (RFC 5040, 4.1), or TAGGED. */
static inline int request_queue(const struct qp *qp, const struct request *request)
{
	if (request->opcode == ROI_OP_WRITE)
		return TAGGED;
	if (qp->attr.type == ROI_QP_DDP)
		return (int)request->remote_srq;
	return request_has_response(request) ? QUEUE_READ : QUEUE_SEND;
}

ALWAYS_INLINE void request_header(struct segment *header, const struct qp *qp,
				  const struct request *request, enum rdmap_opcode opcode, int queue,
				  bool extended)
{
	header->ulp = (uint8_t)(RDMAP_VERSION_1 | opcode);
	header->message_length = request->length;
	if (queue == TAGGED) {
		header->flags = SEGMENT_TAGGED;
		header->stag = request->remote_key;
		header->tagged_offset = request->remote_address;
	} else {
		header->queue = (uint8_t)queue;
		header->msn = qp->out.msn[queue];
	}
	if (extended) {
		header->target = qp->attr.type == ROI_QP_XRC_SEND ? request->remote_srq : 0;
		header->flags |= request->flags & ROI_SEND_SIGNALED ? SEGMENT_WANTS_ACK : 0;
	}
}

/* For a Send, or with TAGGED a Write. */
ALWAYS_INLINE void data_header(struct segment *header, const struct qp *qp,
			       const struct request *request, int queue, bool extended)
{
	bool solicited = request->flags & ROI_SEND_SOLICITED;
	enum rdmap_opcode opcode = queue == TAGGED ? RDMAP_WRITE
				   : solicited	   ? RDMAP_SEND_SOLICITED
						   : RDMAP_SEND;

	if (queue != TAGGED && UNLIKELY(request->flags & ROI_SEND_INVALIDATE)) {
		opcode = solicited ? RDMAP_SEND_SOLICITED_INVALIDATE : RDMAP_SEND_INVALIDATE;
		header->stag = request->remote_key;
	}
	request_header(header, qp, request, opcode, queue, extended);
	if (extended && UNLIKELY(request->flags & ROI_SEND_IMMEDIATE)) {
		header->flags |= SEGMENT_IMMEDIATE | (solicited ? SEGMENT_SOLICITED : 0);
		header->immediate = request->immediate;
	}
}

/* The request's last segment has gone. */
ALWAYS_INLINE void request_sent(struct qp *qp, struct request *request, int queue)
{
	if (queue != TAGGED)
		qp->out.msn[queue]++;
	request->sequence = qp->out.sequence++;
	qp->sq.sent++;
}
