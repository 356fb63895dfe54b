/* Associations: sharing them, checking that the peer speaks DDP, and passing chunks in and out. */
#include "base/log.h"
#include "base/settings.h"
#include "link/sctp/sctp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { NOTICES_PER_TURN = 256 };

static struct list associations;

void associations_start(void)
{
	list_init(&associations);
}

static struct association *association_at(struct list *node)
{
	return CONTAINER_OF(node, struct association, node);
}

/* The stack may report an association up at any time. */
static void set_state(struct association *association, enum association_state state)
{
	enum { ALWAYS = TO(ASSOCIATION_UNVERIFIED) | TO(ASSOCIATION_ENDED) };
	static const struct state states[] = {
		[ASSOCIATION_OPENING] = {"opening", ALWAYS},
		[ASSOCIATION_UNVERIFIED] = {"unverified", ALWAYS | TO(ASSOCIATION_UP)},
		[ASSOCIATION_UP] = {"up", ALWAYS | TO(ASSOCIATION_CLOSING)},
		[ASSOCIATION_CLOSING] = {"closing", ALWAYS},
		[ASSOCIATION_ENDED] = {"ended", 0},
	};

	state_change(states, "association with port", address_port(&association->peer),
		     association->state, state);
	association->state = state;
}

/* Its owner still gets what has come in order. */
static void expel(struct session *session, roi_status status, const char *cause)
{
	session_end(session, status, TERM_NONE, "%s", cause);
	association_leave(session);
	if (session->state == SESSION_ORPHANED)
		session_free(session);
}

/* Its actor closes the channel, since the back end may be in the midst of using it. */
static void end(struct association *association, roi_status status, const char *cause)
{
	set_state(association, ASSOCIATION_ENDED);
	LIST_EACH(node, &association->sessions)
		expel(CONTAINER_OF(node, struct session, node), status, cause);
	actor_kick(&association->actor);
}

static void refuse(struct association *association, const char *cause)
{
	if (!association->dialled)
		log_warn("dropped an association from %s: %s", address_text(&association->peer).text,
			 cause);
	end(association, ROI_PROTOCOL_ERROR, cause);
}

static void lose(struct association *association, int error)
{
	if (error == ETIMEDOUT)
		end(association, ROI_TIMEOUT, "the peer's host has stopped answering");
	else if (association->state != ASSOCIATION_OPENING)
		end(association, ROI_CONNECTION_LOST, "the peer has ended the SCTP association");
	else if (!error || error == ECONNREFUSED || error == ECONNRESET || error == ENOPROTOOPT)
		end(association, ROI_REFUSED, backend->refusal);
	else
		end(association, status_from_errno(error), strerror(error));
}

/* Output. */

/* False if there is no room. After any other failure, reading finds that the association has ended. */
static bool give(struct association *association, uint16_t stream, uint32_t protocol,
		 const uint8_t *bytes, size_t length)
{
	struct message message = {stream, protocol, protocol == PROTOCOL_CONTROL, bytes, length};
	int error = backend->send(association->channel, &message);

	if (error == ENOMEM || error == ENOBUFS)
		actor_wake_by(&association->actor, clock_now() + LOOK_AGAIN);
	else if (error && error != EAGAIN)
		actor_kick(&association->actor);
	return !error;
}

static void watch(struct association *association)
{
	backend->watch(association->channel, !association->full, association->first_unsent != NULL);
}

/* Once one chunk waits, all do, so that sessions take turns. */
void association_send(struct session *session, enum protocol protocol, const uint8_t *draft,
		      size_t length)
{
	struct association *association = session->association;

	if (!association->first_unsent && give(association, session->stream, protocol, draft, length))
		return;

	struct chunk *chunk = chunk_from_draft(NULL, length);

	if (!chunk) {
		session_end(session, ROI_NO_RESOURCES, TERM_NONE, "out of memory for a chunk");
		return;
	}
	chunk->stream = session->stream;
	chunk->protocol = protocol;
	*association->last_unsent = chunk;
	association->last_unsent = &chunk->next;
	session->unsent += chunk_cost(length);
	association->streams[session->stream].unsent_chunks++;
	watch(association);
}

