#include "drivers/soft/transport/qp_connection.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/connect/connection.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/migration.h"

#include <stdio.h>
#include <string.h>

#define ACK_TIMEOUT_UNIT UINT64_C(4096)
#define LONGEST_RETRY_TIME SECOND

void qp_adopt_link(struct qp *qp, struct link *link)
{
	for (size_t queue = 0; queue < DDP_QUEUES; queue++) {
		qp->out.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_sent[queue] : 0);
		qp->in.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_received[queue] : 0);
	}
	random_fill(&qp->out.sink_stag, sizeof qp->out.sink_stag);
	/* Some adapters give STag 0 a meaning, so the count starts far from it. */
	qp->out.sink_stag = qp->out.sink_stag / 2 + 1;
	qp->connection.wants_dial = qp->connection.awaits_policy = false;
	qp->connection.fail_at = qp->connection.redial_at = 0;
	progress_attach(&qp->progress, link);
	qp_activate(qp);
	migration_arm(qp);
	log_info("queue pair %#x is connected to %s over %s%s%s%s", qp->number,
		 address_text(&link->peer).text, link->ops->name,
		 link->extended ? "" : ", in standard iWARP",
		 link->peer_identity ? ", and TLS has proved it to be " : "",
		 link->peer_identity ? link->peer_identity : "");
	progress_poll(&qp->progress);
	progress_rearm(&qp->progress);
}

static void fail_at(struct qp *qp, uint64_t deadline)
{
	qp->connection.fail_at = earlier_deadline(qp->connection.fail_at, deadline);
	actor_wake_by(&qp->progress.actor, qp->connection.fail_at);
}

uint64_t qp_retry_time(const struct qp *qp)
{
	const roi_qp_params *params = &qp->params;
	uint64_t time = (ACK_TIMEOUT_UNIT << params->timeout) * (params->retry_count + 1U);

	return params->timeout ? MIN(time, LONGEST_RETRY_TIME) : LONGEST_RETRY_TIME;
}

/* Hardware retries before it gives up, and programs that are shutting down count on that time. */
void qp_give_up_soon(struct qp *qp)
{
	fail_at(qp, clock_now() + (qp_is_reliable(qp) ? qp_retry_time(qp) : 0));
}

void qp_need_link(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;

	if (connection->fail_at || connection->wants_dial)
		return;
	if (connection->spent) {
		qp_give_up_soon(qp);
	} else if (connection->managed) {
		return;
	} else if (qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED) {
		snprintf(connection->trouble, sizeof connection->trouble,
			 "no connection was made for it");
		fail_at(qp, clock_now() + settings()->connect_timeout_ms * MILLISECOND);
	} else {
		connection->wants_dial = qp->progress.wants_control = true;
	}
}

void qp_close_link(struct qp *qp)
{
	struct inbound *in = &qp->in;

	region_cache_clear(qp);
	receive_stop_waiting(qp);
	linger(progress_detach(&qp->progress));
	ring_free(&qp->responses);
	in->starved = in->owes_not_ready = false;
	memset(in, 0, offsetof(struct inbound, starved));
}

void qp_drop_lost_link(struct qp *qp)
{
	struct outbound *out = &qp->out;
	bool partly_sent = out->offset || out->immediate_is_next || qp->progress.link->mid_segment;

	if (!qp_is_reliable(qp))
		out->acked = out->sequence;
	qp_close_link(qp);
	/* With nothing in flight, another link can take up where this one ended. */
	if (qp_is_reliable(qp) &&
	    (partly_sent || out->acked != out->sequence || out->reads || out->awaits_receive)) {
		qp->connection.spent = true;
		out->rnr_deadline = 0;
		qp_give_up_soon(qp);
		return;
	}
	send_queue_retire(qp);
	*out = (struct outbound){0};
	/* Peers that dialled meanwhile can have it now, and requests may be waiting. */
	qp->progress.wants_control = qp->progress.unfinished = true;
}

void qp_stop_connecting(struct qp *qp)
{
	qp->connection.wants_dial = false;
	qp->connection.fail_at = qp->connection.redial_at = 0;
	qp->out = (struct outbound){0};
	qp->progress.wants_control = true;
}

void qp_end_connection(struct qp *qp, roi_status status, const char *cause)
{
	if (!qp->connection.managed)
		return;
	qp->connection.spent = true;
	if (!qp->connection.trouble[0])
		snprintf(qp->connection.trouble, sizeof qp->connection.trouble, "%s", cause);
	if (qp->connection.manager)
		connection_ended(qp->connection.manager, status, cause);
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

	if (connection->fail_at && connection->fail_at <= now) {
		connection->fail_at = connection->redial_at = 0;
		connection->wants_dial = connection->awaits_policy = false;
		if (qp_is_reliable(qp))
			qp_fail(qp, ROI_WC_RETRY_EXCEEDED_ERR, connection->trouble);
		else
			drop_pending(qp);
	}
	if (connection->redial_at && connection->redial_at <= now) {
		connection->redial_at = 0;
		connection->wants_dial = qp->progress.wants_control = true;
	}
	return earlier_deadline(connection->fail_at, connection->redial_at);
}
