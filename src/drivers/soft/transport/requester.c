#include "drivers/soft/transport/requester.h"

#include "base/checker.h"
#include "base/cores.h"
#include "base/settings.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/request_header.h"
#include "wire/bytes.h"

enum { MAX_DIRECT_COPY = 4 << 20, FIRST_WINDOW = 32, LAST_WINDOW = 1024 };
enum { SHORTEST_DIRECT_RUN = 16, LONGEST_DIRECT_RUN = 1024, WAKING_READS = 4 };

/* Mellanox adapters store the depth's logarithm, so programs that run on them may leave it at 0. */
static uint32_t read_depth(const struct qp *qp)
{
	const struct link *link = qp->progress.link;

	return link->extended ? MAX(qp->params.read_depth, 1U) : link->ord;
}

struct request *requester_choose(struct qp *qp)
{
	struct request *request = send_queue_next(qp);
	const struct outbound *out = &qp->out;

	if (!request || UNLIKELY(qp_awaits_receive(qp) || out->state == REQUESTER_INTERRUPTED ||
				 qp->in.state == RESPONDER_TERMINATING))
		return NULL;
	if (UNLIKELY(out->window) && out->sequence - out->acked >= out->window)
		return NULL;
	if ((request->flags & ROI_SEND_FENCE) && out->reads)
		return NULL;
	/* An earlier request may use the key, and may yet be replayed. */
	if (request->opcode == ROI_OP_INVALIDATE && !request->done && qp->sq.completed != qp->sq.sent)
		return NULL;
	/* RFC 5040, 6.1. */
	if (request_has_response(request) && out->reads && out->reads >= read_depth(qp))
		return NULL;
	return request;
}

COLD static enum step halt(struct qp *qp, roi_wc_status status, const char *cause)
{
	send_queue_halt(qp, status, cause);
	return STEP_FINISHED;
}

COLD static enum step refuse_memory(struct qp *qp, const struct request *request)
{
	struct buffer_list list = request_buffers(qp, request);
	char cause[CAUSE_SIZE];

	spans_explain(cause, sizeof cause, &list);
	send_queue_halt(qp, ROI_WC_LOCAL_PROTECTION_ERR, cause);
	return STEP_FINISHED;
}

static enum step run_local(struct qp *qp, struct request *request)
{
	if (!request->done)
		request->done = request->opcode == ROI_OP_BIND ? window_bind(&qp->scope, &request->bind)
				: request->opcode == ROI_OP_INVALIDATE
					? key_invalidate(&qp->scope, request->remote_key, false)
					: region_fast_register(&qp->scope, &request->fast_register);
	if (!request->done)
		return halt(qp, ROI_WC_MEM_MGT_OP_ERR, error_message());
	qp->sq.sent++;
	return STEP_FINISHED;
}

static bool is_lone(const struct qp *qp, const struct request *request)
{
	if (qp->sq.completed != qp->sq.sent || qp->sq.sent + 1 != qp->sq.ring.end || qp->out.offset ||
	    qp->out.state != REQUESTER_SENDING)
		return false;
	if (!request->length || request->length > MAX_DIRECT_COPY ||
	    (request->flags & ROI_SEND_IMMEDIATE))
		return false;
	return qp->send_cq->polls != qp->out.polls_at_direct ||
	       clock_now() - qp->out.direct_at > LONE_POST_GAP;
}

/* A ring answers a short Read several times sooner, if the peer's thread is awake. It stays so only
 * while requests keep coming, so a run of direct ones is broken now and then, more seldom each time. */
static bool wakes_peer(struct outbound *out, const struct request *request)
{
	uint64_t now = clock_now();

	if (request->opcode != ROI_OP_READ || request->length > LINK_WHOLE_PAYLOAD ||
	    now - out->direct_at > SPIN_TIME)
		return false;

	unsigned run = ++out->direct_run,
		 period = MIN(round_up_power_of_two(run) / 2, (unsigned)LONGEST_DIRECT_RUN);

	return run > SHORTEST_DIRECT_RUN && run % period <= WAKING_READS && cores_are_free(now);
}

