/* Session start-up: Initiate and its answer (RFC 5043, 6.2 to 6.4), and redialling. */
#include "link/sctp/sctp.h"
#include "wire/ddp.h"

#include <stdlib.h>
#include <string.h>

static void send_message(struct link *link, const struct segment *segment, const struct iovec *payload)
{
	segments_put(session_of(link), segment, payload);
}

static enum link_result receive_message(struct link *link, struct arrival *arrival)
{
	return segments_next(session_of(link), arrival);
}

const struct startup_ops start_ops = {
	.send = send_message, .receive = receive_message, .marks_rtr = true};

/* Initiate, Accept and Reject. They have the parts of an MPA frame that are not about framing. */

static void send_offer(struct session *session, enum function function, const struct mpa_frame *frame)
{
	uint8_t data[LINK_MAX_PRIVATE_DATA];
	size_t word = session->enhanced ? MPA_ENHANCED_SIZE : 0;

	if (word)
		mpa_put_enhanced_word(data, frame);
	if (frame->private_length)
		memcpy(data + word, frame->private_data, frame->private_length);
	session_send_control(session, (uint16_t)(function + (word ? FUNCTION_ENHANCED : 0)), data,
			     word + frame->private_length);
}

static bool fits(const struct session *session, const struct link_offer *offer)
{
	return offer->private_length <=
	       LINK_MAX_PRIVATE_DATA - (session->enhanced ? MPA_ENHANCED_SIZE : 0);
}

/* Gives the next chunk's function without the enhancement, or 0 if it is malformed. */
static uint16_t take_offer(struct session *session)
{
	struct chunk *chunk = reorder_pop(&session->in);
	uint16_t function = chunk_function(chunk);
	bool enhanced = function > FUNCTION_TERMINATE;
	struct mpa_frame frame = {.private_data = chunk->bytes + CONTROL_HEADER,
				  .private_length = (uint16_t)(chunk->length - CONTROL_HEADER)};

	if (!function || function > FUNCTION_REJECT + FUNCTION_ENHANCED ||
	    frame.private_length > LINK_MAX_PRIVATE_DATA ||
	    (enhanced && frame.private_length < MPA_ENHANCED_SIZE)) {
		chunk_free(chunk);
		return 0;
	}
	if (enhanced)
		mpa_take_enhanced_word(&frame);
	startup_take_offer(session->startup, &frame, enhanced);
	chunk_free(chunk);
	return (uint16_t)(enhanced ? function - FUNCTION_ENHANCED : function);
}

/* Hellos. The responder's comes first. */

static uint32_t chunk_size(const struct session *session)
{
	return session->association ? backend->fragment_size(session->association->channel) : 0;
}

/* A host drops a packet that is too long for its own MTU, and tells nobody. SCTP has nothing like TCP's
 * MSS option to prevent that. */
static void fit_to_peer(struct session *session, uint32_t size)
{
	uint32_t fitting = MAX(size, (uint32_t)SSN_SIZE + SMALLEST_SEGMENT);

	if (size && fitting < chunk_size(session))
		backend->shrink_packets(session->association->channel, fitting);
}

static void send_hello(struct session *session)
{
	const struct paths *own = &session->startup->offer.paths;
	uint8_t paths[PATHS_MAX_SIZE];
	struct hello hello = {.chunk_size = (uint16_t)MIN(chunk_size(session), (uint32_t)UINT16_MAX)};

	if (own->port)
		hello.paths = (struct hello_value){paths, paths_encode(paths, own)};
	startup_send_hello(session->startup, hello);
}

static void await_hello(struct session *session)
{
	struct startup *startup = session->startup;
	struct paths paths;
	struct hello hello;

	if (!startup_await_hello(startup, !startup->initiator, &hello))
		return;
	if (startup->offer.paths.port && hello.paths.bytes && backend->add_paths &&
	    session->association && paths_decode(hello.paths.bytes, hello.paths.length, &paths))
		backend->add_paths(session->association->channel, &paths);
	fit_to_peer(session, hello.chunk_size);
	if (startup->initiator)
		send_hello(session);
	session->link.extended = true;
	startup_enter(session->startup, PHASE_READY);
}

