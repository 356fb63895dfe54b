#include "drivers/soft/queues/qp.h"

const struct connection_ops *tell_cm;

#define ENDS (TO(ROI_QP_RESET) | TO(ROI_QP_ERROR))

/* Looser than what a program may ask for (qp_modify.c), since a connection goes straight to RTS. */
static const struct state qp_states[] = {
	[ROI_QP_RESET] = {"RESET", ENDS | TO(ROI_QP_INIT) | TO(ROI_QP_RTS)},
	[ROI_QP_INIT] = {"INIT", ENDS | TO(ROI_QP_RTR) | TO(ROI_QP_RTS)},
	[ROI_QP_RTR] = {"RTR", ENDS | TO(ROI_QP_RTS)},
	[ROI_QP_RTS] = {"RTS", ENDS | TO(ROI_QP_DRAIN) | TO(ROI_QP_SEND_ERROR)},
	[ROI_QP_DRAIN] = {"SQD", ENDS | TO(ROI_QP_RTS) | TO(ROI_QP_SEND_ERROR)},
	[ROI_QP_SEND_ERROR] = {"SQE", ENDS | TO(ROI_QP_RTS)},
	[ROI_QP_ERROR] = {"ERROR", TO(ROI_QP_RESET)},
};

/* The end of a link leads from any of these to the first, and the peer may say RNR at any time. */
#define ANY_TIME (TO(REQUESTER_SENDING) | TO(REQUESTER_TOLD_RNR) | TO(REQUESTER_INTERRUPTED))

static const struct state requester_states[] = {
	[REQUESTER_SENDING] = {"sending", ANY_TIME | TO(REQUESTER_REPLAYING)},
	[REQUESTER_TOLD_RNR] = {"RNR", ANY_TIME | TO(REQUESTER_REWINDING) | TO(REQUESTER_RNR_WAIT)},
	[REQUESTER_REWINDING] = {"rewinding", ANY_TIME | TO(REQUESTER_REPLAYING)},
	[REQUESTER_RNR_WAIT] = {"RNR wait", ANY_TIME | TO(REQUESTER_REPLAYING)},
	[REQUESTER_REPLAYING] = {"replaying", ANY_TIME},
	[REQUESTER_INTERRUPTED] = {"interrupted", TO(REQUESTER_SENDING)},
};

static const struct state resumptions[] = {
	[RESUMED] = {"resumed", TO(RESUME_ANSWER_DUE) | TO(RESUME_DUE)},
	[RESUME_ANSWER_DUE] = {"answer due", TO(RESUMED) | TO(RESUME_DUE)},
	[RESUME_DUE] = {"due", TO(RESUME_ANSWER_DUE) | TO(RESUME_AWAITED)},
	[RESUME_AWAITED] = {"awaited", TO(RESUMED) | TO(RESUME_DUE)},
};

#define READY_OR_TERMINATING (TO(RESPONDER_READY) | TO(RESPONDER_TERMINATING))

static const struct state responder_states[] = {
	[RESPONDER_READY] = {"ready", TO(RESPONDER_PAUSED) | TO(RESPONDER_RNR_DUE) |
					      TO(RESPONDER_DROPPING) | TO(RESPONDER_TERMINATING)},
	[RESPONDER_PAUSED] = {"paused", TO(RESPONDER_READY)},
	[RESPONDER_RNR_DUE] = {"RNR due", READY_OR_TERMINATING | TO(RESPONDER_RNR)},
	[RESPONDER_RNR] = {"RNR", READY_OR_TERMINATING | TO(RESPONDER_AWAITING_REPLAY)},
	[RESPONDER_AWAITING_REPLAY] = {"awaiting replay", READY_OR_TERMINATING},
	[RESPONDER_DROPPING] = {"dropping", TO(RESPONDER_READY)},
	[RESPONDER_TERMINATING] = {"terminating", TO(RESPONDER_READY)},
};

#define UNWANTED_OR_SPENT (TO(QP_LINK_UNWANTED) | TO(QP_LINK_SPENT))

static const struct state link_states[] = {
	[QP_LINK_UNWANTED] = {"unwanted", TO(QP_LINK_DIALLING) | TO(QP_LINK_AWAITING_POLICY) |
						  TO(QP_LINK_CONNECTED) | TO(QP_LINK_SPENT)},
	[QP_LINK_DIALLING] = {"dialling",
			      UNWANTED_OR_SPENT | TO(QP_LINK_AWAITING_POLICY) | TO(QP_LINK_CONNECTED)},
	[QP_LINK_AWAITING_POLICY] = {"awaiting the policy", UNWANTED_OR_SPENT | TO(QP_LINK_CONNECTED)},
	[QP_LINK_CONNECTED] = {"connected", UNWANTED_OR_SPENT},
	[QP_LINK_SPENT] = {"spent", TO(QP_LINK_UNWANTED)},
};

void qp_lock(struct qp *qp)
{
	progress_lock(&qp->progress);
	assert(!qp->progress.has_failure);
	if (qp->attr.type == ROI_QP_UD)
		lock_take(qp->datagram_lock);
}

void qp_unlock(struct qp *qp)
{
	if (qp->attr.type == ROI_QP_UD)
		lock_release(qp->datagram_lock);
	progress_rearm(&qp->progress);
	progress_unlock(&qp->progress);
}

const char *qp_state_name(roi_qp_state state)
{
	return (size_t)state < COUNT_OF(qp_states) ? qp_states[state].name : "unknown";
}

static void change(const struct qp *qp, const struct state *machine, const char *what, unsigned from,
		   unsigned to)
{
	assert(progress_is_mine(&qp->progress));
	state_change(machine, what, qp->number, from, to);
}

void qp_set_state(struct qp *qp, roi_qp_state to)
{
	change(qp, qp_states, "queue pair", qp->state, to);
	qp->state = to;
}

void qp_set_requester(struct qp *qp, enum requester_state to)
{
	change(qp, requester_states, "requester of", qp->out.state, to);
	qp->out.state = to;
}

void qp_set_responder(struct qp *qp, enum responder_state to)
{
	change(qp, responder_states, "responder of", qp->in.state, to);
	qp->in.state = to;
}

void qp_set_resumption(struct qp *qp, enum resumption to)
{
	change(qp, resumptions, "resumption of", qp->in.resumption, to);
	qp->in.resumption = (uint8_t)to;
}

void qp_set_link_state(struct qp *qp, enum link_state to)
{
	if (qp->connection.state == QP_LINK_SPENT && qp->state != ROI_QP_RESET)
		return;
	change(qp, link_states, "link of", qp->connection.state, to);
	qp->connection.state = to;
}

void qp_clear_outbound(struct qp *qp)
{
	qp_set_requester(qp, REQUESTER_SENDING);
	qp->out = (struct outbound){0};
}

void qp_clear_inbound(struct qp *qp)
{
	qp_set_responder(qp, RESPONDER_READY);
	memset(&qp->in, 0, offsetof(struct inbound, receive_posted));
}
