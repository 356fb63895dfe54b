#include "drivers/soft/transport/deliver.h"

#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/fast_receive.h"
#include "drivers/soft/transport/out_of_order.h"
#include "drivers/soft/transport/placement.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/replay.h"
#include "drivers/soft/transport/requester.h"
#include "drivers/soft/transport/transmit.h"
#include "wire/bundle.h"

#include <string.h>

enum {
	/* One poll's share. A poller takes less, so that the program can post receives in between. */
	SEGMENT_COST = 16 << 10,
	POLLER_BUDGET = 1 << 20,
	THREAD_BUDGET = 2 << 20,
	BYTES_OF_A_BURST = 16 << 10,
	NO_QUEUE = 0xfe,
};

/* The form of each RDMAP message: RFC 5040, 4.2, and RFC 7306, 4.2. */
static const struct form {
	bool known, is_request;
	uint8_t queue;
	uint8_t size; /* of a fixed body */
} forms[RDMAP_OPCODE_MASK + 1] = {
	[RDMAP_WRITE] = {true, true, NO_QUEUE, 0},
	[RDMAP_READ_REQUEST] = {true, true, QUEUE_READ, RDMAP_READ_REQUEST_SIZE},
	[RDMAP_READ_RESPONSE] = {true, false, NO_QUEUE, 0},
	[RDMAP_SEND] = {true, true, QUEUE_SEND, 0},
	[RDMAP_SEND_INVALIDATE] = {true, true, QUEUE_SEND, 0},
	[RDMAP_SEND_SOLICITED] = {true, true, QUEUE_SEND, 0},
	[RDMAP_SEND_SOLICITED_INVALIDATE] = {true, true, QUEUE_SEND, 0},
	[RDMAP_TERMINATE] = {true, false, QUEUE_TERMINATE, 0},
	[RDMAP_IMMEDIATE] = {true, true, QUEUE_SEND, RDMAP_IMMEDIATE_SIZE},
	[RDMAP_IMMEDIATE_SOLICITED] = {true, true, QUEUE_SEND, RDMAP_IMMEDIATE_SIZE},
	[RDMAP_ATOMIC_REQUEST] = {true, true, QUEUE_READ, RDMAP_ATOMIC_REQUEST_SIZE},
	[RDMAP_ATOMIC_RESPONSE] = {true, false, QUEUE_ATOMIC_RESPONSE, RDMAP_ATOMIC_RESPONSE_SIZE},
	[RDMAP_EXTENSION] = {true, false, QUEUE_CONTROL, 0},
};

#define MALFORMED(term, ...) (qp_reject(qp, term, ROI_WC_FLUSHED, __VA_ARGS__), false)

/* RFC 5041, 7.1. Between roi ends the link keeps order, and MSNs say nothing more. */
static inline bool check_queue(struct qp *qp, const struct segment *segment)
{
	bool extended = qp->progress.link->extended;

	if (segment->flags & SEGMENT_TAGGED)
		return true;
	if (UNLIKELY(segment->queue > (extended ? QUEUE_CONTROL : DDP_QUEUES - 1)))
		return MALFORMED(TERM_UNTAGGED_QUEUE, "the peer sent to a queue that does not exist");
	if (!extended && segment->msn != qp->in.msn[segment->queue] &&
	    (segment->queue != QUEUE_TERMINATE || qp->attr.type == ROI_QP_DDP))
		return MALFORMED(TERM_UNTAGGED_MSN,
				 "the peer sent message %u on queue %u, where %u was due", segment->msn,
				 segment->queue, qp->in.msn[segment->queue]);
	return true;
}

