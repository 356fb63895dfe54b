/* Copies of the datagrams that wait for the partition policy.
 *
 * An adapter reads a datagram within microseconds of its post, and programs have come to count on that:
 * UCX reuses the buffer of its first message to a peer on hearing from that peer, completed or not. The
 * policy takes far longer, so meanwhile the payloads are kept as they were posted. */
#pragma once

#include <stdint.h>

struct qp;

/* In the order of the send queue. All zeros is empty. */
struct pending_list {
	struct pending *first, *last;
};

/* These are called with the queue pair's lock held. */

/* Copies the waiting requests that have no copy yet, as far as memory and a limit allow. */
void pending_copy(struct qp *qp);

/* The payload of the request to send next, or NULL if it has no copy. Frees earlier ones. */
const uint8_t *pending_next(struct qp *qp);

void pending_drop(struct qp *qp);
