#include "link/startup.h"

#include "base/clock.h"
#include "base/settings.h"
#include "base/state.h"

#include <string.h>

#define FIRST_REDIAL_PAUSE MILLISECOND
#define LONGEST_REDIAL_PAUSE (100 * MILLISECOND)

/* Empty messages name this STag, since some adapters treat 0 specially. */
enum { IDLE_STAG = 1 };

/* An empty Read's source is never checked (RFC 5040, 5.2.1), so it can carry a mark. */
#define MARK_OFFSET UINT64_C(0x6f76657273637470) /* "oversctp" */
enum { MARK_STAG = 0x726f6921 /* "roi!" */ };

#define TO_END (TO(PHASE_FLUSH) | TO(PHASE_READY) | TO(PHASE_FAILED))

static const struct state phases[] = {
	[PHASE_DIAL] = {"dial", TO(PHASE_OPEN) | TO(PHASE_FAILED)},
	[PHASE_OPEN] = {"open", TO(PHASE_DIAL) | TO(PHASE_REQUEST) | TO(PHASE_REPLY) | TO_END},
	[PHASE_REQUEST] = {"await Request",
			   TO(PHASE_ANSWER) | TO(PHASE_RTR) | TO(PHASE_HELLO) | TO(PHASE_FAILED)},
	[PHASE_ANSWER] = {"await answer", TO(PHASE_RTR) | TO(PHASE_HELLO) | TO_END},
	[PHASE_REPLY] = {"await Reply",
			 TO(PHASE_DIAL) | TO(PHASE_RTR_RESPONSE) | TO(PHASE_HELLO) | TO_END},
	[PHASE_RTR] = {"await RTR", TO(PHASE_HELLO) | TO_END},
	[PHASE_RTR_RESPONSE] = {"await RTR response", TO(PHASE_HELLO) | TO_END},
	[PHASE_HELLO] = {"await hello", TO(PHASE_ANSWER) | TO_END},
	[PHASE_FLUSH] = {"flush", TO_END},
	[PHASE_READY] = {"ready", TO(PHASE_FAILED)},
	[PHASE_FAILED] = {"failed", 0},
};

const struct segment startup_empty_write = {.ulp = RDMAP_VERSION_1 | RDMAP_WRITE,
					    .flags = SEGMENT_TAGGED | SEGMENT_LAST,
					    .stag = IDLE_STAG};

void startup_init(struct startup *startup, const struct startup_ops *ops, struct link *link,
		  bool plain_ddp)
{
	*startup = (struct startup){.ops = ops, .link = link, .plain_ddp = plain_ddp};
	startup->extend = !plain_ddp && settings()->profile != PROFILE_IWARP;
}

void startup_initiate(struct startup *startup, const struct link_offer *offer, uint64_t patience_ns)
{
	uint64_t now = clock_now();

	startup->initiator = true;
	startup->offer = *offer;
	startup->patient_until = now + MIN(patience_ns, UINT64_MAX - now);
}

void startup_enter(struct startup *startup, enum phase phase)
{
	state_change(phases, "start-up with port", address_port(&startup->link->peer), startup->phase,
		     phase);
	startup->phase = phase;
}

enum link_step startup_outcome(const struct startup *startup)
{
	static const enum link_step outcomes[] = {[PHASE_ANSWER] = LINK_STEP_REQUESTED,
						  [PHASE_READY] = LINK_STEP_READY,
						  [PHASE_FAILED] = LINK_STEP_FAILED};

	return outcomes[startup_phase(startup)];
}

uint64_t startup_next_pause(struct startup *startup)
{
	uint64_t now = clock_now();

	if (now >= startup->patient_until)
		return 0;
	startup->redial_pause =
		MIN(MAX(2 * startup->redial_pause, FIRST_REDIAL_PAUSE), LONGEST_REDIAL_PAUSE);
	return MIN(startup->redial_pause, startup->patient_until - now);
}

