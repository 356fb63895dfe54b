/* A connection's life, from the end of start-up. caller.c and listener.c begin one. */
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/connect/connection_state.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/own_port.h"
#include "drivers/soft/connect/port_search.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/teardown.h"
#include "wire/dial.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PORTS = 1 << 16, PROBES_PER_RUN = 64 };

roi_status connection_address_in(union address *address, const struct sockaddr *given)
{
	if (!address_from_sockaddr(address, given))
		return fail(ROI_INVALID, "address family %u is neither IPv4 nor IPv6",
			    given->sa_family);

	int32_t port = address_port(address), shifted = port ? port + settings()->port_offset : 0;

	if (port && (shifted <= 0 || shifted >= PORTS))
		return fail(ROI_INVALID, "port %d plus the port-offset of %d is not a port", port,
			    settings()->port_offset);
	address_set_port(address, (uint16_t)shifted);
	return ROI_OK;
}

void connection_address_out(struct sockaddr_storage *given, const union address *address, bool shifted)
{
	union address shown = *address;

	if (shifted && address_port(address))
		address_set_port(&shown, (uint16_t)(address_port(address) - settings()->port_offset));
	memset(given, 0, sizeof *given);
	memcpy(given, &shown, sizeof shown);
}

void connection_set_state(struct connection *connection, enum connection_state to)
{
	static const struct state states[] = {
		[CONNECTION_IDLE] = {"idle", TO(CONNECTION_LISTENING) | TO(CONNECTION_REQUESTED) |
						     TO(CONNECTION_STARTING)},
		[CONNECTION_LISTENING] = {"listening", 0},
		[CONNECTION_REQUESTED] = {"requested", TO(CONNECTION_STARTING) | TO(CONNECTION_ENDED)},
		[CONNECTION_STARTING] = {"starting", TO(CONNECTION_CONNECTED) | TO(CONNECTION_ENDED)},
		[CONNECTION_CONNECTED] = {"connected", TO(CONNECTION_ENDED)},
		[CONNECTION_ENDED] = {"ended", 0},
	};

	state_change(states, "connection of", connection->qp ? connection->qp->number : 0,
		     connection->state, to);
	connection->state = to;
}

/* Makes the last change of state, and raises its event. False if the state was not `from`. */
static bool conclude(struct connection *connection, enum connection_state from, roi_event_code code,
		     roi_status status, const char *cause)
{
	lock_take(&connection->lock);

	bool concludes = connection->state == from;

	if (concludes) {
		connection_set_state(connection, CONNECTION_ENDED);
		stack_format(connection->info.cause, sizeof connection->info.cause, "%s", cause);
		if (connection->handle)
			roi_driver_event(connection->handle, code, status);
	}
	lock_release(&connection->lock);
	return concludes;
}

/* Raises the disconnect event if it was connected. Any lock may be held. */
static void connection_ended(struct connection *connection, roi_status status, const char *cause)
{
	if (connection->awaits_peer)
		conclude(connection, CONNECTION_STARTING, ROI_CONNECT_FAILED_EVENT,
			 status ? status : ROI_REJECTED, cause);
	conclude(connection, CONNECTION_CONNECTED, ROI_DISCONNECTED_EVENT, status, cause);
}

/* Raises the event, once. Any lock may be held. */
static void connection_established(struct connection *connection)
{
	lock_take(&connection->lock);
	if (connection->state == CONNECTION_STARTING) {
		connection_set_state(connection, CONNECTION_CONNECTED);
		if (connection->handle)
			roi_driver_event(connection->handle, ROI_CONNECTED_EVENT, ROI_OK);
	}
	lock_release(&connection->lock);
}

/* If the peer has yet to answer the acceptance, that is no failure. */
static void connection_hung_up(struct connection *connection)
{
	if (connection->awaits_peer)
		conclude(connection, CONNECTION_STARTING, ROI_DISCONNECTED_EVENT, ROI_OK,
			 "this end has disconnected");
}

static const struct connection_ops qp_reports = {connection_established, connection_hung_up,
						 connection_ended};

static void close_own_link(struct connection *connection)
{
	if (!connection->link)
		return;
	actor_watch(&connection->actor, -1, 0);
	linger(connection->link);
	connection->link = NULL;
}

