/* Aligned memory that any free() takes. UCX's memory hooks replace free() and posix_memalign() with
 * another allocator's, but not aligned_alloc(). */
#pragma once

#include <stdlib.h>

static inline void *allocate_aligned(size_t alignment, size_t size)
{
	void *memory;

	return posix_memalign(&memory, alignment, size) ? NULL : memory;
}
