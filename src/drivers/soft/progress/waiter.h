/* A thread that waits for a notification moves the traffic itself, under a lease that outlasts the
 * wait. Woken through the vector's thread, it would cost two sleeps for each message, where a socket
 * costs one. */
#pragma once

#include "drivers/soft/progress/progress.h"

struct pollfd;

/* A queue that this thread has armed moves the source. With that queue's poll lock held. False if the
 * source's lease is to end, since the thread may not come to wait here. */
bool waiter_follow(struct progress_source *source, struct lease_timer *timer);

/* Whether this thread's next wait will move the source. */
static inline bool waiter_has(const struct progress_source *source)
{
	return atomic_load_explicit(&polling_of(source)->waiter, memory_order_relaxed) ==
	       &lock_thread_is_ours;
}

/* It rises whenever this thread gives a notification. */
extern _Thread_local unsigned waiter_notifications __attribute__((tls_model("initial-exec")));

/* As roi_progress(). */
roi_status waiter_wait(const struct pollfd *fds, uint32_t count, uint64_t timeout_ns);
