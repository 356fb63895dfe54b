/* Flows: the datagrams of all queue pairs to and from one listener of another process. Each has a
 * channel or, over SCTP, a session. */
#pragma once

#include "drivers/soft/connect/out_of_band.h"
#include "wire/datagram.h"

struct flow;

enum flow_result {
	FLOW_TAKEN,
	FLOW_AWAITS_POLICY,
	FLOW_LATER, /* it has no room */
	FLOW_LOST,  /* drop the datagram */
};

void flows_start(void);

/* Datagram queue pairs come and go; the flows end with the last. With the control lock held. */
void flows_add_user(void);
void flows_remove_user(void);
void flows_each(void (*visit)(struct progress_source *source));
void flow_take_request(struct handshake *handshake, const struct dial_message *message);

/* The rest are called with the sending queue pair's lock held. */

/* Gives a datagram to the flow for `to`, dialling if need be. `qp->datagram->flow` remembers
 * which. */
enum flow_result flow_send(struct qp *qp, const struct destination *to, const struct datagram *datagram,
			   const uint8_t *payload);

/* Sends what `qp->datagram->flow` has been given. */
void flow_flush(struct qp *qp);
void flow_forget(struct qp *qp);

/* Whether the queue pair's last flow is connected to that destination, which is then not this process.
 */
bool flow_leads_to(const struct qp *qp, const struct destination *to);

/* Whether any flow has datagrams that its transport has not taken. With the control lock held. */
bool flows_have_output(void);
