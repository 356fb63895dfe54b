/* Program memory that may be missing. The library installs no signal handler, so the kernel is asked.
 */
#ifndef ROI_SOFT_PAGES_H
#define ROI_SOFT_PAGES_H

#include <stdbool.h>
#include <stddef.h>

/* Whether all of it can be read, or written. It faults the pages in, as pinning them would. */
bool pages_usable(void *memory, size_t length, bool for_writing);

/* Copies that return false where memcpy would fault on the `guarded` side. */
bool pages_read(void *to, const void *guarded, size_t length);
bool pages_write(void *guarded, const void *from, size_t length);

#endif
