#include "wire/wide.h"

#include "wire/bytes.h"
#include "wire/ddp.h"

enum {
	FLAGS_AT = 18,
	CONTROL_AT = 19,
	LENGTH_AT = 20,
	ACK_AT = 24,
	MESSAGE_LENGTH_AT = 28,
	IMMEDIATE_AT = 32,
	TARGET_AT = 40,
	CHANNEL_AT = 44,
	RESERVED_AT = 48,
	CRC_AT = 52,
};

/* They travel with the values that they have in memory. The other two are in the DDP header. */
enum { WIDE_FLAGS = UINT8_MAX & ~(SEGMENT_TAGGED | SEGMENT_LAST) };

void wide_encode(uint8_t *bytes, const struct segment *segment, bool crc)
{
	put_be32(bytes + DDP_TAGGED_HEADER, 0);
	ddp_encode(bytes, segment);
	bytes[FLAGS_AT] = segment->flags & WIDE_FLAGS;
	bytes[CONTROL_AT] = segment->control;
	put_be32(bytes + LENGTH_AT, segment->length);
	put_be32(bytes + ACK_AT, segment->ack);
	put_be32(bytes + MESSAGE_LENGTH_AT, segment->message_length);
	put_be64(bytes + IMMEDIATE_AT, segment->immediate);
	put_be32(bytes + TARGET_AT, segment->target);
	put_be32(bytes + CHANNEL_AT, segment->channel);
	put_be32(bytes + RESERVED_AT, 0);
	if (crc)
		crc32c_put(bytes + CRC_AT, crc32c_add(CRC32C_START, bytes, CRC_AT));
	else
		put_be32(bytes + CRC_AT, 0);
}

enum term_code wide_decode(const uint8_t *bytes, bool crc, struct segment *segment)
{
	if (crc && !crc32c_matches(bytes + CRC_AT, crc32c_add(CRC32C_START, bytes, CRC_AT)))
		return TERM_MPA_CRC;

	enum term_code term = ddp_decode(bytes, DDP_UNTAGGED_HEADER, segment);

	segment->flags |= bytes[FLAGS_AT] & WIDE_FLAGS;
	segment->control = bytes[CONTROL_AT];
	segment->length = get_be32(bytes + LENGTH_AT);
	segment->ack = get_be32(bytes + ACK_AT);
	segment->message_length = get_be32(bytes + MESSAGE_LENGTH_AT);
	segment->immediate = get_be64(bytes + IMMEDIATE_AT);
	segment->target = get_be32(bytes + TARGET_AT);
	segment->channel = get_be32(bytes + CHANNEL_AT);
	if (term == TERM_NONE &&
	    segment->length > (segment->flags & (SEGMENT_COPIED | SEGMENT_NOTICE) ? WIDE_MAX_COPIED
										  : WIDE_MAX_PAYLOAD))
		return TERM_DDP_LOCAL;
	return term;
}
