/* InfiniBand's queue pair states, and the attributes that each change needs and allows. */
#include "base/settings.h"
#include "drivers/soft/connect/connection.h"
#include "drivers/soft/connect/out_of_band.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/datagram/flow.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/lid.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/migration.h"
#include "drivers/soft/transport/qp_connection.h"
#include "drivers/soft/transport/teardown.h"
#include "drivers/soft/transport/transmit.h"

#include <stdlib.h>
#include <string.h>

#define SET(name) ROI_QP_SET_##name

enum {
	PSN_MASK = 0xffffff,
	MAX_TIMER_CODE = 31,
	MAX_RETRIES = 7,
	SMALLEST_MTU = 256,

	REQUESTER = SET(TIMEOUT) | SET(RETRY_COUNT) | SET(RNR_RETRY) | SET(READ_DEPTH),
	RESPONDER = SET(MIN_RNR_TIMER) | SET(PEER_READ_DEPTH),
	CONNECTED = SET(ACCESS) | SET(ROUTE) | SET(PATH_MTU) | SET(PEER_QP_NUMBER) | SET(RECEIVE_PSN) |
		    SET(ALTERNATE_ROUTE) | SET(MIGRATION),
	PLACE = SET(PKEY_INDEX) | SET(PORT),
	GRANTS = SET(ACCESS) | SET(QKEY),
	WHILE_SENDING = SET(CURRENT_STATE) | GRANTS | SET(ALTERNATE_ROUTE) | SET(MIGRATION) |
			SET(MIN_RNR_TIMER),
};

/* InfiniBand, 11.2.4.2. A rule covers every type: what a type has no use for is taken out of it. */
static const struct transition {
	bool legal;
	uint32_t needs, allows;
} transitions[ROI_QP_ERROR + 1][ROI_QP_ERROR + 1] = {
	[ROI_QP_RESET][ROI_QP_INIT] = {true, PLACE | GRANTS, 0},
	[ROI_QP_INIT][ROI_QP_INIT] = {true, 0, PLACE | GRANTS},
	[ROI_QP_INIT][ROI_QP_RTR] = {true,
				     SET(ROUTE) | SET(PATH_MTU) | SET(PEER_QP_NUMBER) |
					     SET(RECEIVE_PSN) | RESPONDER,
				     SET(ALTERNATE_ROUTE) | SET(PKEY_INDEX) | GRANTS},
	[ROI_QP_RTR][ROI_QP_RTS] = {true, SET(SEND_PSN) | REQUESTER, WHILE_SENDING},
	[ROI_QP_RTS][ROI_QP_RTS] = {true, 0, WHILE_SENDING},
	[ROI_QP_RTS][ROI_QP_DRAIN] = {true, 0, SET(NOTIFY_DRAINED)},
	[ROI_QP_DRAIN][ROI_QP_RTS] = {true, 0, WHILE_SENDING},
	[ROI_QP_DRAIN][ROI_QP_DRAIN] = {true, 0,
					PLACE | GRANTS | SET(ROUTE) | REQUESTER | RESPONDER |
						SET(ALTERNATE_ROUTE) | SET(MIGRATION)},
	[ROI_QP_SEND_ERROR][ROI_QP_RTS] = {true, 0, SET(CURRENT_STATE) | GRANTS},
};

static const struct type {
	const char *name;
	uint32_t foreign; /* attributes that it does not have */
	uint32_t idle;	  /* those that it takes and does not need */
} types[] = {
	[ROI_QP_RC] = {"RC", SET(QKEY), 0},
	[ROI_QP_UC] = {"UC", SET(QKEY) | REQUESTER | RESPONDER, 0},
	[ROI_QP_UD] = {"UD", CONNECTED | REQUESTER | RESPONDER, 0},
	[ROI_QP_XRC_SEND] = {"XRC send", SET(QKEY), RESPONDER},
	[ROI_QP_XRC_RECEIVE] = {"XRC receive", SET(QKEY), REQUESTER & ~SET(TIMEOUT)},
	[ROI_QP_DDP] = {"DDP", SET(QKEY), 0},
};

#define MEMBER(name) \
	offsetof(roi_qp_params, name), offsetof(struct qp_params, name), sizeof((roi_qp_params){0}.name)

