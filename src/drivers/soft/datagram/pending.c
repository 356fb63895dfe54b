#include "drivers/soft/datagram/pending.h"

#include "drivers/soft/datagram/datagram.h"

#include <stdlib.h>

enum { MAX_PENDING = 1024 };

struct pending {
	struct pending *next;
	uint32_t index; /* in the send queue */
	uint8_t payload[];
};

static void drop_first(struct pending_list *list)
{
	struct pending *first = list->first;

	list->first = first->next;
	if (!list->first)
		list->last = NULL;
	free(first);
}

const uint8_t *pending_next(struct qp *qp)
{
	struct pending_list *list = &qp->datagram->pending;

	while (list->first && (int32_t)(list->first->index - qp->sq.sent) < 0)
		drop_first(list);
	if (!list->first || list->first->index != qp->sq.sent)
		return NULL;
	return list->first->payload;
}

void pending_drop(struct qp *qp)
{
	while (qp->datagram->pending.first)
		drop_first(&qp->datagram->pending);
}

/* A request that is at fault gets no copy, and fails when its turn comes. */
static bool take(struct qp *qp, uint32_t index)
{
	struct request *request = send_queue_at(&qp->sq, index);
	struct pending_list *list = &qp->datagram->pending;

	if (request->flags & ROI_SEND_INLINE)
		return true;

	struct buffer_list buffers = request_buffers(qp, request);
	struct pending *pending =
		request->length > PORT_MTU ? NULL : malloc(sizeof *pending + request->length);

	if (!pending || !buffer_list_read(&buffers, 0, pending->payload, request->length)) {
		free(pending);
		return false;
	}
	request->injection &= (uint8_t)~INJECTED_CHECK;
	pending->next = NULL;
	pending->index = index;
	*(list->last ? &list->last->next : &list->first) = pending;
	list->last = pending;
	return true;
}

void pending_copy(struct qp *qp)
{
	const struct send_queue *queue = &qp->sq;

	pending_next(qp);

	uint32_t index =
		qp->datagram->pending.last ? qp->datagram->pending.last->index + 1 : queue->sent;

	while (index != queue->ring.end && index - queue->sent < MAX_PENDING && take(qp, index))
		index++;
}
