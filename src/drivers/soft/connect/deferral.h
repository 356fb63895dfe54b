/* Connections by address while the policy is awaited (partition.h). Those within the process go ahead.
 * Any other is not dialled, and its request is not shown to the program. With the control lock held. */
#pragma once

#include "drivers/soft/connect/connection_state.h"

void deferrals_start(void);

/* Launches the dial when it may, or fails the connection at its timeout. It takes over the port. */
void deferral_add_dial(struct connection *connection, const struct dial *dial);
void deferral_add_listener(struct connection *listener);

/* Whether this process dialled an incoming link. */
bool deferral_is_own_call(const struct link *link);

/* Does what is due for a connection whose dial waits. */
void deferral_on_timer(struct connection *connection);

/* Forgets the connection, and its dial if that still waits. */
void deferral_leave(struct connection *connection);

/* The policy has come. */
void deferrals_release(void);