/* In the order of enum roi_qp_changes. */
static const struct attribute {
	const char *name;
	size_t offset, own_offset, size;
} attributes[] = {
	{"state", 0, 0, 0},
	{"current state", 0, 0, 0},
	{"drain notification", 0, 0, 0},
	{"access flags", MEMBER(access)},
	{"P_Key index", MEMBER(pkey_index)},
	{"port", 0, 0, 0},
	{"Q_Key", MEMBER(qkey)},
	{"address vector", MEMBER(route)},
	{"path MTU", MEMBER(path_mtu)},
	{"timeout", MEMBER(timeout)},
	{"retry count", MEMBER(retry_count)},
	{"RNR retry count", MEMBER(rnr_retry)},
	{"receive PSN", MEMBER(receive_psn)},
	{"read depth (max_rd_atomic)", MEMBER(read_depth)},
	{"alternate path", 0, 0, 0},
	{"minimum RNR timer", MEMBER(min_rnr_timer)},
	{"send PSN", MEMBER(send_psn)},
	{"peer's read depth (max_dest_rd_atomic)", MEMBER(peer_read_depth)},
	{"migration state", MEMBER(migration)},
	{"capacity", 0, 0, 0},
	{"peer's queue pair number", MEMBER(peer_qp_number)},
};

const char *qp_type_name(roi_qp_type type)
{
	return types[type].name;
}

static const char *first_attribute(uint32_t changes)
{
	size_t bit = (size_t)__builtin_ctz(changes);

	return bit < COUNT_OF(attributes) ? attributes[bit].name : "unknown attribute";
}

static roi_status check_transition(const struct qp *qp, roi_qp_state to, uint32_t changes)
{
	const struct type *type = &types[qp->attr.type];
	const char *from_name = qp_state_name(qp->state), *to_name = qp_state_name(to);
	bool always = to == ROI_QP_RESET || (to == ROI_QP_ERROR && qp->state != ROI_QP_RESET);

	if ((size_t)to > ROI_QP_ERROR || !(always || transitions[qp->state][to].legal))
		return fail(ROI_BAD_STATE, "queue pair %#x cannot go from %s to %s", qp->number,
			    from_name, to_name);

	const struct transition *rule = &transitions[qp->state][to];
	uint32_t missing = rule->needs & ~(type->foreign | type->idle) & ~changes;
	uint32_t extra = changes & ~(((rule->needs | rule->allows) & ~type->foreign) | SET(STATE) |
				     SET(CAPACITY));

	/* An iWARP device has few of these attributes. */
	if (missing && settings()->profile != PROFILE_IWARP)
		return fail(ROI_INVALID, "%s queue pair %#x needs the %s to go from %s to %s",
			    type->name, qp->number, first_attribute(missing), from_name, to_name);
	if (extra)
		return fail(ROI_INVALID,
			    "%s queue pair %#x cannot take the %s when it goes from %s to %s",
			    type->name, qp->number, first_attribute(extra), from_name, to_name);
	return ROI_OK;
}

static roi_status check_limits(const roi_qp_params *params, uint32_t changes)
{
	const struct {
		uint32_t change, value, most;
	} limits[] = {
		{SET(TIMEOUT), params->timeout, MAX_TIMER_CODE},
		{SET(MIN_RNR_TIMER), params->min_rnr_timer, MAX_TIMER_CODE},
		{SET(RETRY_COUNT), params->retry_count, MAX_RETRIES},
		{SET(RNR_RETRY), params->rnr_retry, MAX_RETRIES},
		{SET(READ_DEPTH), params->read_depth, MAX_READ_DEPTH},
		{SET(PEER_READ_DEPTH), params->peer_read_depth, MAX_READ_DEPTH},
		{SET(PATH_MTU), params->path_mtu, PORT_MTU},
		{SET(MIGRATION), params->migration, ROI_MIGRATION_ARMED},
		{SET(PEER_QP_NUMBER), params->peer_qp_number, QP_NUMBER_MASK},
		{SET(CAPACITY), MAX(params->send_requests, params->receive_requests),
		 MAX_QUEUE_REQUESTS},
	};

	for (size_t i = 0; i < COUNT_OF(limits); i++)
		if ((changes & limits[i].change) && limits[i].value > limits[i].most)
			return fail(ROI_LIMIT, "the %s is %u, and can be at most %u",
				    first_attribute(limits[i].change), limits[i].value, limits[i].most);
	return ROI_OK;
}

