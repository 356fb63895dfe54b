/* A channel as a link. */
#pragma once

#include "drivers/soft/trunk/lane.h"

/* NULL if out of memory. */
struct channel *channel_create(void);

/* Takes on what its lane's carrier can do. With the lane's lock held, as are the next two. */
void channel_fit_lane(struct channel *channel);

/* Has its owner kicked when there is something to see, or with NULL nobody. */
void channel_watch(struct channel *channel, struct actor *owner);

/* Fills in the link's `failure`, once it has ended. */
void channel_explain(struct channel *channel);