/* A connection with no queue pair carries nothing, so whatever comes means that it has ended. */
static void watch_own_link(struct connection *connection, uint32_t events)
{
	struct link *link = connection->link;
	struct arrival arrival;
	enum link_result result;
	unsigned probes = 0;

	link->ops->on_event(link, events, clock_now());
	link->ops->flush(link);
	/* Only the last word of start-up passes, and a standard peer's probes, which are empty Writes.
	 */
	while ((result = link->ops->receive(link, &arrival)) == LINK_DONE) {
		if (arrival.segment.control == CONTROL_ESTABLISHED)
			connection_established(connection);
		else if (!(arrival.segment.flags & SEGMENT_TAGGED) || arrival.segment.length)
			break;
		/* A flood of them must not keep the control lock. */
		if (++probes == PROBES_PER_RUN) {
			actor_kick(&connection->actor);
			return;
		}
	}
	if (result == LINK_AGAIN && !actor_watch(&connection->actor, link->fd, link->events)) {
		if (link->ops->set_waiting(link, true))
			actor_kick(&connection->actor);
		actor_wake_by(&connection->actor, link->deadline);
		return;
	}
	if (result == LINK_BROKEN)
		connection_ended(connection, link->failure->status, link->failure->cause);
	else
		connection_ended(connection, ROI_OK, "the peer has disconnected");
	close_own_link(connection);
}

static void connection_run(struct actor *actor, uint32_t events)
{
	struct connection *connection = CONTAINER_OF(actor, struct connection, actor);

	control_lock();
	if (connection->link)
		watch_own_link(connection, events);
	if (connection->deferred)
		deferral_on_timer(connection);
	control_unlock();
}

static void connection_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct connection, actor));
}

struct connection *connection_allocate(const roi_connection_attr *attr)
{
	static const struct actor_ops ops = {.run = connection_run, .free = connection_free};
	struct connection *connection = calloc(1, sizeof *connection);

	if (!connection)
		return NULL;
	actor_init(&connection->actor, &ops, control_loop());
	if (!tell_cm)
		tell_cm = &qp_reports;
	connection->attr = *attr;
	connection->info = ROI_STRUCT(roi_connection_info, .zone = attr->zone);
	list_init(&connection->requests);
	return connection;
}

roi_status connection_create(roi_connection *handle, roi_device *device,
			     const roi_connection_attr *attr)
{
	if ((attr->flags & ROI_CONNECTION_DATAGRAM) && settings()->profile == PROFILE_IWARP)
		return fail(ROI_NOT_SUPPORTED, "the iwarp profile has no datagrams");
	control_lock();

	roi_status status = control_need_loop();
	struct connection *connection = status ? NULL : connection_allocate(attr);

	control_unlock();
	if (!connection)
		return status ? status : fail(ROI_NO_RESOURCES, "no memory for a connection");
	connection->handle = handle;
	connection->nic = attr->flags & ROI_CONNECTION_ANY_DEVICE ? NULL : roi_driver_get(device);
	roi_driver_set(handle, connection);
	return ROI_OK;
}

void connection_release_qp(struct qp *qp)
{
	if (qp->connection.cm)
		qp->connection.cm->qp = NULL;
	qp->connection.cm = NULL;
}

/* A queue pair whose states the program manages may be given to another attempt, as on InfiniBand. */
static void give_back_qp(struct connection *connection, const char *cause)
{
	struct qp *qp = connection->qp;

	if (!qp)
		return;
	qp_lock(qp);
	connection_release_qp(qp);
	qp_note_trouble(qp, "%s", cause);
	if (!(connection->attr.flags & ROI_CONNECTION_MANUAL))
		qp_shut_down(qp);
	else if (qp->state >= ROI_QP_RTR)
		qp_set_link_state(qp, QP_LINK_SPENT);
	else
		qp->connection.by = CONNECTED_OUT_OF_BAND;
	qp->progress.unfinished = true;
	qp_unlock(qp);
}

void connection_fail(struct connection *connection, roi_status status, const char *cause)
{
	port_search_end(connection, false);
	give_back_qp(connection, cause);
	conclude(connection, connection->state, ROI_CONNECT_FAILED_EVENT, status, cause);
}

