/* How the checker hears that the program gives memory up. */
#ifndef ROI_CHECK_RELEASE_H
#define ROI_CHECK_RELEASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Called before the memory goes. */
typedef void release_observer(uintptr_t start, size_t length, bool unmaps);

#define RELEASE_OBSERVER_SYMBOL "roi_release_observer"

#endif
