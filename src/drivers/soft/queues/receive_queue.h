/* Posted receives, of one queue pair or shared. */
#pragma once

#include "base/list.h"
#include "base/lock.h"
#include "drivers/soft/device/capacity.h"
#include "drivers/soft/queues/ring.h"

#include <roi/driver.h>

struct qp;

struct receive {
	uint64_t id;
	uint32_t length; /* at most MAX_MESSAGE */
	uint32_t sge_count;
	roi_sge sge[];
};

struct xrcd {
	struct lock lock;
	struct list srqs; /* under `lock` */
	struct list qps;  /* under the control lock */
};

/* What only an XRC receiver has. */
struct xrc_member {
	struct xrcd *xrcd;
	struct qp *qp;
	struct list node; /* in the domain's `qps` */
};

struct srq {
	struct lock lock;
	struct ring receives;
	uint32_t limit;
	struct list waiters; /* queue pairs that lack a receive */
	uint64_t tickets;
	uint32_t turns;	 /* those that have been told of one, and have yet to come for it */
	uint32_t lapses; /* turns that have run out since a receive was last taken */

	roi_srq *handle;
	const roi_pd *pd;
	uint32_t max_sge, number;
	struct xrcd *xrcd;
	struct cq *cq; /* with `xrcd` */
	struct list in_xrcd;
};

roi_status receive_queue_create(struct ring *queue, uint32_t capacity, uint32_t max_sge);

roi_status receive_enqueue(struct ring *queue, uint32_t max_sge, const roi_receive *request);
roi_status receive_post(roi_qp *handle, const roi_receive *requests, uint32_t count, uint32_t *posted);

/* Moves the next receive from `srq`, or else from the queue pair's own `queue`, to `qp->receive`.
 * If a shared queue has none and `wait`, the queue pair is woken when its turn for one comes. */
bool receive_take(struct qp *qp, struct srq *srq, uint32_t queue, bool wait);

void receive_stop_waiting(struct qp *qp);

/* Gives turns to as many waiters as there are receives for. With the queue's lock held. */
void receive_tell_waiters(struct srq *srq);

/* Passes on a turn that has run out, and returns the next deadline. */
uint64_t receive_on_timer(struct qp *qp, uint64_t now);

/* An unreliable message is too long for the receive that was taken, and is dropped. */
void receive_outgrown(struct qp *qp, uint64_t length);

/* Completes all of a queue pair's own receives as flushed, or drops them. */
void receive_flush(struct qp *qp);
void receive_drop_all(struct qp *qp);

roi_status srq_create(roi_srq *handle, roi_pd *pd, const roi_srq_attr *attr);
void srq_destroy(roi_srq *handle);
roi_status srq_modify(roi_srq *handle, const roi_srq_attr *attr, uint32_t changes);
roi_status srq_query(roi_srq *handle, roi_srq_attr *attr);
roi_status srq_post(roi_srq *handle, const roi_receive *requests, uint32_t count, uint32_t *posted);

roi_status xrcd_create(roi_xrcd *handle, roi_device *device);
void xrcd_destroy(roi_xrcd *handle);

/* It stays valid while the lock of a queue pair in the domain is held. NULL if there is none. */
struct srq *xrcd_find(struct xrcd *xrcd, uint32_t number);
