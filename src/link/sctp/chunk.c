/* Chunks' memory. A long draft becomes a chunk without a copy, and is used again: with malloc() alone
 * the heap would grow and shrink with each burst. Such chunks are few, as they take more memory than
 * they count for. */
#include "link/sctp/chunk.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_REUSABLE = 96, SHORTEST_REUSABLE = 4096 };

static struct chunk *spares, *draft;
static unsigned reusable_count;
static uint8_t last_resort[MAX_MESSAGE];

uint8_t *chunk_draft(void)
{
	if (!draft && spares) {
		draft = spares;
		spares = draft->next;
	} else if (!draft && reusable_count < MOST_REUSABLE) {
		draft = malloc(sizeof *draft + MAX_MESSAGE);
		reusable_count += draft != NULL;
	}
	return draft ? draft->bytes : last_resort;
}

struct chunk *chunk_from_draft(struct chunk *start, size_t length)
{
	bool adopts = draft && !start && length >= SHORTEST_REUSABLE;
	size_t have = start ? start->length : 0;
	struct chunk *chunk = adopts ? draft : malloc(sizeof *chunk + have + length);

	if (!chunk)
		return NULL;
	if (adopts)
		draft = NULL;
	else
		memcpy(chunk->bytes + have, draft ? draft->bytes : last_resort, length);
	if (start)
		memcpy(chunk->bytes, start->bytes, have);
	chunk_free(start);
	/* An assignment could also write the structure's padding, where the first bytes lie. */
	memset(chunk, 0, offsetof(struct chunk, bytes));
	chunk->length = (uint32_t)(have + length);
	chunk->reusable = adopts;
	return chunk;
}

void chunk_free(struct chunk *chunk)
{
	if (chunk && chunk->reusable) {
		chunk->next = spares;
		spares = chunk;
	} else {
		free(chunk);
	}
}

void chunks_trim(void)
{
	for (struct chunk *chunk; (chunk = spares); reusable_count--) {
		spares = chunk->next;
		free(chunk);
	}
}
