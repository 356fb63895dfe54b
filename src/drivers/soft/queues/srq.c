/* Shared receive queues, and the XRC domains that hold them. */
#include "drivers/soft/device/control.h"
#include "drivers/soft/queues/failure.h"

#include <stdlib.h>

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
	list_init(&srq->waiters);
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
		struct qp *qp = CONTAINER_OF(node, struct xrc_member, node)->qp;

		qp_lock(qp);
		if (qp->in.waits_on == srq) {
			receive_stop_waiting(qp);
			qp->in.receive_posted = true;
			progress_wake(&qp->progress);
		}
		if (qp->in.has_receive && qp->in.receive_srq == srq) {
			qp->in.has_receive = false;
			qp_fail(qp, ROI_WC_FLUSHED,
				"its shared receive queue was destroyed during a message");
		}
		if (qp->srq == srq)
			qp->srq = NULL;
		qp_unlock(qp);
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
	while (taken < count &&
	       !(status = receive_enqueue(&srq->receives, srq->max_sge, &requests[taken])))
		taken++;
	if (!list_is_empty(&srq->waiters))
		receive_tell_waiters(srq);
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