/* Does a lone Write or Read in the peer's memory, so that it does not wait for a busy target. */
static bool copy_directly(struct qp *qp, struct request *request)
{
	struct link *link = qp->progress.link;
	struct buffer_list list = request_buffers(qp, request);
	struct spans spans = {.count = 0};
	int count = 1;

	if (request->flags & ROI_SEND_INLINE)
		spans.iov[0] = (struct iovec){request->sge, request->length};
	else if (spans_pin(&spans, &list, 0, request->length))
		return false;
	else
		count = spans.count;
	request->done =
		!spans.indirect &&
		link->ops->copy_direct(link, 0, request->opcode == ROI_OP_WRITE, request->remote_key,
				       request->remote_address, spans.iov, count);
	spans_unpin(&spans);
	if (!request->done)
		return false;
	qp->sq.sent++;
	qp->counters.direct++;
	qp->out.polls_at_direct = qp->send_cq->polls;
	qp->out.direct_at = clock_now();
	return true;
}

static uint8_t replay_flag(const struct qp *qp)
{
	return qp->out.state == REQUESTER_REPLAYING && qp->progress.link->extended ? SEGMENT_REPLAY : 0;
}

/* RFC 7306, 6.3. */
static enum step send_immediate_data(struct qp *qp, const struct request *request)
{
	enum rdmap_opcode opcode =
		request->flags & ROI_SEND_SOLICITED ? RDMAP_IMMEDIATE_SOLICITED : RDMAP_IMMEDIATE;
	struct segment header = {.ulp = (uint8_t)(RDMAP_VERSION_1 | opcode),
				 .msn = qp->out.msn[QUEUE_SEND]};
	uint8_t body[RDMAP_IMMEDIATE_SIZE];

	put_be64(body, request->immediate);
	if (!segmenter_send_whole(qp, &header, body, sizeof body, 0))
		return STEP_BLOCKED;
	qp->out.msn[QUEUE_SEND]++;
	qp->out.immediate_is_next = false;
	return STEP_FINISHED;
}

static inline enum step send_data(struct qp *qp, const struct request *request)
{
	struct message message = {.bytes = NULL};

	if (UNLIKELY(qp->out.immediate_is_next))
		return send_immediate_data(qp, request);
	data_header(&message.header, qp, request, request_queue(qp, request),
		    qp->progress.link->extended);
	message.header.flags |= replay_flag(qp);
	/* Its upper protocol is the program's own. */
	if (UNLIKELY(qp->attr.type == ROI_QP_DDP)) {
		message.header.ulp = (uint8_t)(request->immediate >> 32);
		if (request->opcode == ROI_OP_SEND)
			message.header.stag = (uint32_t)request->immediate;
	}
	if (request->flags & ROI_SEND_INLINE)
		message.bytes = (const uint8_t *)request->sge;
	else
		message.list = request_buffers(qp, request);

	enum step step = segmenter_send(qp, &message, &qp->out.offset);

	if (UNLIKELY(request->flags & ROI_SEND_IMMEDIATE) && step == STEP_FINISHED &&
	    !qp->progress.link->extended) {
		qp->out.immediate_is_next = true;
		return STEP_MORE;
	}
	return step;
}

/* RFC 5040, 5.2.1, and RFC 7306, 5.2.1. */
static enum step send_read_or_atomic(struct qp *qp, const struct request *request)
{
	static const uint8_t operations[] = {
		[ROI_OP_FETCH_ADD] = ATOMIC_FETCH_ADD,
		[ROI_OP_COMPARE_SWAP] = ATOMIC_COMPARE_SWAP,
		[ROI_OP_ATOMIC_WRITE] = ATOMIC_WRITE,
		[ROI_OP_FLUSH] = ATOMIC_FLUSH,
	};
	bool is_read = request->opcode == ROI_OP_READ;
	uint8_t body[RDMAP_ATOMIC_REQUEST_SIZE];
	struct segment header = {0};

	if (is_read)
		read_request_encode(body, &(struct read_request){
						  .sink_stag = qp->out.sink_stag + qp->out.sequence,
						  .length = request->length,
						  .source_stag = request->remote_key,
						  .source_offset = request->remote_address,
					  });
	else
		atomic_request_encode(body, &(struct atomic_request){
						    .operation = operations[request->opcode],
						    .id = qp->out.sequence,
						    .stag = request->remote_key,
						    .offset = request->remote_address,
						    .operand = request->atomic.operand,
						    .operand_mask = request->atomic.operand_mask,
						    .compare = request->atomic.compare,
						    .compare_mask = request->atomic.compare_mask,
					    });
	request_header(&header, qp, request, is_read ? RDMAP_READ_REQUEST : RDMAP_ATOMIC_REQUEST,
		       QUEUE_READ, qp->progress.link->extended);
	header.flags |= replay_flag(qp);
	header.immediate = qp->in.answered;
	if (!segmenter_send_whole(qp, &header, body,
				  is_read ? RDMAP_READ_REQUEST_SIZE : RDMAP_ATOMIC_REQUEST_SIZE, 0))
		return STEP_BLOCKED;
	qp->out.reads++;
	return STEP_FINISHED;
}

