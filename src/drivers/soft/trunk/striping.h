/* When a lane spreads long payloads over further connections, its strands (link/stripe.h), and how the
 * two ends agree on them. With the lane's lock held, unless it says otherwise. */
#pragma once

#include "drivers/soft/device/width.h"
#include "link/stripe.h"

struct lane;

/* It lasts as long as the carrier. */
struct striping {
	struct width width;   /* that this end wants */
	unsigned told, peers; /* what it has said that it wants, and what the peer has */
	uint64_t announced;   /* the strands that the maker has said that it has */
	unsigned unretired;   /* strands added, less the peer's requests to close them */
	bool is_retiring;     /* the maker has asked to close them */
	bool wants_calls;
};

/* The carrier `was_backlogged`. */
void striping_note_backlog(struct lane *lane);

/* CONTROL_WIDTH or CONTROL_RETIRE has come. */
void striping_take_word(struct lane *lane, const struct segment *segment);

/* Returns the next deadline. */
uint64_t striping_on_timer(struct lane *lane, uint64_t now);

/* Takes over a call's link, at either end. With the control lock held too. */
void striping_add(struct lane *lane, unsigned number, struct link *strand);

/* These two with the control lock held, and no other. The first dials the strands that are wanted. */
void striping_call(struct lane *lane);
void striping_stop_calling(struct lane *lane);
