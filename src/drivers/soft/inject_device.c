/* The fault setting's reach over whole devices: its timed rules, and the operations that can fail.
 */
#include "drivers/soft/connect/connection_state.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/inject.h"

static void break_if_linked(struct qp *qp, void *rule)
{
	qp_lock(qp);
	if (qp->progress.link && rule_covers(rule, qp->nic))
		inject_break(qp);
	qp_unlock(qp);
}

static void wake(struct qp *qp, void *unused)
{
	(void)unused;
	progress_wake(&qp->progress);
}

static void put_in_error(struct qp *qp, void *nic)
{
	if (qp->nic != nic)
		return;
	qp_lock(qp);
	if (qp->progress.link)
		progress_set_output(&qp->progress, OUTPUT_BROKEN);
	if (qp->state != ROI_QP_RESET)
		qp_fail_quietly(qp, ROI_WC_FLUSHED);
	qp_unlock(qp);
}

static void run_timed_rule(const struct fault_rule *rule, uint64_t now)
{
	if (now < faults.opened_at + rule->after) {
		actor_wake_by(&faults.actor, faults.opened_at + rule->after);
	} else if (faults.occasions[rule - faults.spec.rules]++) {
		return;
	} else if (rule->kind == INJECT_BREAK) {
		log_fault("every connection%s%.*s breaks", rule->device ? " of " : "",
			  (int)rule->device_length, rule->device ? rule->device : "");
		qpn_each(break_if_linked, (void *)rule);
	} else {
		inject_strike_device(rule);
	}
}

static void follow_device(struct nic *nic, uint64_t now)
{
	struct device_faults *device = faults_of(nic);

	if (device->killed && !device->is_dead) {
		device->is_dead = true;
		port_raise(nic, ROI_DEVICE_FATAL_EVENT);
		qpn_each(put_in_error, nic);
	}
	if (device->has_outage && !device->port_is_down) {
		device->port_is_down = true;
		port_force_down(nic, true);
	}
	if (device->port_is_down && now >= device->outage_end) {
		log_fault("the port of %s comes up", nic->spec.name);
		device->has_outage = false;
		device->port_is_down = false;
		port_force_down(nic, false);
		qpn_each(wake, NULL);
	}
	if (device->port_is_down && device->outage_end != FOR_EVER)
		actor_wake_by(&faults.actor, device->outage_end);
}

static void faults_run(struct actor *actor, uint32_t events)
{
	uint64_t now = clock_now();

	(void)actor, (void)events;
	control_lock();
	EACH_RULE(rule)
		if (rule->after)
			run_timed_rule(rule, now);
	EACH_NIC(nic)
		follow_device(nic, now);
	control_unlock();
}

roi_status inject_start_timers(void)
{
	static const struct actor_ops ops = {.run = faults_run};

	control_lock();

	roi_status status = control_need_loop();

	if (!status && !faults.opened_at) {
		faults.opened_at = clock_now();
		actor_init(&faults.actor, &ops, control_loop());
		actor_kick(&faults.actor);
	}
	control_unlock();
	return status;
}

static roi_driver_ops real;

static const struct nic *nic_of_qp(const roi_qp *handle)
{
	return ((const struct qp *)roi_driver_get(handle))->nic;
}

static const struct nic *nic_of_cq(const roi_cq *handle)
{
	return ((const struct cq *)roi_driver_get(handle))->nic;
}

static const struct nic *nic_of_srq(const roi_srq *handle)
{
	return roi_driver_get(((const struct srq *)roi_driver_get(handle))->pd);
}

static const struct nic *nic_of_connection(const roi_connection *handle, const roi_qp *qp)
{
	return qp ? nic_of_qp(qp) : ((const struct connection *)roi_driver_get(handle))->nic;
}

#define FAILABLE(op, verb, nic, parameters, ...)               \
	static roi_status failable_##op parameters             \
	{                                                      \
		roi_status status = inject_verb(nic, verb);    \
                                                               \
		return status ? status : real.op(__VA_ARGS__); \
	}

#define FAILABLE_POST(op, verb, nic, queue_type, request_type)                                   \
	static roi_status failable_##op(queue_type queue, request_type requests, uint32_t count, \
					uint32_t *posted)                                        \
	{                                                                                        \
		roi_status status = inject_verb(nic, verb);                                      \
                                                                                                 \
		*posted = 0;                                                                     \
		return status ? status : real.op(queue, requests, count, posted);                \
	}

