#include "drivers/soft/queues/failure.h"

#include "base/settings.h"
#include "base/stack.h"
#include "wire/ddp.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static bool has_notes(struct qp *qp)
{
	if (!qp->notes && (qp->notes = calloc(1, sizeof *qp->notes)))
		qp->notes->terminate.term = qp->failure.term;
	return qp->notes;
}

const char *qp_cause(const struct qp *qp)
{
	return qp->notes ? qp->notes->cause : "";
}

const char *qp_trouble(const struct qp *qp)
{
	return qp->notes ? qp->notes->trouble : "";
}

void qp_note_trouble(struct qp *qp, const char *format, ...)
{
	if (has_notes(qp))
		FORMAT_INTO(qp->notes->trouble, format);
}

void qp_set_terminate(struct qp *qp, const struct terminate *terminate)
{
	qp->failure.term = terminate->term;
	if (has_notes(qp))
		qp->notes->terminate = *terminate;
}

struct terminate qp_terminate(const struct qp *qp)
{
	return qp->notes ? qp->notes->terminate : (struct terminate){.term = qp->failure.term};
}

void qp_forget_failure(struct qp *qp)
{
	free(qp->notes);
	qp->notes = NULL;
	qp->failure = (struct failure){.term = TERM_NONE};
}

static void report(struct qp *qp, enum log_level level, const char *cause)
{
	const struct link *link = qp->progress.link;

	qp->counters.errors++;
	if (has_notes(qp) && !qp->notes->cause[0])
		stack_format(qp->notes->cause, sizeof qp->notes->cause, "%.*s", CAUSE_SIZE - 1, cause);
	LOG_AT(level, "queue pair %#x%s%s: %s", qp->number, link ? " to " : "",
	       link ? address_text(&link->peer).text : "", cause);
}

void qp_report(struct qp *qp, const char *format, ...)
{
	char cause[2 * CAUSE_SIZE];
	va_list arguments;

	va_start(arguments, format);
	stack_vformat(cause, sizeof cause, format, arguments);
	va_end(arguments);
	report(qp, LOG_LEVEL_ERROR, cause);
}

/* A job's processes end in any order, and libraries expect their last requests to find a peer gone. */
void qp_report_loss(struct qp *qp)
{
	bool peer_has_left = qp->connection.has_met_peer && !qp->connection.is_cut_off;

	report(qp, peer_has_left ? LOG_LEVEL_WARN : LOG_LEVEL_ERROR, qp_trouble(qp));
}

static void record(struct qp *qp, roi_wc_status send_status, roi_status end_status, bool is_lost_link)
{
	assert(progress_is_mine(&qp->progress));
	if (qp_has_failed(qp))
		return;
	qp->progress.has_failure = true;
	qp->failure.send_status = (uint8_t)send_status;
	qp->failure.end_status = (uint8_t)end_status;
	qp->failure.is_lost_link = is_lost_link;
}

void qp_fail_quietly(struct qp *qp, roi_wc_status status)
{
	bool broke_protocol = qp->failure.term != TERM_NONE || qp->failure.event;

	record(qp, status, broke_protocol ? ROI_PROTOCOL_ERROR : ROI_CONNECTION_LOST, false);
}

void qp_fail(struct qp *qp, roi_wc_status status, const char *cause)
{
	if (qp_has_failed(qp))
		return;
	qp_report(qp, "%s", cause);
	qp_fail_quietly(qp, status);
}

/* Without a Terminate, a standard peer would take the close for an orderly end: RFC 5040, 7.1. */
void qp_fail_locally(struct qp *qp, roi_wc_status status)
{
	const struct link *link = qp->progress.link;

	if (qp_has_failed(qp))
		return;
	qp_fail_quietly(qp, status);
	if (link && !link->extended && qp->failure.term == TERM_NONE)
		qp_set_terminate(qp, &(struct terminate){.term = TERM_RDMAP_LOCAL});
}

