#include "wire/datagram.h"

#include "wire/bytes.h"
#include "wire/ipv4.h"

enum {
	GID_SIZE = 16,
	MAPPED_PREFIX = 12,
	PROTOCOL_UDP = 17,
	PROTOCOL_INFINIBAND = 0x1b,
	UDP_HEADER = 8,
	/* What InfiniBand adds to a payload: transport and datagram headers, and a CRC. */
	TRANSPORT_OVERHEAD = 12 + 8 + 4,
	QP_NUMBER_MASK = 0xffffff,
	BY_LID = 1 << 24, /* beside the source's number */
	MULTICAST_IMMEDIATE = 1 << 0,
	MULTICAST_SOLICITED = 1 << 1,
};

static const uint8_t multicast_magic[] = {0x89, 'r', 'o', 'i', 2};

struct segment datagram_to_segment(const struct datagram *datagram)
{
	return (struct segment){
		.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
		.flags = SEGMENT_LAST | (datagram->has_immediate ? SEGMENT_IMMEDIATE : 0) |
			 (datagram->solicited ? SEGMENT_SOLICITED : 0),
		.queue = QUEUE_CONTROL,
		.control = CONTROL_DATAGRAM,
		.length = datagram->length,
		.msn = datagram->qkey,
		.message_offset = (uint32_t)datagram->pkey << 16 |
				  (uint32_t)datagram->traffic_class << 8 | datagram->hop_limit,
		.stag = datagram->source_qp | (datagram->is_by_lid ? BY_LID : 0),
		.immediate = datagram->immediate,
		.message_length = datagram->length,
		.target = datagram->target_qp,
	};
}

bool datagram_from_segment(const struct segment *segment, struct datagram *datagram)
{
	*datagram = (struct datagram){
		.source_qp = segment->stag & QP_NUMBER_MASK,
		.target_qp = segment->target,
		.qkey = segment->msn,
		.pkey = (uint16_t)(segment->message_offset >> 16),
		.traffic_class = (uint8_t)(segment->message_offset >> 8),
		.hop_limit = (uint8_t)segment->message_offset,
		.has_immediate = segment->flags & SEGMENT_IMMEDIATE,
		.solicited = segment->flags & SEGMENT_SOLICITED,
		.is_by_lid = segment->stag & BY_LID,
		.immediate = segment->immediate,
		.length = segment->length,
	};
	return !(segment->flags & SEGMENT_TAGGED) && segment->queue == QUEUE_CONTROL &&
	       segment->control == CONTROL_DATAGRAM;
}

void multicast_encode(uint8_t *header, const struct datagram *datagram, const uint8_t group[16])
{
	memcpy(header, multicast_magic, sizeof multicast_magic);
	header[5] = (datagram->has_immediate ? MULTICAST_IMMEDIATE : 0) |
		    (datagram->solicited ? MULTICAST_SOLICITED : 0);
	put_be16(header + 6, datagram->pkey);
	put_be32(header + 8, datagram->source_qp);
	put_be32(header + 12, datagram->qkey);
	put_be64(header + 16, datagram->immediate);
	memcpy(header + 24, group, GID_SIZE);
	header[40] = datagram->traffic_class;
	header[41] = datagram->hop_limit;
	put_be16(header + 42, (uint16_t)datagram->length);
	put_be64(header + 44, datagram->serial);
}

bool multicast_decode(const uint8_t *packet, size_t length, struct datagram *datagram,
		      uint8_t group[16])
{
	if (length < MULTICAST_HEADER || memcmp(packet, multicast_magic, sizeof multicast_magic) != 0 ||
	    get_be16(packet + 42) != length - MULTICAST_HEADER)
		return false;
	*datagram = (struct datagram){
		.source_qp = get_be32(packet + 8) & QP_NUMBER_MASK,
		.target_qp = QP_NUMBER_MASK,
		.qkey = get_be32(packet + 12),
		.pkey = get_be16(packet + 6),
		.traffic_class = packet[40],
		.hop_limit = packet[41],
		.has_immediate = packet[5] & MULTICAST_IMMEDIATE,
		.solicited = packet[5] & MULTICAST_SOLICITED,
		.immediate = get_be64(packet + 16),
		.length = get_be16(packet + 42),
		.serial = get_be64(packet + 44),
	};
	memcpy(group, packet + 24, GID_SIZE);
	return true;
}

static bool is_ipv4(const uint8_t gid[16])
{
	static const uint8_t mapped[MAPPED_PREFIX] = {[10] = 0xff, [11] = 0xff};

	return memcmp(gid, mapped, sizeof mapped) == 0;
}

static uint32_t transport_length(const struct datagram *datagram)
{
	return TRANSPORT_OVERHEAD + (datagram->has_immediate ? 4U : 0) + ((datagram->length + 3) & ~3U);
}

void global_route_header_encode(uint8_t *header, const struct datagram *datagram,
				const uint8_t source[16], const uint8_t destination[16])
{
	put_be32(header, 6U << 28 | (uint32_t)datagram->traffic_class << 20);
	put_be16(header + 4, (uint16_t)transport_length(datagram));
	header[6] = PROTOCOL_INFINIBAND;
	header[7] = datagram->hop_limit;
	memcpy(header + 8, source, GID_SIZE);
	memcpy(header + 24, destination, GID_SIZE);
}

bool network_header_encode(uint8_t *header, const struct datagram *datagram, const uint8_t source[16],
			   const uint8_t destination[16])
{
	uint32_t length = UDP_HEADER + transport_length(datagram);

	/* IPv6's header has the same form. */
	if (!is_ipv4(source) || !is_ipv4(destination)) {
		global_route_header_encode(header, datagram, source, destination);
		put_be16(header + 4, (uint16_t)length);
		header[6] = PROTOCOL_UDP;
		return false;
	}
	memset(header, 0, NETWORK_HEADER - IPV4_HEADER);
	ipv4_header_encode(header + NETWORK_HEADER - IPV4_HEADER,
			   &(struct ipv4_header){(uint16_t)length, datagram->traffic_class,
						 datagram->hop_limit, PROTOCOL_UDP},
			   source, destination);
	return true;
}
