#include "drivers/soft/transport/responder.h"

#include "base/checker.h"
#include "base/settings.h"
#include "drivers/soft/queues/failure.h"
#include "wire/bytes.h"
#include "wire/ddp.h"

#include <inttypes.h>
#include <string.h>

static const enum term_code tagged_terms[] = {
	[REFUSAL_BAD_KEY] = TERM_TAGGED_BAD_STAG, [REFUSAL_WRONG_SCOPE] = TERM_TAGGED_WRONG_STREAM,
	[REFUSAL_NO_RIGHT] = TERM_RDMAP_ACCESS,	  [REFUSAL_WRAP] = TERM_TAGGED_WRAP,
	[REFUSAL_BOUNDS] = TERM_TAGGED_BOUNDS,	  [REFUSAL_UNMAPPED] = TERM_TAGGED_BOUNDS,
};

static const enum term_code source_terms[] = {
	[REFUSAL_BAD_KEY] = TERM_RDMAP_BAD_STAG, [REFUSAL_WRONG_SCOPE] = TERM_RDMAP_WRONG_STREAM,
	[REFUSAL_NO_RIGHT] = TERM_RDMAP_ACCESS,	 [REFUSAL_WRAP] = TERM_RDMAP_WRAP,
	[REFUSAL_BOUNDS] = TERM_RDMAP_BOUNDS,	 [REFUSAL_UNMAPPED] = TERM_RDMAP_BOUNDS,
};

/* An access that the peer asks for. */
struct access {
	const char *name;
	uint32_t right, stag;
	uint64_t offset, length;
};

COLD static void drop_message(struct qp *qp)
{
	qp->counters.dropped++;
	qp_set_responder(qp, qp->in.arrival.segment.flags & SEGMENT_LAST ? RESPONDER_READY
									 : RESPONDER_DROPPING);
	qp->in.write_length = 0;
}

COLD static void refuse_access(struct qp *qp, const struct access *access, enum refusal refusal)
{
	bool tagged = qp->in.arrival.segment.flags & SEGMENT_TAGGED;
	char cause[CAUSE_SIZE];

	key_explain(cause, sizeof cause, access->stag, &qp->scope, access->right, access->offset,
		    access->length);
	if (checker && qp->in.state != RESPONDER_TERMINATING)
		checker->denied(qp->handle, access->stag, access->name, cause);
	if (!qp_is_reliable(qp)) {
		drop_message(qp);
		return;
	}
	qp_reject(qp, (tagged ? tagged_terms : source_terms)[refusal], ROI_WC_LOCAL_ACCESS_ERR,
		  "refused the peer's %s: %s", access->name, cause);
}

static inline bool check_access(struct qp *qp, const struct access *access)
{
	/* The program was not polling, so next time the peer need not wait for the thread. */
	bool grants = qp->progress.host->on_thread && qp->progress.link->ops->grant &&
		      qp->attr.type == ROI_QP_RC;
	roi_sge sge = {access->offset, (uint32_t)access->length, access->stag};

	if (!access->length ||
	    (sge.length == access->length &&
	     region_cache_allows(&qp->regions, qp->scope.pd, access->right, &sge, grants)))
		return true;

	struct key *key;
	enum refusal refusal =
		key_pin(access->stag, &qp->scope, access->right, access->offset, access->length, &key);

	if (UNLIKELY(refusal)) {
		refuse_access(qp, access, refusal);
		return false;
	}
	if (grants)
		region_cache_grant(&qp->regions, key, qp->params.access);
	key_unpin(key);
	return true;
}

/* An XRC request reaches the shared queue that it names, and that queue's protection domain. */
static bool find_xrc_target(struct qp *qp, uint32_t number)
{
	if (!qp->srq || qp->srq->number != number)
		qp->srq = xrcd_find(qp_xrcd(qp), number);
	if (!qp->srq) {
		qp_reject(qp, TERM_UNTAGGED_QUEUE, ROI_WC_FLUSHED,
			  "the peer named shared receive queue %#x, which is not in the XRC domain",
			  number);
		return false;
	}
	qp->scope.pd = qp->srq->pd;
	cq_activate(qp->srq->cq, &qp->progress);
	return true;
}