/* The initiator. */

/* The next attempt is on another association. */
static void redial_after(struct session *session, uint64_t pause)
{
	if (session->association)
		session->association->retired = true;
	association_leave(session);
	reorder_clear(&session->in);
	session->in.next = session->next_number = 0;
	session->unsent = 0;
	session_set_first_chunk(session, FIRST_UNSENT);
	session->peer_terminated = false;
	session->trouble = (struct link_failure){0};
	session->redial_at = session->link.deadline = clock_now() + pause;
	startup_enter(session->startup, PHASE_DIAL);
}

static void redial(struct session *session)
{
	if (clock_now() < session->redial_at)
		return;

	roi_status status = association_join(session);

	session->link.deadline = 0;
	startup_enter(session->startup, PHASE_OPEN);
	if (status)
		startup_abandon(session->startup, status, TERM_NONE, "%s", error_message());
}

static void fail_to_open(struct session *session)
{
	const struct link_failure *trouble = &session->trouble;
	uint64_t pause = trouble->status == ROI_REFUSED ? startup_next_pause(session->startup) : 0;

	if (pause || (session->joined && trouble->status == ROI_CONNECTION_LOST))
		redial_after(session, pause);
	else
		startup_abandon(session->startup, trouble->status, TERM_NONE,
				"cannot connect to %s: %s", startup_peer(session->startup).text,
				trouble->cause);
}

static void initiate(struct session *session)
{
	const struct association *association = session->association;
	struct mpa_frame request = startup_compose_request(session->startup);

	if (!association) {
		fail_to_open(session);
	} else if (!fits(session, &session->startup->offer)) {
		startup_abandon(session->startup, ROI_LIMIT, TERM_NONE, "too much private data");
	} else if (association->state == ASSOCIATION_UP &&
		   session->stream >= association->stream_count) {
		redial_after(session, 0);
	} else if (association->state == ASSOCIATION_UP) {
		session->link.local = association->channel->local;
		startup_enter(session->startup, PHASE_REPLY);
		send_offer(session, FUNCTION_INITIATE, &request);
	}
}

/* The listener may have closed since the association came up, or may not know the enhancement. */
static void take_termination(struct session *session)
{
	if (!session->joined && (!session->enhanced || session->startup->offer.knows_peer_is_roi)) {
		session_set_state(session, SESSION_TERMINATED);
		startup_abandon(session->startup, ROI_CONNECTION_LOST, TERM_NONE,
				"%s ended the session without answering",
				startup_peer(session->startup).text);
		return;
	}
	session->enhanced &= session->joined;
	redial_after(session, 0);
}

static void await_reply(struct session *session)
{
	if (!reorder_at(&session->in, 0)) {
		if (session->trouble.cause[0])
			fail_to_open(session);
		return;
	}
	switch (take_offer(session)) {
	case FUNCTION_ACCEPT:
		if (startup_take_acceptance(session->startup))
			startup_enter(session->startup, session->startup->rtr == RTR_READ
								? PHASE_RTR_RESPONSE
								: PHASE_READY);
		break;
	case FUNCTION_REJECT:
		session_set_state(session, SESSION_TERMINATED);
		startup_abandon(session->startup, ROI_REJECTED, TERM_NONE, "%s rejected the connection",
				startup_peer(session->startup).text);
		break;
	case FUNCTION_TERMINATE:
		take_termination(session);
		break;
	default:
		startup_abandon(session->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s gave no valid answer to Initiate",
				startup_peer(session->startup).text);
	}
}