static void drop_first_unsent(struct association *association)
{
	struct chunk *chunk = association->first_unsent;
	struct stream_pair *stream = &association->streams[chunk->stream];
	struct session *session = stream->session;

	stream->unsent_chunks--;
	association->first_unsent = chunk->next;
	if (!chunk->next)
		association->last_unsent = &association->first_unsent;
	if (session) {
		session->unsent -= MIN(session->unsent, chunk_cost(chunk->length));
		if (session->room == ROOM_WANTED && !session->unsent)
			session_set_room(session, ROOM_COME);
		if (session->room == ROOM_COME)
			session_wake(session);
	}
	chunk_free(chunk);
}

static void send_unsent(struct association *association)
{
	for (const struct chunk *chunk;
	     (chunk = association->first_unsent) &&
	     give(association, chunk->stream, chunk->protocol, chunk->bytes, chunk->length);)
		drop_first_unsent(association);
}

bool association_is_acknowledged(const struct association *association)
{
	return !association->first_unsent && backend->is_acknowledged(association->channel);
}

/* Sessions. */

static void add_session(struct association *association, struct session *session, uint16_t stream)
{
	session->association = association;
	session->link.lane = session->stream = stream;
	association->streams[stream].session = session;
	association->close_at = 0;
	list_append(&association->sessions, &session->node);
}

void association_leave(struct session *session)
{
	struct association *association = session->association;

	if (!association)
		return;
	association->streams[session->stream].session = NULL;
	if (association->full == session)
		association->full = NULL;
	list_remove(&session->node);
	session->association = NULL;
	actor_kick(&association->actor);
}

static bool is_initiate(const struct chunk *chunk)
{
	uint16_t function = chunk_function(chunk);

	return (function == FUNCTION_INITIATE || function == FUNCTION_INITIATE + FUNCTION_ENHANCED) &&
	       get_be16(chunk->bytes) == 0;
}

/* NULL if it was turned away, with a Terminate (RFC 5043, 6.4). */
static struct session *open_session(struct association *association, uint16_t stream)
{
	struct session *session = session_create(false);

	if (!session)
		return NULL;
	session->link.local = association->channel->local;
	session->link.peer = association->channel->peer;
	startup_enter(session->startup, PHASE_REQUEST);
	add_session(association, session, stream);
	if (association->port && port_add_request(association->port, session))
		return session;
	session_terminate(session);
	session_free(session);
	return NULL;
}

/* Input. */

static void dispatch(struct association *association, struct chunk *chunk)
{
	const struct stream_pair *stream = &association->streams[chunk->stream];
	struct session *session = stream->session;

	if (is_initiate(chunk) &&
	    (!session || session->state == SESSION_TERMINATED || session->peer_terminated)) {
		if (session)
			expel(session, ROI_CONNECTION_LOST,
			      "the peer has begun a new session on the stream");
		/* Else a peer that takes nothing could have answers queued without end. */
		session = stream->unsent_chunks ? NULL : open_session(association, chunk->stream);
	}
	/* What was in flight when a session ended is dropped. */
	if (!session) {
		chunk_free(chunk);
		return;
	}
	session_take(session, chunk);
	if (session_is_full(session))
		association->full = session;
}

static void take_data(struct association *association, const struct notice *notice)
{
	struct chunk *chunk = chunk_from_draft(association->partial, notice->length);

	if (!chunk) {
		end(association, ROI_NO_RESOURCES, "out of memory for a chunk");
		return;
	}
	association->partial = chunk;
	chunk->stream = notice->stream;
	chunk->protocol = notice->protocol;
	if (chunk->length > MAX_MESSAGE) {
		refuse(association, "the peer sent a message of more than 64 KiB");
	} else if (chunk->stream >= association->stream_count) {
		refuse(association, "the peer sent on a stream that has no pair");
	} else if (notice->ends_message) {
		association->partial = NULL;
		dispatch(association, chunk);
	}
}

