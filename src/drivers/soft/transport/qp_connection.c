#include "drivers/soft/transport/qp_connection.h"

#include "base/checker.h"
#include "base/random.h"
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/progress/guest.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/migration.h"

/* Only a reliable requester retries. A connection must end when its peer is gone for good, so there a
 * timeout of 0, which is all that most native programs have, leaves it to the settings. */
static bool has_retries(const struct qp *qp)
{
	return qp_is_reliable(qp) && qp->attr.type != ROI_QP_XRC_RECEIVE && qp->state >= ROI_QP_RTS &&
	       (qp->params.timeout || qp->connection.by == CONNECTED_OUT_OF_BAND);
}

struct retries qp_retries(const struct qp *qp)
{
	if (!has_retries(qp))
		return (struct retries){.time = qp_is_reliable(qp) ? LAST_TRIES : 0};
	return (struct retries){retry_time(qp->params.timeout, qp->params.retry_count),
				settings()->timeouts == TIMEOUTS_EXACT};
}

static uint32_t in_ms(uint64_t time)
{
	return (uint32_t)MIN((time + MILLISECOND - 1) / MILLISECOND, (uint64_t)UINT32_MAX);
}

uint32_t qp_silence_limit_ms(const struct qp *qp, uint32_t setting_ms)
{
	return has_retries(qp) ? in_ms(silence_limit(qp_retries(qp), setting_ms * MILLISECOND))
			       : setting_ms;
}

void qp_limit_silence(struct qp *qp)
{
	struct link *link = qp->progress.link;

	if (!link)
		return;
	link->silence_limit_ms = link->has_failover && link->host
					 ? MAX(settings()->failover_timeout_ms,
					       has_retries(qp) ? in_ms(qp_retries(qp).time) : 0)
					 : qp_silence_limit_ms(qp, settings()->peer_timeout_ms);
	/* A lane's connection bears as much as its most patient channel. */
	if (link->host && link->host->link)
		link->host->link->silence_limit_ms =
			MAX(link->host->link->silence_limit_ms, link->silence_limit_ms);
	progress_note_traffic(&qp->progress);
}

/* Under exact timeouts the request fails, which says it better. */
static void check_wait(struct qp *qp, uint64_t waited, const char *awaited)
{
	struct retries retries = qp_retries(qp);

	if (!has_retries(qp) || retries.exact || !is_overdue(retries, waited) ||
	    !qp_has_pending_send(qp) || qp->connection.was_overdue)
		return;
	qp->connection.was_overdue = true;
	checker->overdue(qp->handle, awaited);
}

void qp_adopt_link(struct qp *qp, struct link *link, bool establishes)
{
	/* RFC 5041, 4.3: each queue's MSN starts at 1. */
	for (size_t queue = 0; queue < DDP_QUEUES; queue++) {
		qp->out.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_sent[queue] : 0);
		qp->in.msn[queue] = 1U + (queue <= QUEUE_READ ? link->msns_received[queue] : 0);
	}
	random_fill(&qp->out.sink_stag, sizeof qp->out.sink_stag);
	/* Some adapters give STag 0 a meaning, so the count starts far from it. */
	qp->out.sink_stag = qp->out.sink_stag / 2 + 1;
	qp->connection.peer_rnr_retry = link->peer_offer->rnr_retry;
	progress_attach(&qp->progress, link);
	link->is_unreliable = !qp_is_reliable(qp);
	if (link->is_unreliable && link->host)
		link->max_payload = link->max_copied;
	link->affinity = qp_home(qp) ? qp_home(qp)->affinity : 0;
	if (establishes && link->ops->establish)
		link->ops->establish(link);
	qp->connection.has_met_peer = true;
	qp_set_link_state(qp, QP_LINK_CONNECTED);
	if (checker && qp->connection.wanted_at)
		check_wait(qp, clock_now() - qp->connection.wanted_at,
			   "its peer to answer and to reach RTR (see timeout and retry_cnt)");
	qp_stop_connecting(qp);
	qp_limit_silence(qp);
	qp_activate(qp);
	migration_arm(qp);
	log_info("queue pair %#x is connected to %s over %s%s%s%s", qp->number,
		 address_text(&link->peer).text, link->ops->name,
		 link->extended ? "" : ", in standard iWARP",
		 link->peer_identity ? ", and TLS has proved it to be " : "",
		 link->peer_identity ? link->peer_identity : "");
	/* A lane's input is not this queue pair's to fetch. */
	if (progress_is_guest(&qp->progress)) {
		qp->progress.unfinished = false;
		guest_visit(&qp->progress, true);
	} else {
		progress_move(&qp->progress);
	}
}

void qp_note_established(struct qp *qp)
{
	if (qp->connection.cm)
		tell_cm->established(qp->connection.cm);
}

static void fail_at(struct qp *qp, uint64_t deadline)
{
	qp->connection.fail_at = earlier_deadline(qp->connection.fail_at, deadline);
	actor_wake_by(&qp->progress.actor, qp->connection.fail_at);
}

