/* MPA's frames (RFC 5044, 4.1 to 4.4): length, pad, markers and CRC around one DDP segment, the ULPDU.
 */
#pragma once

#include "wire/terminate.h"

enum {
	FPDU_ULPDU_AT = 2,
	FPDU_MIN_MULPDU = 128,
	FPDU_MAX_MULPDU = 64768,
	FPDU_MAX_SIZE = 66064, /* the longest that a length field can describe, with markers */
};

/* One direction of a connection. */
struct fpdu_flow {
	bool crc, markers;
	uint16_t phase; /* the next frame's distance from the last place for a marker */
};

/* The size on the wire of the next frame, if its ULPDU has this length. */
size_t fpdu_size(const struct fpdu_flow *flow, size_t ulpdu_length);

/* The longest ULPDU whose frame is sure to fit in `room`, whatever the phase. It may be 0. */
size_t fpdu_capacity(const struct fpdu_flow *flow, size_t room);

/* Builds a frame in place around the ULPDU at `bytes + FPDU_ULPDU_AT`, and returns its size. */
size_t fpdu_seal(struct fpdu_flow *flow, uint8_t *bytes, size_t ulpdu_length);

/* The size of the frame that starts with these bytes, or, if they are too few to tell, the number
 * that would do. The frame is whole if that is at most `available`. */
size_t fpdu_measure(const struct fpdu_flow *flow, const uint8_t *bytes, size_t available);

/* Steps over a frame of this size. */
void fpdu_skip(struct fpdu_flow *flow, size_t size);

/* Checks a whole frame and removes its markers, leaving the ULPDU at `bytes + FPDU_ULPDU_AT`. */
enum term_code fpdu_open(struct fpdu_flow *flow, uint8_t *bytes, size_t size, size_t *ulpdu_length);
