/* The codecs against known bytes: RFC 5044's figures, frames worked out from the RFCs, frames that
 * Linux 6.12's siw sent, and the examples in docs/wire.md. */
#include "seeded.h"

#include "wire/ddp.h"
#include "wire/dial.h"
#include "wire/fpdu.h"
#include "wire/hello.h"
#include "wire/mpa.h"
#include "wire/trunk.h"
#include "wire/wide.h"

#define ZEROS_24 "00000000 00000000 00000000 00000000 00000000 00000000 "

/* All but the padding. */
enum { SEGMENT_FIELDS = offsetof(struct segment, channel) + sizeof(uint32_t) };

static const uint8_t zeros[24];

static void check_fpdu(struct fpdu_flow flow, struct segment segment, const void *payload,
		       const char *expected)
{
	struct fpdu_flow receiver = flow;
	uint8_t frame[256];
	size_t header = ddp_encode(frame + FPDU_ULPDU_AT, &segment), length;
	struct segment decoded;

	memcpy(frame + FPDU_ULPDU_AT + header, payload, segment.length);

	size_t size = fpdu_seal(&flow, frame, header + segment.length);

	assert_hex(frame, size, expected);
	assert_int_equal(fpdu_measure(&receiver, frame, size), size);
	assert_int_equal(fpdu_open(&receiver, frame, size, &length), TERM_NONE);
	assert_int_equal(ddp_decode(frame + FPDU_ULPDU_AT, length, &decoded), TERM_NONE);
	assert_memory_equal(&decoded, &segment, SEGMENT_FIELDS);
	assert_memory_equal(frame + FPDU_ULPDU_AT + header, payload, segment.length);
}

static void crc_has_the_iscsi_check_value(void **state)
{
	(void)state;
	assert_int_equal(~crc32c_add(CRC32C_START, "123456789", 9), 0xe3069283);
	assert_int_equal(~crc32c_add(crc32c_add(CRC32C_START, "1234", 4), "56789", 5), 0xe3069283);
}

static void marked_frames_match_rfc_5044(void **state)
{
	struct segment send = {.ulp = 0x43, .flags = SEGMENT_LAST, .msn = 1, .length = 24};

	(void)state;
	check_fpdu((struct fpdu_flow){true, true, 0}, send, zeros,
		   "00000000 002a4143 00000000 00000000 00000001 00000000 " ZEROS_24 "52239983");
	send.msn = 2;
	check_fpdu((struct fpdu_flow){true, true, 492}, send, zeros,
		   "002a4143 00000000 00000000 00000002 00000000 00000014 " ZEROS_24 "84925898");
}

static void writes_are_padded_and_summed(void **state)
{
	struct fpdu_flow flow = {.crc = true};
	struct segment write = {.ulp = 0x40, .flags = SEGMENT_TAGGED | SEGMENT_LAST, .stag = 1};

	(void)state;
	check_fpdu(flow, write, "", "000ec140 00000001 00000000 00000000 ebd34c5f");
	write.stag = 0x100;
	write.tagged_offset = 0x1000;
	write.length = 3;
	check_fpdu(flow, write, "abc", "0011c140 00000100 00000000 00001000 61626300 69a68997");
}

static void a_terminate_quotes_the_header(void **state)
{
	struct terminate terminate = {
		.term = TERM_TAGGED_BAD_STAG, .has_header = true, .segment_length = 17};
	struct segment segment = {
		.ulp = 0x47, .flags = SEGMENT_LAST, .queue = QUEUE_TERMINATE, .msn = 1};
	uint8_t body[TERMINATE_MAX_SIZE];

	(void)state;
	memcpy(terminate.header, hex("c140 00000100 00000000 00001000").at, DDP_TAGGED_HEADER);
	segment.length = terminate_encode(body, &terminate);
	check_fpdu((struct fpdu_flow){.crc = true}, segment, body,
		   "00264147 00000000 00000002 00000001 00000000 1100c000"
		   "0011c140 00000100 00000000 00001000 e469dc1e");
}