/* Prepares a Terminate that quotes the segment that has just arrived: RFC 5040, 4.8. */
static void fill_quote(const struct qp *qp, enum term_code term, struct terminate *terminate)
{
	const struct arrival *arrival = &qp->in.arrival;
	const struct segment *segment = &arrival->segment;
	bool is_local = (term & 0x0f00) == 0;

	*terminate = (struct terminate){.term = (uint16_t)term};
	if (is_local || (!arrival->raw_header && !qp->in.sink))
		return;
	if (arrival->raw_header)
		memcpy(terminate->header, arrival->raw_header, ddp_header_size(arrival->raw_header[0]));
	else
		ddp_encode(terminate->header, segment);
	terminate->has_header = true;
	terminate->segment_length =
		(uint16_t)MIN(ddp_header_size(terminate->header[0]) + segment->length, UINT16_MAX);
	terminate->has_read_request = term < TERM_DDP_LOCAL && qp->in.sink && arrival->payload &&
				      segment->ulp == (RDMAP_VERSION_1 | RDMAP_READ_REQUEST) &&
				      segment->length == RDMAP_READ_REQUEST_SIZE;
	if (terminate->has_read_request)
		memcpy(terminate->read_request, arrival->payload, RDMAP_READ_REQUEST_SIZE);
}

static void quote_arrival(struct qp *qp, enum term_code term)
{
	struct terminate terminate;

	fill_quote(qp, term, &terminate);
	qp_set_terminate(qp, &terminate);
}

static bool is_protection_error(uint16_t term)
{
	return (term & 0x0f00) == 0x0100 && term < TERM_MPA_CLOSED && term != TERM_TAGGED_VERSION;
}

static roi_event_code event_of(uint16_t term)
{
	if ((term & 0x0f00) == 0)
		return ROI_QP_FATAL_EVENT;
	return is_protection_error(term) ? ROI_QP_ACCESS_ERROR_EVENT : ROI_QP_REQUEST_ERROR_EVENT;
}

void qp_reject(struct qp *qp, enum term_code term, roi_wc_status receive_status, const char *format,
	       ...)
{
	struct inbound *in = &qp->in;
	char cause[2 * CAUSE_SIZE];
	va_list arguments;

	if (in->state == RESPONDER_TERMINATING || qp_has_failed(qp))
		return;
	va_start(arguments, format);
	stack_vformat(cause, sizeof cause, format, arguments);
	va_end(arguments);
	qp_report(qp, "%s", cause);
	quote_arrival(qp, term);
	/* The program learns of it once: from the receive if there is one, else from an event. */
	if (in->has_receive && receive_status != ROI_WC_FLUSHED)
		receive_complete(qp,
				 &(roi_completion){.status = receive_status, .opcode = ROI_OP_RECEIVE});
	else
		qp->failure.event = (uint8_t)event_of((uint16_t)term);
	if (!qp_uses_acks(qp) || !qp_owes_response(qp)) {
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
		return;
	}
	qp_set_responder(qp, RESPONDER_TERMINATING);
	qp_put_off_terminate(qp);
	actor_wake_by(&qp->progress.actor, in->deadline);
}

void qp_put_off_terminate(struct qp *qp)
{
	qp->in.deadline = clock_now() + settings()->peer_timeout_ms * MILLISECOND;
}

void qp_reject_response(struct qp *qp, enum term_code term, const char *cause)
{
	quote_arrival(qp, term);
	if (!qp_has_pending_send(qp))
		qp->failure.event = (uint8_t)event_of((uint16_t)term);
	qp_fail(qp, ROI_WC_BAD_RESPONSE_ERR, cause);
}

void qp_fail_sink(struct qp *qp, const struct buffer_list *list)
{
	char cause[CAUSE_SIZE];

	spans_explain(cause, sizeof cause, list);
	qp_report(qp, "a response cannot be placed: %s", cause);
	qp_fail_locally(qp, ROI_WC_LOCAL_PROTECTION_ERR);
}

static roi_wc_status status_of(uint16_t term)
{
	if (is_protection_error(term))
		return ROI_WC_REMOTE_ACCESS_ERR;
	if (term == TERM_UNTAGGED_NO_BUFFER)
		return ROI_WC_RNR_EXCEEDED_ERR;
	return (term & 0x0f00) == 0 ? ROI_WC_REMOTE_OP_ERR : ROI_WC_REMOTE_INVALID_ERR;
}

