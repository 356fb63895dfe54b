/* DDP segments, one to a chunk. Between roi ends they have the wide header, and are paced by credit. */
#include "link/sctp/sctp.h"
#include "stream/cursor.h"
#include "wire/ddp.h"
#include "wire/wide.h"

enum {
	LARGEST_CHUNK = MAX_MESSAGE - 1024,
	UNSENT_LIMIT = 64 << 10,
	CREDIT = 4 << 20,
	/* SCTP has its own CRC, so the wide header's last word numbers the segment's message. */
	MESSAGE_NUMBER_AT = SSN_SIZE + WIDE_HEADER_SIZE - 4,
};

/* RFC 5043, 9. */
void segments_measure(struct session *session)
{
	struct link *link = &session->link;
	uint32_t size =
		session->association ? backend->fragment_size(session->association->channel) : 0;

	size = MAX(MIN(size, (uint32_t)LARGEST_CHUNK), (uint32_t)SSN_SIZE + SMALLEST_SEGMENT);
	size -= SSN_SIZE + (link->extended ? WIDE_HEADER_SIZE : (uint32_t)DDP_UNTAGGED_HEADER);
	link->max_payload = link->max_copied = size & ~7U;
}

/* FLOWS for control messages, which may come between the segments of any other. */
static unsigned flow_of(const struct segment *segment)
{
	switch (segment->ulp & RDMAP_OPCODE_MASK) {
	case RDMAP_EXTENSION:
	case RDMAP_TERMINATE:
		return FLOWS;
	case RDMAP_READ_RESPONSE:
	case RDMAP_ATOMIC_RESPONSE:
		return FLOW_RESPONSES;
	default:
		return FLOW_REQUESTS;
	}
}

/* Sending. */

static size_t put_header(struct session *session, uint8_t *bytes, const struct segment *segment)
{
	put_be16(bytes, session->next_number++);
	if (!session->link.extended)
		return SSN_SIZE + ddp_encode(bytes + SSN_SIZE, segment);

	unsigned flow = flow_of(segment);

	wide_encode(bytes + SSN_SIZE, segment, false);
	if (flow < FLOWS) {
		session->messages_out[flow] += (segment->flags & SEGMENT_REPLAY) != 0;
		put_be32(bytes + MESSAGE_NUMBER_AT, session->messages_out[flow]);
		session->messages_out[flow] += (segment->flags & SEGMENT_LAST) != 0;
	}
	session->cost_sent += chunk_cost(SSN_SIZE + WIDE_HEADER_SIZE + segment->length);
	return SSN_SIZE + WIDE_HEADER_SIZE;
}

void segments_put(struct session *session, const struct segment *segment, const struct iovec *iov)
{
	if (!session->association)
		return;

	uint8_t *bytes = chunk_draft();
	size_t length = put_header(session, bytes, segment);

	cursor_gather(&(struct cursor){iov, 0}, bytes + length, segment->length);
	association_send(session, PROTOCOL_SEGMENT, bytes, length + segment->length);
}

static enum link_result report_trouble(struct session *session)
{
	if (!session->trouble.cause[0])
		return LINK_AGAIN;
	session->trouble.accepted = session->link.failure->accepted;
	*session->link.failure = session->trouble;
	return LINK_BROKEN;
}

static enum link_result await_room(struct session *session)
{
	session_set_room(session, ROOM_WANTED);
	return session->association ? LINK_AGAIN : report_trouble(session);
}

enum link_result segments_send(struct link *link, struct segment *segment, const struct iovec *iov,
			       int count, unsigned flags)
{
	struct session *session = session_enter(link);
	bool has_room =
		session->unsent < UNSENT_LIMIT && session->cost_sent - session->cost_credited < CREDIT;
	enum link_result result = LINK_DONE;

	(void)count;
	if (session->association && session->state == SESSION_OPEN &&
	    (has_room || flags & LINK_SEND_FORCE))
		segments_put(session, segment, iov);
	else
		result = await_room(session);
	sctp_unlock();
	return result;
}

enum link_result segments_flush(struct link *link)
{
	struct session *session = session_enter(link);
	enum link_result result = session->unsent ? await_room(session) : LINK_DONE;

	link->events = result == LINK_AGAIN ? EPOLLOUT : 0;
	sctp_unlock();
	return result;
}

/* Credit counts from the start of the session, so it is taken as it comes. */
void segments_take_credit(struct session *session, const struct chunk *chunk)
{
	if (chunk->length != CONTROL_HEADER + sizeof(uint32_t))
		return;

	uint32_t taken = get_be32(chunk->bytes + CONTROL_HEADER);

	if (taken - session->cost_credited <= session->cost_sent - session->cost_credited) {
		session->cost_credited = taken;
		if (session->room == ROOM_WANTED)
			session_set_room(session, ROOM_COME);
	}
}

/* Receiving. */

static void give_credit(struct session *session, const struct chunk *chunk)
{
	uint8_t taken[sizeof(uint32_t)];

	session->cost_taken += chunk_cost(chunk->length);
	if (session->cost_taken - session->cost_reported < CREDIT / 4)
		return;
	session->cost_reported = session->cost_taken;
	put_be32(taken, session->cost_taken);
	session_send_control(session, FUNCTION_CREDIT, taken, sizeof taken);
}

static enum term_code decode(const struct session *session, const struct chunk *chunk,
			     struct arrival *arrival)
{
	const uint8_t *header = chunk->bytes + SSN_SIZE;
	uint32_t length = chunk->length - SSN_SIZE;
	enum term_code term = TERM_DDP_LOCAL;

