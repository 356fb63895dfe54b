/* The fabric manager's client: the process's one connection to it. It has a thread, which runs no
 * handler, finds the master, and registers the node (node.h) with it.
 *
 * One lock guards this and the node. It comes before every lock of a driver's. */
#pragma once

#include "framework/fabric/call.h"

#include <roi/fabric.h>

void manager_lock(void);
void manager_unlock(void);

/* In a child of fork(). */
void manager_forget(void);

/* Has the node registered anew. It takes no lock but a loop's. */
void manager_note_addresses(void);

/* The rest are called with the lock held. Those that wait release it meanwhile. */

/* Connects unless it has, and waits a short time for the first outcome. A manager that is down is no
 * failure, unless the settings require one. */
roi_status manager_start(void);
void manager_stop(void);

/* Fills in `address` and `registered`. */
void manager_describe(roi_fabric_attr *attr);

/* Sends a request whose answer nobody awaits, if the node is registered. */
void manager_tell(struct fabric_message request);

/* Asks, again of each new master, until the deadline. A failure leaves `answer` empty. */
roi_status manager_ask(const struct fabric_message *request, uint64_t deadline, struct answer *answer);

/* Waits for manager_wake(), or for nothing. False once the deadline has passed. */
bool manager_await(uint64_t deadline);
void manager_wake(void);
