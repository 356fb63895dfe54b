#include "drivers/soft/datagram/datagram.h"

#include "base/gid.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/flow.h"
#include "drivers/soft/datagram/multicast.h"
#include "drivers/soft/device/lid.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/transport/qp_connection.h"

#include <stdlib.h>
#include <string.h>

#define RETRY_PAUSE (100 * MICROSECOND)

roi_status address_handle_create(roi_ah *handle, roi_pd *pd, const roi_route *given)
{
	roi_route resolved = *given, *route = &resolved;
	roi_status status = lid_resolve(roi_driver_get(pd), route);
	union address source, destination = address_from_gid(&route->gid, 0);

	if (status)
		return status;
	if (gid_is_multicast(&route->gid) && multicast_check_allowed())
		return ROI_NOT_SUPPORTED;
	if (!port_source(roi_driver_get(pd), route->source_gid_index, &source, NULL))
		return fail(ROI_INVALID, "GID index %u holds no address", route->source_gid_index);
	if (address_is_wildcard(&destination))
		destination = source;
	/* As in IP, what goes to loopback comes from it, though the table may not list it. */
	if (address_is_loopback(&destination) && !address_is_loopback(&source))
		source = destination;

	struct destination *to = malloc(sizeof *to);

	if (!to)
		return fail(ROI_NO_RESOURCES, "no memory for an address handle");
	*to = (struct destination){
		.source = address_gid(&source),
		.gid = address_gid(&destination),
		.source_gid_index = (uint8_t)route->source_gid_index,
		.traffic_class = route->traffic_class,
		.hop_limit = route->hop_limit,
		.is_this_host = port_is_local(&destination),
		.is_multicast = gid_is_multicast(&route->gid),
		.is_by_lid = lids_are_used() && gid_is_zero(&given->gid),
	};
	roi_driver_set(handle, to);
	return ROI_OK;
}

void address_handle_destroy(roi_ah *handle)
{
	free(roi_driver_get(handle));
}

static enum flow_result route(struct qp *qp, const struct destination *to,
			      const struct datagram *datagram, const uint8_t *payload,
			      bool awaits_policy)
{
	if (!to->is_multicast && to->is_this_host && !flow_leads_to(qp, to) &&
	    qpn_is_ours(to->qp_number)) {
		datagram_deliver(
			&(struct delivery){datagram, payload, &to->source, &to->gid, NULL, NULL}, NULL);
		return FLOW_TAKEN;
	}
	if (UNLIKELY(awaits_policy))
		return FLOW_AWAITS_POLICY;
	return to->is_multicast ? multicast_send(qp->nic, to, datagram, payload)
				: flow_send(qp, to, datagram, payload);
}

static bool gather(struct qp *qp, const struct request *request, uint8_t *payload)
{
	struct buffer_list list = request_buffers(qp, request);
	bool readable = buffer_list_read(&list, 0, payload, request->length);
	char cause[CAUSE_SIZE];

	if (!readable) {
		spans_explain(cause, sizeof cause, &list);
		send_queue_halt(qp, ROI_WC_LOCAL_PROTECTION_ERR, cause);
	}
	return readable;
}

/* False if it must be tried again. */
static bool send_one(struct qp *qp, struct request *request)
{
	const struct destination *to = request_destination(&qp->sq, request);
	bool is_inline = request->flags & ROI_SEND_INLINE;
	const uint8_t *payload = is_inline ? (const uint8_t *)request->sge : pending_next(qp);
	/* Before the key is read, which the policy may change. */
	bool awaits_policy = partitions_are_awaited();
	uint8_t *gathered = qp->datagram->outgoing;
	struct datagram datagram = {
		.source_qp = qp->number,
		.target_qp = to->qp_number,
		.qkey = to->qkey,
		.pkey = port_pkey(qp->nic, qp->params.pkey_index),
		.traffic_class = to->traffic_class,
		.hop_limit = to->hop_limit,
		.is_by_lid = to->is_by_lid,
		.has_immediate = request->flags & ROI_SEND_IMMEDIATE,
		.solicited = request->flags & ROI_SEND_SOLICITED,
		.immediate = request->immediate,
		.length = request->length,
	};

	if (UNLIKELY(request->status || request->injection) && inject_fate(qp, request))
		return true;
	if (request->length > PORT_MTU) {
		send_queue_halt(qp, ROI_WC_LOCAL_LENGTH_ERR, "a datagram can have at most 4096 bytes");
		return true;
	}
	if (!payload && !gather(qp, request, gathered))
		return true;

	enum flow_result result = route(qp, to, &datagram, payload ? payload : gathered, awaits_policy);

	if (result == FLOW_AWAITS_POLICY) {
		qp_await_policy(qp);
		pending_copy(qp);
	}
	if (result != FLOW_TAKEN && result != FLOW_LOST)
		return false;
	request->done = true;
	qp->sq.sent++;
	return true;
}

void datagram_transmit(struct qp *qp)
{
	struct request *request;

	while ((request = send_queue_next(qp)) && send_one(qp, request))
		continue;
	flow_flush(qp);
	if (!request)
		pending_drop(qp);

	/* Polls try again too, so that a sender that outruns its peer does not wait for the timer. */
	bool tries_again = request && qp->connection.state != QP_LINK_AWAITING_POLICY;

	progress_set_output(&qp->progress, tries_again ? OUTPUT_BLOCKED : OUTPUT_IDLE);
	if (tries_again) {
		qp_activate(qp);
		actor_wake_by(&qp->progress.actor, clock_now() + RETRY_PAUSE);
	}
	send_queue_retire(qp);
}

