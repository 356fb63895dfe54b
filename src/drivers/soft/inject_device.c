/* The fault setting's reach over the whole device: its timed rules, and the operations that can fail.
 */
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/inject.h"

static void break_if_linked(struct qp *qp, void *unused)
{
	(void)unused;
	qp_lock(qp);
	if (qp->progress.link)
		inject_break(qp);
	qp_unlock(qp);
}

static void wake(struct qp *qp, void *unused)
{
	(void)unused;
	progress_wake(&qp->progress);
}

static void put_in_error(struct qp *qp, void *unused)
{
	(void)unused;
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
		log_fault("%s", "every connection breaks");
		qpn_each(break_if_linked, NULL);
	} else {
		inject_strike_device(rule);
	}
}

static void follow_outage(uint64_t now)
{
	if (injected_outage && !faults.port_is_down) {
		faults.port_is_down = true;
		port_force_down(true);
	}
	if (faults.port_is_down && now >= faults.outage_end) {
		log_fault("%s", "the port comes up");
		injected_outage = false;
		faults.port_is_down = false;
		port_force_down(false);
		qpn_each(wake, NULL);
	}
	if (faults.port_is_down && faults.outage_end != FOR_EVER)
		actor_wake_by(&faults.actor, faults.outage_end);
}

static void faults_run(struct actor *actor, uint32_t events)
{
	uint64_t now = clock_now();

	(void)actor, (void)events;
	control_lock();
	EACH_RULE(rule)
	if (rule->after)
		run_timed_rule(rule, now);
	if (faults.killed && !faults.is_dead) {
		faults.is_dead = true;
		port_raise(ROI_DEVICE_FATAL_EVENT);
		qpn_each(put_in_error, NULL);
	}
	follow_outage(now);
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

#define FAILABLE(op, verb, parameters, ...)                    \
	static roi_status failable_##op parameters             \
	{                                                      \
		roi_status status = inject_verb(verb);         \
                                                               \
		return status ? status : real.op(__VA_ARGS__); \
	}

#define FAILABLE_POST(op, verb, queue_type, request_type)                                        \
	static roi_status failable_##op(queue_type queue, request_type requests, uint32_t count, \
					uint32_t *posted)                                        \
	{                                                                                        \
		roi_status status = inject_verb(verb);                                           \
                                                                                                 \
		*posted = 0;                                                                     \
		return status ? status : real.op(queue, requests, count, posted);                \
	}

/* clang-format off */
FAILABLE(device_open, VERB_OPEN_DEVICE, (roi_device *device, void *data), device, data)
FAILABLE(pd_create, VERB_ALLOC_PD, (roi_pd *pd, roi_device *device), pd, device)
FAILABLE(mr_register, VERB_REG_MR,
	 (roi_mr *mr, roi_pd *pd, const roi_driver_region *region, roi_driver_keys *keys),
	 mr, pd, region, keys)
FAILABLE(mw_create, VERB_ALLOC_MW, (roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key),
	 mw, pd, type, key)
FAILABLE(cq_create, VERB_CREATE_CQ, (roi_cq *cq, roi_device *device, const roi_cq_attr *attr),
	 cq, device, attr)
FAILABLE(cq_arm, VERB_REQ_NOTIFY_CQ, (roi_cq *cq, bool solicited_only), cq, solicited_only)
FAILABLE(qp_create, VERB_CREATE_QP,
	 (roi_qp *const *qps, uint32_t count, roi_device *device, roi_pd *pd, const roi_qp_attr *attr,
	  uint32_t *number),
	 qps, count, device, pd, attr, number)
FAILABLE(qp_modify, VERB_MODIFY_QP, (roi_qp *qp, const roi_qp_params *params, uint32_t changes),
	 qp, params, changes)
FAILABLE(srq_create, VERB_CREATE_SRQ, (roi_srq *srq, roi_pd *pd, const roi_srq_attr *attr),
	 srq, pd, attr)
FAILABLE(ah_create, VERB_CREATE_AH, (roi_ah *ah, roi_pd *pd, const roi_route *route), ah, pd, route)
FAILABLE(multicast_attach, VERB_ATTACH_MCAST, (roi_qp *qp, const roi_gid *group), qp, group)
FAILABLE(connection_bind, VERB_BIND_ADDR, (roi_connection *connection, const struct sockaddr *address),
	 connection, address)
FAILABLE(connection_listen, VERB_LISTEN, (roi_connection *connection, uint32_t backlog),
	 connection, backlog)
FAILABLE(connection_dial, VERB_CONNECT,
	 (roi_connection *connection, const struct sockaddr *address, const roi_connect_params *params),
	 connection, address, params)
FAILABLE(connection_accept, VERB_ACCEPT, (roi_connection *request, const roi_connect_params *params),
	 request, params)
FAILABLE_POST(post_send, VERB_POST_SEND, roi_qp *, const roi_send *)
FAILABLE_POST(post_receive, VERB_POST_RECV, roi_qp *, const roi_receive *)
FAILABLE_POST(srq_post, VERB_POST_SRQ_RECV, roi_srq *, const roi_receive *)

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
