/* The fast path in for a Send or Write that is one segment from a roi peer. It refuses nothing:
 * whatever is out of the ordinary is left for the responder. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/transport/responder.h"
#include "wire/rdmap.h"

/* It stays open for as long as fast_receive() succeeds. */
static inline bool fast_receive_is_open(const struct qp *qp)
{
	return qp->progress.link->extended && qp->attr.type <= ROI_QP_UC &&
	       qp->in.state == RESPONDER_READY && !qp->in.write_length && !qp->in.has_receive &&
	       !qp->in.resumption && !qp->in.is_deaf && (qp_state(qp) != ROI_QP_RTR || qp->announced);
}

ALWAYS_INLINE bool fast_receive_write(struct qp *qp, const struct segment *segment,
				      const uint8_t *payload)
{
	roi_sge sge = {segment->tagged_offset, segment->length, segment->stag};
	uint8_t *memory =
		qp->params.access & ROI_ACCESS_REMOTE_WRITE
			? region_cache_memory(&qp->regions, qp->scope.pd, ROI_ACCESS_REMOTE_WRITE, &sge)
			: NULL;

	if (UNLIKELY(!memory))
		return false;
	words_copy_with_ending(memory, payload, sge.length);
	region_cache_finish(&qp->regions);
	qp->progress.host->served++;
	finish_write(qp, segment, sge.length);
	return true;
}

ALWAYS_INLINE bool fast_receive_send(struct qp *qp, const struct segment *segment,
				     const uint8_t *payload)
{
	const struct receive *receive = &qp->receive;

	if (UNLIKELY(segment->queue != QUEUE_SEND || segment->message_offset ||
		     !need_receive(qp, QUEUE_SEND) || !receive->sge_count ||
		     receive->sge->length < segment->length))
		return false;

	struct key_scope scope;
	struct buffer_list list = receive_buffers(qp, &scope);
	uint8_t *memory = region_cache_memory(&qp->regions, scope.pd, list.right, list.sge);
	roi_completion completion = {.opcode = ROI_OP_RECEIVE, .length = segment->length};

	if (UNLIKELY(!memory))
		return false;
	words_copy_with_ending(memory, payload, segment->length);
	region_cache_finish(&qp->regions);
	finish_send(qp, segment, &completion);
	return true;
}

/* Carries the request out, or else leaves it all to be done. */
ALWAYS_INLINE bool fast_receive(struct qp *qp, const struct segment *segment, const uint8_t *payload)
{
	unsigned flags = segment->flags & ~(unsigned)SEGMENT_WANTS_ACK;

	if (!segment->length || segment->length != segment->message_length)
		return false;
	if (segment->ulp == (RDMAP_VERSION_1 | RDMAP_WRITE))
		return flags == (SEGMENT_TAGGED | SEGMENT_LAST) &&
		       fast_receive_write(qp, segment, payload);
	return segment->ulp == (RDMAP_VERSION_1 | RDMAP_SEND) &&
	       (flags & ~(unsigned)SEGMENT_IMMEDIATE) == SEGMENT_LAST &&
	       fast_receive_send(qp, segment, payload);
}
