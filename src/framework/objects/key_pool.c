#include "framework/objects/key_pool.h"

#include "base/pool.h"
#include "base/settings.h"
#include "framework/objects/handles.h"

#include <stdlib.h>

/* Blocks stay until the device closes, so the list can be walked without a lock. */
struct key_block {
	struct key_block *next;
	struct pool spare; /* each region has the slot of its own index */
	roi_mr regions[POOL_SLOTS];
};

static roi_status add_block(roi_device *device)
{
	struct key_block *block = calloc(1, sizeof(*block));

	if (!block)
		return fail(ROI_NO_RESOURCES, "out of memory for the pool of keys");
	for (size_t i = 0; i < POOL_SLOTS; i++)
		pool_put(&block->spare, i, &block->regions[i]);
	block->next = atomic_load(&device->key_pool);
	while (!atomic_compare_exchange_weak(&device->key_pool, &block->next, block))
		;
	atomic_fetch_add(&device->spare_keys, POOL_SLOTS);
	return ROI_OK;
}

/* One more than the pool's size, for the caller. */
roi_status key_pool_stock(roi_device *device)
{
	while (atomic_load(&device->spare_keys) <= (int)settings()->key_pool)
		TRY(add_block(device));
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
		roi_mr *mr = pool_take(&block->spare);

		if (mr) {
			atomic_fetch_sub(&device->spare_keys, 1);
			*mr = (roi_mr){.object.device = device, .block = block};
			return mr;
		}
	}
	return NULL;
}

void key_pool_return(roi_mr *mr)
{
	atomic_fetch_add(&mr->object.device->spare_keys, 1);
	pool_put(&mr->block->spare, (size_t)(mr - mr->block->regions), mr);
}
