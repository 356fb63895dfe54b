/* What holds for any input to the codecs. */
#include "seeded.h"

#include "wire/bundle.h"
#include "wire/bytes.h"
#include "wire/ddp.h"
#include "wire/fpdu.h"
#include "wire/hello.h"
#include "wire/mpa.h"
#include "wire/port_query.h"
#include "wire/trunk.h"
#include "wire/wide.h"

/* RFC 5044's framing, a byte at a time and with a bitwise CRC. */
struct model {
	uint8_t *bytes;
	size_t size, offset, length_at;
	uint32_t sum;
};

static void model_emit(struct model *model, uint8_t byte)
{
	model->bytes[model->size++] = byte;
	model->offset++;
	model->sum ^= byte;
	for (int bit = 0; bit < 8; bit++)
		model->sum = model->sum >> 1 ^ (model->sum & 1 ? 0x82f63b78 : 0);
}

static void model_mark(struct model *model)
{
	size_t pointer = model->size - model->length_at;

	if (model->offset % 512)
		return;
	model_emit(model, 0);
	model_emit(model, 0);
	model_emit(model, pointer >> 8);
	model_emit(model, pointer);
}

static size_t model_frame(uint8_t *bytes, size_t offset, const uint8_t *ulpdu, size_t length)
{
	struct model model = {bytes, .offset = offset, .sum = UINT32_MAX};

	model_mark(&model);
	model.length_at = model.size;
	model_emit(&model, length >> 8);
	model_emit(&model, length);
	for (size_t i = 0; i < length || (i + 2) % 4; i++) {
		model_mark(&model);
		model_emit(&model, i < length ? ulpdu[i] : 0);
	}
	model_mark(&model);
	for (int i = 0; i < 4; i++)
		bytes[model.size++] = ~model.sum >> 8 * i;
	return model.size;
}

static void check_against_model(uint16_t phase, const uint8_t *ulpdu, size_t length)
{
	static uint8_t frame[FPDU_MAX_SIZE], expected[FPDU_MAX_SIZE];
	struct fpdu_flow sender = {true, true, phase}, receiver = sender;
	size_t size = model_frame(expected, phase, ulpdu, length), opened;

	memcpy(frame + FPDU_ULPDU_AT, ulpdu, length);
	assert_int_equal(fpdu_size(&sender, length), size);
	assert_int_equal(fpdu_seal(&sender, frame, length), size);
	assert_int_equal(memcmp(frame, expected, size), 0);
	for (size_t cut = 0; cut < size && cut < 12; cut++)
		assert_in_range(fpdu_measure(&receiver, frame, cut), cut + 1, size);
	assert_int_equal(fpdu_open(&receiver, frame, size, &opened), TERM_NONE);
	assert_int_equal(opened, length);
	assert_int_equal(memcmp(frame + FPDU_ULPDU_AT, ulpdu, length), 0);
	assert_int_equal(receiver.phase, (phase + size) % 512);
	assert_int_equal(sender.phase, receiver.phase);
}

static void markers_fall_right_at_every_phase(void **state)
{
	static uint8_t ulpdu[UINT16_MAX];
	uint64_t seed = 1;

	(void)state;
	draw_bytes(&seed, ulpdu, sizeof ulpdu);
	for (uint16_t phase = 0; phase < 512; phase += 4) {
		for (size_t end = 496; end < 520; end++) {
			check_against_model(phase, ulpdu, (512 + end - phase) % 512);
			check_against_model(phase, ulpdu, 512 + end - phase);
		}
		check_against_model(phase, ulpdu, draw_length(&seed, FPDU_MAX_MULPDU));
		assert_true(fpdu_size(&(struct fpdu_flow){true, true, phase}, UINT16_MAX) <=
			    FPDU_MAX_SIZE);
	}
	check_against_model(0, ulpdu, UINT16_MAX);
}

static void a_frame_of_the_stated_capacity_fits(void **state)
{
	(void)state;
	for (size_t room = 16; room < 70000; room += room < 2100 ? 1 : 997)
		for (uint16_t phase = 0; phase < 512; phase += 4) {
			struct fpdu_flow plain = {.phase = phase},
					 marked = {.markers = true, .phase = phase};

			assert_true(fpdu_size(&plain, fpdu_capacity(&plain, room)) <= room);
			assert_true(fpdu_size(&marked, fpdu_capacity(&marked, room)) <= room);
		}
	assert_int_equal(fpdu_capacity(&(struct fpdu_flow){0}, 1448), 1442);
}