/* Whether this queue pair takes the request at all. */
static inline bool accepts(struct qp *qp, const struct segment *segment, const char *name,
			   uint32_t right)
{
	if (UNLIKELY((qp->params.access & right) != right || qp->attr.type == ROI_QP_XRC_SEND ||
		     (!qp_is_reliable(qp) && segment->queue == QUEUE_READ))) {
		if (qp_is_reliable(qp))
			qp_reject(
				qp, TERM_RDMAP_OPCODE, ROI_WC_FLUSHED,
				"refused the peer's %s: the queue pair's access flags do not allow it",
				name);
		else
			drop_message(qp);
		return false;
	}
	if (UNLIKELY(qp->state == ROI_QP_RTR) && !qp->announced) {
		qp->announced = true;
		roi_driver_event(qp->handle, ROI_QP_ESTABLISHED_EVENT, ROI_OK);
	}
	return !qp_xrcd(qp) || find_xrc_target(qp, segment->target);
}

/* Between roi ends the sender is told, and replays. Another peer cannot be, so its input is paused. */
COLD static enum sink lack_receive(struct qp *qp)
{
	struct inbound *in = &qp->in;

	if (!qp_is_reliable(qp)) {
		drop_message(qp);
		return SINK_DISCARD;
	}
	if (qp->progress.link->extended) {
		qp_set_responder(qp, RESPONDER_RNR_DUE);
		return SINK_DISCARD;
	}
	qp_set_responder(qp, RESPONDER_PAUSED);

	uint64_t now = clock_now();

	if (!in->deadline)
		in->deadline = now + settings()->receive_timeout_ms * MILLISECOND;
	if (now < in->deadline) {
		actor_wake_by(&qp->progress.actor, in->deadline);
		return SINK_UNDECIDED;
	}
	qp_reject(qp, TERM_UNTAGGED_NO_BUFFER, ROI_WC_FLUSHED,
		  "the peer's message found no receive within %u ms (see receive-timeout-ms)",
		  settings()->receive_timeout_ms);
	return SINK_DISCARD;
}

COLD static enum sink refuse_too_long(struct qp *qp, const struct segment *segment, uint64_t length)
{
	bool starts_outside = segment->message_offset > qp->receive.length;

	if (!qp_is_reliable(qp)) {
		receive_outgrown(qp, length);
		drop_message(qp);
		return SINK_DISCARD;
	}
	qp_reject(qp, starts_outside ? TERM_UNTAGGED_OFFSET : TERM_UNTAGGED_TOO_LONG,
		  ROI_WC_LOCAL_LENGTH_ERR,
		  "receive %#" PRIx64 " has room for %u bytes, and the peer's Send has %s%" PRIu64,
		  qp->receive.id, qp->receive.length, qp->progress.link->extended ? "" : "at least ",
		  length);
	return SINK_DISCARD;
}

/* A hole would pass the buffer's old bytes off as the peer's. An unreliable Send that was cut short
 * leaves its receive to the next. */
COLD static enum sink admit_out_of_place(struct qp *qp, const struct segment *segment)
{
	if (!qp_is_reliable(qp) && segment->message_offset == 0)
		return SINK_RECEIVE;
	qp_reject(qp, TERM_UNTAGGED_OFFSET, ROI_WC_FLUSHED,
		  "the peer's Send went on at offset %u, where %u was due", segment->message_offset,
		  qp->in.send_length);
	return SINK_DISCARD;
}

/* RFC 5041, 7.1, for untagged segments. */
enum sink responder_admit_send(struct qp *qp, const struct segment *segment)
{
	uint64_t length =
		MAX((uint64_t)segment->message_offset + segment->length, segment->message_length);

