#include "base/lock.h"

#include <sched.h>
#include <time.h>

enum { SPIN_ROUNDS = 64, YIELD_ROUNDS = SPIN_ROUNDS + 32, NAP_NS = 50000 };

void back_off(unsigned *rounds)
{
	if (*rounds >= YIELD_ROUNDS) {
		/* Yielding alone would starve a holder of lower priority. */
		nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
		return;
	}
	if ((*rounds)++ >= SPIN_ROUNDS) {
		sched_yield();
		return;
	}
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

void lock_wait(struct lock *lock)
{
	unsigned rounds = 0;

	while (lock_is_held(lock) || !lock_try(lock))
		back_off(&rounds);
}
