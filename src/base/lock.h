/* A lock for short sections. Releasing it is a plain store, which the shared-memory path needs. */
#ifndef ROI_BASE_LOCK_H
#define ROI_BASE_LOCK_H

#include <stdatomic.h>
#include <stdbool.h>

/* All zeros is unlocked. */
struct lock {
	atomic_uint held;
	atomic_uint sleepers;
};

/* One step of a wait that should be short: spins, then yields, then sleeps. `*rounds` starts at 0. */
void back_off(unsigned *rounds);

void lock_wait(struct lock *lock);
void lock_wake(struct lock *lock);

static inline bool lock_try(struct lock *lock)
{
	return !atomic_exchange_explicit(&lock->held, 1, memory_order_acquire);
}

static inline void lock_take(struct lock *lock)
{
	if (!lock_try(lock))
		lock_wait(lock);
}

static inline void lock_release(struct lock *lock)
{
	/* Read first, since the lock may be freed once it is released. A sleeper that this misses
	 * wakes by its timeout. */
	unsigned sleepers = atomic_load_explicit(&lock->sleepers, memory_order_relaxed);

	atomic_store_explicit(&lock->held, 0, memory_order_release);
	if (__builtin_expect(sleepers, 0))
		lock_wake(lock);
}

/* For assertions: someone holds it. */
static inline bool lock_is_held(struct lock *lock)
{
	return atomic_load_explicit(&lock->held, memory_order_relaxed);
}

#endif
