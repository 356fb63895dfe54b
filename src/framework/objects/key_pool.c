#include "framework/objects/key_pool.h"

#include "framework/objects/handles.h"

#include <stdlib.h>

enum { BLOCK_KEYS = 64 };

/* Blocks stay until the device closes, so the list can be walked without a lock. */
struct key_block {
	struct key_block *next;
	_Atomic uint64_t taken;
	roi_mr regions[BLOCK_KEYS];
};

roi_status key_pool_stock(roi_device *device)
{
	if (atomic_load(&device->spare_keys) >= BLOCK_KEYS)
		return ROI_OK;

	struct key_block *block = calloc(1, sizeof(*block));

	if (!block)
		return fail(ROI_NO_RESOURCES, "out of memory for the pool of keys");
	block->next = atomic_load(&device->key_pool);
	while (!atomic_compare_exchange_weak(&device->key_pool, &block->next, block))
		;
	atomic_fetch_add(&device->spare_keys, BLOCK_KEYS);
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
				atomic_fetch_sub(&device->spare_keys, 1);
				block->regions[index] =
					(roi_mr){.object.device = device, .block = block};
				return &block->regions[index];
			}
		}
	}
	return NULL;
}

void key_pool_return(roi_mr *mr)
{
	atomic_fetch_add(&mr->object.device->spare_keys, 1);
	atomic_fetch_and(&mr->block->taken, ~(UINT64_C(1) << (mr - mr->block->regions)));
}
