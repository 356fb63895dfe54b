/* Shared receive queues, and the XRC domains that gather them. */
#include "framework/core/sized.h"
#include "framework/objects/handles.h"

static roi_status check_requests(const roi_device *device, uint32_t requests)
{
	if (!requests)
		return fail(ROI_INVALID, "a shared receive queue needs room for at least 1 request");
	return check_limit(requests, device->attr.max_srq_requests, "requests");
}

static roi_status check_attr(const roi_device *device, const roi_srq_attr *attr)
{
	TRY(device_require(device, ROI_HCA_SRQ, "shared receive queues"));
	TRY(check_requests(device, attr->requests));
	TRY(check_limit(attr->sge, device->attr.max_receive_sge, "sge"));
	if (!attr->xrcd != !attr->cq)
		return fail(ROI_INVALID, "a shared receive queue has both `xrcd` and `cq`, or neither");
	TRY(object_check_part(attr->xrcd, KIND_XRCD, device));
	return object_check_part(attr->cq, KIND_CQ, device);
}

roi_status roi_srq_create(roi_pd *pd, const roi_srq_attr *attr, roi_srq **srq)
{
	roi_srq_attr wanted;
	roi_srq *made;

	TRY(object_check(pd, KIND_PD));
	TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(srq);

	roi_device *device = pd->object.device;
	TRY(check_attr(device, &wanted));
	TRY(object_create(&made, sizeof(*made), KIND_SRQ, device));
	made->attr = wanted;
	object_use(&made->object, pd);
	object_use(&made->object, wanted.xrcd);
	object_use(&made->object, wanted.cq);
	event_source_init(&made->events, &device->client->queue, &made->object, made->slots,
			  SRQ_EVENTS);
	made->events.context = wanted.context;
	return object_finish(srq, &made->object, pd->object.ops->srq_create(made, pd, &wanted));
}

roi_status roi_srq_destroy(roi_srq *srq)
{
	if (object_is_inherited(srq))
		return ROI_OK;
	TRY(object_check_unused(srq, KIND_SRQ));
	event_source_mute(&srq->events);
	srq->object.ops->srq_destroy(srq);
	object_destroy(&srq->object);
	return ROI_OK;
}

roi_status roi_srq_modify(roi_srq *srq, const roi_srq_attr *attr, uint32_t changes)
{
	roi_srq_attr wanted;

	TRY(object_check(srq, KIND_SRQ));
	TRY(SIZED_READ(&wanted, attr));
	TRY(check_flags(changes, ROI_SRQ_SET_REQUESTS | ROI_SRQ_SET_LIMIT, "changes"));
	if (changes & ROI_SRQ_SET_REQUESTS)
		TRY(check_requests(srq->object.device, wanted.requests));
	return srq->object.ops->srq_modify(srq, &wanted, changes);
}

roi_status roi_srq_query(roi_srq *srq, roi_srq_attr *attr)
{
	TRY(object_check(srq, KIND_SRQ));

	roi_srq_attr found = srq->attr;
	TRY(srq->object.ops->srq_query(srq, &found));
	return SIZED_WRITE(attr, &found);
}

roi_status roi_xrcd_create(roi_device *device, roi_xrcd **xrcd)
{
	roi_xrcd *made;

	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(xrcd);
	TRY(device_require(device, ROI_HCA_XRC, "XRC"));
	TRY(object_create(&made, sizeof(*made), KIND_XRCD, device));
	return object_finish(xrcd, &made->object, made->object.ops->xrcd_create(made, device));
}

roi_status roi_xrcd_destroy(roi_xrcd *xrcd)
{
	if (object_is_inherited(xrcd))
		return ROI_OK;
	TRY(object_check_unused(xrcd, KIND_XRCD));
	xrcd->object.ops->xrcd_destroy(xrcd);
	object_destroy(&xrcd->object);
	return ROI_OK;
}
