/* cmocka, a seeded generator, and bytes written as hex. */
#ifndef ROI_TESTS_SEEDED_H
#define ROI_TESTS_SEEDED_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* SplitMix64. */
static inline uint64_t draw(uint64_t *seed)
{
	uint64_t bits = *seed += 0x9e3779b97f4a7c15;

	bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
	bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
	return bits ^ bits >> 31;
}

/* From 0 to `most`, with every order of magnitude alike. */
static inline uint32_t draw_length(uint64_t *seed, uint32_t most)
{
	uint32_t limit = most >> draw(seed) % (32 - __builtin_clz(most | 1));

	return draw(seed) % 16 ? draw(seed) % (limit + 1) : limit;
}

static inline void draw_bytes(uint64_t *seed, uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = (uint8_t)draw(seed);
}

struct bytes {
	size_t length;
	uint8_t at[1024];
};

/* Spaces are skipped. */
static inline struct bytes hex(const char *text)
{
	struct bytes bytes = {0};

	for (text += strspn(text, " "); *text; text += 2, text += strspn(text, " "))
		bytes.at[bytes.length++] = (uint8_t)strtoul((char[]){text[0], text[1], 0}, NULL, 16);
	return bytes;
}

static inline void assert_hex(const uint8_t *bytes, size_t length, const char *text)
{
	struct bytes expected = hex(text);

	assert_int_equal(length, expected.length);
	assert_memory_equal(bytes, expected.at, length);
}

#define REQUEST_KEY "4d504120494420526571204672616d65 "
#define REPLY_KEY "4d504120494420526570204672616d65 "

#endif
