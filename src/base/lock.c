#include "base/lock.h"

#include <errno.h>
#include <linux/futex.h>
#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { SPIN_ROUNDS = 32, YIELD_ROUNDS = SPIN_ROUNDS + 32, NAP_NS = 50000, LONGEST_SLEEP_NS = 100000 };

enum { NAPS_OF_PATIENCE = 10000 };

enum { FIRST_RUN = 256, MOST_DOUBLINGS = 8, DRAIN_NS = 10000000 };

_Thread_local bool lock_thread_is_ours;

static atomic_bool has_membarrier;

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

bool back_off_unless_tired(unsigned *rounds, bool is_patient)
{
	*rounds += *rounds >= YIELD_ROUNDS;
	back_off(rounds);
	return *rounds < (is_patient ? YIELD_ROUNDS + NAPS_OF_PATIENCE : SPIN_ROUNDS);
}

bool lock_take_unless_tired(struct lock *lock, bool is_patient)
{
	for (unsigned rounds = 0; !lock_try(lock);)
		if (!back_off_unless_tired(&rounds, is_patient))
			return false;
	return true;
}

/* It sleeps and does not yield: a vector's thread that yields to a program spinning on its own memory
 * does not run again until that program's slice ends. */
static void await_release(struct lock *lock, unsigned *rounds)
{
	int saved = errno;

	if (*rounds < SPIN_ROUNDS) {
		back_off(rounds);
		return;
	}
	lock->sleepers++;
	syscall(SYS_futex, &lock->held, FUTEX_WAIT_PRIVATE, 1,
		&(struct timespec){.tv_nsec = LONGEST_SLEEP_NS}, NULL, 0);
	lock->sleepers--;
	errno = saved;
}

void lock_wait(struct lock *lock)
{
	for (unsigned rounds = 0;
	     atomic_load_explicit(&lock->held, memory_order_relaxed) || !lock_grab(lock);)
		await_release(lock, &rounds);
}

void locks_start(void)
{
	has_membarrier = syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0;
}

void fence_other_threads(void)
{
	int saved = errno;
	struct timespec left = {.tv_nsec = DRAIN_NS};

	/* Where a sandbox has taken the call away, time alone drains the others' stores. */
	if (syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) != 0)
		while (nanosleep(&left, &left) != 0 && errno == EINTR)
			continue;
	errno = saved;
}

static bool can_bias(void)
{
#ifdef __SANITIZE_THREAD__
	return false;
#else
	return has_membarrier;
#endif
}

static void revoke_bias(struct lock *lock)
{
	lock->is_biased = false;
	if (lock->revocations < MOST_DOUBLINGS)
		lock->revocations++;
	fence_other_threads();
}

static void count_run(struct lock *lock)
{
	const void *self = &lock_thread_is_ours;

	lock->run =
		atomic_load_explicit(&lock->runner, memory_order_relaxed) == self ? lock->run + 1 : 0;
	atomic_store_explicit(&lock->runner, self, memory_order_relaxed);
	atomic_store_explicit(&lock->runner_inside, true, memory_order_release);
	if (lock->run != (uint32_t)FIRST_RUN << lock->revocations || lock_thread_is_ours)
		return;
	if (!lock->bias_owner && can_bias())
		lock->bias_owner = self;
	lock->is_biased = lock->bias_owner == self;
}

/* With `held` taken. If the bias's owner is inside and `wait` is false, it gives `held` back and fails.
 */
bool lock_settle_bias(struct lock *lock, bool wait)
{
	int saved = errno;

	if (UNLIKELY(atomic_load_explicit(&lock->is_biased, memory_order_relaxed)))
		revoke_bias(lock);
	for (unsigned rounds = 0; UNLIKELY(lock->owner_inside); await_release(lock, &rounds)) {
		if (!wait) {
			atomic_store_explicit(&lock->held, 0, memory_order_release);
			return false;
		}
	}
	count_run(lock);
	errno = saved;
	return true;
}

void lock_wake(struct lock *lock)
{
	int saved = errno;

	syscall(SYS_futex, &lock->held, FUTEX_WAKE_PRIVATE, 2, NULL, NULL, 0);
	errno = saved;
}
