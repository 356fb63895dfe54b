/* The control plane: listeners, handshakes, and which queue pair has which connection.
 *
 * One lock guards it and one thread serves it, apart from the vectors, so that neither a flood of
 * handshakes nor a blocked handler holds up the other. The data path never takes this lock.
 *
 * Locks are taken in this order: control, a completion queue's poll lock, a queue pair, a datagram
 * peer, a datagram queue pair's receive lock, a shared receive queue, a key, and then any of the
 * locks under which nothing but a loop's is taken. */
#ifndef ROI_SOFT_CONTROL_H
#define ROI_SOFT_CONTROL_H

#include "base/loop.h"

#include <roi/status.h>

void control_start(void);

void control_lock(void);
bool control_try_lock(void);
void control_unlock(void);

/* Starts the thread if need be. With the lock held. */
roi_status control_need_loop(void);

/* After control_need_loop(). */
struct roi_loop *control_loop(void);

#endif
