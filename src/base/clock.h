/* Time is CLOCK_MONOTONIC nanoseconds. As a deadline, 0 is none. */
#pragma once

#include <stdint.h>
#include <time.h>

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND (1000 * MICROSECOND)
#define SECOND (1000 * MILLISECOND)

static inline uint64_t clock_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

static inline struct timespec timespec_of(uint64_t time)
{
	return (struct timespec){(time_t)(time / SECOND), (long)(time % SECOND)};
}

static inline uint64_t earlier_deadline(uint64_t a, uint64_t b)
{
	return !a || (b && b < a) ? b : a;
}
