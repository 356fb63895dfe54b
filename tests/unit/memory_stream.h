/* A stream in memory, so that a test decides where each read and write stops. */
#ifndef ROI_TESTS_MEMORY_STREAM_H
#define ROI_TESTS_MEMORY_STREAM_H

#include "stream/cursor.h"
#include "stream/stream.h"

#include <errno.h>
#include <stdlib.h>

/* One direction. It keeps all that was ever written. */
struct channel {
	uint8_t *bytes;
	size_t capacity, written, read;
	size_t write_limit, read_limit; /* offsets at which each must wait */
	size_t writes, reads;		/* calls */
	size_t buffered_from; /* if not 0, a read that stops here leaves the rest above the kernel */
	bool ended, reset;
	/* Sees each write that the stream took whole. */
	void (*observe)(const uint8_t *bytes, size_t length);
};

struct memory_stream {
	struct stream stream;
	struct channel *in, *out;
	uint32_t segment_size;
};

static inline struct channel channel_create(void)
{
	return (struct channel){.write_limit = SIZE_MAX, .read_limit = SIZE_MAX};
}

static inline uint8_t *channel_extend(struct channel *channel, size_t length)
{
	if (channel->written + length >= channel->capacity) {
		channel->capacity = 2 * (channel->written + length) + 1;

		uint8_t *bytes = realloc(channel->bytes, channel->capacity);

		if (!bytes)
			abort();
		channel->bytes = bytes;
	}
	channel->written += length;
	return channel->bytes + channel->written - length;
}

static inline struct memory_stream *memory_of(struct stream *stream)
{
	return CONTAINER_OF(stream, struct memory_stream, stream);
}

static inline ssize_t memory_read(struct stream *stream, const struct iovec *iov, int count)
{
	struct channel *in = memory_of(stream)->in;
	size_t length = MIN(iov_length(iov, count), MIN(in->written, in->read_limit) - in->read);

	if (in->read < in->buffered_from)
		length = MIN(length, in->buffered_from - in->read);
	stream->has_input = length && in->read + length == in->buffered_from;
	in->reads++;
	if (!length)
		return in->ended && in->read == in->written ? 0 : STREAM_AGAIN;
	cursor_scatter(&(struct cursor){iov, 0}, in->bytes + in->read, length);
	in->read += length;
	return (ssize_t)length;
}

static inline ssize_t memory_write(struct stream *stream, const struct iovec *iov, int count,
				   unsigned flags)
{
	struct channel *out = memory_of(stream)->out;
	size_t wanted = iov_length(iov, count), length = MIN(wanted, out->write_limit - out->written);

	(void)flags;
	out->writes++;
	if (out->reset || out->ended) {
		stream->error = EPIPE;
		return STREAM_FAILED;
	}
	if (!length)
		return STREAM_AGAIN;

	uint8_t *to = channel_extend(out, length);

	cursor_gather(&(struct cursor){iov, 0}, to, length);
	if (out->observe && length == wanted)
		out->observe(to, length);
	return (ssize_t)length;
}

static inline int memory_open(struct stream *stream)
{
	(void)stream;
	return 0;
}

static inline bool memory_review(struct stream *stream, uint64_t now)
{
	(void)stream, (void)now;
	return false;
}

static inline uint32_t memory_segment_size(struct stream *stream)
{
	return memory_of(stream)->segment_size;
}

static inline bool memory_delivered(struct stream *stream)
{
	return memory_of(stream)->out->read == memory_of(stream)->out->written;
}

static inline int memory_shut(struct stream *stream)
{
	memory_of(stream)->out->ended = true;
	return 0;
}

static inline void memory_close(struct stream *stream, bool discard)
{
	(void)discard;
	memory_shut(stream);
	free(memory_of(stream));
}

/* It looks like a connection to another host. */
static inline struct stream *memory_stream_create(struct channel *in, struct channel *out,
						  uint32_t segment_size)
{
	static const struct stream_ops ops = {.open = memory_open,
					      .read = memory_read,
					      .write = memory_write,
					      .check_health = memory_review,
					      .segment_size = memory_segment_size,
					      .delivered = memory_delivered,
					      .shut = memory_shut,
					      .close = memory_close};
	struct memory_stream *memory = malloc(sizeof *memory);

	if (!memory)
		abort();
	*memory = (struct memory_stream){
		{.ops = &ops, .fd = -1, .read_events = EPOLLIN, .write_events = EPOLLOUT},
		in,
		out,
		segment_size};
	return &memory->stream;
}

#endif
