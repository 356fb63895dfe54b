/* Segments through the MPA link, with its stream stopping anywhere. */
#include "mpa_support.h"

#include "link/stripe.h"
#include "wire/wide.h"

enum { MOST = LONGEST_FRAME };

struct framing {
	enum profile profile;
	enum tristate crc;
	bool markers;
};

static const struct framing framings[] = {
	{PROFILE_ROCE, TRISTATE_OFF, false},  {PROFILE_ROCE, TRISTATE_ON, true},
	{PROFILE_IWARP, TRISTATE_OFF, false}, {PROFILE_IWARP, TRISTATE_ON, false},
	{PROFILE_IWARP, TRISTATE_ON, true},
};

static uint8_t source[MOST + 256], lent[MOST], sink[MOST];

/* Message n has `lengths[n]` bytes of `source`, from a place that depends on n. Odd ones are tagged. */
struct transfer {
	struct pair pair;
	uint64_t seed;
	const uint32_t *lengths;
	uint32_t count;
	uint32_t sent;
	uint32_t received, received_bytes; /* whole messages, and bytes of the next */
	uint32_t unplaced;
	bool placing, last;
};

static void connect_with(struct pair *pair, struct framing framing, uint32_t segment_size)
{
	configure(framing.profile, framing.crc)->markers = framing.markers;
	pair_connect(pair, segment_size);
}

/* Some entries are empty. */
static int scatter(uint64_t *seed, uint8_t *bytes, size_t length, struct iovec *iov)
{
	int count = 1 + (int)draw_length(seed, LINK_MAX_IOV - 1);

	for (int i = 0; i < count; i++) {
		iov[i] = (struct iovec){bytes, i == count - 1 ? length : draw_length(seed, length)};
		bytes += iov[i].iov_len;
		length -= iov[i].iov_len;
	}
	return count;
}

static bool send_more(struct transfer *transfer)
{
	struct link *link = transfer->pair.initiator;
	uint32_t number = transfer->sent, length = transfer->lengths[number];
	struct segment segment = {
		.flags = SEGMENT_LAST | (number & 1), .length = length, .stag = number};
	unsigned flags = draw(&transfer->seed) % 16 ? 0 : LINK_SEND_FORCE;
	struct iovec iov[LINK_MAX_IOV];
	int count = scatter(&transfer->seed, memcpy(lent, source + number % 256, length), length, iov);

	if (length <= link->max_copied && draw(&transfer->seed) % 4 == 0)
		flags |= LINK_SEND_COPY;

	enum link_result result = link->ops->send(link, &segment, iov, count, flags);

	/* The link keeps no pointer, however little of the frame the stream took. */
	memset(lent, 0, length);
	if (result == LINK_AGAIN) {
		assert_false(flags & LINK_SEND_FORCE);
		assert_true(link->events & EPOLLOUT);
		return false;
	}
	assert_int_equal(result, LINK_DONE);
	assert_true(mpa_of(link)->out.end <= mpa_of(link)->out.capacity);
	transfer->sent++;
	return true;
}

static enum link_result take_header(struct transfer *transfer)
{
	struct link *link = transfer->pair.responder;
	struct arrival arrival;
	enum link_result result = link->ops->receive(link, &arrival);
	const struct segment *segment = &arrival.segment;

	if (result != LINK_DONE)
		return result;
	assert_int_equal(segment->stag, transfer->received);
	assert_int_equal(segment->flags & SEGMENT_TAGGED, transfer->received & 1);
	assert_int_equal(segment->flags & SEGMENT_TAGGED ? segment->tagged_offset
							 : segment->message_offset,
			 transfer->received_bytes);
	assert_true(arrival.payload || segment->length > LINK_WHOLE_PAYLOAD);
	transfer->last = segment->flags & SEGMENT_LAST;
	transfer->placing = !arrival.payload;
	transfer->unplaced = segment->length;
	if (arrival.payload) {
		memcpy(sink + transfer->received_bytes, arrival.payload, segment->length);
		transfer->received_bytes += segment->length;
	}
	return LINK_DONE;
}

static enum link_result take_payload(struct transfer *transfer)
{
	struct link *link = transfer->pair.responder;
	uint32_t length = transfer->unplaced - draw_length(&transfer->seed, transfer->unplaced);
	struct iovec iov[LINK_MAX_IOV];
	int count = scatter(&transfer->seed, sink + transfer->received_bytes, length, iov);
	size_t placed;
	enum link_result result = link->ops->place(link, iov, count, &placed);

