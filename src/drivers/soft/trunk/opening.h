/* A channel's start-up: OPEN, ACCEPT and ESTABLISHED, as InfiniBand's REQ, REP and RTU. */
#pragma once

#include "drivers/soft/trunk/lane.h"

/* What only start-up needs. The control lock guards it, but for `node` and `door` of a newcomer. */
struct opening {
	struct channel *channel;
	struct link_offer offer; /* this end's */
	struct link_notes notes;
	bool is_opener;
	struct list node; /* among its call's waiters, or its lane's newcomers */
	uint64_t door;

	/* The opener's. */
	struct link_place place;
	union address peer;
	uint64_t patience, pause, retry_at;
	unsigned tries, twins;
	bool calls_alone;	 /* the peer may not be roi, so the Request is this channel's own */
	bool wants_new_trunk;	 /* the one that it was led to cannot take it */
	bool has_failed;	 /* as the link's `failure` says */
	struct first_call *call; /* that it waits for */
	struct link *standard;	 /* the connection that takes its place */
};

/* The link's `handshake` and `answer`. */
enum link_step opening_step(struct link **link);
void opening_answer(struct link *link, const struct link_offer *offer, bool accept);
void opening_free(struct channel *channel);

/* Gives listeners the channels that the peer has opened. With the control lock held, and no other. */
void opening_admit_newcomers(struct lane *lane);

/* The rest are called with the lane's lock held. */

/* Sends this end's last word of start-up, if that is due. */
void opening_establish(struct channel *channel);
void opening_take_open(struct lane *lane, const struct arrival *arrival);
void opening_take_accept(struct channel *channel, const struct arrival *arrival);
enum channel_end opening_take_close(struct channel *channel, const struct arrival *arrival);
