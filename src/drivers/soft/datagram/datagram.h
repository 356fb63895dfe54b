/* Unreliable datagram queue pairs. */
#pragma once

#include "drivers/soft/datagram/pending.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/queues/qp.h"
#include "wire/datagram.h"

/* What only a datagram queue pair has. */
struct datagram_qp {
	/* It guards the receiving side, which is reached from many lanes. A change of state takes it
	 * too. */
	struct lock lock;
	struct flow *flow; /* of its latest datagram */
	struct pending_list pending;
	bool has_lid;
	/* Where a datagram is put together: too much for the caller's stack. */
	uint8_t outgoing[PORT_MTU];		     /* under the queue pair's lock */
	uint8_t incoming[NETWORK_HEADER + PORT_MTU]; /* under its receive lock */
};

roi_status address_handle_create(roi_ah *handle, roi_pd *pd, const roi_route *route);
void address_handle_destroy(roi_ah *handle);

/* Sends what is posted. With the queue pair's lock held. */
void datagram_transmit(struct qp *qp);

struct delivery {
	const struct datagram *datagram;
	const uint8_t *payload;
	const roi_gid *source, *destination;
	/* Told of the completion queue that it goes to, while that cannot be destroyed. Optional. */
	void (*on_queue)(void *context, struct cq *cq);
	void *context;
};

/* Gives a datagram to the queue pair that it names, or drops it. If `last` is given, it keeps that
 * queue pair with a reference, which spares the next datagram the table's lock. */
void datagram_deliver(const struct delivery *delivery, struct qp **last);

/* The same for a queue pair that the caller keeps alive. */
void datagram_deliver_to(struct qp *qp, const struct delivery *delivery);
