/* What the parts of the verbs face share: the process's one client and its devices, and how a failure
 * is reported. Every ibv_context stands on one of those, and so does rdma_cm. */
#pragma once

#include "base/util.h"

#include <infiniband/verbs.h>
#include <roi/roi.h>

#define EXPORT __attribute__((visibility("default")))

/* IBV_ACCESS_FLUSH_GLOBAL and _PERSISTENT, which the installed header may lack, have these values. */
enum { FLUSH_ACCESS = ROI_ACCESS_FLUSH_GLOBAL | ROI_ACCESS_FLUSH_PERSISTENT };

enum { ONLY_PORT = 1 };

/* A device of ibv_get_device_list(). It keeps its address for ever. */
struct device {
	struct ibv_device ibv;
	/* Vendor libraries look past the structure to see whether the device is theirs. */
	uint8_t zeros[512];
	roi_device *handle; /* NULL if it could not be opened */
	roi_device_attr attr;
	size_t memory_used; /* by ibv_alloc_dm(), under face_lock */
};

/* The devices are opened on first need, and anew in a child of fork(). They stay open. This gives the
 * one at `index`, or NULL past the last. If there is none at all, errno is set and the cause logged. */
struct device *face_device(unsigned index);

/* What all of them are like, but for `name`, `guid` and `interface`. Call these once face_device() has
 * succeeded. */
const roi_device_attr *face_attr(void);
bool face_is_iwarp(void);
bool face_has_lids(void);

static inline struct device *device_of(const struct ibv_context *context)
{
	return (struct device *)context->device;
}

roi_port_attr face_port(const struct device *device);
enum ibv_mtu face_mtu(const roi_port_attr *port);

/* Rises in a child of fork(). What was made under another generation is the parent's. */
extern unsigned face_generation;

/* Connection events go to `handler` from now on, on the client's event thread with no lock held. */
void face_set_connection_handler(void (*handler)(const roi_event *event));

/* The queue pair that has this number, or NULL. The program must not be destroying it. */
roi_qp *face_find_qp(uint32_t number);

/* The errno that verbs programs expect for a status. */
int face_errno(roi_status status);

/* Logs that `verb` failed with roi_last_error(), sets errno and returns it. A refusal that programs
 * provoke to learn what the device can do is only information; the rest are warnings. */
int face_failed(const char *verb, roi_status status) COLD;

/* The same for a refusal of the face's own. */
int face_refuse(const char *verb, int error, const char *format, ...) PRINTF_LIKE(3) COLD;
