/* Wide frames, which replace MPA's between roi ends: a fixed header, the payload, and the payload's
 * CRC if CRCs are on and there is a payload. See docs/wire.md. */
#pragma once

#include "wire/crc32c.h"
#include "wire/terminate.h"

enum { WIDE_HEADER_SIZE = 56, WIDE_MAX_PAYLOAD = 1 << 20, WIDE_MAX_COPIED = 120 * 1024 };

static inline size_t wide_trailer_size(uint32_t payload_length, bool crc)
{
	return crc && payload_length ? CRC32C_SIZE : 0;
}

/* The header opens with the standard DDP header. */
void wide_encode(uint8_t *bytes, const struct segment *segment, bool crc);
enum term_code wide_decode(const uint8_t *bytes, bool crc, struct segment *segment);
