/* A queue pair getting a link, and waiting for one. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Starts using a link that is ready, and tells the peer so if it `establishes`. With the control lock
 * held too. */
void qp_adopt_link(struct qp *qp, struct link *link, bool establishes);

/* The peer has told this end. */
void qp_note_established(struct qp *qp);

/* A request waits and there is no link: dials, or waits for the connection, or starts to give up. */
void qp_need_link(struct qp *qp);

/* Starts the wait for a manager's first policy (device/partition.h), after which its requests fail. */
void qp_await_policy(struct qp *qp);

/* No link is to be had, for the reason in `trouble`. If the link has `outwaited` the queue pair's
 * retries, requests fail at once. Any redial must have been planned first. */
void qp_give_up(struct qp *qp, bool outwaited);
/* The same, but the peer may yet get ready: unless timeouts are exact, it has at least this long. */
void qp_give_up_late(struct qp *qp, uint32_t patience_ms);

/* What its timeout and retry count come to. */
struct retries qp_retries(const struct qp *qp);

/* How long it bears a host's silence where a setting says `setting_ms`. */
uint32_t qp_silence_limit_ms(const struct qp *qp, uint32_t setting_ms);

/* Passes them on to its link, if it has one. */
void qp_limit_silence(struct qp *qp);

/* Stops looking for a link, and forgets the deadlines of that. */
void qp_stop_connecting(struct qp *qp);

/* Tells its roi_connection, if it has one that has not been told. */
void qp_end_connection(struct qp *qp, roi_status status, const char *cause);

/* Does what is due, and returns the next deadline. */
uint64_t qp_connection_on_timer(struct qp *qp, uint64_t now);
