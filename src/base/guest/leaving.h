/* What peers are owed must not end with the process, whether it leaves by exit(), _exit() or exec.
 * Only libroi may use this. */
#pragma once

#include <stdbool.h>

struct roi_loop;

/* An exec may fail, and the program then goes on. */
enum leaving { LEAVING_BY_EXEC, LEAVING_AT_ONCE, LEAVING_BY_EXIT };

/* Sends what it can without waiting for a peer, and says whether that was all. It is called again
 * until it has, or a second has passed. It only tries a lock that a program's thread may hold, since a
 * signal handler may be leaving on that thread. */
typedef bool leaving_step(enum leaving how);

/* Steps run in the order in which they were first added, each once those before it are done. */
void leaving_add(leaving_step *step);

/* For a step: the thread that is leaving, as base/lock.h names it. */
const void *leaving_thread(void);

/* Names the thread that runs the steps for _exit() and exec. Returns 0 or an errno. */
int leaving_serve_on(struct roi_loop *loop);

/* Starts to look out for those calls. False as for intercept(). */
bool leaving_guard(void);
