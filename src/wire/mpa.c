#include "wire/mpa.h"

#include "wire/bytes.h"

enum { KEY_SIZE = 16, FLAGS_AT = 16, REVISION_AT = 17, LENGTH_AT = 18 };
enum { HIGH_FLAG = 0x8000, LOW_FLAG = 0x4000, DEPTH_MASK = 0x3fff };

static const char *const keys[] = {
	[MPA_REQUEST] = "MPA ID Req Frame", [MPA_REPLY] = "MPA ID Rep Frame"};

static void put_half(uint8_t *bytes, bool high, bool low, uint16_t depth)
{
	put_be16(bytes,
		 (uint16_t)((high ? HIGH_FLAG : 0) | (low ? LOW_FLAG : 0) | (depth & DEPTH_MASK)));
}

void mpa_put_enhanced_word(uint8_t *bytes, const struct mpa_frame *frame)
{
	put_half(bytes, frame->peer_to_peer, frame->rtr & RTR_SEND, frame->ird);
	put_half(bytes + 2, frame->rtr & RTR_WRITE, frame->rtr & RTR_READ, frame->ord);
}

size_t mpa_encode(uint8_t *bytes, enum mpa_kind kind, const struct mpa_frame *frame)
{
	size_t size = MPA_HEADER_SIZE;

	memcpy(bytes, keys[kind], KEY_SIZE);
	bytes[FLAGS_AT] = frame->flags;
	bytes[REVISION_AT] = frame->revision;
	if (frame->flags & MPA_ENHANCED) {
		mpa_put_enhanced_word(bytes + size, frame);
		size += MPA_ENHANCED_SIZE;
	}
	if (frame->private_length)
		memcpy(bytes + size, frame->private_data, frame->private_length);
	size += frame->private_length;
	put_be16(bytes + LENGTH_AT, (uint16_t)(size - MPA_HEADER_SIZE));
	return size;
}

void mpa_take_enhanced_word(struct mpa_frame *frame)
{
	uint16_t first = get_be16(frame->private_data), second = get_be16(frame->private_data + 2);

	frame->ird = first & DEPTH_MASK;
	frame->ord = second & DEPTH_MASK;
	frame->peer_to_peer = first & HIGH_FLAG;
	if (frame->peer_to_peer)
		frame->rtr = (uint8_t)((first & LOW_FLAG ? RTR_SEND : 0) |
				       (second & HIGH_FLAG ? RTR_WRITE : 0) |
				       (second & LOW_FLAG ? RTR_READ : 0));
	frame->private_data += MPA_ENHANCED_SIZE;
	frame->private_length -= MPA_ENHANCED_SIZE;
}

static enum mpa_verdict decode_header(const uint8_t *bytes, enum mpa_kind kind, struct mpa_frame *frame)
{
	frame->flags = bytes[FLAGS_AT];
	frame->revision = bytes[REVISION_AT];
	frame->private_length = get_be16(bytes + LENGTH_AT);
	frame->private_data = bytes + MPA_HEADER_SIZE;
	if (frame->revision != 1 && frame->revision != 2)
		return MPA_BAD_REVISION;
	if (kind == MPA_REQUEST)
		frame->flags &= (uint8_t)~MPA_REJECTED;

	bool has_room = frame->private_length >= MPA_ENHANCED_SIZE;

	/* The flag is reserved in revision 1, and a rejection may merely echo it. */
	if (frame->revision == 1 || (frame->flags & MPA_REJECTED && !has_room))
		frame->flags &= (uint8_t)~MPA_ENHANCED;
	if (frame->private_length > MPA_MAX_PRIVATE_DATA || (frame->flags & MPA_ENHANCED && !has_room))
		return MPA_BAD_LENGTH;
	return MPA_WHOLE;
}

enum mpa_verdict mpa_decode(const uint8_t *bytes, size_t length, enum mpa_kind kind,
			    struct mpa_frame *frame, size_t *size)
{
	*frame = (struct mpa_frame){0};
	*size = MPA_HEADER_SIZE;
	if (memcmp(bytes, keys[kind], length < KEY_SIZE ? length : KEY_SIZE) != 0)
		return MPA_BAD_KEY;
	if (length < MPA_HEADER_SIZE)
		return MPA_PARTIAL;

	enum mpa_verdict verdict = decode_header(bytes, kind, frame);

	if (verdict != MPA_WHOLE)
		return verdict;
	*size += frame->private_length;
	if (length < *size)
		return MPA_PARTIAL;
	if (frame->flags & MPA_ENHANCED)
		mpa_take_enhanced_word(frame);
	return MPA_WHOLE;
}