static void every_flipped_bit_is_caught(void **state)
{
	uint8_t good[700], bad[sizeof good];
	uint64_t seed = 2;
	struct segment segment = {.length = 9};
	size_t length;

	(void)state;
	draw_bytes(&seed, good, sizeof good);

	size_t size = fpdu_seal(&(struct fpdu_flow){true, true, 0}, good, 601);

	for (size_t bit = 0; bit < 8 * size; bit++) {
		memcpy(bad, good, size);
		bad[bit / 8] ^= 1 << bit % 8;
		assert_int_equal(fpdu_open(&(struct fpdu_flow){true, true, 0}, bad, size, &length),
				 TERM_MPA_CRC);
	}
	good[515] ^= 4;
	assert_int_equal(fpdu_open(&(struct fpdu_flow){false, true, 0}, good, size, &length),
			 TERM_MPA_MARKER);
	for (size_t bit = 0; bit < 8 * WIDE_HEADER_SIZE; bit++) {
		wide_encode(bad, &segment, true);
		bad[bit / 8] ^= 1 << bit % 8;
		assert_int_equal(wide_decode(bad, true, &segment), TERM_MPA_CRC);
	}
}

static void wide_headers_carry_every_field(void **state)
{
	uint64_t seed = 3;

	(void)state;
	for (int i = 0; i < 2000; i++) {
		struct segment segment, decoded;
		uint8_t bytes[WIDE_HEADER_SIZE];

		draw_bytes(&seed, (uint8_t *)&segment, sizeof segment);
		segment.length %=
			1 + (segment.flags & (SEGMENT_COPIED | SEGMENT_NOTICE) ? WIDE_MAX_COPIED
									       : WIDE_MAX_PAYLOAD);
		if (segment.flags & SEGMENT_TAGGED)
			segment.queue = 0;
		wide_encode(bytes, &segment, i & 1);
		assert_int_equal(wide_decode(bytes, i & 1, &decoded), TERM_NONE);
		assert_memory_equal(&decoded, &segment, offsetof(struct segment, channel));
		assert_int_equal(decoded.channel, segment.channel);
	}
}

static void a_start_up_frame_is_partial_until_its_last_byte(void **state)
{
	uint8_t private_data[MPA_MAX_PRIVATE_DATA], bytes[MPA_MAX_FRAME];
	uint64_t seed = 4;

	(void)state;
	draw_bytes(&seed, private_data, sizeof private_data);
	for (int i = 0; i < 200; i++) {
		struct mpa_frame got,
			sent = {.flags = MPA_ENHANCED, .revision = 2, .peer_to_peer = true};
		size_t size;

		sent.rtr = draw(&seed) & RTR_ANY;
		sent.ird = draw(&seed) & MPA_DEPTH_UNSTATED;
		sent.ord = draw(&seed) & MPA_DEPTH_UNSTATED;
		sent.private_length = draw_length(&seed, MPA_MAX_PRIVATE_DATA - MPA_ENHANCED_SIZE);
		sent.private_data = private_data;

		size_t length = mpa_encode(bytes, MPA_REPLY, &sent);

		for (size_t cut = 0; cut < length; cut++) {
			assert_int_equal(mpa_decode(bytes, cut, MPA_REPLY, &got, &size), MPA_PARTIAL);
			assert_in_range(size, cut + 1, length);
		}
		assert_int_equal(mpa_decode(bytes, length, MPA_REPLY, &got, &size), MPA_WHOLE);
		assert_true(got.rtr == sent.rtr && got.ird == sent.ird && got.ord == sent.ord);
		assert_int_equal(got.private_length, sent.private_length);
		assert_memory_equal(got.private_data, private_data, sent.private_length);
	}
}

static void a_cut_terminate_keeps_its_whole_parts(void **state)
{
	struct terminate got, sent = {TERM_RDMAP_BOUNDS, true, true, 46, {0x41, 0x41}, {1, 2, 3}};
	uint8_t bytes[TERMINATE_MAX_SIZE];

	(void)state;
	assert_int_equal(terminate_encode(bytes, &sent), sizeof bytes);
	for (size_t cut = 0; cut <= sizeof bytes; cut++) {
		assert_int_equal(terminate_decode(bytes, cut, &got), cut >= 4);
		assert_int_equal(got.has_header, cut >= 6 + DDP_UNTAGGED_HEADER);
		assert_int_equal(got.has_read_request, cut == sizeof bytes);
	}
	assert_memory_equal(&got, &sent, sizeof sent);
}

