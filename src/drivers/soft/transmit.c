#include "drivers/soft/transmit.h"

#include "base/clock.h"
#include "drivers/soft/ack.h"
#include "drivers/soft/burst.h"
#include "drivers/soft/failure.h"
#include "drivers/soft/inject.h"
#include "drivers/soft/linkage.h"
#include "drivers/soft/requester.h"
#include "drivers/soft/responder.h"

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

static bool owes_notice(const struct qp *qp)
{
	return qp->in.starved && qp->in.discarding && (qp->in.owes_not_ready || qp->in.receive_posted);
}

/* Tells the peer that there is no receive, and later that there is one. */
COLD static enum progress send_notice(struct qp *qp)
{
	struct inbound *in = &qp->in;

	if (!send_control(qp, in->owes_not_ready ? CONTROL_NOT_READY : CONTROL_READY,
			  qp->params.min_rnr_timer, 0))
		return PROGRESS_BLOCKED;
	in->starved = in->owes_not_ready;
	in->owes_not_ready = false;
	return PROGRESS_FINISHED;
}

static enum progress continue_segment(struct qp *qp, unsigned flags)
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
	if (!request || qp->mover.link->extended || (!out->offset && !out->response_offset))
		return !request || (out->responses_turn = !out->responses_turn);
	return out->response_offset;
}

static inline bool may_copy_directly(const struct qp *qp, const struct request *request)
{
	return request->opcode == ROI_OP_WRITE && qp->sq.completed + 1 == qp->sq.ring.end &&
	       qp->mover.link->ops->copy_direct;
}

/* False if there is nothing to do. */
static inline bool step(struct qp *qp, enum progress *progress)
{
	if (UNLIKELY(qp->mover.link->mid_segment)) {
		*progress = continue_segment(qp, 0);
		return true;
	}
	if (UNLIKELY(qp->out.must_rewind))
		requester_rewind(qp);
	if (UNLIKELY(owes_notice(qp))) {
		*progress = send_notice(qp);
		return true;
	}

	struct request *request = requester_next(qp);

	qp->out.segment_is_response = response_is_next(qp, request);
	if (qp->out.segment_is_response)
		*progress = responder_step(qp, 0);
	else if (request && !may_copy_directly(qp, request) && burst_send(qp))
		*progress = PROGRESS_FINISHED;
	else if (request)
		*progress = requester_step(qp, request, 0);
	return qp->out.segment_is_response || request;
}

/* False if the link has gone. */
static inline bool fill_link(struct qp *qp)
{
	struct mover *mover = &qp->mover;
	enum progress progress = PROGRESS_FINISHED;
	int64_t budget = BUDGET;

	while (progress != PROGRESS_BLOCKED && step(qp, &progress)) {
		if (UNLIKELY(progress == PROGRESS_REFUSED)) {
			qp_enter_error(qp, ROI_WC_FLUSHED);
			return false;
		}
		budget -= STEP_COST + (progress == PROGRESS_MORE ? mover->link->max_payload : 0);
		if (budget < 0) {
			mover->unfinished = true;
			break;
		}
	}
	mover->blocked = progress == PROGRESS_BLOCKED;
	return true;
}

static inline void flush_link(struct qp *qp)
{
	struct mover *mover = &qp->mover;
	enum link_result result = mover->link->ops->flush(mover->link);

	mover->holding = false;
	qp->out.unflushed = result != LINK_DONE;
	mover->blocked |= result == LINK_AGAIN;
	mover->output_broken |= result == LINK_BROKEN;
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
		linkage_need(qp);
}

