#include "drivers/soft/queues/receive_queue.h"

#include "drivers/soft/queues/qp.h"

#include <inttypes.h>

roi_status receive_queue_create(struct ring *queue, uint32_t capacity, uint32_t max_sge)
{
	queue->stride = (uint32_t)(offsetof(struct receive, sge) + max_sge * sizeof(roi_sge));
	return ring_resize(queue, capacity);
}

inline roi_status receive_enqueue(struct ring *queue, uint32_t max_sge, const roi_receive *request)
{
	if (UNLIKELY(request->sge_count > max_sge))
		return fail(ROI_LIMIT, "the receive has %u scatter entries, and its queue takes %u",
			    request->sge_count, max_sge);
	if (UNLIKELY(ring_is_full(queue)))
		return fail(ROI_QUEUE_FULL, "the receive queue is full, with %u requests",
			    queue->capacity);

	struct receive *slot = ring_at(queue, queue->end++);
	uint64_t length = 0;

	for (uint32_t i = 0; i < request->sge_count; i++) {
		copy_sge(&slot->sge[i], &request->sge[i]);
		length += request->sge[i].length;
	}
	slot->id = request->id;
	slot->sge_count = request->sge_count;
	slot->length = (uint32_t)MIN(length, MAX_MESSAGE);
	return ROI_OK;
}

static inline bool dequeue(struct ring *queue, struct receive *receive)
{
	if (!ring_count(queue))
		return false;

	const struct receive *slot = ring_at(queue, queue->first++);

	receive->id = slot->id;
	receive->length = slot->length;
	receive->sge_count = slot->sge_count;
	for (uint32_t i = 0; i < slot->sge_count; i++)
		copy_sge(&receive->sge[i], &slot->sge[i]);
	return true;
}

static roi_status post_one(struct qp *qp, const roi_receive *request)
{
	if (UNLIKELY(request->queue >= qp->receive_queue_count))
		return fail(ROI_INVALID, qp->receive_queue_count
						 ? "the receive names an unknown queue"
						 : "the queue pair has no receive queue of its own");
	if (UNLIKELY(qp->state == ROI_QP_RESET))
		return fail(ROI_BAD_STATE, "a receive cannot be posted in state RESET");
	return receive_enqueue(qp_receives(qp, request->queue), qp->attr.receive_sge, request);
}

/* It releases the lock. */
NEVER_INLINE roi_status post_any(struct qp *qp, const roi_receive *requests, uint32_t count,
				 uint32_t *posted)
{
	roi_status status = ROI_OK;
	uint32_t taken = 0;

	while (taken < count && !(status = post_one(qp, &requests[taken])))
		taken++;
	if (UNLIKELY(qp->state == ROI_QP_ERROR)) {
		receive_flush(qp);
	} else if (UNLIKELY(qp_lacks_receive(qp)) && taken) {
		qp->in.receive_posted = true;
		progress_wake(&qp->progress);
	}
	qp_unlock_receiving(qp);
	*posted = taken;
	return status;
}

roi_status receive_post(roi_qp *handle, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	struct qp *qp = roi_driver_get(handle);
	struct ring *queue = &qp->receives;

	qp_lock_receiving(qp);
	/* A queue pair with no queue of its own takes no scatter entry. */
	if (UNLIKELY(count != 1 || requests->sge_count != 1 || requests->queue ||
		     !qp->attr.receive_sge || ring_is_full(queue) || qp_lacks_receive(qp) ||
		     qp_state(qp) == ROI_QP_RESET || qp_state(qp) == ROI_QP_ERROR))
		return post_any(qp, requests, count, posted);
	receive_enqueue(queue, 1, requests);
	*posted = 1;
	qp_unlock_receiving(qp);
	return ROI_OK;
}

/* Each waiter replays its sends when told, so telling all would cost every one of them a replay for
 * each receive. A turn reserves nothing. Each that lapses lets two more be told, so that a stopped peer
 * with many queue pairs does not hold up the others for long. */
void receive_tell_waiters(struct srq *srq)
{
	uint32_t receives = ring_count(&srq->receives);

	while (receives && srq->turns < receives + srq->lapses && !list_is_empty(&srq->waiters)) {
		struct qp *qp = CONTAINER_OF(srq->waiters.next, struct qp, waiter.node);

		list_remove(&qp->waiter.node);
		srq->turns++;
		qp->in.has_turn = true;
		qp->in.receive_posted = true;
		progress_wake(&qp->progress);
	}
}

/* These three with the queue's lock held. */

