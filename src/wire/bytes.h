/* Big-endian integers at any alignment. */
#pragma once

#include <endian.h>
#include <stdint.h>
#include <string.h>

#define DEFINE_BIG_ENDIAN(bits)                                               \
	static inline uint##bits##_t get_be##bits(const uint8_t *bytes)       \
	{                                                                     \
		uint##bits##_t value;                                         \
		memcpy(&value, bytes, sizeof value);                          \
		return be##bits##toh(value);                                  \
	}                                                                     \
	static inline void put_be##bits(uint8_t *bytes, uint##bits##_t value) \
	{                                                                     \
		value = htobe##bits(value);                                   \
		memcpy(bytes, &value, sizeof value);                          \
	}

DEFINE_BIG_ENDIAN(16)
DEFINE_BIG_ENDIAN(32)
DEFINE_BIG_ENDIAN(64)
