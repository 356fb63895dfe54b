/* The table of trunks, their lanes, and the listeners that each is known to lead to. With the control
 * lock held, and no other. */
#pragma once

#include "drivers/soft/trunk/lane.h"
#include "drivers/soft/trunk/trunk.h"

enum { MAX_TRUNKS = 16384, MAX_LANES = 1024 /* of one trunk */ };

struct trunk {
	struct list node, lanes, routes;
	roi_zone zone;
	union address local, peer;    /* of its first carrier */
	char identity[CAUSE_SIZE];    /* that TLS proved, or empty */
	struct lane_terms own, peers; /* of the first hellos */
	bool is_maker;
	uint32_t lane_count, lanes_made;
	uint64_t grows_at; /* adding a lane has failed, and is not tried until then */
};

/* A listener that was dialled, and found to be in a trunk's process. A peer is not asked which ports it
 * has, since it could then take another's traffic. */
struct route {
	struct route *next;
	struct list in_trunk;
	struct trunk *trunk;
	roi_zone zone;
	union address local, peer; /* as they were dialled */
	uint64_t door;
};

extern const struct trunk_hooks *trunk_hooks;

/* Terms for a new trunk, with a name and a secret of their own. */
struct lane_terms trunk_propose(enum lane_word word, roi_zone zone, bool may_listen);
void trunk_withdraw(const struct lane_terms *proposal);

/* From a first carrier, whose peer has given its terms. It takes over the proposal. NULL if there is no
 * room. The trunk goes with its last lane, or with trunk_drop_if_bare(). */
struct trunk *trunk_create(const struct link *carrier, roi_zone zone, const struct lane_terms *own,
			   bool is_maker);
void trunk_drop_if_bare(struct trunk *trunk);

/* Each gives NULL if there is none. The last two look only among those with the carrier's ends. */
struct trunk *trunk_named(uint64_t name);
struct trunk *trunk_twin_by_answer(const struct link *carrier, roi_zone zone);
struct trunk *trunk_twin_by_token(const struct link *carrier, roi_zone zone, uint64_t token);

/* The answer to a first call from the trunk's peer. */
struct lane_terms trunk_describe_to_twin(const struct trunk *trunk, uint64_t door);

/* Whether the carrier's peer has shown the trunk's secret, and under TLS the same identity. */
bool trunk_is_proven(const struct trunk *trunk, const struct link *carrier);
bool trunk_is_to_self(const struct trunk *trunk);

/* In LANE_JOINING. Its maker gives the address that it `dialled`, and the other end NULL. */
struct lane *trunk_add_lane(struct trunk *trunk, const struct lane_terms *terms,
			    const union address *dialled);

/* The oldest for NULL, and NULL after the newest. */
const struct trunk *trunk_after(const struct trunk *trunk);

struct lane *trunk_find_lane(const struct trunk *trunk, uint32_t id);

/* For a call about a lane. */
struct link_offer lane_offer(const struct lane *lane, enum lane_word word);
struct link_place lane_place(const struct lane *lane, const union address *local,
			     const union address *peer);

/* For a new channel, adding one if that is called for. NULL if the trunk has none that will do. */
struct lane *trunk_choose_lane(const struct route *route, const struct link_place *place,
			       uint8_t flags);

const struct route *route_look_up(const struct link_place *place, const union address *peer);

/* In place of any other to that listener. False if out of memory. */
bool route_add(const struct link_place *place, const union address *peer, struct trunk *trunk,
	       uint64_t door);
void route_forget(const struct link_place *place, const union address *peer, uint64_t door);
