/* Protection domains, memory regions and windows. */
#include "base/valgrind.h"
#include "framework/core/sized.h"
#include "framework/objects/handles.h"
#include "framework/objects/key_pool.h"

#include <inttypes.h>

enum {
	REMOTE_CHANGES = ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_ATOMIC,
	FLUSHES = ROI_ACCESS_FLUSH_GLOBAL | ROI_ACCESS_FLUSH_PERSISTENT,
	ALL_ACCESS = ROI_ACCESS_LOCAL_WRITE | REMOTE_CHANGES | ROI_ACCESS_REMOTE_READ |
		     ROI_ACCESS_BIND | FLUSHES,
	ALL_MR_FLAGS = ROI_MR_IOVA | ROI_MR_KEEP_KEYS | ROI_MR_ON_DEMAND | ROI_MR_RELAXED |
		       ROI_MR_NULL | ROI_MR_USER_BUF,
};

roi_status roi_pd_create(roi_device *device, roi_pd **pd)
{
	roi_pd *made;

	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(pd);
	TRY(object_create(&made, sizeof(*made), KIND_PD, device));
	return object_finish(pd, &made->object, made->object.ops->pd_create(made, device));
}

roi_status roi_pd_destroy(roi_pd *pd)
{
	if (object_is_inherited(pd))
		return ROI_OK;
	TRY(object_check_unused(pd, KIND_PD));
	pd->object.ops->pd_destroy(pd);
	object_destroy(&pd->object);
	return ROI_OK;
}

static roi_status check_access(const roi_device *device, uint32_t access)
{
	if (access & FLUSHES)
		TRY(device_require(device, ROI_HCA_FLUSH, "Flush operation"));
	if ((access & REMOTE_CHANGES) && !(access & ROI_ACCESS_LOCAL_WRITE))
		return fail(ROI_INVALID, "remote writes and atomics need LOCAL_WRITE access too");
	return check_flags(access, ALL_ACCESS, "access");
}

static roi_status check_no_wrap(uint64_t start, uint64_t length)
{
	if (length && length - 1 > UINT64_MAX - start)
		return fail(ROI_INVALID, "%" PRIu64 " bytes from %#" PRIx64 " wrap around", length,
			    start);
	return ROI_OK;
}

static roi_status check_null(const roi_device *device, const roi_mr_attr *attr)
{
	TRY(device_require(device, ROI_HCA_NULL_MR, "null regions"));
	if ((attr->access & ~(uint32_t)ROI_ACCESS_LOCAL_WRITE) || (attr->flags & ROI_MR_USER_BUF))
		return fail(ROI_INVALID,
			    "a null region can have no buffer, and no right but LOCAL_WRITE");
	return ROI_OK;
}

/* Checks the attributes, and maps the memory if it is a USER_BUF. */
static roi_status prepare(const roi_device *device, const roi_mr_attr *attr, roi_driver_region *region,
			  struct user_buf *buffer)
{
	roi_mr_attr wanted;

	TRY(SIZED_READ(&wanted, attr));
	TRY(check_flags(wanted.flags, ALL_MR_FLAGS, "flags"));
	TRY(check_access(device, wanted.access));
	TRY(check_limit(wanted.length, device->attr.max_region_size, "length"));
	if (wanted.flags & ROI_MR_ON_DEMAND)
		TRY(device_require(device, ROI_HCA_ON_DEMAND, "on-demand regions"));
	if (wanted.flags & ROI_MR_NULL)
		TRY(check_null(device, &wanted));
	*region = (roi_driver_region){
		.size = sizeof(*region),
		.address = wanted.address,
		.length = wanted.length,
		.iova = wanted.flags & (ROI_MR_IOVA | ROI_MR_USER_BUF) ? wanted.iova
								       : (uintptr_t)wanted.address,
		.access = wanted.access,
		.on_demand = wanted.flags & (ROI_MR_ON_DEMAND | ROI_MR_NULL | ROI_MR_USER_BUF),
		.relaxed = wanted.flags & (ROI_MR_RELAXED | ROI_MR_USER_BUF),
		.keeps_keys = wanted.flags & ROI_MR_KEEP_KEYS,
		.is_null = wanted.flags & ROI_MR_NULL,
	};
	TRY(check_no_wrap(region->iova, region->length));
	if (!region->on_demand)
		valgrind_note_registered(region->address, region->length);
	if (!(wanted.flags & ROI_MR_USER_BUF))
		return check_no_wrap((uintptr_t)region->address, region->length);
	TRY(user_buf_map(buffer, device, wanted.fd, wanted.offset, wanted.length,
			 wanted.access & ROI_ACCESS_LOCAL_WRITE ? USER_BUF_WRITE : USER_BUF_READ));
	region->address = buffer->address;
	return ROI_OK;
}

static roi_status register_region(roi_pd *pd, const roi_driver_region *region, roi_mr **mr)
{
	roi_mr *made;

	CHECK_GIVEN(mr);
	TRY(object_create(&made, sizeof(*made), KIND_MR, pd->object.device));
	object_use(&made->object, pd);
	made->pd = pd;
	return object_finish(mr, &made->object,
			     pd->object.ops->mr_register(made, pd, region, &made->keys));
}

roi_status roi_mr_register(roi_pd *pd, const roi_mr_attr *attr, roi_mr **mr)
{
	struct user_buf buffer = {0};
	roi_driver_region region;

	TRY(object_check(pd, KIND_PD));
	TRY(prepare(pd->object.device, attr, &region, &buffer));

	roi_status status = register_region(pd, &region, mr);
	if (status)
		user_buf_unmap(&buffer);
	else
		(*mr)->user_buf = buffer;
	return status;
}

