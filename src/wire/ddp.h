/* DDP headers (RFC 5041, 4.1 to 4.3). */
#pragma once

#include "wire/terminate.h"

/* The size of the header that starts with this byte. */
static inline size_t ddp_header_size(uint8_t first_byte)
{
	return first_byte & 0x80 ? DDP_TAGGED_HEADER : DDP_UNTAGGED_HEADER;
}

/* Writes the standard part of `segment`, and returns its size. */
size_t ddp_encode(uint8_t *bytes, const struct segment *segment);

/* Reads the header of a segment of `length` bytes in all. TERM_NONE, or what is wrong with it. */
enum term_code ddp_decode(const uint8_t *bytes, size_t length, struct segment *segment);
