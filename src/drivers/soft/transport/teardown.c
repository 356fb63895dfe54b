#include "drivers/soft/transport/teardown.h"

#include "drivers/soft/progress/linger.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/requester.h"
#include "drivers/soft/transport/transmit.h"

static void close_link(struct qp *qp)
{
	region_cache_clear(&qp->regions);
	receive_stop_waiting(qp);
	linger(progress_detach(&qp->progress));
	ring_free(&qp->responses);
	qp->out.response = 0;
	qp_clear_inbound(qp);
	qp_set_link_state(qp, QP_LINK_UNWANTED);
}

static void say_last_words(struct qp *qp, bool goodbye)
{
	if (!qp->progress.link)
		return;
	transmit_last_words(qp, goodbye);
	close_link(qp);
}

/* With both locks. InfiniBand, 10.3.1.7. */
static void flush_everything(struct qp *qp, roi_wc_status status)
{
	if (qp->state == ROI_QP_ERROR)
		return;
	qp_set_state(qp, ROI_QP_ERROR);
	qp->params.draining = false;
	send_queue_flush(qp, status);
	receive_stop_waiting(qp);
	receive_flush(qp);
	if (qp->failure.event)
		roi_driver_event(qp->handle, qp->failure.event, ROI_PROTOCOL_ERROR);
	if (qp->attr.has_srq)
		roi_driver_event(qp->handle, ROI_QP_LAST_RECEIVE_EVENT, ROI_OK);
	qp_stop_connecting(qp);
	qp_clear_outbound(qp);
	qp->progress.wants_control = true;
}

static void enter_error(struct qp *qp, roi_wc_status status)
{
	bool has_own_lock = qp->attr.type == ROI_QP_UD;

	say_last_words(qp, false);
	if (has_own_lock)
		lock_take(qp->datagram_lock);
	flush_everything(qp, status);
	if (has_own_lock)
		lock_release(qp->datagram_lock);
}

/* Requests that went with the link fail soon. With none, another link can take up where it ended. */
static void drop_link(struct qp *qp)
{
	struct outbound *out = &qp->out;

	/* A channel may be opened before it is needed. If the peer left it unused, as by a reset, an
	 * adapter's retries would reach what it has become since. */
	if (progress_is_guest(&qp->progress) && !qp->connection.is_cut_off && qp_is_reliable(qp) &&
	    !out->acked && !qp->in.executed && qp->connection.by == CONNECTED_OUT_OF_BAND &&
	    !qp_awaits_receive(qp))
		requester_go_back(qp);

	bool partly_sent = out->offset || out->immediate_is_next;
	bool outwaited = qp->progress.link->outwaited;

	if (!qp_is_reliable(qp))
		out->acked = out->sequence;
	close_link(qp);
	if (qp_is_reliable(qp) && (partly_sent || out->acked != out->sequence || out->reads ||
				   qp_awaits_receive(qp) || (outwaited && qp_has_pending_send(qp)))) {
		qp_set_link_state(qp, QP_LINK_SPENT);
		out->rnr_deadline = 0;
		qp_give_up(qp, outwaited);
		return;
	}
	send_queue_retire(qp);
	qp_clear_outbound(qp);
	/* Peers that dialled meanwhile can have it now, and requests may be waiting. */
	qp->progress.wants_control = qp->progress.unfinished = true;
}

/* It said goodbye, or its end closed in good order. A reset could come from anything on the path. */
static bool peer_has_left(const struct link *link, roi_status status)
{
	return !status || (link->failure->cause[0] && !link->failure->status);
}

static void lose_link(struct qp *qp, roi_status status)
{
	struct qp_connection *connection = &qp->connection;
	/* On RoCE, a peer that disconnects, exits or falls silent leaves the queue pair to the program.
	 */
	bool stays_ready = connection->by == CONNECTED_OUT_OF_BAND ||
			   (connection->by == CONNECTED_BY_RDMA_CM && status != ROI_PROTOCOL_ERROR &&
			    qp->progress.link->extended);
	bool was_terminating = qp->in.state == RESPONDER_TERMINATING;

	connection->is_cut_off = !peer_has_left(qp->progress.link, status);
	drop_link(qp);
	if (status && !stays_ready && qp_has_pending_send(qp) && !qp_has_failed(qp))
		qp_report_loss(qp);
	if (!stays_ready || was_terminating)
		enter_error(qp, status ? ROI_WC_RETRY_EXCEEDED_ERR : ROI_WC_FLUSHED);
	qp_end_connection(qp, status, qp_trouble(qp));
}

void qp_tear_down(struct progress_source *source)
{
	struct qp *qp = CONTAINER_OF(source, struct qp, progress);

	if (qp->failure.is_lost_link) {
		lose_link(qp, qp->failure.end_status);
		return;
	}
	enter_error(qp, qp->failure.send_status);
	qp_end_connection(qp, qp->failure.end_status, qp_cause(qp));
}

void qp_shut_down(struct qp *qp)
{
	assert(progress_is_mine(&qp->progress) && !qp_has_failed(qp));
	say_last_words(qp, true);
	flush_everything(qp, ROI_WC_FLUSHED);
	if (qp->connection.cm)
		tell_cm->hung_up(qp->connection.cm);
	qp_end_connection(qp, ROI_OK, "this end has disconnected");
}
