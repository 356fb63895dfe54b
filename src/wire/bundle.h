/* A bundle: several short Sends and Writes as the payload of one CONTROL_BUNDLE segment. It travels
 * only in memory, so it is in host order. Each request is this header and its payload, padded to a
 * word. */
#pragma once

#include "wire/segment.h"

#include <stdbool.h>
#include <string.h>

struct bundled {
	uint64_t word; /* a Write's tagged offset, or a Send's immediate */
	uint32_t stag;
	uint16_t length;
	uint8_t ulp, flags;
};

static inline size_t bundled_size(uint32_t length)
{
	return sizeof(struct bundled) + ((length + 7) & ~7U);
}

/* Writes a request that has a payload at `at`, which is aligned for it, and returns its size. */
static inline size_t bundle_put(uint8_t *at, const struct bundled *request, const void *payload)
{
	struct bundled *header = (void *)at;
	size_t size = bundled_size(request->length);

	*header = *request;
	if (request->length == sizeof(uint64_t)) {
		memcpy(header + 1, payload, sizeof(uint64_t)); /* with no call */
	} else {
		/* The peer must not see what the padding held. */
		memset(at + size - sizeof(uint64_t), 0, sizeof(uint64_t));
		memcpy(header + 1, payload, request->length);
	}
	return size;
}

static inline bool is_bundle(const struct segment *segment)
{
	return !(segment->flags & SEGMENT_TAGGED) && segment->queue == QUEUE_CONTROL &&
	       segment->control == CONTROL_BUNDLE;
}

/* Takes the request at `*at` as a segment, and gives its payload. NULL if it runs past `end`. */
static inline const uint8_t *bundle_take(const uint8_t **at, const uint8_t *end,
					 struct segment *segment)
{
	const volatile struct bundled *shared = (const void *)*at;
	size_t left = (size_t)(end - *at);

	if (left < sizeof *shared)
		return NULL;

	/* Each is read once, since the peer may be changing them. */
	uint64_t word = shared->word;
	uint32_t length = shared->length;
	uint8_t flags = shared->flags | SEGMENT_LAST;

	if (left < bundled_size(length))
		return NULL;
	*segment = (struct segment){
		.ulp = shared->ulp,
		.flags = flags,
		.length = length,
		.tagged_offset = flags & SEGMENT_TAGGED ? word : 0,
		.stag = shared->stag,
		.immediate = flags & SEGMENT_TAGGED ? 0 : word,
		.message_length = length,
	};
	*at += bundled_size(length);
	return (const uint8_t *)(shared + 1);
}
