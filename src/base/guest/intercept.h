/* Seeing a process's system calls before the kernel does.
 *
 * Exporting a function's name would miss libc's own calls, such as the munmap() inside free(), and
 * every call in a program that loads libroi late. So the entries of libc's wrappers are diverted, and
 * that of syscall(). Where another library has diverted one, it is left in place: they all finish by
 * syscall(). A call made by a bare instruction is not seen. Only libroi may use this. */
#pragma once

#include "base/system_call.h"

#include <stdbool.h>

/* True if it has set the result; false lets the call go on, with the arguments as it leaves them. It
 * runs wherever the call is made: under an allocator's locks, in a signal handler, in a child of fork()
 * or vfork(), and in a thread that a sanitizer has already forgotten. */
typedef bool call_handler(struct system_call *call);

/* From now on, calls of this number go to the handler. Its wrappers must be in intercept.c's table.
 * False, with a message (base/error.h), if this process does not let libc's code be changed. */
bool intercept(long number, call_handler *handler);

/* Diverts again what another library has since restored. Cheap when nothing has changed. */
void intercept_renew(void);
