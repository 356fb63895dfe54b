/* Handles and conventions shared by every header.
 *
 * Calls that can fail return a roi_status, and roi_last_error() then names the cause. Any thread may
 * make any call, but a handle must not be used during or after its destruction.
 *
 * Each call names the statuses that are its own. Any may also give ROI_INVALID for a NULL argument, a
 * handle of another kind or device, a wrong `size` or an unknown flag; ROI_NOT_SUPPORTED for what the
 * device does not report, or a member that this release does not know; ROI_NO_RESOURCES when memory,
 * descriptors or the device's count of such objects run out; ROI_DEVICE_GONE; and ROI_FAILURE.
 *
 * A structure that has `size` may grow in later releases. Set `size` to sizeof the structure, for
 * results too, and leave unused and reserved members zero: ROI_STRUCT does both. The others are fixed.
 * Later releases may also report statuses, events, flags and other values that these headers lack.
 * Messages and causes are for people, and their words may change.
 *
 * Destroying an object waits for a handler that is running for it on another thread, so do not hold a
 * lock that the handler takes.
 *
 * A child of fork() inherits no usable handle. Destroying one there succeeds and leaves the parent
 * alone; any other use is ROI_FORKED. The child may attach anew. */
#ifndef ROI_TYPES_H
#define ROI_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ROI_BEGIN_DECLS extern "C" {
#define ROI_END_DECLS }
#else
#define ROI_BEGIN_DECLS
#define ROI_END_DECLS
#endif

#define ROI_API __attribute__((visibility("default")))

/* A sized structure with the given members, in C: ROI_STRUCT(roi_cq_attr, .entries = 64). */
#define ROI_STRUCT(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

/* What clients and driver plug-ins declare. */
#define ROI_INTERFACE_VERSION 4

/* Timeouts are in milliseconds. 0 does not wait, and ROI_FOREVER has no deadline. A signal handler ends
 * roi_event_get(), roi_notifier_get() and roi_cq_wait() with ROI_INTERRUPTED, and no other wait. */
#define ROI_FOREVER (-1)

/* The room for a name, with its terminator. */
#define ROI_NAME_SIZE 64

typedef struct roi_client roi_client;
typedef struct roi_device roi_device;
typedef struct roi_pd roi_pd;		      /* protection domain */
typedef struct roi_mr roi_mr;		      /* memory region */
typedef struct roi_mw roi_mw;		      /* memory window */
typedef struct roi_area roi_area;	      /* memory prepared for fast registration */
typedef struct roi_mapping roi_mapping;	      /* another process's buffer, mapped for a scatter list */
typedef struct roi_cq roi_cq;		      /* completion queue */
typedef struct roi_cq_sched roi_cq_sched;     /* scheduling group of completion vectors */
typedef struct roi_notifier roi_notifier;     /* descriptor for completion notifications */
typedef struct roi_qp roi_qp;		      /* queue pair, IBTF's channel */
typedef struct roi_srq roi_srq;		      /* shared receive queue */
typedef struct roi_xrcd roi_xrcd;	      /* XRC domain */
typedef struct roi_ah roi_ah;		      /* address handle */
typedef struct roi_connection roi_connection; /* listener, or one end of a connection */

/* An IPv6 address, or an IPv4 address mapped as ::ffff:a.b.c.d. As a destination, all zeros is this
 * host. */
typedef struct roi_gid {
	uint8_t raw[16];
} roi_gid;

/* A network namespace. 0 is the one that the library started in. */
typedef uint32_t roi_zone;

#endif
