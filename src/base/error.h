/* The message behind a failed call, kept per thread. */
#pragma once

#include "base/stack.h"
#include "base/util.h"

#include <roi/status.h>
#include <stdarg.h>
#include <stdio.h>

enum { CAUSE_SIZE = 256 };

/* Sets the message and returns `status`. The arguments may include error_message(). */
roi_status fail(roi_status status, const char *format, ...) PRINTF_LIKE(2) __attribute__((cold));

/* The same for an errno, whose text is appended after a colon. */
roi_status fail_errno(int error, const char *format, ...) PRINTF_LIKE(2) __attribute__((cold));

roi_status status_from_errno(int error);
const char *error_message(void);

/* In a function whose last named parameter is `format`: fills an array with the text. */
#define FORMAT_INTO(text, format)                                     \
	do {                                                          \
		va_list arguments;                                    \
		va_start(arguments, format);                          \
		stack_vformat(text, sizeof(text), format, arguments); \
		va_end(arguments);                                    \
	} while (0)
