/* Finds the TCP port behind a peer's port, and has the connection call it. Until it knows better, that
 * is the port of the same number, where a standard peer listens. With the control lock held. */
#pragma once

#include "drivers/soft/connect/connection_state.h"

/* It fails by an event. */
void port_search_start(struct connection *connection, const struct dial *dial);

/* These two do nothing if there is no search. */

/* True if a failed call may have gone to the wrong port. The search then ends the attempt later, unless
 * it finds the right one. */
bool port_search_takes_failure(struct connection *connection, roi_status status, const char *cause);
void port_search_end(struct connection *connection, bool has_connected);

/* Forgets a parent's. */
void port_searches_start(void);
