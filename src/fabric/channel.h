/* The fabric protocol's messages over a stream, for the manager and for its clients.
 *
 * No call blocks, and the holder serialises them. Each run of the holder's actor goes:
 *
 *	fabric_channel_on_event(channel, events);
 *	while (fabric_channel_receive(channel, &message))
 *		...
 *	if (!fabric_channel_flush(channel))
 *		... channel->failure says why; close it
 *
 * Outside a run, send and then flush, or kick the actor. */
#pragma once

#include "stream/stream.h"
#include "wire/fabric.h"

/* The most bytes that may wait for a peer that does not read. Passing it fails the channel. */
enum { FABRIC_MAX_BACKLOG = 1 << 20 };

/* It must not move while it has a stream. */
struct fabric_channel {
	struct stream *stream; /* NULL once closed */
	struct actor *actor;
	bool open;
	bool paused;	     /* set by the holder: flushing then does not watch for input */
	const char *failure; /* or NULL; it lasts until the channel is closed */

	uint8_t *output;
	size_t output_start, output_end, output_size;
	size_t input_start, input_end;
	uint8_t input[FABRIC_MAX_FRAME];
};

/* Takes over a stream from stream_dial() or stream_accept(). Without an actor, the holder waits for
 * fabric_channel_events() on the stream's descriptor, and for its deadline. */
void fabric_channel_init(struct fabric_channel *channel, struct stream *stream, struct actor *actor);

/* Dials a manager, and says hello with that id. A failure leaves a message (base/error.h). */
bool fabric_channel_dial(struct fabric_channel *channel, const struct stream_route *route,
			 struct actor *actor, uint32_t id);

/* Drops what is unsent. Closing twice is harmless, and so is closing one that is all zeros. */
void fabric_channel_close(struct fabric_channel *channel);

void fabric_channel_on_event(struct fabric_channel *channel, uint32_t events);

/* False if no whole message waits, or the channel has failed. A holder that stops before that must come
 * back by itself: the descriptor does not show what has been read ahead. */
bool fabric_channel_receive(struct fabric_channel *channel, struct fabric_message *message);

/* Queues a message, even before the stream is open. A failure shows at the next flush. */
void fabric_channel_send(struct fabric_channel *channel, const struct fabric_message *message);

/* Writes what it can, and sets the actor's watch and deadline. False if the channel has failed, which
 * includes the peer's closing it. */
bool fabric_channel_flush(struct fabric_channel *channel);

uint32_t fabric_channel_events(const struct fabric_channel *channel);

static inline size_t fabric_channel_backlog(const struct fabric_channel *channel)
{
	return channel->output_end - channel->output_start;
}