	assert_true(result != LINK_DONE || placed == length);
	transfer->received_bytes += placed;
	transfer->unplaced -= placed;
	transfer->placing = result != LINK_DONE || transfer->unplaced;
	return result;
}

static enum link_result receive_more(struct transfer *transfer)
{
	enum link_result result = transfer->placing ? take_payload(transfer) : take_header(transfer);
	uint32_t number = transfer->received;

	if (result != LINK_DONE || transfer->placing || !transfer->last)
		return result;
	assert_int_equal(transfer->received_bytes, transfer->lengths[number]);
	assert_int_equal(memcmp(sink, source + number % 256, transfer->received_bytes), 0);
	transfer->received++;
	transfer->received_bytes = 0;
	return result;
}

static void send_all_that_fits(struct transfer *transfer)
{
	while (transfer->sent < transfer->count && send_more(transfer))
		continue;
	transfer->pair.initiator->ops->flush(transfer->pair.initiator);
}

/* As an owner would: until the link has nothing and the descriptor is not readable. */
static enum link_result receive_all_that_came(struct transfer *transfer)
{
	struct link *link = transfer->pair.responder;
	const struct channel *channel = &transfer->pair.forth;
	enum link_result result;

	do
		result = receive_more(transfer);
	while (result == LINK_DONE ||
	       (result == LINK_AGAIN &&
		(channel->read < MIN(channel->written, channel->read_limit) || channel->ended)));
	assert_true(result != LINK_AGAIN || !link->ops->set_waiting(link, true));
	return result;
}

static void expect_idle(struct transfer *transfer)
{
	assert_int_equal(transfer->received, transfer->count);
	assert_null(mpa_of(transfer->pair.initiator)->out.bytes);
	assert_null(mpa_of(transfer->pair.responder)->in.bytes);
	/* At time 0 no timer is due, however slowly the test has run. */
	transfer->pair.initiator->ops->on_event(transfer->pair.initiator, 0, 0);
	assert_int_equal(transfer->pair.initiator->events, EPOLLIN);
}

/* Returns false when `cut` is past the end. */
static bool run_with_cut(struct framing framing, const uint32_t *lengths, uint32_t count, size_t cut,
			 bool cut_writing)
{
	struct transfer transfer = {.seed = cut, .lengths = lengths, .count = count};
	struct channel *channel = &transfer.pair.forth;
	size_t *limit = cut_writing ? &channel->write_limit : &channel->read_limit;

	connect_with(&transfer.pair, framing, 536);
	cut += channel->written;
	for (int round = 0; round < 2; round++) {
		*limit = round ? SIZE_MAX : cut;
		send_all_that_fits(&transfer);
		assert_int_equal(receive_all_that_came(&transfer), LINK_AGAIN);
	}
	expect_idle(&transfer);
	pair_free(&transfer.pair);
	return cut < channel->written;
}

static void the_stream_may_stop_at_every_offset(void **state)
{
	static const uint32_t small[] = {0, 1, 2, 3, 0, 1100, 470, 5}, large[] = {7, 40000, 9};

	(void)state;
	for (size_t i = 0; i < 2 * COUNT_OF(framings); i++) {
		size_t cut = 0;

		while (run_with_cut(framings[i / 2], small, COUNT_OF(small), cut, i & 1))
			cut++;
		/* Inside a large payload, one offset is like another. */
		for (cut = 0; run_with_cut(framings[i / 2], large, COUNT_OF(large), cut, i & 1);)
			cut += cut < 150 || cut > 39000 ? 1 + (i >= 4) * 6 : 997;
	}
}

static void run_at_random(struct framing framing, uint64_t seed)
{
	uint32_t lengths[60];
	struct transfer transfer = {.seed = seed, .lengths = lengths, .count = COUNT_OF(lengths)};
	struct channel *channel = &transfer.pair.forth;

	connect_with(&transfer.pair, framing, 48 + draw_length(&seed, 65435));
	for (uint32_t i = 0; i < transfer.count; i++)
		lengths[i] = draw_length(&seed, transfer.pair.initiator->max_payload);
	while (transfer.received < transfer.count) {
		channel->write_limit = channel->written + draw_length(&seed, 400000);
		channel->read_limit = channel->read + draw_length(&seed, 400000);
		send_all_that_fits(&transfer);
		assert_int_equal(receive_all_that_came(&transfer), LINK_AGAIN);
	}
	expect_idle(&transfer);
	pair_free(&transfer.pair);
}

static void any_sizes_and_pauses_deliver_the_same_bytes(void **state)
{
	(void)state;
	for (uint64_t seed = 0; seed < 60; seed++)
		run_at_random(framings[seed % COUNT_OF(framings)], seed);
}

