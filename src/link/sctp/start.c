/* Session start-up: Initiate and its answer, the ready-to-receive message, and roi's hellos. */
#include "base/settings.h"
#include "link/sctp/sctp.h"
#include "link/startup.h"
#include "wire/ddp.h"
#include "wire/hello.h"
#include "wire/mpa.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An empty Read's source is never checked, so roi's ready-to-receive message carries its mark there. */
#define MARK_OFFSET UINT64_C(0x6f76657273637470) /* "oversctp" */
enum { MARK_STAG = 0x726f6921 /* "roi!" */ };

static void send_message(struct session *session, struct segment segment, enum rdmap_opcode opcode,
			 const uint8_t *body)
{
	segment.ulp = (uint8_t)(RDMAP_VERSION_1 | opcode);
	segment.flags |= SEGMENT_LAST;
	segments_put(session, &segment, &(struct iovec){(void *)body, segment.length}, 1);
}

PRINTF_LIKE(4)
static void abandon(struct session *session, roi_status status, enum term_code term, const char *format,
		    ...)
{
	uint8_t body[TERMINATE_MAX_SIZE];
	size_t length = terminate_encode(body, &(struct terminate){.term = (uint16_t)term});

	if (term != TERM_NONE)
		send_message(session,
			     (struct segment){
				     .queue = QUEUE_TERMINATE, .msn = 1, .length = (uint32_t)length},
			     RDMAP_TERMINATE, body);
	FORMAT_INTO(session->link.failure.cause, format);
	session->link.failure.status = status;
	session->link.failure.term = TERM_NONE;
	session->phase = PHASE_FAILED;
}

static struct address_text peer_text(const struct session *session)
{
	return address_text(&session->link.peer);
}

static bool may_extend(const struct session *session)
{
	return settings()->profile == PROFILE_ROCE && !session->startup->place.plain_ddp;
}

/* Initiate, Accept and Reject. They have the parts of an MPA frame that are not about framing. */

static void send_offer(struct session *session, enum function function, const struct mpa_frame *frame)
{
	uint8_t data[LINK_MAX_PRIVATE_DATA];
	size_t word = session->startup->enhanced ? MPA_ENHANCED_SIZE : 0;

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
	       LINK_MAX_PRIVATE_DATA - (session->startup->enhanced ? MPA_ENHANCED_SIZE : 0);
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
	startup_take_offer(&session->link, &frame, enhanced);
	session->startup->peer_to_peer = frame.peer_to_peer;
	session->startup->rtr = frame.rtr;
	chunk_free(chunk);
	return (uint16_t)(enhanced ? function - FUNCTION_ENHANCED : function);
}

/* Greetings. */

/* False if there is nothing yet, or if start-up has failed. */
static bool receive_greeting(struct session *session, struct arrival *arrival)
{
	enum link_result result = segments_next(session, arrival);
	const struct link_failure *trouble = &session->trouble;

	if (result == LINK_BROKEN)
		abandon(session, trouble->status ? trouble->status : ROI_CONNECTION_LOST, trouble->term,
			"during start-up with %s, %s", peer_text(session).text, trouble->cause);
	if (result != LINK_DONE)
		return false;

	const char *cause = startup_termination(arrival);

	if (cause)
		abandon(session, ROI_CONNECTION_LOST, TERM_NONE, "%s ended the start-up: %s",
			peer_text(session).text, cause);
	return !cause;
}

static void send_hello(struct session *session)
{
	const struct link_offer *offer = &session->startup->offer;
	uint8_t body[HELLO_MAX_SIZE], paths[RESUME_MAX_OPTION];
	struct hello hello = {.version = HELLO_VERSION,
			      .rnr_retry = MIN(offer->rnr_retry, HELLO_RNR_FOREVER),
			      .pkey = offer->pkey};

	if (offer->resume.port)
		hello.resume = (struct hello_value){paths, resume_terms_encode(paths, &offer->resume)};
	send_message(session,
		     (struct segment){.queue = QUEUE_CONTROL,
				      .msn = 1,
				      .length = (uint32_t)hello_encode(body, &hello)},
		     RDMAP_EXTENSION, body);
}

static void await_hello(struct session *session)
{
	const struct startup *startup = session->startup;
	struct resume_terms paths;
	struct arrival arrival;
	struct hello hello;

	if (!receive_greeting(session, &arrival))
		return;
	/* The initiator speaks last, and names a version that both ends know. */
	if (!startup_is_first_on(&arrival.segment, QUEUE_CONTROL, RDMAP_EXTENSION) ||
	    !hello_decode(arrival.payload, arrival.segment.length, &hello) ||
	    (!startup->initiator && hello.version > HELLO_VERSION)) {
		abandon(session, ROI_PROTOCOL_ERROR, TERM_RDMAP_OPCODE,
			"%s claimed to be roi, but sent no valid hello", peer_text(session).text);
		return;
	}
	session->link.peer_offer.rnr_retry = hello.rnr_retry;
	session->link.peer_offer.pkey = hello.pkey;
	if (startup->offer.resume.port && hello.resume.bytes && backend->add_paths &&
	    session->association &&
	    resume_terms_decode(hello.resume.bytes, hello.resume.length, &paths))
		backend->add_paths(session->association->channel, &paths);
	if (startup->initiator)
		send_hello(session);
	session->link.extended = true;
	session->phase = PHASE_READY;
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
	session->opened = session->heard = session->peer_terminated = false;
	session->trouble = (struct link_failure){0};
	session->startup->redial_at = session->link.deadline = clock_now() + pause;
	session->phase = PHASE_DIAL;
}

