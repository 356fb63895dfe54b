/* A resuming stream against a peer that says anything and changes paths at any time.
 *
 * The input is a byte of options, a count of bytes that came with the hello, those bytes, and then
 * steps of two bytes each. Whatever happens, the reader must get the bodies of the peer's records, and
 * each path must carry whole records with the writer's bytes, from where the peer asked. */
#include "fuzz.h"

#include "../unit/resume_support.h"
#include "base/clock.h"

enum step { SAY, SAY_DATA, ARRIVE, READ, WRITE, MAKE_ROOM, TEND, CALL, SWITCH, CUT, SHUT, STEPS };
enum { MOST_PATHS = 8, MOST_BYTES = 1 << 13 };

struct run {
	struct stream *stream;
	struct path paths[MOST_PATHS];
	size_t path_count;
	struct channel early, delivered;
	uint32_t written;
	size_t unwritten; /* a writer that fell short goes on with the same bytes */
	bool shut;
};

static uint8_t byte_at(uint32_t offset)
{
	return (uint8_t)(offset * 0x9e3779b1U >> 24);
}

static void make_bytes(uint8_t *bytes, size_t length, uint32_t offset)
{
	for (uint32_t i = 0; i < length; i++)
		bytes[i] = byte_at(offset + i);
}

static void append(struct channel *channel, const uint8_t *bytes, size_t length)
{
	uint8_t *to = channel_extend(channel, length);

	if (length)
		memcpy(to, bytes, length);
}

static void write_some(struct run *run, size_t length)
{
	static uint8_t bytes[MOST_BYTES];

	length = MAX(length, run->unwritten);
	make_bytes(bytes, length, run->written);

	struct iovec iov[] = {{bytes, length / 3}, {bytes + length / 3, length - length / 3}};
	ssize_t result = run->stream->ops->write(run->stream, iov, 2, 0);
	size_t taken = (size_t)MAX(result, 0);

	REQUIRE(taken <= length);
	run->written += (uint32_t)taken;
	run->unwritten = length - taken;
}

static void read_some(struct run *run, size_t room)
{
	uint8_t *bytes = malloc(room);
	struct iovec iov[] = {{bytes, room / 2}, {bytes + room / 2, room - room / 2}};
	ssize_t got = run->stream->ops->read(run->stream, iov, 2);

	REQUIRE(got <= (ssize_t)room && (got != STREAM_FAILED || run->stream->reason));
	append(&run->delivered, bytes, (size_t)MAX(got, 0));
	free(bytes);
}

/* Returns how many of the `left` bytes at `data` it used. */
static size_t take_step(struct run *run, enum step step, size_t value, const uint8_t *data, size_t left)
{
	struct path *path = &run->paths[run->path_count - 1];
	uint32_t size = (uint32_t)(value * value / 8 + 1);

	switch (step) {
	case SAY:
		append(&path->in, data, MIN(value, left));
		return MIN(value, left);
	case SAY_DATA:
		path_put(path, (struct record){RECORD_DATA, size, value % 2 ? run->written : 0});
		make_bytes(channel_extend(&path->in, size), size, (uint32_t)left);
		break;
	case ARRIVE:
		path->in.read_limit = path->in.read + size;
		break;
	case READ:
		read_some(run, size);
		break;
	case WRITE:
		if (!run->shut)
			write_some(run, size);
		break;
	case MAKE_ROOM:
		path->out.write_limit = path->out.written + size - 1;
		break;
	case TEND:
		path->out.silent = value % 2;
		run->stream->ops->on_event(run->stream, 0, clock_now() + value * SECOND);
		run->stream->ops->check_health(run->stream, clock_now());
		break;
	case CALL:
		if (run->path_count < MOST_PATHS)
			resume_call(&run->paths[run->path_count++], (uint32_t)(int8_t)value);
		break;
	case SWITCH:
		path_put_switch(path, (uint32_t)(run->written * value / 250));
		break;
	case CUT:
		path->in.ended = true;
		path->out.reset = value % 2;
		break;
	default:
		run->shut = true;
		run->stream->ops->shut(run->stream);
	}
	return 0;
}

/* Where the path's data starts, each way: its Switch records say. */
static uint32_t resumed_at(const struct channel *channel)
{
	return record_decode(channel->bytes).received;
}

static void check_output(const struct run *run, const struct channel *out, size_t at, uint32_t offset)
{
	for (bool ended = false; at + RECORD_HEADER <= out->written;) {
		struct record record = record_decode(out->bytes + at);

		REQUIRE(record.type == RECORD_DATA || record.type == RECORD_END);
		REQUIRE(record.received <= run->delivered.written);
		ended |= record.type == RECORD_END;
		REQUIRE(!ended || (!record.length && offset == run->written));
		for (at += RECORD_HEADER; record.length-- && at < out->written; at++)
			REQUIRE(offset < run->written && out->bytes[at] == byte_at(offset++));
	}
}

/* What was delivered from `offset` up to `end` must be the bodies of these records. */
static void check_input(const struct run *run, const struct channel *in, size_t at, size_t offset,
			size_t end)
{
	while (offset < end) {
		REQUIRE(at + RECORD_HEADER <= in->written);

		size_t length = MIN(record_decode(in->bytes + at).length, end - offset);

		at += RECORD_HEADER;
		REQUIRE(at + length <= in->written);
		REQUIRE(memcmp(in->bytes + at, run->delivered.bytes + offset, length) == 0);
		at += length;
		offset += length;
	}
}

static void check_paths(struct run *run)
{
	size_t end = run->delivered.written;

	for (const struct path *path = run->paths + run->path_count; --path != run->paths;) {
		if (path->out.written < RECORD_SWITCH_SIZE) {
			/* It may have been read from before its own Switch could leave. */
			end = path->in.read > RECORD_SWITCH_SIZE ? 0 : end;
			continue;
		}
		if (path->out.written > RECORD_SWITCH_SIZE)
			check_output(run, &path->out, RECORD_SWITCH_SIZE, resumed_at(&path->in));
		check_input(run, &path->in, RECORD_SWITCH_SIZE, resumed_at(&path->out), end);
		end = resumed_at(&path->out);
	}
	append(&run->early, run->paths->in.bytes, run->paths->in.written);
	check_output(run, &run->paths->out, 0, 0);
	check_input(run, &run->early, 0, 0, end);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size < 2)
		return 0;

	/* Enough to overflow the stream's own look-ahead. */
	size_t early = MIN(data[0] & 2 ? 16U * data[1] : data[1], size - 2);
	struct run run = {.path_count = 1};

	append(&run.early, data + 2, early);
	run.stream = resume_on(run.paths, data[0] & 1, data + 2, early);
	for (size_t at = 2 + early; at + 2 <= size; at += 2)
		at += take_step(&run, data[at] % STEPS, data[at + 1], data + at + 2, size - at - 2);
	run.stream->ops->close(run.stream, true);
	check_paths(&run);
	for (size_t i = 0; i < run.path_count; i++)
		path_free(&run.paths[i]);
	free(run.early.bytes);
	free(run.delivered.bytes);
	return 0;
}
