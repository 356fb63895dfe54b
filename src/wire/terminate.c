#include "wire/terminate.h"

#include "wire/bytes.h"
#include "wire/ddp.h"

enum { CONTROL_SIZE = 4, LENGTH_SIZE = 2 };
enum { HAS_LENGTH = 0x80, HAS_HEADER = 0x40, HAS_READ_REQUEST = 0x20, STANDARD_FLAGS = 0xe0 };
enum { SIW_HAS_HEADER = 0x02, SIW_HAS_READ_REQUEST = 0x04, SIW_FLAGS = 0x07 };

static const struct {
	uint16_t term;
	const char *text;
} faults[] = {
	{TERM_RDMAP_LOCAL, "local failure in RDMAP"},
	{TERM_RDMAP_BAD_STAG, "invalid STag"},
	{TERM_RDMAP_BOUNDS, "range outside the region"},
	{TERM_RDMAP_ACCESS, "access denied by the region's rights"},
	{TERM_RDMAP_WRONG_STREAM, "STag not valid on this connection"},
	{TERM_RDMAP_WRAP, "tagged offset wraps"},
	{TERM_RDMAP_CANNOT_INVALIDATE, "STag cannot be invalidated"},
	{0x01ff, "unspecified protection error"},
	{TERM_RDMAP_VERSION, "unknown RDMAP version"},
	{TERM_RDMAP_OPCODE, "unexpected opcode"},
	{TERM_RDMAP_STREAM, "operation fatal to the connection"},
	{0x0208, "operation fatal to the device"},
	{0x0209, "STag cannot be invalidated"},
	{TERM_RDMAP_UNSPECIFIED, "unspecified operation error"},
	{TERM_DDP_LOCAL, "malformed segment or local failure in DDP"},
	{TERM_TAGGED_BAD_STAG, "invalid STag"},
	{TERM_TAGGED_BOUNDS, "range outside the region"},
	{TERM_TAGGED_WRONG_STREAM, "STag not valid on this connection"},
	{TERM_TAGGED_WRAP, "tagged offset wraps"},
	{TERM_TAGGED_VERSION, "unknown DDP version"},
	{TERM_UNTAGGED_QUEUE, "invalid queue number"},
	{TERM_UNTAGGED_NO_BUFFER, "no receive buffer"},
	{TERM_UNTAGGED_MSN, "message sequence number out of range"},
	{TERM_UNTAGGED_OFFSET, "invalid message offset"},
	{TERM_UNTAGGED_TOO_LONG, "message too long for the receive buffer"},
	{TERM_UNTAGGED_VERSION, "unknown DDP version"},
	{TERM_MPA_CLOSED, "TCP connection closed or lost"},
	{TERM_MPA_CRC, "CRC mismatch"},
	{TERM_MPA_MARKER, "marker disagrees with the frame's length"},
	{TERM_MPA_START, "invalid start-up frame"},
	{TERM_MPA_LOCAL, "local failure in MPA"},
	{TERM_MPA_IRD, "inbound Read depth too small"},
	{TERM_MPA_NO_RTR, "no matching ready-to-receive message"},
};

static const char *known_text(uint16_t term)
{
	for (size_t i = 0; i < sizeof faults / sizeof faults[0]; i++)
		if (faults[i].term == term)
			return faults[i].text;
	return NULL;
}

const char *term_text(uint16_t term)
{
	/* RDMAP's local failure may carry any code. */
	const char *text = known_text(term >> 8 ? term : TERM_RDMAP_LOCAL);

	return text ? text : "unknown error";
}

size_t terminate_encode(uint8_t *bytes, const struct terminate *terminate)
{
	size_t length = CONTROL_SIZE;

	put_be16(bytes, terminate->term);
	put_be16(bytes + 2, 0);
	if (terminate->has_header) {
		size_t header_size = ddp_header_size(terminate->header[0]);

		bytes[2] |= HAS_LENGTH | HAS_HEADER;
		put_be16(bytes + length, terminate->segment_length);
		memcpy(bytes + length + LENGTH_SIZE, terminate->header, header_size);
		length += LENGTH_SIZE + header_size;
	}
	if (terminate->has_read_request) {
		bytes[2] |= HAS_READ_REQUEST;
		memcpy(bytes + length, terminate->read_request, RDMAP_READ_REQUEST_SIZE);
		length += RDMAP_READ_REQUEST_SIZE;
	}
	return length;
}

static uint16_t swap_layer_and_type(uint16_t term)
{
	return (uint16_t)((term & 0xf000) >> 4 | (term & 0x0f00) << 4 | (term & 0x00ff));
}

/* The flags tell. With none, only an error that makes sense swapped and no sense as it is does. */
static bool is_swapped(uint16_t term, uint8_t flags)
{
	if (flags & STANDARD_FLAGS)
		return false;
	return flags & SIW_FLAGS || (!known_text(term) && known_text(swap_layer_and_type(term)));
}

/* Returns the bytes that it used, or 0 if they are cut short. */
static size_t decode_header(const uint8_t *bytes, size_t length, bool swapped,
			    struct terminate *terminate)
{
	if (length <= LENGTH_SIZE)
		return 0;

	size_t header_size = ddp_header_size(bytes[LENGTH_SIZE]);

	if (length < LENGTH_SIZE + header_size)
		return 0;
	terminate->has_header = true;
	/* siw counts the payload alone. */
	terminate->segment_length = (uint16_t)(get_be16(bytes) + (swapped ? header_size : 0));
	memcpy(terminate->header, bytes + LENGTH_SIZE, header_size);
	return LENGTH_SIZE + header_size;
}

bool terminate_decode(const uint8_t *bytes, size_t length, struct terminate *terminate)
{
	*terminate = (struct terminate){0};
	if (length < CONTROL_SIZE)
		return false;

	uint16_t term = get_be16(bytes);
	uint8_t flags = bytes[2];
	bool swapped = is_swapped(term, flags);
	size_t used = CONTROL_SIZE;

	terminate->term = swapped ? swap_layer_and_type(term) : term;
	if (flags & (swapped ? SIW_HAS_HEADER : HAS_HEADER)) {
		used += decode_header(bytes + used, length - used, swapped, terminate);
		if (!terminate->has_header)
			return true;
	}
	if (flags & (swapped ? SIW_HAS_READ_REQUEST : HAS_READ_REQUEST) &&
	    length - used >= RDMAP_READ_REQUEST_SIZE) {
		terminate->has_read_request = true;
		memcpy(terminate->read_request, bytes + used, RDMAP_READ_REQUEST_SIZE);
	}
	return true;
}