/* Why a peer that is not roi cannot take the request, or NULL. */
static const char *standard_obstacle(const struct qp *qp, const struct request *request)
{
	if (request->opcode == ROI_OP_SEND && (request->flags & ROI_SEND_IMMEDIATE))
		return "standard iWARP has no Send with immediate data, and the connection is standard";
	if (request->opcode >= ROI_OP_ATOMIC_WRITE)
		return "standard iWARP has no such operation, and the connection is standard";
	if (request_has_response(request) && !qp->progress.link->ord)
		return "the connection was made with a read depth of 0";
	return NULL;
}

/* Whether the request has been dealt with before its first segment. */
static inline bool is_done_at_once(struct qp *qp, struct request *request)
{
	const struct link *link = qp->progress.link;
	const char *obstacle = link->extended ? NULL : standard_obstacle(qp, request);
	struct buffer_list list = request_buffers(qp, request);

	if (UNLIKELY(obstacle)) {
		halt(qp, ROI_WC_LOCAL_OP_ERR, obstacle);
		return true;
	}
	if (UNLIKELY(request->length > MAX_MESSAGE)) {
		halt(qp, ROI_WC_LOCAL_LENGTH_ERR, "it is longer than the limit of 1 GiB");
		return true;
	}
	/* A list that is sent in one step is checked by that step. */
	if (!(request->flags & ROI_SEND_INLINE) && list.count > (list.right ? 0 : 1) &&
	    !(list.count == 1 && request->length &&
	      region_cache_allows(&qp->regions, list.scope->pd, list.right, list.sge, false)) &&
	    UNLIKELY(spans_check(&list, request->length))) {
		refuse_memory(qp, request);
		return true;
	}
	return link->ops->copy_direct &&
	       (request->opcode == ROI_OP_WRITE || request->opcode == ROI_OP_READ) &&
	       qp->attr.type == ROI_QP_RC && is_lone(qp, request) && !wakes_peer(&qp->out, request) &&
	       copy_directly(qp, request);
}

enum step requester_step(struct qp *qp, struct request *request)
{
	struct outbound *out = &qp->out;

	if (UNLIKELY(request->status || request->injection) && inject_fate(qp, request))
		return STEP_FINISHED;
	if (UNLIKELY(request_is_local(request)))
		return run_local(qp, request);
	if (!out->offset && !out->immediate_is_next && is_done_at_once(qp, request))
		return STEP_FINISHED;

	enum step step = request_has_response(request) ? send_read_or_atomic(qp, request)
						       : send_data(qp, request);

	if (UNLIKELY(step == STEP_REFUSED))
		return refuse_memory(qp, request);
	if (UNLIKELY(out->state == REQUESTER_REPLAYING) && step != STEP_BLOCKED)
		qp_set_requester(qp, REQUESTER_SENDING);
	if (step != STEP_FINISHED)
		return step;
	out->offset = 0;
	request_sent(qp, request, request_queue(qp, request));
	return STEP_FINISHED;
}

void requester_go_back(struct qp *qp)
{
	struct outbound *out = &qp->out;

	while (out->sequence != out->acked) {
		const struct request *request = send_queue_at(&qp->sq, --qp->sq.sent);
		int queue = request_queue(qp, request);

		qp->sq.halted = false;
		if (request->done || request->status)
			continue;
		out->sequence--;
		out->reads -= request_has_response(request);
		if (queue != TAGGED)
			out->msn[queue]--;
	}
	out->offset = 0;
}

void requester_rewind(struct qp *qp)
{
	requester_go_back(qp);
	qp_set_requester(qp, qp_awaits_receive(qp) ? REQUESTER_RNR_WAIT : REQUESTER_REPLAYING);
	qp->out.window = FIRST_WINDOW;
}

void requester_take_ack(struct qp *qp, uint32_t ack)
{
	struct outbound *out = &qp->out;

	if (UNLIKELY(ack - out->acked > out->sequence - out->acked)) {
		qp_reject_response(qp, TERM_RDMAP_STREAM,
				   "the peer acknowledged a request that was not sent");
		return;
	}
	if (UNLIKELY(out->window) && (out->window += ack - out->acked) > LAST_WINDOW)
		out->window = 0;
	out->acked = ack;
	out->rnr_deadline = 0;
	send_queue_retire(qp);
}

