#include "drivers/soft/transport/transmit.h"

#include "base/clock.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/ack.h"
#include "drivers/soft/transport/fast_send.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/requester.h"
#include "drivers/soft/transport/responder.h"

/* One call's share, so that a long message does not keep the lock, or the thread, to itself. */
enum { STEP_COST = 4096, BUDGET = 4 << 20 };

enum { BULK_LENGTH = 32 << 10, BULK_DEPTH = 2 };

/* The longest pause between two posts of a stream. */
#define BULK_GAP (50 * MICROSECOND)

static bool send_control(struct qp *qp, enum control_message control, uint64_t value, unsigned flags)
{
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
		.queue = QUEUE_CONTROL,
		.control = (uint8_t)control,
		.immediate = value,
	};

	return segmenter_send_whole(qp, header, NULL, 0, flags);
}

static bool owes_rnr(const struct qp *qp)
{
	return qp->in.starved && qp->in.discarding && (qp->in.owes_not_ready || qp->in.receive_posted);
}

/* Tells the peer that there is no receive, and later that there is one. */
COLD static enum step send_rnr(struct qp *qp)
{
	struct inbound *in = &qp->in;

	if (!send_control(qp, in->owes_not_ready ? CONTROL_NOT_READY : CONTROL_READY,
			  qp->params.min_rnr_timer, 0))
		return STEP_BLOCKED;
	in->starved = in->owes_not_ready;
	in->owes_not_ready = false;
	return STEP_FINISHED;
}

static enum step continue_segment(struct qp *qp, unsigned flags)
{
	if (qp->out.segment_is_response)
		return responder_step(qp, flags);
	return requester_step(qp, send_queue_at(&qp->sq, qp->sq.sent), flags);
}

/* Responses and requests take turns: by the segment between roi ends, and by the message toward others,
 * since they may not take two tagged messages at once. */
static inline bool response_is_next(struct qp *qp, const struct request *request)
{
	struct outbound *out = &qp->out;

	if (!ring_count(&qp->responses))
		return false;
	if (!request || qp->progress.link->extended || (!out->offset && !out->response_offset))
		return !request || (out->responses_turn = !out->responses_turn);
	return out->response_offset;
}

static inline bool may_copy_directly(const struct qp *qp, const struct request *request)
{
	return request->opcode == ROI_OP_WRITE && qp->sq.completed + 1 == qp->sq.ring.end &&
	       qp->progress.link->ops->copy_direct;
}

/* False if there is nothing to do. */
static inline bool take_step(struct qp *qp, enum step *step)
{
	if (UNLIKELY(qp->progress.link->mid_segment)) {
		*step = continue_segment(qp, 0);
		return true;
	}
	if (UNLIKELY(qp->out.must_rewind))
		requester_rewind(qp);
	if (UNLIKELY(owes_rnr(qp))) {
		*step = send_rnr(qp);
		return true;
	}

	struct request *request = requester_next(qp);

	qp->out.segment_is_response = response_is_next(qp, request);
	if (qp->out.segment_is_response)
		*step = responder_step(qp, 0);
	else if (request && !may_copy_directly(qp, request) && fast_send(qp))
		*step = STEP_FINISHED;
	else if (request)
		*step = requester_step(qp, request, 0);
	return qp->out.segment_is_response || request;
}

/* False if the link has gone. */
static inline bool fill_link(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	enum step step = STEP_FINISHED;
	int64_t budget = BUDGET;

	while (step != STEP_BLOCKED && take_step(qp, &step)) {
		if (UNLIKELY(step == STEP_REFUSED)) {
			qp_enter_error(qp, ROI_WC_FLUSHED);
			return false;
		}
		budget -= STEP_COST + (step == STEP_MORE ? source->link->max_payload : 0);
		if (budget < 0) {
			source->unfinished = true;
			break;
		}
	}
	source->blocked = step == STEP_BLOCKED;
	return true;
}

static inline void flush_link(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	enum link_result result = source->link->ops->flush(source->link);

	source->holding = false;
	qp->out.unflushed = result != LINK_DONE;
	source->blocked |= result == LINK_AGAIN;
	source->output_broken |= result == LINK_BROKEN;
	/* With no acknowledgements, a request is complete once the transport has it. */
	if (result == LINK_DONE && !qp_uses_acks(qp))
		qp->out.acked = qp->out.sequence;
}

static void transmit_unlinked(struct qp *qp)
{
	struct request *request;

	while (!qp->out.reads && (request = requester_next(qp)) &&
	       (request_is_local(request) || request->status || (request->injection & INJECTED_DROP))) {
		requester_step(qp, request, 0);
		send_queue_retire(qp);
	}
	if (send_queue_next(qp))
		qp_need_link(qp);
}

