/* A session's life: its owner, its input, and its end. */
#include "link/sctp/sctp.h"
#include "wire/bytes.h"

#include <stdlib.h>

/* Past half of a limit the association waits for an owner that is taking chunks. Past the limit the
 * session ends. A roi peer stays within its credit, which is less than half. */
enum { SESSION_LIMIT = 16 << 20, PROCESS_LIMIT = 512 << 20 };

/* How long a full session's owner may take nothing before its neighbours go on without it. */
#define STALL_TIME (50 * MILLISECOND)

struct session *session_enter(struct link *link)
{
	struct session *session = session_of(link);

	sctp_lock();
	session->kicked = false;
	if (UNLIKELY(session->waker != link->owner) && link->owner) {
		actor_ref(link->owner);
		if (session->waker)
			actor_unref(session->waker);
		session->waker = link->owner;
		session->waiting = true;
	}
	return session;
}

void session_set_state(struct session *session, enum session_state state)
{
	static const struct state states[] = {
		[SESSION_OPEN] = {"open", TO(SESSION_CLOSING) | TO(SESSION_TERMINATED)},
		[SESSION_CLOSING] = {"closing", TO(SESSION_ORPHANED) | TO(SESSION_TERMINATED)},
		[SESSION_ORPHANED] = {"orphaned", TO(SESSION_TERMINATED)},
		[SESSION_TERMINATED] = {"terminated", 0},
	};

	state_change(states, "session on stream", session->stream, session->state, state);
	session->state = state;
}

void session_set_first_chunk(struct session *session, enum first_chunk state)
{
	static const struct state states[] = {
		[FIRST_UNSENT] = {"unsent", TO(FIRST_SENT)},
		[FIRST_SENT] = {"sent", TO(FIRST_ANSWERED) | TO(FIRST_UNSENT)},
		[FIRST_ANSWERED] = {"answered", TO(FIRST_UNSENT)},
	};

	state_change(states, "first chunk on stream", session->stream, session->first_chunk, state);
	session->first_chunk = state;
}

void session_wake(struct session *session)
{
	session->has_news = true;
	if (session->waiting && session->waker && !session->kicked) {
		session->kicked = true;
		actor_kick(session->waker);
	}
}

void session_end(struct session *session, roi_status status, enum term_code term, const char *format,
		 ...)
{
	if (session->trouble.cause[0])
		return;
	session->trouble.status = status;
	session->trouble.term = term;
	FORMAT_INTO(session->trouble.cause, format);
	session_wake(session);
}

/* Why the chunk cannot be kept, or NULL once it is (RFC 5043, 6.1 and 10). */
static const char *keep(struct session *session, struct chunk *chunk)
{
	if (chunk->protocol != PROTOCOL_SEGMENT && chunk->protocol != PROTOCOL_CONTROL)
		return "the peer sent a chunk that is not DDP's";
	if (chunk->length < (chunk->protocol == PROTOCOL_CONTROL ? CONTROL_HEADER : SSN_SIZE))
		return "the peer sent a chunk that is shorter than its header";
	if (session->in.cost + chunk_cost(chunk->length) > SESSION_LIMIT)
		return "the peer has sent more than 16 MiB that cannot be delivered yet";
	if (reorder_total() > PROCESS_LIMIT && session->in.span) {
		static const char cause[] =
			"peers have sent more than 512 MiB that cannot be delivered yet";
		struct session *fullest = associations_fullest(session);

		reorder_clear(&fullest->in);
		if (fullest == session)
			return cause;
		session_end(fullest, ROI_PROTOCOL_ERROR, TERM_DDP_LOCAL, "%s", cause);
	}
	switch (reorder_insert(&session->in, chunk)) {
	case REORDER_BAD_NUMBER:
		return "the peer sent a DDP sequence number twice, or too far ahead";
	case REORDER_NO_MEMORY:
		return "out of memory for the peer's chunks";
	default:
		return NULL;
	}
}

void session_take(struct session *session, struct chunk *chunk)
{
	uint16_t function = chunk_function(chunk);
	const char *objection = NULL;

	if (UNLIKELY(session->first_chunk == FIRST_SENT))
		session_set_first_chunk(session, FIRST_ANSWERED);
	session->peer_terminated |= function == FUNCTION_TERMINATE;
	session_wake(session);
	if (session->state != SESSION_OPEN || session->trouble.cause[0] ||
	    (objection = keep(session, chunk))) {
		if (objection)
			session_end(session, ROI_PROTOCOL_ERROR, TERM_DDP_LOCAL, "%s", objection);
		chunk_free(chunk);
		return;
	}
	session->offered_to =
		MIN(session->offered_to, (uint16_t)(get_be16(chunk->bytes) - session->in.next));
	if (function == FUNCTION_CREDIT)
		segments_take_credit(session, chunk);
}

