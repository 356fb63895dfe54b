/* What must be done to every queue pair: when the partitions or the interfaces change, and at exit. */
#include "base/guest/leaving.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/flow.h"
#include "drivers/soft/datagram/multicast.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/transmit.h"
#include "drivers/soft/trunk/trunk.h"

#include <stdio.h>

/* A connected end cannot know whether its peer is still a full member, so it fails when it stops being
 * one itself. Datagrams are checked one by one. */
static const char *objection(const struct qp *qp, uint16_t before, uint16_t now)
{
	if (qp->state == ROI_QP_RESET || qp->state == ROI_QP_ERROR || !before)
		return NULL;
	/* It has reached nobody, and so goes on as if it had been made after the policy came. */
	if (partitions_are_awaited() && !qp->progress.link && now)
		return NULL;
	if (partition_of(before) != partition_of(now))
		return "member";
	if ((before & ~now & PKEY_FULL_MEMBER) && qp->attr.type != ROI_QP_UD &&
	    (qp->state >= ROI_QP_RTR || qp->connection.by != CONNECTED_OUT_OF_BAND))
		return "full member";
	return NULL;
}

struct old_table {
	const struct nic *nic;
	uint16_t pkeys[MANAGED_PKEYS];
};

static void check_membership(struct qp *qp, void *context)
{
	const struct old_table *old = context;
	char cause[CAUSE_SIZE];

	if (qp->nic != old->nic)
		return;
	qp_lock(qp);

	uint16_t before = old->pkeys[qp->params.pkey_index];
	const char *lost = objection(qp, before, port_pkey(qp->nic, qp->params.pkey_index));

	if (lost) {
		snprintf(cause, sizeof cause, "the port is no longer a %s of partition %#x", lost,
			 partition_of(before));
		roi_driver_event(qp->handle, ROI_QP_FATAL_EVENT, ROI_DENIED);
		qp_end_connection(qp, ROI_DENIED, cause);
		qp_fail(qp, ROI_WC_GENERAL_ERR, cause);
	}
	qp_unlock(qp);
	if (lost)
		oob_update(qp);
}

static void end_wait(struct qp *qp, void *unused)
{
	(void)unused;
	qp_lock(qp);
	if (qp->connection.state == QP_LINK_AWAITING_POLICY) {
		qp_stop_connecting(qp);
		progress_wake(&qp->progress);
	}
	qp_unlock(qp);
	oob_update(qp);
}

static void release_traffic(void)
{
	partitions_end_wait();
	qpn_each(end_wait, NULL);
	flows_each(progress_wake);
	multicast_wake();
	deferrals_release();
}

void partitions_set(roi_device *device, const uint16_t *pkeys, uint32_t count, bool *changed)
{
	struct nic *nic = roi_driver_get(device);
	struct old_table old = {.nic = nic};

	control_lock();
	*changed = partitions_replace(nic, pkeys, count, old.pkeys);
	if (*changed)
		qpn_each(check_membership, &old);
	if (partitions_are_awaited() && partitions_are_complete())
		release_traffic();
	control_unlock();
}

static void leave_dead_interface(struct progress_source *source)
{
	static const struct link_steering away = {
		.leave_because = "its interface is down, or has lost the address"};

	progress_lock(source);

	struct link *link = source->link;

	if (link && link->has_failover && !port_is_running(&link->local)) {
		link->ops->steer(link, &away);
		progress_rearm(source);
	}
	progress_unlock(source);
}

static void check_interface(struct qp *qp, void *unused)
{
	(void)unused;
	leave_dead_interface(&qp->progress);
}

void leave_dead_interfaces(void)
{
	control_lock();
	qpn_each(check_interface, NULL);
	flows_each(leave_dead_interface);
	control_unlock();
}

/* An adapter would have sent its first requests by now. */
static bool is_about_to_connect(struct qp *qp)
{
	const struct link *link = qp->progress.link;

	return send_queue_next(qp) &&
	       (link ? link->awaits_peer
		     : qp->connection.state == QP_LINK_DIALLING && !qp->connection.fail_at);
}

static void send_what_waits(struct qp *qp, void *context)
{
	bool *unsent = context;

	if (!progress_try_lock(&qp->progress)) {
		/* A verb that a signal handler has interrupted will never go on. */
		*unsent |= !lock_is_held_by(qp->progress.lock, leaving_thread());
		return;
	}
	progress_end_lease(qp->progress.host);
	if (qp->progress.owes_ack)
		transmit(qp, true);
	progress_rearm(&qp->progress);
	*unsent |= qp->progress.link && qp->progress.owes_ack;
	*unsent |= is_about_to_connect(qp);
	progress_unlock(&qp->progress);
}

bool send_what_is_owed(void)
{
	if (!control_try_lock())
		return false;

	bool unsent = linger_has_output() || flows_have_output();

	qpn_each(send_what_waits, &unsent);
	unsent |= trunks_have_output();
	control_unlock();
	return !unsent;
}
