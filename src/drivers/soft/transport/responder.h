/* The responding end: carrying out the peer's requests. With the queue pair's lock held. Any of these
 * may fail the queue pair. */
#pragma once

#include "drivers/soft/transport/segmenter.h"

/* These check a segment before a byte of it is placed. SINK_UNDECIDED: ask again when a receive has
 * been posted. */
enum sink responder_admit_send(struct qp *qp, const struct segment *segment);
enum sink responder_admit_write(struct qp *qp, const struct segment *segment);

void responder_placed_send(struct qp *qp, const struct segment *segment);
void responder_placed_write(struct qp *qp, const struct segment *segment);

/* Placing failed, because a key was refused or a page is missing. */
void responder_refuse_receive(struct qp *qp, const struct buffer_list *list);
void responder_refuse_write(struct qp *qp, const struct segment *segment, enum refusal refusal);

/* Messages with a fixed body. The first returns false if it must wait for a receive. */
bool responder_take_immediate(struct qp *qp, const struct segment *segment, const uint8_t *body);
void responder_take_read(struct qp *qp, const struct segment *segment, const uint8_t *body);
void responder_take_atomic(struct qp *qp, const struct segment *segment, const uint8_t *body);

/* Sends a segment of the oldest response. */
enum step responder_step(struct qp *qp);

/* Steps that fast_receive.h shares. */

static inline bool need_receive(struct qp *qp, uint8_t queue)
{
	struct inbound *in = &qp->in;

	if (in->has_receive)
		return true;
	/* Cleared first, so that a post to a shared queue right after the attempt is not missed. */
	atomic_store_explicit(&in->receive_posted, false, memory_order_relaxed);
	if (!receive_take(qp, qp->srq, queue, qp_is_reliable(qp)))
		return false;
	in->receive_queue = queue;
	in->send_length = 0;
	if (UNLIKELY(in->state == RESPONDER_PAUSED))
		qp_set_responder(qp, RESPONDER_READY);
	in->deadline = 0;
	return true;
}

static inline void count_request(struct qp *qp, const struct segment *segment, uint32_t length)
{
	qp->in.executed++;
	qp->in.ack.is_urgent |= (segment->flags & SEGMENT_WANTS_ACK) != 0;
	qp->counters.messages_received++;
	qp->counters.bytes_received += length;
}

static inline void note_immediate(roi_completion *completion, const struct segment *segment)
{
	if (segment->flags & SEGMENT_IMMEDIATE) {
		completion->flags |=
			ROI_WC_IMMEDIATE | (segment->flags & SEGMENT_SOLICITED ? ROI_WC_SOLICITED : 0);
		completion->immediate = segment->immediate;
	}
}

/* Delivers a Send whose last byte has been placed: RFC 5041, 5.4. */
ALWAYS_INLINE void finish_send(struct qp *qp, const struct segment *segment, roi_completion *completion)
{
	note_immediate(completion, segment);
	qp->in.msn[segment->queue]++;
	qp->in.last_write_length = 0;
	count_request(qp, segment, completion->length);
	receive_complete(qp, completion);
}

ALWAYS_INLINE void finish_write(struct qp *qp, const struct segment *segment, uint32_t length)
{
	qp->in.last_write_length = length;
	count_request(qp, segment, length);
}