	*arrival = (struct arrival){.placed = chunk->placed};
	if (!session->link.extended)
		term = ddp_decode(header, length, &arrival->segment);
	else if (length >= WIDE_HEADER_SIZE)
		term = wide_decode(header, false, &arrival->segment);
	if (length && length >= ddp_header_size(header[0]))
		arrival->raw_header = header;
	if (term != TERM_NONE)
		return term;
	if (session->link.extended && arrival->segment.length != length - WIDE_HEADER_SIZE)
		return TERM_DDP_LOCAL;
	arrival->payload = header + length - arrival->segment.length;
	return TERM_NONE;
}

static bool continues_message(const struct session *session, const struct chunk *chunk,
			      const struct segment *segment)
{
	unsigned flow = flow_of(segment);

	return flow < FLOWS && session->in_message[flow] &&
	       session->message_in[flow] == get_be32(chunk->bytes + MESSAGE_NUMBER_AT);
}

/* False if the segment was placed as part of a message that has ended before it. */
static bool follow_message(struct session *session, const struct chunk *chunk,
			   const struct segment *segment)
{
	unsigned flow = flow_of(segment);
	bool continues = continues_message(session, chunk, segment);

	if (flow < FLOWS) {
		session->message_in[flow] = get_be32(chunk->bytes + MESSAGE_NUMBER_AT);
		session->in_message[flow] = !(segment->flags & SEGMENT_LAST);
	}
	if (!continues)
		session->offered_to = 0;
	return continues || !chunk->placed;
}

static enum link_result stop(struct session *session, roi_status status, enum term_code term,
			     const char *cause)
{
	reorder_clear(&session->in);
	session->trouble.cause[0] = '\0';
	session_end(session, status, term, "%s", cause);
	return report_trouble(session);
}

static enum link_result take_control(struct session *session, const struct chunk *chunk)
{
	uint16_t function = chunk_function(chunk);

	if (function == FUNCTION_TERMINATE)
		return stop(session, ROI_OK, TERM_NONE, "the peer has closed the connection");
	if (function == FUNCTION_CREDIT && session->link.extended)
		return LINK_AGAIN;
	return stop(session, ROI_PROTOCOL_ERROR, TERM_NONE,
		    "the peer sent a session control message out of turn");
}

/* LINK_AGAIN if the chunk was the link's own. */
static enum link_result take_segment(struct session *session, const struct chunk *chunk,
				     struct arrival *arrival)
{
	enum term_code term = decode(session, chunk, arrival);
	const struct segment *segment = &arrival->segment;

	if (term == TERM_NONE && session->link.extended) {
		give_credit(session, chunk);
		if (!follow_message(session, chunk, segment))
			term = TERM_DDP_LOCAL;
	}
	if (term != TERM_NONE)
		return stop(session, ROI_PROTOCOL_ERROR, term, "the peer sent a malformed DDP segment");
	if (UNLIKELY(session->rtr_response_due) && !segment->length &&
	    (segment->ulp & RDMAP_OPCODE_MASK) == RDMAP_READ_RESPONSE) {
		session->rtr_response_due = false;
		return LINK_AGAIN;
	}
	return LINK_DONE;
}

enum link_result segments_next(struct session *session, struct arrival *arrival)
{
	enum link_result result = LINK_AGAIN;

	arrival->raw_header = NULL;
	while (result == LINK_AGAIN) {
		chunk_free(session->lent);
		session->lent = NULL;
		if (!reorder_at(&session->in, 0))
			return report_trouble(session);

		struct chunk *chunk = session->lent = reorder_pop(&session->in);

		session->taken_at = 0;
		session->offered_to -= session->offered_to != 0;
		result = chunk->protocol == PROTOCOL_CONTROL ? take_control(session, chunk)
							     : take_segment(session, chunk, arrival);
	}
	return result;
}

/* An owner that polls does not wait for the thread. */
static void poll_association(struct session *session)
{
	if (!sctp_try_lock())
		return;
	if (session->association && !session->waiting)
		backend->poll(session->association->channel);
	sctp_unlock();
}

enum link_result segments_receive(struct link *link, struct arrival *arrival)
{
	struct session *session = session_of(link);

	if (!session->has_news)
		poll_association(session);
	if (!session->has_news)
		return LINK_AGAIN;
	session_enter(link);

	enum link_result result = segments_next(session, arrival);

	session->has_news = result != LINK_AGAIN;
	link->has_early = result == LINK_AGAIN && session->offered_to < session->in.span &&
			  (session->in_message[FLOW_REQUESTS] || session->in_message[FLOW_RESPONSES]);
	sctp_unlock();
	return result;
}

void segments_offer_early(struct link *link, early_placer *place, void *context)
{
	struct session *session = session_enter(link);
	struct arrival arrival;

	link->has_early = false;
	/* If the gap has closed meanwhile, nothing is early. */
	for (; !reorder_at(&session->in, 0) && session->offered_to < session->in.span;
	     session->offered_to++) {
		struct chunk *chunk = reorder_at(&session->in, session->offered_to);

		if (!chunk || chunk->offered || chunk->protocol != PROTOCOL_SEGMENT ||
		    decode(session, chunk, &arrival) != TERM_NONE ||
		    !continues_message(session, chunk, &arrival.segment))
			continue;
		chunk->offered = true;
		chunk->placed = place(context, &arrival);
	}
	sctp_unlock();
}
