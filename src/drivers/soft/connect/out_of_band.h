/* Linking queue pairs that were connected out of band. The first to send dials the listener that its
 * peer's number names. With the control lock held, and no other. */
#pragma once

#include "drivers/soft/connect/handshake.h"
#include "drivers/soft/queues/qp.h"
#include "wire/dial.h"

/* What came to the listener of a queue pair's number. */
struct dial_message oob_request_of(const struct handshake *handshake);
void oob_take_request(struct handshake *handshake, const struct dial_message *message);

/* Brings the queue pair's handshakes into line with its state: dials, accepts, refuses or cancels. */
void oob_update(struct qp *qp);

/* Ends all of them. */
void oob_cancel(struct qp *qp);

/* Prepares to dial the listener of `message->target` at `gid`, from the address at a GID index. */
roi_status oob_prepare(struct dial *dial, const struct nic *nic, const roi_gid *gid,
		       uint32_t source_gid_index, const struct dial_message *message);

/* Why a dial failed, in words. */
const char *oob_failure(const struct link *link);

void oob_refuse(struct handshake *handshake, enum dial_refusal refusal);