	if (UNLIKELY(segment->flags & SEGMENT_REPLAY))
		qp->in.write_length = 0;
	if (!accepts(qp, segment, "Send", 0))
		return SINK_DISCARD;
	if (UNLIKELY(!need_receive(qp, segment->queue)))
		return lack_receive(qp);
	if (UNLIKELY(segment->queue != qp->in.receive_queue)) {
		qp_reject(qp, TERM_DDP_LOCAL, ROI_WC_FLUSHED, "the peer mixed two untagged messages");
		return SINK_DISCARD;
	}
	if (UNLIKELY(length > qp->receive.length))
		return refuse_too_long(qp, segment, length);
	if (UNLIKELY(segment->message_offset != qp->in.send_length))
		return admit_out_of_place(qp, segment);
	return SINK_RECEIVE;
}

/* The same for tagged ones. */
enum sink responder_admit_write(struct qp *qp, const struct segment *segment)
{
	if (UNLIKELY(segment->flags & SEGMENT_REPLAY))
		qp->in.write_length = 0;

	/* A Write that will not fit touches nothing, even if its first segments would. */
	uint32_t left = segment->message_length - MIN(qp->in.write_length, segment->message_length);
	struct access access = {"Write", ROI_ACCESS_REMOTE_WRITE, segment->stag, segment->tagged_offset,
				MAX(segment->length, left)};

	if (!accepts(qp, segment, access.name, access.right))
		return SINK_DISCARD;
	if ((segment->flags & SEGMENT_IMMEDIATE) && UNLIKELY(!need_receive(qp, QUEUE_SEND)))
		return lack_receive(qp);
	/* Placing checks a Write of one segment. Only a lone one that woke the thread earns a grant. */
	if (access.length == segment->length &&
	    (!qp->progress.host->on_thread || qp->progress.host->spin_until))
		return SINK_WRITE;
	return check_access(qp, &access) ? SINK_WRITE : SINK_DISCARD;
}

/* False if the Send's invalidation was refused. RFC 5040, 5.3. */
static inline bool apply_send_opcode(struct qp *qp, const struct segment *segment,
				     roi_completion *completion)
{
	unsigned opcode = segment->ulp & RDMAP_OPCODE_MASK;

	if (opcode == RDMAP_SEND_SOLICITED || opcode == RDMAP_SEND_SOLICITED_INVALIDATE)
		completion->flags |= ROI_WC_SOLICITED;
	if (opcode != RDMAP_SEND_INVALIDATE && opcode != RDMAP_SEND_SOLICITED_INVALIDATE)
		return true;
	if (!key_invalidate(&qp->scope, segment->stag, true)) {
		qp_reject(qp, TERM_RDMAP_CANNOT_INVALIDATE, ROI_WC_MEM_MGT_OP_ERR,
			  "refused the peer's invalidation: %s", error_message());
		return false;
	}
	completion->flags |= ROI_WC_INVALIDATED;
	completion->invalidated_key = segment->stag;
	return true;
}

void responder_placed_send(struct qp *qp, const struct segment *segment)
{
	roi_completion completion = {.opcode = ROI_OP_RECEIVE,
				     .length = segment->message_offset + segment->length};

	qp->in.send_length = completion.length;
	if (!(segment->flags & SEGMENT_LAST))
		return;
	if (UNLIKELY(qp->attr.type == ROI_QP_DDP))
		completion.immediate = (uint64_t)segment->ulp << 32 | segment->stag;
	else if (!apply_send_opcode(qp, segment, &completion))
		return;
	finish_send(qp, segment, &completion);
}

void responder_placed_write(struct qp *qp, const struct segment *segment)
{
	struct inbound *in = &qp->in;

	in->write_length += segment->length;
	if (!(segment->flags & SEGMENT_IMMEDIATE))
		qp->progress.host->served++;
	if (!(segment->flags & SEGMENT_LAST))
		return;
	finish_write(qp, segment, in->write_length);
	in->write_length = 0;
	if (LIKELY(!(segment->flags & SEGMENT_IMMEDIATE) && qp->attr.type != ROI_QP_DDP))
		return;

	roi_completion completion = {.opcode = ROI_OP_RECEIVE_WRITE, .length = in->last_write_length};

	if (qp->attr.type == ROI_QP_DDP) {
		completion.id = segment->stag;
		completion.immediate = (uint64_t)segment->ulp << 32;
		qp_complete(qp, qp->receive_cq, &completion);
		return;
	}
	note_immediate(&completion, segment);
	receive_complete(qp, &completion);
}

