/* IPv4 headers, for what is shown to programs and written to captures. */
#pragma once

#include <stdint.h>

enum { IPV4_HEADER = 20 };

struct ipv4_header {
	uint16_t length; /* of the payload */
	uint8_t traffic_class, hop_limit, protocol;
};

/* The addresses are GIDs. */
void ipv4_header_encode(uint8_t *bytes, const struct ipv4_header *header, const uint8_t source[16],
			const uint8_t destination[16]);
