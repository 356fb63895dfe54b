#include "wire/ddp.h"

#include "wire/bytes.h"

enum { DDP_TAGGED = 0x80, DDP_LAST = 0x40, DDP_VERSION_MASK = 0x03, DDP_VERSION = 1 };

size_t ddp_encode(uint8_t *bytes, const struct segment *segment)
{
	uint8_t control = segment->flags & SEGMENT_LAST ? DDP_LAST | DDP_VERSION : DDP_VERSION;

	bytes[1] = segment->ulp;
	put_be32(bytes + 2, segment->stag);
	if (segment->flags & SEGMENT_TAGGED) {
		bytes[0] = control | DDP_TAGGED;
		put_be64(bytes + 6, segment->tagged_offset);
		return DDP_TAGGED_HEADER;
	}
	bytes[0] = control;
	put_be32(bytes + 6, segment->queue);
	put_be32(bytes + 10, segment->msn);
	put_be32(bytes + 14, segment->message_offset);
	return DDP_UNTAGGED_HEADER;
}

enum term_code ddp_decode(const uint8_t *bytes, size_t length, struct segment *segment)
{
	*segment = (struct segment){0};
	/* No code is assigned to a segment that is shorter than its header. */
	if (length == 0 || length < ddp_header_size(bytes[0]))
		return TERM_DDP_LOCAL;

	uint8_t control = bytes[0];
	bool known = (control & DDP_VERSION_MASK) == DDP_VERSION;

	segment->ulp = bytes[1];
	segment->flags = control & DDP_LAST ? SEGMENT_LAST : 0;
	segment->length = (uint32_t)(length - ddp_header_size(control));
	segment->stag = get_be32(bytes + 2);
	if (control & DDP_TAGGED) {
		segment->flags |= SEGMENT_TAGGED;
		segment->tagged_offset = get_be64(bytes + 6);
		return known ? TERM_NONE : TERM_TAGGED_VERSION;
	}

	uint32_t queue = get_be32(bytes + 6);

	segment->queue = queue < QUEUE_UNKNOWN ? (uint8_t)queue : QUEUE_UNKNOWN;
	segment->msn = get_be32(bytes + 10);
	segment->message_offset = get_be32(bytes + 14);
	return known ? TERM_NONE : TERM_UNTAGGED_VERSION;
}
