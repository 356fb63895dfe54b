/* The descriptors of completion channels, and of the epoll sets that have held one. A wrong answer
 * costs only speed, so those with very high numbers are left out. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

enum { WAITED_LIMIT = 1 << 16 };

extern atomic_bool waited_any, waited[WAITED_LIMIT];

static inline bool is_waited(int fd)
{
	return waited_any && (unsigned)fd < WAITED_LIMIT &&
	       atomic_load_explicit(&waited[fd], memory_order_relaxed);
}

void waited_mark(int fd, bool is_so);
