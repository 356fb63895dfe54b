#include "link/sctp/reorder.h"

#include "base/util.h"
#include "wire/bytes.h"

#include <stdlib.h>

enum { FEWEST_SLOTS = 16 };

static size_t total;

size_t reorder_total(void)
{
	return total;
}

static void set_cost(struct reorder *reorder, size_t cost)
{
	total += cost - reorder->cost;
	reorder->cost = cost;
}

static bool grow(struct reorder *reorder, uint32_t span)
{
	uint32_t capacity = round_up_power_of_two(MAX(span, (uint32_t)FEWEST_SLOTS));
	struct chunk **slots = calloc(capacity, sizeof(struct chunk *));

	if (!slots)
		return false;
	for (uint32_t distance = 0; distance < reorder->span; distance++)
		slots[(reorder->next + distance) & (capacity - 1)] = reorder_at(reorder, distance);
	free(reorder->slots);
	set_cost(reorder, reorder->cost + (capacity - reorder->capacity) * sizeof(struct chunk *));
	reorder->slots = slots;
	reorder->capacity = capacity;
	return true;
}

enum reorder_verdict reorder_insert(struct reorder *reorder, struct chunk *chunk)
{
	uint16_t number = get_be16(chunk->bytes);
	uint32_t distance = (uint16_t)(number - reorder->next);

	if (distance >= REORDER_SPAN || reorder_at(reorder, distance))
		return REORDER_BAD_NUMBER;
	if (distance >= reorder->capacity && !grow(reorder, distance + 1))
		return REORDER_NO_MEMORY;
	reorder->slots[number & (reorder->capacity - 1)] = chunk;
	reorder->span = MAX(reorder->span, distance + 1);
	set_cost(reorder, reorder->cost + chunk_cost(chunk->length));
	return REORDER_TAKEN;
}

struct chunk *reorder_pop(struct reorder *reorder)
{
	struct chunk **slot = &reorder->slots[reorder->next++ & (reorder->capacity - 1)];
	struct chunk *chunk = *slot;

	*slot = NULL;
	reorder->span--;
	set_cost(reorder, reorder->cost - chunk_cost(chunk->length));
	return chunk;
}

void reorder_clear(struct reorder *reorder)
{
	for (uint32_t distance = 0; distance < reorder->span; distance++)
		chunk_free(reorder_at(reorder, distance));
	free(reorder->slots);
	set_cost(reorder, 0);
	*reorder = (struct reorder){.next = reorder->next};
}