/* RFC 5040, 7.2. */
static inline bool check_form(struct qp *qp, const struct segment *segment, const struct form *form)
{
	unsigned opcode = segment->ulp & RDMAP_OPCODE_MASK;

	if (UNLIKELY((segment->ulp & RDMAP_VERSION_MASK) != RDMAP_VERSION_1))
		return MALFORMED(TERM_RDMAP_VERSION, "the peer sent RDMAP version %u",
				 segment->ulp >> 6);
	if (UNLIKELY(!form->known ||
		     form->queue != (segment->flags & SEGMENT_TAGGED ? NO_QUEUE : segment->queue)))
		return MALFORMED(TERM_RDMAP_OPCODE, "the peer sent opcode %#x where it has no meaning",
				 opcode);
	if (!form->size)
		return true;
	if (segment->message_offset)
		return MALFORMED(TERM_UNTAGGED_OFFSET, "the peer sent opcode %#x at offset %u", opcode,
				 segment->message_offset);
	if (segment->length != form->size || !(segment->flags & SEGMENT_LAST) ||
	    !qp->in.arrival.payload)
		return MALFORMED(segment->length > form->size ? TERM_UNTAGGED_TOO_LONG
							      : TERM_RDMAP_UNSPECIFIED,
				 "the peer sent opcode %#x with a first segment of %u bytes, where one "
				 "of %u is due",
				 opcode, segment->length, form->size);
	return true;
}

/* Unknown messages are skipped, so that later releases can add some. */
static void take_control(struct qp *qp, const struct segment *segment)
{
	if (segment->control == CONTROL_GOODBYE)
		qp_lose_link(qp, ROI_OK, "the peer has disconnected");
	else if (segment->control == CONTROL_ESTABLISHED && qp->progress.link->host)
		qp_note_established(qp);
	else if (segment->control == CONTROL_RESUME && qp->progress.link->host && qp_uses_acks(qp))
		replay_take_word(qp, segment);
	else if (qp->in.resumption)
		return;
	else if (segment->control == CONTROL_NOT_READY && qp_uses_acks(qp))
		requester_take_rnr(qp, segment);
	else if (segment->control == CONTROL_READY)
		requester_take_ready(qp);
}

/* A replay ends discarding, and so does the end of an unreliable message. */
static inline bool is_discarded(struct qp *qp, const struct segment *segment)
{
	enum responder_state state = qp->in.state;

	if (LIKELY(state <= RESPONDER_PAUSED) || state == RESPONDER_TERMINATING)
		return state == RESPONDER_TERMINATING;
	if (segment->flags & (SEGMENT_REPLAY | (state == RESPONDER_DROPPING ? SEGMENT_LAST : 0)))
		qp_set_responder(qp, RESPONDER_READY);
	return !(segment->flags & SEGMENT_REPLAY);
}

/* False if it must wait for a receive. */
static bool take_fixed(struct qp *qp, const struct segment *segment, const struct form *form)
{
	uint8_t body[RDMAP_ATOMIC_REQUEST_SIZE];

	memcpy(body, qp->in.arrival.payload, form->size);
	switch (segment->ulp & RDMAP_OPCODE_MASK) {
	case RDMAP_READ_REQUEST:
		responder_take_read(qp, segment, body);
		break;
	case RDMAP_ATOMIC_REQUEST:
		responder_take_atomic(qp, segment, body);
		break;
	case RDMAP_ATOMIC_RESPONSE:
		qp->in.msn[QUEUE_ATOMIC_RESPONSE]++;
		requester_take_atomic_response(qp, body);
		break;
	default:
		return responder_take_immediate(qp, segment, body);
	}
	return true;
}

static inline enum sink admit(struct qp *qp, const struct segment *segment)
{
	unsigned opcode = segment->ulp & RDMAP_OPCODE_MASK;
	const struct form *form = &forms[opcode];

	if (!check_queue(qp, segment))
		return SINK_DISCARD;
	if (UNLIKELY(qp->attr.type == ROI_QP_DDP))
		return segment->flags & SEGMENT_TAGGED ? responder_admit_write(qp, segment)
						       : responder_admit_send(qp, segment);
	if (!check_form(qp, segment, form) ||
	    (UNLIKELY(qp->in.resumption || qp->in.is_deaf) && replay_discards(qp, segment)) ||
	    (form->is_request && is_discarded(qp, segment)))
		return SINK_DISCARD;
	if (form->size)
		return take_fixed(qp, segment, form) ? SINK_DISCARD : SINK_UNDECIDED;
	switch (opcode) {
	case RDMAP_WRITE:
		return responder_admit_write(qp, segment);
	case RDMAP_READ_RESPONSE:
		return requester_admit_read_response(qp, segment);
	case RDMAP_EXTENSION:
		take_control(qp, segment);
		return SINK_DISCARD;
	case RDMAP_TERMINATE:
		qp_take_terminate(qp, qp->in.arrival.payload,
				  qp->in.arrival.payload ? segment->length : 0);
		return SINK_DISCARD;
	default:
		return responder_admit_send(qp, segment);
	}
}

