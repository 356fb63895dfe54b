/* The calls made for every message: two comparisons, and a jump into the driver. */
#include "base/stack.h"
#include "framework/objects/handles.h"

enum verb { POST_SEND, POST_RECEIVE, SRQ_POST, CQ_POLL, CQ_ARM };

struct data_call {
	enum verb verb;
	void *object;
	const void *work;
	uint32_t number, done;
	roi_status status;
};

static void perform(void *argument)
{
	struct data_call *call = argument;
	const roi_driver_ops *ops = ((struct object *)call->object)->ops;

	switch (call->verb) {
	case POST_SEND:
		call->status = ops->post_send(call->object, call->work, call->number, &call->done);
		break;
	case POST_RECEIVE:
		call->status = ops->post_receive(call->object, call->work, call->number, &call->done);
		break;
	case SRQ_POST:
		call->status = ops->srq_post(call->object, call->work, call->number, &call->done);
		break;
	case CQ_POLL:
		call->status =
			ops->cq_poll(call->object, (void *)call->work, call->number, &call->done);
		break;
	case CQ_ARM:
		call->status = ops->cq_arm(call->object, call->number);
		break;
	}
}

static inline bool is_inherited(const struct object *object)
{
	return object->generation != fork_generation;
}

ALWAYS_INLINE bool is_unusual(const struct object *object)
{
	return UNLIKELY(is_inherited(object) || !stack_is_threads());
}

NEVER_INLINE roi_status take_care(struct object *object, const void *work, uint32_t number,
				  uint32_t *done, enum verb verb)
{
	struct data_call call = {.verb = verb, .object = object, .work = work, .number = number};

	if (UNLIKELY(is_inherited(object)))
		call.status = object_refuse_inherited();
	else
		stack_call(perform, &call);
	if (done)
		*done = call.done;
	return call.status;
}

roi_status roi_post_send(roi_qp *qp, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	if (is_unusual(&qp->object))
		return take_care(&qp->object, requests, count, posted, POST_SEND);
	if (!posted)
		return qp->object.ops->post_send(qp, requests, count, &(uint32_t){0});
	return qp->object.ops->post_send(qp, requests, count, posted);
}

roi_status roi_post_receive(roi_qp *qp, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	if (is_unusual(&qp->object))
		return take_care(&qp->object, requests, count, posted, POST_RECEIVE);
	if (!posted)
		return qp->object.ops->post_receive(qp, requests, count, &(uint32_t){0});
	return qp->object.ops->post_receive(qp, requests, count, posted);
}

roi_status roi_srq_post(roi_srq *srq, const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	if (is_unusual(&srq->object))
		return take_care(&srq->object, requests, count, posted, SRQ_POST);
	if (!posted)
		return srq->object.ops->srq_post(srq, requests, count, &(uint32_t){0});
	return srq->object.ops->srq_post(srq, requests, count, posted);
}

roi_status roi_cq_poll(roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *count)
{
	if (is_unusual(&cq->object))
		return take_care(&cq->object, completions, room, count, CQ_POLL);
	return cq->object.ops->cq_poll(cq, completions, room, count);
}

struct progress_call {
	const struct pollfd *fds;
	uint32_t count;
	uint64_t timeout_ns;
	roi_status status;
};

/* Of the driver whose queue this thread last armed. */
static _Thread_local __typeof__(((roi_driver_ops *)0)->progress) make_progress
	__attribute__((tls_model("initial-exec")));

static void perform_progress(void *argument)
{
	struct progress_call *call = argument;

	call->status = make_progress(call->fds, call->count, call->timeout_ns);
}

roi_status roi_progress(const struct pollfd *fds, uint32_t count, uint64_t timeout_ns)
{
	struct progress_call call = {fds, count, timeout_ns, ROI_TIMEOUT};

	if (count)
		CHECK_GIVEN(fds);
	if (make_progress)
		stack_call(perform_progress, &call);
	return call.status;
}

roi_status roi_cq_arm(roi_cq *cq, bool solicited_only)
{
	make_progress = cq->object.ops->progress;
	if (is_unusual(&cq->object))
		return take_care(&cq->object, NULL, solicited_only, NULL, CQ_ARM);
	return cq->object.ops->cq_arm(cq, solicited_only);
}
