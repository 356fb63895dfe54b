/* Recording that a queue pair has failed. Terminate codes become completion statuses and events here,
 * and nowhere else. With the queue pair's lock held.
 *
 * Only the first failure counts, and the link stays as it is, so a step that fails simply returns. The
 * failure is carried out before the lock is released (transport/teardown.h). */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Whatever sends or receives in a loop stops at this. */
static inline bool qp_has_failed(const struct qp *qp)
{
	return UNLIKELY(qp->progress.has_failure);
}

/* Logs and counts an error, and keeps the first as the cause. */
void qp_report(struct qp *qp, const char *format, ...) PRINTF_LIKE(2) COLD;

/* The first error, and why it last had no link. Empty if there is none, or no memory to keep it. */
const char *qp_cause(const struct qp *qp);
const char *qp_trouble(const struct qp *qp);
void qp_note_trouble(struct qp *qp, const char *format, ...) PRINTF_LIKE(2) COLD;

/* Its last words. With no memory, they quote nothing. */
void qp_set_terminate(struct qp *qp, const struct terminate *terminate) COLD;
struct terminate qp_terminate(const struct qp *qp);

void qp_forget_failure(struct qp *qp);

/* Reports requests that are lost with their peer, for the reason in qp_trouble(). */
void qp_report_loss(struct qp *qp) COLD;

/* It is to go to ROI_QP_ERROR: the oldest pending send gets `status`, and all else is flushed. */
void qp_fail_quietly(struct qp *qp, roi_wc_status status) COLD;

/* The same, with a report. */
void qp_fail(struct qp *qp, roi_wc_status status, const char *cause) COLD;

/* The same for a cause at this end, which has been reported. */
void qp_fail_locally(struct qp *qp, roi_wc_status status) COLD;

/* Refuses the request that has just arrived. Responses to earlier ones go out first, then a Terminate.
 * A receive that it took gets `receive_status`. */
void qp_reject(struct qp *qp, enum term_code term, roi_wc_status receive_status, const char *format,
	       ...) PRINTF_LIKE(4) COLD;

/* The Terminate waits behind those responses for as long as the peer goes on taking them. */
void qp_put_off_terminate(struct qp *qp) COLD;

/* What has just arrived makes no sense as an answer to our requests. */
void qp_reject_response(struct qp *qp, enum term_code term, const char *cause) COLD;

/* The buffer of the oldest Read or atomic cannot be written. */
void qp_fail_sink(struct qp *qp, const struct buffer_list *list) COLD;

void qp_take_terminate(struct qp *qp, const uint8_t *body, size_t length) COLD;
void qp_take_link_failure(struct qp *qp) COLD;

/* The peer has gone, in an orderly way if `status` is ROI_OK. */
void qp_lose_link(struct qp *qp, roi_status status, const char *cause) COLD;
