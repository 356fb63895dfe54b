/* What the two ends of a connection tell each other at start-up, and the queue pair that it binds. */
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/connect/connection_state.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/transport/migration.h"
#include "drivers/soft/transport/qp_connection.h"

#include <string.h>

enum { MAX_RETRY_COUNT = 7 };

void connection_note_peer(struct connection *connection, const struct link *link, size_t skip)
{
	roi_connection_info *info = &connection->info;
	const struct link_offer *offer = link->peer_offer;

	info->peer_is_roi = link->extended;
	info->peer_qp_number = offer->end.qp_number;
	info->retry_count = offer->end.is_given ? offer->end.retry_count : MAX_RETRY_COUNT;
	info->rnr_retry = offer->end.is_given ? offer->rnr_retry : ROI_RNR_FOREVER;
	info->traffic_class = offer->end.traffic_class;
	info->hints = offer->end.hints;
	info->private_data_length =
		(uint32_t)(offer->private_length - MIN(skip, offer->private_length));
	memcpy(info->private_data, offer->private_data + skip, info->private_data_length);
	if (offer->has_depths) {
		info->read_depth = (uint8_t)MIN(offer->ird, info->read_depth);
		info->peer_read_depth = (uint8_t)MIN(offer->ord, MAX_READ_DEPTH);
	}
	stack_format(info->peer_identity, sizeof info->peer_identity, "%s",
		     link->peer_identity ? link->peer_identity : "");
}

static struct hello_end describe_end(const roi_connect_params *params)
{
	const struct qp *qp = params->qp ? roi_driver_get(params->qp) : NULL;

	return (struct hello_end){.is_given = true,
				  .retry_count = MIN(params->retry_count, MAX_RETRY_COUNT),
				  .traffic_class = params->traffic_class,
				  .hints = params->hints,
				  .qp_number = qp ? qp->number : params->qp_number & QP_NUMBER_MASK};
}

roi_status connection_make_offer(const struct connection *connection, const roi_connect_params *params,
				 size_t skip, struct link_offer *offer)
{
	bool manual = connection->attr.flags & ROI_CONNECTION_MANUAL;

	if (params->private_data_length > ROI_MAX_PRIVATE_DATA - skip)
		return fail(ROI_LIMIT, "%u bytes of private data are more than the limit of %zu",
			    params->private_data_length, ROI_MAX_PRIVATE_DATA - skip);
	if (MAX(params->read_depth, params->peer_read_depth) > MAX_READ_DEPTH)
		return fail(ROI_LIMIT, "a read depth can be at most %d", MAX_READ_DEPTH);
	*offer = (struct link_offer){
		.ird = manual || params->peer_read_depth ? params->peer_read_depth : MAX_READ_DEPTH,
		.ord = manual || params->read_depth ? params->read_depth : MAX_READ_DEPTH,
		.has_depths = true,
		.rnr_retry = manual ? MIN(params->peer_rnr_retry, ROI_RNR_FOREVER) : ROI_RNR_FOREVER,
		.private_length = (uint16_t)(skip + params->private_data_length),
	};
	if (manual && !(connection->attr.flags & ROI_CONNECTION_DATAGRAM))
		offer->end = describe_end(params);
	if (params->private_data_length)
		memcpy(offer->private_data + skip, params->private_data, params->private_data_length);
	return ROI_OK;
}

static void make_ready(struct qp *qp, const struct link_offer *offer)
{
	qp->params.access = REMOTE_RIGHTS;
	qp->params.path_mtu = PORT_MTU;
	qp->params.peer_qp_number = ROI_QP_NUMBER_CONNECTED;
	qp->params.rnr_retry = ROI_RNR_FOREVER;
	qp->params.read_depth = (uint8_t)offer->ord;
	qp->params.peer_read_depth = (uint8_t)offer->ird;
	qp_set_state(qp, ROI_QP_RTS);
}

roi_status connection_offer_pkey(struct connection *connection, const struct qp *qp,
				 struct link_offer *offer)
{
	uint16_t pkey_index = qp ? qp->params.pkey_index : 0;

	if (connection->attr.flags & ROI_CONNECTION_DATAGRAM)
		return ROI_OK;
	connection->pkey = port_pkey(connection->nic ? connection->nic : nics, pkey_index);
	if (!connection->pkey)
		return fail(ROI_DENIED, "P_Key index %u holds no key", pkey_index);
	offer->pkey = connection->pkey == PKEY_DEFAULT ? 0 : connection->pkey;
	return ROI_OK;
}

roi_status connection_take_qp(struct connection *connection, const roi_connect_params *params,
			      struct link_offer *offer)
{
	struct qp *qp = params->qp ? roi_driver_get(params->qp) : NULL;
	bool manual = connection->attr.flags & ROI_CONNECTION_MANUAL;

	if (qp)
		connection->nic = qp->nic;

	roi_status status = connection_offer_pkey(connection, qp, offer);

	if (status || !qp || (connection->attr.flags & ROI_CONNECTION_DATAGRAM))
		return status;
	if (qp->attr.type == ROI_QP_UD)
		return fail(ROI_INVALID, "a datagram queue pair cannot be connected");
	qp_lock(qp);
	if (qp->connection.by != CONNECTED_OUT_OF_BAND || qp->progress.link)
		status = fail(ROI_BAD_STATE, "queue pair %#x has had a connection since its last reset",
			      qp->number);
	else if (!manual && qp->state > ROI_QP_INIT && settings()->profile != PROFILE_IWARP)
		status = fail(ROI_BAD_STATE, "queue pair %#x is in %s, not in RESET or INIT",
			      qp->number, qp_state_name(qp->state));
	/* Its listener, which a resuming peer calls, is in zone 0. */
	if (!status && !connection->attr.zone)
		migration_offer(qp, offer);
	if (!status && offer->paths.port)
		status = qpn_take_calls();
	if (!status) {
		connection->qp = qp;
		qp->connection.cm = connection;

		qp->connection.by = manual ? CONNECTED_BY_RDMA_CM : CONNECTED_BY_ADDRESS;
		qp_stop_connecting(qp);
		if (!manual && qp->state != ROI_QP_ERROR)
			make_ready(qp, offer);
	}
	qp_unlock(qp);
	return status;
}
