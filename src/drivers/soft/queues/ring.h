/* The storage of a work queue: slots of one size, named by counters that run freely. */
#pragma once

#include <roi/work.h>

struct ring {
	uint8_t *slots;
	uint32_t mask, stride;
	uint32_t capacity;
	uint32_t first, end; /* the slots in use */
};

/* Sets the capacity, keeping what is in use. `stride` must be set. */
roi_status ring_resize(struct ring *ring, uint32_t capacity);
void ring_free(struct ring *ring);

static inline void *ring_at(const struct ring *ring, uint32_t index)
{
	return ring->slots + (size_t)(index & ring->mask) * ring->stride;
}

/* By members: the program has just written one, and a wide load would stall. */
static inline void copy_sge(roi_sge *to, const roi_sge *from)
{
	to->address = from->address;
	to->length = from->length;
	to->key = from->key;
}

static inline uint32_t ring_count(const struct ring *ring)
{
	return ring->end - ring->first;
}

static inline bool ring_is_full(const struct ring *ring)
{
	return ring_count(ring) >= ring->capacity;
}
