/* An event loop: one thread that serves actors.
 *
 * An actor has at most one descriptor and one deadline, and can be kicked. Whatever the cause, its
 * `run` is called, with no lock held, and looks at its own state: a run may be spurious, and may come
 * after actor_stop(). The loop holds a reference during each run.
 *
 * Any thread may make these calls, holding any lock. The owner serialises actor_watch(), actor_move()
 * and actor_stop() on one actor. */
#pragma once

#include "base/heap.h"
#include "base/list.h"
#include "base/thread.h"

#include <stdatomic.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/types.h>

struct roi_loop;
struct actor;

struct actor_ops {
	/* `events` holds the descriptor's EPOLL bits, or 0 for a deadline or a kick. */
	void (*run)(struct actor *actor, uint32_t events);
	/* The last reference has gone. It may be called under any lock, so it takes none. */
	void (*free)(struct actor *actor);
};

struct actor {
	const struct actor_ops *ops;
	_Atomic(struct roi_loop *) loop;
	atomic_uint references;
	int fd;
	uint32_t events;
	/* Under the loop's lock. */
	bool stopped;
	struct heap_node timer;
	_Atomic uint64_t deadline;
	struct list kicked;
};

/* The thread starts with loop_start(), on `cpus` unless that is NULL. NULL if out of memory. */
struct roi_loop *loop_create(const char *thread_name, const cpu_set_t *cpus);

/* Starts the thread unless it runs already. Returns 0 or an errno. A loop lasts as long as the process.
 */
int loop_start(struct roi_loop *loop);

pid_t loop_thread_id(const struct roi_loop *loop);

/* The caller holds the first reference. The loop must have been started. */
void actor_init(struct actor *actor, const struct actor_ops *ops, struct roi_loop *loop);
void actor_ref(struct actor *actor);
void actor_unref(struct actor *actor);

/* Watches `fd` for `events`, level-triggered, in place of what it watched before; -1 or no events
 * watches nothing. Call it before closing the descriptor. Returns 0 or an errno. */
int actor_watch(struct actor *actor, int fd, uint32_t events);

/* Runs the actor no later than `deadline`; 0 asks for nothing. Only the earliest request is kept, and
 * is forgotten when it fires, so each run asks again for what it still needs. */
void actor_wake_by(struct actor *actor, uint64_t deadline);

/* Runs the actor soon. */
void actor_kick(struct actor *actor);

/* Moves the actor to another loop, and kicks it there. */
void actor_move(struct actor *actor, struct roi_loop *loop);

/* Ends its watch, deadline and kicks for good. It does not drop the caller's reference. */
void actor_stop(struct actor *actor);
