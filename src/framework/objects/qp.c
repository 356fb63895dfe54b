/* Queue pairs, their multicast groups, and address handles. */
#include "framework/core/sized.h"
#include "framework/host/registry.h"
#include "framework/objects/handles.h"

#include <stdlib.h>

enum { ALL_QP_CHANGES = 2 * ROI_QP_SET_PEER_QP_NUMBER - 1, LONGEST_RANGE_LOG2 = 16 };

static const struct {
	uint32_t flag; /* 0: every device has it */
	const char *name;
	bool sends, receives;
} types[] = {
	[ROI_QP_RC] = {0, "reliable connections", true, true},
	[ROI_QP_UC] = {ROI_HCA_UC, "unreliable connections", true, true},
	[ROI_QP_UD] = {ROI_HCA_UD, "datagrams", true, true},
	[ROI_QP_XRC_SEND] = {ROI_HCA_XRC, "XRC", true, false},
	[ROI_QP_XRC_RECEIVE] = {ROI_HCA_XRC, "XRC", false, false},
	[ROI_QP_DDP] = {ROI_HCA_DDP, "bare DDP", true, true},
};

/* As in verbs, what the type has no use for is ignored. */
static void drop_unused(roi_qp_attr *attr)
{
	if (!types[attr->type].sends) {
		attr->send_cq = NULL;
		attr->send_requests = attr->send_sge = attr->inline_size = 0;
	}
	if (!types[attr->type].receives) {
		attr->receive_cq = NULL;
		attr->srq = NULL;
	}
	if (!types[attr->type].receives || attr->srq)
		attr->receive_requests = attr->receive_sge = 0;
	if (attr->type != ROI_QP_XRC_RECEIVE)
		attr->xrcd = NULL;
}

static roi_status check_capacity(const roi_device *device, uint32_t send_requests,
				 uint32_t receive_requests)
{
	TRY(check_limit(send_requests, device->attr.max_qp_requests, "send_requests"));
	return check_limit(receive_requests, device->attr.max_qp_requests, "receive_requests");
}

static roi_status check_attr(const roi_device *device, const roi_qp_attr *attr)
{
	if (types[attr->type].flag)
		TRY(device_require(device, types[attr->type].flag, types[attr->type].name));
	if (attr->flags & ROI_QP_FAILOVER)
		TRY(device_require(device, ROI_HCA_PATH_MIGRATION, "path migration"));
	if ((attr->flags & ROI_QP_FAILOVER) && attr->type == ROI_QP_UD)
		return fail(ROI_INVALID, "datagrams fail over by ROI_FAILOVER, not ROI_QP_FAILOVER");
	if (types[attr->type].sends)
		CHECK_GIVEN(attr->send_cq);
	if (types[attr->type].receives)
		CHECK_GIVEN(attr->receive_cq);
	TRY(object_check_part(attr->send_cq, KIND_CQ, device));
	TRY(object_check_part(attr->receive_cq, KIND_CQ, device));
	TRY(object_check_part(attr->srq, KIND_SRQ, device));
	if (attr->srq && attr->srq->attr.xrcd)
		return fail(ROI_INVALID, "an XRC shared receive queue is reached through its domain");
	TRY(check_capacity(device, attr->send_requests, attr->receive_requests));
	TRY(check_limit(attr->send_sge, device->attr.max_send_sge, "send_sge"));
	TRY(check_limit(attr->receive_sge, device->attr.max_receive_sge, "receive_sge"));
	return check_limit(attr->inline_size, device->attr.max_inline, "inline_size");
}

/* Settles the attributes, and finds the device that they are for. */
static roi_status prepare(roi_pd *pd, roi_qp_attr *attr, roi_device **device)
{
	TRY(check_flags(attr->flags, ROI_QP_SIGNAL_ALL | ROI_QP_FAILOVER, "flags"));
	if ((size_t)attr->type >= COUNT_OF(types))
		return fail(ROI_INVALID, "there is no queue pair type %d", attr->type);
	drop_unused(attr);
	if (attr->type == ROI_QP_XRC_RECEIVE) {
		TRY(object_check(attr->xrcd, KIND_XRCD));
		*device = attr->xrcd->object.device;
		TRY(object_check_part(pd, KIND_PD, *device));
	} else {
		TRY(object_check(pd, KIND_PD));
		*device = pd->object.device;
	}
	return check_attr(*device, attr);
}

static roi_status make_handle(roi_device *device, roi_pd *pd, const roi_qp_attr *attr, roi_qp **handle)
{
	TRY(object_create(handle, sizeof(**handle), KIND_QP, device));

	roi_qp *qp = *handle;
	qp->type = attr->type;
	qp->flags = attr->flags;
	qp->send_requests = attr->send_requests;
	qp->receive_requests = attr->receive_requests;
	qp->send_sge = attr->send_sge;
	qp->receive_sge = attr->receive_sge;
	qp->inline_size = attr->inline_size;
	object_use(&qp->object, pd);
	object_use(&qp->object, attr->send_cq);
	object_use(&qp->object, attr->receive_cq);
	object_use(&qp->object, attr->srq);
	object_use(&qp->object, attr->xrcd);
	event_source_init(&qp->events, &device->client->queue, &qp->object, qp->slots, QP_EVENTS);
	qp->events.context = attr->context;
	return ROI_OK;
}

