#include "wire/ipv4.h"

#include "wire/bytes.h"

enum { ADDRESS_IN_GID = 12, VERSION_AND_WORDS = 0x45, DO_NOT_FRAGMENT = 0x40 };

static uint16_t checksum(const uint8_t *bytes)
{
	uint32_t sum = 0;

	for (size_t i = 0; i < IPV4_HEADER; i += 2)
		sum += get_be16(bytes + i);
	while (sum >> 16)
		sum = (sum & 0xffff) + (sum >> 16);
	return (uint16_t)~sum;
}

void ipv4_header_encode(uint8_t *bytes, const struct ipv4_header *header, const uint8_t source[16],
			const uint8_t destination[16])
{
	memset(bytes, 0, IPV4_HEADER);
	bytes[0] = VERSION_AND_WORDS;
	bytes[1] = header->traffic_class;
	put_be16(bytes + 2, (uint16_t)(IPV4_HEADER + header->length));
	bytes[6] = DO_NOT_FRAGMENT;
	bytes[8] = header->hop_limit;
	bytes[9] = header->protocol;
	memcpy(bytes + 12, source + ADDRESS_IN_GID, 4);
	memcpy(bytes + 16, destination + ADDRESS_IN_GID, 4);
	put_be16(bytes + 10, checksum(bytes));
}