/* Messages. Each is one segment, and the first on its queue. */

static void send_message(struct startup *startup, struct segment segment, enum rdmap_opcode opcode,
			 const uint8_t *body)
{
	segment.ulp = (uint8_t)(RDMAP_VERSION_1 | opcode);
	segment.flags |= SEGMENT_LAST;
	startup->ops->send(startup->link, &segment, &(struct iovec){(void *)body, segment.length});
}

static struct segment first_on(enum ddp_queue queue, size_t length)
{
	return (struct segment){.queue = (uint8_t)queue, .msn = 1, .length = (uint32_t)length};
}

static bool is_whole(const struct segment *segment, enum rdmap_opcode opcode)
{
	return (segment->ulp & (RDMAP_VERSION_MASK | RDMAP_OPCODE_MASK)) ==
		       (RDMAP_VERSION_1 | opcode) &&
	       segment->flags & SEGMENT_LAST;
}

static bool is_first_on(const struct segment *segment, enum ddp_queue queue, enum rdmap_opcode opcode)
{
	return is_whole(segment, opcode) && !(segment->flags & SEGMENT_TAGGED) &&
	       segment->queue == queue && segment->msn == 1 && segment->message_offset == 0;
}

/* RFC 6581, 8. */
void startup_abandon(struct startup *startup, roi_status status, enum term_code term,
		     const char *format, ...)
{
	struct link *link = startup->link;
	struct link_failure failure = {status, TERM_NONE, link->failure->accepted, ""};
	uint8_t body[TERMINATE_MAX_SIZE];
	size_t length = terminate_encode(body, &(struct terminate){.term = (uint16_t)term});

	FORMAT_INTO(failure.cause, format);
	if (term != TERM_NONE)
		send_message(startup, first_on(QUEUE_TERMINATE, length), RDMAP_TERMINATE, body);
	if (startup->ops->flush)
		startup->ops->flush(link);
	*link->failure = failure;
	startup_enter(startup, PHASE_FAILED);
}

void startup_abandon_broken(struct startup *startup)
{
	const struct link_failure *failure = startup->link->failure;

	startup_abandon(startup, failure->status ? failure->status : ROI_CONNECTION_LOST, failure->term,
			"during start-up with %s, %s", startup_peer(startup).text, failure->cause);
}

static bool receive_message(struct startup *startup, struct arrival *arrival)
{
	enum link_result result = startup->ops->receive(startup->link, arrival);
	struct terminate terminate;

	if (result == LINK_BROKEN)
		startup_abandon_broken(startup);
	if (result != LINK_DONE || !is_first_on(&arrival->segment, QUEUE_TERMINATE, RDMAP_TERMINATE))
		return result == LINK_DONE;
	startup_abandon(startup, ROI_CONNECTION_LOST, TERM_NONE, "%s ended the start-up: %s",
			startup_peer(startup).text,
			terminate_decode(arrival->payload, arrival->segment.length, &terminate)
				? term_text(terminate.term)
				: "no cause given");
	return false;
}

/* Ready-to-receive messages (RFC 6581, 9.2). */

static bool marks_rtr(const struct startup *startup)
{
	return startup->ops->marks_rtr && startup->extend;
}

/* The best form that the peer has named, or else our own choice. */
static uint8_t choose_rtr(const struct startup *startup)
{
	if (startup->rtr & RTR_READ && marks_rtr(startup))
		return RTR_READ;
	return startup->rtr ? startup->rtr & (uint8_t)-startup->rtr : RTR_WRITE;
}