/* A sweep may have restarted the dial, and a lost link was never dialled for. */
static void note_wanted(struct qp *qp, uint64_t now)
{
	if (!qp->connection.wanted_at)
		qp->connection.wanted_at = now;
}

/* Where no other link can follow, a wait only mimics an adapter whose peer has left, and must end. */
static struct retries retries_left(const struct qp *qp)
{
	const struct qp_connection *connection = &qp->connection;
	struct retries retries = qp_retries(qp);
	bool is_cut_off = connection->state == QP_LINK_SPENT && connection->is_cut_off;

	if (is_cut_off || (retries.time == ENDLESS && !connection->redial_at))
		retries.time = MIN(retries.time, LAST_TRIES);
	return retries;
}

/* Hardware retries before it gives up, and programs that are shutting down count on that time. */
void qp_give_up(struct qp *qp, bool outwaited)
{
	struct qp_connection *connection = &qp->connection;
	uint64_t now = clock_now();

	note_wanted(qp, now);

	uint64_t deadline = outwaited ? now : give_up_at(retries_left(qp), connection->wanted_at, now);

	if (!connection->fail_at && connection->by == CONNECTED_OUT_OF_BAND &&
	    deadline - now > LAST_TRIES)
		log_warn("queue pair %#x waits, as its timeout of %u and retry count of %u ask: %s",
			 qp->number, qp->params.timeout, qp->params.retry_count, qp_trouble(qp));
	fail_at(qp, deadline);
}

void qp_give_up_late(struct qp *qp, uint32_t patience_ms)
{
	struct retries retries = qp_retries(qp);
	uint64_t now = clock_now();

	note_wanted(qp, now);
	fail_at(qp, now + (retries.exact ? retries.time
					 : qp_silence_limit_ms(qp, patience_ms) * MILLISECOND));
}

static void wait_for_connect_timeout(struct qp *qp, const char *trouble)
{
	qp_note_trouble(qp, "%s", trouble);
	qp_give_up_late(qp, settings()->connect_timeout_ms);
}

void qp_need_link(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;

	if (connection->fail_at || connection->state == QP_LINK_DIALLING)
		return;
	if (connection->state == QP_LINK_SPENT) {
		qp_give_up(qp, false);
	} else if (connection->by != CONNECTED_OUT_OF_BAND) {
		return;
	} else if (qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED) {
		wait_for_connect_timeout(qp, "no connection was made for it");
	} else {
		connection->wanted_at = clock_now();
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
	qp->connection.fail_at = qp->connection.redial_at = qp->connection.wanted_at = 0;
}

void qp_end_connection(struct qp *qp, roi_status status, const char *cause)
{
	struct qp_connection *connection = &qp->connection;

	if (connection->by == CONNECTED_OUT_OF_BAND)
		return;
	qp_set_link_state(qp, QP_LINK_SPENT);
	if (!*qp_trouble(qp))
		qp_note_trouble(qp, "%s", cause);
	if (connection->cm)
		tell_cm->ended(connection->cm, status, cause);
}

/* An unreliable connection's requests complete although nobody got them. */
static void drop_pending(struct qp *qp)
{
	for (struct request *request; (request = send_queue_next(qp)) && !request_is_local(request);) {
		request->done = true;
		qp->sq.sent++;
		qp->counters.dropped++;
	}
	log_info("queue pair %#x drops what it was sending: %s", qp->number, qp_trouble(qp));
	qp->progress.unfinished = true;
	send_queue_retire(qp);
}

/* A lane outlasts an outage, and each request on it waits only as long as its queue pair would. */
static void check_outage(struct qp *qp, uint64_t now)
{
	struct link *link = qp->progress.link;

	if (!qp_has_pending_send(qp)) {
		qp->connection.idle_at = now;
	} else if (MIN(link->silence, now - qp->connection.idle_at) >=
		   link->silence_limit_ms * MILLISECOND) {
		link->outwaited = true;
		qp_lose_link(qp, ROI_CONNECTION_LOST,
			     link->has_failover ? "no path to its host was found"
						: "its host has stopped answering");
	}
}

uint64_t qp_connection_on_timer(struct qp *qp, uint64_t now)
{
	struct qp_connection *connection = &qp->connection;

	if (UNLIKELY(checker) && qp->progress.link)
		check_wait(qp, qp->progress.link->silence, "a silent host (see timeout and retry_cnt)");
	if (progress_is_guest(&qp->progress) && qp->progress.link->silence)
		check_outage(qp, now);
	if (has_passed(connection->fail_at, now) && !qp_has_failed(qp)) {
		qp_stop_connecting(qp);
		if (qp_is_reliable(qp)) {
			qp_report_loss(qp);
			qp_fail_quietly(qp, ROI_WC_RETRY_EXCEEDED_ERR);
		} else {
			drop_pending(qp);
		}
	}
	if (has_passed(connection->redial_at, now)) {
		connection->redial_at = 0;
		qp_set_link_state(qp, QP_LINK_DIALLING);
		qp->progress.wants_control = true;
	}
	return earlier_deadline(connection->fail_at, connection->redial_at);
}
