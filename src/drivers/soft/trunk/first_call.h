/* The call to a listener that no trunk is known to lead to. It finds a new trunk, an old one, or a peer
 * that is not roi. Channels to a listener that is known to be roi's share one. With the control lock
 * held. */
#pragma once

#include "drivers/soft/trunk/opening.h"

void first_calls_start(void);

/* The channel's owner is kicked when the call is over. */
roi_status first_call_join(struct opening *opening);
void first_call_leave(struct opening *opening);

/* It has a port once the peer's host has answered. */
union address first_call_local(const struct first_call *call);

/* What kind of lane the channel needs: enum lane_flags. */
static inline uint8_t lane_flags_for(const struct opening *opening)
{
	return (uint8_t)((opening->offer.paths.port ? LANE_FAILOVER : 0) |
			 (opening->place.wants_own_lane ? LANE_PRIVATE : 0));
}

/* Whether two calls go the same way. The local port does not count. */
static inline bool is_same_call(roi_zone zone, const union address *local, const union address *peer,
				roi_zone other_zone, const union address *other_local,
				const union address *other_peer)
{
	return zone == other_zone && address_equal(peer, other_peer) &&
	       (address_is_wildcard(local) ? address_is_wildcard(other_local)
					   : address_same_host(local, other_local));
}