void requester_take_rnr(struct qp *qp, const struct segment *segment)
{
	struct outbound *out = &qp->out;
	unsigned retries = qp->connection.by == CONNECTED_BY_RDMA_CM ? qp->connection.peer_rnr_retry
								     : qp->params.rnr_retry;

	if (out->acked == out->sequence && !out->offset && !qp->sq.halted) {
		qp_reject_response(qp, TERM_RDMAP_STREAM,
				   "the peer turned down a request that was not sent");
		return;
	}
	qp_set_requester(qp, REQUESTER_TOLD_RNR);
	if (!out->rnr_deadline) {
		uint64_t now = clock_now();

		out->rnr_deadline = rnr_give_up_at(retries, segment->immediate,
						   settings()->timeouts == TIMEOUTS_EXACT, now);
		out->rnr_overdue_at = rnr_give_up_at(retries, segment->immediate, true, now);
	}
	actor_wake_by(&qp->progress.actor, out->rnr_deadline);
}

void requester_take_ready(struct qp *qp)
{
	if (UNLIKELY(checker) && qp->out.rnr_deadline &&
	    has_passed(qp->out.rnr_overdue_at, clock_now()))
		checker->overdue(qp->handle, "a receive (see rnr_retry and the peer's min_rnr_timer)");
	if (qp_awaits_receive(qp))
		qp_set_requester(qp, qp_must_rewind(qp) ? REQUESTER_REWINDING : REQUESTER_REPLAYING);
}

/* The oldest Read or atomic that awaits its response, if the peer can know of it. */
static struct request *awaited(const struct qp *qp)
{
	for (uint32_t i = qp->sq.completed; qp->out.reads && i != qp->sq.sent; i++) {
		struct request *request = send_queue_at(&qp->sq, i);

		if (request_has_response(request) && !request->done)
			return !qp_uses_acks(qp) || (int32_t)(qp->out.acked - request->sequence) > 0
				       ? request
				       : NULL;
	}
	return NULL;
}

static void finish(struct qp *qp, struct request *request)
{
	/* A response proves that all before it has been carried out. */
	if ((int32_t)(qp->out.acked - request->sequence) <= 0)
		qp->out.acked = request->sequence + 1;
	request->done = true;
	qp->out.reads--;
	qp->in.answered++;
	qp->in.response_length = 0;
	send_queue_retire(qp);
}

void requester_take_atomic_response(struct qp *qp, const uint8_t *body)
{
	struct request *request = awaited(qp);
	struct atomic_response response;

	atomic_response_decode(body, &response);
	if (!request || request->opcode == ROI_OP_READ || response.id != request->sequence) {
		qp_reject_response(qp, TERM_RDMAP_OPCODE,
				   "the peer answered an atomic that was not asked");
		return;
	}

	struct buffer_list list = request_buffers(qp, request);

	if (!list.count ||
	    !buffer_list_write(&list, 0, (const uint8_t *)&response.original, request->length, true))
		finish(qp, request);
	else
		qp_fail_sink(qp, &list);
}

/* RFC 5040, 5.2.2. */
enum sink requester_admit_read_response(struct qp *qp, const struct segment *segment)
{
	const struct request *request = awaited(qp);
	uint32_t have = qp->in.response_length;

	if (!request || request->opcode != ROI_OP_READ)
		qp_reject_response(qp, TERM_RDMAP_OPCODE,
				   "the peer answered a Read that was not asked");
	else if (segment->length && segment->stag != qp->out.sink_stag + request->sequence)
		qp_reject_response(qp, TERM_TAGGED_BAD_STAG, "a Read Response names the wrong buffer");
	else if ((segment->length && segment->tagged_offset != have) ||
		 segment->length > request->length - have ||
		 ((segment->flags & SEGMENT_LAST) && have + segment->length != request->length))
		qp_reject_response(qp, TERM_TAGGED_BOUNDS, "a Read Response does not fit its Read");
	else
		return SINK_READ;
	return SINK_DISCARD;
}

uint32_t requester_read_length(const struct qp *qp)
{
	const struct request *request = awaited(qp);

	return request && request->opcode == ROI_OP_READ ? request->length : 0;
}

struct buffer_list requester_read_sink(const struct qp *qp)
{
	return request_buffers(qp, awaited(qp));
}

void requester_placed_read_response(struct qp *qp, const struct segment *segment)
{
	qp->in.response_length += segment->length;
	if (segment->flags & SEGMENT_LAST)
		finish(qp, awaited(qp));
}