static inline void transmit_linked(struct qp *qp, bool acknowledge, bool gather)
{
	struct mover *mover = &qp->mover;

	if (LIKELY(!mover->output_broken)) {
		if (!fill_link(qp))
			return;
		if (acknowledge && ack_is_owed(qp) && !mover->link->mid_segment)
			mover->blocked |= !send_control(qp, CONTROL_ACK, 0, 0);
		if (gather && !mover->blocked)
			mover->holding = qp->out.unflushed;
		else if (qp->out.unflushed)
			flush_link(qp);
	}
	if (UNLIKELY(mover->output_broken))
		mover->blocked = mover->holding = false;
	mover->owes_ack = ack_is_owed(qp) && !mover->output_broken;
	send_queue_retire(qp);
	if (UNLIKELY(qp->in.rejected) && !ring_count(&qp->responses))
		qp_enter_error(qp, ROI_WC_FLUSHED);
	/* Completing may have let an invalidation start. */
	if (mover->link && !mover->blocked && !mover->output_broken && requester_next(qp))
		mover->unfinished = true;
}

void transmit(struct qp *qp, bool acknowledge)
{
	if (qp->mover.link)
		transmit_linked(qp, acknowledge, false);
	else
		transmit_unlinked(qp);
}

void transmit_deferred(struct qp *qp)
{
	const struct link *link = qp->mover.link;
	struct request *request;

	if (!link || !link->in_memory || !qp->mover.holding || qp->out.must_rewind)
		return;
	/* A burst stops at a key that is not held. */
	while ((request = requester_next(qp)) && request->opcode <= ROI_OP_WRITE &&
	       request->length <= BUNDLED_LENGTH &&
	       (burst_send(qp) || requester_step(qp, request, 0) == PROGRESS_FINISHED))
		continue;
}

static inline void send_posted(struct qp *qp)
{
	struct mover *mover = &qp->mover;
	bool gather = mover->may_gather && qp->out.acked != qp->out.sequence;

	/* First, so that the rest is done while the requests travel. */
	if (LIKELY(!mover->blocked && !mover->output_broken && !qp->in.starved &&
		   !may_copy_directly(qp, send_queue_at(&qp->sq, qp->sq.sent))))
		burst_send(qp);
	qp_warm(qp);
	if (UNLIKELY(qp->in.ack.bare_at))
		ack_note_post(qp);
	if (!mover->blocked)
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
	struct mover *mover = &qp->mover;
	bool streams = clock_now() - qp->out.bulk_posted_at < BULK_GAP;

	send_posted(qp);
	if (streams && mover->link && cq_visits(qp->send_cq, mover) &&
	    (!qp->receive_cq || cq_visits(qp->receive_cq, mover)))
		mover_stand_in_for_poll(mover);
	qp->out.bulk_posted_at = clock_now();
}

void transmit_posted(struct qp *qp)
{
	if (UNLIKELY(!qp->mover.link))
		transmit_unlinked(qp);
	else if (UNLIKELY(is_bulk(qp)))
		send_bulk(qp);
	else
		send_posted(qp);
}

void transmit_responses(struct qp *qp)
{
	if (qp->mover.link->mid_segment || qp->out.offset || qp->mover.output_broken)
		return;
	qp->out.segment_is_response = true;

	enum progress progress = responder_step(qp, 0);

	qp->mover.blocked = progress == PROGRESS_BLOCKED;
	if (progress == PROGRESS_REFUSED)
		qp_enter_error(qp, ROI_WC_FLUSHED);
}

bool transmit_is_due(struct qp *qp)
{
	return qp->out.unflushed || qp->out.must_rewind || ring_count(&qp->responses) ||
	       owes_notice(qp) || qp->in.rejected || requester_next(qp);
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
	const struct link *link = qp->mover.link;

	if (qp->mover.output_broken)
		return;
	transmit_deferred(qp);
	if (link->mid_segment && !qp->out.abandoned)
		continue_segment(qp, LINK_SEND_FORCE);
	if (link->mid_segment || qp->attr.type == ROI_QP_DDP)
		return;
	if (qp->terminate.fault != FAULT_NONE)
		send_terminate(qp);
	else if (link->extended && (goodbye || ack_is_owed(qp)))
		send_control(qp, goodbye ? CONTROL_GOODBYE : CONTROL_ACK, 0, LINK_SEND_FORCE);
}