static roi_status check_values(const struct qp *qp, const roi_qp_params *params, uint32_t changes)
{
	union address source;

	if ((changes & SET(CURRENT_STATE)) && params->current_state != qp->state)
		return fail(ROI_BAD_STATE, "queue pair %#x is in %s, not in %s", qp->number,
			    qp_state_name(qp->state), qp_state_name(params->current_state));
	if ((changes & SET(PATH_MTU)) &&
	    (params->path_mtu < SMALLEST_MTU || (params->path_mtu & (params->path_mtu - 1))))
		return fail(ROI_INVALID, "the path MTU is %u, not a power of two from 256",
			    params->path_mtu);
	if ((changes & SET(PKEY_INDEX)) && !port_pkey(qp->nic, params->pkey_index))
		return fail(ROI_INVALID, "P_Key index %u holds no key", params->pkey_index);
	if ((changes & SET(ROUTE)) &&
	    !port_source(qp->nic, params->route.source_gid_index, &source, NULL))
		return fail(ROI_INVALID, "GID index %u holds no address",
			    params->route.source_gid_index);
	if ((changes & (SET(ALTERNATE_ROUTE) | SET(MIGRATION))) && settings()->profile == PROFILE_IWARP)
		return fail(ROI_NOT_SUPPORTED, "the iwarp profile has no alternate paths");
	if ((changes & SET(ALTERNATE_ROUTE)) &&
	    !port_source(qp->nic, params->alternate_route.source_gid_index, &source, NULL))
		return fail(ROI_INVALID, "the alternate path's GID index %u holds no address",
			    params->alternate_route.source_gid_index);
	return check_limits(params, changes);
}

static roi_status resize(struct qp *qp, const roi_qp_params *params)
{
	uint32_t old_sends = qp->sq.ring.capacity;
	roi_status status = ring_resize(&qp->sq.ring, params->send_requests);

	for (uint32_t i = 0; !status && i < qp->receive_queue_count; i++)
		status = ring_resize(qp_receives(qp, i), params->receive_requests);
	if (status && qp->sq.ring.capacity != old_sends)
		ring_resize(&qp->sq.ring, old_sends);
	return status;
}

static void copy_attributes(struct qp *qp, const roi_qp_params *params, uint32_t changes)
{
	roi_migration migration = qp->params.migration;

	for (size_t bit = 0; bit < COUNT_OF(attributes); bit++)
		if (changes >> bit & 1)
			memcpy((char *)&qp->params + attributes[bit].own_offset,
			       (const char *)params + attributes[bit].offset, attributes[bit].size);
	if (changes & SET(ALTERNATE_ROUTE))
		qp->params.alternate->route = params->alternate_route;
	qp->params.send_psn &= PSN_MASK;
	qp->params.receive_psn &= PSN_MASK;
	if (changes & SET(ACCESS))
		region_cache_clear(&qp->regions);
	if (changes & SET(MIGRATION))
		migration_change(qp, migration);
	else if (changes & SET(ALTERNATE_ROUTE))
		migration_arm(qp);
}

void qp_reset(struct qp *qp)
{
	struct qp_connection *connection = &qp->connection;

	transmit_deferred(qp);
	/* In the error state already, it gives no completion or event on the way. */
	qp_set_state(qp, ROI_QP_ERROR);
	qp_shut_down(qp);
	connection_release_qp(qp);
	if (qp->attr.type == ROI_QP_UD) {
		flow_forget(qp);
		pending_drop(qp);
	}
	send_queue_drop_all(&qp->sq);
	receive_stop_waiting(qp);
	receive_drop_all(qp);
	qp_set_state(qp, ROI_QP_RESET);
	qp_set_link_state(qp, QP_LINK_UNWANTED);
	qp_stop_connecting(qp);
	qp_clear_outbound(qp);
	free(qp->params.alternate);
	qp->params = (struct qp_params){0};
	qp_forget_failure(qp);
	qp->overflowed = qp->receive_failed = false;
	qp->announced = connection->path_answers = connection->has_met_peer = false;
	connection->tried_ahead = 0;
	connection->was_overdue = connection->is_cut_off = false;
	connection->by = CONNECTED_OUT_OF_BAND;
}

static void start_draining(struct qp *qp, bool notify)
{
	/* One that the peer turned down, and that waits to be replayed, has started too. */
	bool awaits_replay =
		(qp->out.state == REQUESTER_RNR_WAIT || qp->out.state == REQUESTER_REPLAYING) &&
		qp_is_reliable(qp) && qp->sq.sent != qp->sq.ring.end;
	bool has_started = qp->out.offset || qp->out.immediate_is_next || awaits_replay;

	qp->sq.drain_end = qp->sq.sent + has_started;
	qp->params.draining = true;
	qp->params.notify_drained = notify;
}

