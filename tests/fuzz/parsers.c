/* Every parser in src/wire. The first byte chooses one. What it accepts must encode to bytes that it
 * accepts with the same meaning. */
#include "fuzz.h"

#include "base/util.h"
#include "wire/datagram.h"
#include "wire/ddp.h"
#include "wire/dial.h"
#include "wire/fpdu.h"
#include "wire/hello.h"
#include "wire/mpa.h"
#include "wire/port_query.h"
#include "wire/trunk.h"
#include "wire/wide.h"

static void parse_start_up(const uint8_t *data, size_t size, enum mpa_kind kind)
{
	uint8_t once[MPA_MAX_FRAME], twice[MPA_MAX_FRAME];
	struct mpa_frame frame;
	size_t length;
	enum mpa_verdict verdict = mpa_decode(data, size, kind, &frame, &length);

	REQUIRE(length <= MPA_MAX_FRAME && (verdict != MPA_PARTIAL || length > size));
	if (verdict != MPA_WHOLE)
		return;
	REQUIRE(length <= size && mpa_encode(once, kind, &frame) == length);
	REQUIRE(mpa_decode(once, length, kind, &frame, &length) == MPA_WHOLE);
	REQUIRE(mpa_encode(twice, kind, &frame) == length && memcmp(once, twice, length) == 0);
}

static void parse_request(const uint8_t *data, size_t size)
{
	parse_start_up(data, size, MPA_REQUEST);
}

static void parse_reply(const uint8_t *data, size_t size)
{
	parse_start_up(data, size, MPA_REPLY);
}

/* A byte of format and phase comes first. */
static void parse_fpdu(const uint8_t *data, size_t size)
{
	if (!size)
		return;

	struct fpdu_flow flow = {data[0] == 0xff, data[0] & 1, (uint16_t)((data[0] >> 1) * 4)};
	struct fpdu_flow sender = flow, receiver = flow;
	size_t frame_size = fpdu_measure(&flow, data + 1, size - 1), length, again;

	REQUIRE(frame_size <= FPDU_MAX_SIZE);
	if (frame_size >= size)
		return;

	uint8_t *frame = malloc(frame_size);

	memcpy(frame, data + 1, frame_size);
	if (fpdu_open(&flow, frame, frame_size, &length) == TERM_NONE) {
		uint32_t sum = crc32c_add(CRC32C_START, frame + FPDU_ULPDU_AT, length);

		REQUIRE(fpdu_seal(&sender, frame, length) == frame_size);
		REQUIRE(fpdu_open(&receiver, frame, frame_size, &again) == TERM_NONE &&
			again == length);
		REQUIRE(crc32c_add(CRC32C_START, frame + FPDU_ULPDU_AT, length) == sum);
	}
	free(frame);
}

static void parse_ddp(const uint8_t *data, size_t size)
{
	struct segment segment, again;
	uint8_t header[DDP_UNTAGGED_HEADER];

	if (ddp_decode(data, size, &segment) != TERM_NONE)
		return;
	REQUIRE(ddp_encode(header, &segment) + segment.length == size);
	REQUIRE(ddp_decode(header, size, &again) == TERM_NONE);
	REQUIRE(memcmp(&segment, &again, SEGMENT_FIELDS) == 0);
}

static void parse_wide(const uint8_t *data, size_t size)
{
	struct segment segment, again;
	uint8_t header[WIDE_HEADER_SIZE];

	if (size < WIDE_HEADER_SIZE ||
	    wide_decode(data, size > WIDE_HEADER_SIZE, &segment) != TERM_NONE)
		return;
	REQUIRE(segment.length <= WIDE_MAX_PAYLOAD);
	wide_encode(header, &segment, true);
	REQUIRE(wide_decode(header, true, &again) == TERM_NONE);
	REQUIRE(memcmp(&segment, &again, SEGMENT_FIELDS) == 0);
}

static void parse_terminate(const uint8_t *data, size_t size)
{
	struct terminate terminate, again;
	uint8_t bytes[TERMINATE_MAX_SIZE];

	if (!terminate_decode(data, size, &terminate))
		return;
	REQUIRE(*term_text(terminate.term));

	size_t length = terminate_encode(bytes, &terminate);

	REQUIRE(length <= size && terminate_decode(bytes, length, &again));
	/* With nothing quoted, no flag says whether the error's nibbles are siw's way round. */
	if (terminate.has_header || terminate.has_read_request)
		REQUIRE(memcmp(&terminate, &again, sizeof terminate) == 0);
}