static void send_rtr(struct startup *startup)
{
	struct read_request request = {.sink_stag = IDLE_STAG,
				       .source_stag = marks_rtr(startup) ? MARK_STAG : IDLE_STAG,
				       .source_offset = marks_rtr(startup) ? MARK_OFFSET : 0};
	uint8_t body[RDMAP_READ_REQUEST_SIZE];

	read_request_encode(body, &request);
	if (startup->rtr == RTR_WRITE)
		send_message(startup, startup_empty_write, RDMAP_WRITE, NULL);
	else if (startup->rtr == RTR_READ)
		send_message(startup, first_on(QUEUE_READ, sizeof body), RDMAP_READ_REQUEST, body);
	else if (startup->rtr == RTR_SEND)
		send_message(startup, first_on(QUEUE_SEND, 0), RDMAP_SEND, NULL);
	startup->link->msns_sent[QUEUE_READ] = startup->rtr == RTR_READ;
	startup->link->msns_sent[QUEUE_SEND] = startup->rtr == RTR_SEND;
}

/* Which form it is, or 0. For a Read it fills in `request`. */
static uint8_t rtr_form(const struct arrival *arrival, struct read_request *request)
{
	const struct segment *segment = &arrival->segment;

	if (is_first_on(segment, QUEUE_READ, RDMAP_READ_REQUEST) &&
	    segment->length == RDMAP_READ_REQUEST_SIZE) {
		read_request_decode(arrival->payload, request);
		return request->length ? 0 : RTR_READ;
	}
	if (segment->length)
		return 0;
	if (is_first_on(segment, QUEUE_SEND, RDMAP_SEND))
		return RTR_SEND;
	return segment->flags & SEGMENT_TAGGED && is_whole(segment, RDMAP_WRITE) ? RTR_WRITE : 0;
}

bool startup_await_rtr(struct startup *startup, bool *marked)
{
	struct read_request request = {0};
	struct arrival arrival;

	if (!receive_message(startup, &arrival))
		return false;
	startup->rtr &= rtr_form(&arrival, &request);
	*marked = marks_rtr(startup) && request.source_stag == MARK_STAG &&
		  request.source_offset == MARK_OFFSET;
	if (startup->rtr == RTR_READ && !*marked)
		send_message(startup,
			     (struct segment){.flags = SEGMENT_TAGGED,
					      .stag = request.sink_stag,
					      .tagged_offset = request.sink_offset},
			     RDMAP_READ_RESPONSE, NULL);
	startup->link->msns_received[QUEUE_READ] = startup->rtr == RTR_READ && !*marked;
	startup->link->msns_received[QUEUE_SEND] = startup->rtr == RTR_SEND;
	if (!startup->rtr)
		startup_abandon(startup, ROI_PROTOCOL_ERROR, TERM_MPA_NO_RTR,
				"%s did not open with the agreed ready-to-receive message",
				startup_peer(startup).text);
	return startup->rtr != 0;
}

/* The Request and the Reply, which negotiate the depths (RFC 6581, 9.1). */

struct mpa_frame startup_compose_request(const struct startup *startup)
{
	return (struct mpa_frame){.peer_to_peer = !startup->plain_ddp,
				  .rtr = startup->plain_ddp ? 0 : RTR_ANY,
				  .ird = startup->offer.ird,
				  .ord = startup->offer.ord,
				  .private_length = startup->offer.private_length,
				  .private_data = startup->offer.private_data};
}

void startup_take_offer(struct startup *startup, const struct mpa_frame *frame, bool enhanced)
{
	struct link_offer *offer = startup->link->peer_offer;

	startup->peer_to_peer = frame->peer_to_peer;
	startup->rtr = frame->rtr;
	offer->has_depths = enhanced;
	offer->ird = frame->ird;
	offer->ord = frame->ord;
	offer->rnr_retry = HELLO_RNR_FOREVER;
	offer->private_length = frame->private_length;
	memcpy(offer->private_data, frame->private_data, frame->private_length);
}