static void enter(struct qp *qp, roi_qp_state to, const roi_qp_params *params, uint32_t changes)
{
	if (to == ROI_QP_RESET) {
		qp_reset(qp);
	} else if (to == ROI_QP_ERROR) {
		qp_shut_down(qp);
	} else {
		if (to == ROI_QP_DRAIN && qp->state == ROI_QP_RTS) {
			transmit_deferred(qp);
			start_draining(qp, (changes & SET(NOTIFY_DRAINED)) && params->notify_drained);
		}
		qp->params.draining &= to == ROI_QP_DRAIN;
		qp_set_state(qp, to);
	}
}

static bool names_peer_by_hand(const struct qp *qp, const roi_qp_params *params, uint32_t changes)
{
	return (changes & SET(PEER_QP_NUMBER)) && params->peer_qp_number != ROI_QP_NUMBER_CONNECTED &&
	       qp->connection.by == CONNECTED_OUT_OF_BAND;
}

static roi_status resolve_lids(const struct qp *qp, roi_qp_params *params, uint32_t changes)
{
	roi_status status = changes & SET(ROUTE) ? lid_resolve(qp->nic, &params->route) : ROI_OK;

	return !status && (changes & SET(ALTERNATE_ROUTE))
		       ? lid_resolve(qp->nic, &params->alternate_route)
		       : status;
}

static roi_status apply(struct qp *qp, roi_qp_params *params, uint32_t changes)
{
	roi_qp_state to = changes & SET(STATE) ? params->state : qp->state;

	/* On iWARP a disconnect asks for this whatever the state. */
	if (settings()->profile == PROFILE_IWARP && to == ROI_QP_DRAIN && qp->state != ROI_QP_RTS)
		return ROI_OK;

	roi_status status = changes == SET(CAPACITY) ? ROI_OK : check_transition(qp, to, changes);

	if (status || (status = check_values(qp, params, changes)) ||
	    (status = resolve_lids(qp, params, changes)))
		return status;
	if (names_peer_by_hand(qp, params, changes) && (status = qpn_take_calls()))
		return status;
	if ((changes & (SET(ALTERNATE_ROUTE) | SET(MIGRATION))) && !qp->params.alternate &&
	    !(qp->params.alternate = calloc(1, sizeof(struct migration))))
		return fail(ROI_NO_RESOURCES, "no memory for an alternate path");
	if ((changes & SET(CAPACITY)) && (status = resize(qp, params)))
		return status;
	copy_attributes(qp, params, changes);
	if (changes & SET(STATE))
		enter(qp, to, params, changes);
	qp_limit_silence(qp);
	return ROI_OK;
}

roi_status qp_modify(roi_qp *handle, const roi_qp_params *params, uint32_t changes)
{
	struct qp *qp = roi_driver_get(handle);

	control_lock();
	qp_lock(qp);

	roi_qp_params wanted = *params;
	roi_status status = apply(qp, &wanted, changes);
	bool was_reset = !status && (changes & SET(STATE)) && qp->state == ROI_QP_RESET;

	qp_unlock(qp);
	/* What the old state kept back can move now. A datagram may go to its own sender. */
	progress_lock(&qp->progress);
	if (qp->params.draining)
		send_queue_retire(qp);
	progress_move(&qp->progress);
	progress_rearm(&qp->progress);
	progress_unlock(&qp->progress);
	oob_update(qp);
	if (was_reset)
		qp_purge_completions(qp);
	control_unlock();
	return status;
}

roi_status qp_query(roi_qp *handle, roi_qp_params *params)
{
	struct qp *qp = roi_driver_get(handle);

	qp_lock(qp);
	*params = ROI_STRUCT(roi_qp_params, .notify_drained = qp->params.notify_drained,
			     .draining = qp->params.draining);
	for (const struct attribute *each = attributes; each < attributes + COUNT_OF(attributes);
	     each++)
		memcpy((char *)params + each->offset, (const char *)&qp->params + each->own_offset,
		       each->size);
	if (qp->params.alternate)
		params->alternate_route = qp->params.alternate->route;
	params->state = params->current_state = qp->receive_failed ? ROI_QP_ERROR : qp->state;
	params->send_requests = qp->sq.ring.capacity;
	params->receive_requests = qp->receive_queue_count ? qp->receives.capacity : 0;
	qp_unlock(qp);
	return ROI_OK;
}