static void redial(struct session *session)
{
	if (clock_now() < session->startup->redial_at)
		return;

	roi_status status = association_join(session);

	session->link.deadline = 0;
	session->phase = PHASE_OPEN;
	if (status)
		abandon(session, status, TERM_NONE, "%s", error_message());
}

static void fail_to_open(struct session *session)
{
	struct startup *startup = session->startup;
	const struct link_failure *trouble = &session->trouble;
	uint64_t now = clock_now();

	if (startup->joined && trouble->status == ROI_CONNECTION_LOST) {
		redial_after(session, 0);
	} else if (trouble->status == ROI_REFUSED && now < startup->patient_until) {
		startup->redial_pause = startup_next_pause(startup->redial_pause);
		redial_after(session, MIN(startup->redial_pause, startup->patient_until - now));
	} else {
		abandon(session, trouble->status, TERM_NONE, "cannot connect to %s: %s",
			peer_text(session).text, trouble->cause);
	}
}

static void initiate(struct session *session)
{
	const struct association *association = session->association;
	const struct startup *startup = session->startup;
	const struct link_offer *offer = &startup->offer;

	if (!association) {
		fail_to_open(session);
	} else if (!fits(session, offer)) {
		abandon(session, ROI_LIMIT, TERM_NONE, "too much private data");
	} else if (association->state == ASSOCIATION_UP &&
		   session->stream >= association->stream_count) {
		redial_after(session, 0);
	} else if (association->state == ASSOCIATION_UP) {
		session->link.local = association->channel->local;
		session->phase = PHASE_REPLY;
		send_offer(session, FUNCTION_INITIATE,
			   &(struct mpa_frame){.peer_to_peer = !startup->place.plain_ddp,
					       .rtr = startup->place.plain_ddp ? 0 : RTR_ANY,
					       .ird = offer->ird,
					       .ord = offer->ord,
					       .private_length = offer->private_length,
					       .private_data = offer->private_data});
	}
}

/* The listener may have closed since the association came up, or may not know the enhancement. */
static void take_termination(struct session *session)
{
	struct startup *startup = session->startup;

	if (!startup->joined && (!startup->enhanced || startup->offer.knows_peer_is_roi)) {
		session->terminated = true;
		abandon(session, ROI_CONNECTION_LOST, TERM_NONE,
			"%s ended the session without answering", peer_text(session).text);
		return;
	}
	startup->enhanced &= startup->joined;
	redial_after(session, 0);
}

static void send_read_rtr(struct session *session)
{
	bool marked = may_extend(session);
	struct read_request request = {.sink_stag = IDLE_STAG,
				       .source_stag = marked ? MARK_STAG : IDLE_STAG,
				       .source_offset = marked ? MARK_OFFSET : 0};
	uint8_t body[RDMAP_READ_REQUEST_SIZE];

	read_request_encode(body, &request);
	send_message(session, (struct segment){.queue = QUEUE_READ, .msn = 1, .length = sizeof body},
		     RDMAP_READ_REQUEST, body);
	session->phase = PHASE_RTR_RESPONSE;
}

static void send_rtr(struct session *session, uint8_t forms)
{
	session->phase = PHASE_READY;
	if (forms & RTR_READ && (may_extend(session) || !(forms & RTR_WRITE))) {
		send_read_rtr(session);
	} else if (forms & RTR_WRITE) {
		send_message(session, (struct segment){.flags = SEGMENT_TAGGED, .stag = IDLE_STAG},
			     RDMAP_WRITE, NULL);
	} else if (forms & RTR_SEND) {
		send_message(session, (struct segment){.queue = QUEUE_SEND, .msn = 1}, RDMAP_SEND,
			     NULL);
		session->link.msns_sent[QUEUE_SEND] = 1;
	}
}

