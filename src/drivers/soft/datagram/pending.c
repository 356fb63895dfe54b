#include "drivers/soft/datagram/pending.h"

#include "drivers/soft/device/port.h"
#include "drivers/soft/memory/spans.h"
#include "drivers/soft/queues/qp.h"

#include <stdlib.h>

enum { MAX_PENDING = 1024 };

struct pending {
	struct pending *next;
	uint32_t index; /* in the send queue */
	uint8_t payload[];
};

static void drop_first(struct pendings *pendings)
{
	struct pending *first = pendings->first;

	pendings->first = first->next;
	if (!pendings->first)
		pendings->last = NULL;
	free(first);
}

const uint8_t *pending_next(struct qp *qp)
{
	struct pendings *pendings = &qp->pendings;

	while (pendings->first && (int32_t)(pendings->first->index - qp->sq.sent) < 0)
		drop_first(pendings);
	if (!pendings->first || pendings->first->index != qp->sq.sent)
		return NULL;
	return pendings->first->payload;
}

void pending_drop(struct qp *qp)
{
	while (qp->pendings.first)
		drop_first(&qp->pendings);
}

static bool read_payload(struct qp *qp, const struct request *request, uint8_t *payload)
{
	struct buffer_list list = {request->sge, request->sge_count, 0, &qp->scope};

	return buffer_list_read(&list, 0, payload, request->length);
}

/* A request that is at fault gets no copy, and fails when its turn comes. */
static bool take(struct qp *qp, uint32_t index)
{
	const struct request *request = send_queue_at(&qp->sq, index);
	struct pendings *pendings = &qp->pendings;

	if (request->flags & ROI_SEND_INLINE)
		return true;

	struct pending *pending =
		request->length > PORT_MTU ? NULL : malloc(sizeof *pending + request->length);

	if (!pending || !read_payload(qp, request, pending->payload)) {
		free(pending);
		return false;
	}
	pending->next = NULL;
	pending->index = index;
	*(pendings->last ? &pendings->last->next : &pendings->first) = pending;
	pendings->last = pending;
	return true;
}

void pending_copy(struct qp *qp)
{
	const struct send_queue *queue = &qp->sq;

	pending_next(qp);

	uint32_t index = qp->pendings.last ? qp->pendings.last->index + 1 : queue->sent;

	while (index != queue->ring.end && index - queue->sent < MAX_PENDING && take(qp, index))
		index++;
}
