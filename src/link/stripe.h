/* Several connections as one link, for a path that caps each flow.
 *
 * A long segment goes whole on whichever strand has room, and leaves a mark in its place on the first,
 * which carries all the others. The receiver follows the marks. So segments arrive in the order of one
 * connection, and those that are early wait in the kernel's buffers, from which they are placed
 * directly. */
#pragma once

#include "link/link.h"

enum { MAX_STRANDS = 64 };

/* It takes over `first`, which is strand 0, at any point of its traffic. NULL leaves that as it was. */
struct link *stripe_wrap(struct link *first);
bool is_stripe(const struct link *link);

/* Strand 0, or the link itself if it is no stripe. Its descriptor is the connection's. */
const struct link *stripe_first(const struct link *link);

/* Takes over a link as a strand that may be received from, in place of any that had that number. */
void stripe_add(struct link *stripe, unsigned number, struct link *strand);

/* A bit for each that it has. */
uint64_t stripe_strands(const struct link *stripe);

/* Sends on these from now on, of those that it has. */
void stripe_use(struct link *stripe, uint64_t strands);

/* Gives up a strand from which nothing more is awaited, or NULL if it has none but the first. */
struct link *stripe_remove(struct link *stripe);
