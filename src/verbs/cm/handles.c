/* Tables of the numbers by which librdmacm names ids and groups. */
#include "verbs/cm/internal.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 64, MAX_CAPACITY = 1 << 24 };

struct handle_slot {
	void *object;
	uint32_t next_free; /* the capacity ends the chain */
};

static bool grow(struct handles *handles)
{
	uint32_t capacity = handles->capacity ? 2 * handles->capacity : FIRST_CAPACITY;

	if (capacity > MAX_CAPACITY)
		return false;
	struct handle_slot *slots = realloc(handles->slots, capacity * sizeof(*slots));
	if (!slots)
		return false;
	for (uint32_t i = handles->capacity; i < capacity; i++)
		slots[i] = (struct handle_slot){.next_free = i + 1};
	handles->slots = slots;
	handles->capacity = capacity;
	return true;
}

bool handles_add(struct handles *handles, void *object, uint32_t *handle)
{
	if (handles->first_free == handles->capacity && !grow(handles))
		return false;
	*handle = handles->first_free;
	handles->first_free = handles->slots[*handle].next_free;
	handles->slots[*handle].object = object;
	return true;
}

void *handles_find(const struct handles *handles, uint32_t handle)
{
	return handle < handles->capacity ? handles->slots[handle].object : NULL;
}

void handles_remove(struct handles *handles, uint32_t handle)
{
	handles->slots[handle] = (struct handle_slot){.next_free = handles->first_free};
	handles->first_free = handle;
}