void responder_refuse_receive(struct qp *qp, const struct buffer_list *list)
{
	char cause[CAUSE_SIZE];

	spans_explain(cause, sizeof cause, list);
	qp_reject(qp, TERM_RDMAP_LOCAL, ROI_WC_LOCAL_PROTECTION_ERR, "receive %#" PRIx64 " failed: %s",
		  qp->receive.id, cause);
}

void responder_refuse_write(struct qp *qp, const struct segment *segment, enum refusal refusal)
{
	refuse_access(qp,
		      &(struct access){"Write", ROI_ACCESS_REMOTE_WRITE, segment->stag,
				       segment->tagged_offset, segment->length},
		      refusal);
}

/* RFC 7306, 6.4. */
bool responder_take_immediate(struct qp *qp, const struct segment *segment, const uint8_t *body)
{
	bool solicited = (segment->ulp & RDMAP_OPCODE_MASK) == RDMAP_IMMEDIATE_SOLICITED;

	if (!accepts(qp, segment, "Immediate Data", 0))
		return true;
	if (!need_receive(qp, QUEUE_SEND))
		return lack_receive(qp) != SINK_UNDECIDED;
	qp->in.msn[QUEUE_SEND]++;
	count_request(qp, segment, 0);
	receive_complete(qp, &(roi_completion){
				     .opcode = ROI_OP_RECEIVE_WRITE,
				     .length = qp->in.last_write_length,
				     .flags = ROI_WC_IMMEDIATE | (solicited ? ROI_WC_SOLICITED : 0),
				     .immediate = get_be64(body),
			     });
	qp->in.last_write_length = 0;
	return true;
}

/* Makes sure that one more response can be queued (RFC 5040, 6.1). Linux's siw rounds the depth up to a
 * power of two.
 */
static bool make_room_for_response(struct qp *qp)
{
	const struct link *link = qp->progress.link;
	struct ring *ring = &qp->responses;
	uint32_t depth = link->extended ? MAX_READ_DEPTH
			 : link->ird	? round_up_power_of_two(link->ird)
					: 0;

	/* The request says how many responses its sender has. Only a channel may need the others again.
	 */
	uint32_t answered = (uint32_t)qp->in.arrival.segment.immediate;

	ring->first = link->host && answered - ring->first < qp->out.response - ring->first
			      ? answered
			      : qp->out.response;
	if (ring_count(ring) >= depth) {
		qp_reject(qp, TERM_RDMAP_STREAM, ROI_WC_FLUSHED,
			  "the peer has more than the agreed %u Reads and atomics in flight", depth);
		return false;
	}
	ring->stride = sizeof(struct response);
	if (ring_is_full(ring) && ring_resize(ring, MAX(2 * ring->capacity, 4U))) {
		qp_reject(qp, TERM_RDMAP_LOCAL, ROI_WC_FLUSHED, "%s", error_message());
		return false;
	}
	return true;
}

static void queue_response(struct qp *qp, const struct segment *segment, struct response response)
{
	response.pd = qp->scope.pd;
	response.msn = qp->in.msn[QUEUE_READ]++;
	*(struct response *)ring_at(&qp->responses, qp->responses.end++) = response;
	qp->progress.host->served++;
	count_request(qp, segment, 0);
}

void responder_take_read(struct qp *qp, const struct segment *segment, const uint8_t *body)
{
	struct read_request read;

	read_request_decode(body, &read);

	struct access access = {"Read", ROI_ACCESS_REMOTE_READ, read.source_stag, read.source_offset,
				read.length};

	if (accepts(qp, segment, access.name, access.right) && make_room_for_response(qp) &&
	    check_access(qp, &access))
		queue_response(qp, segment, (struct response){.read = read});
}

