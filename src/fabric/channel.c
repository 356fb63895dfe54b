#include "fabric/channel.h"

#include "base/clock.h"
#include "stream/tls.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_OUTPUT_SIZE = 2 * FABRIC_MAX_FRAME };

static bool fail_channel(struct fabric_channel *channel, const char *failure)
{
	if (!channel->failure)
		channel->failure = failure;
	return false;
}

void fabric_channel_init(struct fabric_channel *channel, struct stream *stream, struct actor *actor)
{
	*channel = (struct fabric_channel){.stream = stream, .actor = actor};
	stream->watcher = &channel->actor;
}

bool fabric_channel_dial(struct fabric_channel *channel, const struct stream_route *route,
			 struct actor *actor, uint32_t id)
{
	struct fabric_message hello = {
		.kind = FABRIC_HELLO, .id = id, .hello = {FABRIC_MAGIC, FABRIC_VERSION}};
	struct stream *stream;

	if (stream_dial(route, &stream))
		return false;
	fabric_channel_init(channel, stream, actor);
	fabric_channel_send(channel, &hello);
	return true;
}

static void drop_output(struct fabric_channel *channel)
{
	free(channel->output);
	channel->output = NULL;
	channel->output_start = channel->output_end = channel->output_size = 0;
}

void fabric_channel_close(struct fabric_channel *channel)
{
	if (channel->stream)
		channel->stream->ops->close(channel->stream, fabric_channel_backlog(channel) > 0);
	channel->stream = NULL;
	channel->open = false;
	channel->failure = "the connection is closed";
	drop_output(channel);
}

static bool try_to_open(struct fabric_channel *channel)
{
	if (channel->open || channel->failure)
		return !channel->failure;

	int result = channel->stream->ops->open(channel->stream);

	if (result == STREAM_FAILED)
		return fail_channel(channel, stream_failure_text(channel->stream));
	channel->open = result == 0;
	return channel->open;
}

void fabric_channel_on_event(struct fabric_channel *channel, uint32_t events)
{
	if (!channel->failure && channel->stream->ops->on_event)
		channel->stream->ops->on_event(channel->stream, events, clock_now());
}

static bool read_more(struct fabric_channel *channel)
{
	size_t held = channel->input_end - channel->input_start;
	struct iovec room = {channel->input + held, sizeof channel->input - held};

	memmove(channel->input, channel->input + channel->input_start, held);
	channel->input_start = 0;
	channel->input_end = held;

	ssize_t got = channel->stream->ops->read(channel->stream, &room, 1);

	if (got == STREAM_AGAIN)
		return false;
	if (got <= 0)
		return fail_channel(channel, got ? stream_failure_text(channel->stream)
						 : "it closed the connection");
	channel->input_end += (size_t)got;
	return true;
}

bool fabric_channel_receive(struct fabric_channel *channel, struct fabric_message *message)
{
	if (!try_to_open(channel))
		return false;
	do {
		int length = fabric_decode(channel->input + channel->input_start,
					   channel->input_end - channel->input_start, message);

		if (length < 0 && tls_is_spoken(channel->input, channel->input_end))
			return fail_channel(channel, "it speaks TLS, and this end has no certificate");
		if (length < 0)
			return fail_channel(channel, "what it sent is not the fabric protocol");
		if (length > 0) {
			channel->input_start += (size_t)length;
			return true;
		}
	} while (read_more(channel));
	return false;
}

static bool make_room(struct fabric_channel *channel)
{
	size_t held = fabric_channel_backlog(channel);

	if (held > FABRIC_MAX_BACKLOG - FABRIC_MAX_FRAME)
		return fail_channel(channel, "it has left 1 MiB of messages unread");
	if (channel->output_size - channel->output_end >= FABRIC_MAX_FRAME)
		return true;

	/* Half of it is then free, so bytes are seldom moved. */
	size_t size = MAX(FIRST_OUTPUT_SIZE, 2 * held);
	uint8_t *output = malloc(size);

	if (!output)
		return fail_channel(channel, "out of memory");
	if (held)
		memcpy(output, channel->output + channel->output_start, held);
	drop_output(channel);
	channel->output = output;
	channel->output_end = held;
	channel->output_size = size;
	return true;
}

void fabric_channel_send(struct fabric_channel *channel, const struct fabric_message *message)
{
	if (!channel->failure && make_room(channel))
		channel->output_end += fabric_encode(channel->output + channel->output_end, message);
}

static void write_some(struct fabric_channel *channel)
{
	struct iovec held = {channel->output + channel->output_start, fabric_channel_backlog(channel)};
	ssize_t sent = channel->stream->ops->write(channel->stream, &held, 1, 0);

	if (sent == STREAM_FAILED)
		fail_channel(channel, stream_failure_text(channel->stream));
	else if (sent > 0)
		channel->output_start += (size_t)sent;
	if (!fabric_channel_backlog(channel))
		drop_output(channel);
}

uint32_t fabric_channel_events(const struct fabric_channel *channel)
{
	const struct stream *stream = channel->stream;

	if (!channel->open)
		return stream->read_events;
	return (stream->read_events & ~(channel->paused ? (uint32_t)EPOLLIN : 0)) |
	       (fabric_channel_backlog(channel) ? stream->write_events : 0);
}

bool fabric_channel_flush(struct fabric_channel *channel)
{
	if (try_to_open(channel) && fabric_channel_backlog(channel))
		write_some(channel);
	if (channel->failure || !channel->actor)
		return !channel->failure;
	if (actor_watch(channel->actor, channel->stream->fd, fabric_channel_events(channel)))
		return fail_channel(channel, "its socket cannot be watched");
	actor_wake_by(channel->actor, channel->stream->deadline);
	if (channel->stream->has_input && !channel->paused)
		actor_kick(channel->actor);
	return true;
}
