/* A queue pair getting a link, losing it, and waiting for one. With the queue pair's lock held. */
#ifndef ROI_SOFT_LINKAGE_H
#define ROI_SOFT_LINKAGE_H

#include "drivers/soft/qp.h"

/* Starts using a link that is ready. */
void linkage_adopt(struct qp *qp, struct link *link);

/* A request waits and there is no link: dials, or waits for the connection, or starts to give up. */
void linkage_need(struct qp *qp);

/* How long its timeout and retry count would have hardware try, up to a second. */
uint64_t linkage_retry_time(const struct qp *qp);

/* Dialling has failed, for the reason in `trouble`. */
void linkage_give_up_soon(struct qp *qp);

/* Closes the link gracefully, and forgets all that belonged to it. */
void linkage_close_link(struct qp *qp);

/* The same when the peer has gone. Requests that went with the link fail soon. */
void linkage_lose_link(struct qp *qp);

/* The queue pair is in error, so stops looking for a link. */
void linkage_abandon(struct qp *qp);

/* Tells its connection, if it has one and has not been told. */
void linkage_end_connection(struct qp *qp, roi_status status, const char *cause);

/* Does what is due, and returns the next deadline. */
uint64_t linkage_attend(struct qp *qp, uint64_t now);

#endif
