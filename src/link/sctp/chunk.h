/* Chunks, and the memory that they are received or composed in. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	MAX_MESSAGE = 1 << 16, /* that is taken from a peer */
	SSN_SIZE = 2,
	CHUNK_OVERHEAD = 512, /* so that limits in bytes also limit the number of chunks */
};

struct chunk {
	struct chunk *next; /* while it waits to be sent, or is spare */
	uint32_t protocol;
	uint32_t length;
	uint16_t stream;
	bool offered, placed; /* ahead of its turn */
	bool reusable;	      /* it has room for MAX_MESSAGE bytes */
	uint8_t bytes[];      /* from the sequence number on */
};

static inline uint32_t chunk_cost(size_t length)
{
	return (uint32_t)length + CHUNK_OVERHEAD;
}

/* Room for MAX_MESSAGE bytes, until the next call here. */
uint8_t *chunk_draft(void);

/* A chunk with the draft's first bytes, after those of `start` if there is one, which it replaces.
 * NULL if out of memory. */
struct chunk *chunk_from_draft(struct chunk *start, size_t length);

void chunk_free(struct chunk *chunk);

/* Frees the memory that is kept for reuse. */
void chunks_trim(void);
