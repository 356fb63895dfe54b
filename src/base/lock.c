#include "base/lock.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPIN_ROUNDS = 32, YIELD_ROUNDS = SPIN_ROUNDS + 32, NAP_NS = 50000, LONGEST_SLEEP_NS = 100000 };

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

/* It sleeps and does not yield: a vector's thread that yields to a program spinning on its own memory
 * does not run again until that program's slice ends. */
void lock_wait(struct lock *lock)
{
	int saved = errno;

	for (unsigned rounds = 0; lock_is_held(lock) || !lock_try(lock);) {
		if (rounds < SPIN_ROUNDS) {
			back_off(&rounds);
			continue;
		}
		lock->sleepers++;
		syscall(SYS_futex, &lock->held, FUTEX_WAIT_PRIVATE, 1,
			&(struct timespec){.tv_nsec = LONGEST_SLEEP_NS}, NULL, 0);
		lock->sleepers--;
	}
	errno = saved;
}

void lock_wake(struct lock *lock)
{
	int saved = errno;

	syscall(SYS_futex, &lock->held, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
	errno = saved;
}
