/* A vector's trigger: the eventfd that has it call its queues' handlers, as a software interrupt would.
 */
#pragma once

#include "base/loop.h"

#include <roi/status.h>

/* A queue with a handler. Whichever loop its actor is on at the time counts a call, and kicks it. */
struct triggered {
	struct list node;
	struct actor *actor;
	atomic_uint *calls;
};

void triggered_add(struct triggered *queue, struct actor *actor, atomic_uint *calls);
void triggered_remove(struct triggered *queue);

/* Makes it on first need. It lasts as long as the loop. */
roi_status trigger_fd(struct roi_loop *loop, int *fd);

/* In a child of fork(). */
void triggers_forget(void);
