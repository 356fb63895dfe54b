/* The active side of connection.h: dialling. */
#include "drivers/soft/connect/connection_state.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/own_port.h"
#include "drivers/soft/connect/port_search.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/transport/migration.h"
#include "wire/dial.h"

/* A program may announce its port just before it listens. */
#define REFUSAL_PATIENCE (250 * MILLISECOND)

void connection_call(struct connection *connection, const struct dial *dial)
{
	roi_status status =
		handshake_dial(dial, &connection_handshake_ops, connection, &connection->handshake);

	if (status)
		connection_give_up(connection, &dial->peer, status, error_message());
}

void connection_launch(struct connection *connection, struct dial *dial)
{
	roi_status status = connection_offer_pkey(connection, connection->qp, &dial->offer);

	if (status) {
		link_port_close(dial->port);
		connection_give_up(connection, &dial->peer, status, error_message());
	} else if (trunks_are_used()) {
		port_search_start(connection, dial);
	} else {
		connection_call(connection, dial);
	}
}

static roi_status start_dialling(struct connection *connection, const struct sockaddr *address,
				 const roi_connect_params *params)
{
	size_t skip = connection->attr.flags & ROI_CONNECTION_DATAGRAM ? DIAL_SIZE : 0;
	struct dial dial = {
		.place = {.zone = connection->attr.zone, .traffic_class = params->traffic_class},
		.patience_ns = connection->attr.flags & ROI_DRIVER_TENTATIVE ? 0 : REFUSAL_PATIENCE,
		.timeout_ms = params->timeout_ms,
	};
	roi_status status = connection_address_in(&dial.peer, address);

	if (connection->own_port)
		dial.place.local = connection->own_port->place.local;
	if (!status && !dial.place.zone && !connection->port)
		status = port_choose_source(connection->nic, &dial.peer, &dial.place.local);
	if (status || (status = connection_make_offer(connection, params, skip, &dial.offer)) ||
	    (status = connection_take_qp(connection, params, &dial.offer)))
		return status;
	if (skip)
		dial_encode(dial.offer.private_data, &(struct dial_message){.kind = DIAL_LOOK_UP});
	dial.place.plain_ddp = connection->qp && connection->qp->attr.type == ROI_QP_DDP;
	dial.place.any_port_will_do = connection->own_port;
	dial.offer.port = connection->own_port ? address_port(&dial.place.local) : 0;
	if (connection->qp)
		migration_choose_lane(connection->qp, &dial.place);
	dial.nic = connection->nic;
	dial.port = connection->port;
	connection->port = NULL;
	connection->dialled = true;
	connection_set_state(connection, CONNECTION_STARTING);
	connection->info.read_depth = (uint8_t)dial.offer.ord;
	connection->info.peer_read_depth = (uint8_t)dial.offer.ird;
	connection_address_out(&connection->info.peer, &dial.peer, true);
	if (partitions_are_awaited())
		deferral_add_dial(connection, &dial);
	else
		connection_launch(connection, &dial);
	return ROI_OK;
}

roi_status connection_dial(roi_connection *handle, const struct sockaddr *address,
			   const roi_connect_params *params)
{
	struct connection *connection = roi_driver_get(handle);

	control_lock();

	roi_status status = connection->state == CONNECTION_IDLE
				    ? start_dialling(connection, address, params)
				    : fail(ROI_BAD_STATE, "the connection has been used already");

	control_unlock();
	return status;
}