static inline enum link_result place_send(struct qp *qp, const struct segment *segment)
{
	struct key_scope scope;
	struct buffer_list list = receive_buffers(qp, &scope);
	enum refusal refusal;
	enum link_result result = place_payload(qp, &list, segment->message_offset, &refusal);

	if (UNLIKELY(refusal)) {
		qp->in.sink = SINK_DISCARD;
		responder_refuse_receive(qp, &list);
	} else if (result == LINK_DONE) {
		responder_placed_send(qp, segment);
	}
	return result;
}

static inline enum link_result place_write(struct qp *qp, const struct segment *segment)
{
	roi_sge sge = {segment->tagged_offset, segment->length, segment->stag};
	struct buffer_list list = {&sge, 1, ROI_ACCESS_REMOTE_WRITE, &qp->scope};
	enum refusal refusal;
	enum link_result result = place_payload(qp, &list, 0, &refusal);

	if (UNLIKELY(refusal)) {
		qp->in.sink = SINK_DISCARD;
		responder_refuse_write(qp, segment, refusal);
	} else if (result == LINK_DONE) {
		responder_placed_write(qp, segment);
	}
	return result;
}

static enum link_result place_read_response(struct qp *qp, const struct segment *segment)
{
	struct buffer_list list = requester_read_sink(qp);
	enum refusal refusal;
	enum link_result result = place_payload(qp, &list, qp->in.response_length, &refusal);

	if (UNLIKELY(refusal))
		qp_fail_sink(qp, &list);
	else if (result == LINK_DONE)
		requester_placed_read_response(qp, segment);
	return result;
}

static inline enum link_result place(struct qp *qp, const struct segment *segment)
{
	enum refusal unused;

	switch (qp->in.sink) {
	case SINK_RECEIVE:
		return place_send(qp, segment);
	case SINK_WRITE:
		return place_write(qp, segment);
	case SINK_READ:
		return place_read_response(qp, segment);
	default:
		return place_payload(qp, NULL, 0, &unused);
	}
}

NEVER_INLINE enum link_result admit_and_place(struct qp *qp)
{
	struct inbound *in = &qp->in;

	if (in->sink == SINK_UNDECIDED) {
		in->sink = admit(qp, &in->arrival.segment);
		qp->progress.input_paused = in->sink == SINK_UNDECIDED;
		if (qp->progress.input_paused || qp_has_failed(qp))
			return LINK_AGAIN;
	}

	enum link_result result = place(qp, &in->arrival.segment);

	if (result == LINK_DONE)
		in->sink = SINK_NO_SEGMENT;
	return result;
}

/* Between roi ends a whole segment never has to wait, so nothing of a bundle is left over. */
NEVER_INLINE void unbundle(struct qp *qp)
{
	struct arrival *arrival = &qp->in.arrival;
	const uint8_t *at = arrival->payload, *end = at + arrival->segment.length;
	bool is_open = fast_receive_is_open(qp);

	while (at != end) {
		struct segment segment;
		const uint8_t *payload = bundle_take(&at, end, &segment);

		if (UNLIKELY(!payload)) {
			qp_reject(qp, TERM_RDMAP_STREAM, ROI_WC_FLUSHED,
				  "the peer sent a bundle that ends inside a request");
			return;
		}
		qp->progress.host->segments++;
		if (LIKELY(is_open && fast_receive(qp, &segment, payload)))
			continue;
		arrival->segment = segment;
		arrival->payload = payload;
		qp->in.sink = SINK_UNDECIDED;
		admit_and_place(qp);
		if (qp_has_failed(qp))
			return;
		is_open = fast_receive_is_open(qp);
	}
}

