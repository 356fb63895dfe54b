/* Ports of roi's own, in each port space. Abstract Unix names make them unique in a network namespace,
 * and the kernel frees those when the process ends. A name is only ever tested for being there, so
 * nothing here waits for another process. docs/wire.md lists the names.
 *
 * They go with trunks. Otherwise a connection's port is the link's own: TCP's on iWARP, and SCTP's. */
#pragma once

#include "drivers/soft/connect/port_names.h"
#include "wire/port_query.h"

struct own_port {
	struct link_place place; /* with the port that was bound */
	uint8_t space;
	struct port_block *block; /* while it is held on every address, since we chose it */
	struct port_names claim, mark, directions;
};

/* Forgets a parent's. All are called with the control lock held. */
void own_ports_start(void);

/* Of a connection with these flags. */
uint8_t own_port_space(uint32_t flags);

/* With port 0, it chooses one, and but for a process with hundreds, one whose TCP port is free too. */
roi_status own_port_bind(const struct link_place *place, uint8_t space, struct own_port **port);
void own_port_close(struct own_port *port);

/* Holds the port as a listener must: on its own address, and shared with no newcomer. */
roi_status own_port_prepare_to_listen(struct own_port *port);

/* Tells this host at which TCP port the listener takes calls, in place of what it said before. */
roi_status own_port_publish(struct own_port *port, uint16_t tcp_port);
void own_port_withdraw(struct own_port *port);

/* The TCP port of this host's listener for an address and port, or 0 if there is none. */
uint16_t own_port_look_up(roi_zone zone, uint8_t space, const union address *address);
