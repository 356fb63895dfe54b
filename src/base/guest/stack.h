/* Stack for the data path, whose callers may be fibres that have very little.
 *
 * OpenSSL, usrsctp and printf each want kilobytes, so no care for our own frames would do. A call that
 * is not on its thread's stack, or is near the end of it, moves to a stack that we keep for the thread.
 * Other calls stay put, since garbage collectors and profilers expect a thread on its own stack. */
#ifndef ROI_BASE_STACK_H
#define ROI_BASE_STACK_H

#include "base/util.h"

#include <stdbool.h>

/* The part of this thread's stack that has room below it. Empty until the first stack_call(). */
struct stack_range {
	uintptr_t start, length;
};

extern _Thread_local struct stack_range stack_with_room __attribute__((tls_model("initial-exec")));

/* If false, go through stack_call(). */
ALWAYS_INLINE bool stack_has_room(void)
{
	uintptr_t here;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	return true;
#elif defined(__x86_64__)
	__asm__("mov %%rsp, %0" : "=r"(here));
#elif defined(__aarch64__)
	__asm__("mov %0, sp" : "=r"(here));
#else
	return true;
#endif
	return here - stack_with_room.start < stack_with_room.length;
}

/* Calls `function` with room to spare, or where it is if there is no memory for a stack. */
void stack_call(void (*function)(void *), void *argument);

#endif
