/* MPA's start-up frames (RFC 5044, 7.1.1, and RFC 6581, 6). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
	MPA_HEADER_SIZE = 20,
	MPA_MAX_PRIVATE_DATA = 512, /* with the enhanced word */
	MPA_ENHANCED_SIZE = 4,
	MPA_MAX_FRAME = MPA_HEADER_SIZE + MPA_MAX_PRIVATE_DATA,
	MPA_DEPTH_UNSTATED = 0x3fff, /* an IRD or ORD that is left to the programs */
};

enum mpa_kind { MPA_REQUEST, MPA_REPLY };

enum mpa_flags {
	MPA_MARKERS = 0x80, /* the sender wants to receive them */
	MPA_CRC = 0x40,
	MPA_REJECTED = 0x20,
	MPA_ENHANCED = 0x10,
	/* roi's own. The answer differs from the offer because siw echoes reserved flags. */
	MPA_ROI_OFFER = 0x01,
	MPA_ROI_CONSENT = 0x02,
	MPA_ROI_MASK = 0x03,
	MPA_ROI_TRUNKS = 0x08, /* with either. Release 0.1.0 lacks it. */
};

/* The forms of ready-to-receive message, most preferred first. */
enum mpa_rtr { RTR_WRITE = 1 << 0, RTR_READ = 1 << 1, RTR_SEND = 1 << 2, RTR_ANY = 0x7 };

struct mpa_frame {
	uint8_t flags; /* enum mpa_flags */
	uint8_t revision;
	/* With MPA_ENHANCED. */
	bool peer_to_peer;
	uint8_t rtr; /* enum mpa_rtr */
	uint16_t ird, ord;
	/* The program's own part. */
	uint16_t private_length;
	const uint8_t *private_data;
};

enum mpa_verdict {
	MPA_WHOLE,
	MPA_PARTIAL,
	MPA_BAD_KEY,
	MPA_BAD_REVISION,
	MPA_BAD_LENGTH,
};

/* Returns the length written. The private data must fit. */
size_t mpa_encode(uint8_t *bytes, enum mpa_kind kind, const struct mpa_frame *frame);

/* Judges the first `length` bytes of a frame, refusing it at the first wrong byte of its key. `*size`
 * is the length of the frame as far as that is known. The private data stays in `bytes`. */
enum mpa_verdict mpa_decode(const uint8_t *bytes, size_t length, enum mpa_kind kind,
			    struct mpa_frame *frame, size_t *size);

/* The enhanced word (RFC 6581, 9), which SCTP uses too. It is taken from the front of the private data.
 */
void mpa_put_enhanced_word(uint8_t *bytes, const struct mpa_frame *frame);
void mpa_take_enhanced_word(struct mpa_frame *frame);
