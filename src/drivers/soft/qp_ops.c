/* Making, destroying and describing queue pairs, and what their progress sources call. */
#include "drivers/soft/connect/out_of_band.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/datagram/flow.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/lid.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/report.h"
#include "drivers/soft/transport/ack.h"
#include "drivers/soft/transport/deliver.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/migration.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/teardown.h"
#include "drivers/soft/transport/transmit.h"
#include "link/stripe.h"
#include "stream/multipath.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint64_t serials;

static void qp_poll(struct progress_source *source, bool has_work)
{
	struct qp *qp = CONTAINER_OF(source, struct qp, progress);
	bool is_deaf = qp_state(qp) < ROI_QP_RTR || inject_has_outage(qp->nic);

	/* A lane's input never pauses for one channel. */
	qp->in.is_deaf = is_deaf && progress_is_guest(source);
	if (has_work && !qp_has_failed(qp))
		transmit(qp, source->owes_ack && ack_is_overdue(qp));
	if (!source->link || qp_has_failed(qp))
		return;
	source->input_paused = is_deaf && !qp->in.is_deaf;
	if (source->input_paused || !deliver(qp) || qp_has_failed(qp))
		return;
	qp_activate(qp);

	bool acknowledge = ack_is_owed(qp) && !ack_can_wait(qp);

	if (acknowledge || transmit_is_due(qp))
		transmit(qp, acknowledge);
	else
		source->owes_ack = ack_is_owed(qp);
}

/* It limits the wait for a receive, and not the replay, which may be long. */
static uint64_t rnr_deadline(const struct qp *qp)
{
	return qp_awaits_receive(qp) ? qp->out.rnr_deadline : 0;
}

static uint64_t qp_on_timer(struct progress_source *source, uint64_t now)
{
	struct qp *qp = CONTAINER_OF(source, struct qp, progress);

	if (atomic_exchange(&qp->overflowed, false) && qp->state != ROI_QP_ERROR &&
	    qp->state != ROI_QP_RESET) {
		qp->failure.event = ROI_QP_FATAL_EVENT;
		qp_fail(qp, ROI_WC_FLUSHED, "its completion queue has overflowed");
	}
	if (qp->receive_failed && qp->state != ROI_QP_ERROR) {
		qp->counters.errors++;
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
	}
	migration_notice(qp);
	if (has_passed(rnr_deadline(qp), now))
		qp_fail(qp, ROI_WC_RNR_EXCEEDED_ERR,
			"the peer had no receive posted, and rnr_retry allows no more waiting");
	if (qp->in.state == RESPONDER_TERMINATING && has_passed(qp->in.deadline, now))
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
	if (source->hung_up && qp->state < ROI_QP_RTR) {
		if (!qp->in.deadline)
			qp->in.deadline = now + UNREAD_INPUT_TIME;
		if (has_passed(qp->in.deadline, now))
			qp_lose_link(qp, ROI_OK, "the peer closed the connection");
	}
	/* Whatever it was for is over, unless an injected outage hides it: then it starts again. */
	if (has_passed(qp->in.deadline, now))
		qp->in.deadline = 0;

	uint64_t deadline = earlier_deadline(qp_connection_on_timer(qp, now), qp->in.ack.ride.by);

	deadline = earlier_deadline(deadline, receive_on_timer(qp, now));
	return earlier_deadline(deadline, earlier_deadline(rnr_deadline(qp), qp->in.deadline));
}

static void qp_control(struct progress_source *source)
{
	control_lock();
	if (source->owner != OWNER_NONE)
		oob_update(CONTAINER_OF(source, struct qp, progress));
	control_unlock();
}

static void free_queues(struct qp *qp)
{
	ring_free(&qp->sq.ring);
	for (uint32_t i = 0; i < qp->receive_queue_count; i++)
		ring_free(qp_receives(qp, i));
}

static void qp_free(struct progress_source *source)
{
	struct qp *qp = CONTAINER_OF(source, struct qp, progress);

	free_queues(qp);
	free(qp->of_type);
	free(qp->notes);
	free(qp);
}

static void datagram_poll(struct progress_source *source, bool has_work)
{
	if (has_work)
		datagram_transmit(CONTAINER_OF(source, struct qp, progress));
}

static const struct progress_ops connected_ops = {qp_poll, qp_on_timer, qp_control, qp_free,
						  qp_tear_down};
static const struct progress_ops datagram_ops = {datagram_poll, qp_on_timer, qp_control, qp_free,
						 qp_tear_down};

