/* Takes the calls that come to a port, within the limits on handshakes and descriptors. Everything here
 * runs with the control lock held. */
#pragma once

#include "drivers/soft/connect/handshake.h"

struct acceptor;

void acceptors_start(void);

/* As in struct trunk_hooks. */
enum close_reason acceptor_take_channel(uint64_t door, struct link *link);

/* Must claim, reject or put off the request in `handshake->link`. */
typedef void request_handler(void *owner, struct handshake *handshake);

/* Listens on a port, which it takes over on success. */
roi_status acceptor_open(struct link_port *port, roi_zone zone, request_handler *handler, void *owner,
			 struct acceptor **acceptor);
/* Goes on at another port, which listens already, and keeps those who have called. */
void acceptor_move(struct acceptor *acceptor, struct link_port *port);
/* Leaves new callers in the kernel's queue, until acceptor_wake(). */
void acceptor_hold(struct acceptor *acceptor);
void acceptor_wake(struct acceptor *acceptor);
void acceptor_close(struct acceptor *acceptor);
