/* A few items kept ready, which any thread takes and puts with no lock, allocation or system call. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

enum { POOL_SLOTS = 64 };

/* All zeros is empty. */
struct pool {
	atomic_uint at_most; /* never below the count, so that an empty pool costs one load */
	_Atomic(void *) slots[POOL_SLOTS];
};

/* NULL if it is empty. */
static inline void *pool_take(struct pool *pool)
{
	for (size_t i = 0; i < POOL_SLOTS && pool->at_most; i++) {
		void *item = pool->slots[i] ? atomic_exchange(&pool->slots[i], NULL) : NULL;

		if (item) {
			pool->at_most--;
			return item;
		}
	}
	return NULL;
}

static inline bool pool_slot_is_free(const struct pool *pool, size_t slot)
{
	return !pool->slots[slot];
}

/* False if the slot is not free. After true it does not touch the pool again. */
static inline bool pool_put(struct pool *pool, size_t slot, void *item)
{
	pool->at_most++;
	if (atomic_compare_exchange_strong(&pool->slots[slot], &(void *){NULL}, item))
		return true;
	pool->at_most--;
	return false;
}
