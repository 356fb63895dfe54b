#include "drivers/soft/connect/out_of_band.h"

#include "base/gid.h"
#include "base/settings.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/lid.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/migration.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/trunk/trunk.h"
#include "wire/bytes.h"

#include <stdio.h>
#include <string.h>

enum { MAX_PARKED = 4, FIRST_PATH_MS = 1000 };

static const uint8_t kind_to_dial[] = {
	[ROI_QP_RC] = DIAL_RC, [ROI_QP_UC] = DIAL_UC, [ROI_QP_XRC_SEND] = DIAL_XRC, [ROI_QP_DDP] = 0};
static const uint8_t kind_to_accept[] = {[ROI_QP_RC] = DIAL_RC,
					 [ROI_QP_UC] = DIAL_UC,
					 [ROI_QP_XRC_RECEIVE] = DIAL_XRC,
					 [ROI_QP_DDP] = 0};

roi_status oob_prepare(struct dial *dial, const struct nic *nic, const roi_gid *gid,
		       uint32_t source_gid_index, const struct dial_message *message)
{
	union address source;
	uint32_t interface;

	if (!port_source(nic, source_gid_index, &source, &interface))
		return fail(ROI_ADDRESS_NOT_LOCAL, "GID index %u holds no address", source_gid_index);
	*dial = (struct dial){
		.nic = nic,
		.peer = gid_is_zero(gid) ? source : address_from_gid(gid, 0),
		.offer = {.ird = MAX_READ_DEPTH,
			  .ord = MAX_READ_DEPTH,
			  .has_depths = true,
			  .knows_peer_is_roi = true,
			  .private_length = DIAL_SIZE},
	};
	address_set_port(&dial->peer, qpn_listener_port(message->target));
	if (address_is_link_local(&dial->peer))
		dial->peer.v6.sin6_scope_id = interface;
	/* The peer knows this end by that address, so the connection must come from it if it can. */
	if (source.any.sa_family == dial->peer.any.sa_family &&
	    address_is_loopback(&source) == address_is_loopback(&dial->peer))
		dial->place.local = source;
	dial_encode(dial->offer.private_data, message);
	return ROI_OK;
}

const char *oob_failure(const struct link *link)
{
	struct dial_message answer;

	if (link->failure->status == ROI_REJECTED &&
	    dial_decode(link->peer_offer->private_data, link->peer_offer->private_length, &answer))
		return dial_refusal_text(answer.word);
	return link->failure->cause;
}

void oob_refuse(struct handshake *handshake, enum dial_refusal refusal)
{
	uint8_t answer[DIAL_SIZE];

	LOG_AT(oob_request_of(handshake).is_tentative ? LOG_LEVEL_DEBUG : LOG_LEVEL_INFO,
	       "refused a connection from %s: %s", address_text(&handshake->link->peer).text,
	       dial_refusal_text(refusal));
	dial_encode(answer, &(struct dial_message){.kind = DIAL_REFUSED, .word = refusal});
	list_remove(&handshake->node);
	handshake_reject(handshake, answer, sizeof answer);
}

static struct dial_message request_in(const struct link *link)
{
	struct dial_message message = {0};

	dial_decode(link->peer_offer->private_data, link->peer_offer->private_length, &message);
	return message;
}

static bool can_take_link(const struct qp *qp)
{
	return qp->state >= ROI_QP_RTR && qp->state != ROI_QP_ERROR && !qp->progress.link &&
	       qp->connection.state != QP_LINK_SPENT && qp->connection.by == CONNECTED_OUT_OF_BAND;
}

static void forget(struct qp_connection *connection, struct handshake *handshake)
{
	list_remove(&handshake->node);
	if (connection->dialled == handshake)
		connection->dialled = NULL;
	if (connection->accepted == handshake)
		connection->accepted = NULL;
}

static void on_ready(void *owner, struct handshake *handshake, struct link *link)
{
	struct qp *qp = owner;
	bool is_ahead = handshake == qp->connection.dialled
				? qp->connection.purpose != DIALLED_FOR_REQUEST
				: request_in(link).is_tentative;

	forget(&qp->connection, handshake);
	qp_lock(qp);

	bool takes_it = can_take_link(qp) && !(is_ahead && migration_has_alternate(qp));

	if (takes_it) {
		qp->connection.is_ahead = is_ahead;
		qp_adopt_link(qp, link, true);
	}
	qp_unlock(qp);
	if (!takes_it)
		linger(link);
	oob_update(qp);
}

static bool is_this_host(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	return gid_is_zero(gid) || port_is_local(&address);
}

