/* Protection, thread and parent domains. */
#include "verbs/objects/calls.h"

static int create_handle(const char *verb, struct pd *pd)
{
	roi_device *device = context_device(pd->ibv.context);

	if (!device || face_result(verb, roi_pd_create(device, &pd->handle)))
		return errno;
	pd->ibv.handle = object_add(&pd->object, pd->ibv.context, KIND_PD);
	return 0;
}

/* librdmacm keeps a domain for the life of the process, and so needs it to survive fork(). */
static COLD int renew(struct pd *pd)
{
	int error = 0;

	pthread_mutex_lock(&face_renewing);
	if (object_is_inherited(&pd->object))
		error = create_handle("ibv_alloc_pd", pd);
	pthread_mutex_unlock(&face_renewing);
	return error;
}

roi_pd *pd_handle(struct ibv_pd *ibv)
{
	struct pd *pd = FACE(pd, ibv);

	if (check_alive("a verb", &pd->object))
		return NULL;
	if (pd->base)
		pd = pd->base;
	if (face_generation && renew(pd))
		return NULL;
	return pd->handle;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct pd *pd = face_allocate(__func__, sizeof(*pd));

	if (!pd)
		return NULL;
	pd->ibv.context = context;
	return create_handle(__func__, pd) ? face_discard(pd) : &pd->ibv;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *ibv)
{
	struct pd *pd = FACE(pd, ibv);

	if (object_retire(__func__, &pd->object) ||
	    object_remove(__func__, &pd->object, pd->base ? ROI_OK : roi_pd_destroy(pd->handle)))
		return errno;
	object_free(&pd->object, pd);
	return 0;
}

/* Queues share no lock as it is, so a thread domain changes nothing. */
struct ibv_td *td_create(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	const char *verb = "ibv_alloc_td";

	if (check_mask(verb, "comp_mask", attr->comp_mask, 0) || !context_device(context))
		return NULL;

	struct td *td = face_allocate(verb, sizeof(*td));
	if (!td)
		return NULL;
	td->ibv.context = context;
	object_add(&td->object, context, KIND_TD);
	return &td->ibv;
}

int td_destroy(struct ibv_td *ibv)
{
	struct td *td = FACE(td, ibv);

	if (object_retire("ibv_dealloc_td", &td->object))
		return errno;
	object_remove("ibv_dealloc_td", &td->object, ROI_OK);
	object_free(&td->object, td);
	return 0;
}

/* The allocators are for memory that an adapter reads. There is none, so they are never called. */
struct ibv_pd *parent_domain_create(struct ibv_context *context,
				    struct ibv_parent_domain_init_attr *attr)
{
	const char *verb = "ibv_alloc_parent_domain";
	struct pd *base = FACE(pd, attr->pd);

	if (!base) {
		face_refuse(verb, EINVAL, "it needs a protection domain");
		return NULL;
	}
	if (check_mask(verb, "comp_mask", attr->comp_mask,
		       IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS |
			       IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) ||
	    !context_device(context) || !pd_handle(attr->pd))
		return NULL;

	struct pd *pd = face_allocate(verb, sizeof(*pd));
	if (!pd)
		return NULL;
	pd->ibv = (struct ibv_pd){.context = context, .handle = base->ibv.handle};
	pd->base = base->base ? base->base : base;
	object_add(&pd->object, context, KIND_PARENT_DOMAIN);
	OBJECT_USE(pd, pd->base);
	OBJECT_USE(pd, FACE(td, attr->td));
	return &pd->ibv;
}