/* Starts on a segment that the link has just given. */
static inline enum link_result take_new(struct qp *qp)
{
	const struct progress_source *source = &qp->progress;
	struct inbound *in = &qp->in;
	const struct segment *segment = &in->arrival.segment;

	if (segment->ack != qp->out.acked && qp_uses_acks(qp)) {
		requester_take_ack(qp, segment->ack);
		if (qp_has_failed(qp))
			return LINK_AGAIN;
	}
	in->placed = 0;
	/* A lone Write that woke the thread goes the long way, where it earns a grant. */
	if (in->arrival.payload && (!source->host->on_thread || source->host->spin_until) &&
	    fast_receive_is_open(qp) && fast_receive(qp, segment, in->arrival.payload))
		return LINK_DONE;
	if (is_bundle(segment) && source->link->in_memory) {
		unbundle(qp);
		return LINK_DONE;
	}
	in->sink = SINK_UNDECIDED;
	return admit_and_place(qp);
}

static inline enum link_result receive(struct qp *qp)
{
	return qp->progress.link->ops->receive(qp->progress.link, &qp->in.arrival);
}

/* In memory, looking for the next segment costs a cache miss, and coming back costs nothing. So a
 * poller first gives the program a message that it was waiting for, and the thread first acknowledges.
 */
static inline bool should_look_up(const struct qp *qp, bool was_quiet)
{
	const struct progress_source *source = &qp->progress;

	return source->link->in_memory &&
	       (source->host->on_thread ? source->host->spin_until && qp->in.ack.is_urgent
					: progress_is_leased(source->host) && was_quiet);
}

/* `result` is the link's first, unless a segment was in progress. */
NEVER_INLINE bool take_segments(struct qp *qp, enum link_result result)
{
	struct progress_source *source = &qp->progress;
	struct inbound *in = &qp->in;
	int64_t budget = source->host->on_thread ? THREAD_BUDGET : POLLER_BUDGET;
	uint32_t placed = in->sink ? in->placed : 0;
	bool moved = false, was_quiet = source->host->was_quiet;

	source->host->was_quiet = false;
	for (; result == LINK_DONE; result = receive(qp)) {
		const struct segment *segment = &in->arrival.segment;

		result = in->sink ? admit_and_place(qp) : take_new(qp);
		if (result != LINK_DONE || qp_has_failed(qp))
			break;
		moved = true;
		if (segment->queue != QUEUE_CONTROL || is_bundle(segment))
			source->host->segments += 1 + segment->length / BYTES_OF_A_BURST;
		/* A Read is answered before later Writes can change what it asked for, if there is
		 * room. */
		if (qp_owes_response(qp)) {
			uint64_t served = qp->counters.bytes_served;

			transmit_responses(qp);
			budget -= (int64_t)(qp->counters.bytes_served - served);
		}
		budget -= SEGMENT_COST + segment->length;
		if (budget <= 0 || qp_has_failed(qp) || should_look_up(qp, was_quiet)) {
			source->unfinished = budget <= 0 || source->host->on_thread;
			return true;
		}
	}
	if (UNLIKELY(result == LINK_BROKEN) && !qp_has_failed(qp))
		qp_take_link_failure(qp);
	if (UNLIKELY(result > LINK_BROKEN) && !qp_has_failed(qp)) {
		replay_interrupt(qp, result);
		source->unfinished = true;
		return true;
	}
	if (UNLIKELY(source->link->has_early) && !qp_has_failed(qp))
		place_out_of_order(qp);
	if (in->sink && in->placed != placed) {
		source->host->segments += 1 + in->arrival.segment.length / BYTES_OF_A_BURST;
		return true;
	}
	source->host->was_quiet = !moved && !progress_is_guest(source);
	return moved;
}

bool deliver(struct qp *qp)
{
	enum link_result result = qp->in.sink ? LINK_DONE : receive(qp);

	if (result != LINK_AGAIN || UNLIKELY(qp->progress.link->has_early))
		return take_segments(qp, result);
	/* A lane sees to that itself. */
	qp->progress.was_quiet = true;
	return false;
}
