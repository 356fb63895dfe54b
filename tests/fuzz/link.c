/* An MPA link at either end, from its first byte. The input is a byte of options, a byte that sets
 * the size of reads, and what the peer sends. However that is cut, the outcome must be the same. */
#include "fuzz.h"

#include "../unit/memory_stream.h"
#include "base/settings.h"
#include "link/mpa/mpa.h"
#include "wire/wide.h"

enum options {
	INITIATOR = 1,
	IWARP = 2,
	CRC = 4,
	MARKERS = 8,
	PLAIN_DDP = 16,
	REVISION_1 = 32,
	PAD = 64,
};

/* With PAD, so many zeros follow, to complete frames that are longer than any input. */
enum { PADDING = 70000, MOST_SEGMENTS = 200 };

static const struct link_offer offer = {
	.ird = 4, .ord = 4, .private_length = 5, .lane.word = LANE_WELCOME};

struct run {
	struct channel in, out;
	struct link *link;
	size_t stride;
	uint32_t digest; /* of all that the link delivered, and of how it ended */
};

static void note(struct run *run, const void *bytes, size_t length)
{
	run->digest = crc32c_add(run->digest, bytes, length);
}

/* The link waits, so the peer sends more. Strides grow, which keeps long inputs quick. */
static void feed(struct run *run)
{
	REQUIRE(run->in.read_limit < 4 * (run->in.written + PADDING));
	run->in.read_limit += run->stride + run->in.read_limit / 64;
}

static bool start(struct run *run)
{
	for (;;) {
		enum link_step step = run->link->ops->handshake(&run->link);

		if (step == LINK_STEP_REQUESTED)
			run->link->ops->answer(run->link, &offer, true);
		else if (step == LINK_STEP_PENDING)
			feed(run);
		else
			return step == LINK_STEP_READY;
	}
}

static enum link_result take_payload(struct run *run, const struct arrival *arrival, uint8_t *sink)
{
	size_t length = arrival->segment.length, placed;

	if (arrival->payload) {
		memcpy(sink, arrival->payload, length);
		return LINK_DONE;
	}
	REQUIRE(length > LINK_WHOLE_PAYLOAD);
	for (size_t done = 0;; done += placed, feed(run)) {
		struct iovec rest = {sink + done, length - done};
		enum link_result result = run->link->ops->place(run->link, &rest, 1, &placed);

		if (result != LINK_AGAIN)
			return result;
	}
}

/* Takes a segment, and sends it back. */
static bool echo(struct run *run)
{
	static uint8_t sink[WIDE_MAX_PAYLOAD];
	struct link *link = run->link;
	struct arrival arrival;
	enum link_result result;

	while ((result = link->ops->receive(link, &arrival)) == LINK_AGAIN)
		feed(run);
	if (result == LINK_DONE)
		result = take_payload(run, &arrival, sink);
	note(run, &result, sizeof result);
	if (result != LINK_DONE)
		return result == LINK_CORRUPT;

	struct iovec payload = {sink, arrival.segment.length};

	note(run, &arrival.segment, SEGMENT_FIELDS);
	note(run, arrival.raw_header, DDP_TAGGED_HEADER);
	note(run, sink, payload.iov_len);
	if (payload.iov_len <= link->max_payload)
		REQUIRE(link->ops->send(link, &arrival.segment, &payload, 1, 0) == LINK_DONE);
	return true;
}

static void configure(uint8_t options)
{
	struct settings *chosen = (struct settings *)settings();

	chosen->link = LINK_TCP;
	chosen->profile = options & IWARP ? PROFILE_IWARP : PROFILE_ROCE;
	chosen->crc = options & CRC ? TRISTATE_ON : TRISTATE_OFF;
	chosen->markers = options & MARKERS;
	chosen->mpa_revision = options & REVISION_1 ? 1 : 2;
}

static uint32_t play(uint8_t options, size_t stride, const uint8_t *data, size_t size)
{
	struct run run = {channel_create(), channel_create(), .stride = stride};
	struct stream *stream = memory_stream_create(&run.in, &run.out, 536);

	memcpy(channel_extend(&run.in, size), data, size);
	if (options & PAD)
		memset(channel_extend(&run.in, PADDING), 0, PADDING);
	run.in.read_limit = 0;
	run.in.ended = true;
	run.link = options & INITIATOR ? mpa_initiate(stream, &(struct stream_route){0},
						      options & PLAIN_DDP, &offer, 0)
				       : mpa_respond(stream, 0, options & PLAIN_DDP);
	if (start(&run))
		for (int i = 0; i < MOST_SEGMENTS && echo(&run); i++)
			continue;
	note(&run, run.link->failure->cause, strlen(run.link->failure->cause));
	run.in.read_limit = SIZE_MAX;
	REQUIRE(run.link->ops->finish(run.link) == LINK_DONE);
	run.link->ops->destroy(run.link);
	note(&run, run.out.bytes, run.out.written);
	free(run.in.bytes);
	free(run.out.bytes);
	return run.digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	/* A peer that closes without a byte would be dialled again, on a real socket. */
	if (size < 3)
		return 0;
	configure(data[0]);
	REQUIRE(play(data[0], 1 + (size_t)data[1], data + 2, size - 2) ==
		play(data[0], size + PADDING, data + 2, size - 2));
	return 0;
}
