/* What pthread's mutexes lack. */
#pragma once

#include "base/clock.h"

#include <assert.h>
#include <pthread.h>
#include <stdbool.h>

/* It cannot tell who holds the mutex. */
#define ASSERT_LOCKED(mutex) assert(pthread_mutex_trylock(mutex) != 0)

/* One wait for the condition, which is no cancellation point. False if it ended at the deadline. */
static inline bool mutex_await(pthread_mutex_t *mutex, pthread_cond_t *condition, uint64_t deadline)
{
	struct timespec until = timespec_of(deadline);
	int cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	int error = deadline ? pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &until)
			     : pthread_cond_wait(condition, mutex);
	pthread_setcancelstate(cancellation, NULL);
	return !error;
}
