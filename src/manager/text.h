/* A policy as it was written. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

/* All zeros is none, which is not the same as an empty one. */
struct text {
	char *bytes;
	size_t length;
};

static inline bool text_equals(const struct text *a, const struct text *b)
{
	if (!a->bytes || !b->bytes)
		return a->bytes == b->bytes;
	return a->length == b->length && !memcmp(a->bytes, b->bytes, a->length);
}

/* Frees `*to`, and leaves `*from` as none. */
static inline void text_move(struct text *to, struct text *from)
{
	free(to->bytes);
	*to = *from;
	*from = (struct text){0};
}
