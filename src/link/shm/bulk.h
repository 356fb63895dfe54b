/* Copying a long message into a ring. Through the cache is fastest between cores that share one, and
 * around it between cores that do not. Threads move, so the writer times both ways as it goes. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { SHM_BULK_MESSAGE = 128 * 1024 };

/* All zeros is the starting state. */
struct shm_bulk {
	bool bypasses; /* the cache, in this window */
	uint32_t windows;
	uint32_t bytes; /* in this window */
	uint64_t started_at;
	uint64_t took[2]; /* the latest window of each way, in nanoseconds */
};

/* It fills whole cache lines. */
void shm_bulk_copy(struct shm_bulk *bulk, uint8_t *to, const uint8_t *from, uint32_t length);