static void parse_rdmap(const uint8_t *data, size_t size)
{
	uint8_t bytes[RDMAP_ATOMIC_REQUEST_SIZE];
	struct read_request read;
	struct atomic_request request;
	struct atomic_response response;

	if (size == RDMAP_READ_REQUEST_SIZE) {
		read_request_decode(data, &read);
		read_request_encode(bytes, &read);
		REQUIRE(memcmp(bytes, data, size) == 0);
	} else if (size == RDMAP_ATOMIC_RESPONSE_SIZE) {
		atomic_response_decode(data, &response);
		atomic_response_encode(bytes, &response);
		REQUIRE(memcmp(bytes, data, size) == 0);
	} else if (size == RDMAP_ATOMIC_REQUEST_SIZE) {
		atomic_request_decode(data, &request);
		atomic_request_encode(bytes, &request);
		REQUIRE(bytes[3] == (data[3] & 0x0f) && memcmp(bytes + 4, data + 4, size - 4) == 0);
	}
}

static bool lies_within(struct hello_value value, const uint8_t *data, size_t size)
{
	return !value.bytes || (value.bytes >= data && value.bytes + value.length <= data + size);
}

static void parse_hello(const uint8_t *data, size_t size)
{
	struct hello hello;

	if (!hello_decode(data, size, &hello))
		return;
	REQUIRE(hello.version && hello.rnr_retry <= HELLO_RNR_FOREVER);
	REQUIRE(lies_within(hello.shm, data, size) && lies_within(hello.refusal, data, size));
	REQUIRE(lies_within(hello.paths, data, size) && lies_within(hello.lane, data, size));
	REQUIRE(lies_within(hello.private_data, data, size));
}

static void parse_dial(const uint8_t *data, size_t size)
{
	struct dial_message message;
	uint8_t bytes[DIAL_SIZE];

	if (!dial_decode(data, size, &message))
		return;
	dial_encode(bytes, &message);
	REQUIRE(memcmp(bytes, data, DIAL_SIZE) == 0 && *dial_refusal_text(message.word));
}

static void parse_multicast(const uint8_t *data, size_t size)
{
	uint8_t group[16], once[MULTICAST_HEADER], twice[MULTICAST_HEADER], network[NETWORK_HEADER];
	struct datagram datagram, unicast;

	if (!multicast_decode(data, size, &datagram, group))
		return;
	REQUIRE(MULTICAST_HEADER + datagram.length == size);
	network_header_encode(network, &datagram, group, group);

	struct segment segment = datagram_to_segment(&datagram);

	REQUIRE(datagram_from_segment(&segment, &unicast));
	unicast.serial = datagram.serial;
	multicast_encode(once, &datagram, group);
	multicast_encode(twice, &unicast, group);
	REQUIRE(memcmp(once, twice, sizeof once) == 0);
}

static void parse_paths(const uint8_t *data, size_t size)
{
	struct paths paths;
	uint8_t bytes[PATHS_MAX_SIZE];

	if (!paths_decode(data, size, &paths))
		return;
	REQUIRE(paths.port && paths.address_count <= MAX_PATHS);

	size_t length = paths_encode(bytes, &paths);

	REQUIRE(length == MIN(size, sizeof bytes) && memcmp(bytes, data, length) == 0);
}

static void parse_lane_terms(const uint8_t *data, size_t size)
{
	struct lane_terms terms;
	uint8_t once[LANE_TERMS_SIZE], twice[LANE_TERMS_SIZE];

	if (!lane_terms_decode(data, size, &terms))
		return;
	REQUIRE(terms.word && size >= sizeof once);
	lane_terms_encode(once, &terms);
	REQUIRE(lane_terms_decode(once, sizeof once, &terms));
	lane_terms_encode(twice, &terms);
	REQUIRE(memcmp(once, twice, sizeof once) == 0);
	REQUIRE(memcmp(terms.proof, data + sizeof once - PROOF_SIZE, PROOF_SIZE) == 0);
}

static void parse_port_query(const uint8_t *data, size_t size)
{
	struct port_query query;
	uint8_t bytes[PORT_QUERY_SIZE];

	if (!port_query_decode(data, size, &query))
		return;
	port_query_encode(bytes, &query);
	REQUIRE(size >= sizeof bytes && memcmp(bytes, data, sizeof bytes) == 0);
	REQUIRE((query.kind == PORT_OTHER) == (query.port != 0));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static void (*const parsers[])(const uint8_t *, size_t) = {
		parse_request,	 parse_reply,	   parse_fpdu,	     parse_ddp,	 parse_wide,
		parse_terminate, parse_rdmap,	   parse_hello,	     parse_dial, parse_multicast,
		parse_paths,	 parse_port_query, parse_lane_terms,
	};

	if (size && data[0] < COUNT_OF(parsers))
		parsers[data[0]](data + 1, size - 1);
	return 0;
}
