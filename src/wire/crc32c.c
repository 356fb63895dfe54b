#include "wire/crc32c.h"

#include <endian.h>
#include <isa-l/crc.h>
#include <string.h>

uint32_t crc32c_add(uint32_t sum, const void *bytes, size_t length)
{
	return length ? crc32_iscsi((unsigned char *)bytes, (int)length, sum) : sum;
}

void crc32c_put(uint8_t *field, uint32_t sum)
{
	uint32_t value = htole32(~sum);

	memcpy(field, &value, sizeof value);
}

bool crc32c_matches(const uint8_t *field, uint32_t sum)
{
	uint32_t value;

	memcpy(&value, field, sizeof value);
	return le32toh(value) == ~sum;
}