/* RFC 7306's own description: a carry ripples, except out of a masked bit. */
static uint64_t ripple_add(uint64_t a, uint64_t b, uint64_t mask)
{
	uint64_t result = 0, carry = 0;

	for (int bit = 0; bit < 64; bit++) {
		uint64_t sum = (a >> bit & 1) + (b >> bit & 1) + carry;

		result |= (sum & 1) << bit;
		carry = mask >> bit & 1 ? 0 : sum >> 1;
	}
	return result;
}

static void masked_addition_drops_each_fields_carry(void **state)
{
	uint64_t seed = 5;

	(void)state;
	for (int i = 0; i < 5000; i++) {
		struct atomic_request decoded,
			add = {.operand = draw(&seed), .operand_mask = draw(&seed)};
		uint64_t original = draw(&seed);
		uint8_t bytes[RDMAP_ATOMIC_REQUEST_SIZE];

		add.operand_mask &= draw(&seed);
		atomic_request_encode(bytes, &add);
		atomic_request_decode(bytes, &decoded);
		assert_int_equal(atomic_result(&decoded, original),
				 ripple_add(original, add.operand, add.operand_mask));
	}
}

static void a_cut_bundle_gives_its_whole_requests(void **state)
{
	enum { REQUESTS = 12, LONGEST = 40 };
	uint64_t seed = 9, bundle[REQUESTS * (2 + LONGEST / 8)];
	uint8_t payloads[REQUESTS][LONGEST], *start = (uint8_t *)bundle;
	struct bundled put[REQUESTS];
	size_t ends[REQUESTS], size = 0;

	(void)state;
	for (size_t i = 0; i < REQUESTS; i++) {
		put[i] = (struct bundled){draw(&seed), (uint32_t)draw(&seed), 1 + draw(&seed) % LONGEST,
					  (uint8_t)draw(&seed),
					  i % 2 ? SEGMENT_TAGGED : SEGMENT_IMMEDIATE};
		draw_bytes(&seed, payloads[i], LONGEST);
		ends[i] = size += bundle_put(start + size, &put[i], payloads[i]);
	}
	for (size_t cut = 0; cut <= size; cut++) {
		const uint8_t *at = start;
		struct segment got = {0};

		for (size_t i = 0; i < REQUESTS && ends[i] <= cut; i++) {
			const uint8_t *payload = bundle_take(&at, start + cut, &got);

			assert_non_null(payload);
			assert_int_equal(got.length, put[i].length);
			assert_memory_equal(payload, payloads[i], got.length);
			assert_int_equal(i % 2 ? got.tagged_offset : got.immediate, put[i].word);
			assert_true(got.stag == put[i].stag && got.ulp == put[i].ulp);
			assert_int_equal(got.flags, put[i].flags | SEGMENT_LAST);
		}
		assert_null(bundle_take(&at, start + cut, &got));
	}
}

static void a_port_query_is_taken_only_whole(void **state)
{
	uint8_t bytes[PORT_QUERY_SIZE + 8];
	uint64_t seed = 1;

	(void)state;
	for (int round = 0; round < 10000; round++) {
		struct port_query sent = {.kind = draw(&seed) % 6, .space = draw(&seed)}, got;

		sent.port = draw(&seed) % 2 ? draw(&seed) : 0;
		draw_bytes(&seed, sent.token, sizeof sent.token);
		draw_bytes(&seed, bytes, sizeof bytes);
		port_query_encode(bytes, &sent);

		size_t length = draw(&seed) % (sizeof bytes + 1);
		bool makes_sense =
			sent.port ? sent.kind == PORT_OTHER : sent.kind && sent.kind < PORT_OTHER;
		bool is_taken = port_query_decode(bytes, length, &got);

		assert_int_equal(is_taken, makes_sense && length >= PORT_QUERY_SIZE);
		if (is_taken)
			assert_memory_equal(&got, &sent, sizeof sent);
		bytes[draw(&seed) % 6] ^= 1 << draw(&seed) % 8;
		assert_false(port_query_decode(bytes, sizeof bytes, &got));
	}
}