static void a_corrupted_message_is_never_delivered(void **state)
{
	static const uint32_t lengths[] = {10, 50000, 10};

	(void)state;
	for (size_t i = 0; i < 600; i++) {
		struct transfer transfer = {.seed = i, .lengths = lengths, .count = 2};
		struct channel *channel = &transfer.pair.forth;

		connect_with(&transfer.pair, framings[i & 1 ? 1 : 4], 1448);
		send_all_that_fits(&transfer);

		size_t at = i < 400 ? i / 2 : channel->written - channel->read - 1 - (i - 400) / 2;
		size_t second = WIDE_HEADER_SIZE + lengths[0] + CRC32C_SIZE;
		bool is_in_wide_payload = i & 1 && (at < second ? at : at - second) >= WIDE_HEADER_SIZE;

		channel->bytes[channel->read + at] ^= 0x10;
		channel->read_limit = channel->read + 20000;

		enum link_result result = receive_all_that_came(&transfer);

		channel->read_limit = SIZE_MAX;
		if (result == LINK_AGAIN)
			result = receive_all_that_came(&transfer);
		assert_true(transfer.received < 2);
		assert_int_equal(result, is_in_wide_payload ? LINK_CORRUPT : LINK_BROKEN);
		assert_true(is_in_wide_payload ||
			    transfer.pair.responder->failure->term == TERM_MPA_CRC);
		/* The link can still carry a Terminate. */
		assert_int_equal(send_bytes(transfer.pair.responder, "", 0, LINK_SEND_FORCE),
				 LINK_DONE);
		assert_int_equal(transfer.pair.responder->ops->flush(transfer.pair.responder),
				 LINK_DONE);
		pair_free(&transfer.pair);
	}
}

static void a_lane_goes_on_after_a_corrupt_payload(void **state)
{
	static const uint32_t lengths[] = {1, LINK_WHOLE_PAYLOAD, 50000, MOST};

	(void)state;
	for (size_t i = 0; i < 2 * COUNT_OF(lengths); i++) {
		uint32_t both[] = {lengths[i / 2], 30000};
		struct transfer transfer = {.seed = i, .lengths = both, .count = 2};
		struct channel *channel = &transfer.pair.forth;

		connect_with(&transfer.pair, framings[1], 1448);
		send_all_that_fits(&transfer);
		channel->bytes[channel->read + WIDE_HEADER_SIZE] ^= 1;
		if (i & 1) {
			channel->read_limit = channel->read + WIDE_HEADER_SIZE;
			assert_int_equal(receive_all_that_came(&transfer), LINK_AGAIN);
			channel->read_limit = SIZE_MAX;
		}
		assert_int_equal(receive_all_that_came(&transfer), LINK_CORRUPT);
		transfer.received = 1;
		transfer.received_bytes = 0;
		transfer.placing = false;
		assert_int_equal(receive_all_that_came(&transfer), LINK_AGAIN);
		expect_idle(&transfer);
		pair_free(&transfer.pair);
	}
}

static void copies_and_notices_are_given_only_whole(void **state)
{
	static const uint8_t flags[] = {SEGMENT_COPIED, SEGMENT_NOTICE};

	(void)state;
	for (size_t i = 0; i < 2 * COUNT_OF(flags); i++) {
		struct segment segment = {.flags = flags[i / 2], .length = WIDE_MAX_COPIED};
		struct arrival arrival;
		struct pair pair;

		connect_with(&pair, framings[i & 1], 1448);
		pair.initiator->ops->send(pair.initiator, &segment,
					  &(struct iovec){source, segment.length}, 1, LINK_SEND_COPY);
		assert_int_equal(pair.initiator->ops->flush(pair.initiator), LINK_DONE);
		pair.forth.read_limit = pair.forth.written - 1;
		assert_int_equal(receive(pair.responder, &arrival), LINK_AGAIN);
		pair.forth.read_limit = SIZE_MAX;
		assert_int_equal(receive(pair.responder, &arrival), LINK_DONE);
		assert_non_null(arrival.payload);
		assert_memory_equal(arrival.payload, source, segment.length);
		pair_free(&pair);
	}
}

