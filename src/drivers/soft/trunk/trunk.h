/* Trunks: all that two roi processes keep between them, for one pair of addresses.
 *
 * A trunk has lanes. Each stands on a carrier, which is a TCP connection or a pair of rings, and
 * outlives it: a lost one is replaced. A lane has channels, and each is a link, for one queue pair or
 * connection or for datagrams. docs/wire.md has the protocol. With the control lock held. */
#pragma once

#include "link/link.h"

/* What trunks need of listeners. */
struct trunk_hooks {
	/* Gives a channel that a peer has opened to the listener with this door, or says why not. */
	enum close_reason (*take_channel)(uint64_t door, struct link *link);
	/* A port at which this process takes calls until it is released, or 0. Unless `may_start`, only
	 * if it listens already. */
	uint16_t (*hold_port)(bool may_start);
	void (*release_port)(uint16_t port);
};

void trunks_start(const struct trunk_hooks *hooks);

/* As link_dial(). The link is a channel, and turns into a connection of its own if the peer is not roi.
 */
roi_status channel_dial(const struct link_place *place, const union address *peer,
			const struct link_offer *offer, uint64_t patience_ns, struct link **link);

/* Whether a channel to that listener would need no call. */
bool trunk_leads_to(const struct link_place *place, const union address *peer);

/* Whether a link that was asked for is a channel that this process opened. */
bool channel_is_from_self(const struct link *link);

/* Takes over a carrier that has called a listener, at LINK_STEP_REQUESTED. */
void trunk_take_call(struct link *carrier, roi_zone zone, uint64_t door);

/* Closes the lanes that have no channel. False if there were none. */
bool trunks_trim(void);

/* Sends what lanes hold. True if some is left. */
bool trunks_have_output(void);
