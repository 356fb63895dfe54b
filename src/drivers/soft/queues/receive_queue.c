#include "drivers/soft/queues/receive_queue.h"

#include "drivers/soft/device/control.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/queues/qp.h"

#include <stdlib.h>

roi_status receive_queue_create(struct ring *queue, uint32_t capacity, uint32_t max_sge)
{
	queue->stride = (uint32_t)(offsetof(struct receive, sge) + max_sge * sizeof(roi_sge));
	return ring_resize(queue, capacity);
}

/* A slot may be shorter than struct receive, so it is handled by its parts. */
struct slot {
	uint64_t id;
	uint32_t length, sge_count;
	roi_sge sge[];
};

static inline roi_status enqueue(struct ring *queue, uint32_t max_sge, const roi_receive *request)
{
	if (UNLIKELY(request->sge_count > max_sge))
		return fail(ROI_LIMIT, "the receive has %u scatter entries, and its queue takes %u",
			    request->sge_count, max_sge);
	if (UNLIKELY(ring_is_full(queue)))
		return fail(ROI_QUEUE_FULL, "the receive queue is full, with %u requests",
			    queue->capacity);

	struct slot *slot = ring_at(queue, queue->end++);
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

	const struct slot *slot = ring_at(queue, queue->first++);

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
	return enqueue(&qp->receives[request->queue], qp->attr.receive_sge, request);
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
	} else if (UNLIKELY(qp->in.starved) && taken) {
		qp->in.receive_posted = true;
		progress_wake(&qp->progress);
	}
	lock_release(qp->receive_lock);
	*posted = taken;
	return status;
}

roi_status receive_post(roi_qp *handle, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	struct qp *qp = roi_driver_get(handle);
	struct ring *queue = qp->receives;

	lock_take(qp->receive_lock);
	/* A queue pair with no queue of its own has one that is always full. */
	if (UNLIKELY(count != 1 || requests->sge_count != 1 || requests->queue ||
		     !qp->attr.receive_sge || ring_is_full(queue) || qp->in.starved ||
		     atomic_load_explicit(&qp->state, memory_order_relaxed) != ROI_QP_RTS))
		return post_any(qp, requests, count, posted);
	enqueue(queue, 1, requests);
	*posted = 1;
	lock_release(qp->receive_lock);
	return ROI_OK;
}

NEVER_INLINE bool take_shared(struct qp *qp, struct srq *srq, bool wait)
{
	lock_take(&srq->lock);

	bool taken = dequeue(&srq->receives, &qp->in.receive);

	if (!taken && wait && !list_is_linked(&qp->in.waiter)) {
		list_append(&srq->starved, &qp->in.waiter);
		qp->in.waits_on = srq;
	}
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
		    : queue < qp->receive_queue_count && dequeue(&qp->receives[queue], &qp->in.receive);
	qp->in.receive_srq = srq;
	return qp->in.has_receive;
}

void receive_stop_waiting(struct qp *qp)
{
	struct srq *srq = qp->in.waits_on;

	if (!srq)
		return;
	lock_take(&srq->lock);
	list_remove(&qp->in.waiter);
	lock_release(&srq->lock);
	qp->in.waits_on = NULL;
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
		qp->receives[queue].first = qp->receives[queue].end;
}

roi_status srq_create(roi_srq *handle, roi_pd *pd, const roi_srq_attr *attr)
{
	static atomic_uint numbers;
	struct srq *srq = calloc(1, sizeof *srq);

	if (!srq)
		return fail(ROI_NO_RESOURCES, "no memory for a shared receive queue");

	roi_status status = receive_queue_create(&srq->receives, attr->requests, attr->sge);

	if (status) {
		free(srq);
		return status;
	}
	list_init(&srq->starved);
	srq->handle = handle;
	srq->pd = pd;
	srq->max_sge = attr->sge;
	srq->limit = attr->limit;
	srq->number = numbers++ % QP_NUMBER_MASK + 1;
	if (attr->xrcd) {
		srq->xrcd = roi_driver_get(attr->xrcd);
		srq->cq = roi_driver_get(attr->cq);
		control_lock();
		cq_serve_xrc(srq->cq);
		control_unlock();
		lock_take(&srq->xrcd->lock);
		list_append(&srq->xrcd->srqs, &srq->in_xrcd);
		lock_release(&srq->xrcd->lock);
	}
	roi_driver_set(handle, srq);
	return ROI_OK;
}

