/* Ports that we choose are claimed in aligned blocks, so that thousands cost few descriptors. A process
 * takes no block larger than what it has in use. */
#pragma once

#include "drivers/soft/connect/own_port.h"

void port_blocks_start(void);

/* Gives the port a number from a block. */
roi_status port_block_choose(struct own_port *port);
/* With `is_unfit`, that number is not chosen again. */
void port_block_leave(struct own_port *port, bool is_unfit);

/* These two are for a port that is claimed by its own names. The caller releases `mark`. */
void port_block_mark(struct port_registry *registry, struct port_names *mark);
void port_blocks_yield(struct port_registry *registry);

/* Has the kernel judge the port's address. `given` is its number, or 0. */
roi_status port_check_address(const struct own_port *port, uint16_t given);
roi_status port_fail_to_bind(const struct own_port *port, int error);
