/* InfiniBand's addresses, under the ib profile. A port's LID comes from its main address (base/gid.h),
 * and a peer's address from its LID and this host's subnets. Nothing is asked or sent. */
#pragma once

#include "drivers/soft/device/port.h"

bool lids_are_used(void);

/* 0 under another profile, or if the port has no address. */
uint16_t lid_of_port(const struct nic *nic);

/* Gives a route that has only a LID its GID. Any other loses its LID. */
roi_status lid_resolve(const struct nic *nic, roi_route *route);

/* Whether the LID stands for this address in the subnet of some port. */
bool lid_stands_for(uint16_t lid, const union address *address);
