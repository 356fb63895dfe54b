/* Placing bytes as an adapter does. Programs watch memory that a peer writes: an aligned word is never
 * seen half written, and a message's ending is seen last. memcpy promises neither. */
#pragma once

#include "base/util.h"

#include <string.h>

enum { WORD_SIZE = sizeof(uint64_t) };

/* The bytes that are stored last and in one piece, of `length` that end at `end`. */
static inline size_t ending_size(uintptr_t end, size_t length)
{
	return length >= 8 && end % 8 == 0 ? 8 : length >= 4 && end % 4 == 0 ? 4 : 1;
}

/* The kernel's copies, and memcpy's long ones, are string instructions. AMD's go a byte at a time if
 * the destination lies less than this far ahead of the source, counting within a page. */
enum { CLOSE_AHEAD = 64, SHORTER_THAN_A_STRING = 1024 };

static inline bool string_copy_tears(uintptr_t to, const void *from)
{
	return (to - (uintptr_t)from - 1) % 4096 < CLOSE_AHEAD - 1;
}

/* A place to copy from, in a buffer with CLOSE_AHEAD bytes to spare. */
static inline uint8_t *untearing_source(uintptr_t to, void *buffer)
{
	return (uint8_t *)buffer + (string_copy_tears(to, buffer) ? CLOSE_AHEAD : 0);
}

/* Otherwise memcpy cuts a word in two only where it is given part of one. */
ALWAYS_INLINE void words_copy(uint8_t *to, const uint8_t *from, size_t length)
{
	while (length > SHORTER_THAN_A_STRING && UNLIKELY(string_copy_tears((uintptr_t)to, from))) {
		size_t part = SHORTER_THAN_A_STRING - (uintptr_t)to % WORD_SIZE;

		/* A length that it knew would have the compiler use a string instruction itself. */
		__asm__("" : "+r"(part));
		memcpy(to, from, part);
		to += part, from += part, length -= part;
	}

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
