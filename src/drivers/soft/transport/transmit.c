#include "drivers/soft/transport/transmit.h"

#include "drivers/soft/progress/guest.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/ack.h"
#include "drivers/soft/transport/fast_send.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/replay.h"
#include "drivers/soft/transport/requester.h"
#include "drivers/soft/transport/responder.h"

/* One call's share, so that a long message does not keep the lock, the lane or the thread to itself. */
enum { STEP_COST = 4096, BUDGET = 4 << 20, BUDGET_AMONG_OTHERS = 1 << 20 };

enum { BULK_LENGTH = 32 << 10, BULK_DEPTH = 2 };

static bool send_control(struct qp *qp, enum control_message control, uint64_t value, unsigned flags)
{
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
		.queue = QUEUE_CONTROL,
		.control = (uint8_t)control,
		.immediate = value,
	};

	return segmenter_send_whole(qp, &header, NULL, 0, flags);
}

static bool owes_rnr(const struct qp *qp)
{
	return qp->in.state == RESPONDER_RNR_DUE ||
	       (qp->in.state == RESPONDER_RNR && qp->in.receive_posted);
}

/* Tells the peer that there is no receive, and later that there is one. */
COLD static enum step send_rnr(struct qp *qp)
{
	bool is_ready = qp->in.state == RESPONDER_RNR;

	if (!send_control(qp, is_ready ? CONTROL_READY : CONTROL_NOT_READY, qp->params.min_rnr_timer,
			  0))
		return STEP_BLOCKED;
	qp_set_responder(qp, is_ready ? RESPONDER_AWAITING_REPLAY : RESPONDER_RNR);
	return STEP_FINISHED;
}

/* Responses and requests take turns: by the segment between roi ends, and by the message toward others,
 * since they may not take two tagged messages at once. */
static inline bool response_is_next(struct qp *qp, const struct request *request)
{
	const struct outbound *out = &qp->out;

	if (!qp_owes_response(qp))
		return false;
	if (!request || qp->progress.link->extended || (!out->offset && !out->response_offset))
		return !request || !out->segment_is_response;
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
	if (UNLIKELY(qp->in.resumption)) {
		if (!replay_owes_word(qp))
			return false;
		*step = replay_send_word(qp);
		return true;
	}
	if (UNLIKELY(qp_must_rewind(qp)))
		requester_rewind(qp);
	if (UNLIKELY(owes_rnr(qp))) {
		*step = send_rnr(qp);
		return true;
	}

	struct request *request = requester_next(qp);

	qp->out.segment_is_response = response_is_next(qp, request);
	if (qp->out.segment_is_response)
		*step = responder_step(qp);
	else if (request && !may_copy_directly(qp, request) && fast_send(qp))
		*step = STEP_FINISHED;
	else if (request)
		*step = requester_step(qp, request);
	return qp->out.segment_is_response || request;
}

/* False if the link has no room. */
static inline bool fill_link(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	enum step step = STEP_FINISHED;
	int64_t budget = progress_has_neighbours(source) ? BUDGET_AMONG_OTHERS : BUDGET;

	for (uint32_t given = qp->out.given; step != STEP_BLOCKED && take_step(qp, &step);
	     given = qp->out.given) {
		if (UNLIKELY(step == STEP_REFUSED)) {
			qp_fail_quietly(qp, ROI_WC_FLUSHED);
			break;
		}
		budget -= STEP_COST + (qp->out.given - given);
		if (budget < 0) {
			source->unfinished = true;
			break;
		}
	}
	return step != STEP_BLOCKED;
}

/* False if the link has no room. */
static inline bool flush_link(struct qp *qp)
{
	struct link *link = qp->progress.link;
	enum link_result result = link->ops->flush(link);

	qp->out.unflushed = result != LINK_DONE;
	if (UNLIKELY(result == LINK_BROKEN))
		progress_set_output(&qp->progress, OUTPUT_BROKEN);
	/* With no acknowledgements, a request is complete once the transport has it: RFC 5040, 5.5. */
	if (result == LINK_DONE && !qp_uses_acks(qp))
		qp->out.acked = qp->out.sequence;
	return result != LINK_AGAIN;
}

static void transmit_unlinked(struct qp *qp)
{
	struct request *request;

	while (!qp->out.reads && (request = requester_next(qp)) &&
	       (request_is_local(request) || request->status || (request->injection & INJECTED_DROP))) {
		requester_step(qp, request);
		send_queue_retire(qp);
	}
	if (send_queue_next(qp))
		qp_need_link(qp);
}

