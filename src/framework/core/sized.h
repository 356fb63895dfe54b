/* Structures that carry their size, which may be an older or a newer release's. */
#pragma once

#include <roi/status.h>

/* Fills `*ours` from the caller's structure. Members that it lacks are zero, and those that we lack
 * must be. */
#define SIZED_READ(ours, theirs)                                                                      \
	sized_read(ours, sizeof(*(ours)), 1 ? (theirs) : (ours), offsetof(__typeof__(*(ours)), size), \
		   #theirs)

/* Checks a result's size before anything is done that cannot be undone. */
#define SIZED_CHECK(theirs) sized_check((theirs) ? &(theirs)->size : NULL, #theirs)

/* Fills the caller's structure as far as its size goes. */
#define SIZED_WRITE(theirs, ours) sized_write(1 ? (theirs) : (ours), ours, sizeof(*(ours)), #theirs)

roi_status sized_read(void *ours, size_t our_size, const void *theirs, size_t size_offset,
		      const char *name);
roi_status sized_check(const size_t *size, const char *name);
roi_status sized_write(void *theirs, const void *ours, size_t our_size, const char *name);
