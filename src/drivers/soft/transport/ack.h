/* When to acknowledge. Every segment carries the count, so a bare acknowledgement is a system call
 * wasted if the program is about to answer. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/queues/qp.h"

static inline bool ack_is_owed(const struct qp *qp)
{
	return qp->in.executed != qp->in.ack.sent && qp_uses_acks(qp);
}

static inline void ack_note_sent(struct qp *qp)
{
	struct ack *ack = &qp->in.ack;

	ack->sent = qp->in.executed;
	ack->is_urgent = false;
	ack->age = 0;
	ack->ride.by = 0;
}

/* Requests have just been carried out. True if someone will come back to their acknowledgement. */
bool ack_can_wait(struct qp *qp);

/* At the start of a later poll: whether it has waited long enough. */
bool ack_is_overdue(struct qp *qp);
