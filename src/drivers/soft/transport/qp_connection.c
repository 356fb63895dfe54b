#include "drivers/soft/transport/qp_connection.h"

#include "base/random.h"
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/migration.h"

void qp_adopt_link(struct qp *qp, struct link *link)
{
	/* RFC 5041, 4.3: each queue's MSN starts at 1. */
	for (size_t queue = 0; queue < DDP_QUEUES; queue++) {
		qp->out.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_sent[queue] : 0);
		qp->in.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_received[queue] : 0);
	}
	random_fill(&qp->out.sink_stag, sizeof qp->out.sink_stag);
	/* Some adapters give STag 0 a meaning, so the count starts far from it. */
	qp->out.sink_stag = qp->out.sink_stag / 2 + 1;
	progress_attach(&qp->progress, link);
	qp->connection.has_met_peer = true;
	qp_set_link_state(qp, QP_LINK_CONNECTED);
	qp_stop_connecting(qp);
	qp_activate(qp);
	migration_arm(qp);
	log_info("queue pair %#x is connected to %s over %s%s%s%s", qp->number,
		 address_text(&link->peer).text, link->ops->name,
		 link->extended ? "" : ", in standard iWARP",
		 link->peer_identity ? ", and TLS has proved it to be " : "",
		 link->peer_identity ? link->peer_identity : "");
	progress_poll(&qp->progress);
}

static void fail_at(struct qp *qp, uint64_t deadline)
{
	qp->connection.fail_at = earlier_deadline(qp->connection.fail_at, deadline);
	actor_wake_by(&qp->progress.actor, qp->connection.fail_at);
}

/* Hardware retries before it gives up, and programs that are shutting down count on that time. */
void qp_give_up_soon(struct qp *qp)
{
	uint64_t time = qp_is_reliable(qp) ? retry_time(qp->params.timeout, qp->params.retry_count) : 0;

	fail_at(qp, clock_now() + time);
}

void qp_give_up_late(struct qp *qp)
{
	fail_at(qp, clock_now() + settings()->connect_timeout_ms * MILLISECOND);
}

static void wait_for_connect_timeout(struct qp *qp, const char *trouble)
{
	stack_format(qp->connection.trouble, sizeof qp->connection.trouble, "%s", trouble);
	qp_give_up_late(qp);
}

void qp_need_link(struct qp *qp)
{
	const struct qp_connection *connection = &qp->connection;

	if (connection->fail_at || connection->state == QP_LINK_DIALLING)
		return;
	if (connection->state == QP_LINK_SPENT) {
		qp_give_up_soon(qp);
	} else if (connection->by != CONNECTED_OUT_OF_BAND) {
		return;
	} else if (qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED) {
		wait_for_connect_timeout(qp, "no connection was made for it");
	} else {
		qp_set_link_state(qp, QP_LINK_DIALLING);
		qp->progress.wants_control = true;
	}
}

void qp_await_policy(struct qp *qp)
{
	if (qp->connection.fail_at)
		return;
	qp_set_link_state(qp, QP_LINK_AWAITING_POLICY);
	wait_for_connect_timeout(qp, POLICY_IS_OVERDUE);
}

void qp_stop_connecting(struct qp *qp)
{
	if (!qp->progress.link)
		qp_set_link_state(qp, QP_LINK_UNWANTED);
	qp->connection.fail_at = qp->connection.redial_at = 0;
}

void qp_end_connection(struct qp *qp, roi_status status, const char *cause)
{
	struct qp_connection *connection = &qp->connection;

	if (connection->by == CONNECTED_OUT_OF_BAND)
		return;
	qp_set_link_state(qp, QP_LINK_SPENT);
	if (!connection->trouble[0])
		stack_format(connection->trouble, sizeof connection->trouble, "%s", cause);
	if (connection->cm)
		connection->tell_cm(connection->cm, status, cause);
}

/* An unreliable connection's requests complete although nobody got them. */
static void drop_pending(struct qp *qp)
{
	for (struct request *request; (request = send_queue_next(qp)) && !request_is_local(request);) {
		request->done = true;
		qp->sq.sent++;
		qp->counters.dropped++;
	}
	log_info("queue pair %#x drops what it was sending: %s", qp->number, qp->connection.trouble);
	qp->progress.unfinished = true;
	send_queue_retire(qp);
}

uint64_t qp_connection_on_timer(struct qp *qp, uint64_t now)
{
	struct qp_connection *connection = &qp->connection;

	if (has_passed(connection->fail_at, now) && !qp_has_failed(qp)) {
		qp_stop_connecting(qp);
		if (qp_is_reliable(qp))
			qp_fail(qp, ROI_WC_RETRY_EXCEEDED_ERR, connection->trouble);
		else
			drop_pending(qp);
	}
	if (has_passed(connection->redial_at, now)) {
		connection->redial_at = 0;
		qp_set_link_state(qp, QP_LINK_DIALLING);
		qp->progress.wants_control = true;
	}
	return earlier_deadline(connection->fail_at, connection->redial_at);
}
