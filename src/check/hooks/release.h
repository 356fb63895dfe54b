/* How the checker hears that the program gives memory up. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Called before the memory goes. */
typedef void release_observer(uintptr_t start, size_t length, bool unmaps);

#define RELEASE_OBSERVER_SYMBOL "roi_release_observer"