static void a_read_request_matches_siws(void **state)
{
	struct read_request request = {0xd6047d00, 0x55e07f206960, 4000, 0x100, 0x1000};
	struct segment segment = {
		.ulp = 0x41, .flags = SEGMENT_LAST, .queue = QUEUE_READ, .msn = 1, .length = 28};
	uint8_t body[RDMAP_READ_REQUEST_SIZE];

	(void)state;
	read_request_encode(body, &request);
	check_fpdu((struct fpdu_flow){.crc = true}, segment, body,
		   "002e4141 00000000 00000001 00000001 00000000"
		   "d6047d00 000055e0 7f206960 00000fa0 00000100 00000000 00001000 ec3b0e42");
}

static struct terminate decode_terminate(const char *text)
{
	struct bytes body = hex(text);
	struct terminate terminate;

	assert_true(terminate_decode(body.at, body.length, &terminate));
	return terminate;
}

static void siws_swapped_terminates_are_understood(void **state)
{
	struct terminate write = decode_terminate("11000300 0040 c140 000bad00 0000000000001000");
	struct terminate read =
		decode_terminate("10000700 0000 4141 00000000 00000001 00000040 00000000"
				 "be275e00 0000557dca8310a0 00000040 000bad00 0000000000001000");
	struct read_request request;

	(void)state;
	assert_int_equal(write.term, TERM_TAGGED_BAD_STAG);
	assert_true(write.has_header && !write.has_read_request);
	assert_int_equal(write.segment_length, 64 + DDP_TAGGED_HEADER);
	assert_int_equal(read.term, TERM_RDMAP_BAD_STAG);
	assert_true(read.has_read_request);
	read_request_decode(read.read_request, &request);
	assert_int_equal(request.source_stag, 0xbad00);
	assert_int_equal(decode_terminate("21050300").term, TERM_UNTAGGED_TOO_LONG);
	assert_int_equal(decode_terminate("02020000").term, TERM_MPA_CRC);
	assert_int_equal(decode_terminate("02060000").term, TERM_RDMAP_OPCODE);
}

static void atomics_follow_rfc_7306(void **state)
{
	struct atomic_request add = {ATOMIC_FETCH_ADD, 7, 0x100, 0x1008, 0x0101, 0x80, 0, UINT64_MAX};
	struct atomic_request swap = {.operation = ATOMIC_COMPARE_SWAP,
				      .operand = 0xaabb,
				      .operand_mask = 0xff00,
				      .compare = 0x9934,
				      .compare_mask = 0x00ff};
	uint8_t bytes[RDMAP_ATOMIC_REQUEST_SIZE];

	(void)state;
	atomic_request_encode(bytes, &add);
	assert_hex(bytes, sizeof bytes,
		   "00000000 00000007 00000100 0000000000001008 0000000000000101 0000000000000080"
		   "0000000000000000 ffffffffffffffff");
	atomic_response_encode(bytes, &(struct atomic_response){7, 0x1234});
	assert_hex(bytes, RDMAP_ATOMIC_RESPONSE_SIZE, "00000007 0000000000001234");
	assert_int_equal(atomic_result(&add, 0x01ff), 0x0200);
	add.operand_mask = 0;
	assert_int_equal(atomic_result(&add, 0x01ff), 0x0300);
	assert_int_equal(atomic_result(&swap, 0x1234), 0xaa34);
	assert_int_equal(atomic_result(&swap, 0x1235), 0x1235);
}

static enum mpa_verdict judge(const char *text, enum mpa_kind kind, struct mpa_frame *frame)
{
	struct bytes bytes = hex(text);
	size_t size;

	return mpa_decode(bytes.at, bytes.length, kind, frame, &size);
}

static void start_up_frames_match_siws(void **state)
{
	struct mpa_frame frame;
	uint8_t bytes[MPA_MAX_FRAME];

	(void)state;
	assert_int_equal(judge(REPLY_KEY "5002 0004 8001 8001", MPA_REPLY, &frame), MPA_WHOLE);
	assert_int_equal(frame.flags, MPA_CRC | MPA_ENHANCED);
	assert_true(frame.peer_to_peer);
	assert_int_equal(frame.rtr, RTR_WRITE);
	assert_true(frame.ird == 1 && frame.ord == 1 && frame.private_length == 0);
	frame = (struct mpa_frame){.flags = MPA_ENHANCED, .revision = 2, .ird = 1, .ord = 1};
	assert_hex(bytes, mpa_encode(bytes, MPA_REQUEST, &frame), REQUEST_KEY "1002 0004 0001 0001");
}

