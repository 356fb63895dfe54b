/* What every handle starts with, and the accounting of what uses what. */
#pragma once

#include "base/error.h"
#include "base/fd.h"

#include <roi/driver.h>
#include <stdatomic.h>

/* Returns from the calling function if the call fails. */
#define TRY(call)                               \
	do {                                    \
		roi_status tried_ = (call);     \
		if (UNLIKELY(tried_ != ROI_OK)) \
			return tried_;          \
	} while (0)

enum kind {
	KIND_CLIENT,
	KIND_DEVICE,
	KIND_PD,
	KIND_MR,
	KIND_MW,
	KIND_AREA,
	KIND_MAPPING,
	KIND_CQ,
	KIND_SCHED,
	KIND_NOTIFIER,
	KIND_QP,
	KIND_SRQ,
	KIND_XRCD,
	KIND_AH,
	KIND_CONNECTION,
	KINDS
};

enum { OBJECT_PARENTS = 5 };

struct object {
	void *driver_data;
	const roi_driver_ops *ops;
	unsigned generation;
	enum kind kind;
	roi_device *device;
	struct object *parents[OBJECT_PARENTS];
	void *check_record;
};

/* An object that others can use. */
struct parent {
	struct object object;
	atomic_uint users[KINDS];
};

/* The first member of such a handle. */
#define PARENT_OBJECT                 \
	union {                       \
		struct object object; \
		struct parent parent; \
	}

/* A handle that a child of fork() got from its parent. */
static inline bool object_is_inherited(const void *handle)
{
	return handle && ((const struct object *)handle)->generation != fork_generation;
}

roi_status object_refuse_inherited(void) COLD;

/* The handle is of that kind, and this process's. */
roi_status object_check(const void *handle, enum kind kind);

/* The same for a handle that may be NULL, and must be of `device`. */
roi_status object_check_part(const void *handle, enum kind kind, const roi_device *device);

/* The handle is valid, and nothing uses it. */
roi_status object_check_unused(const void *handle, enum kind kind);

/* Counts a zeroed object against the device's limit, without allocating, and sets it up. */
roi_status object_enter(struct object *object, enum kind kind, roi_device *device);

/* Undoes object_enter() and every object_use(). */
void object_leave(struct object *object);

/* object_enter() and object_leave() on the heap. `handle` points to the handle to set. */
roi_status object_create(void *handle, size_t size, enum kind kind, roi_device *device);
void object_destroy(struct object *object);

/* Ends a creation with the driver's verdict, which it returns: sets the handle, or destroys the object.
 */
roi_status object_finish(void *handle, struct object *object, roi_status status);

/* Keeps `parent`, which is NULL or starts with PARENT_OBJECT, from being destroyed. */
void object_use(struct object *object, void *parent);
void object_unuse(struct object *object, void *parent);

/* Checks of arguments, which name them on failure. */
roi_status check_flags(uint32_t flags, uint32_t known, const char *name);
roi_status check_limit(uint64_t value, uint64_t limit, const char *name);

#define CHECK_GIVEN(pointer)                                                \
	do {                                                                \
		if (!(pointer))                                             \
			return fail(ROI_INVALID, "`%s` is NULL", #pointer); \
	} while (0)
