/* The passive side of connection.h: binding, listening, and answering requests. */
#include "base/log.h"
#include "drivers/soft/connect/connection_state.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/entrance.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "wire/dial.h"

#include <string.h>

/* The kernel's backlog counts only requests whose event has not been taken, so programs ask for tiny
 * ones. */
enum { SMALLEST_BACKLOG = 1024 };

static bool serves(const struct connection *connection, const union address *local)
{
	return connection->attr.zone ||
	       (connection->nic ? port_serves(connection->nic, local) : port_allows(local));
}

static roi_status bind_port(struct connection *connection, const struct sockaddr *address)
{
	struct link_place place = {
		.zone = connection->attr.zone,
		.v6_only = connection->attr.flags & ROI_CONNECTION_V6_ONLY,
		.share_port = connection->attr.flags & ROI_CONNECTION_SHARE_PORT,
	};
	roi_status status = connection_address_in(&place.local, address);

	if (status)
		return status;
	if (connection->state != CONNECTION_IDLE || connection->port || connection->own_port)
		return fail(ROI_BAD_STATE, "the connection has an address already");
	if (port_is_local(&place.local) && !serves(connection, &place.local))
		return fail(ROI_ADDRESS_NOT_LOCAL, "the interface or nics setting excludes %s",
			    address_text(&place.local).text);
	status = trunks_are_used() ? own_port_bind(&place, own_port_space(connection->attr.flags),
						   &connection->own_port)
				   : link_port_open(&place, &connection->port);
	if (status)
		return status;
	connection->port_was_given = true;
	connection_address_out(&connection->info.local,
			       connection->port ? link_port_address(connection->port)
						: &connection->own_port->place.local,
			       true);
	return ROI_OK;
}

roi_status connection_bind(roi_connection *handle, const struct sockaddr *address)
{
	control_lock();

	roi_status status = bind_port(roi_driver_get(handle), address);

	control_unlock();
	return status;
}

void listener_leave(struct connection *connection)
{
	if (connection->listener) {
		list_remove(&connection->in_listener);
		if (connection->listener->request_count-- == connection->listener->backlog)
			acceptor_wake(connection->listener->acceptor);
		connection->listener = NULL;
	}
	if (!connection->acceptor)
		return;
	deferral_leave(connection);
	entrance_close(connection->entrance);
	connection->entrance = NULL;
	acceptor_close(connection->acceptor);
	connection->acceptor = NULL;
	LIST_EACH(node, &connection->requests) {
		CONTAINER_OF(node, struct connection, in_listener)->listener = NULL;
		list_remove(node);
	}
}

static bool is_look_up(const struct link *link)
{
	struct dial_message message;

	return dial_decode(link->peer_offer->private_data, link->peer_offer->private_length,
			   &message) &&
	       message.kind == DIAL_LOOK_UP;
}

static void turn_away(struct handshake *handshake, const char *reason)
{
	log_warn("rejected a connection from %s: %s", address_text(&handshake->link->peer).text,
		 reason);
	handshake_reject(handshake, NULL, 0);
}

static void take_request(void *owner, struct handshake *handshake)
{
	struct connection *listener = owner, *request;
	struct link *link = handshake->link;
	union address local = link->local, peer = link->peer;
	bool serves_datagrams = listener->attr.flags & ROI_CONNECTION_DATAGRAM;

	if (partitions_are_awaited() && !deferral_is_own_call(link)) {
		handshake_put_off(handshake);
		return;
	}
	if (listener->request_count >= listener->backlog) {
		acceptor_hold(listener->acceptor);
		handshake_put_off(handshake);
		return;
	}
	/* The two ends' own ports need not be the link's. */
	if (listener->own_port)
		address_set_port(&local, address_port(&listener->own_port->place.local));
	if (link->peer_offer->port)
		address_set_port(&peer, link->peer_offer->port);
	if (is_look_up(link) != serves_datagrams) {
		turn_away(handshake, "one end is a datagram service and the other is not");
		return;
	}
	if (!serves(listener, &link->local)) {
		turn_away(handshake, "it called an address of another device");
		return;
	}
	request = connection_allocate(&listener->attr);
	if (!request || roi_driver_connect_request(listener->handle, request, &request->handle)) {
		if (request)
			actor_unref(&request->actor);
		turn_away(handshake, "there is no memory for it, or the listener is closing");
		return;
	}
	connection_set_state(request, CONNECTION_REQUESTED);
	request->handshake = handshake;
	request->listener = listener;
	request->nic = listener->nic;
	list_append(&listener->requests, &request->in_listener);
	listener->request_count++;
	request->info.read_depth = request->info.peer_read_depth = MAX_READ_DEPTH;
	connection_note_peer(request, link, serves_datagrams ? DIAL_SIZE : 0);
	connection_address_out(&request->info.local, &local, true);
	connection_address_out(&request->info.peer, &peer, true);
	handshake_claim(handshake, &connection_handshake_ops, request);
}