/* clang-format off */
FAILABLE(device_open, VERB_OPEN_DEVICE, data, (roi_device *device, void *data), device, data)
FAILABLE(pd_create, VERB_ALLOC_PD, roi_driver_get(device),
	 (roi_pd *pd, roi_device *device), pd, device)
FAILABLE(mr_register, VERB_REG_MR, roi_driver_get(pd),
	 (roi_mr *mr, roi_pd *pd, const roi_driver_region *region, roi_driver_keys *keys),
	 mr, pd, region, keys)
FAILABLE(mw_create, VERB_ALLOC_MW, roi_driver_get(pd),
	 (roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key), mw, pd, type, key)
FAILABLE(cq_create, VERB_CREATE_CQ, roi_driver_get(device),
	 (roi_cq *cq, roi_device *device, const roi_cq_attr *attr), cq, device, attr)
FAILABLE(cq_arm, VERB_REQ_NOTIFY_CQ, nic_of_cq(cq),
	 (roi_cq *cq, bool solicited_only), cq, solicited_only)
FAILABLE(qp_create, VERB_CREATE_QP, roi_driver_get(device),
	 (roi_qp *const *qps, uint32_t count, roi_device *device, roi_pd *pd, const roi_qp_attr *attr,
	  uint32_t *number),
	 qps, count, device, pd, attr, number)
FAILABLE(qp_modify, VERB_MODIFY_QP, nic_of_qp(qp),
	 (roi_qp *qp, const roi_qp_params *params, uint32_t changes), qp, params, changes)
FAILABLE(srq_create, VERB_CREATE_SRQ, roi_driver_get(pd),
	 (roi_srq *srq, roi_pd *pd, const roi_srq_attr *attr), srq, pd, attr)
FAILABLE(ah_create, VERB_CREATE_AH, roi_driver_get(pd),
	 (roi_ah *ah, roi_pd *pd, const roi_route *route), ah, pd, route)
FAILABLE(multicast_attach, VERB_ATTACH_MCAST, nic_of_qp(qp),
	 (roi_qp *qp, const roi_gid *group), qp, group)
FAILABLE(connection_bind, VERB_BIND_ADDR, nic_of_connection(connection, NULL),
	 (roi_connection *connection, const struct sockaddr *address), connection, address)
FAILABLE(connection_listen, VERB_LISTEN, nic_of_connection(connection, NULL),
	 (roi_connection *connection, uint32_t backlog), connection, backlog)
FAILABLE(connection_dial, VERB_CONNECT, nic_of_connection(connection, params->qp),
	 (roi_connection *connection, const struct sockaddr *address, const roi_connect_params *params),
	 connection, address, params)
FAILABLE(connection_accept, VERB_ACCEPT, nic_of_connection(request, params->qp),
	 (roi_connection *request, const roi_connect_params *params), request, params)
FAILABLE_POST(post_send, VERB_POST_SEND, nic_of_qp(queue), roi_qp *, const roi_send *)
FAILABLE_POST(post_receive, VERB_POST_RECV, nic_of_qp(queue), roi_qp *, const roi_receive *)
FAILABLE_POST(srq_post, VERB_POST_SRQ_RECV, nic_of_srq(queue), roi_srq *, const roi_receive *)

void inject_into_ops(roi_driver_ops *ops)
/* clang-format on */
{
	real = *ops;
	ops->device_open = failable_device_open;
	ops->pd_create = failable_pd_create;
	ops->mr_register = failable_mr_register;
	ops->mw_create = failable_mw_create;
	ops->cq_create = failable_cq_create;
	ops->cq_arm = failable_cq_arm;
	ops->qp_create = failable_qp_create;
	ops->qp_modify = failable_qp_modify;
	ops->srq_create = failable_srq_create;
	ops->ah_create = failable_ah_create;
	ops->multicast_attach = failable_multicast_attach;
	ops->connection_bind = failable_connection_bind;
	ops->connection_listen = failable_connection_listen;
	ops->connection_dial = failable_connection_dial;
	ops->connection_accept = failable_connection_accept;
	ops->post_send = failable_post_send;
	ops->post_receive = failable_post_receive;
	ops->srq_post = failable_srq_post;
}