/* Its parents stand in the order in which make_handle() gave them. */
static roi_qp_attr attr_of(const roi_qp *qp)
{
	roi_qp_attr attr =
		ROI_STRUCT(roi_qp_attr, .type = qp->type, .flags = qp->flags,
			   .send_requests = qp->send_requests, .receive_requests = qp->receive_requests,
			   .send_sge = qp->send_sge, .receive_sge = qp->receive_sge,
			   .inline_size = qp->inline_size, .context = qp->events.context);

	for (size_t i = 0; i < OBJECT_PARENTS && qp->object.parents[i]; i++) {
		struct object *parent = qp->object.parents[i];

		if (parent->kind == KIND_CQ && !attr.send_cq)
			attr.send_cq = (roi_cq *)parent;
		if (parent->kind == KIND_CQ && types[qp->type].receives)
			attr.receive_cq = (roi_cq *)parent;
		if (parent->kind == KIND_SRQ)
			attr.srq = (roi_srq *)parent;
		if (parent->kind == KIND_XRCD)
			attr.xrcd = (roi_xrcd *)parent;
	}
	return attr;
}

static roi_status create(roi_device *device, roi_pd *pd, const roi_qp_attr *attr, roi_qp **qps,
			 uint32_t count)
{
	roi_status status = ROI_OK;
	uint32_t made = 0, number = 0;

	while (made < count && !(status = make_handle(device, pd, attr, &qps[made])))
		made++;
	if (!status)
		status = device->object.ops->qp_create(qps, count, device, pd, attr, &number);
	for (uint32_t i = 0; i < made; i++) {
		qps[i]->number = number + i;
		if (status) {
			object_destroy(&qps[i]->object);
			qps[i] = NULL;
		}
	}
	return status;
}

/* Takes a new datagram queue pair through the states up to that of `params`. */
static roi_status start_datagrams(roi_qp *qp, roi_qp_params params)
{
	static const uint32_t changes[] = {
		[ROI_QP_INIT] = ROI_QP_SET_PKEY_INDEX | ROI_QP_SET_PORT | ROI_QP_SET_QKEY,
		[ROI_QP_RTR] = 0,
		[ROI_QP_RTS] = ROI_QP_SET_SEND_PSN,
	};
	roi_qp_state goal = MIN(params.state, ROI_QP_RTS);

	for (params.state = ROI_QP_INIT; params.state <= goal; params.state++)
		TRY(roi_qp_modify(qp, &params, ROI_QP_SET_STATE | changes[params.state]));
	return ROI_OK;
}

roi_status roi_qp_start_datagrams(roi_qp *qp, uint32_t qkey)
{
	TRY(object_check(qp, KIND_QP));
	if (qp->type != ROI_QP_UD)
		return fail(ROI_INVALID, "queue pair %#x is not of type ROI_QP_UD", qp->number);
	return start_datagrams(qp, ROI_STRUCT(roi_qp_params, .state = ROI_QP_RTS, .qkey = qkey));
}

static roi_status clone_qp(roi_pd *pd, const roi_qp_attr *attr, roi_qp **qp)
{
	roi_qp_params params = {.size = sizeof(params)};
	roi_qp_attr copy = {.size = sizeof(copy)};
	roi_device *device;

	CHECK_GIVEN(attr->original);
	if (attr->flags != ROI_QP_CLONE)
		return fail(ROI_INVALID,
			    "a clone has its original's flags, so give ROI_QP_CLONE alone");
	TRY(roi_qp_query(attr->original, &copy, &params));
	copy.context = attr->context;
	TRY(prepare(pd, &copy, &device));
	TRY(create(device, pd, &copy, qp, 1));

	roi_status status = copy.type == ROI_QP_UD ? start_datagrams(*qp, params) : ROI_OK;
	if (status) {
		roi_qp_destroy(*qp);
		*qp = NULL;
	}
	return status;
}

roi_status roi_qp_create(roi_pd *pd, const roi_qp_attr *attr, roi_qp **qp)
{
	roi_qp_attr wanted;
	roi_device *device;

	TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(qp);
	if (wanted.flags & ROI_QP_CLONE)
		return clone_qp(pd, &wanted, qp);
	TRY(prepare(pd, &wanted, &device));
	return create(device, pd, &wanted, qp, 1);
}

