/* Unreliable datagrams: as segments on a link, as multicast packets, and as programs receive them. */
#pragma once

#include "wire/rdmap.h"

enum { MULTICAST_HEADER = 52, MULTICAST_PORT = 14791, NETWORK_HEADER = 40 };

struct datagram {
	uint32_t source_qp, target_qp;
	uint32_t qkey;
	uint16_t pkey;
	uint8_t traffic_class, hop_limit;
	bool has_immediate, solicited;
	bool is_by_lid; /* so that InfiniBand would give it no global route header */
	uint64_t immediate;
	uint32_t length;
	uint64_t serial; /* of a multicast packet: only its own copies have the same */
};

/* A unicast datagram is one segment. False if `segment` is something else. */
struct segment datagram_to_segment(const struct datagram *datagram);
bool datagram_from_segment(const struct segment *segment, struct datagram *datagram);

/* A multicast datagram is one UDP packet: this header, and the payload. */
void multicast_encode(uint8_t *header, const struct datagram *datagram, const uint8_t group[16]);
bool multicast_decode(const uint8_t *packet, size_t length, struct datagram *datagram,
		      uint8_t group[16]);

/* Writes the NETWORK_HEADER bytes that RoCE v2 puts before a datagram, between two GIDs. True if they
 * are IPv4's form. */
bool network_header_encode(uint8_t *header, const struct datagram *datagram, const uint8_t source[16],
			   const uint8_t destination[16]);

/* The same as InfiniBand has them. */
void global_route_header_encode(uint8_t *header, const struct datagram *datagram,
				const uint8_t source[16], const uint8_t destination[16]);
