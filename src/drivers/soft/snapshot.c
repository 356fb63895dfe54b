#include "drivers/soft/snapshot.h"

#include "drivers/soft/port.h"
#include "drivers/soft/qp.h"
#include "drivers/soft/spans.h"

#include <stdlib.h>

enum { MAX_SNAPSHOTS = 1024 };

struct snapshot {
	struct snapshot *next;
	uint32_t index; /* in the send queue */
	uint8_t payload[];
};

static void drop_first(struct snapshots *snapshots)
{
	struct snapshot *first = snapshots->first;

	snapshots->first = first->next;
	if (!snapshots->first)
		snapshots->last = NULL;
	free(first);
}

const uint8_t *snapshots_next(struct qp *qp)
{
	struct snapshots *snapshots = &qp->snapshots;

	while (snapshots->first && (int32_t)(snapshots->first->index - qp->sq.sent) < 0)
		drop_first(snapshots);
	if (!snapshots->first || snapshots->first->index != qp->sq.sent)
		return NULL;
	return snapshots->first->payload;
}

void snapshots_drop(struct qp *qp)
{
	while (qp->snapshots.first)
		drop_first(&qp->snapshots);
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
	struct snapshots *snapshots = &qp->snapshots;

	if (request->flags & ROI_SEND_INLINE)
		return true;

	struct snapshot *snapshot =
		request->length > PORT_MTU ? NULL : malloc(sizeof *snapshot + request->length);

	if (!snapshot || !read_payload(qp, request, snapshot->payload)) {
		free(snapshot);
		return false;
	}
	snapshot->next = NULL;
	snapshot->index = index;
	*(snapshots->last ? &snapshots->last->next : &snapshots->first) = snapshot;
	snapshots->last = snapshot;
	return true;
}

void snapshots_take(struct qp *qp)
{
	const struct send_queue *queue = &qp->sq;

	snapshots_next(qp);

	uint32_t index = qp->snapshots.last ? qp->snapshots.last->index + 1 : queue->sent;

	while (index != queue->ring.end && index - queue->sent < MAX_SNAPSHOTS && take(qp, index))
		index++;
}
