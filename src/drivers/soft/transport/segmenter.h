/* Cutting a message into segments, and giving them to the link (RFC 5041, 5.2). With the queue pair's
 * lock held. */
#pragma once

#include "drivers/soft/progress/guest.h"
#include "drivers/soft/queues/qp.h"

enum step {
	STEP_FINISHED, /* the whole message has gone */
	STEP_MORE,
	STEP_BLOCKED,
	STEP_REFUSED, /* its memory cannot be read */
};

struct message {
	struct segment header; /* of the first segment; the length and the last flag are filled in */
	const uint8_t *bytes;  /* the payload, or NULL if it is in `list` */
	struct buffer_list list;
};

/* A neighbour on the lane waits for one segment at most. */
static inline uint32_t segmenter_limit(const struct qp *qp)
{
	enum { AMONG_OTHERS = 256 * 1024 };
	uint32_t limit = qp->progress.link->max_payload;

	return progress_has_neighbours(&qp->progress) ? MIN(limit, (uint32_t)AMONG_OTHERS) : limit;
}

/* Sends the next segment of a message of which `*offset` bytes have gone. */
enum step segmenter_send(struct qp *qp, struct message *message, uint32_t *offset);

/* Sends a message as one short segment, whose header lacks only the length and the last flag. */
bool segmenter_send_short(struct qp *qp, struct segment *header, const void *bytes, uint32_t length);

/* Sends a message of one short segment. False if the link did not take it. */
bool segmenter_send_whole(struct qp *qp, struct segment *header, const void *bytes, uint32_t length,
			  unsigned flags);
