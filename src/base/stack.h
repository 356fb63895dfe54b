/* Stack for the data path, whose callers may be fibres that have very little.
 *
 * A verb that is not on its thread's stack moves to a spare one that we keep for the thread. Others
 * stay put, since garbage collectors and profilers expect a thread on its own stack. But a fibre may be
 * carved from that. So our own frames stay small, and OpenSSL, usrsctp and printf, which each want
 * kilobytes, run on the spare where no collector's signal can find them. */
#pragma once

#include "base/util.h"

#include <stdarg.h>
#include <stdbool.h>

/* This thread's stack. Empty until the first stack_call(), and so in our own threads. */
struct stack_range {
	uintptr_t start, length;
};

extern _Thread_local struct stack_range stack_of_thread __attribute__((tls_model("initial-exec")));

/* If false, go through stack_call(). */
ALWAYS_INLINE bool stack_is_threads(void)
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
	return here - stack_of_thread.start < stack_of_thread.length;
}

/* For a verb. Both calls stay where they are if there is no memory for a stack. */
void stack_call(void (*function)(void *), void *argument);

/* For a part of a verb that needs much stack, and does not block for long. */
void stack_call_deep(void (*function)(void *), void *argument);

/* vsnprintf() and snprintf(), as such parts. */
__attribute__((format(printf, 3, 0))) void stack_vformat(char *text, size_t size, const char *format,
							 va_list arguments);
PRINTF_LIKE(3) void stack_format(char *text, size_t size, const char *format, ...);