/* The wire has no code for an operation that a queue pair's access flags forbid. */
static const char *refusal_text(uint16_t term)
{
	return term == TERM_RDMAP_OPCODE ? "its queue pair's type or access flags forbid it"
					 : term_text(term);
}

/* The peer carried it out, and can no longer answer it again. On an adapter its retries would run out.
 */
static bool has_lost_response(const struct qp *qp, const struct request *request)
{
	return qp->in.resumption && qp->out.reads && request_has_response(request) &&
	       (int32_t)(qp->out.acked - request->sequence) > 0;
}

/* Between roi ends the oldest pending request is the one refused, since all before it are acknowledged.
 * Another peer may mean one that has completed already, so the program also gets an event. */
void qp_take_terminate(struct qp *qp, const uint8_t *body, size_t length)
{
	struct terminate terminate = {.term = TERM_RDMAP_UNSPECIFIED};
	uint8_t copy[TERMINATE_MAX_SIZE];
	bool exact = qp->progress.link->extended && qp_has_pending_send(qp);
	const struct request *request = exact ? send_queue_at(&qp->sq, qp->sq.completed) : NULL;

	length = MIN(length, sizeof copy);
	if (length)
		memcpy(copy, body, length);
	if (!terminate_decode(copy, length, &terminate))
		terminate.term = TERM_RDMAP_UNSPECIFIED;
	if (!qp_is_reliable(qp)) {
		qp_lose_link(qp, ROI_PROTOCOL_ERROR, term_text(terminate.term));
		return;
	}

	roi_wc_status status = status_of(terminate.term);

	if (exact && has_lost_response(qp, request)) {
		status = ROI_WC_RETRY_EXCEEDED_ERR;
		qp_report(qp,
			  "the response to %s %#" PRIx64
			  " was lost, and the peer has refused a request since: %s",
			  request_name(request), request->id, refusal_text(terminate.term));
	} else if (exact && request->opcode != ROI_OP_SEND && !request_is_local(request)) {
		qp_report(qp,
			  "the peer refused %s %#" PRIx64 " (%u bytes at %#" PRIx64 ", key %#x): %s",
			  request_name(request), request->id, request->length, request->remote_address,
			  request->remote_key, refusal_text(terminate.term));
	} else if (exact) {
		qp_report(qp, "the peer refused %s %#" PRIx64 " (%u bytes): %s", request_name(request),
			  request->id, request->length, term_text(terminate.term));
	} else {
		qp_report(qp, "the peer ended the connection with Terminate %x/%x/%02x: %s",
			  terminate.term >> 12, terminate.term >> 8 & 0xf, terminate.term & 0xff,
			  term_text(terminate.term));
	}
	if (!exact)
		qp->failure.event = (uint8_t)event_of(terminate.term);
	/* Nothing may follow a Terminate, in either direction: RFC 5040, 5.4. */
	progress_set_output(&qp->progress, OUTPUT_BROKEN);
	record(qp, status, ROI_PROTOCOL_ERROR, false);
}

void qp_take_link_failure(struct qp *qp)
{
	const struct link_failure failure = *qp->progress.link->failure;

	if (failure.term == TERM_NONE && failure.status != ROI_PROTOCOL_ERROR) {
		/* A roi peer says goodbye first, so a bare close means that its process has ended. */
		bool vanished = !failure.status && qp->progress.link->extended;

		qp_lose_link(qp, vanished ? ROI_CONNECTION_LOST : failure.status, failure.cause);
		return;
	}
	if (failure.term != TERM_NONE && qp->in.state != RESPONDER_TERMINATING)
		quote_arrival(qp, failure.term);
	qp->failure.event = ROI_QP_FATAL_EVENT;
	qp_fail(qp, ROI_WC_BAD_RESPONSE_ERR, failure.cause);
}

void qp_lose_link(struct qp *qp, roi_status status, const char *cause)
{
	if (qp_has_failed(qp))
		return;
	qp_note_trouble(qp, "lost %s: %.180s", address_text(&qp->progress.link->peer).text, cause);
	log_info("queue pair %#x %s", qp->number, qp_trouble(qp));
	record(qp, ROI_WC_FLUSHED, status, true);
}
