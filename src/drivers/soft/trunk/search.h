/* Finding a lane a carrier: its first, or one in place of a lost one. With the control lock held. */
#pragma once

#include "drivers/soft/trunk/lane.h"

/* Starts, advances or stops the search, as the lane's state asks. It may end the lane. */
void search_advance(struct lane *lane);
void search_stop(struct lane *lane);

/* The other end has lost the carrier, and has reached this one. With the lane's lock held too. */
void search_take_poke(struct lane *lane, const struct link *poke);