static uint64_t apply_atomic(const void *request, uint64_t word)
{
	return atomic_result(request, word);
}

static void run_atomic(struct qp *qp, const struct segment *segment,
		       const struct atomic_request *request, const struct access *access)
{
	roi_sge sge = {access->offset, WORD_SIZE, access->stag};
	struct atomic_response response = {.id = request->id};
	struct spans spans;
	enum refusal refusal = spans_pin(
		&spans, &(struct buffer_list){&sge, 1, access->right, &qp->scope}, 0, WORD_SIZE);

	if (refusal) {
		refuse_access(qp, access, refusal);
		return;
	}

	bool is_aligned = spans_are_word(&spans);
	bool updated =
		is_aligned && spans_update_word(&spans, apply_atomic, request, &response.original);

	spans_unpin(&spans);
	/* The right to write is none to read. */
	if (request->operation == ATOMIC_WRITE)
		response.original = 0;
	if (updated)
		queue_response(qp, segment, (struct response){.is_atomic = true, .atomic = response});
	else if (is_aligned)
		refuse_access(qp, access, REFUSAL_UNMAPPED);
	else
		qp_reject(qp, TERM_RDMAP_STREAM, ROI_WC_FLUSHED,
			  "refused the peer's atomic: %#" PRIx64 " is not 8 aligned bytes in memory",
			  request->offset);
}

static void take_flush(struct qp *qp, const struct segment *segment,
		       const struct atomic_request *request)
{
	struct flush flush = {
		.stag = request->stag,
		.rights = (request->compare & FLUSH_GLOBAL ? ROI_ACCESS_FLUSH_GLOBAL : 0) |
			  (request->compare & FLUSH_PERSISTENT ? ROI_ACCESS_FLUSH_PERSISTENT : 0),
		.address = request->offset,
		.length = request->operand,
		.whole_region = request->compare & FLUSH_WHOLE_REGION,
	};

	if (!flush.rights)
		qp_reject(qp, TERM_RDMAP_OPCODE, ROI_WC_FLUSHED,
			  "the peer asked for a Flush of no kind");
	if (!flush.rights || !accepts(qp, segment, "Flush", flush.rights) ||
	    !make_room_for_response(qp))
		return;

	enum refusal refusal = spans_flush(&flush, &qp->scope);

	if (refusal)
		refuse_access(qp,
			      &(struct access){"Flush", flush.rights, flush.stag, flush.address,
					       flush.length},
			      refusal);
	else if (flush.error)
		qp_reject(qp, TERM_RDMAP_LOCAL, ROI_WC_FLUSHED,
			  "cannot do the peer's Flush of key %#x: %s", flush.stag,
			  strerror(flush.error));
	else
		queue_response(qp, segment,
			       (struct response){.is_atomic = true, .atomic.id = request->id});
}

/* RFC 7306, 5.1 and 8.2. */
void responder_take_atomic(struct qp *qp, const struct segment *segment, const uint8_t *body)
{
	struct atomic_request request;

	atomic_request_decode(body, &request);
	if (qp->progress.link->extended && request.operation == ATOMIC_FLUSH) {
		take_flush(qp, segment, &request);
		return;
	}

	bool writes = qp->progress.link->extended && request.operation == ATOMIC_WRITE;
	struct access access = {writes ? "Atomic Write" : "atomic",
				writes ? ROI_ACCESS_REMOTE_WRITE : ROI_ACCESS_REMOTE_ATOMIC,
				request.stag, request.offset, sizeof(uint64_t)};

	if (!accepts(qp, segment, access.name, access.right) || !make_room_for_response(qp))
		return;
	if (!writes && request.operation != ATOMIC_FETCH_ADD &&
	    request.operation != ATOMIC_COMPARE_SWAP)
		qp_reject(qp, TERM_RDMAP_OPCODE, ROI_WC_FLUSHED,
			  "the peer asked for unknown atomic operation %u", request.operation);
	else if (request.offset % sizeof(uint64_t))
		qp_reject(qp, TERM_RDMAP_STREAM, ROI_WC_FLUSHED,
			  "refused the peer's atomic: address %#" PRIx64 " is not a multiple of 8",
			  request.offset);
	else
		run_atomic(qp, segment, &request, &access);
}

