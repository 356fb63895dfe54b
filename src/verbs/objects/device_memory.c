/* Device memory. A software device has none of its own, so it is the process's. */
#include "verbs/objects/calls.h"

#include <stdlib.h>

/* Adapters copy whole words, and refuse the rest. */
enum { COPY_UNIT = 4, LEAST_LOG_ALIGNMENT = 6, MOST_LOG_ALIGNMENT = 21 };

static int check_range(const char *verb, const struct dm *dm, uint64_t offset, size_t length)
{
	if (offset <= dm->length && length <= dm->length - offset)
		return 0;
	return face_refuse(verb, EINVAL, "%zu bytes at offset %ju do not fit in %zu", length,
			   (uintmax_t)offset, dm->length);
}

static int check_copy(const char *verb, const struct dm *dm, uint64_t offset, size_t length)
{
	if (offset % COPY_UNIT || length % COPY_UNIT)
		return face_refuse(verb, EINVAL, "offset and length must be multiples of %d",
				   COPY_UNIT);
	return check_range(verb, dm, offset, length);
}

static int copy_to(struct ibv_dm *dm, uint64_t offset, const void *from, size_t length)
{
	if (check_copy("ibv_memcpy_to_dm", FACE(dm, dm), offset, length))
		return errno;
	memcpy(FACE(dm, dm)->bytes + offset, from, length);
	return 0;
}

static int copy_from(void *to, struct ibv_dm *dm, uint64_t offset, size_t length)
{
	if (check_copy("ibv_memcpy_from_dm", FACE(dm, dm), offset, length))
		return errno;
	memcpy(to, FACE(dm, dm)->bytes + offset, length);
	return 0;
}

static bool reserve(struct device *device, size_t length)
{
	pthread_mutex_lock(&face_lock);
	bool fits = length <= DEVICE_MEMORY_SIZE - device->memory_used;
	if (fits)
		device->memory_used += length;
	pthread_mutex_unlock(&face_lock);
	return fits;
}

static void unreserve(struct device *device, size_t length)
{
	pthread_mutex_lock(&face_lock);
	device->memory_used -= length;
	pthread_mutex_unlock(&face_lock);
}

static int allocate_bytes(const char *verb, struct device *device, struct dm *dm,
			  const struct ibv_alloc_dm_attr *attr)
{
	void *bytes;

	if (!attr->length || attr->log_align_req > MOST_LOG_ALIGNMENT)
		return face_refuse(verb, EINVAL, "the length is 0, or the alignment over 2^%d",
				   MOST_LOG_ALIGNMENT);
	if (!reserve(device, attr->length))
		return face_refuse(verb, ENOMEM, "%zu more bytes would pass the device's %d",
				   attr->length, DEVICE_MEMORY_SIZE);
	if (posix_memalign(&bytes, (size_t)1 << MAX(attr->log_align_req, LEAST_LOG_ALIGNMENT),
			   attr->length)) {
		unreserve(device, attr->length);
		return face_refuse(verb, ENOMEM, "out of memory");
	}
	dm->bytes = memset(bytes, 0, attr->length);
	dm->length = attr->length;
	return 0;
}

struct ibv_dm *dm_create(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	const char *verb = "ibv_alloc_dm";

	if (check_mask(verb, "comp_mask", attr->comp_mask, 0) || !context_device(context))
		return NULL;

	struct dm *dm = face_allocate(verb, sizeof(*dm));
	if (!dm || allocate_bytes(verb, device_of(context), dm, attr))
		return face_discard(dm);
	dm->ibv = (struct ibv_dm){
		.context = context,
		.memcpy_to_dm = copy_to,
		.memcpy_from_dm = copy_from,
		.comp_mask = IBV_DM_MASK_HANDLE,
		.handle = object_add(&dm->object, context, KIND_DM),
	};
	return &dm->ibv;
}

int dm_destroy(struct ibv_dm *ibv)
{
	struct dm *dm = FACE(dm, ibv);

	if (object_retire("ibv_free_dm", &dm->object))
		return errno;
	object_remove("ibv_free_dm", &dm->object, ROI_OK);
	if (!object_is_inherited(&dm->object))
		unreserve(device_of(ibv->context), dm->length);
	free(dm->bytes);
	object_free(&dm->object, dm);
	return 0;
}

struct ibv_mr *dm_register(struct ibv_pd *pd, struct ibv_dm *ibv, uint64_t offset, size_t length,
			   unsigned access)
{
	const char *verb = "ibv_reg_dm_mr";
	struct dm *dm = FACE(dm, ibv);

	if (object_is_inherited(&dm->object)) {
		face_refuse(verb, EBADF, "the device memory belongs to the parent process");
		return NULL;
	}
	if (!(access & IBV_ACCESS_ZERO_BASED)) {
		face_refuse(verb, EINVAL, "device memory needs IBV_ACCESS_ZERO_BASED");
		return NULL;
	}
	if (check_range(verb, dm, offset, length))
		return NULL;

	struct ibv_mr *mr = mr_register(pd, dm->bytes + offset, length, 0, access);
	if (mr) {
		mr->addr = NULL;
		FACE(mr, mr)->dm = dm;
		OBJECT_USE(FACE(mr, mr), dm);
	}
	return mr;
}