/* A process takes no calls before it has named a peer. On another host, that looks the same as one that
 * has ended, and there an adapter would lose unreliable messages in either case. */
static bool may_be_early(const struct qp *qp)
{
	if (qp->connection.has_met_peer)
		return false;
	return is_this_host(&qp->params.route.gid) ? qpn_is_held_here(qp->params.peer_qp_number)
						   : qp_is_reliable(qp);
}

/* A peer on this host is known to live. One elsewhere may have ended, so it gets less time. */
static uint32_t patience_when_refused_ms(const struct qp *qp)
{
	uint32_t setting = settings()->connect_timeout_ms;

	return is_this_host(&qp->params.route.gid) ? setting : MIN(setting, REFUSED_DIAL_MS);
}

/* Whether the cause may pass within the time that hardware would spend retrying. */
static bool may_pass(roi_status status)
{
	return status == ROI_REJECTED || status == ROI_CONNECTION_LOST || status == ROI_UNREACHABLE ||
	       status == ROI_NO_RESOURCES || status == ROI_TIMEOUT;
}

/* With the queue pair's lock held. */
static void note_failed_dial(struct qp *qp, roi_status status, const char *cause)
{
	struct qp_connection *connection = &qp->connection;
	union address peer = address_from_gid(&qp->params.route.gid, 0);

	if (connection->state != QP_LINK_DIALLING)
		return;
	qp_note_trouble(qp, "cannot reach queue pair %#x at %s: %.150s", qp->params.peer_qp_number,
			gid_is_zero(&qp->params.route.gid)
				? "this host (to reach another, give its GID)"
				: address_text(&peer).text,
			cause);
	qp_set_link_state(qp, QP_LINK_UNWANTED);

	bool is_early = status == ROI_REFUSED && may_be_early(qp);

	if (is_early || may_pass(status)) {
		uint64_t now = clock_now();

		connection->redial_at =
			redial_at(connection->wanted_at ? connection->wanted_at : now, now);
		actor_wake_by(&qp->progress.actor, connection->redial_at);
	}
	if (is_early)
		qp_give_up_late(qp, patience_when_refused_ms(qp));
	else
		qp_give_up(qp, false);
}

/* With an alternate path the first gets only a short time, unless its host has answered. */
static bool dials_again(struct qp *qp, const struct link *link)
{
	bool has_answered = address_port(&link->local) && link->failure->status == ROI_TIMEOUT;

	if (!migration_has_alternate(qp) || qp->connection.path_answers ||
	    link->failure->status == ROI_REJECTED)
		return false;
	qp->connection.path_answers = true;
	if (!has_answered)
		migration_fall_back(qp);
	return true;
}

static void on_failed(void *owner, struct handshake *handshake, const struct link *link)
{
	struct qp *qp = owner;
	/* A tentative dial counts only if a request has waited out its time. */
	bool counts = handshake == qp->connection.dialled &&
		      (qp->connection.purpose == DIALLED_FOR_REQUEST ||
		       (qp->connection.dial_is_awaited && link->failure->status == ROI_TIMEOUT));
	bool is_unanswered = link->failure->status == ROI_TIMEOUT && !address_port(&link->local);
	char cause[CAUSE_SIZE];

	snprintf(cause, sizeof cause, "%.200s%s", oob_failure(link),
		 is_unanswered ? "; a firewall must let its port-range through" : "");
	forget(&qp->connection, handshake);
	qp_lock(qp);
	if (counts && !dials_again(qp, link))
		note_failed_dial(qp, link->failure->status, cause);
	qp_unlock(qp);
	oob_update(qp);
}

static const struct handshake_ops handshake_ops = {.ready = on_ready, .failed = on_failed};

static bool waits_for_program(const struct qp *qp)
{
	return !migration_has_alternate(qp) || qp->connection.path_answers;
}

static uint32_t dial_timeout_ms(const struct qp *qp)
{
	return waits_for_program(qp) ? qp_silence_limit_ms(qp, settings()->connect_timeout_ms)
				     : FIRST_PATH_MS;
}

static bool is_own_peer(const struct qp *qp)
{
	return qp->params.peer_qp_number == qp->number && is_this_host(&qp->params.route.gid);
}

