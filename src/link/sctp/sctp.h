/* DDP over SCTP (RFC 5043, RFC 6581). A link is a session on one stream pair of an association.
 *
 * One lock guards the whole module, and is taken after the owner's. The module's thread moves chunks
 * from associations to sessions and kicks their owners; an owner that polls does the same itself.
 * `struct link` is written only within the owner's calls. See docs/links.md and docs/wire.md. */
#pragma once

#include "base/clock.h"
#include "base/state.h"
#include "link/sctp/backend.h"
#include "link/sctp/reorder.h"
#include "link/startup.h"
#include "link/transport.h"
#include "wire/bytes.h"

/* How often something that gives no sign is looked at: an acknowledgement, or a full session. */
#define LOOK_AGAIN (2 * MILLISECOND)

/* RFC 5043, 5.2. */
enum protocol { PROTOCOL_SEGMENT = 16, PROTOCOL_CONTROL = 17 };

/* RFC 5043, 5.2.3, and RFC 6581, 7. */
enum function {
	FUNCTION_INITIATE = 1,
	FUNCTION_ACCEPT = 2,
	FUNCTION_REJECT = 3,
	FUNCTION_TERMINATE = 4,
	FUNCTION_ENHANCED = 4,	  /* added to the first three */
	FUNCTION_CREDIT = 0xffff, /* between roi ends */
};

enum { CONTROL_HEADER = SSN_SIZE + 2 };

struct port {
	struct binding *binding;
	int fd; /* readable while `requests` has any */
	struct list requests;
	uint32_t request_count;
};

enum association_state {
	ASSOCIATION_OPENING,
	ASSOCIATION_UNVERIFIED, /* up, and the adaptation indication should follow at once */
	ASSOCIATION_UP,
	ASSOCIATION_CLOSING,
	ASSOCIATION_ENDED,
};

struct stream_pair {
	struct session *session;
	uint32_t unsent_chunks; /* they may outlast their session */
};

struct association {
	struct actor actor;
	struct list node;
	struct channel *channel;
	enum association_state state;
	struct port *port; /* that accepted it, until that closes */

	bool dialled, multihomed;
	bool retired; /* it takes no more sessions */
	struct link_place place;
	union address peer;

	struct list sessions;
	struct stream_pair *streams;
	uint32_t stream_count, streams_used;
	uint64_t close_at;

	struct chunk *first_unsent, **last_unsent;
	struct chunk *partial;
	struct session *full; /* reading has paused for it */
};

/* Requests and Read Responses interleave, so each kind has a message in progress. */
enum { FLOW_REQUESTS, FLOW_RESPONSES, FLOWS };

enum session_state {
	SESSION_OPEN,
	SESSION_CLOSING,  /* our Terminate must wait, and input is dropped */
	SESSION_ORPHANED, /* the same, after the owner has destroyed the link */
	SESSION_TERMINATED,
};

/* Of our first chunk, which a Terminate must not overtake (RFC 5043, 6.6). */
enum first_chunk { FIRST_UNSENT, FIRST_SENT, FIRST_ANSWERED };

/* Room to send in, as the owner knows it. */
enum room { ROOM_UNWANTED, ROOM_WANTED, ROOM_COME };

struct session {
	struct link link;
	struct link_notes notes;
	struct association *association; /* NULL once it has left */
	struct list node, request_node;
	uint16_t stream;

	struct startup *startup; /* NULL once ready */
	struct link_place place; /* of a dialler */
	bool enhanced;		 /* RFC 6581, 7 */
	bool joined;		 /* an association that was up already, and may be stale */
	uint64_t redial_at;

	struct actor *waker; /* the owner, with a reference */
	bool waiting, kicked;
	enum room room;
	atomic_bool has_news;

	struct reorder in;
	struct chunk *lent;	     /* the owner's arrival points into it */
	struct link_failure trouble; /* it follows what is in order in `in` */
	bool rtr_response_due;
	uint64_t taken_at; /* 0 if the owner has taken a chunk since it was last found full */
	uint32_t offered_to;

	uint16_t next_number;
	size_t unsent;
	enum session_state state;
	enum first_chunk first_chunk;
	bool peer_terminated;

	/* Between roi ends: the cost of segments, and the numbers of messages. */
	uint32_t cost_sent, cost_credited, cost_taken, cost_reported;
	uint32_t messages_out[FLOWS], message_in[FLOWS];
	bool in_message[FLOWS];
};

static inline struct session *session_of(struct link *link)
{
	return CONTAINER_OF(link, struct session, link);
}

/* transport.c */
extern const struct backend *backend;
const struct link_transport *transport_start(void);
/* For pollers, who give way to whoever waits. */
bool sctp_try_lock(void);
/* False if it has too many. */
bool port_add_request(struct port *port, struct session *session);

/* association.c */
void associations_start(void);
void associations_leave_port(const struct port *port);
/* The session that holds most, which may be the one given. */
struct session *associations_fullest(struct session *fullest);
bool associations_have_output(void);
void associations_abort(void);
/* Gives the session a stream, on a new association if none can be shared. */
roi_status association_join(struct session *session);
void association_leave(struct session *session);
/* Sends the draft, or keeps it until there is room. It ends the session if out of memory. */
void association_send(struct session *session, enum protocol protocol, const uint8_t *draft,
		      size_t length);
bool association_is_acknowledged(const struct association *association);

/* session.c */
struct session *session_create(bool plain_ddp);
void session_free(struct session *session);
/* Takes the lock for one of the owner's calls. */
struct session *session_enter(struct link *link);
void session_set_state(struct session *session, enum session_state state);
void session_set_first_chunk(struct session *session, enum first_chunk state);
void session_wake(struct session *session);
void session_end(struct session *session, roi_status status, enum term_code term, const char *format,
		 ...) PRINTF_LIKE(4);
/* Takes over the chunk. */
void session_take(struct session *session, struct chunk *chunk);
/* Whether reading should wait for its owner. */
bool session_is_full(struct session *session);
void session_send_control(struct session *session, uint16_t function, const uint8_t *data,
			  size_t length);
/* Sends the Terminate unless that could overtake our first chunk. False if it must be tried again. */
bool session_terminate(struct session *session);

static inline void session_set_room(struct session *session, enum room room)
{
	assert(room == ROOM_WANTED || session->room == (room == ROOM_COME ? ROOM_WANTED : ROOM_COME));
	session->room = room;
}

static inline uint16_t chunk_function(const struct chunk *chunk)
{
	if (chunk->protocol != PROTOCOL_CONTROL || chunk->length < CONTROL_HEADER)
		return 0;
	return get_be16(chunk->bytes + SSN_SIZE);
}

/* segments.c */
void segments_measure(struct session *session);
void segments_take_credit(struct session *session, const struct chunk *chunk);
void segments_put(struct session *session, const struct segment *segment, const struct iovec *iov);
enum link_result segments_next(struct session *session, struct arrival *arrival);
enum link_result segments_send(struct link *link, struct segment *segment, const struct iovec *iov,
			       int count, unsigned flags);
enum link_result segments_flush(struct link *link);
enum link_result segments_receive(struct link *link, struct arrival *arrival);
void segments_offer_early(struct link *link, early_placer *place, void *context);

/* start.c */
extern const struct startup_ops start_ops;
enum link_step start_handshake(struct link **link);
void start_answer(struct link *link, const struct link_offer *offer, bool accept);
