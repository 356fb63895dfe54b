#include "wire/terminate.h"

#include "wire/bytes.h"
#include "wire/ddp.h"

enum { CONTROL_SIZE = 4, LENGTH_SIZE = 2 };
enum { HAS_LENGTH = 0x80, HAS_HEADER = 0x40, HAS_READ_REQUEST = 0x20, STANDARD_FLAGS = 0xe0 };
enum { SIW_HAS_HEADER = 0x02, SIW_HAS_READ_REQUEST = 0x04, SIW_FLAGS = 0x07 };

static const struct {
	uint16_t fault;
	const char *text;
} faults[] = {
	{FAULT_RDMAP_LOCAL, "local failure in RDMAP"},
	{FAULT_RDMAP_BAD_STAG, "invalid STag"},
	{FAULT_RDMAP_BOUNDS, "range outside the region"},
	{FAULT_RDMAP_ACCESS, "access denied by the region's rights"},
	{FAULT_RDMAP_WRONG_STREAM, "STag not valid on this connection"},
	{FAULT_RDMAP_WRAP, "tagged offset wraps"},
	{FAULT_RDMAP_CANNOT_INVALIDATE, "STag cannot be invalidated"},
	{0x01ff, "unspecified protection error"},
	{FAULT_RDMAP_VERSION, "unknown RDMAP version"},
	{FAULT_RDMAP_OPCODE, "unexpected opcode"},
	{FAULT_RDMAP_STREAM, "operation fatal to the connection"},
	{0x0208, "operation fatal to the device"},
	{0x0209, "STag cannot be invalidated"},
	{FAULT_RDMAP_UNSPECIFIED, "unspecified operation error"},
	{FAULT_DDP_LOCAL, "malformed segment or local failure in DDP"},
	{FAULT_TAGGED_BAD_STAG, "invalid STag"},
	{FAULT_TAGGED_BOUNDS, "range outside the region"},
	{FAULT_TAGGED_WRONG_STREAM, "STag not valid on this connection"},
	{FAULT_TAGGED_WRAP, "tagged offset wraps"},
	{FAULT_TAGGED_VERSION, "unknown DDP version"},
	{FAULT_UNTAGGED_QUEUE, "invalid queue number"},
	{FAULT_UNTAGGED_NO_BUFFER, "no receive buffer"},
	{FAULT_UNTAGGED_MSN, "message sequence number out of range"},
	{FAULT_UNTAGGED_OFFSET, "invalid message offset"},
	{FAULT_UNTAGGED_TOO_LONG, "message too long for the receive buffer"},
	{FAULT_UNTAGGED_VERSION, "unknown DDP version"},
	{FAULT_MPA_CLOSED, "TCP connection closed or lost"},
	{FAULT_MPA_CRC, "CRC mismatch"},
	{FAULT_MPA_MARKER, "marker disagrees with the frame's length"},
	{FAULT_MPA_START, "invalid start-up frame"},
	{FAULT_MPA_LOCAL, "local failure in MPA"},
	{FAULT_MPA_IRD, "inbound Read depth too small"},
	{FAULT_MPA_NO_RTR, "no matching ready-to-receive message"},
};

static const char *known_text(uint16_t fault)
{
	for (size_t i = 0; i < sizeof faults / sizeof faults[0]; i++)
		if (faults[i].fault == fault)
			return faults[i].text;
	return NULL;
}

const char *fault_text(uint16_t fault)
{
	/* RDMAP's local failure may carry any code. */
	const char *text = known_text(fault >> 8 ? fault : FAULT_RDMAP_LOCAL);

	return text ? text : "unknown error";
}

size_t terminate_encode(uint8_t *bytes, const struct terminate *terminate)
{
	size_t length = CONTROL_SIZE;

	put_be16(bytes, terminate->fault);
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

static uint16_t swap_layer_and_type(uint16_t fault)
{
	return (uint16_t)((fault & 0xf000) >> 4 | (fault & 0x0f00) << 4 | (fault & 0x00ff));
}

/* The flags tell. With none, only an error that makes sense swapped and no sense as it is does. */
static bool is_swapped(uint16_t fault, uint8_t flags)
{
	if (flags & STANDARD_FLAGS)
		return false;
	return flags & SIW_FLAGS || (!known_text(fault) && known_text(swap_layer_and_type(fault)));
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

	uint16_t fault = get_be16(bytes);
	uint8_t flags = bytes[2];
	bool swapped = is_swapped(fault, flags);
	size_t used = CONTROL_SIZE;

	terminate->fault = swapped ? swap_layer_and_type(fault) : fault;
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