struct mpa_frame startup_compose_reply(struct startup *startup, const struct link_offer *ours)
{
	const struct link_offer *request = startup->link->peer_offer;
	uint8_t rtr = startup->peer_to_peer ? choose_rtr(startup) : 0;
	struct mpa_frame reply = {
		.peer_to_peer = startup->peer_to_peer,
		.rtr = rtr,
		.ird = rtr == RTR_READ && !ours->ird ? 1 : ours->ird,
		.ord = request->has_depths ? MIN(ours->ord, request->ird) : ours->ord,
		.private_length = ours->private_length,
		.private_data = ours->private_data,
	};

	startup->offer = *ours;
	startup->rtr |= rtr;
	startup->link->ird = reply.ird;
	startup->link->ord = reply.ord;
	if (request->ord == MPA_DEPTH_UNSTATED)
		reply.ird = MPA_DEPTH_UNSTATED;
	if (request->ird == MPA_DEPTH_UNSTATED)
		reply.ord = MPA_DEPTH_UNSTATED;
	return reply;
}

bool startup_take_acceptance(struct startup *startup)
{
	struct link *link = startup->link;
	const struct link_offer *ours = &startup->offer, *theirs = link->peer_offer;
	uint16_t wanted = theirs->has_depths && theirs->ord != MPA_DEPTH_UNSTATED ? theirs->ord : 0;
	bool wants_rtr = startup->peer_to_peer && !startup->plain_ddp;

	link->ird = MAX(ours->ird, wanted);
	link->ord = theirs->has_depths ? MIN(ours->ord, theirs->ird) : ours->ord;
	if (wanted > LINK_MAX_READ_DEPTH) {
		startup_abandon(startup, ROI_LIMIT, TERM_MPA_IRD,
				"%s wants to have %u Reads pending at once; the most is %d",
				startup_peer(startup).text, wanted, LINK_MAX_READ_DEPTH);
	} else if (wants_rtr && !startup->rtr) {
		startup_abandon(startup, ROI_PROTOCOL_ERROR, TERM_MPA_NO_RTR,
				"%s takes no form of ready-to-receive message",
				startup_peer(startup).text);
	} else {
		link->failure->accepted = true;
		startup->rtr = wants_rtr ? choose_rtr(startup) : 0;
		send_rtr(startup);
	}
	return startup->phase != PHASE_FAILED;
}

/* Hellos. */

void startup_refuse_first_release(struct startup *startup)
{
	startup->link->failure->accepted = false;
	startup_abandon(
		startup, ROI_PROTOCOL_ERROR, TERM_NONE,
		"%s runs roi 0.1.0, with version 1 of the wire, and this is roi %s, with version %d: "
		"upgrade all hosts together",
		startup_peer(startup).text, ROI_VERSION, HELLO_VERSION);
}

void startup_send_hello(struct startup *startup, struct hello hello)
{
	uint8_t body[HELLO_MAX_SIZE];

	offer_to_hello(&startup->offer, &hello);
	send_message(startup, first_on(QUEUE_CONTROL, hello_encode(body, &hello)), RDMAP_EXTENSION,
		     body);
}

bool startup_is_hello(const struct segment *segment)
{
	return is_first_on(segment, QUEUE_CONTROL, RDMAP_EXTENSION);
}

bool startup_await_hello(struct startup *startup, bool has_sent_own, struct hello *hello)
{
	struct arrival arrival;

	if (!receive_message(startup, &arrival))
		return false;
	/* The end that speaks last names a version that both ends know. */
	if (!startup_is_hello(&arrival.segment) ||
	    !hello_decode(arrival.payload, arrival.segment.length, hello) ||
	    (has_sent_own && hello->version > HELLO_VERSION)) {
		startup_abandon(startup, ROI_PROTOCOL_ERROR, TERM_RDMAP_OPCODE,
				"%s claimed to be roi, but sent no valid hello",
				startup_peer(startup).text);
		return false;
	}
	if (hello->version < HELLO_VERSION) {
		startup_refuse_first_release(startup);
		return false;
	}
	offer_from_hello(startup->link->peer_offer, hello);
	return true;
}
