/* The Terminate message (RFC 5040, 4.8), and the one vocabulary of protocol errors. */
#pragma once

#include "wire/rdmap.h"

/* A nibble of layer, a nibble of type and a byte of code, as on the wire. The codes are from
 * RFC 5040, 4.8; RFC 5041, 7.2; RFC 5044, 8; and RFC 6581, 8. */
enum term_code {
	TERM_RDMAP_LOCAL = 0x0000,
	TERM_RDMAP_BAD_STAG = 0x0100,
	TERM_RDMAP_BOUNDS = 0x0101,
	TERM_RDMAP_ACCESS = 0x0102,
	TERM_RDMAP_WRONG_STREAM = 0x0103,
	TERM_RDMAP_WRAP = 0x0104,
	TERM_RDMAP_CANNOT_INVALIDATE = 0x0109,
	TERM_RDMAP_VERSION = 0x0205,
	TERM_RDMAP_OPCODE = 0x0206,
	TERM_RDMAP_STREAM = 0x0207,
	TERM_RDMAP_UNSPECIFIED = 0x02ff,
	TERM_DDP_LOCAL = 0x1000,
	TERM_TAGGED_BAD_STAG = 0x1100,
	TERM_TAGGED_BOUNDS = 0x1101,
	TERM_TAGGED_WRONG_STREAM = 0x1102,
	TERM_TAGGED_WRAP = 0x1103,
	TERM_TAGGED_VERSION = 0x1104,
	TERM_UNTAGGED_QUEUE = 0x1201,
	TERM_UNTAGGED_NO_BUFFER = 0x1202,
	TERM_UNTAGGED_MSN = 0x1203,
	TERM_UNTAGGED_OFFSET = 0x1204,
	TERM_UNTAGGED_TOO_LONG = 0x1205,
	TERM_UNTAGGED_VERSION = 0x1206,
	TERM_MPA_CLOSED = 0x2001,
	TERM_MPA_CRC = 0x2002,
	TERM_MPA_MARKER = 0x2003,
	TERM_MPA_START = 0x2004,
	TERM_MPA_LOCAL = 0x2005,
	TERM_MPA_IRD = 0x2006,
	TERM_MPA_NO_RTR = 0x2007,
	TERM_NONE = 0xffff,
};

enum { TERMINATE_MAX_SIZE = 4 + 2 + DDP_UNTAGGED_HEADER + RDMAP_READ_REQUEST_SIZE };

struct terminate {
	uint16_t term; /* an enum term_code, or any other value from a peer */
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
const char *term_text(uint16_t term);
