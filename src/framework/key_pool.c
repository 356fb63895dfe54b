#include "framework/key_pool.h"

#include "framework/handles.h"

#include <stdlib.h>

/* Blocks stay until the device closes, so the list can be walked without a lock. */
struct key_block {
	struct key_block *next;
	_Atomic uint64_t taken;
	roi_mr regions[64];
};

roi_status key_pool_grow(roi_device *device)
{
	struct key_block *block = calloc(1, sizeof(*block));

	if (!block)
		return fail(ROI_NO_RESOURCES, "out of memory for the pool of keys");
	block->next = atomic_load(&device->key_pool);
	while (!atomic_compare_exchange_weak(&device->key_pool, &block->next, block))
		;
	return ROI_OK;
}

void key_pool_free(roi_device *device)
{
	for (struct key_block *block = atomic_load(&device->key_pool), *next; block; block = next) {
		next = block->next;
		free(block);
	}
}

roi_mr *key_pool_take(roi_device *device)
{
	for (struct key_block *block = atomic_load(&device->key_pool); block; block = block->next) {
		uint64_t taken = atomic_load(&block->taken);

		while (~taken) {
			int index = __builtin_ctzll(~taken);

			if (atomic_compare_exchange_weak(&block->taken, &taken,
							 taken | UINT64_C(1) << index)) {
				block->regions[index] = (roi_mr){.block = block};
				return &block->regions[index];
			}
		}
	}
	return NULL;
}

void key_pool_return(roi_mr *mr)
{
	atomic_fetch_and(&mr->block->taken, ~(UINT64_C(1) << (mr - mr->block->regions)));
}
