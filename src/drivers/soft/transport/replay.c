#include "drivers/soft/transport/replay.h"

#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/requester.h"
#include "wire/rdmap.h"

/* With no progress between them. A lane is given its queue pair's patience besides. */
enum { MOST_SETBACKS = 8 };

/* Each end goes on from copies for this long, in case memory that keeps changing spoilt the CRC. */
enum { COPIED_AFTER_CORRUPTION = 1 << 30 };

/* Whoever lacked a receive finds that out again. */
static void stop(struct qp *qp, enum resumption to)
{
	if (qp->in.state != RESPONDER_TERMINATING)
		qp_set_responder(qp, RESPONDER_READY);
	receive_stop_waiting(qp);
	qp_set_requester(qp, REQUESTER_INTERRUPTED);
	qp_set_resumption(qp, to);
}

/* Of the peer's next request. */
static uint32_t placed_so_far(const struct inbound *in)
{
	return in->write_length ? in->write_length : in->has_receive ? in->send_length : 0;
}

static bool is_hopeless(struct qp *qp, enum link_result result)
{
	struct inbound *in = &qp->in;
	uint64_t now = clock_now();
	uint32_t mark = in->executed + in->answered + placed_so_far(in) + in->response_length +
			qp->out.acked + qp->out.resumed_offsets;

	if (mark != in->progress_mark || !in->setbacks ||
	    (result == LINK_INTERRUPTED && !qp_has_pending_send(qp))) {
		in->progress_mark = mark;
		in->progressed_at = now;
		in->setbacks = in->corruptions = 0;
	}
	if (in->setbacks < MOST_SETBACKS)
		in->setbacks++;
	if (result == LINK_CORRUPT)
		return ++in->corruptions == MOST_SETBACKS;
	return in->setbacks == MOST_SETBACKS &&
	       now - in->progressed_at > qp->progress.link->silence_limit_ms * MILLISECOND;
}

static void give_up(struct qp *qp, enum link_result result)
{
	struct link *link = qp->progress.link;

	if (result == LINK_INTERRUPTED) {
		link->outwaited = true;
		qp_lose_link(qp, ROI_CONNECTION_LOST,
			     "its connection keeps breaking before anything gets through");
		return;
	}
	qp_set_terminate(qp, &(struct terminate){.term = TERM_MPA_CRC});
	qp->failure.event = ROI_QP_FATAL_EVENT;
	qp_fail(qp, ROI_WC_BAD_RESPONSE_ERR,
		"a payload's CRC is wrong each time that the peer sends it");
}

void replay_interrupt(struct qp *qp, enum link_result result)
{
	qp->in.sink = SINK_NO_SEGMENT;
	if (result == LINK_CORRUPT && qp->in.resumption)
		return;
	if (is_hopeless(qp, result)) {
		give_up(qp, result);
		return;
	}
	if (result == LINK_CORRUPT) {
		log_info("queue pair %#x asks again for a payload whose CRC is wrong", qp->number);
		qp->in.found_corruption = true;
	}
	stop(qp, RESUME_DUE);
}

bool replay_discards(struct qp *qp, const struct segment *segment)
{
	unsigned opcode = segment->ulp & RDMAP_OPCODE_MASK;

	if (opcode == RDMAP_EXTENSION || opcode == RDMAP_TERMINATE)
		return false;
	if (!qp_uses_acks(qp)) {
		qp->counters.dropped += (segment->flags & SEGMENT_LAST) != 0;
		qp->in.write_length = 0;
		qp_set_responder(qp,
				 segment->flags & SEGMENT_LAST ? RESPONDER_READY : RESPONDER_DROPPING);
	} else if (!qp->in.resumption) {
		stop(qp, RESUME_DUE);
	}
	return true;
}

static void go_on(struct qp *qp)
{
	qp_set_resumption(qp, RESUMED);
	qp_set_requester(qp, REQUESTER_SENDING);
	qp->progress.unfinished = true;
}

enum step replay_send_word(struct qp *qp)
{
	struct inbound *in = &qp->in;
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
		.queue = QUEUE_CONTROL,
		.control = CONTROL_RESUME,
		.message_offset = placed_so_far(in),
		.msn = in->answered,
		.stag = in->response_length,
		.immediate = in->found_corruption,
	};

	if (!segmenter_send_whole(qp, &header, NULL, 0, 0))
		return STEP_BLOCKED;
	in->found_corruption = false;
	if (in->resumption == RESUME_DUE)
		qp_set_resumption(qp, RESUME_AWAITED);
	else
		go_on(qp);
	return STEP_FINISHED;
}

/* These two are false if the peer claims what it cannot have. */

static bool resume_requests(struct qp *qp, uint32_t placed)
{
	requester_go_back(qp);
	if (!placed || qp->sq.halted)
		return true;

	const struct request *request = send_queue_at(&qp->sq, qp->sq.sent);

	if (qp->sq.sent == qp->sq.ring.end || request->opcode > ROI_OP_WRITE ||
	    placed >= request->length)
		return false;
	qp->out.offset = placed;
	return true;
}

static bool resume_responses(struct qp *qp, uint32_t answered, uint32_t placed)
{
	const struct ring *kept = &qp->responses;

	if (answered - kept->first > qp->out.response - kept->first)
		return false;

	const struct response *response = answered != kept->end ? ring_at(kept, answered) : NULL;

	if (placed && (!response || response->is_atomic || placed >= response->read.length))
		return false;
	qp->out.response = answered;
	qp->out.response_offset = placed;
	return true;
}

/* Its `ack` has been taken, like any segment's. */
void replay_take_word(struct qp *qp, const struct segment *segment)
{
	if (!resume_requests(qp, segment->message_offset) ||
	    !resume_responses(qp, segment->msn, segment->stag)) {
		qp_reject_response(qp, TERM_RDMAP_STREAM,
				   "the peer resumed from a place that was not reached");
		return;
	}
	qp->out.resumed_offsets = segment->message_offset + segment->stag;
	if (segment->immediate && !qp->progress.link->in_memory) {
		qp->progress.link->copied_bytes = COPIED_AFTER_CORRUPTION;
		qp->progress.link->max_payload = qp->progress.link->max_copied;
	}
	if (qp->in.resumption == RESUME_AWAITED)
		go_on(qp);
	else
		stop(qp, RESUME_ANSWER_DUE);
}
