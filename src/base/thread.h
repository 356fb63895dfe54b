/* The library's threads. They block every signal, and have the CPUs and scheduling that the process
 * had when the library was loaded, whatever the thread that starts them has made of its own. */
#pragma once

#include <sched.h>

/* Starts a detached thread. Returns 0 or an errno. */
int thread_start(const char *name, void *(*main)(void *), void *argument);

/* Runs `main` on a new thread and waits for it: for a call that changes its thread, or starts others.
 * Returns 0 or an errno. */
int thread_call(void *(*main)(void *), void *argument);

const cpu_set_t *process_cpus(void);

/* Lets this thread preempt a program that spins on its memory (Linux 6.12 and later). */
void thread_ask_for_short_slice(void);
