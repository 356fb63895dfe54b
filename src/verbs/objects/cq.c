/* Completion queues. */
#include "verbs/objects/calls.h"

enum {
	TIMESTAMPS =
		IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK,
};

static void refresh_size(struct cq *cq)
{
	roi_cq_attr attr = {.size = sizeof(attr)};

	if (!roi_cq_query(cq->handle, &attr))
		cq->ibv.cqe = (int)attr.entries;
}

static int create_handle(const char *verb, struct cq *cq, const struct ibv_cq_init_attr_ex *init)
{
	struct ibv_context *context = cq->ibv.context;
	roi_device *device = context_device(context);
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .entries = init->cqe, .flags = ROI_CQ_HID,
				      .handler_id = init->comp_vector + 1,
				      .notifier = channel_notifier(init->channel), .context = cq);

	if (!device)
		return errno;
	if (init->comp_vector >= (uint32_t)context->num_comp_vectors)
		return face_refuse(verb, EINVAL, "there is no completion vector %d; the device has %d",
				   (int)init->comp_vector, context->num_comp_vectors);
	if (init->wc_flags & TIMESTAMPS)
		attr.flags |= ROI_CQ_TIMESTAMPS;
	if (face_result(verb, roi_cq_create(device, &attr, &cq->handle)))
		return errno;
	if (channel_attach(cq)) {
		roi_cq_destroy(cq->handle);
		return errno = ENOMEM;
	}
	return 0;
}

static struct cq *create(const char *verb, struct ibv_context *context,
			 const struct ibv_cq_init_attr_ex *init)
{
	struct cq *cq = face_allocate(verb, sizeof(*cq));

	if (!cq)
		return NULL;
	cq->ibv.context = context;
	cq->ibv.channel = init->channel;
	cq->ibv.cq_context = init->cq_context;
	pthread_mutex_init(&cq->ibv.mutex, NULL);
	pthread_cond_init(&cq->ibv.cond, NULL);
	if (create_handle(verb, cq, init))
		return face_discard(cq);
	refresh_size(cq);
	cq->ibv.handle = object_add(&cq->object, context, KIND_CQ);
	return cq;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
				    struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq_init_attr_ex init = {.cqe = (uint32_t)entries,
					   .cq_context = cq_context,
					   .channel = channel,
					   .comp_vector = (uint32_t)vector};

	return (struct ibv_cq *)create(__func__, context, &init);
}

struct ibv_cq_ex *cq_create_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *init)
{
	const char *verb = "ibv_create_cq_ex";
	uint32_t flags = init->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? init->flags : 0;

	if (check_mask(verb, "comp_mask", init->comp_mask,
		       IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) ||
	    check_mask(verb, "flags", flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED) ||
	    check_mask(verb, "wc_flags", init->wc_flags, IBV_WC_STANDARD_FLAGS | TIMESTAMPS))
		return NULL;

	struct cq *cq = create(verb, context, init);
	if (!cq)
		return NULL;
	cq->single_threaded = flags & IBV_CREATE_CQ_ATTR_SINGLE_THREADED;
	cq_install_reader(&cq->ex);
	return &cq->ex;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *ibv)
{
	struct cq *cq = FACE(cq, ibv);

	if (object_retire(__func__, &cq->object))
		return errno;
	channel_detach(cq);
	if (object_remove(__func__, &cq->object, roi_cq_destroy(cq->handle))) {
		int error = errno;

		channel_attach(cq);
		return errno = error;
	}
	cq->handle = NULL;
	ibv->context = &destroyed_context;
	object_free(&cq->object, cq);
	return 0;
}

EXPORT int ibv_resize_cq(struct ibv_cq *ibv, int entries)
{
	struct cq *cq = FACE(cq, ibv);
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .entries = (uint32_t)entries);

	if (face_result(__func__, roi_cq_modify(cq->handle, &attr, ROI_CQ_SET_ENTRIES)))
		return errno;
	refresh_size(cq);
	return 0;
}

int cq_modify(struct ibv_cq *cq, struct ibv_modify_cq_attr *changes)
{
	const char *verb = "ibv_modify_cq";
	roi_cq_attr attr = ROI_STRUCT(roi_cq_attr, .moderation_count = changes->moderate.cq_count,
				      .moderation_us = changes->moderate.cq_period);

	if (changes->attr_mask != IBV_CQ_ATTR_MODERATE)
		return face_refuse(verb, EINVAL, "attr_mask must be IBV_CQ_ATTR_MODERATE");
	return face_result(verb, roi_cq_modify(FACE(cq, cq)->handle, &attr, ROI_CQ_SET_MODERATION));
}

int cq_arm(struct ibv_cq *cq, int solicited_only)
{
	return face_result("ibv_req_notify_cq", roi_cq_arm(FACE(cq, cq)->handle, solicited_only));
}
