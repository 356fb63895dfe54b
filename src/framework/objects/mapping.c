/* Mapping iovecs into scatter lists, and areas for fast registration. */
#include "framework/core/sized.h"
#include "framework/objects/handles.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* The longest entry of a scatter list that every device takes. */
#define LONGEST_SGE (UINT32_C(1) << 30)

struct roi_mapping {
	struct object object;
	struct user_buf user_buf;
};

struct roi_area {
	struct object object;
	struct user_buf user_buf;
	bool on_demand;
	uint32_t span_count;
	struct iovec spans[];
};

static roi_status check_span(const struct iovec *span, uint32_t index)
{
	if (span->iov_len > UINTPTR_MAX - (uintptr_t)span->iov_base)
		return fail(ROI_INVALID, "entry %u of the iovec wraps around", index);
	return ROI_OK;
}

struct scatter {
	roi_sge *sge;
	uint32_t room, count;
	uint32_t key;
};

/* Bytes that follow on from the last entry extend it. */
static roi_status append(struct scatter *list, uint64_t address, uint64_t length)
{
	while (length) {
		roi_sge *last = list->count ? &list->sge[list->count - 1] : NULL;

		if (!last || last->address + last->length != address || last->length == LONGEST_SGE) {
			if (list->count == list->room)
				return fail(ROI_LIMIT, "the memory needs more than %u scatter entries",
					    list->room);
			last = &list->sge[list->count++];
			*last = (roi_sge){address, 0, list->key};
		}

		uint32_t step = (uint32_t)MIN(length, LONGEST_SGE - last->length);
		last->length += step;
		address += step;
		length -= step;
	}
	return ROI_OK;
}

static roi_status scatter_own(const roi_iov_attr *attr, struct scatter *list)
{
	if (attr->iov_count)
		CHECK_GIVEN(attr->iov);
	for (uint32_t i = 0; i < attr->iov_count; i++) {
		TRY(check_span(&attr->iov[i], i));
		TRY(append(list, (uintptr_t)attr->iov[i].iov_base, attr->iov[i].iov_len));
	}
	return ROI_OK;
}

static roi_status scatter_user_buf(roi_device *device, const roi_iov_attr *attr, struct scatter *list,
				   roi_mapping **mapping)
{
	roi_mapping *made;

	CHECK_GIVEN(mapping);
	TRY(object_create(&made, sizeof(*made), KIND_MAPPING, device));

	roi_status status = user_buf_map(&made->user_buf, device, attr->fd, attr->offset, attr->length,
					 USER_BUF_WRITE_IF_ALLOWED);
	if (!status)
		status = append(list, (uintptr_t)made->user_buf.address, attr->length);
	if (status)
		roi_iov_unmap(made);
	else
		*mapping = made;
	return status;
}

roi_status roi_iov_map(roi_device *device, const roi_iov_attr *attr, roi_sge *sge, uint32_t room,
		       uint32_t *count, roi_mapping **mapping)
{
	struct scatter list = {.sge = sge, .room = room};
	roi_iov_attr wanted;

	TRY(object_check(device, KIND_DEVICE));
	TRY(SIZED_READ(&wanted, attr));
	TRY(check_flags(wanted.flags, ROI_IOV_USER_BUF | ROI_IOV_ALT_LKEY, "flags"));
	CHECK_GIVEN(sge);
	CHECK_GIVEN(count);
	if (!(wanted.flags & ROI_IOV_ALT_LKEY) && !(device->attr.flags2 & ROI_HCA2_DMA_MR))
		return fail(ROI_NOT_SUPPORTED, "%s has no reserved key: use ROI_IOV_ALT_LKEY",
			    device->attr.name);
	list.key = wanted.flags & ROI_IOV_ALT_LKEY ? wanted.alt_key : device->attr.reserved_key;
	if (mapping)
		*mapping = NULL;
	TRY(wanted.flags & ROI_IOV_USER_BUF ? scatter_user_buf(device, &wanted, &list, mapping)
					    : scatter_own(&wanted, &list));
	*count = list.count;
	return ROI_OK;
}

roi_status roi_iov_unmap(roi_mapping *mapping)
{
	if (!mapping || object_is_inherited(mapping))
		return ROI_OK;
	TRY(object_check(mapping, KIND_MAPPING));
	user_buf_unmap(&mapping->user_buf);
	object_destroy(&mapping->object);
	return ROI_OK;
}

/* The rights come later, with the registration. So only memory that can be written is touched
 * directly, and the rest in ways that cannot fault. */
static roi_status probe(roi_area *area, const struct iovec *span, uint32_t index)
{
	size_t lead = (uintptr_t)span->iov_base % (size_t)sysconf(_SC_PAGESIZE);

	TRY(check_span(span, index));
	if (!span->iov_len)
		return fail(ROI_INVALID, "entry %u of the iovec is empty", index);
	if (!span->iov_base || msync((char *)span->iov_base - lead, lead + span->iov_len, MS_ASYNC) < 0)
		return fail(ROI_BAD_ADDRESS, "entry %u of the iovec, %zu bytes at %p, is not mapped",
			    index, span->iov_len, span->iov_base);
	if (madvise((char *)span->iov_base - lead, lead + span->iov_len, MADV_POPULATE_WRITE) < 0)
		area->on_demand = true;
	return ROI_OK;
}

static roi_status fill_area(roi_area *area, const roi_area_attr *attr)
{
	if (attr->flags & ROI_VA_USER_BUF) {
		TRY(user_buf_map(&area->user_buf, area->object.device, attr->fd, attr->offset,
				 attr->length, USER_BUF_WRITE_IF_ALLOWED));
		area->spans[0] = (struct iovec){area->user_buf.address, attr->length};
		area->on_demand = true;
		return ROI_OK;
	}
	CHECK_GIVEN(attr->iov);
	memcpy(area->spans, attr->iov, area->span_count * sizeof(struct iovec));
	for (uint32_t i = 0; i < area->span_count; i++)
		TRY(probe(area, &area->spans[i], i));
	return ROI_OK;
}

roi_status roi_area_map(roi_device *device, const roi_area_attr *attr, roi_area **area)
{
	roi_area_attr wanted;
	roi_area *made;

	TRY(object_check(device, KIND_DEVICE));
	TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(area);
	TRY(check_flags(wanted.flags, ROI_VA_USER_BUF, "flags"));
	TRY(device_require(device, ROI_HCA_FAST_REGISTER, "fast registration"));

	uint32_t spans = wanted.flags & ROI_VA_USER_BUF ? 1 : wanted.iov_count;
	if (!spans)
		return fail(ROI_INVALID, "an area needs at least 1 entry");
	TRY(check_limit(spans, device->attr.max_area_spans, "iov_count"));
	TRY(object_create(&made, sizeof(*made) + spans * sizeof(struct iovec), KIND_AREA, device));
	made->span_count = spans;
	return object_finish(area, &made->object, fill_area(made, &wanted));
}

roi_status roi_area_unmap(roi_area *area)
{
	if (object_is_inherited(area))
		return ROI_OK;
	TRY(object_check(area, KIND_AREA));
	user_buf_unmap(&area->user_buf);
	object_destroy(&area->object);
	return ROI_OK;
}

const struct iovec *roi_driver_area(const roi_area *area, uint32_t *count, bool *on_demand)
{
	*count = area->span_count;
	*on_demand = area->on_demand;
	return area->spans;
}
