/* How a queue pair fails. Protocol faults become completion statuses and events here, and nowhere else.
 * With the queue pair's lock held; afterwards its link may be gone. */
#ifndef ROI_SOFT_FAILURE_H
#define ROI_SOFT_FAILURE_H

#include "drivers/soft/memory/spans.h"
#include "drivers/soft/queues/qp.h"

/* Logs and counts an error, and keeps the first as the cause. */
void qp_report(struct qp *qp, const char *format, ...) PRINTF_LIKE(2) COLD;

/* Goes to ROI_QP_ERROR: the oldest pending send gets `status`, and all else is flushed. */
void qp_enter_error(struct qp *qp, roi_wc_status status) COLD;

/* The same at the program's wish, which the peer hears of as an orderly end. With both locks. */
void qp_shut_down(struct qp *qp);

/* Reports `cause`, and enters the error state. */
void qp_fail(struct qp *qp, roi_wc_status status, const char *cause) COLD;

/* A send has failed locally. An unreliable queue pair goes on receiving. */
void qp_enter_send_error(struct qp *qp) COLD;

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

#endif
