#include "drivers/soft/queues/ring.h"

#include "base/error.h"

#include <stdlib.h>
#include <string.h>

roi_status ring_resize(struct ring *ring, uint32_t capacity)
{
	struct ring resized = *ring;

	if (capacity < ring_count(ring))
		return fail(ROI_INVALID, "%u requests are posted, more than the new size of %u",
			    ring_count(ring), capacity);
	resized.capacity = capacity;
	resized.mask = round_up_power_of_two(capacity) - 1;
	resized.slots = reallocarray(NULL, (size_t)resized.mask + 1, ring->stride);
	if (!resized.slots)
		return fail(ROI_NO_RESOURCES, "no memory for a queue of %u requests", capacity);
	for (uint32_t i = ring->first; i != ring->end; i++)
		memcpy(ring_at(&resized, i), ring_at(ring, i), ring->stride);
	free(ring->slots);
	*ring = resized;
	return ROI_OK;
}

void ring_free(struct ring *ring)
{
	free(ring->slots);
	*ring = (struct ring){0};
}
