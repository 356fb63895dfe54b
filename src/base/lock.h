/* A lock for short sections. Releasing it is a plain store, which the shared-memory path needs.
 *
 * A lock that `may_bias` becomes biased to the first thread that takes it many times running. That
 * thread, the bias's owner, then takes it with no atomic instruction, which takes a ninth off the
 * latency in memory. Any other revokes the bias first, with membarrier() standing in for the fence
 * that the owner leaves out. */
#pragma once

#include "base/util.h"

#include <stdatomic.h>
#include <stdbool.h>

/* All zeros is unlocked. */
struct lock {
	atomic_uint held;
	atomic_ushort sleepers;

	bool may_bias;
	atomic_bool runner_inside; /* without it, `runner` is an earlier holder */
	atomic_bool is_biased;
	atomic_bool owner_inside; /* only the bias's owner writes it */
	uint8_t revocations;	  /* each doubles the run that earns the next */
	uint32_t run;
	_Atomic(const void *) bias_owner; /* once set, it never changes */
	_Atomic(const void *) runner;
};

/* Its address names the thread. No lock is biased to a thread that sets it. */
extern _Thread_local bool lock_thread_is_ours __attribute__((tls_model("initial-exec")));

/* Registers for membarrier(), which takes milliseconds once a process has threads. So it comes before
 * ours start, and never on the data path. Until then no lock is biased. */
void locks_start(void);

/* Returns once every other thread of the process has passed a full memory barrier, so that they need
 * only a compiler barrier. It takes microseconds, or 10 ms without membarrier(). errno is kept. */
void fence_other_threads(void);

/* One step of a wait that should be short: spins, then yields, then sleeps. `*rounds` starts at 0. */
void back_off(unsigned *rounds);

/* The same for a wait that is given up: false after the spins or, if `is_patient`, after about a second
 * of sleep. A stall of the whole process does not count. */
bool back_off_unless_tired(unsigned *rounds, bool is_patient);

/* Such a wait for a lock, whose holder a signal may have interrupted. */
bool lock_take_unless_tired(struct lock *lock, bool is_patient);

/* The slow halves of what follows. */
void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);
bool lock_settle_bias(struct lock *lock, bool wait);

static inline bool lock_is_bias_owner(const struct lock *lock)
{
	return atomic_load_explicit(&lock->bias_owner, memory_order_relaxed) == &lock_thread_is_ours;
}

/* Whether a thread that is standing still holds a lock that `may_bias`. It is named as above. The
 * answer is no if it stopped halfway through taking or releasing it. */
static inline bool lock_is_held_by(const struct lock *lock, const void *thread)
{
	return lock->owner_inside ? lock->bias_owner == thread
				  : lock->runner_inside && lock->runner == thread;
}

/* Only of a lock that `may_bias`. It may be true for a moment of a thread that has just released it. */
static inline bool lock_is_mine(const struct lock *lock)
{
	return (lock_is_bias_owner(lock) && lock->owner_inside) ||
	       (lock->held && lock->runner == &lock_thread_is_ours);
}

ALWAYS_INLINE bool lock_enter_biased(struct lock *lock)
{
	if (!lock_is_bias_owner(lock) ||
	    atomic_load_explicit(&lock->owner_inside, memory_order_relaxed))
		return false;
	atomic_store_explicit(&lock->owner_inside, true, memory_order_relaxed);
	atomic_signal_fence(memory_order_seq_cst);
	if (LIKELY(atomic_load_explicit(&lock->is_biased, memory_order_acquire)))
		return true;
	atomic_store_explicit(&lock->owner_inside, false, memory_order_release);
	return false;
}

static inline bool lock_grab(struct lock *lock)
{
	return !atomic_exchange_explicit(&lock->held, 1, memory_order_acquire);
}

ALWAYS_INLINE bool lock_try(struct lock *lock)
{
	return LIKELY(lock_enter_biased(lock)) ||
	       (lock_grab(lock) && (!lock->may_bias || lock_settle_bias(lock, false)));
}

ALWAYS_INLINE void lock_take(struct lock *lock)
{
	if (LIKELY(lock_enter_biased(lock)))
		return;
	if (!lock_grab(lock))
		lock_wait(lock);
	if (lock->may_bias)
		lock_settle_bias(lock, true);
}

ALWAYS_INLINE void lock_release(struct lock *lock)
{
	/* Read first, since the lock may be freed once it is released. A sleeper that this misses
	 * wakes by its timeout. */
	unsigned sleepers = atomic_load_explicit(&lock->sleepers, memory_order_relaxed);

	if (LIKELY(lock_is_bias_owner(lock) &&
		   atomic_load_explicit(&lock->owner_inside, memory_order_relaxed))) {
		atomic_store_explicit(&lock->owner_inside, false, memory_order_release);
	} else {
		atomic_store_explicit(&lock->runner_inside, false, memory_order_relaxed);
		atomic_store_explicit(&lock->held, 0, memory_order_release);
	}
	if (UNLIKELY(sleepers))
		lock_wake(lock);
}