roi_status roi_qp_create_range(roi_pd *pd, const roi_qp_attr *attr, uint32_t count_log2, roi_qp **qps)
{
	roi_qp_attr wanted;
	roi_device *device;

	TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(qps);
	if (wanted.flags & ROI_QP_CLONE)
		return fail(ROI_INVALID, "a range cannot have ROI_QP_CLONE");
	if (wanted.type != ROI_QP_UD)
		return fail(ROI_INVALID, "a range is of type ROI_QP_UD");
	TRY(prepare(pd, &wanted, &device));
	TRY(device_require(device, ROI_HCA_QP_RANGES, "ranges of queue pairs"));
	TRY(check_limit(count_log2, MIN(device->attr.max_qp_range_log2, LONGEST_RANGE_LOG2),
			"count_log2"));
	return create(device, pd, &wanted, qps, 1U << count_log2);
}

roi_status roi_qp_destroy(roi_qp *qp)
{
	if (object_is_inherited(qp))
		return ROI_OK;
	TRY(object_check(qp, KIND_QP));
	event_source_mute(&qp->events);

	roi_status status = qp->object.ops->qp_destroy(qp);
	if (status)
		event_source_unmute(&qp->events);
	else
		object_destroy(&qp->object);
	return status;
}

uint32_t roi_qp_number(const roi_qp *qp)
{
	return qp->number;
}

roi_status roi_qp_modify(roi_qp *qp, const roi_qp_params *params, uint32_t changes)
{
	roi_qp_params wanted;

	TRY(object_check(qp, KIND_QP));
	TRY(SIZED_READ(&wanted, params));
	TRY(check_flags(changes, ALL_QP_CHANGES, "changes"));

	const roi_device *device = qp->object.device;
	if (changes & ROI_QP_SET_READ_DEPTH)
		TRY(check_limit(wanted.read_depth, device->attr.max_read_depth, "read_depth"));
	if (changes & ROI_QP_SET_PEER_READ_DEPTH)
		TRY(check_limit(wanted.peer_read_depth, device->attr.max_read_depth,
				"peer_read_depth"));
	if (changes & ROI_QP_SET_CAPACITY)
		TRY(check_capacity(device, wanted.send_requests, wanted.receive_requests));
	TRY(qp->object.ops->qp_modify(qp, &wanted, changes));
	if (changes & ROI_QP_SET_CAPACITY) {
		qp->send_requests = wanted.send_requests;
		qp->receive_requests = wanted.receive_requests;
	}
	return ROI_OK;
}

roi_status roi_qp_query(roi_qp *qp, roi_qp_attr *attr, roi_qp_params *params)
{
	roi_qp_params found = {.size = sizeof(found)};

	TRY(object_check(qp, KIND_QP));

	roi_qp_attr own = attr_of(qp);
	if (attr)
		TRY(SIZED_WRITE(attr, &own));
	if (!params)
		return ROI_OK;
	TRY(qp->object.ops->qp_query(qp, &found));
	return SIZED_WRITE(params, &found);
}

roi_status roi_qp_inspect(roi_qp *qp, roi_qp_report *report)
{
	roi_qp_report found = {.size = sizeof(found)};

	TRY(object_check(qp, KIND_QP));
	TRY(qp->object.ops->qp_inspect(qp, &found));
	return SIZED_WRITE(report, &found);
}

static roi_status check_membership(roi_qp *qp, const roi_gid *group)
{
	TRY(object_check(qp, KIND_QP));
	CHECK_GIVEN(group);
	if (qp->type != ROI_QP_UD)
		return fail(ROI_INVALID, "only a ROI_QP_UD can be in a multicast group");
	return device_require(qp->object.device, ROI_HCA_MULTICAST, "multicast");
}

roi_status roi_multicast_attach(roi_qp *qp, const roi_gid *group)
{
	TRY(check_membership(qp, group));
	TRY(qp->object.ops->multicast_attach(qp, group));
	fabric_hooks->multicast_attached(qp, group);
	return ROI_OK;
}

roi_status roi_multicast_detach(roi_qp *qp, const roi_gid *group)
{
	TRY(check_membership(qp, group));
	TRY(qp->object.ops->multicast_detach(qp, group));
	fabric_hooks->multicast_detached(qp, group);
	return ROI_OK;
}

roi_status roi_ah_create(roi_pd *pd, const roi_route *route, roi_ah **ah)
{
	roi_ah *made;

	TRY(object_check(pd, KIND_PD));
	CHECK_GIVEN(route);
	CHECK_GIVEN(ah);
	TRY(device_require(pd->object.device, ROI_HCA_UD, "datagrams"));
	TRY(object_create(&made, sizeof(*made), KIND_AH, pd->object.device));
	object_use(&made->object, pd);
	return object_finish(ah, &made->object, pd->object.ops->ah_create(made, pd, route));
}

roi_status roi_ah_destroy(roi_ah *ah)
{
	if (object_is_inherited(ah))
		return ROI_OK;
	TRY(object_check(ah, KIND_AH));
	ah->object.ops->ah_destroy(ah);
	object_destroy(&ah->object);
	return ROI_OK;
}