static roi_status dial_peer(struct qp *qp, enum dial_purpose purpose)
{
	const struct qp_params *params = &qp->params;
	struct dial_message message = {
		.kind = kind_to_dial[qp->attr.type],
		.pkey = port_pkey(qp->nic, params->pkey_index),
		.target = params->peer_qp_number,
		.source = qp->number,
		.word = params->send_psn,
		.is_tentative = purpose != DIALLED_FOR_REQUEST,
	};
	struct dial dial;
	roi_status status = qpn_listener_port(message.target)
				    ? oob_prepare(&dial, qp->nic, &params->route.gid,
						  params->route.source_gid_index, &message)
				    : fail(ROI_INVALID, "no queue pair of roi's has such a number");

	if (status)
		return status;
	dial.place.traffic_class = params->route.traffic_class;
	if (message.is_tentative) {
		put_be32(dial.offer.private_data + DIAL_SIZE, params->receive_psn);
		dial.offer.private_length = TENTATIVE_DIAL_SIZE;
	}
	dial.place.wants_only_trunk = purpose == DIALLED_FOR_TRUNK;
	dial.waits_for_program = waits_for_program(qp);
	dial.timeout_ms = dial_timeout_ms(qp);
	dial.can_wait = purpose == DIALLED_FOR_CHANNEL;
	migration_choose_lane(qp, &dial.place);
	migration_offer(qp, &dial.offer);
	if (is_own_peer(qp))
		dial.peer = (union address){0};
	else if (dial.place.wants_only_trunk && trunk_leads_to(&dial.place, &dial.peer))
		return ROI_OK;
	qp->connection.purpose = (uint8_t)purpose;
	qp->connection.dial_is_awaited = purpose == DIALLED_FOR_REQUEST;
	return handshake_dial(&dial, &handshake_ops, qp, &qp->connection.dialled);
}

static bool awaits_policy(const struct qp *qp, bool peer_is_on_this_host)
{
	return partitions_are_awaited() &&
	       !(peer_is_on_this_host && qpn_is_ours(qp->params.peer_qp_number));
}

static void start_dialling(struct qp *qp)
{
	roi_status status = ROI_OK;

	if (awaits_policy(qp, is_this_host(&qp->params.route.gid)))
		qp_await_policy(qp);
	else
		status = dial_peer(qp, DIALLED_FOR_REQUEST);
	if (status)
		note_failed_dial(qp, status, error_message());
}

/* A channel made ahead would settle the path, or save a dial that the fault setting is waiting for. */
static bool must_dial_on_demand(const struct qp *qp)
{
	return migration_has_alternate(qp) || injecting;
}

/* So that the first request finds its way made: the trunk at RTR, and the channel at RTS, once the
 * queue pair's PSN and paths are known. Of two ends the later to be ready succeeds, and a failure is no
 * news. */
static void dial_ahead(struct qp *qp)
{
	enum dial_purpose purpose = qp->state == ROI_QP_RTR ? DIALLED_FOR_TRUNK : DIALLED_FOR_CHANNEL;

	if (qp->connection.tried_ahead >= purpose || !kind_to_dial[qp->attr.type] ||
	    !trunks_are_used() || partitions_are_awaited() || is_own_peer(qp) ||
	    qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED || qp->connection.has_met_peer ||
	    must_dial_on_demand(qp))
		return;
	qp->connection.tried_ahead = (uint8_t)purpose;
	dial_peer(qp, purpose);
}

struct dial_message oob_request_of(const struct handshake *handshake)
{
	return request_in(handshake->link);
}

static bool leads_to(const roi_route *route, const union address *peer)
{
	union address named = address_from_gid(&route->gid, 0);

	return address_same_host(&named, peer) || lid_stands_for(route->lid, peer) ||
	       (is_this_host(&route->gid) && port_is_local(peer));
}

static bool names_peer(const struct qp *qp, const union address *peer)
{
	return leads_to(&qp->params.route, peer) ||
	       (migration_has_alternate(qp) && leads_to(&qp->params.alternate->route, peer));
}

/* Why the queue pair refuses a request as things stand, or 0. */
static enum dial_refusal objection(const struct qp *qp, const struct handshake *handshake)
{
	struct dial_message message = oob_request_of(handshake);

