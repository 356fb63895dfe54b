/* Whether the program has a runtime that makes its system calls itself, past intercept(). */
#ifndef ROI_BASE_RUNTIME_H
#define ROI_BASE_RUNTIME_H

#include <stdbool.h>

/* False, with a message (base/error.h), if the program or a library that is loaded has one. */
bool runtime_calls_through_libc(void);

#endif
