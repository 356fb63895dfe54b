/* Capturing a link. Whatever it really runs on, what crosses it is written down as standard MPA on TCP,
 * which Wireshark can read. The tap takes the place of the link's operations, so it costs nothing when
 * it is off. */
#pragma once

#include "link/link.h"

/* For a link that has just become ready, after this end offered `own`. */
void tap_link(struct link *link, const struct link_offer *own, bool dialled);

void taps_start(void);
