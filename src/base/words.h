/* Placing bytes as an adapter does. Programs watch memory that a peer writes: an aligned word is never
 * seen half written, and a message's ending is seen last. memcpy promises neither. */
#ifndef ROI_BASE_WORDS_H
#define ROI_BASE_WORDS_H

#include "base/util.h"

#include <string.h>

enum { WORD_SIZE = sizeof(uint64_t) };

/* The bytes that are stored last and in one piece, of `length` that end at `end`. */
static inline size_t ending_size(uintptr_t end, size_t length)
{
	return length >= 8 && end % 8 == 0 ? 8 : length >= 4 && end % 4 == 0 ? 4 : 1;
}

/* memcpy cuts a word in two only where it is given part of one. */
ALWAYS_INLINE void words_copy(uint8_t *to, const uint8_t *from, size_t length)
{
	size_t head = -(uintptr_t)to % WORD_SIZE, tail = ((uintptr_t)to + length) % WORD_SIZE;

	if (LIKELY(!(head | tail)) || length < head + WORD_SIZE) {
		memcpy(to, from, length);
		return;
	}
	memcpy(to, from, head);
	memcpy(to + head, from + head, length - head - tail);
	memcpy(to + length - tail, from + length - tail, tail);
}

ALWAYS_INLINE void words_copy_with_ending(uint8_t *to, const uint8_t *from, size_t length)
{
	size_t unit = ending_size((uintptr_t)to + length, length), body = length - unit;

	if (body)
		words_copy(to, from, body);
	if (unit == 8) {
		uint64_t word;

		memcpy(&word, from + body, sizeof word);
		__atomic_store_n((uint64_t *)(void *)(to + body), word, __ATOMIC_RELEASE);
	} else if (unit == 4) {
		uint32_t word;

		memcpy(&word, from + body, sizeof word);
		__atomic_store_n((uint32_t *)(void *)(to + body), word, __ATOMIC_RELEASE);
	} else {
		__atomic_store_n(to + body, from[body], __ATOMIC_RELEASE);
	}
}

#endif
