/* Linking queue pairs that were connected by hand. The first to send dials the listener that its peer's
 * number names. With the control lock held, and no other. */
#ifndef ROI_SOFT_BY_HAND_H
#define ROI_SOFT_BY_HAND_H

#include "drivers/soft/handshake.h"
#include "drivers/soft/qp.h"
#include "wire/dial.h"

/* Serves the listeners of numbers.h. */
request_handler by_hand_take_request;

/* Brings the queue pair's handshakes into line with its state: dials, accepts, refuses or cancels. */
void by_hand_review(struct qp *qp);

/* Ends all of them. */
void by_hand_cancel(struct qp *qp);

/* Prepares to dial the listener of `message->target` at `gid`, from the address at a GID index. */
roi_status by_hand_prepare(struct dial *dial, const roi_gid *gid, uint32_t source_gid_index,
			   const struct dial_message *message);

/* Why a dial failed, in words. */
const char *by_hand_failure(const struct link *link);

void by_hand_refuse(struct handshake *handshake, enum dial_refusal refusal);

#endif
