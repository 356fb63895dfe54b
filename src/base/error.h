/* The message behind a failed call, kept per thread. */
#ifndef ROI_BASE_ERROR_H
#define ROI_BASE_ERROR_H

#include "base/util.h"

#include <roi/status.h>

enum { CAUSE_SIZE = 256 };

/* Sets the message and returns `status`. The arguments may include error_message(). */
roi_status fail(roi_status status, const char *format, ...) PRINTF_LIKE(2) __attribute__((cold));

/* The same for an errno, whose text is appended after a colon. */
roi_status fail_errno(int error, const char *format, ...) PRINTF_LIKE(2) __attribute__((cold));

roi_status status_from_errno(int error);
const char *error_message(void);

#endif