static inline void transmit_linked(struct qp *qp, bool acknowledge, bool gather)
{
	struct progress_source *source = &qp->progress;

	if (LIKELY(!source->output_broken)) {
		if (!fill_link(qp))
			return;
		if (acknowledge && ack_is_owed(qp) && !source->link->mid_segment)
			source->blocked |= !send_control(qp, CONTROL_ACK, 0, 0);
		if (gather && !source->blocked)
			source->holding = qp->out.unflushed;
		else if (qp->out.unflushed)
			flush_link(qp);
	}
	if (UNLIKELY(source->output_broken))
		source->blocked = source->holding = false;
	source->owes_ack = ack_is_owed(qp) && !source->output_broken;
	send_queue_retire(qp);
	if (UNLIKELY(qp->in.rejected) && !ring_count(&qp->responses))
		qp_enter_error(qp, ROI_WC_FLUSHED);
	/* Completing may have let an invalidation start. */
	if (source->link && !source->blocked && !source->output_broken && requester_next(qp))
		source->unfinished = true;
}

void transmit(struct qp *qp, bool acknowledge)
{
	if (qp->progress.link)
		transmit_linked(qp, acknowledge, false);
	else
		transmit_unlinked(qp);
}

void transmit_deferred(struct qp *qp)
{
	const struct link *link = qp->progress.link;
	struct request *request;

	if (!link || !link->in_memory || !qp->progress.holding || qp->out.must_rewind)
		return;
	/* A burst stops at a key that is not held. */
	while ((request = requester_next(qp)) && request->opcode <= ROI_OP_WRITE &&
	       request->length <= BUNDLED_LENGTH &&
	       (fast_send(qp) || requester_step(qp, request, 0) == STEP_FINISHED))
		continue;
}

static inline void send_posted(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	bool gather = source->may_gather && qp->out.acked != qp->out.sequence;

	/* First, so that the rest is done while the requests travel. */
	if (LIKELY(!source->blocked && !source->output_broken && !qp->in.starved &&
		   !may_copy_directly(qp, send_queue_at(&qp->sq, qp->sq.sent))))
		fast_send(qp);
	qp_activate(qp);
	if (UNLIKELY(qp->in.ack.bare_at))
		ack_note_post(qp);
	if (!source->blocked)
		transmit_linked(qp, false, gather);
}

static inline bool is_bulk(const struct qp *qp)
{
	const struct request *last = send_queue_at(&qp->sq, qp->sq.ring.end - 1);

	return last->length >= BULK_LENGTH && last->opcode <= ROI_OP_WRITE &&
	       qp->sq.ring.end - qp->sq.ring.first >= BULK_DEPTH;
}

/* A program that streams long messages is in its posts nearly all the time. Its acknowledgements would
 * each wake the thread, only for it to wait for the lock. One that pauses between posts needs the
 * thread, to serve its peer meanwhile. */
NEVER_INLINE void send_bulk(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	bool streams = clock_now() - qp->out.bulk_posted_at < BULK_GAP;

	send_posted(qp);
	if (streams && source->link && cq_polls(qp->send_cq, source) &&
	    (!qp->receive_cq || cq_polls(qp->receive_cq, source)))
		progress_poll_in_post(source);
	qp->out.bulk_posted_at = clock_now();
}

void transmit_posted(struct qp *qp)
{
	if (UNLIKELY(!qp->progress.link))
		transmit_unlinked(qp);
	else if (UNLIKELY(is_bulk(qp)))
		send_bulk(qp);
	else
		send_posted(qp);
}

void transmit_responses(struct qp *qp)
{
	if (qp->progress.link->mid_segment || qp->out.offset || qp->progress.output_broken)
		return;
	qp->out.segment_is_response = true;

	enum step step = responder_step(qp, 0);

	qp->progress.blocked = step == STEP_BLOCKED;
	if (step == STEP_REFUSED)
		qp_enter_error(qp, ROI_WC_FLUSHED);
}

bool transmit_is_due(struct qp *qp)
{
	return qp->out.unflushed || qp->out.must_rewind || ring_count(&qp->responses) || owes_rnr(qp) ||
	       qp->in.rejected || requester_next(qp);
}

static void send_terminate(struct qp *qp)
{
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_TERMINATE, .queue = QUEUE_TERMINATE, .msn = 1};
	uint8_t body[TERMINATE_MAX_SIZE];

	segmenter_send_whole(qp, header, body, (uint32_t)terminate_encode(body, &qp->terminate),
			     LINK_SEND_FORCE);
}

void transmit_last_words(struct qp *qp, bool goodbye)
{
	const struct link *link = qp->progress.link;

	if (qp->progress.output_broken)
		return;
	transmit_deferred(qp);
	if (link->mid_segment && !qp->out.abandoned)
		continue_segment(qp, LINK_SEND_FORCE);
	if (link->mid_segment || qp->attr.type == ROI_QP_DDP)
		return;
	if (qp->terminate.term != TERM_NONE)
		send_terminate(qp);
	else if (link->extended && (goodbye || ack_is_owed(qp)))
		send_control(qp, goodbye ? CONTROL_GOODBYE : CONTROL_ACK, 0, LINK_SEND_FORCE);
}
