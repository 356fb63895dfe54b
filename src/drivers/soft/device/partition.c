#include "drivers/soft/device/partition.h"

#include "base/clock.h"
#include "base/settings.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/out_of_band.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/multicast.h"
#include "drivers/soft/datagram/peer.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/qp_connection.h"

#include <stdio.h>

enum { MANAGED_PKEYS = 64 };

/* Changed under the control lock. */
static _Atomic uint16_t table[MANAGED_PKEYS];
static atomic_bool is_awaited;

void partitions_start(void)
{
	for (size_t i = 0; i < MANAGED_PKEYS; i++)
		table[i] = i ? 0 : PKEY_DEFAULT;
	is_awaited = *settings()->manager && settings()->manager_required != TRISTATE_OFF;
	deferrals_start();
}

bool partitions_are_awaited(void)
{
	return is_awaited;
}

void partitions_await(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;

	if (connection->fail_at)
		return;
	snprintf(connection->trouble, sizeof connection->trouble, POLICY_IS_OVERDUE);
	connection->awaits_policy = true;
	connection->fail_at = clock_now() + settings()->connect_timeout_ms * MILLISECOND;
	actor_wake_by(&qp->progress.actor, connection->fail_at);
}

uint32_t partitions_length(void)
{
	return *settings()->manager ? MANAGED_PKEYS : 1;
}

uint16_t port_pkey(uint32_t index)
{
	return index < MANAGED_PKEYS ? atomic_load_explicit(&table[index], memory_order_relaxed) : 0;
}

roi_status partitions_query(roi_device *device, uint32_t index, uint16_t *pkey)
{
	(void)device;
	if (index >= partitions_length())
		return fail(ROI_INVALID, "P_Key index %u is past the table of %u", index,
			    partitions_length());
	*pkey = port_pkey(index);
	return ROI_OK;
}

static uint16_t partition_of(uint16_t pkey)
{
	return pkey & (PKEY_FULL_MEMBER - 1);
}

/* `count` if the partition is not there. Partition 0 finds an empty entry. */
static size_t find(const uint16_t *pkeys, size_t count, uint16_t partition)
{
	size_t i = 0;

	while (i < count && partition_of(pkeys[i]) != partition)
		i++;
	return i;
}

/* Partitions that remain keep their indexes, which queue pairs hold. */
static void arrange(uint16_t *next, const uint16_t *before, const uint16_t *pkeys, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		size_t place = find(before, MANAGED_PKEYS, partition_of(pkeys[i]));

		if (partition_of(pkeys[i]) && place < MANAGED_PKEYS)
			next[place] = pkeys[i];
	}
	for (size_t i = 0; i < count; i++) {
		size_t place = find(next, MANAGED_PKEYS, 0);

		if (place < MANAGED_PKEYS &&
		    find(next, MANAGED_PKEYS, partition_of(pkeys[i])) == MANAGED_PKEYS)
			next[place] = pkeys[i];
	}
}

/* A connected end cannot know whether its peer is still a full member, so it fails when it stops being
 * one itself. Datagrams are checked one by one. */
static const char *objection(const struct qp *qp, uint16_t before, uint16_t now)
{
	if (qp->state == ROI_QP_RESET || qp->state == ROI_QP_ERROR || !before)
		return NULL;
	/* It has reached nobody, and so goes on as if it had been made after the policy came. */
	if (is_awaited && !qp->progress.link && now)
		return NULL;
	if (partition_of(before) != partition_of(now))
		return "member";
	if ((before & ~now & PKEY_FULL_MEMBER) && qp->attr.type != ROI_QP_UD &&
	    (qp->state >= ROI_QP_RTR || qp->connection.managed))
		return "full member";
	return NULL;
}

static void review(struct qp *qp, void *old_table)
{
	char cause[CAUSE_SIZE];

	qp_lock(qp);

	uint16_t before = ((const uint16_t *)old_table)[qp->params.pkey_index];
	const char *lost = objection(qp, before, port_pkey(qp->params.pkey_index));

	if (qp->receive_lock != &qp->progress.lock)
		lock_release(qp->receive_lock);
	if (lost) {
		snprintf(cause, sizeof cause, "the port is no longer a %s of partition %#x", lost,
			 partition_of(before));
		roi_driver_event(qp->handle, ROI_QP_FATAL_EVENT, ROI_DENIED);
		qp_end_connection(qp, ROI_DENIED, cause);
		qp_fail(qp, ROI_WC_GENERAL_ERR, cause);
		progress_rearm(&qp->progress);
	}
	lock_release(&qp->progress.lock);
	if (lost)
		oob_update(qp);
}

static void end_wait(struct qp *qp, void *unused)
{
	(void)unused;
	lock_take(&qp->progress.lock);
	if (qp->connection.awaits_policy) {
		qp->connection.awaits_policy = false;
		qp->connection.fail_at = 0;
		progress_wake(&qp->progress);
	}
	lock_release(&qp->progress.lock);
	oob_update(qp);
}

static void release_traffic(void)
{
	is_awaited = false;
	qpn_each(end_wait, NULL);
	peers_each(progress_wake);
	multicast_wake();
	deferrals_release();
}

void partitions_set(roi_device *device, const uint16_t *pkeys, uint32_t count, bool *changed)
{
	uint16_t before[MANAGED_PKEYS], next[MANAGED_PKEYS] = {0};

	(void)device;
	control_lock();
	for (uint32_t i = 0; i < MANAGED_PKEYS; i++)
		before[i] = port_pkey(i);
	arrange(next, before, pkeys, count);
	*changed = false;
	for (size_t i = 0; i < MANAGED_PKEYS; i++) {
		*changed |= next[i] != before[i];
		table[i] = next[i];
	}
	if (*changed)
		qpn_each(review, before);
	if (is_awaited)
		release_traffic();
	control_unlock();
}