static void only_an_end_between_frames_is_orderly(void **state)
{
	static const uint32_t lengths[] = {20000};
	static const size_t losses[] = {0, 1, 4, 5, 10000};

	(void)state;
	for (size_t i = 0; i < COUNT_OF(framings) * COUNT_OF(losses); i++) {
		struct transfer transfer = {.lengths = lengths, .count = 1};
		size_t lost = losses[i / COUNT_OF(framings)];

		connect_with(&transfer.pair, framings[i % COUNT_OF(framings)], 65483);
		send_all_that_fits(&transfer);
		transfer.pair.forth.written -= lost;
		transfer.pair.forth.ended = true;
		assert_int_equal(receive_all_that_came(&transfer), LINK_BROKEN);
		assert_int_equal(transfer.received, !lost);
		assert_int_equal(transfer.pair.responder->failure->status,
				 lost ? ROI_CONNECTION_LOST : ROI_OK);
		assert_true(transfer.pair.responder->was_closed);
		pair_free(&transfer.pair);
	}
}

static void input_outlives_a_failed_write(void **state)
{
	struct pair pair;
	struct arrival arrival;

	(void)state;
	connect_with(&pair, framings[0], 1448);
	send_bytes(pair.initiator, "last", 4, 0);
	pair.initiator->ops->flush(pair.initiator);
	pair.back.reset = true;
	assert_int_equal(send_bytes(pair.responder, source, 100000, 0), LINK_BROKEN);
	assert_int_equal(pair.responder->failure->status, ROI_CONNECTION_LOST);
	assert_int_equal(receive(pair.responder, &arrival), LINK_DONE);
	assert_memory_equal(arrival.payload, "last", 4);
	pair_free(&pair);
}

static void a_stripes_input_outlives_a_failed_write(void **state)
{
	struct pair pair;
	struct arrival arrival;

	(void)state;
	connect_with(&pair, framings[0], 1448);
	assert_non_null(pair.responder = stripe_wrap(pair.responder));
	send_bytes(pair.initiator, "last", 4, 0);
	pair.initiator->ops->flush(pair.initiator);
	pair.back.reset = true;
	assert_int_equal(send_bytes(pair.responder, source, 100000, 0), LINK_BROKEN);
	assert_int_equal(receive(pair.responder, &arrival), LINK_DONE);
	assert_memory_equal(arrival.payload, "last", 4);
	assert_int_equal(receive(pair.responder, &arrival), LINK_BROKEN);
	pair_free(&pair);
}

static uint32_t observed_segment_size;

static void expect_aligned(const uint8_t *bytes, size_t length)
{
	for (size_t at = 0, size; at < length; at += size) {
		size = fpdu_measure(&(struct fpdu_flow){0}, bytes + at, length - at);
		assert_true(at + size <= length);
		assert_int_equal(at / observed_segment_size, (at + size - 1) / observed_segment_size);
	}
}

static void no_standard_frame_crosses_a_tcp_segment(void **state)
{
	static const uint32_t segment_sizes[] = {536, 1448, 1449, 8948, 65483};
	uint32_t lengths[200];
	uint64_t seed = 7;

	(void)state;
	for (size_t i = 0; i < COUNT_OF(lengths); i++)
		lengths[i] = draw_length(&seed, 62 * 1024);
	for (size_t i = 0; i < COUNT_OF(segment_sizes); i++) {
		struct transfer transfer = {.lengths = lengths, .count = COUNT_OF(lengths)};

		connect_with(&transfer.pair, framings[3], observed_segment_size = segment_sizes[i]);
		transfer.pair.forth.observe = expect_aligned;
		send_all_that_fits(&transfer);
		receive_all_that_came(&transfer);
		expect_idle(&transfer);
		pair_free(&transfer.pair);
	}
}

/* Moves `count` messages of one length, and counts the calls that it takes. */
static void expect_calls(struct framing framing, uint32_t count, uint32_t length, size_t writes,
			 size_t reads)
{
	struct pair pair;
	struct arrival arrival;
	size_t placed;

	connect_with(&pair, framing, 1448);
	receive(pair.responder, &arrival);
	pair.forth.writes = pair.forth.reads = 0;
	for (uint32_t i = 0; i < count; i++)
		assert_int_equal(send_bytes(pair.initiator, source, length, 0), LINK_DONE);
	assert_int_equal(pair.initiator->ops->flush(pair.initiator), LINK_DONE);
	while (pair.responder->ops->receive(pair.responder, &arrival) == LINK_DONE)
		if (!arrival.payload)
			pair.responder->ops->place(pair.responder, &(struct iovec){sink, length}, 1,
						   &placed);
	assert_int_equal(pair.forth.read, pair.forth.written);
	assert_int_equal(pair.forth.writes, writes);
	assert_int_equal(pair.forth.reads, reads);
	pair_free(&pair);
}