/* RFC 5043, 11.1. */
static void verify_adaptation(struct association *association, const struct notice *notice)
{
	if (notice->kind != NOTICE_ADAPTATION || notice->value != DDP_ADAPTATION) {
		refuse(association, "the peer does not speak DDP: it gave no adaptation indication 1");
		return;
	}
	set_state(association, ASSOCIATION_UP);
	LIST_EACH(node, &association->sessions)
		session_wake(CONTAINER_OF(node, struct session, node));
}

static void take_notice(struct association *association, const struct notice *notice)
{
	if (notice->kind == NOTICE_END) {
		lose(association, (int)notice->value);
	} else if (notice->kind == NOTICE_UP) {
		set_state(association, ASSOCIATION_UNVERIFIED);
		association->stream_count = MIN(notice->value, (uint32_t)STREAMS);
	} else if (association->state == ASSOCIATION_UNVERIFIED) {
		verify_adaptation(association, notice);
	} else if (notice->kind == NOTICE_DATA && association->state == ASSOCIATION_UP) {
		take_data(association, notice);
	}
}

static bool may_read(struct association *association)
{
	if (association->full && !session_is_full(association->full))
		association->full = NULL;
	if (association->full)
		actor_wake_by(&association->actor, clock_now() + LOOK_AGAIN);
	return !association->full && association->state != ASSOCIATION_ENDED;
}

void association_serve(struct association *association)
{
	for (int turn = 0; may_read(association); turn++) {
		if (turn == NOTICES_PER_TURN) {
			actor_kick(&association->actor);
			break;
		}

		struct notice notice = backend->receive(association->channel, chunk_draft());

		if (notice.kind != NOTICE_OTHER)
			take_notice(association, &notice);
		if (notice.kind == NOTICE_NONE)
			break;
	}
	if (association->state == ASSOCIATION_ENDED)
		return;
	send_unsent(association);
	watch(association);
}

/* Coming and going. */

static void close_channel(struct association *association)
{
	backend->close(association->channel);
	association->channel = NULL;
	chunk_free(association->partial);
	while (association->first_unsent)
		drop_first_unsent(association);
	list_remove(&association->node);
	chunks_trim();
	actor_stop(&association->actor);
	actor_unref(&association->actor);
}

/* The dialler closes after its last session. The listener leaves it time for that, or for another. */
static void close_if_unused(struct association *association)
{
	uint64_t now = clock_now(), timeout = settings()->handshake_timeout_ms * MILLISECOND;

	if (!list_is_empty(&association->sessions))
		return;
	if (!association->close_at)
		association->close_at = now + timeout;

	bool is_late = now >= association->close_at;

	if (association->state == ASSOCIATION_UP && (is_late || !association->port)) {
		if (!association->first_unsent || is_late) {
			set_state(association, ASSOCIATION_CLOSING);
			association->close_at = now + settings()->peer_timeout_ms * MILLISECOND;
			backend->shutdown(association->channel);
		}
		actor_wake_by(&association->actor, now + LOOK_AGAIN);
	} else if (is_late || (association->dialled && association->state < ASSOCIATION_UP)) {
		set_state(association, ASSOCIATION_ENDED);
	}
	actor_wake_by(&association->actor, association->close_at);
}

static void finish_destroyed(struct association *association)
{
	LIST_EACH(node, &association->sessions) {
		struct session *session = CONTAINER_OF(node, struct session, node);

		if (session->state == SESSION_ORPHANED && session_terminate(session))
			session_free(session);
		else if (session->state == SESSION_ORPHANED)
			actor_wake_by(&association->actor, clock_now() + LOOK_AGAIN);
	}
}

static void run(struct actor *actor, uint32_t events)
{
	struct association *association = CONTAINER_OF(actor, struct association, actor);

	(void)events;
	sctp_lock();
	if (association->channel) {
		association_serve(association);
		finish_destroyed(association);
		close_if_unused(association);
		if (association->state == ASSOCIATION_ENDED)
			close_channel(association);
	}
	sctp_unlock();
}