/* roi answers the marked Read with its hello. Any other segment shows a standard peer. */
static void await_rtr_response(struct session *session)
{
	const struct chunk *chunk = reorder_at(&session->in, 0);
	struct segment segment;

	if (!chunk && !session->trouble.cause[0])
		return;
	if (!chunk || chunk->protocol != PROTOCOL_SEGMENT ||
	    (session->startup->extend &&
	     ddp_decode(chunk->bytes + SSN_SIZE, chunk->length - SSN_SIZE, &segment) == TERM_NONE &&
	     startup_is_hello(&segment))) {
		session->link.msns_sent[QUEUE_READ] = 0;
		startup_enter(session->startup, PHASE_HELLO);
		return;
	}
	session->rtr_response_due = true;
	startup_enter(session->startup, PHASE_READY);
}

/* The responder. */

static void await_request(struct session *session)
{
	if (reorder_at(&session->in, 0) && take_offer(session) == FUNCTION_INITIATE) {
		session->enhanced = session->link.peer_offer->has_depths;
		startup_enter(session->startup, PHASE_ANSWER);
	} else {
		startup_abandon(session->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s sent a malformed Initiate", startup_peer(session->startup).text);
	}
}

static void watch_requester(struct session *session)
{
	if (session->peer_terminated || session->trouble.cause[0])
		startup_abandon(session->startup, ROI_CONNECTION_LOST, TERM_NONE,
				"the connection with %s ended before its request was answered",
				startup_peer(session->startup).text);
	else if (session->in.span)
		startup_abandon(session->startup, ROI_PROTOCOL_ERROR, TERM_NONE,
				"%s sent data before our answer", startup_peer(session->startup).text);
}

static void answer(struct session *session, const struct link_offer *offer, bool accept)
{
	struct mpa_frame reply = startup_compose_reply(session->startup, offer);

	send_offer(session, accept ? FUNCTION_ACCEPT : FUNCTION_REJECT, &reply);
	if (accept) {
		startup_enter(session->startup, reply.peer_to_peer ? PHASE_RTR : PHASE_READY);
		/* The next step may need nothing from the peer. */
		session_wake(session);
	} else {
		session_set_state(session, SESSION_TERMINATED);
		startup_abandon(session->startup, ROI_REJECTED, TERM_NONE, "rejected %s",
				startup_peer(session->startup).text);
	}
}

void start_answer(struct link *link, const struct link_offer *offer, bool accept)
{
	static const struct link_offer nothing;
	struct session *session = session_enter(link);

	if (startup_phase(session->startup) == PHASE_ANSWER && offer && fits(session, offer))
		answer(session, offer, accept);
	else if (startup_phase(session->startup) == PHASE_ANSWER)
		answer(session, &nothing, false);
	sctp_unlock();
}

static void await_rtr(struct session *session)
{
	bool marked;

	if (!startup_await_rtr(session->startup, &marked))
		return;
	if (marked)
		send_hello(session);
	startup_enter(session->startup, marked ? PHASE_HELLO : PHASE_READY);
}

/* Both. */

static void (*const steps[PHASE_READY])(struct session *session) = {
	[PHASE_DIAL] = redial,
	[PHASE_OPEN] = initiate,
	[PHASE_REPLY] = await_reply,
	[PHASE_REQUEST] = await_request,
	[PHASE_ANSWER] = watch_requester,
	[PHASE_RTR] = await_rtr,
	[PHASE_RTR_RESPONSE] = await_rtr_response,
	[PHASE_HELLO] = await_hello,
};

enum link_step start_handshake(struct link **link)
{
	struct session *session = session_enter(*link);

	for (enum phase last = PHASE_READY;
	     startup_phase(session->startup) < PHASE_READY && session->startup->phase != last;) {
		last = session->startup->phase;
		steps[last](session);
	}
	if (startup_phase(session->startup) == PHASE_READY) {
		segments_measure(session);
		free(session->startup);
		session->startup = NULL;
		session->has_news = true;
	}

	enum link_step step = startup_outcome(session->startup);

	sctp_unlock();
	return step;
}
