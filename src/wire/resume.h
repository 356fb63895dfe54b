/* The framing of a byte stream that can resume on another path. See docs/wire.md. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	RESUME_ID_SIZE = 16,
	RESUME_PROOF_SIZE = 8,
	RESUME_MAX_ADDRESSES = 8,
	RESUME_MAX_OPTION = 2 + RESUME_PROOF_SIZE + RESUME_ID_SIZE + 16 * RESUME_MAX_ADDRESSES,
	RESUME_CALL_SIZE = RESUME_ID_SIZE + 4,
	RECORD_HEADER = 8,
	RECORD_MAX_DATA = 2 << 20,
	RECORD_SWITCH_SIZE = RECORD_HEADER + 4 + RESUME_PROOF_SIZE,
};

/* What one end says in its hello: where it can be called, and the secrets of a call. */
struct resume_terms {
	uint16_t port; /* 0: it does not resume */
	uint8_t address_count;
	uint8_t id[RESUME_ID_SIZE];	  /* a caller names the stream with it */
	uint8_t proof[RESUME_PROOF_SIZE]; /* this end shows it on each new path */
	uint8_t addresses[RESUME_MAX_ADDRESSES][16];
};

/* Returns the length written, at most RESUME_MAX_OPTION. */
size_t resume_terms_encode(uint8_t *bytes, const struct resume_terms *terms);
bool resume_terms_decode(const uint8_t *bytes, size_t length, struct resume_terms *terms);

enum record_type {
	RECORD_DATA = 1, /* with no bytes, a bare acknowledgement */
	RECORD_END = 2,
	RECORD_SWITCH = 3, /* the first on each new path: an epoch and the sender's proof follow */
};

struct record {
	uint8_t type;
	uint32_t length;
	uint32_t received; /* how many of the peer's bytes the sender has taken, modulo 2^32 */
};

void record_encode(uint8_t *bytes, const struct record *record);
struct record record_decode(const uint8_t *bytes);