static void messages_share_system_calls(void **state)
{
	(void)state;
	expect_calls(framings[0], 1, 8, 1, 1);
	expect_calls(framings[0], 1000, 8, 1, 1);
	expect_calls(framings[0], 7, 16384, 2, 1);
	expect_calls(framings[0], 8, MOST, 8, 9);
	expect_calls(framings[1], 8, MOST, 8, 9);
	expect_calls(framings[3], 2, 62 * 1024, 1, 1);
	expect_calls(framings[3], 12, 4096, 1, 1);
}

/* The stream may empty between the refusal and the flush that follows it. */
static void a_refused_sender_is_woken_although_the_flush_succeeds(void **state)
{
	(void)state;
	for (size_t i = 0; i < COUNT_OF(framings); i++) {
		struct pair pair;

		connect_with(&pair, framings[i], 1460);

		struct link *link = pair.initiator;

		pair.forth.write_limit = pair.forth.written;
		while (send_bytes(link, source, 4096, 0) == LINK_DONE)
			continue;
		pair.forth.write_limit = SIZE_MAX;
		assert_int_equal(link->ops->flush(link), LINK_DONE);
		assert_true(link->events & EPOLLOUT);
		link->ops->on_event(link, EPOLLOUT, clock_now());
		assert_false(link->events & EPOLLOUT);
		pair_free(&pair);
	}
}

static void a_sender_whose_flush_fell_short_is_woken_although_the_next_succeeds(void **state)
{
	struct pair pair;

	(void)state;
	connect_with(&pair, framings[0], 1460);

	struct link *link = pair.initiator;

	pair.forth.write_limit = pair.forth.written;
	assert_int_equal(send_bytes(link, source, 4096, 0), LINK_DONE);
	assert_int_equal(link->ops->flush(link), LINK_AGAIN);
	pair.forth.write_limit = SIZE_MAX;
	assert_int_equal(link->ops->flush(link), LINK_DONE);
	assert_true(link->events & EPOLLOUT);
	link->ops->on_event(link, EPOLLOUT, clock_now());
	assert_false(link->events & EPOLLOUT);
	pair_free(&pair);
}

static void a_poller_is_told_of_input_that_the_descriptor_hides(void **state)
{
	enum { LENGTH = 60000 };
	struct arrival arrival;
	struct pair pair;
	size_t placed;

	(void)state;
	connect_with(&pair, framings[0], 1460);

	struct link *link = pair.responder;

	assert_int_equal(send_bytes(pair.initiator, source, LENGTH, 0), LINK_DONE);
	assert_int_equal(pair.initiator->ops->flush(pair.initiator), LINK_DONE);
	pair.forth.read_limit = pair.forth.read + WIDE_HEADER_SIZE;
	assert_int_equal(receive(link, &arrival), LINK_DONE);
	assert_false(link->has_input);

	link->ops->on_event(link, EPOLLIN, clock_now());
	pair.forth.read_limit = SIZE_MAX;
	pair.forth.buffered_from = pair.forth.read + 100;
	assert_int_equal(link->ops->place(link, &(struct iovec){sink, LENGTH}, 1, &placed), LINK_AGAIN);
	assert_true(link->has_input);
	assert_int_equal(
		link->ops->place(link, &(struct iovec){sink + placed, LENGTH - placed}, 1, &placed),
		LINK_DONE);
	assert_false(link->has_input);
	assert_memory_equal(sink, source, LENGTH);
	pair_free(&pair);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_stream_may_stop_at_every_offset),
		cmocka_unit_test(any_sizes_and_pauses_deliver_the_same_bytes),
		cmocka_unit_test(a_corrupted_message_is_never_delivered),
		cmocka_unit_test(a_lane_goes_on_after_a_corrupt_payload),
		cmocka_unit_test(copies_and_notices_are_given_only_whole),
		cmocka_unit_test(only_an_end_between_frames_is_orderly),
		cmocka_unit_test(input_outlives_a_failed_write),
		cmocka_unit_test(a_stripes_input_outlives_a_failed_write),
		cmocka_unit_test(no_standard_frame_crosses_a_tcp_segment),
		cmocka_unit_test(messages_share_system_calls),
		cmocka_unit_test(a_refused_sender_is_woken_although_the_flush_succeeds),
		cmocka_unit_test(a_sender_whose_flush_fell_short_is_woken_although_the_next_succeeds),
		cmocka_unit_test(a_poller_is_told_of_input_that_the_descriptor_hides),
	};

	draw_bytes(&(uint64_t){0}, source, sizeof source);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