static void announce(struct connection *connection, const struct link *link)
{
	/* The dialling end has yet to hear the answer, and its own port. */
	if (connection->dialled) {
		union address local = link->local;

		if (connection->own_port)
			address_set_port(&local, address_port(&connection->own_port->place.local));
		port_search_end(connection, true);
		connection_note_peer(connection, link, 0);
		connection_address_out(&connection->info.local, &local, connection->port_was_given);
	}
	connection->info.peer_is_roi = link->extended;
	connection->handshake = NULL;
	connection->awaits_peer = link->awaits_peer;
	if (!link->awaits_peer)
		connection_established(connection);
}

static bool establishes_at_once(const struct connection *connection)
{
	return !connection->dialled || !(connection->attr.flags & ROI_CONNECTION_CONFIRM);
}

static void establish(struct link *link)
{
	if (link && link->ops->establish)
		link->ops->establish(link);
}

roi_status connection_confirm(struct connection *connection)
{
	struct qp *qp = connection->qp;

	if (establishes_at_once(connection) || connection->state < CONNECTION_CONNECTED)
		return fail(ROI_BAD_STATE, "this is not a request or an answer that awaits acceptance");
	establish(connection->link);
	if (qp) {
		qp_lock(qp);
		establish(qp->progress.link);
		qp_unlock(qp);
	}
	return ROI_OK;
}

/* The peer hears the answer first, and so can come to the same verdict. */
static void refuse_link(struct connection *connection, struct link *link, roi_status status,
			const char *cause)
{
	connection->handshake = NULL;
	if (!connection->dialled)
		establish(link);
	linger(link);
	connection_fail(connection, status, cause);
}

/* Each end comes to the same verdict, before any request has moved. A peer that names no key counts as
 * a full member of the default partition. */
static bool refuses_partition(struct connection *connection, struct link *link)
{
	uint16_t peers = link->peer_offer->pkey ? link->peer_offer->pkey : PKEY_DEFAULT;
	char cause[CAUSE_SIZE];

	if (port_pkey_matches(connection->pkey, peers))
		return false;
	if (connection->pkey == peers)
		stack_format(cause, sizeof cause,
			     "this end and %s are both limited members of partition %#x",
			     address_text(&link->peer).text, peers);
	else
		stack_format(cause, sizeof cause,
			     "this end's partition key %#x does not match %#x, that of %s",
			     connection->pkey, peers, address_text(&link->peer).text);
	log_error("a connection failed: %s", cause);
	refuse_link(connection, link, ROI_DENIED, cause);
	return true;
}

static void on_ready(void *owner, struct handshake *handshake, struct link *link)
{
	struct connection *connection = owner;
	struct qp *qp = connection->qp;

	(void)handshake;
	if (refuses_partition(connection, link))
		return;
	if (qp && qp->attr.type == ROI_QP_DDP && link->extended) {
		refuse_link(connection, link, ROI_PROTOCOL_ERROR,
			    "the peer's queue pair speaks RDMAP, and this one plain DDP");
		return;
	}
	if (!qp) {
		announce(connection, link);
		connection->link = link;
		link->owner = &connection->actor;
		if (establishes_at_once(connection))
			establish(link);
		actor_kick(&connection->actor);
		return;
	}
	qp_lock(qp);
	announce(connection, link);
	if (!(connection->attr.flags & ROI_CONNECTION_MANUAL))
		qp->params.read_depth = (uint8_t)MIN(link->ord, MAX_READ_DEPTH);
	else if (link->peer_offer->end.qp_number &&
		 qp->params.peer_qp_number == ROI_QP_NUMBER_CONNECTED)
		qp->params.peer_qp_number = link->peer_offer->end.qp_number;

	bool is_usable = qp->state != ROI_QP_ERROR;

	if (is_usable)
		qp_adopt_link(qp, link, establishes_at_once(connection));
	qp_unlock(qp);
	if (is_usable)
		return;
	establish(link);
	linger(link);
	connection_ended(connection, ROI_CONNECTION_LOST, "the queue pair is in the error state");
}