	if (qp->state == ROI_QP_ERROR || qp->connection.state == QP_LINK_SPENT)
		return DIAL_IN_ERROR;
	/* Either end may be the first to send, so a channel made ahead must suit both. */
	if (message.is_tentative && (qp->state < ROI_QP_RTS || must_dial_on_demand(qp)))
		return DIAL_NOT_READY;
	if (message.is_tentative &&
	    get_be32(handshake->link->peer_offer->private_data + DIAL_SIZE) != qp->params.send_psn)
		return DIAL_WRONG_PSN;
	if (qp->state < ROI_QP_RTR)
		return settings()->timeouts == TIMEOUTS_EXACT ? DIAL_NOT_READY : 0;
	if (qp->connection.by != CONNECTED_OUT_OF_BAND || message.source != qp->params.peer_qp_number ||
	    !names_peer(qp, &handshake->link->peer))
		return DIAL_WRONG_PEER;
	if (!awaits_policy(qp, port_is_local(&handshake->link->peer)) &&
	    !port_pkey_matches(port_pkey(qp->nic, qp->params.pkey_index), message.pkey))
		return DIAL_WRONG_PARTITION;
	return message.word == qp->params.receive_psn ? 0 : DIAL_WRONG_PSN;
}

/* When both ends dial at once, the lower number's call stands; on two hosts with one number, the lower
 * address's. */
static bool own_call_stands(const struct qp *qp, const struct link *incoming)
{
	roi_gid own = address_gid(&incoming->local), other = address_gid(&incoming->peer);

	if (qp->number != qp->params.peer_qp_number)
		return qp->number < qp->params.peer_qp_number;
	return memcmp(&own, &other, sizeof own) < 0;
}

static void cancel(struct handshake **handshake)
{
	if (*handshake)
		handshake_cancel(*handshake);
	*handshake = NULL;
}

static void update_parked(struct qp *qp, struct handshake *handshake)
{
	struct link_offer offer = {.ird = MAX_READ_DEPTH, .ord = MAX_READ_DEPTH, .has_depths = true};
	struct qp_connection *connection = &qp->connection;

	qp_lock(qp);

	enum dial_refusal refusal = objection(qp, handshake);
	bool is_rival = connection->dialled && connection->purpose != DIALLED_FOR_TRUNK;
	bool accepts = !refusal && can_take_link(qp) && !connection->accepted &&
		       !awaits_policy(qp, port_is_local(&handshake->link->peer)) &&
		       !(is_rival && own_call_stands(qp, handshake->link));

	if (accepts && !leads_to(&qp->params.route, &handshake->link->peer))
		migration_fall_back(qp);
	if (accepts)
		migration_offer(qp, &offer);
	qp_unlock(qp);
	if (refusal)
		oob_refuse(handshake, refusal);
	if (!accepts)
		return;
	cancel(&connection->dialled);
	list_remove(&handshake->node);
	connection->accepted = handshake;
	handshake_accept(handshake, &offer);
}

/* With the queue pair's lock held. */
static void update_dial(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;
	bool is_wanted = connection->state == QP_LINK_DIALLING;

	if (connection->dialled && is_wanted && !connection->dial_is_awaited) {
		connection->dial_is_awaited = true;
		handshake_set_timeout(connection->dialled, dial_timeout_ms(qp));
		actor_kick(&connection->dialled->actor);
	}
	if (connection->dialled || connection->accepted)
		return;
	if (is_wanted)
		start_dialling(qp);
	else
		dial_ahead(qp);
}

void oob_update(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;

	assert(control_is_mine());
	LIST_EACH(node, &connection->parked)
		update_parked(qp, CONTAINER_OF(node, struct handshake, node));
	qp_lock(qp);

	bool takes_link = can_take_link(qp);

	if (takes_link)
		update_dial(qp);
	qp_unlock(qp);
	if (!takes_link) {
		cancel(&connection->dialled);
		cancel(&connection->accepted);
	}
}

void oob_cancel(struct qp *qp)
{
	cancel(&qp->connection.dialled);
	cancel(&qp->connection.accepted);
	LIST_EACH(node, &qp->connection.parked)
		oob_refuse(CONTAINER_OF(node, struct handshake, node), DIAL_NO_QP);
}

static void park(struct qp *qp, struct handshake *handshake)
{
	struct list *parked = &qp->connection.parked;
	unsigned count = 0;

	handshake_claim(handshake, &handshake_ops, qp);
	list_append(parked, &handshake->node);
	oob_update(qp);
	LIST_EACH(node, parked)
		count++;
	if (count > MAX_PARKED)
		oob_refuse(CONTAINER_OF(parked->next, struct handshake, node), DIAL_BUSY);
}

void oob_take_request(struct handshake *handshake, const struct dial_message *message)
{
	struct qp *qp = qpn_get(message->target);

	if (!qp) {
		oob_refuse(handshake, DIAL_NO_QP);
		return;
	}
	if (message->kind && message->kind == kind_to_accept[qp->attr.type])
		park(qp, handshake);
	else
		oob_refuse(handshake, DIAL_WRONG_TYPE);
	actor_unref(&qp->progress.actor);
}
