#include "drivers/soft/linkage.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/connection.h"
#include "drivers/soft/failure.h"
#include "drivers/soft/linger.h"
#include "drivers/soft/migration.h"

#include <stdio.h>
#include <string.h>

#define ACK_TIMEOUT_UNIT UINT64_C(4096)
#define LONGEST_RETRY_TIME SECOND

void linkage_adopt(struct qp *qp, struct link *link)
{
	for (size_t queue = 0; queue < DDP_QUEUES; queue++) {
		qp->out.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_sent[queue] : 0);
		qp->in.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_received[queue] : 0);
	}
	random_fill(&qp->out.sink_stag, sizeof qp->out.sink_stag);
	/* Some adapters give STag 0 a meaning, so the count starts far from it. */
	qp->out.sink_stag = qp->out.sink_stag / 2 + 1;
	qp->linkage.wants_dial = qp->linkage.awaits_policy = false;
	qp->linkage.fail_at = qp->linkage.redial_at = 0;
	mover_attach(&qp->mover, link);
	qp_warm(qp);
	migration_arm(qp);
	log_info("queue pair %#x is connected to %s over %s%s%s%s", qp->number,
		 address_text(&link->peer).text, link->ops->name,
		 link->extended ? "" : ", in standard iWARP",
		 link->peer_identity ? ", and TLS has proved it to be " : "",
		 link->peer_identity ? link->peer_identity : "");
	mover_visit(&qp->mover);
	mover_settle(&qp->mover);
}

static void fail_at(struct qp *qp, uint64_t deadline)
{
	qp->linkage.fail_at = earlier_deadline(qp->linkage.fail_at, deadline);
	actor_wake_by(&qp->mover.actor, qp->linkage.fail_at);
}

uint64_t linkage_retry_time(const struct qp *qp)
{
	const roi_qp_params *params = &qp->params;
	uint64_t time = (ACK_TIMEOUT_UNIT << params->timeout) * (params->retry_count + 1U);

	return params->timeout ? MIN(time, LONGEST_RETRY_TIME) : LONGEST_RETRY_TIME;
}

/* Hardware retries before it gives up, and programs that are shutting down count on that time. */
void linkage_give_up_soon(struct qp *qp)
{
	fail_at(qp, clock_now() + (qp_is_reliable(qp) ? linkage_retry_time(qp) : 0));
}

void linkage_need(struct qp *qp)
{
	struct linkage *linkage = &qp->linkage;

	if (linkage->fail_at || linkage->wants_dial)
		return;
	if (linkage->spent) {
		linkage_give_up_soon(qp);
	} else if (linkage->managed) {
		return;
	} else if (qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED) {
		snprintf(linkage->trouble, sizeof linkage->trouble, "no connection was made for it");
		fail_at(qp, clock_now() + settings()->connect_timeout_ms * MILLISECOND);
	} else {
		linkage->wants_dial = qp->mover.wants_control = true;
	}
}

void linkage_close_link(struct qp *qp)
{
	struct inbound *in = &qp->in;

	holds_release_all(qp);
	receive_stop_waiting(qp);
	linger(mover_detach(&qp->mover));
	ring_free(&qp->responses);
	in->starved = in->owes_not_ready = false;
	memset(in, 0, offsetof(struct inbound, starved));
}

void linkage_lose_link(struct qp *qp)
{
	struct outbound *out = &qp->out;
	bool partly_sent = out->offset || out->immediate_is_next || qp->mover.link->mid_segment;

	if (!qp_is_reliable(qp))
		out->acked = out->sequence;
	linkage_close_link(qp);
	/* With nothing in flight, another link can take up where this one ended. */
	if (qp_is_reliable(qp) &&
	    (partly_sent || out->acked != out->sequence || out->reads || out->awaits_receive)) {
		qp->linkage.spent = true;
		out->receive_deadline = 0;
		linkage_give_up_soon(qp);
		return;
	}
	send_queue_retire(qp);
	*out = (struct outbound){0};
	/* Peers that dialled meanwhile can have it now, and requests may be waiting. */
	qp->mover.wants_control = qp->mover.unfinished = true;
}

void linkage_abandon(struct qp *qp)
{
	qp->linkage.wants_dial = false;
	qp->linkage.fail_at = qp->linkage.redial_at = 0;
	qp->out = (struct outbound){0};
	qp->mover.wants_control = true;
}

void linkage_end_connection(struct qp *qp, roi_status status, const char *cause)
{
	if (!qp->linkage.managed)
		return;
	qp->linkage.spent = true;
	if (!qp->linkage.trouble[0])
		snprintf(qp->linkage.trouble, sizeof qp->linkage.trouble, "%s", cause);
	if (qp->linkage.connection)
		connection_ended(qp->linkage.connection, status, cause);
}

/* An unreliable connection's requests complete although nobody got them. */
static void drop_pending(struct qp *qp)
{
	for (struct request *request; (request = send_queue_next(qp)) && !request_is_local(request);) {
		request->done = true;
		qp->sq.sent++;
		qp->counters.dropped++;
	}
	log_info("queue pair %#x drops what it was sending: %s", qp->number, qp->linkage.trouble);
	qp->mover.unfinished = true;
	send_queue_retire(qp);
}

uint64_t linkage_attend(struct qp *qp, uint64_t now)
{
	struct linkage *linkage = &qp->linkage;

	if (linkage->fail_at && linkage->fail_at <= now) {
		linkage->fail_at = linkage->redial_at = 0;
		linkage->wants_dial = linkage->awaits_policy = false;
		if (qp_is_reliable(qp))
			qp_fail(qp, ROI_WC_RETRY_EXCEEDED_ERR, linkage->trouble);
		else
			drop_pending(qp);
	}
	if (linkage->redial_at && linkage->redial_at <= now) {
		linkage->redial_at = 0;
		linkage->wants_dial = qp->mover.wants_control = true;
	}
	return earlier_deadline(linkage->fail_at, linkage->redial_at);
}
