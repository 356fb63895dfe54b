/* Datagram peers: one connection to each process, which all datagram queue pairs share. */
#pragma once

#include "drivers/soft/connect/out_of_band.h"
#include "wire/datagram.h"

struct peer;

enum peer_result {
	PEER_TAKEN,
	PEER_CONNECTING,
	PEER_AWAITS_POLICY,
	PEER_LATER, /* it has no room */
	PEER_LOST,  /* drop the datagram */
};

void peers_start(void);

/* Datagram queue pairs come and go; the connections close with the last. With the control lock held. */
void peers_add_user(void);
void peers_remove_user(void);
void peers_each(void (*visit)(struct progress_source *source));
void peer_take_request(struct handshake *handshake, const struct dial_message *message);

/* The rest are called with the sending queue pair's lock held. */

/* Gives a datagram to the connection for `to`, dialling if need be. `qp->datagram->peer` remembers
 * which. */
enum peer_result peer_send(struct qp *qp, const struct destination *to, const struct datagram *datagram,
			   const uint8_t *payload);

/* Sends what `qp->datagram->peer` has been given. */
void peer_flush(struct qp *qp);
void peer_forget(struct qp *qp);

/* Whether any connection has datagrams that its transport has not taken. With the control lock held. */
bool peers_have_output(void);