static void release(struct actor *actor)
{
	struct association *association = CONTAINER_OF(actor, struct association, actor);

	free(association->streams);
	free(association);
}

/* Takes over the channel. */
static struct association *create(struct channel *channel)
{
	static const struct actor_ops ops = {.run = run, .free = release};
	struct association *association = calloc(1, sizeof *association);

	if (!association || !(association->streams = calloc(STREAMS, sizeof(struct stream_pair)))) {
		free(association);
		backend->close(channel);
		return NULL;
	}
	actor_init(&association->actor, &ops, sctp_loop());
	association->channel = channel;
	association->peer = channel->peer;
	association->stream_count = STREAMS;
	association->last_unsent = &association->first_unsent;
	list_init(&association->sessions);
	list_append(&associations, &association->node);
	channel->association = association;
	actor_kick(&association->actor);
	return association;
}

static void limit_unused(const struct port *port)
{
	struct association *oldest = NULL;
	uint32_t count = 0;

	LIST_EACH(node, &associations) {
		struct association *association = association_at(node);

		if (association->port == port && association->state != ASSOCIATION_ENDED &&
		    list_is_empty(&association->sessions) && !count++)
			oldest = association;
	}
	if (oldest && count >= settings()->max_handshakes)
		end(oldest, ROI_NO_RESOURCES, "too many associations have no session");
}

void association_accept(struct port *port, struct channel *channel)
{
	limit_unused(port);

	struct association *association = create(channel);

	if (association)
		association->port = port;
}

/* A stream serves one session, so that no chunk of an old one can meet a new one (RFC 5043, 6.6). */
static bool can_share(const struct association *association, const struct session *session)
{
	const struct startup *startup = session->startup;

	return association->dialled && !association->retired && association->state <= ASSOCIATION_UP &&
	       association->streams_used < association->stream_count &&
	       address_equal(&association->peer, &session->link.peer) &&
	       address_same_host(&association->place.local, &session->place.local) &&
	       association->place.zone == session->place.zone &&
	       association->place.traffic_class == session->place.traffic_class &&
	       association->multihomed == (startup->offer.paths.port != 0);
}

roi_status association_join(struct session *session)
{
	struct startup *startup = session->startup;
	struct association *association = NULL;

	LIST_EACH(node, &associations)
		if (!association && can_share(association_at(node), session))
			association = association_at(node);
	session->joined = association && association->state == ASSOCIATION_UP;
	if (!association) {
		struct channel *channel;
		roi_status status = backend->connect(&session->place, &session->link.peer,
						     &startup->offer.paths, &channel);

		if (status)
			return status;
		if (!(association = create(channel)))
			return fail(ROI_NO_RESOURCES, "out of memory for an association");
		association->dialled = true;
		association->multihomed = startup->offer.paths.port != 0;
		association->place = session->place;
	}
	add_session(association, session, (uint16_t)association->streams_used++);
	return ROI_OK;
}

void associations_leave_port(const struct port *port)
{
	LIST_EACH(node, &associations) {
		if (association_at(node)->port == port) {
			association_at(node)->port = NULL;
			actor_kick(&association_at(node)->actor);
		}
	}
}

struct session *associations_fullest(struct session *fullest)
{
	LIST_EACH(node, &associations) {
		LIST_EACH(member, &association_at(node)->sessions) {
			struct session *session = CONTAINER_OF(member, struct session, node);

			if (session->in.cost > fullest->in.cost)
				fullest = session;
		}
	}
	return fullest;
}

bool associations_have_output(void)
{
	LIST_EACH(node, &associations)
		if (association_at(node)->state == ASSOCIATION_UP &&
		    !association_is_acknowledged(association_at(node)))
			return true;
	return false;
}

void associations_abort(void)
{
	LIST_EACH(node, &associations) {
		/* Threads that still run should not see failures that the exit causes. */
		LIST_EACH(member, &association_at(node)->sessions)
			association_leave(CONTAINER_OF(member, struct session, node));
		close_channel(association_at(node));
	}
}
