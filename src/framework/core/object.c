#include "framework/core/object.h"

#include "framework/core/device.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const kind_names[KINDS] = {
	[KIND_CLIENT] = "client",	   [KIND_DEVICE] = "open device",
	[KIND_PD] = "protection domain",   [KIND_MR] = "memory region",
	[KIND_MW] = "memory window",	   [KIND_AREA] = "mapped area",
	[KIND_MAPPING] = "mapped iovec",   [KIND_CQ] = "completion queue",
	[KIND_SCHED] = "scheduling group", [KIND_NOTIFIER] = "notifier",
	[KIND_QP] = "queue pair",	   [KIND_SRQ] = "shared receive queue",
	[KIND_XRCD] = "XRC domain",	   [KIND_AH] = "address handle",
	[KIND_CONNECTION] = "connection",
};

roi_status object_refuse_inherited(void)
{
	return fail(ROI_FORKED, "the handle belongs to the parent process: attach anew after fork()");
}

roi_status object_check(const void *handle, enum kind kind)
{
	const struct object *object = handle;

	if (!object)
		return fail(ROI_INVALID, "the %s is NULL", kind_names[kind]);
	if (object->kind != kind)
		return fail(ROI_INVALID, "the handle is no %s", kind_names[kind]);
	return object_is_inherited(object) ? object_refuse_inherited() : ROI_OK;
}

roi_status object_check_part(const void *handle, enum kind kind, const roi_device *device)
{
	if (!handle)
		return ROI_OK;
	TRY(object_check(handle, kind));
	if (((const struct object *)handle)->device != device)
		return fail(ROI_INVALID, "the %s belongs to another open device", kind_names[kind]);
	return ROI_OK;
}

roi_status object_check_unused(const void *handle, enum kind kind)
{
	const struct parent *parent = handle;
	char users[CAUSE_SIZE];
	size_t length = 0;

	TRY(object_check(handle, kind));
	for (enum kind user = 0; user < KINDS && length < sizeof(users); user++) {
		unsigned count = atomic_load(&parent->users[user]);

		if (count)
			length += (size_t)snprintf(users + length, sizeof(users) - length, "%s%u %s%s",
						   length ? ", " : "", count, kind_names[user],
						   PLURAL(count));
	}
	return length ? fail(ROI_BUSY, "the %s is still used by %s", kind_names[kind], users) : ROI_OK;
}

static uint32_t limit_of(const roi_device_attr *attr, enum kind kind)
{
	switch (kind) {
	case KIND_PD:
		return attr->max_pd;
	case KIND_MR:
		return attr->max_mr;
	case KIND_MW:
		return attr->max_mw;
	case KIND_CQ:
		return attr->max_cq;
	case KIND_QP:
		return attr->max_qp;
	case KIND_SRQ:
		return attr->max_srq;
	case KIND_AH:
		return attr->max_ah;
	default:
		return UINT32_MAX;
	}
}

roi_status object_enter(struct object *object, enum kind kind, roi_device *device)
{
	struct adapter *adapter = device->adapter;
	uint32_t limit = limit_of(&device->attr, kind);
	unsigned count = atomic_load(&adapter->objects[kind]);

	if (!atomic_load(&adapter->present))
		return fail(ROI_DEVICE_GONE, "%s has left", adapter->name);
	do {
		if (count >= limit)
			return fail(ROI_NO_RESOURCES, "%s allows %u %ss in a process", adapter->name,
				    limit, kind_names[kind]);
	} while (!atomic_compare_exchange_weak(&adapter->objects[kind], &count, count + 1));
	atomic_fetch_add(&device->parent.users[kind], 1);
	object->ops = device->object.ops;
	object->generation = fork_generation;
	object->kind = kind;
	object->device = device;
	return ROI_OK;
}

void object_leave(struct object *object)
{
	for (size_t i = 0; i < OBJECT_PARENTS; i++)
		object_unuse(object, object->parents[i]);
	atomic_fetch_sub(&object->device->adapter->objects[object->kind], 1);
	atomic_fetch_sub(&object->device->parent.users[object->kind], 1);
}

roi_status object_create(void *handle, size_t size, enum kind kind, roi_device *device)
{
	struct object *object = calloc(1, size);

	if (!object)
		return fail(ROI_NO_RESOURCES, "out of memory for a new %s", kind_names[kind]);

	roi_status status = object_enter(object, kind, device);
	if (status)
		free(object);
	else
		memcpy(handle, &object, sizeof(void *));
	return status;
}

void object_destroy(struct object *object)
{
	object_leave(object);
	free(object);
}

roi_status object_finish(void *handle, struct object *object, roi_status status)
{
	if (status)
		object_destroy(object);
	else
		memcpy(handle, &object, sizeof(void *));
	return status;
}

/* The slot that holds `parent`, or for NULL a free one. */
static struct object **find_parent(struct object *object, const void *parent)
{
	for (size_t i = 0; i < OBJECT_PARENTS; i++)
		if (object->parents[i] == parent)
			return &object->parents[i];
	return NULL;
}

void object_use(struct object *object, void *parent)
{
	if (!parent || find_parent(object, parent))
		return;
	assert(find_parent(object, NULL));
	*find_parent(object, NULL) = parent;
	atomic_fetch_add(&((struct parent *)parent)->users[object->kind], 1);
}

void object_unuse(struct object *object, void *parent)
{
	struct object **slot = parent ? find_parent(object, parent) : NULL;

	if (!slot)
		return;
	*slot = NULL;
	atomic_fetch_sub(&((struct parent *)parent)->users[object->kind], 1);
}

roi_status check_flags(uint32_t flags, uint32_t known, const char *name)
{
	if (flags & ~known)
		return fail(ROI_INVALID, "`%s` has the unknown bits %#x", name, flags & ~known);
	return ROI_OK;
}

roi_status check_limit(uint64_t value, uint64_t limit, const char *name)
{
	if (value > limit)
		return fail(ROI_LIMIT, "`%s` is %" PRIu64 ", and the device's limit is %" PRIu64, name,
			    value, limit);
	return ROI_OK;
}