roi_status connection_listen(roi_connection *handle, uint32_t backlog)
{
	struct connection *connection = roi_driver_get(handle);
	roi_status status = ROI_OK;

	if (trunks_are_used())
		entrances_guard();
	control_lock();
	if (connection->own_port && connection->state == CONNECTION_IDLE)
		status = entrance_open(connection->own_port, take_request, connection,
				       &connection->acceptor, &connection->entrance);
	else if (connection->port)
		status = acceptor_open(connection->port, connection->attr.zone, take_request,
				       connection, &connection->acceptor);
	else if (connection->state != CONNECTION_LISTENING)
		status = fail(ROI_BAD_STATE, "only a bound connection can listen");
	if (!status) {
		connection->port = NULL;
		connection_set_state(connection, CONNECTION_LISTENING);
		connection->backlog = MAX(backlog, SMALLEST_BACKLOG);
		acceptor_wake(connection->acceptor);
	}
	if (!status && partitions_are_awaited())
		deferral_add_listener(connection);
	control_unlock();
	return status;
}

static roi_status check_unanswered(struct connection *request)
{
	if (request->state == CONNECTION_ENDED)
		listener_leave(request);
	if (request->state == CONNECTION_ENDED && request->info.cause[0])
		return fail(ROI_CONNECTION_LOST, "the request has ended: %s", request->info.cause);
	if (request->state != CONNECTION_REQUESTED)
		return fail(ROI_BAD_STATE, "this is not a request that awaits an answer");
	return ROI_OK;
}

static void answer_and_close(struct connection *request, const void *private_data, size_t length)
{
	handshake_reject(request->handshake, private_data, length);
	request->handshake = NULL;
	connection_set_state(request, CONNECTION_ENDED);
	listener_leave(request);
}

static void answer_look_up(struct connection *request, const roi_connect_params *params,
			   struct link_offer *offer)
{
	struct dial_message answer = {
		.kind = DIAL_FOUND, .source = params->qp_number, .word = params->qkey};

	if (params->qp) {
		const struct qp *qp = roi_driver_get(params->qp);

		answer.source = qp->number;
		answer.word = qp->params.qkey;
	}
	dial_encode(offer->private_data, &answer);
	answer_and_close(request, offer->private_data, offer->private_length);
}

static roi_status accept_request(struct connection *request, const roi_connect_params *params)
{
	size_t skip = request->attr.flags & ROI_CONNECTION_DATAGRAM ? DIAL_SIZE : 0;
	struct link_offer offer;
	roi_status status = check_unanswered(request);

	if (status || (status = connection_make_offer(request, params, skip, &offer)) ||
	    (status = connection_take_qp(request, params, &offer)))
		return status;
	if (skip) {
		answer_look_up(request, params, &offer);
		return ROI_OK;
	}
	listener_leave(request);
	connection_set_state(request, CONNECTION_STARTING);
	request->info.read_depth = (uint8_t)MIN(offer.ord, request->info.read_depth);
	request->info.peer_read_depth = (uint8_t)offer.ird;
	handshake_accept(request->handshake, &offer);
	/* The answer must be on its way before the program can disconnect. */
	if (request->handshake->link->ops->establish)
		handshake_hurry(request->handshake);
	return ROI_OK;
}

roi_status connection_accept(roi_connection *handle, const roi_connect_params *params)
{
	control_lock();

	struct connection *connection = roi_driver_get(handle);
	roi_status status = connection->dialled ? connection_confirm(connection)
						: accept_request(connection, params);

	control_unlock();
	return status;
}

roi_status connection_reject(roi_connection *handle, const void *private_data, uint32_t length)
{
	struct connection *request = roi_driver_get(handle);

	if (length > ROI_MAX_PRIVATE_DATA)
		return fail(ROI_LIMIT, "%u bytes of private data are more than the limit of %d", length,
			    ROI_MAX_PRIVATE_DATA);
	control_lock();

	roi_status status = check_unanswered(request);

	if (!status)
		answer_and_close(request, private_data, length);
	control_unlock();
	return status;
}