/* XRC queue pairs use a shared queue without the framework knowing, so they must let go of it. */
static void leave_xrcd(struct srq *srq)
{
	lock_take(&srq->xrcd->lock);
	list_remove(&srq->in_xrcd);
	lock_release(&srq->xrcd->lock);

	control_lock();
	LIST_EACH(node, &srq->xrcd->qps) {
		struct qp *qp = CONTAINER_OF(node, struct qp, in_xrcd);

		lock_take(&qp->progress.lock);
		if (qp->in.waits_on == srq) {
			receive_stop_waiting(qp);
			qp->in.receive_posted = true;
			progress_wake(&qp->progress);
		}
		if (qp->in.has_receive && qp->in.receive_srq == srq) {
			qp->in.has_receive = false;
			qp_fail(qp, ROI_WC_FLUSHED,
				"its shared receive queue was destroyed during a message");
			progress_rearm(&qp->progress);
		}
		if (qp->srq == srq)
			qp->srq = NULL;
		lock_release(&qp->progress.lock);
	}
	control_unlock();
}

void srq_destroy(roi_srq *handle)
{
	struct srq *srq = roi_driver_get(handle);

	if (srq->xrcd)
		leave_xrcd(srq);
	ring_free(&srq->receives);
	free(srq);
}

roi_status srq_modify(roi_srq *handle, const roi_srq_attr *attr, uint32_t changes)
{
	struct srq *srq = roi_driver_get(handle);
	roi_status status = ROI_OK;

	lock_take(&srq->lock);

	uint32_t capacity = changes & ROI_SRQ_SET_REQUESTS ? attr->requests : srq->receives.capacity;
	uint32_t limit = changes & ROI_SRQ_SET_LIMIT ? attr->limit : srq->limit;

	if (limit > capacity)
		status = fail(ROI_INVALID, "a limit of %u is above the queue's size of %u", limit,
			      capacity);
	else if (changes & ROI_SRQ_SET_REQUESTS)
		status = ring_resize(&srq->receives, capacity);
	if (!status)
		srq->limit = limit;
	lock_release(&srq->lock);
	return status;
}

roi_status srq_query(roi_srq *handle, roi_srq_attr *attr)
{
	struct srq *srq = roi_driver_get(handle);

	lock_take(&srq->lock);
	attr->requests = srq->receives.capacity;
	attr->limit = srq->limit;
	attr->number = srq->number;
	lock_release(&srq->lock);
	return ROI_OK;
}

roi_status srq_post(roi_srq *handle, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	struct srq *srq = roi_driver_get(handle);
	roi_status status = ROI_OK;
	uint32_t taken = 0;

	lock_take(&srq->lock);
	while (taken < count && !(status = enqueue(&srq->receives, srq->max_sge, &requests[taken])))
		taken++;
	/* All are told: one that has given up meanwhile would otherwise leave the others waiting. */
	while (taken && !list_is_empty(&srq->starved)) {
		struct qp *qp = CONTAINER_OF(srq->starved.next, struct qp, in.waiter);

		list_remove(&qp->in.waiter);
		qp->in.receive_posted = true;
		progress_wake(&qp->progress);
	}
	lock_release(&srq->lock);
	*posted = taken;
	return status;
}

roi_status xrcd_create(roi_xrcd *handle, roi_device *device)
{
	struct xrcd *xrcd = calloc(1, sizeof *xrcd);

	(void)device;
	if (!xrcd)
		return fail(ROI_NO_RESOURCES, "no memory for an XRC domain");
	list_init(&xrcd->srqs);
	list_init(&xrcd->qps);
	roi_driver_set(handle, xrcd);
	return ROI_OK;
}

void xrcd_destroy(roi_xrcd *handle)
{
	free(roi_driver_get(handle));
}

struct srq *xrcd_find(struct xrcd *xrcd, uint32_t number)
{
	struct srq *found = NULL;

	lock_take(&xrcd->lock);
	LIST_EACH(node, &xrcd->srqs)
		if (CONTAINER_OF(node, struct srq, in_xrcd)->number == number)
			found = CONTAINER_OF(node, struct srq, in_xrcd);
	lock_release(&xrcd->lock);
	return found;
}
