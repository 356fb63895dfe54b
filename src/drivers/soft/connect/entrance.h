/* How callers get to a listener on a port of roi's own. It borrows the TCP and UDP ports of that number
 * while nobody else wants them. Without the first it takes calls at another TCP port, and on the second
 * it tells other hosts which. With the control lock held, but for entrances_guard(). */
#pragma once

#include "drivers/soft/connect/acceptor.h"
#include "drivers/soft/connect/own_port.h"

struct entrance;

void entrances_start(void);

/* Starts to look out for the program's bind() and listen(). It calls the dynamic loader. */
void entrances_guard(void);

/* The entrance keeps `port` and `*acceptor`, which the caller closes after it. */
roi_status entrance_open(struct own_port *port, request_handler *handler, void *owner,
			 struct acceptor **acceptor, struct entrance **entrance);
void entrance_close(struct entrance *entrance);