static void take_acceptance(struct session *session)
{
	const struct startup *startup = session->startup;
	struct link *link = &session->link;
	bool wants_rtr = startup->peer_to_peer && !startup->place.plain_ddp;

	if (!startup_adopt_depths(link, &startup->offer)) {
		abandon(session, ROI_LIMIT, TERM_MPA_IRD,
			"%s wants to have %u Reads pending at once; the most is %d",
			peer_text(session).text, link->peer_offer.ord, LINK_MAX_READ_DEPTH);
	} else if (wants_rtr && !startup->rtr) {
		abandon(session, ROI_PROTOCOL_ERROR, TERM_MPA_NO_RTR,
			"%s takes no form of ready-to-receive message", peer_text(session).text);
	} else {
		link->failure.accepted = true;
		send_rtr(session, wants_rtr ? startup->rtr : 0);
	}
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
		take_acceptance(session);
		break;
	case FUNCTION_REJECT:
		session->terminated = true;
		abandon(session, ROI_REJECTED, TERM_NONE, "%s rejected the connection",
			peer_text(session).text);
		break;
	case FUNCTION_TERMINATE:
		take_termination(session);
		break;
	default:
		abandon(session, ROI_PROTOCOL_ERROR, TERM_NONE, "%s gave no valid answer to Initiate",
			peer_text(session).text);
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
	    (may_extend(session) &&
	     ddp_decode(chunk->bytes + SSN_SIZE, chunk->length - SSN_SIZE, &segment) == TERM_NONE &&
	     startup_is_first_on(&segment, QUEUE_CONTROL, RDMAP_EXTENSION))) {
		session->phase = PHASE_HELLO;
		return;
	}
	session->link.msns_sent[QUEUE_READ] = 1;
	session->rtr_response_due = true;
	session->phase = PHASE_READY;
}

/* The responder. */

static void await_request(struct session *session)
{
	if (reorder_at(&session->in, 0) && take_offer(session) == FUNCTION_INITIATE) {
		session->startup->enhanced = session->link.peer_offer.has_depths;
		session->phase = PHASE_ANSWER;
	} else {
		abandon(session, ROI_PROTOCOL_ERROR, TERM_NONE, "%s sent a malformed Initiate",
			peer_text(session).text);
	}
}

static void watch_requester(struct session *session)
{
	if (session->peer_terminated || session->trouble.cause[0])
		abandon(session, ROI_CONNECTION_LOST, TERM_NONE,
			"the connection with %s ended before its request was answered",
			peer_text(session).text);
	else if (session->in.span)
		abandon(session, ROI_PROTOCOL_ERROR, TERM_NONE, "%s sent data before our answer",
			peer_text(session).text);
}

/* Only a Read can show that the peer is roi. */
static uint8_t choose_rtr(const struct session *session)
{
	const struct startup *startup = session->startup;

	if (!startup->peer_to_peer)
		return 0;
	return startup->rtr & RTR_READ && may_extend(session) ? RTR_READ
							      : startup_choose_rtr(startup->rtr);
}

static void answer(struct session *session, const struct link_offer *offer, bool accept)
{
	struct mpa_frame reply = startup_compose_reply(&session->link, offer, choose_rtr(session));

	send_offer(session, accept ? FUNCTION_ACCEPT : FUNCTION_REJECT, &reply);
	if (accept) {
		session->startup->offer = *offer;
		session->startup->rtr |= reply.rtr;
		session->phase = reply.peer_to_peer ? PHASE_RTR : PHASE_READY;
		/* The next step may need nothing from the peer. */
		session_wake(session);
	} else {
		session->terminated = true;
		abandon(session, ROI_REJECTED, TERM_NONE, "rejected %s", peer_text(session).text);
	}
}

void start_answer(struct link *link, const struct link_offer *offer, bool accept)
{
	static const struct link_offer nothing;
	struct session *session = session_enter(link);

	if (session->phase == PHASE_ANSWER && offer && fits(session, offer))
		answer(session, offer, accept);
	else if (session->phase == PHASE_ANSWER)
		answer(session, &nothing, false);
	sctp_unlock();
}

static void answer_empty_read(struct session *session, const struct read_request *request)
{
	if (may_extend(session) && request->source_stag == MARK_STAG &&
	    request->source_offset == MARK_OFFSET) {
		send_hello(session);
		session->phase = PHASE_HELLO;
		return;
	}
	send_message(session,
		     (struct segment){.flags = SEGMENT_TAGGED,
				      .stag = request->sink_stag,
				      .tagged_offset = request->sink_offset},
		     RDMAP_READ_RESPONSE, NULL);
	session->link.msns_received[QUEUE_READ] = 1;
}

static void await_rtr(struct session *session)
{
	struct read_request request = {0};
	struct arrival arrival;

	if (!receive_greeting(session, &arrival))
		return;

	uint8_t form = startup_rtr_form(&arrival, &request) & session->startup->rtr;

	session->phase = PHASE_READY;
	session->link.msns_received[QUEUE_SEND] = form == RTR_SEND;
	if (form == RTR_READ)
		answer_empty_read(session, &request);
	else if (!form)
		abandon(session, ROI_PROTOCOL_ERROR, TERM_MPA_NO_RTR,
			"%s did not open with the agreed ready-to-receive message",
			peer_text(session).text);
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
	static const enum link_step outcomes[] = {[PHASE_ANSWER] = LINK_STEP_REQUESTED,
						  [PHASE_READY] = LINK_STEP_READY,
						  [PHASE_FAILED] = LINK_STEP_FAILED};
	struct session *session = session_enter(*link);

	for (enum phase last = PHASE_READY; session->phase < PHASE_READY && session->phase != last;) {
		last = session->phase;
		steps[last](session);
	}
	if (session->phase == PHASE_READY) {
		segments_measure(session);
		free(session->startup);
		session->startup = NULL;
		session->has_news = true;
	}

	enum link_step step = outcomes[session->phase];

	sctp_unlock();
	return step;
}