static void lane_terms_are_taken_only_whole_and_may_grow(void **state)
{
	uint8_t bytes[LANE_TERMS_SIZE + 8];
	uint64_t seed = 6;

	(void)state;
	for (int round = 0; round < 5000; round++) {
		struct lane_terms sent, got;
		size_t length = sizeof bytes - draw_length(&seed, sizeof bytes);

		draw_bytes(&seed, (uint8_t *)&sent, sizeof sent);
		draw_bytes(&seed, bytes, sizeof bytes);
		lane_terms_encode(bytes, &sent);

		bool is_taken = lane_terms_decode(bytes, length, &got);

		assert_int_equal(is_taken, sent.word && length >= LANE_TERMS_SIZE);
		if (!is_taken)
			continue;
		assert_int_equal(got.flags, sent.flags & (LANE_FAILOVER | LANE_PRIVATE));
		assert_true(got.word == sent.word && got.traffic_class == sent.traffic_class &&
			    got.port == sent.port);
		assert_true(got.lane == sent.lane && got.epoch == sent.epoch &&
			    got.received == sent.received);
		assert_true(got.token == sent.token && got.door == sent.door && got.name == sent.name);
		assert_memory_equal(got.proof, sent.proof, PROOF_SIZE);
	}
}

static void paths_are_whole_addresses_of_which_the_first_are_kept(void **state)
{
	uint8_t bytes[2 * PATHS_MAX_SIZE], again[PATHS_MAX_SIZE];
	uint64_t seed = 7;

	(void)state;
	for (size_t length = 0; length <= sizeof bytes; length++) {
		struct paths paths;
		size_t kept = length < PATHS_MAX_SIZE ? length : PATHS_MAX_SIZE;

		draw_bytes(&seed, bytes, sizeof bytes);
		bytes[1] |= 1;
		assert_int_equal(paths_decode(bytes, length, &paths), length % 16 == 2);
		if (length % 16 != 2)
			continue;
		assert_int_equal(paths_encode(again, &paths), kept);
		assert_memory_equal(again, bytes, kept);
		put_be16(bytes, 0);
		assert_false(paths_decode(bytes, length, &paths));
	}
}

static void expect_same_value(struct hello_value got, struct hello_value sent)
{
	assert_non_null(got.bytes);
	assert_int_equal(got.length, sent.length);
	assert_memory_equal(got.bytes, sent.bytes, sent.length);
}

static void a_channels_hello_fits_and_carries_every_field(void **state)
{
	uint8_t values[MPA_MAX_PRIVATE_DATA + 1], bytes[HELLO_MAX_SIZE];
	uint64_t seed = 8;

	(void)state;
	draw_bytes(&seed, values, sizeof values);
	for (int round = 0; round < 2000; round++) {
		struct hello got, sent = {.version = HELLO_VERSION};

		sent.ird = draw_length(&seed, UINT16_MAX);
		sent.ord = draw_length(&seed, UINT16_MAX);
		sent.port = draw_length(&seed, UINT16_MAX);
		sent.pkey = draw_length(&seed, UINT16_MAX);
		sent.end = (struct hello_end){true, round % 8, round % 256,
					      draw_length(&seed, 0xffffff), round % 4};
		sent.paths = (struct hello_value){values, draw_length(&seed, PATHS_MAX_SIZE)};
		sent.private_data =
			(struct hello_value){values + 1, draw_length(&seed, MPA_MAX_PRIVATE_DATA)};
		assert_true(hello_decode(bytes, hello_encode(bytes, &sent), &got));
		assert_true(got.ird == sent.ird && got.ord == sent.ord && got.port == sent.port &&
			    got.pkey == sent.pkey);
		assert_true(got.end.qp_number == sent.end.qp_number &&
			    got.end.retry_count == sent.end.retry_count &&
			    got.end.hints == sent.end.hints &&
			    got.end.traffic_class == sent.end.traffic_class);
		expect_same_value(got.paths, sent.paths);
		expect_same_value(got.private_data, sent.private_data);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(markers_fall_right_at_every_phase),
		cmocka_unit_test(a_frame_of_the_stated_capacity_fits),
		cmocka_unit_test(every_flipped_bit_is_caught),
		cmocka_unit_test(wide_headers_carry_every_field),
		cmocka_unit_test(a_start_up_frame_is_partial_until_its_last_byte),
		cmocka_unit_test(a_cut_terminate_keeps_its_whole_parts),
		cmocka_unit_test(a_cut_bundle_gives_its_whole_requests),
		cmocka_unit_test(a_port_query_is_taken_only_whole),
		cmocka_unit_test(lane_terms_are_taken_only_whole_and_may_grow),
		cmocka_unit_test(paths_are_whole_addresses_of_which_the_first_are_kept),
		cmocka_unit_test(a_channels_hello_fits_and_carries_every_field),
		cmocka_unit_test(masked_addition_drops_each_fields_carry),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
