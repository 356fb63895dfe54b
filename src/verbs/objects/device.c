/* The device list, and opening and closing a context. */
#include "base/fd.h"
#include "base/nics.h"
#include "verbs/objects/calls.h"

#include <endian.h>
#include <stdlib.h>

EXPORT struct ibv_device **ibv_get_device_list(int *num_devices)
{
	unsigned count = 0;

	if (num_devices)
		*num_devices = 0;
	if (!face_device(0))
		return NULL;

	struct ibv_device **list = face_allocate(__func__, sizeof(struct ibv_device * [MAX_NICS + 1]));
	if (!list)
		return NULL;
	for (struct device *device; (device = face_device(count)); count++)
		list[count] = &device->ibv;
	if (num_devices)
		*num_devices = (int)count;
	return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

EXPORT const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

EXPORT __be64 ibv_get_device_guid(struct ibv_device *device)
{
	return htobe64(FACE(device, device)->attr.guid);
}

/* As in NETLINK_RDMA. */
EXPORT int ibv_get_device_index(struct ibv_device *device)
{
	for (unsigned index = 0; face_device(index); index++)
		if (&face_device(index)->ibv == device)
			return (int)index;
	return -1;
}

/* An operation left NULL makes its inline caller return EOPNOTSUPP. */
static const struct verbs_context operations = {
	.query_port = query_port_ex,
	.alloc_null_mr = mr_create_null,
	.advise_mr = mr_advise,
	.reg_dm_mr = dm_register,
	.alloc_dm = dm_create,
	.free_dm = dm_destroy,
	.alloc_parent_domain = parent_domain_create,
	.dealloc_td = td_destroy,
	.alloc_td = td_create,
	.modify_cq = cq_modify,
	.query_rt_values = query_rt_values,
	.create_cq_ex = cq_create_ex,
	.query_device_ex = query_device_ex,
	.open_qp = qp_open,
	.create_qp_ex = qp_create_ex,
	.get_srq_num = srq_number,
	.create_srq_ex = srq_create_ex,
	.open_xrcd = xrcd_open,
	.close_xrcd = xrcd_close,
	.sz = sizeof(struct verbs_context),
	.context.ops._compat_query_device = ibv_query_device,
	.context.ops._compat_query_port = query_port_compat,
	.context.ops.alloc_mw = mw_create,
	.context.ops.bind_mw = post_bind,
	.context.ops.dealloc_mw = mw_destroy,
	.context.ops.poll_cq = cq_poll,
	.context.ops.req_notify_cq = cq_arm,
	.context.ops.post_srq_recv = post_shared_receive,
	.context.ops.post_send = post_send,
	.context.ops.post_recv = post_receive,
	.context.mutex = PTHREAD_MUTEX_INITIALIZER,
	.context.abi_compat = __VERBS_ABI_IS_EXTENDED,
};

static bool is_listed(const struct ibv_device *ibv)
{
	const struct device *device;

	for (unsigned i = 0; (device = face_device(i)); i++)
		if (&device->ibv == ibv)
			return true;
	return false;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	if (!is_listed(device)) {
		face_refuse(__func__, ENODEV, "the device is not from ibv_get_device_list");
		return NULL;
	}
	struct context *context = face_allocate(__func__, sizeof(*context));
	if (!context)
		return NULL;
	context->verbs = operations;
	context->verbs.context.device = device;
	context->verbs.context.num_comp_vectors = (int)face_attr()->handler_ids;
	context->generation = face_generation - 1; /* so that the next call starts it */
	if (!context_device(&context->verbs.context))
		return face_discard(context);
	return &context->verbs.context;
}

static int destroy_object(enum object_kind kind, struct object *object)
{
#define PROGRAMS(type) (&CONTAINER_OF(object, struct type, object)->ibv)
	switch (kind) {
	case KIND_QP:
		multicast_leave_all(FACE(qp, PROGRAMS(qp)));
		return ibv_destroy_qp(PROGRAMS(qp));
	case KIND_AH:
		return ibv_destroy_ah(PROGRAMS(ah));
	case KIND_MW:
		return mw_destroy(PROGRAMS(mw));
	case KIND_SRQ:
		return ibv_destroy_srq(PROGRAMS(srq));
	case KIND_MR:
		return ibv_dereg_mr(PROGRAMS(mr));
	case KIND_CQ:
		return ibv_destroy_cq(PROGRAMS(cq));
	case KIND_XRCD:
		return xrcd_close(PROGRAMS(xrcd));
	case KIND_DM:
		return dm_destroy(PROGRAMS(dm));
	case KIND_TD:
		return td_destroy(PROGRAMS(td));
	default:
		return ibv_dealloc_pd(PROGRAMS(pd));
	}
#undef PROGRAMS
}

/* As in the kernel, what the program left behind goes with the context, so that no peer can reach
 * its memory any more. It fails only if another context's objects stand on this one's. */
static int destroy_objects(struct context *context)
{
	int error = 0;

	context->closing = true;
	for (enum object_kind kind = 0; kind < KINDS; kind++) {
		struct list *objects = &context->objects[kind];

		while (!error && !list_is_empty(objects))
			error = destroy_object(kind, CONTAINER_OF(objects->prev, struct object, link));
	}
	context->closing = false;
	return error;
}

EXPORT int ibv_close_device(struct ibv_context *ibv)
{
	struct context *context = context_of(ibv);

	if (context->generation == face_generation) {
		checking_note_close(context);
		if (destroy_objects(context))
			return -1;
		pthread_mutex_lock(&face_lock);
		list_remove(&context->link);
		async_drop_locked(context, NULL);
		pthread_mutex_unlock(&face_lock);
		fd_close(ibv->async_fd);
		fd_close(ibv->cmd_fd);
	}
	context_drop(context);
	return 0;
}

/* No page is pinned, so fork() needs no preparation. */
EXPORT int ibv_fork_init(void)
{
	return 0;
}

EXPORT enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

EXPORT int ibv_dontfork_range(void *base, size_t size)
{
	(void)base;
	(void)size;
	return 0;
}

EXPORT int ibv_dofork_range(void *base, size_t size)
{
	(void)base;
	(void)size;
	return 0;
}
