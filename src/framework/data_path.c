/* The calls made for every message: one comparison, and a jump into the driver. */
#include "framework/handles.h"

static inline bool is_inherited(const struct object *object)
{
	return UNLIKELY(object->generation != fork_generation);
}

static COLD roi_status refuse(uint32_t *count)
{
	if (count)
		*count = 0;
	return object_refuse_inherited();
}

roi_status roi_post_send(roi_qp *qp, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	if (is_inherited(&qp->object))
		return refuse(posted);
	if (!posted)
		return qp->object.ops->post_send(qp, requests, count, &(uint32_t){0});
	return qp->object.ops->post_send(qp, requests, count, posted);
}

roi_status roi_post_receive(roi_qp *qp, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	if (is_inherited(&qp->object))
		return refuse(posted);
	if (!posted)
		return qp->object.ops->post_receive(qp, requests, count, &(uint32_t){0});
	return qp->object.ops->post_receive(qp, requests, count, posted);
}

roi_status roi_srq_post(roi_srq *srq, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	if (is_inherited(&srq->object))
		return refuse(posted);
	if (!posted)
		return srq->object.ops->srq_post(srq, requests, count, &(uint32_t){0});
	return srq->object.ops->srq_post(srq, requests, count, posted);
}

roi_status roi_cq_poll(roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *count)
{
	if (is_inherited(&cq->object))
		return refuse(count);
	return cq->object.ops->cq_poll(cq, completions, room, count);
}

roi_status roi_cq_arm(roi_cq *cq, bool solicited_only)
{
	if (is_inherited(&cq->object))
		return refuse(NULL);
	return cq->object.ops->cq_arm(cq, solicited_only);
}
