/* RDMAP (RFC 5040, RFC 7306): opcodes, and the bodies of its fixed messages. */
#pragma once

#include "wire/segment.h"

#include <stdbool.h>
#include <stddef.h>

/* RFC 5040, 4.1, and RFC 7306, 4.1. */
enum rdmap_opcode {
	RDMAP_WRITE = 0x0,
	RDMAP_READ_REQUEST = 0x1,
	RDMAP_READ_RESPONSE = 0x2,
	RDMAP_SEND = 0x3,
	RDMAP_SEND_INVALIDATE = 0x4,
	RDMAP_SEND_SOLICITED = 0x5,
	RDMAP_SEND_SOLICITED_INVALIDATE = 0x6,
	RDMAP_TERMINATE = 0x7,
	RDMAP_IMMEDIATE = 0x8,
	RDMAP_IMMEDIATE_SOLICITED = 0x9,
	RDMAP_ATOMIC_REQUEST = 0xa,
	RDMAP_ATOMIC_RESPONSE = 0xb,
	RDMAP_EXTENSION = 0xf,
};

/* The parts of a segment's `ulp`. */
enum { RDMAP_VERSION_MASK = 0xc0, RDMAP_VERSION_1 = 0x40, RDMAP_OPCODE_MASK = 0x0f };

enum {
	RDMAP_READ_REQUEST_SIZE = 28,
	RDMAP_ATOMIC_REQUEST_SIZE = 52,
	RDMAP_ATOMIC_RESPONSE_SIZE = 12,
	RDMAP_IMMEDIATE_SIZE = 8,
};

struct read_request { /* RFC 5040, 4.4 */
	uint32_t sink_stag;
	uint64_t sink_offset;
	uint32_t length;
	uint32_t source_stag;
	uint64_t source_offset;
};

/* The last two travel only between roi ends. A Flush's `operand` is its length. */
enum atomic_operation {
	ATOMIC_FETCH_ADD = 0,
	ATOMIC_COMPARE_SWAP = 2,
	ATOMIC_WRITE = 14,
	ATOMIC_FLUSH = 15
};

/* A Flush's `compare`. */
enum { FLUSH_GLOBAL = 1 << 0, FLUSH_PERSISTENT = 1 << 1, FLUSH_WHOLE_REGION = 1 << 2 };

struct atomic_request {	    /* RFC 7306, 5.2.1 */
	uint32_t operation; /* the low four bits; perhaps not an enum atomic_operation */
	uint32_t id;
	uint32_t stag;
	uint64_t offset;
	uint64_t operand, operand_mask;
	uint64_t compare, compare_mask;
};

struct atomic_response { /* RFC 7306, 5.2.2 */
	uint32_t id;
	uint64_t original;
};

/* Each reads or writes exactly its message's size. */
void read_request_encode(uint8_t *bytes, const struct read_request *request);
void read_request_decode(const uint8_t *bytes, struct read_request *request);
void atomic_request_encode(uint8_t *bytes, const struct atomic_request *request);
void atomic_request_decode(const uint8_t *bytes, struct atomic_request *request);
void atomic_response_encode(uint8_t *bytes, const struct atomic_response *response);
void atomic_response_decode(const uint8_t *bytes, struct atomic_response *response);

/* The value that a known operation leaves in place of `original` (RFC 7306, 5.1). */
uint64_t atomic_result(const struct atomic_request *request, uint64_t original);