bool session_is_full(struct session *session)
{
	if (LIKELY(session->in.cost < SESSION_LIMIT / 2 && reorder_total() < PROCESS_LIMIT / 2) ||
	    !reorder_at(&session->in, 0))
		return false;
	if (!session->taken_at)
		session->taken_at = clock_now();
	return clock_now() - session->taken_at < STALL_TIME;
}

void session_send_control(struct session *session, uint16_t function, const uint8_t *data,
			  size_t length)
{
	if (!session->association)
		return;

	uint8_t *bytes = chunk_draft();

	put_be16(bytes, session->next_number++);
	put_be16(bytes + SSN_SIZE, function);
	if (length)
		memcpy(bytes + CONTROL_HEADER, data, length);
	if (session->first_chunk == FIRST_UNSENT)
		session_set_first_chunk(session, FIRST_SENT);
	association_send(session, PROTOCOL_CONTROL, bytes, CONTROL_HEADER + length);
}

bool session_terminate(struct session *session)
{
	bool is_unknown_to_peer =
		session->first_chunk == FIRST_UNSENT && session->startup && session->startup->initiator;

	if (session->state == SESSION_OPEN)
		session_set_state(session, SESSION_CLOSING);
	reorder_clear(&session->in);
	if (session->state != SESSION_TERMINATED && session->association && !is_unknown_to_peer) {
		if (session->first_chunk == FIRST_SENT &&
		    !association_is_acknowledged(session->association))
			return false;
		session_send_control(session, FUNCTION_TERMINATE, NULL, 0);
	}
	session_set_state(session, SESSION_TERMINATED);
	return true;
}

void session_free(struct session *session)
{
	association_leave(session);
	reorder_clear(&session->in);
	if (session->waker)
		actor_unref(session->waker);
	chunk_free(session->lent);
	free(session->startup);
	free(session);
}

static bool set_waiting(struct link *link, bool waiting)
{
	struct session *session = session_enter(link);
	bool has_work =
		session->room == ROOM_COME || reorder_at(&session->in, 0) || session->trouble.cause[0];

	if (waiting && !session->waiting && session->association && backend->stop_polling)
		backend->stop_polling(session->association->channel);
	session->waiting = waiting;
	if (session->room == ROOM_COME)
		session_set_room(session, ROOM_UNWANTED);
	sctp_unlock();
	return has_work && waiting;
}

static void on_event(struct link *link, uint32_t events, uint64_t now)
{
	(void)events, (void)now;
	session_enter(link);
	sctp_unlock();
}

/* SCTP's heartbeats notice a dead host. */
static bool check_health(struct link *link, uint64_t now)
{
	struct session *session = session_enter(link);

	(void)now;
	if (!session->in.span)
		reorder_clear(&session->in);
	chunks_trim();
	segments_measure(session);
	sctp_unlock();
	return false;
}

static enum link_result finish(struct link *link)
{
	struct session *session = session_enter(link);
	bool done = session_terminate(session) && (!session->association || session->peer_terminated ||
						   session->first_chunk == FIRST_UNSENT ||
						   association_is_acknowledged(session->association));

	session->waiting = true;
	link->events = done ? 0 : EPOLLOUT;
	link->deadline = done ? 0 : clock_now() + LOOK_AGAIN;
	sctp_unlock();
	return done ? LINK_DONE : LINK_AGAIN;
}

static void destroy(struct link *link)
{
	struct session *session = session_of(link);

	sctp_lock();
	if (session_terminate(session)) {
		session_free(session);
	} else {
		session_set_state(session, SESSION_ORPHANED);
		session->waiting = false;
		actor_kick(&session->association->actor);
	}
	sctp_unlock();
}

struct session *session_create(bool plain_ddp)
{
	static const struct link_ops ops = {
		.name = "sctp",
		.handshake = start_handshake,
		.answer = start_answer,
		.receive = segments_receive,
		.place = link_place_nothing,
		.offer_early = segments_offer_early,
		.send = segments_send,
		.flush = segments_flush,
		.set_waiting = set_waiting,
		.on_event = on_event,
		.check_health = check_health,
		.finish = finish,
		.destroy = destroy,
	};
	struct session *session = calloc(1, sizeof *session);

	if (!session || !(session->startup = calloc(1, sizeof *session->startup))) {
		free(session);
		return NULL;
	}
	session->link.ops = &ops;
	session->link.fd = -1;
	link_use_notes(&session->link, &session->notes);
	startup_init(session->startup, &start_ops, &session->link, plain_ddp);
	startup_enter(session->startup, PHASE_OPEN);
	return session;
}
