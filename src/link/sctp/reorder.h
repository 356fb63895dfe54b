/* One stream's chunks, put back in the order of their DDP sequence numbers. */
#pragma once

#include "link/sctp/chunk.h"

enum { REORDER_SPAN = 1 << 15 };

/* All zeros is empty, and expects number 0. */
struct reorder {
	struct chunk **slots;
	uint32_t capacity;
	uint32_t span; /* from `next` to just past the furthest chunk */
	uint16_t next;
	size_t cost; /* of the chunks, and the slots */
};

enum reorder_verdict { REORDER_TAKEN, REORDER_BAD_NUMBER, REORDER_NO_MEMORY };

/* Takes over the chunk, unless it objects. */
enum reorder_verdict reorder_insert(struct reorder *reorder, struct chunk *chunk);

/* The chunk that is `distance` after the next one due, or NULL. */
static inline struct chunk *reorder_at(const struct reorder *reorder, uint32_t distance)
{
	return distance < reorder->span
		       ? reorder->slots[(reorder->next + distance) & (reorder->capacity - 1)]
		       : NULL;
}

/* Gives up the next chunk, which must have come. */
struct chunk *reorder_pop(struct reorder *reorder);

/* Frees what it holds, and keeps its place in the sequence. */
void reorder_clear(struct reorder *reorder);

/* What all streams hold. */
size_t reorder_total(void);