static void *driver_data(const void *handle)
{
	return handle ? roi_driver_get(handle) : NULL;
}

static size_t size_of_type(roi_qp_type type)
{
	if (type == ROI_QP_DDP)
		return (DDP_QUEUES - 1) * sizeof(struct ring);
	if (type == ROI_QP_XRC_RECEIVE)
		return sizeof(struct xrc_member);
	return type == ROI_QP_UD ? sizeof(struct datagram_qp) : 0;
}

static roi_status create_queues(struct qp *qp, const roi_qp_attr *attr)
{
	bool receives = !attr->srq && attr->type != ROI_QP_XRC_SEND && attr->type != ROI_QP_XRC_RECEIVE;
	size_t size = size_of_type(attr->type);

	if (size && !(qp->of_type = calloc(1, size)))
		return fail(ROI_NO_RESOURCES, "no memory for a queue pair");
	if (attr->type == ROI_QP_UD)
		qp->datagram->has_lid = lids_are_used();
	if (attr->type == ROI_QP_XRC_RECEIVE)
		*qp->xrc = (struct xrc_member){.xrcd = driver_data(attr->xrcd), .qp = qp};

	roi_status status = send_queue_create(&qp->sq, attr);

	qp->receive_queue_count = !receives ? 0 : attr->type == ROI_QP_DDP ? DDP_QUEUES : 1;
	for (uint32_t i = 0; !status && i < qp->receive_queue_count; i++)
		status = receive_queue_create(qp_receives(qp, i), attr->receive_requests,
					      attr->receive_sge);
	return status;
}

/* The most scatter entries of a receive that it may take. */
static uint32_t longest_receive(const roi_qp_attr *attr)
{
	const struct srq *srq = driver_data(attr->srq);

	return attr->type == ROI_QP_XRC_RECEIVE ? MAX_SGE : srq ? srq->max_sge : attr->receive_sge;
}

static roi_status allocate(roi_qp *handle, struct nic *nic, roi_pd *pd, const roi_qp_attr *attr,
			   struct qp **made)
{
	struct qp *qp = calloc(1, sizeof *qp + MAX(longest_receive(attr), 1U) * sizeof(roi_sge));

	if (!qp)
		return fail(ROI_NO_RESOURCES, "no memory for a queue pair");
	qp->handle = handle;
	qp->nic = nic;
	qp->attr = (struct qp_traits){.context = attr->context,
				      .type = (uint8_t)attr->type,
				      .flags = (uint8_t)attr->flags,
				      .send_sge = (uint8_t)attr->send_sge,
				      .receive_sge = (uint8_t)attr->receive_sge,
				      .inline_size = (uint16_t)attr->inline_size,
				      .has_srq = attr->srq};
	qp->scope = (struct key_scope){pd, ++serials};
	region_cache_init(&qp->regions, &qp->progress);
	qp->send_cq = driver_data(attr->send_cq);
	qp->receive_cq = driver_data(attr->receive_cq);
	qp->srq = driver_data(attr->srq);
	qp->failure.term = TERM_NONE;
	list_init(&qp->connection.parked);

	struct roi_loop *loop = qp_home(qp) ? qp_home(qp)->actor.loop : vector_loop_of(1);
	roi_status status = loop ? create_queues(qp, attr) : ROI_NO_RESOURCES;

	if (status) {
		qp_free(&qp->progress);
		return status;
	}
	progress_init(&qp->progress, attr->type == ROI_QP_UD ? &datagram_ops : &connected_ops, loop);
	*made = qp;
	return ROI_OK;
}

static void enrol(struct qp *qp)
{
	roi_driver_set(qp->handle, qp);
	qp->progress.number = qp->number;
	if (qp_home(qp))
		list_append(&qp_home(qp)->served, &qp->progress.on_vector);
	if (qp_xrcd(qp))
		list_append(&qp_xrcd(qp)->qps, &qp->xrc->node);
	if (qp->attr.type == ROI_QP_UD)
		flows_add_user();
}

roi_status qp_create(roi_qp *const *handles, uint32_t count, roi_device *device, roi_pd *pd,
		     const roi_qp_attr *attr, uint32_t *number)
{
	struct qp *qps[1 << MAX_QP_RANGE_LOG2] = {0};

	control_lock();

	roi_status status = attr->type == ROI_QP_UD ? qpn_take_calls() : ROI_OK;

	for (uint32_t i = 0; !status && i < count; i++)
		status = allocate(handles[i], roi_driver_get(device), pd, attr, &qps[i]);
	if (!status && qps[0]) {
		qps[0]->range_size = (uint16_t)count;
		status = qpn_assign(qps, count);
		*number = qps[0]->number;
	}
	for (uint32_t i = 0; i < count && qps[i]; i++) {
		if (status)
			qp_free(&qps[i]->progress);
		else
			enrol(qps[i]);
	}
	control_unlock();
	return status;
}

