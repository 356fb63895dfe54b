/* Notices: what a lane must get across by itself, since no queue pair would send it again. Those are
 * the opening and closing of channels, last words, and unreliable traffic. Each is copied, and kept
 * until the peer has counted it. With the lane's lock held. */
#pragma once

#include "link/link.h"
#include "wire/rdmap.h"

enum {
	/* Unreliable traffic waits while this much is kept. */
	OUTBOX_WINDOW = 4 << 20,
	/* A peer that opens channels and leaves this much uncounted loses the lane. */
	OUTBOX_LIMIT = 32 << 20,
};

struct lane;

struct outbox {
	struct notice *unsent, *first, *last;
	size_t size;
	uint32_t confirmed, sent; /* counts of notices */
	uint32_t received;
	size_t untold; /* the size of those that the peer does not know to be received */
	bool owes_count;
};

/* A control message for a channel, or with 0 for the lane. */
static inline struct segment control_segment(uint32_t channel, enum control_message control)
{
	return (struct segment){.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
				.flags = SEGMENT_LAST,
				.queue = QUEUE_CONTROL,
				.control = (uint8_t)control,
				.channel = channel};
}

/* `iov` holds the payload. With no memory for it, the lane is condemned. */
void outbox_add(struct lane *lane, const struct segment *segment, const struct iovec *iov);

/* Gives the carrier what it has not had. True if nothing is left. */
bool outbox_pump(struct lane *lane, unsigned flags);

void outbox_note_received(struct outbox *outbox, uint32_t length);

/* The peer has had so many. False if they were not sent. */
bool outbox_confirm(struct outbox *outbox, uint32_t count);

/* For a new carrier: all that are kept go again. */
void outbox_rewind(struct outbox *outbox);
void outbox_clear(struct outbox *outbox);