roi_status roi_mr_register_dma(roi_pd *pd, uint64_t address, uint64_t length, uint32_t access,
			       roi_mr **mr)
{
	TRY(object_check(pd, KIND_PD));
	if (!(pd->object.device->attr.flags2 & ROI_HCA2_DMA_MR))
		return fail(ROI_NOT_SUPPORTED, "%s has no DMA regions", pd->object.device->attr.name);
	TRY(check_access(pd->object.device, access));
	TRY(check_no_wrap(address, length));
	if (length == 0 || length == UINT64_MAX) {
		if (access & ~(uint32_t)ROI_ACCESS_LOCAL_WRITE)
			return fail(
				ROI_INVALID,
				"a key for all addresses is local: remote rights need a bounded range");
		address = 0;
		length = UINT64_MAX;
	}

	roi_driver_region region = {
		.size = sizeof(region),
		.address = (void *)(uintptr_t)address, /* NOLINT(performance-no-int-to-ptr) */
		.length = length,
		.iova = address,
		.access = access,
		.on_demand = true,
	};
	return register_region(pd, &region, mr);
}

roi_status roi_mr_reregister(roi_mr *mr, roi_pd *pd, const roi_mr_attr *attr)
{
	struct user_buf buffer = {0};
	roi_driver_region region;
	roi_driver_keys keys;

	TRY(object_check(mr, KIND_MR));
	CHECK_GIVEN(pd);
	TRY(object_check_part(pd, KIND_PD, mr->object.device));
	if (mr->block)
		return fail(ROI_INVALID, "an allocated key gets its memory from ROI_OP_FAST_REGISTER");
	TRY(prepare(mr->object.device, attr, &region, &buffer));

	roi_status status = mr->object.ops->mr_reregister(mr, pd, &region, &keys);
	if (status) {
		user_buf_unmap(&buffer);
		return status;
	}
	user_buf_unmap(&mr->user_buf);
	object_unuse(&mr->object, mr->pd);
	object_use(&mr->object, pd);
	mr->user_buf = buffer;
	mr->pd = pd;
	mr->keys = keys;
	return ROI_OK;
}

static roi_status allocate_key(roi_mr *mr, roi_pd *pd, bool may_sleep)
{
	TRY(object_enter(&mr->object, KIND_MR, pd->object.device));
	object_use(&mr->object, pd);
	mr->pd = pd;

	roi_status status = pd->object.ops->mr_allocate(mr, pd, may_sleep, &mr->keys);
	if (status)
		object_leave(&mr->object);
	return status;
}

roi_status roi_mr_allocate(roi_pd *pd, roi_key_wait wait, roi_mr **mr)
{
	roi_mr *made;

	TRY(object_check(pd, KIND_PD));
	CHECK_GIVEN(mr);
	TRY(device_require(pd->object.device, ROI_HCA_FAST_REGISTER, "fast registration"));
	TRY(check_flags(wait, ROI_KEY_NOSLEEP, "wait"));
	do {
		if (wait == ROI_KEY_SLEEP)
			TRY(key_pool_stock(pd->object.device));
		made = key_pool_take(pd->object.device);
	} while (!made && wait == ROI_KEY_SLEEP);
	if (!made)
		return fail(ROI_NO_RESOURCES, "the pool of keys is empty; ROI_KEY_SLEEP grows it");

	roi_status status = allocate_key(made, pd, wait == ROI_KEY_SLEEP);
	if (status)
		key_pool_return(made);
	else
		*mr = made;
	return status;
}

roi_status roi_mr_deregister(roi_mr *mr)
{
	if (object_is_inherited(mr))
		return ROI_OK;
	TRY(object_check(mr, KIND_MR));
	TRY(mr->object.ops->mr_deregister(mr));
	user_buf_unmap(&mr->user_buf);
	if (mr->block) {
		/* Leaving lets the device close and free the pool, so it comes last. */
		struct object object = mr->object;

		key_pool_return(mr);
		object_leave(&object);
	} else {
		object_destroy(&mr->object);
	}
	return ROI_OK;
}

uint32_t roi_mr_local_key(const roi_mr *mr)
{
	return mr->keys.local;
}

uint32_t roi_mr_remote_key(const roi_mr *mr)
{
	return mr->keys.remote;
}

roi_status roi_mr_prefetch(roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing)
{
	TRY(object_check(pd, KIND_PD));
	if (count)
		CHECK_GIVEN(sge);
	return pd->object.ops->mr_prefetch(pd, sge, count, for_writing);
}

roi_status roi_mw_create(roi_pd *pd, roi_mw_type type, roi_mw **mw)
{
	roi_mw *made;

	TRY(object_check(pd, KIND_PD));
	CHECK_GIVEN(mw);
	TRY(device_require(pd->object.device, ROI_HCA_WINDOWS, "memory windows"));
	if (type != ROI_MW_PER_PD && type != ROI_MW_PER_QP)
		return fail(ROI_INVALID, "there is no window type %d", type);
	TRY(object_create(&made, sizeof(*made), KIND_MW, pd->object.device));
	object_use(&made->object, pd);
	return object_finish(mw, &made->object, pd->object.ops->mw_create(made, pd, type, &made->key));
}

roi_status roi_mw_destroy(roi_mw *mw)
{
	if (object_is_inherited(mw))
		return ROI_OK;
	TRY(object_check(mw, KIND_MW));
	mw->object.ops->mw_destroy(mw);
	object_destroy(&mw->object);
	return ROI_OK;
}

uint32_t roi_mw_key(const roi_mw *mw)
{
	return mw->key;
}
