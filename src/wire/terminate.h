/* The Terminate message, and the one vocabulary of protocol errors. */
#ifndef ROI_WIRE_TERMINATE_H
#define ROI_WIRE_TERMINATE_H

#include "wire/rdmap.h"

/* A nibble of layer, a nibble of type and a byte of code, as on the wire. */
enum fault {
	FAULT_RDMAP_LOCAL = 0x0000,
	FAULT_RDMAP_BAD_STAG = 0x0100,
	FAULT_RDMAP_BOUNDS = 0x0101,
	FAULT_RDMAP_ACCESS = 0x0102,
	FAULT_RDMAP_WRONG_STREAM = 0x0103,
	FAULT_RDMAP_WRAP = 0x0104,
	FAULT_RDMAP_CANNOT_INVALIDATE = 0x0109,
	FAULT_RDMAP_VERSION = 0x0205,
	FAULT_RDMAP_OPCODE = 0x0206,
	FAULT_RDMAP_STREAM = 0x0207,
	FAULT_RDMAP_UNSPECIFIED = 0x02ff,
	FAULT_DDP_LOCAL = 0x1000,
	FAULT_TAGGED_BAD_STAG = 0x1100,
	FAULT_TAGGED_BOUNDS = 0x1101,
	FAULT_TAGGED_WRONG_STREAM = 0x1102,
	FAULT_TAGGED_WRAP = 0x1103,
	FAULT_TAGGED_VERSION = 0x1104,
	FAULT_UNTAGGED_QUEUE = 0x1201,
	FAULT_UNTAGGED_NO_BUFFER = 0x1202,
	FAULT_UNTAGGED_MSN = 0x1203,
	FAULT_UNTAGGED_OFFSET = 0x1204,
	FAULT_UNTAGGED_TOO_LONG = 0x1205,
	FAULT_UNTAGGED_VERSION = 0x1206,
	FAULT_MPA_CLOSED = 0x2001,
	FAULT_MPA_CRC = 0x2002,
	FAULT_MPA_MARKER = 0x2003,
	FAULT_MPA_START = 0x2004,
	FAULT_MPA_LOCAL = 0x2005,
	FAULT_MPA_IRD = 0x2006,
	FAULT_MPA_NO_RTR = 0x2007,
	FAULT_NONE = 0xffff,
};

enum { TERMINATE_MAX_SIZE = 4 + 2 + DDP_UNTAGGED_HEADER + RDMAP_READ_REQUEST_SIZE };

struct terminate {
	uint16_t fault; /* an enum fault, or any other value from a peer */
	bool has_header, has_read_request;
	uint16_t segment_length;	     /* the faulty segment's, with its header */
	uint8_t header[DDP_UNTAGGED_HEADER]; /* as it was on the wire; its first bit tells its size */
	uint8_t read_request[RDMAP_READ_REQUEST_SIZE];
};

/* Returns the length written, at most TERMINATE_MAX_SIZE. */
size_t terminate_encode(uint8_t *bytes, const struct terminate *terminate);

/* False if it is too short to name an error; parts that are cut short are left out. It undoes the
 * swapped bit fields of Linux's siw. */
bool terminate_decode(const uint8_t *bytes, size_t length, struct terminate *terminate);

/* A few words for any value. */
const char *fault_text(uint16_t fault);

#endif