static void end_turn(struct qp *qp, struct srq *srq)
{
	srq->turns -= atomic_exchange(&qp->in.has_turn, false);
	qp->waiter.turn_ends_at = 0;
}

static void leave_line(struct qp *qp, struct srq *srq)
{
	end_turn(qp, srq);
	list_remove(&qp->waiter.node);
	qp->in.waits_on = NULL;
}

/* One whose receive went to another meanwhile goes back to its old place, near the head. */
static void join_line(struct qp *qp, struct srq *srq)
{
	struct list *next = &srq->waiters;

	if (list_is_linked(&qp->waiter.node))
		return;
	end_turn(qp, srq);
	if (!qp->in.waits_on)
		qp->waiter.ticket = srq->tickets++;
	else
		do
			next = next->next;
		while (next != &srq->waiters &&
		       CONTAINER_OF(next, struct qp, waiter.node)->waiter.ticket < qp->waiter.ticket);
	list_append(next, &qp->waiter.node);
	qp->in.waits_on = srq;
}

NEVER_INLINE bool take_shared(struct qp *qp, struct srq *srq, bool wait)
{
	lock_take(&srq->lock);

	bool taken = dequeue(&srq->receives, &qp->receive);

	srq->lapses = 0;
	if (!taken && wait)
		join_line(qp, srq);
	else if (UNLIKELY(qp->in.waits_on))
		leave_line(qp, srq);
	if (taken && ring_count(&srq->receives) < srq->limit) {
		srq->limit = 0;
		roi_driver_event(srq->handle, ROI_SRQ_LIMIT_EVENT, ROI_OK);
	}
	lock_release(&srq->lock);
	return taken;
}

bool receive_take(struct qp *qp, struct srq *srq, uint32_t queue, bool wait)
{
	if (UNLIKELY(qp->in.waits_on) && qp->in.waits_on != srq)
		receive_stop_waiting(qp);
	qp->in.has_receive =
		srq ? take_shared(qp, srq, wait)
		    : queue < qp->receive_queue_count && dequeue(qp_receives(qp, queue), &qp->receive);
	qp->in.receive_srq = srq;
	return qp->in.has_receive;
}

void receive_stop_waiting(struct qp *qp)
{
	struct srq *srq = qp->in.waits_on;

	if (!srq)
		return;
	lock_take(&srq->lock);
	leave_line(qp, srq);
	receive_tell_waiters(srq);
	lock_release(&srq->lock);
}

uint64_t receive_on_timer(struct qp *qp, uint64_t now)
{
	if (!qp->in.has_turn)
		return 0;
	if (!qp->waiter.turn_ends_at)
		qp->waiter.turn_ends_at = now + RECEIVE_TURN;
	if (now < qp->waiter.turn_ends_at)
		return qp->waiter.turn_ends_at;

	struct srq *srq = qp->in.waits_on;

	lock_take(&srq->lock);
	end_turn(qp, srq);
	srq->lapses++;
	receive_tell_waiters(srq);
	lock_release(&srq->lock);
	return 0;
}

/* InfiniBand's responder classes D and E: the queue pair goes on, and its own receive serves the next
 * message. A shared one cannot be put back, so it fails. */
void receive_outgrown(struct qp *qp, uint64_t length)
{
	LOG_AT(qp->warned_of_length ? LOG_LEVEL_DEBUG : LOG_LEVEL_WARN,
	       "queue pair %#x dropped a message of %" PRIu64 " bytes%s: receive %#" PRIx64
	       " has room for %u",
	       qp->number, length, qp->attr.type == ROI_QP_UD ? ", with its 40 of header" : "",
	       qp->receive.id, qp->receive.length);
	qp->warned_of_length = true;
	if (qp->in.receive_srq)
		receive_complete(qp, &(roi_completion){.status = ROI_WC_REMOTE_INVALID_ERR,
						       .opcode = ROI_OP_RECEIVE});
}

void receive_flush(struct qp *qp)
{
	for (uint32_t queue = 0; qp->in.has_receive || queue < qp->receive_queue_count;) {
		if (qp->in.has_receive || receive_take(qp, NULL, queue, false))
			receive_complete(qp, &(roi_completion){.status = ROI_WC_FLUSHED,
							       .opcode = ROI_OP_RECEIVE});
		else
			queue++;
	}
}

void receive_drop_all(struct qp *qp)
{
	qp->in.has_receive = false;
	for (uint32_t queue = 0; queue < qp->receive_queue_count; queue++)
		qp_receives(qp, queue)->first = qp_receives(qp, queue)->end;
}