/* A datagram service answers in a rejection. */
static bool take_look_up_answer(struct connection *connection, const struct link *link)
{
	struct dial_message answer;

	if (!(connection->attr.flags & ROI_CONNECTION_DATAGRAM) ||
	    !dial_decode(link->peer_offer->private_data, link->peer_offer->private_length, &answer) ||
	    answer.kind != DIAL_FOUND)
		return false;
	port_search_end(connection, true);
	connection_note_peer(connection, link, DIAL_SIZE);
	connection->info.peer_qp_number = answer.source;
	connection->info.peer_qkey = answer.word;
	return conclude(connection, CONNECTION_STARTING, ROI_CONNECTED_EVENT, ROI_OK, "");
}

/* No error, since callers try again until their server has started. */
static enum log_level failure_level(const struct connection *connection)
{
	return connection->attr.flags & ROI_DRIVER_TENTATIVE ? LOG_LEVEL_INFO : LOG_LEVEL_WARN;
}

static void on_failed(void *owner, struct handshake *handshake, const struct link *link)
{
	struct connection *connection = owner;
	const struct link_failure *failure = link->failure;
	roi_status status = failure->status ? failure->status : ROI_CONNECTION_LOST;

	(void)handshake;
	connection->handshake = NULL;
	if (status == ROI_REJECTED && take_look_up_answer(connection, link))
		return;
	if (failure->accepted && status == ROI_CONNECTION_LOST && connection->dialled) {
		announce(connection, link);
		give_back_qp(connection, failure->cause);
		connection_ended(connection, status, failure->cause);
		return;
	}
	if (port_search_takes_failure(connection, status, failure->cause))
		return;
	if (status == ROI_REJECTED)
		connection_note_peer(connection, link, 0);
	/* A rejection is the programs' own business, and so is a peer that gives up. */
	handshake_log_failure(connection->dialled && status != ROI_REJECTED ? failure_level(connection)
									    : LOG_LEVEL_INFO,
			      link, connection->dialled);
	connection_fail(connection, status, failure->cause);
}

const struct handshake_ops connection_handshake_ops = {.ready = on_ready, .failed = on_failed};

void connection_give_up(struct connection *connection, const union address *peer, roi_status status,
			const char *cause)
{
	LOG_AT(failure_level(connection), "cannot connect to %s: %s", address_text(peer).text, cause);
	connection_fail(connection, status, cause);
}

static void hang_up(struct connection *connection)
{
	static const char cause[] = "this end has disconnected";
	struct qp *qp = connection->qp;

	connection_hung_up(connection);
	if (connection->handshake || connection->deferred || connection->search) {
		port_search_end(connection, false);
		if (connection->deferred)
			deferral_leave(connection);
		else if (connection->state == CONNECTION_REQUESTED)
			handshake_reject(connection->handshake, NULL, 0);
		else if (connection->handshake)
			handshake_cancel(connection->handshake);
		connection->handshake = NULL;
		listener_leave(connection);
		give_back_qp(connection, cause);
		conclude(connection, connection->state, ROI_DISCONNECTED_EVENT, ROI_OK, cause);
	} else if (qp) {
		qp_lock(qp);
		qp_shut_down(qp);
		connection_release_qp(qp);
		qp_unlock(qp);
	}
	close_own_link(connection);
	connection_ended(connection, ROI_OK, cause);
}

roi_status connection_disconnect(roi_connection *handle)
{
	struct connection *connection = roi_driver_get(handle);
	roi_status status = ROI_OK;

	control_lock();
	if (connection->state < CONNECTION_STARTING)
		status = fail(ROI_BAD_STATE, "there is no connection to end");
	else
		hang_up(connection);
	control_unlock();
	return status;
}

void connection_destroy(roi_connection *handle)
{
	struct connection *connection = roi_driver_get(handle);

	control_lock();
	lock_take(&connection->lock);
	connection->handle = NULL;
	lock_release(&connection->lock);
	hang_up(connection);
	listener_leave(connection);
	deferral_leave(connection);
	if (connection->port)
		link_port_close(connection->port);
	own_port_close(connection->own_port);
	actor_stop(&connection->actor);
	control_unlock();
	actor_unref(&connection->actor);
}

roi_status connection_query(roi_connection *handle, roi_connection_info *info)
{
	struct connection *connection = roi_driver_get(handle);

	control_lock();
	lock_take(&connection->lock);
	*info = connection->info;
	lock_release(&connection->lock);
	control_unlock();
	return ROI_OK;
}