static enum step send_atomic_response(struct qp *qp, const struct response *response)
{
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_ATOMIC_RESPONSE,
		.queue = QUEUE_ATOMIC_RESPONSE,
		.msn = qp->out.msn[QUEUE_ATOMIC_RESPONSE],
	};
	uint8_t body[RDMAP_ATOMIC_RESPONSE_SIZE];

	atomic_response_encode(body, &response->atomic);
	if (!segmenter_send_whole(qp, &header, body, sizeof body, 0))
		return STEP_BLOCKED;
	qp->out.msn[QUEUE_ATOMIC_RESPONSE]++;
	return STEP_FINISHED;
}

/* The key was revoked, or a page went missing, after the Read had been accepted. */
COLD static void abandon_read(struct qp *qp, const struct response *response,
			      const struct buffer_list *list)
{
	struct segment header = {
		.ulp = RDMAP_VERSION_1 | RDMAP_READ_REQUEST,
		.flags = SEGMENT_LAST,
		.queue = QUEUE_READ,
		.msn = response->msn,
	};
	struct read_request rest = response->read;
	enum refusal refusal = spans_check(list, rest.length);
	char cause[CAUSE_SIZE];

	rest.sink_offset += qp->out.response_offset;
	rest.source_offset += qp->out.response_offset;
	rest.length -= qp->out.response_offset;
	struct terminate terminate = {
		.term = (uint16_t)source_terms[refusal ? refusal : REFUSAL_UNMAPPED],
		.has_header = true,
		.has_read_request = true,
		.segment_length = DDP_UNTAGGED_HEADER + RDMAP_READ_REQUEST_SIZE,
	};
	ddp_encode(terminate.header, &header);
	read_request_encode(terminate.read_request, &rest);
	qp_set_terminate(qp, &terminate);
	qp->failure.event = ROI_QP_ACCESS_ERROR_EVENT;
	spans_explain(cause, sizeof cause, list);
	qp_report(qp, "cannot finish the peer's Read: %s", cause);
}

/* RFC 5040, 5.2.2. The memory is read as the response goes, so its key is checked again. */
static enum step send_read_response(struct qp *qp, const struct response *response)
{
	const struct read_request *read = &response->read;
	struct key_scope scope = {response->pd, qp->scope.qp_serial};
	roi_sge source = {read->source_offset, read->length, read->source_stag};
	struct message message = {
		.header = {.ulp = RDMAP_VERSION_1 | RDMAP_READ_RESPONSE,
			   .flags = SEGMENT_TAGGED,
			   .stag = read->sink_stag,
			   .tagged_offset = read->sink_offset,
			   .message_length = read->length},
		.list = {&source, 1, ROI_ACCESS_REMOTE_READ, &scope},
	};
	enum step step = segmenter_send(qp, &message, &qp->out.response_offset);

	if (UNLIKELY(step == STEP_REFUSED))
		abandon_read(qp, response, &message.list);
	if (step == STEP_FINISHED)
		qp->counters.bytes_served += read->length;
	return step;
}

enum step responder_step(struct qp *qp)
{
	const struct response *response = ring_at(&qp->responses, qp->out.response);
	uint32_t sent_before = qp->out.response_offset;
	enum step step = response->is_atomic ? send_atomic_response(qp, response)
					     : send_read_response(qp, response);

	if (UNLIKELY(qp->in.state == RESPONDER_TERMINATING) &&
	    (step == STEP_FINISHED || qp->out.response_offset != sent_before))
		qp_put_off_terminate(qp);
	if (step == STEP_FINISHED) {
		qp->out.response++;
		qp->out.response_offset = 0;
	}
	return step;
}
