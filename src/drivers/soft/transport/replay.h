/* Going on after segments were lost: with a lane, to a wrong CRC, or because this end could not take
 * them. With the queue pair's lock held.
 *
 * The end that notices says how far it has got, and discards what comes until the other has said the
 * same. Each then sends from where the other stopped: requests from its send queue, and responses from
 * those that it has kept. So Sends and Writes that were done are skipped, Reads run again, and atomics
 * are answered from their results. Nothing keeps a copy of the stream. */
#pragma once

#include "drivers/soft/transport/segmenter.h"

/* The link has said LINK_CORRUPT or LINK_INTERRUPTED. */
void replay_interrupt(struct qp *qp, enum link_result result) COLD;

/* Whether the segment is dropped, by an end that is deaf or resuming. */
bool replay_discards(struct qp *qp, const struct segment *segment) COLD;

static inline bool replay_owes_word(const struct qp *qp)
{
	return (qp->in.resumption == RESUME_DUE || qp->in.resumption == RESUME_ANSWER_DUE) &&
	       !qp->in.is_deaf;
}

/* The word is CONTROL_RESUME. */
enum step replay_send_word(struct qp *qp) COLD;
void replay_take_word(struct qp *qp, const struct segment *segment) COLD;
