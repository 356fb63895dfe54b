/* Whether the program has a runtime that makes its system calls itself, past intercept(). */
#pragma once

#include <stdbool.h>

/* False, with a message (base/error.h), if the program or a library that is loaded has one. */
bool runtime_calls_through_libc(void);
