/* What the parts of the verbs face share: the process's one client and device, and how a failure is
 * reported. Every ibv_context stands on that device, and so does rdma_cm. */
#pragma once

#include "base/util.h"

#include <infiniband/verbs.h>
#include <roi/roi.h>

#define EXPORT __attribute__((visibility("default")))

enum { ONLY_PORT = 1 };

/* The device, opened on first need and anew in a child of fork(). It stays open. NULL, with errno set
 * and the cause logged, if there is none. */
roi_device *face_device(void);

/* What it is like. Call these once face_device() has succeeded. */
const roi_device_attr *face_attr(void);
bool face_is_iwarp(void);
roi_port_attr face_port(void);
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