roi_status qp_destroy(roi_qp *handle)
{
	struct qp *qp = roi_driver_get(handle);

	control_lock();
	if (qp->groups) {
		control_unlock();
		return fail(ROI_BUSY, "queue pair %#x is still in a multicast group", qp->number);
	}
	qp_lock(qp);
	qp_reset(qp);
	progress_close(&qp->progress);
	free_queues(qp);
	qp_unlock(qp);
	oob_cancel(qp);
	/* They are known by its number, which the next queue pair may get. */
	qp_purge_completions(qp);
	qpn_release(qp);
	list_remove(&qp->progress.on_vector);
	if (qp_xrcd(qp))
		list_remove(&qp->xrc->node);
	report_keep_totals(qp);
	if (qp->attr.type == ROI_QP_UD)
		flows_remove_user();
	control_unlock();
	actor_unref(&qp->progress.actor);
	return ROI_OK;
}

void qp_purge_completions(struct qp *qp)
{
	if (qp->send_cq)
		cq_purge(qp->send_cq, qp->number);
	if (qp->receive_cq && qp->receive_cq != qp->send_cq)
		cq_purge(qp->receive_cq, qp->number);
	if (qp_xrcd(qp))
		cqs_purge_xrc(qp->number);
}

static roi_qp_wait waiting_for(const struct qp *qp)
{
	if (qp_lacks_receive(qp))
		return ROI_WAIT_LOCAL_RECEIVE;
	if (qp->state < ROI_QP_RTR && (qp->progress.link || !list_is_empty(&qp->connection.parked)))
		return ROI_WAIT_STATE;
	if (!qp_has_pending_send(qp))
		return qp->progress.output == OUTPUT_BLOCKED ? ROI_WAIT_LINK : ROI_WAIT_NOTHING;
	if (qp->state == ROI_QP_DRAIN && !qp->params.draining)
		return ROI_WAIT_STATE;
	if (!qp->progress.link)
		return ROI_WAIT_CONNECTION;
	if (qp_awaits_receive(qp))
		return ROI_WAIT_PEER_RECEIVE;
	if (qp->progress.output == OUTPUT_BLOCKED)
		return ROI_WAIT_LINK;
	return qp->out.reads ? ROI_WAIT_RESPONSE : ROI_WAIT_ACKNOWLEDGEMENT;
}

void qp_describe(struct qp *qp, roi_qp_report *report)
{
	qp_lock(qp);

	const struct link *link = qp->progress.link;
	struct totals totals = qp_totals(qp);

	*report = ROI_STRUCT(
		roi_qp_report, .state = qp->state, .waiting = waiting_for(qp),
		.sends_pending = qp->sq.ring.end - qp->sq.completed,
		.receives_posted = qp->in.has_receive, .messages_sent = totals.of[TOTAL_MESSAGES_SENT],
		.messages_received = totals.of[TOTAL_MESSAGES_RECEIVED],
		.bytes_sent = totals.of[TOTAL_BYTES_SENT],
		.bytes_received = totals.of[TOTAL_BYTES_RECEIVED], .errors = totals.of[TOTAL_ERRORS],
		.dropped = totals.of[TOTAL_DROPPED], .direct = totals.of[TOTAL_DIRECT],
		.placed_early = totals.of[TOTAL_PLACED_EARLY],
		.migrations = totals.of[TOTAL_MIGRATIONS]);
	for (uint32_t i = 0; i < qp->receive_queue_count; i++)
		report->receives_posted += ring_count(qp_receives(qp, i));
	if (link) {
		snprintf(report->link, sizeof report->link, "%s", link->ops->name);
		snprintf(report->peer, sizeof report->peer, "%s", address_text(&link->peer).text);
		if (qp->progress.host->link)
			report->path_count =
				multipath_describe(stripe_first(qp->progress.host->link)->fd,
						   report->paths, sizeof report->paths);
	}
	snprintf(report->cause, sizeof report->cause, "%s", qp_cause(qp));
	qp_unlock(qp);
}

roi_status qp_inspect(roi_qp *handle, roi_qp_report *report)
{
	control_lock();
	qp_describe(roi_driver_get(handle), report);
	control_unlock();
	return ROI_OK;
}
