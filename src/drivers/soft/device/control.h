/* The control plane: listeners, handshakes, and which queue pair has which connection.
 *
 * One lock guards it and one thread serves it, apart from the vectors, so that neither a flood of
 * handshakes nor a blocked handler holds up the other. The data path never takes this lock.
 *
 * Locks are taken in this order: control, a completion queue's poll lock, a queue pair, a datagram
 * peer, a datagram queue pair's receive lock, a shared receive queue, a key, and then any of the
 * locks under which nothing but a loop's is taken. */
#pragma once

#include "base/loop.h"

#include <roi/status.h>

/* `vector_loop` is what driver.h was given. */
void control_start(struct roi_loop *(*vector_loop)(uint32_t handler_id));

/* The event loop of a completion vector, started if need be. NULL leaves a message. */
struct roi_loop *vector_loop_of(uint32_t handler_id);

void control_lock(void);
bool control_try_lock(void);
void control_unlock(void);

/* For assertions. */
bool control_is_mine(void);

/* Starts the thread if need be. With the lock held. */
roi_status control_need_loop(void);

/* After control_need_loop(). */
struct roi_loop *control_loop(void);
