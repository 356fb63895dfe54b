/* The handles of a device's resources. */
#pragma once

#include "base/lock.h"
#include "base/loop.h"
#include "framework/core/device.h"
#include "framework/host/trigger.h"
#include "framework/objects/user_buf.h"

#include <semaphore.h>

enum { CQ_EVENTS = 1, SRQ_EVENTS = 2, QP_EVENTS = 8, CONNECTION_EVENTS = 4 };

struct roi_pd {
	PARENT_OBJECT;
};

struct roi_mr {
	struct object object;
	roi_pd *pd;
	roi_driver_keys keys;
	struct user_buf user_buf;
	struct key_block *block; /* if it came from the pool */
};

struct roi_mw {
	struct object object;
	uint32_t key;
};

struct roi_notifier {
	PARENT_OBJECT;
	pthread_mutex_t lock;
	struct list ready;
	struct doorbell doorbell;
	/* For waits with no deadline. One that ends early leaves a harmless extra wake-up. */
	sem_t wake;
	uint64_t sleepers;
};

struct roi_cq {
	PARENT_OBJECT;
	roi_cq_attr attr;
	struct event_source events;
	struct event_slot slots[CQ_EVENTS];
	/* Guards changes of `attr`, and the handler's state. */
	pthread_mutex_t lock;
	pthread_cond_t handler_returned;
	bool in_handler, closing;
	struct actor actor;
	/* Rises with each notification, unless there is a notifier. */
	atomic_uint notifications;
	unsigned handled;
	struct triggered triggered; /* with a handler */
	/* Under the notifier's lock. */
	struct list ready;
	uint64_t untaken;
};

struct roi_qp {
	struct object object;
	uint32_t number;
	/* What of roi_qp_attr is not among its parents. */
	roi_qp_type type;
	uint32_t flags, send_requests, receive_requests, send_sge, receive_sge, inline_size;
	struct event_source events;
	struct event_slot slots[QP_EVENTS];
};

struct roi_srq {
	PARENT_OBJECT;
	roi_srq_attr attr;
	struct event_source events;
	struct event_slot slots[SRQ_EVENTS];
};

struct roi_xrcd {
	PARENT_OBJECT;
};

struct roi_ah {
	struct object object;
};

struct roi_connection {
	struct object object;
	roi_zone zone;
	bool is_look_up;
	atomic_bool listens;
	bool on_any_device;
	struct event_source events;
	struct event_line line;
	struct event_slot slots[CONNECTION_EVENTS];
};

/* roi_connection_create(), with flags that only the framework may give a driver. */
roi_status connection_make(roi_device *device, const roi_connection_attr *attr, uint32_t driver_flags,
			   roi_connection **connection);

/* Drops the queue's notifications that were not taken. */
void notifier_forget(roi_notifier *notifier, roi_cq *cq);
void notifier_post(roi_notifier *notifier, roi_cq *cq);