static roi_wc_status place(const struct qp *qp, const struct delivery *delivery, uint32_t *flags)
{
	struct key_scope scope;
	struct buffer_list list = receive_buffers(qp, &scope);
	uint32_t length = NETWORK_HEADER + delivery->datagram->length;
	uint8_t *message = qp->datagram->incoming;
	char cause[CAUSE_SIZE];

	if (qp->datagram->has_lid)
		global_route_header_encode(message, delivery->datagram, delivery->source->raw,
					   delivery->destination->raw);
	else if (network_header_encode(message, delivery->datagram, delivery->source->raw,
				       delivery->destination->raw))
		*flags |= ROI_WC_IPV4;
	if (delivery->datagram->length)
		memcpy(message + NETWORK_HEADER, delivery->payload, delivery->datagram->length);
	if (!buffer_list_write(&list, 0, message, length, true))
		return ROI_WC_OK;
	spans_explain(cause, sizeof cause, &list);
	log_error("queue pair %#x: a receive failed: %s", qp->number, cause);
	return ROI_WC_LOCAL_PROTECTION_ERR;
}

/* Why the queue pair takes no such datagram, or NULL. */
static const char *objection(const struct qp *qp, const struct datagram *datagram)
{
	if (inject_has_outage(qp->nic))
		return "the fault setting has taken the port down";
	if (qp->state < ROI_QP_RTR || qp->state == ROI_QP_ERROR || qp->receive_failed)
		return "it is not in a state that receives";
	if (datagram->qkey != qp->params.qkey)
		return "it has another Q_Key";
	if (!port_pkey_matches(datagram->pkey, port_pkey(qp->nic, qp->params.pkey_index)))
		return "it is in another partition";
	return NULL;
}

static void log_drop(const struct datagram *datagram, uint32_t target, const char *cause)
{
	log_debug("dropped a datagram from queue pair %#x to %#x: %s", datagram->source_qp, target,
		  cause);
}

void datagram_deliver_to(struct qp *qp, const struct delivery *delivery)
{
	const struct datagram *datagram = delivery->datagram;
	roi_completion completion = {
		.opcode = ROI_OP_RECEIVE,
		.length = NETWORK_HEADER + datagram->length,
		.flags = ROI_WC_NETWORK_HEADER | (datagram->has_immediate ? ROI_WC_IMMEDIATE : 0) |
			 (datagram->solicited ? ROI_WC_SOLICITED : 0),
		.immediate = datagram->has_immediate ? datagram->immediate : 0,
		.source_qp = datagram->source_qp,
	};

	if (qp->datagram->has_lid) {
		completion.source_lid = gid_lid(delivery->source);
		if (datagram->is_by_lid)
			completion.flags &= ~(uint32_t)ROI_WC_NETWORK_HEADER;
	}
	qp_lock_receiving(qp);

	const char *cause = objection(qp, datagram);

	if (!cause && !qp->in.has_receive && !receive_take(qp, qp->srq, 0, false))
		cause = "it has no receive posted";
	if (cause) {
		qp->counters.dropped++;
		log_drop(datagram, qp->number, cause);
	} else if (completion.length > qp->receive.length) {
		qp->counters.dropped++;
		receive_outgrown(qp, completion.length);
	} else {
		completion.status = place(qp, delivery, &completion.flags);
		if (UNLIKELY(completion.status)) {
			qp->receive_failed = true;
			actor_kick(&qp->progress.actor);
		}
		completion.pkey_index = qp->params.pkey_index;
		qp->counters.messages_received++;
		qp->counters.bytes_received += datagram->length;
		receive_complete(qp, &completion);
		if (delivery->on_queue)
			delivery->on_queue(delivery->context, qp->receive_cq);
	}
	qp_unlock_receiving(qp);
}

/* One flow always goes to the same member of a range. */
static uint32_t member_for(const struct delivery *delivery, uint32_t range_size)
{
	uint32_t hash = delivery->datagram->source_qp;

	for (size_t i = 0; i < sizeof delivery->source->raw; i++)
		hash = (hash ^ delivery->source->raw[i]) * 0x9e3779b1U;
	return (uint32_t)((uint64_t)hash * range_size >> 32);
}

void datagram_deliver(const struct delivery *delivery, struct qp **last)
{
	uint32_t number = delivery->datagram->target_qp;

	if (last && *last && (*last)->number == number &&
	    progress_owner(&(*last)->progress) != OWNER_NONE) {
		datagram_deliver_to(*last, delivery);
		return;
	}

	struct qp *qp = qpn_get(number);
	bool is_range = qp && qp->range_size > 1;

	if (is_range) {
		struct qp *first = qp;

		qp = qpn_get(first->number + member_for(delivery, first->range_size));
		/* The member may have been destroyed, and its number given to a stranger. */
		if (qp && qp->scope.qp_serial - first->scope.qp_serial >= first->range_size) {
			actor_unref(&qp->progress.actor);
			qp = NULL;
		}
		actor_unref(&first->progress.actor);
	}
	if (qp && qp->attr.type == ROI_QP_UD)
		datagram_deliver_to(qp, delivery);
	else
		log_drop(delivery->datagram, number, "no datagram queue pair has that number");
	if (last && qp && qp->attr.type == ROI_QP_UD && !is_range) {
		struct qp *former = *last;

		*last = qp;
		qp = former;
	}
	if (qp)
		actor_unref(&qp->progress.actor);
}
