/* A queue pair getting a link, losing it, and waiting for one. With the queue pair's lock held. */
#ifndef ROI_SOFT_QP_CONNECTION_H
#define ROI_SOFT_QP_CONNECTION_H

#include "drivers/soft/queues/qp.h"

/* Starts using a link that is ready. */
void qp_adopt_link(struct qp *qp, struct link *link);

/* A request waits and there is no link: dials, or waits for the connection, or starts to give up. */
void qp_need_link(struct qp *qp);

/* How long its timeout and retry count would have hardware try, up to a second. */
uint64_t qp_retry_time(const struct qp *qp);

/* Dialling has failed, for the reason in `trouble`. */
void qp_give_up_soon(struct qp *qp);

/* Closes the link gracefully, and forgets all that belonged to it. */
void qp_close_link(struct qp *qp);

/* The same when the peer has gone. Requests that went with the link fail soon. */
void qp_drop_lost_link(struct qp *qp);

/* The queue pair is in error, so stops looking for a link. */
void qp_stop_connecting(struct qp *qp);

/* Tells its connection, if it has one and has not been told. */
void qp_end_connection(struct qp *qp, roi_status status, const char *cause);

/* Does what is due, and returns the next deadline. */
uint64_t qp_connection_on_timer(struct qp *qp, uint64_t now);

#endif
