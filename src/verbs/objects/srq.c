/* Shared receive queues. */
#include "verbs/objects/calls.h"

static int query(const char *verb, struct ibv_srq *srq, roi_srq_attr *attr)
{
	*attr = (roi_srq_attr){.size = sizeof(*attr)};
	return face_result(verb, roi_srq_query(FACE(srq, srq)->handle, attr));
}

/* The limit is armed by ibv_modify_srq() alone. */
static struct ibv_srq *create(const char *verb, struct ibv_pd *pd, struct ibv_srq_init_attr *init,
			      struct xrcd *xrcd, struct cq *cq)
{
	roi_pd *domain = pd_handle(pd);
	struct srq *srq = domain ? face_allocate(verb, sizeof(*srq)) : NULL;
	roi_srq_attr attr = ROI_STRUCT(roi_srq_attr, .requests = init->attr.max_wr,
				       .sge = init->attr.max_sge, .xrcd = xrcd ? xrcd->handle : NULL,
				       .cq = cq ? cq->handle : NULL, .context = srq);

	if (!srq || face_result(verb, roi_srq_create(domain, &attr, &srq->handle)))
		return face_discard(srq);
	srq->ibv.context = pd->context;
	srq->ibv.srq_context = init->srq_context;
	srq->ibv.pd = pd;
	srq->ibv.handle = object_add(&srq->object, pd->context, KIND_SRQ);
	pthread_mutex_init(&srq->ibv.mutex, NULL);
	pthread_cond_init(&srq->ibv.cond, NULL);
	srq->is_xrc = xrcd != NULL;
	OBJECT_USE(srq, FACE(pd, pd));
	OBJECT_USE(srq, xrcd);
	OBJECT_USE(srq, cq);
	if (!query(verb, &srq->ibv, &attr)) {
		init->attr.max_wr = attr.requests;
		init->attr.max_sge = attr.sge;
	}
	return &srq->ibv;
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *init)
{
	return create(__func__, pd, init, NULL, NULL);
}

static int check_init(const char *verb, const struct ibv_srq_init_attr_ex *init, enum ibv_srq_type type)
{
	const uint32_t for_xrc = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;

	if (check_mask(verb, "comp_mask", init->comp_mask,
		       IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | for_xrc))
		return errno;
	if (type != IBV_SRQT_BASIC && type != IBV_SRQT_XRC)
		return face_refuse(verb, EOPNOTSUPP, "the device has no queue of type %u", type);
	if (!(init->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !init->pd)
		return face_refuse(verb, EINVAL, "it needs a protection domain");
	if (type == IBV_SRQT_XRC &&
	    ((init->comp_mask & for_xrc) != for_xrc || !init->xrcd || !init->cq))
		return face_refuse(verb, EINVAL, "XRC needs a domain and a completion queue");
	return 0;
}

struct ibv_srq *srq_create_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *init)
{
	const char *verb = "ibv_create_srq_ex";
	enum ibv_srq_type type =
		init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? init->srq_type : IBV_SRQT_BASIC;
	bool xrc = type == IBV_SRQT_XRC;

	(void)context;
	if (check_init(verb, init, type))
		return NULL;
	return create(verb, init->pd, (struct ibv_srq_init_attr *)init,
		      xrc ? FACE(xrcd, init->xrcd) : NULL, xrc ? FACE(cq, init->cq) : NULL);
}

EXPORT int ibv_destroy_srq(struct ibv_srq *ibv)
{
	struct srq *srq = FACE(srq, ibv);

	if (object_retire(__func__, &srq->object) ||
	    object_remove(__func__, &srq->object, roi_srq_destroy(srq->handle)))
		return errno;
	srq->handle = NULL;
	ibv->context = &destroyed_context;
	object_free(&srq->object, srq);
	return 0;
}

EXPORT int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *changes, int mask)
{
	roi_srq_attr attr =
		ROI_STRUCT(roi_srq_attr, .requests = changes->max_wr, .limit = changes->srq_limit);

	_Static_assert(SAME(IBV_SRQ_MAX_WR, ROI_SRQ_SET_REQUESTS) &&
			       SAME(IBV_SRQ_LIMIT, ROI_SRQ_SET_LIMIT),
		       "the mask passes through unchanged");
	return face_result(__func__, roi_srq_modify(FACE(srq, srq)->handle, &attr, (uint32_t)mask));
}

EXPORT int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *result)
{
	roi_srq_attr attr;

	if (query(__func__, srq, &attr))
		return errno;
	*result = (struct ibv_srq_attr){attr.requests, attr.sge, attr.limit};
	return 0;
}

int srq_number(struct ibv_srq *srq, uint32_t *number)
{
	const char *verb = "ibv_get_srq_num";
	roi_srq_attr attr;

	if (!FACE(srq, srq)->is_xrc)
		return face_refuse(verb, EOPNOTSUPP, "only an XRC queue has a number");
	if (query(verb, srq, &attr))
		return errno;
	*number = attr.number;
	return 0;
}
