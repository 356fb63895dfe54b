/* The responding end: carrying out the peer's requests. With the queue pair's lock held. Any of these
 * may fail the queue pair. */
#ifndef ROI_SOFT_RESPONDER_H
#define ROI_SOFT_RESPONDER_H

#include "drivers/soft/segmenter.h"

/* These check a segment before a byte of it is placed. SINK_UNDECIDED: ask again when a receive has
 * been posted. */
enum sink responder_admit_send(struct qp *qp, const struct segment *segment);
enum sink responder_admit_write(struct qp *qp, const struct segment *segment);

void responder_placed_send(struct qp *qp, const struct segment *segment);
void responder_placed_write(struct qp *qp, const struct segment *segment);

/* Placing failed, because a key was refused or a page is missing. */
void responder_refuse_receive(struct qp *qp, const struct buffer_list *list);
void responder_refuse_write(struct qp *qp, const struct segment *segment, enum refusal refusal);

/* Messages with a fixed body. The first returns false if it must wait for a receive. */
bool responder_take_immediate(struct qp *qp, const struct segment *segment, const uint8_t *body);
void responder_take_read(struct qp *qp, const struct segment *segment, const uint8_t *body);
void responder_take_atomic(struct qp *qp, const struct segment *segment, const uint8_t *body);

/* Sends a segment of the oldest response. */
enum progress responder_step(struct qp *qp, unsigned flags);

#endif