static void bad_start_up_frames_are_named(void **state)
{
	struct mpa_frame frame;

	(void)state;
	assert_int_equal(judge("47", MPA_REQUEST, &frame), MPA_BAD_KEY);
	assert_int_equal(judge(REQUEST_KEY, MPA_REPLY, &frame), MPA_BAD_KEY);
	assert_int_equal(judge(REQUEST_KEY "0000 0000", MPA_REQUEST, &frame), MPA_BAD_REVISION);
	assert_int_equal(judge(REQUEST_KEY "0003 0000", MPA_REQUEST, &frame), MPA_BAD_REVISION);
	assert_int_equal(judge(REQUEST_KEY "0001 0201", MPA_REQUEST, &frame), MPA_BAD_LENGTH);
	assert_int_equal(judge(REQUEST_KEY "3002 0003", MPA_REQUEST, &frame), MPA_BAD_LENGTH);
	/* The enhanced flag means nothing in revision 1, or in a rejection without the word. */
	assert_int_equal(judge(REQUEST_KEY "1001 0000", MPA_REQUEST, &frame), MPA_WHOLE);
	assert_int_equal(judge(REPLY_KEY "3002 0000", MPA_REPLY, &frame), MPA_WHOLE);
	assert_int_equal(frame.flags, MPA_REJECTED);
}

static enum term_code judge_segment(const char *text, struct segment *segment)
{
	struct bytes bytes = hex(text);

	return ddp_decode(bytes.at, bytes.length, segment);
}

static void bad_segments_are_named(void **state)
{
	struct segment segment;

	(void)state;
	assert_int_equal(judge_segment("", &segment), TERM_DDP_LOCAL);
	assert_int_equal(judge_segment("4143 00000000 00000000 00000001", &segment), TERM_DDP_LOCAL);
	assert_int_equal(judge_segment("c040 00000001 0000000000000000", &segment),
			 TERM_TAGGED_VERSION);
	assert_int_equal(judge_segment("4243 00000000 00000000 00000001 00000000", &segment),
			 TERM_UNTAGGED_VERSION);
	assert_int_equal(judge_segment("7d43 00000000 00000100 00000001 00000000", &segment),
			 TERM_NONE);
	assert_int_equal(segment.queue, QUEUE_UNKNOWN);
	assert_int_equal(segment.flags, SEGMENT_LAST);
}

static bool judge_hello(const char *text, struct hello *hello)
{
	struct bytes bytes = hex(text);

	return hello_decode(bytes.at, bytes.length, hello);
}

static void a_hello_can_grow(void **state)
{
	struct hello hello = {.version = HELLO_VERSION, .rnr_retry = 7};
	uint8_t bytes[HELLO_MAX_SIZE];

	(void)state;
	assert_hex(bytes, hello_encode(bytes, &hello), "726f6921 0002 0000 00000000 0001 0001 07");
	assert_true(judge_hello("726f6921 0009 ffff 80000000 7777 0002 abcd 0001 0002 03ee", &hello));
	assert_true(hello.version == 9 && hello.rnr_retry == 3 && !hello.shm.bytes);
	assert_false(judge_hello("726f6922 0001 0000 00000000", &hello));
	assert_false(judge_hello("726f6921 0000 0000 00000000", &hello));
	assert_false(judge_hello("726f6921 0001 0000 00000000 7777 0002 ab", &hello));
	assert_false(judge_hello("726f6921 0001 0000 00000000 0001 0001 08", &hello));
}

static void the_wide_header_is_as_documented(void **state)
{
	struct segment segment = {.ulp = 0x40,
				  .flags = SEGMENT_TAGGED | SEGMENT_LAST | SEGMENT_IMMEDIATE |
					   SEGMENT_WANTS_ACK,
				  .length = 3,
				  .stag = 0x100,
				  .tagged_offset = 0x1000,
				  .ack = 5,
				  .message_length = 3,
				  .immediate = 0x2a,
				  .channel = 6};
	uint8_t bytes[WIDE_HEADER_SIZE];

	(void)state;
	wide_encode(bytes, &segment, false);
	assert_hex(bytes, sizeof bytes,
		   "c140 00000100 0000000000001000 00000000 14 00 00000003 00000005 00000003"
		   "000000000000002a 00000000 00000006 00000000 00000000");
	segment.length = WIDE_MAX_PAYLOAD + 1;
	wide_encode(bytes, &segment, true);
	assert_int_equal(wide_decode(bytes, true, &segment), TERM_DDP_LOCAL);
}

