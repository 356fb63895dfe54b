/* The requesting end: sending the send queue's requests, and taking what the peer says of them. With
 * the queue pair's lock held. */
#pragma once

#include "drivers/soft/transport/segmenter.h"

struct request *requester_choose(struct qp *qp);

/* The request that can be worked on now, or NULL. */
static inline struct request *requester_next(struct qp *qp)
{
	return qp->sq.sent == qp->sq.ring.end ? NULL : requester_choose(qp);
}

/* Does one step of that request: a segment, a direct copy or a local operation. */
enum step requester_step(struct qp *qp, struct request *request);

/* Goes back to the first request that the peer has not carried out. Between segments. */
void requester_rewind(struct qp *qp);

/* Only the going back, to the first request that is not acknowledged. */
void requester_go_back(struct qp *qp);

/* The rest take what has come. Any of them may fail the queue pair. */
void requester_take_ack(struct qp *qp, uint32_t ack);
void requester_take_rnr(struct qp *qp, const struct segment *segment);
void requester_take_ready(struct qp *qp);
void requester_take_atomic_response(struct qp *qp, const uint8_t *body);

/* Checks a Read Response's segment against its Read. */
enum sink requester_admit_read_response(struct qp *qp, const struct segment *segment);
/* Of the Read whose response is due, or 0. */
uint32_t requester_read_length(const struct qp *qp);
struct buffer_list requester_read_sink(const struct qp *qp);
void requester_placed_read_response(struct qp *qp, const struct segment *segment);