static inline void transmit_linked(struct qp *qp, bool acknowledge, bool gather)
{
	struct progress_source *source = &qp->progress;

	if (LIKELY(source->output != OUTPUT_BROKEN)) {
		bool has_room = fill_link(qp);

		if (qp_has_failed(qp))
			return;
		if (acknowledge && ack_is_owed(qp))
			has_room &= send_control(qp, CONTROL_ACK, 0, 0);
		if (qp->out.unflushed && !(gather && has_room))
			has_room &= flush_link(qp);
		progress_set_output(source, !has_room		? OUTPUT_BLOCKED
					    : qp->out.unflushed ? OUTPUT_GATHERING
								: OUTPUT_IDLE);
	}
	source->owes_ack = ack_is_owed(qp) && source->output != OUTPUT_BROKEN;
	send_queue_retire(qp);
	if (UNLIKELY(qp->in.state == RESPONDER_TERMINATING) && !qp_owes_response(qp) &&
	    !qp->in.resumption)
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
	/* Completing may have let an invalidation start. */
	if (source->output < OUTPUT_BLOCKED && requester_next(qp))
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

	if (!link || !link->in_memory || qp->progress.output != OUTPUT_GATHERING || qp_must_rewind(qp))
		return;
	/* The fast path stops at a region that is not cached. */
	while ((request = requester_next(qp)) && request->opcode <= ROI_OP_WRITE &&
	       request->length <= BUNDLED_LENGTH &&
	       (fast_send(qp) || requester_step(qp, request) == STEP_FINISHED))
		continue;
}

static inline void send_posted(struct qp *qp)
{
	struct progress_source *source = &qp->progress;
	bool gather = progress_gathers(source, qp->out.acked != qp->out.sequence);

	/* First, so that the rest is done while the requests travel. The post that began a gathering
	 * has done it. */
	if (LIKELY(source->output < OUTPUT_BLOCKED && !qp_lacks_receive(qp) &&
		   !may_copy_directly(qp, send_queue_at(&qp->sq, qp->sq.sent))) &&
	    fast_send(qp) && gather && source->output == OUTPUT_GATHERING &&
	    qp->sq.sent == qp->sq.ring.end)
		return;
	qp_activate(qp);
	if (UNLIKELY(qp->in.ack.ride.bare_at))
		ride_note_post(&qp->in.ack.ride, clock_now());
	if (source->output != OUTPUT_BLOCKED)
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
	if (streams && cq_polls(qp->send_cq, source->host) &&
	    (!qp->receive_cq || cq_polls(qp->receive_cq, source->host)))
		progress_poll_in_post(source->host);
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
	if (qp->in.resumption || qp->out.offset || qp->progress.output >= OUTPUT_BLOCKED)
		return;
	qp->out.segment_is_response = true;

	enum step step = responder_step(qp);

	if (step == STEP_BLOCKED)
		progress_set_output(&qp->progress, OUTPUT_BLOCKED);
	if (step == STEP_REFUSED)
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
}

bool transmit_is_due(struct qp *qp)
{
	return qp->out.unflushed || qp_must_rewind(qp) || qp_owes_response(qp) ||
	       replay_owes_word(qp) || owes_rnr(qp) || qp->in.state == RESPONDER_TERMINATING ||
	       requester_next(qp);
}

static void send_terminate(struct qp *qp)
{
	struct terminate terminate = qp_terminate(qp);
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_TERMINATE, .queue = QUEUE_TERMINATE, .msn = 1};
	uint8_t body[TERMINATE_MAX_SIZE];

	segmenter_send_whole(qp, &header, body, (uint32_t)terminate_encode(body, &terminate),
			     LINK_SEND_FORCE);
}

void transmit_last_words(struct qp *qp, bool goodbye)
{
	const struct link *link = qp->progress.link;

	if (qp->progress.output == OUTPUT_BROKEN)
		return;
	transmit_deferred(qp);
	if (qp->attr.type == ROI_QP_DDP)
		return;
	if (qp->failure.term != TERM_NONE)
		send_terminate(qp);
	else if (link->extended && (goodbye || ack_is_owed(qp)))
		send_control(qp, goodbye ? CONTROL_GOODBYE : CONTROL_ACK, 0, LINK_SEND_FORCE);
}