static void what_must_come_whole_is_shorter(void **state)
{
	uint8_t bytes[WIDE_HEADER_SIZE];

	(void)state;
	for (int i = 0; i < 4; i++) {
		struct segment segment = {.flags = i & 2 ? SEGMENT_NOTICE : SEGMENT_COPIED,
					  .length = WIDE_MAX_COPIED + i % 2};

		wide_encode(bytes, &segment, true);
		assert_int_equal(bytes[18], i & 2 ? 0x80 : 0x40);
		assert_int_equal(wide_decode(bytes, true, &segment),
				 i % 2 ? TERM_DDP_LOCAL : TERM_NONE);
	}
}

static void lane_terms_and_paths_are_as_documented(void **state)
{
	struct lane_terms terms = {.word = LANE_RESUME,
				   .flags = LANE_FAILOVER,
				   .traffic_class = 0x68,
				   .port = 0x1234,
				   .lane = 2,
				   .epoch = 3,
				   .received = 4,
				   .token = 5,
				   .door = 6,
				   .name = 7,
				   .proof = {0xaa, [PROOF_SIZE - 1] = 0xbb}};
	struct paths paths = {0x1234, 1, {{[10] = 0xff, 0xff, 192, 0, 2, 1}}};
	uint8_t bytes[PATHS_MAX_SIZE];

	(void)state;
	lane_terms_encode(bytes, &terms);
	assert_hex(bytes, LANE_TERMS_SIZE,
		   "04 01 68 00 1234 0000 00000002 00000003 00000004 00000000 0000000000000005"
		   "0000000000000006 0000000000000007 aa000000 00000000 00000000 000000bb");
	assert_hex(bytes, paths_encode(bytes, &paths), "1234 00000000 00000000 0000ffff c0000201");
}

static void a_channels_hello_is_as_documented(void **state)
{
	struct hello hello = {.version = HELLO_VERSION,
			      .rnr_retry = 7,
			      .ird = 1,
			      .ord = 2,
			      .port = 0x1234,
			      .private_data = {(const uint8_t *)"hi", 2}};
	struct dial_message dial = {.kind = DIAL_FOUND,
				    .pkey = 0xffff,
				    .target = 1,
				    .source = 2,
				    .word = 3,
				    .is_tentative = true};
	uint8_t bytes[HELLO_MAX_SIZE];

	(void)state;
	assert_hex(bytes, hello_encode(bytes, &hello),
		   "726f6921 0002 0000 00000000 0001 0001 07 000c 0002 6869"
		   "0009 0002 0001 000a 0002 0002 000b 0002 1234");
	assert_false(judge_hello("726f6921 0002 0000 00000000 0009 0001 01", &hello));
	dial_encode(bytes, &dial);
	assert_hex(bytes, DIAL_SIZE, "89726f69 01 86 ffff 00000001 00000002 00000003");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(crc_has_the_iscsi_check_value),
		cmocka_unit_test(marked_frames_match_rfc_5044),
		cmocka_unit_test(writes_are_padded_and_summed),
		cmocka_unit_test(a_terminate_quotes_the_header),
		cmocka_unit_test(a_read_request_matches_siws),
		cmocka_unit_test(siws_swapped_terminates_are_understood),
		cmocka_unit_test(atomics_follow_rfc_7306),
		cmocka_unit_test(start_up_frames_match_siws),
		cmocka_unit_test(bad_start_up_frames_are_named),
		cmocka_unit_test(bad_segments_are_named),
		cmocka_unit_test(a_hello_can_grow),
		cmocka_unit_test(the_wide_header_is_as_documented),
		cmocka_unit_test(what_must_come_whole_is_shorter),
		cmocka_unit_test(lane_terms_and_paths_are_as_documented),
		cmocka_unit_test(a_channels_hello_is_as_documented),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
