/* The MPA link's start-up, against scripted bytes and against itself. */
#include "mpa_support.h"

#define EMPTY_WRITE "000ec140 00000001 00000000 00000000 00000000 "
#define EMPTY_SEND "00124143 00000000 00000000 00000001 00000000 00000000 "
#define EMPTY_READ                                      \
	"002e4141 00000000 00000001 00000001 00000000 " \
	"00000001 0000000000000000 00000000 00000001 0000000000000000 00000000 "
#define EMPTY_RESPONSE "000ec142 00000001 00000000 00000000 00000000 "
#define TERMINATE(term) "00164147 00000000 00000002 00000001 00000000 " term "0000 00000000 "
#define ZEROS_20 "00000000 00000000 00000000 00000000 00000000 "
#define HELLO(version, word)                                           \
	"0067414f 00000000 00000004 00000001 00000000 "                \
	"726f6921" version "0000 00000000 0001 0001 00 0008 0040" word \
	"000000" ZEROS_20 ZEROS_20 ZEROS_20 "000000 00000000 "
#define BARE_HELLO(version) \
	"001e414f 00000000 00000004 00000001 00000000 726f6921" version "0000 00000000 00000000 "
#define ROI_REQUEST REQUEST_KEY "1902 0004 8002 8002"
#define ROI_REPLY REPLY_KEY "1a02 0004 8008 8004"

static const struct link_offer offer = {.ird = 4, .ord = 8, .lane.word = LANE_FIRST};
static struct pair pair;

static void feed(struct channel *channel, const char *text)
{
	struct bytes bytes = hex(text);

	memcpy(channel_extend(channel, bytes.length), bytes.at, bytes.length);
}

static void expect_output(struct channel *channel, const char *text)
{
	assert_hex(channel->bytes + channel->read, channel->written - channel->read, text);
	channel->read = channel->written;
}

static int set_up(void **state)
{
	(void)state;
	configure(PROFILE_IWARP, TRISTATE_OFF);
	pair_init(&pair);
	return 0;
}

static int tear_down(void **state)
{
	(void)state;
	pair_free(&pair);
	return 0;
}

static void start_over(void)
{
	pair_free(&pair);
	pair_init(&pair);
}

/* Dials, drops the Request, and gives the link this Reply. */
static enum link_step dial_and_get(const char *reply)
{
	start_over();
	initiate(&pair, 1448, &offer);
	assert_int_equal(step(&pair.initiator), LINK_STEP_PENDING);
	pair.forth.read = pair.forth.written;
	feed(&pair.back, reply);
	return step(&pair.initiator);
}

static enum link_step accept_request(const char *request, const struct link_offer *answer)
{
	start_over();
	respond(&pair, 1448);
	feed(&pair.forth, request);
	assert_int_equal(step(&pair.responder), LINK_STEP_REQUESTED);
	assert_int_equal(step(&pair.responder), LINK_STEP_REQUESTED);
	pair.responder->ops->answer(pair.responder, answer, true);
	return step(&pair.responder);
}

static void expect_request(const char *request)
{
	start_over();
	initiate(&pair, 1448, &offer);
	step(&pair.initiator);
	expect_output(&pair.forth, request);
}

static void the_request_follows_the_settings(void **state)
{
	(void)state;
	expect_request(REQUEST_KEY "1002 0004 c004 c008");
	configure(PROFILE_ROCE, TRISTATE_AUTO);
	expect_request(REQUEST_KEY "5902 0004 c004 c008");
	configure(PROFILE_IWARP, TRISTATE_ON)->markers = true;
	expect_request(REQUEST_KEY "d002 0004 c004 c008");
	configure(PROFILE_IWARP, TRISTATE_OFF)->mpa_revision = 1;
	expect_request(REQUEST_KEY "0001 0000");
}

static void plain_ddp_asks_for_no_extension_and_no_rtr(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	pair.initiator = mpa_initiate(memory_stream_create(&pair.back, &pair.forth, 1448),
				      &(struct stream_route){0}, true, &offer, 0);
	feed(&pair.back, REPLY_KEY "1002 0004 0008 0004");
	assert_int_equal(step(&pair.initiator), LINK_STEP_READY);
	expect_output(&pair.forth, REQUEST_KEY "1002 0004 0004 0008");
	assert_int_equal(pair.initiator->deadline, 0);
}

static void the_initiator_sends_the_rtr_that_is_asked_for(void **state)
{
	struct arrival arrival;

	(void)state;
	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 8008 8004"), LINK_STEP_READY);
	expect_output(&pair.forth, EMPTY_WRITE);

	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 c008 0004"), LINK_STEP_READY);
	expect_output(&pair.forth, EMPTY_SEND);
	assert_int_equal(pair.initiator->msns_sent[QUEUE_SEND], 1);

	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 8008 4004"), LINK_STEP_PENDING);
	expect_output(&pair.forth, EMPTY_READ);
	feed(&pair.back, EMPTY_RESPONSE EMPTY_SEND);
	assert_int_equal(step(&pair.initiator), LINK_STEP_READY);
	assert_int_equal(pair.initiator->msns_sent[QUEUE_READ], 1);
	assert_true(pair.initiator->ops->set_waiting(pair.initiator, true));
	assert_int_equal(receive(pair.initiator, &arrival), LINK_DONE);
	assert_int_equal(arrival.segment.ulp, 0x43);

	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 8008 0004"), LINK_STEP_FAILED);
	expect_output(&pair.forth, TERMINATE("2007"));
}

static void the_initiator_adopts_the_responders_depths(void **state)
{
	(void)state;
	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 8002 8010"), LINK_STEP_READY);
	assert_true(pair.initiator->ird == 16 && pair.initiator->ord == 2);
	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 bfff bfff"), LINK_STEP_READY);
	assert_true(pair.initiator->ird == 4 && pair.initiator->ord == 8);
	assert_int_equal(dial_and_get(REPLY_KEY "0001 0000"), LINK_STEP_READY);
	assert_true(pair.initiator->ord == 8 && !pair.initiator->peer_offer->has_depths);
	expect_output(&pair.forth, "");
	assert_int_equal(dial_and_get(REPLY_KEY "1002 0004 8002 8081"), LINK_STEP_FAILED);
	expect_output(&pair.forth, TERMINATE("2006"));
}

static void an_echo_of_our_flag_is_not_consent(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	assert_int_equal(dial_and_get(REPLY_KEY "1102 0004 8008 8004"), LINK_STEP_READY);
	assert_false(pair.initiator->extended);
	expect_output(&pair.forth, EMPTY_WRITE);
	assert_int_equal(dial_and_get(REPLY_KEY "1902 0004 8008 8004"), LINK_STEP_READY);
	assert_false(pair.initiator->extended || pair.initiator->is_carrier);
}

static void a_silent_responder_is_probed_twice(void **state)
{
	struct arrival arrival;

	(void)state;
	dial_and_get(REPLY_KEY "1002 0004 8008 8004");
	while (pair.initiator->deadline)
		pair.initiator->ops->on_event(pair.initiator, 0, pair.initiator->deadline);
	expect_output(&pair.forth, EMPTY_WRITE EMPTY_WRITE EMPTY_WRITE);
	dial_and_get(REPLY_KEY "1002 0004 8008 8004" EMPTY_SEND);
	assert_int_equal(receive(pair.initiator, &arrival), LINK_DONE);
	assert_int_equal(pair.initiator->deadline, 0);
}

static void a_rejection_carries_private_data(void **state)
{
	struct link_offer refusal = {.private_length = 2, .private_data = "no"};

	(void)state;
	initiate(&pair, 1448, &offer);
	respond(&pair, 1448);
	step(&pair.initiator);
	assert_int_equal(step(&pair.responder), LINK_STEP_REQUESTED);
	pair.responder->ops->answer(pair.responder, &refusal, false);
	assert_int_equal(pair.responder->ops->finish(pair.responder), LINK_AGAIN);
	assert_int_equal(step(&pair.initiator), LINK_STEP_FAILED);
	assert_int_equal(pair.initiator->failure->status, ROI_REJECTED);
	assert_int_equal(pair.initiator->peer_offer->private_length, 2);
	assert_memory_equal(pair.initiator->peer_offer->private_data, "no", 2);
	assert_int_equal(pair.initiator->ops->finish(pair.initiator), LINK_DONE);
	assert_int_equal(pair.responder->ops->finish(pair.responder), LINK_DONE);
}

static void the_responder_hides_every_form_of_rtr(void **state)
{
	struct arrival arrival;

	(void)state;
	assert_int_equal(accept_request(REQUEST_KEY "1002 0004 c002 c002", &offer), LINK_STEP_PENDING);
	expect_output(&pair.back, REPLY_KEY "1002 0004 8004 8002");
	feed(&pair.forth, EMPTY_WRITE);
	assert_int_equal(step(&pair.responder), LINK_STEP_READY);
	assert_int_equal(receive(pair.responder, &arrival), LINK_AGAIN);

	accept_request(REQUEST_KEY "1002 0004 c002 0002", &offer);
	expect_output(&pair.back, REPLY_KEY "1002 0004 c004 0002");
	feed(&pair.forth, EMPTY_SEND);
	assert_int_equal(step(&pair.responder), LINK_STEP_READY);
	assert_int_equal(pair.responder->msns_received[QUEUE_SEND], 1);

	accept_request(REQUEST_KEY "1002 0004 8000 4000", &(struct link_offer){0});
	feed(&pair.forth, EMPTY_READ);
	assert_int_equal(step(&pair.responder), LINK_STEP_READY);
	expect_output(&pair.back, REPLY_KEY "1002 0004 8001 4000" EMPTY_RESPONSE);
	assert_int_equal(pair.responder->msns_received[QUEUE_READ], 1);

	accept_request(REQUEST_KEY "1002 0004 8002 8002", &offer);
	feed(&pair.forth, EMPTY_SEND);
	assert_int_equal(step(&pair.responder), LINK_STEP_FAILED);
	expect_output(&pair.back, REPLY_KEY "1002 0004 8004 8002" TERMINATE("2007"));
}

static void the_responder_answers_in_kind(void **state)
{
	(void)state;
	accept_request(REQUEST_KEY "4f01 0002 6869", &offer);
	expect_output(&pair.back, REPLY_KEY "4001 0000");
	assert_true(mpa_of(pair.responder)->out.flow.crc);
	assert_memory_equal(pair.responder->peer_offer->private_data, "hi", 2);
	accept_request(REQUEST_KEY "1102 0004 3fff 3fff", &offer);
	expect_output(&pair.back, REPLY_KEY "1002 0004 3fff 3fff");
	assert_true(pair.responder->ird == 4 && pair.responder->ord == 8 && !pair.responder->extended);
}

static void without_rtr_the_responder_waits_a_while_to_speak(void **state)
{
	struct arrival arrival;

	(void)state;
	for (int initiator_speaks = 0; initiator_speaks < 2; initiator_speaks++) {
		assert_int_equal(accept_request(REQUEST_KEY "1002 0004 0001 0001", &offer),
				 LINK_STEP_READY);
		expect_output(&pair.back, REPLY_KEY "1002 0004 0004 0001");

		struct link *link = pair.responder;

		assert_int_equal(send_bytes(link, "", 0, 0), LINK_DONE);
		link->ops->on_event(link, 0, link->deadline - 1);
		assert_int_equal(link->ops->flush(link), LINK_AGAIN);
		assert_int_equal(link->events, EPOLLIN);
		if (initiator_speaks) {
			feed(&pair.forth, EMPTY_SEND);
			assert_int_equal(receive(link, &arrival), LINK_DONE);
		} else {
			link->ops->on_event(link, 0, link->deadline);
		}
		assert_true(link->events & EPOLLOUT);
		assert_int_equal(link->ops->flush(link), LINK_DONE);
		expect_output(&pair.back, EMPTY_SEND);
	}
}

static void expect_failure(struct link **link, roi_status status, const char *words)
{
	assert_int_equal(step(link), LINK_STEP_FAILED);
	assert_int_equal((*link)->failure->status, status);
	assert_non_null(strstr((*link)->failure->cause, words));
}

static void expect_refusal(const char *input, bool then_close, roi_status status, const char *words)
{
	start_over();
	respond(&pair, 1448);
	feed(&pair.forth, input);
	pair.forth.ended = then_close;
	step(&pair.responder);
	expect_failure(&pair.responder, status, words);
	assert_int_equal(pair.back.written, 0);
}

static void bad_openings_fail_with_their_cause(void **state)
{
	(void)state;
	expect_refusal("474554", false, ROI_PROTOCOL_ERROR, "does not speak iWARP");
	expect_refusal(REQUEST_KEY "0003 0000", false, ROI_PROTOCOL_ERROR, "revision 3");
	expect_refusal(REQUEST_KEY "0001 0201", false, ROI_PROTOCOL_ERROR, "length, 513");
	expect_refusal(REQUEST_KEY "0001 0000 00", false, ROI_PROTOCOL_ERROR, "before our MPA Reply");
	expect_refusal(REQUEST_KEY "0001 0001", true, ROI_CONNECTION_LOST, "Request was complete");
	expect_refusal(REQUEST_KEY "0001 0000", true, ROI_CONNECTION_LOST, "was answered");
	accept_request(REQUEST_KEY "1002 0004 8002 8002", &offer);
	feed(&pair.forth, TERMINATE("2006"));
	expect_failure(&pair.responder, ROI_CONNECTION_LOST, "Read depth too small");
}

static enum link_step take_call(const char *request, const char *then)
{
	start_over();
	respond(&pair, 1448);
	feed(&pair.forth, request);
	step(&pair.responder);
	feed(&pair.forth, then);
	return step(&pair.responder);
}

static void roi_ends_exchange_hellos(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	assert_int_equal(dial_and_get(ROI_REPLY), LINK_STEP_PENDING);
	expect_output(&pair.forth, EMPTY_WRITE HELLO("0002", "01"));
	feed(&pair.back, HELLO("0002", "10"));
	assert_int_equal(step(&pair.initiator), LINK_STEP_READY);
	assert_true(pair.initiator->extended && pair.initiator->is_carrier);

	/* A later release is answered in this one's version. */
	assert_int_equal(take_call(ROI_REQUEST, EMPTY_WRITE HELLO("0003", "04")), LINK_STEP_REQUESTED);
	expect_output(&pair.back, REPLY_KEY "1a02 0004 8000 8000");
	assert_int_equal(pair.responder->peer_offer->lane.word, LANE_RESUME);
	pair.responder->ops->answer(pair.responder, &welcome, true);
	assert_int_equal(step(&pair.responder), LINK_STEP_READY);
	expect_output(&pair.back, HELLO("0002", "10"));

	dial_and_get(ROI_REPLY EMPTY_SEND);
	expect_failure(&pair.initiator, ROI_PROTOCOL_ERROR, "no valid hello");
	dial_and_get(ROI_REPLY BARE_HELLO("0002"));
	expect_failure(&pair.initiator, ROI_PROTOCOL_ERROR, "no terms for a lane");
	take_call(ROI_REQUEST, EMPTY_WRITE HELLO("0002", "00"));
	expect_failure(&pair.responder, ROI_PROTOCOL_ERROR, "no terms for a lane");
	dial_and_get(ROI_REPLY);
	pair.back.ended = true;
	expect_failure(&pair.initiator, ROI_CONNECTION_LOST, "closed the connection");
}

static void a_call_that_is_turned_away_hears_why(void **state)
{
	struct link_offer twin = {.lane = {.word = LANE_TWIN, .name = 77}};

	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	initiate(&pair, 1448, &offer);
	respond(&pair, 1448);
	do
		assert_int_equal(step(&pair.initiator), LINK_STEP_PENDING);
	while (step(&pair.responder) == LINK_STEP_PENDING);
	pair.responder->ops->answer(pair.responder, &twin, false);
	pair.responder->ops->finish(pair.responder);
	expect_failure(&pair.initiator, ROI_REJECTED, "takes no such lane");
	assert_int_equal(pair.initiator->peer_offer->lane.word, LANE_TWIN);
	assert_int_equal(pair.initiator->peer_offer->lane.name, 77);
}

static void the_first_release_is_refused_by_name(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	dial_and_get(REPLY_KEY "1202 0004 8008 8004");
	expect_failure(&pair.initiator, ROI_PROTOCOL_ERROR, "roi 0.1.0, with version 1");
	dial_and_get(ROI_REPLY BARE_HELLO("0001"));
	expect_failure(&pair.initiator, ROI_PROTOCOL_ERROR, "roi 0.1.0, with version 1");
	take_call(REQUEST_KEY "1102 0004 8002 8002", "");
	expect_failure(&pair.responder, ROI_PROTOCOL_ERROR, "roi 0.1.0, with version 1");
	pair.responder->ops->finish(pair.responder);
	assert_true(pair.back.written > 16 && pair.back.bytes[16] & MPA_REJECTED);
}

static void a_peers_words_are_escaped(void **state)
{
	(void)state;
	configure(PROFILE_ROCE, TRISTATE_OFF);
	dial_and_get(ROI_REPLY "0026414f 00000000 00000004 00000001 00000000"
			       "726f6921 0002 0000 00000000 0003 0004 611b0a62 00000000");
	expect_failure(&pair.initiator, ROI_NOT_SUPPORTED, "a\\x1b\\x0ab");
}

/* Lets one more byte be written and read. */
static void trickle(struct channel *channel)
{
	channel->write_limit = channel->written + 1;
	channel->read_limit = channel->read + 1;
}

static void start_up_survives_moving_a_byte_at_a_time(void **state)
{
	struct link_offer full = {.ird = 3, .ord = 3, .private_length = 508, .lane.word = LANE_FIRST};

	(void)state;
	draw_bytes(&(uint64_t){1}, full.private_data, full.private_length);
	draw_bytes(&(uint64_t){2}, full.lane.proof, PROOF_SIZE);

	struct link_offer answer = full;

	answer.lane.word = LANE_WELCOME;
	for (int variant = 0; variant < 8; variant++) {
		struct settings *chosen =
			configure(variant & 1 ? PROFILE_IWARP : PROFILE_ROCE, TRISTATE_ON);
		enum link_step ours, theirs;

		chosen->markers = variant & 2;
		chosen->mpa_revision = variant & 4 ? 1 : 2;
		start_over();
		initiate(&pair, 88, &full);
		respond(&pair, 88);
		do {
			trickle(&pair.forth);
			trickle(&pair.back);
			ours = step(&pair.initiator);
			theirs = step(&pair.responder);
			assert_true(ours != LINK_STEP_FAILED && theirs != LINK_STEP_FAILED);
			if (theirs == LINK_STEP_REQUESTED)
				pair.responder->ops->answer(pair.responder, &answer, true);
		} while (ours != LINK_STEP_READY || theirs != LINK_STEP_READY);
		for (int end = 0; end < 2; end++) {
			const struct link *link = end ? pair.initiator : pair.responder;

			assert_int_equal(link->is_carrier, !(variant & 1));
			if (link->is_carrier)
				assert_memory_equal(link->peer_offer->lane.proof, full.lane.proof,
						    PROOF_SIZE);
			else
				assert_memory_equal(link->peer_offer->private_data, full.private_data,
						    508);
		}
	}
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(the_request_follows_the_settings),
		TEST(plain_ddp_asks_for_no_extension_and_no_rtr),
		TEST(the_initiator_sends_the_rtr_that_is_asked_for),
		TEST(the_initiator_adopts_the_responders_depths),
		TEST(an_echo_of_our_flag_is_not_consent),
		TEST(a_silent_responder_is_probed_twice),
		TEST(a_rejection_carries_private_data),
		TEST(the_responder_hides_every_form_of_rtr),
		TEST(the_responder_answers_in_kind),
		TEST(without_rtr_the_responder_waits_a_while_to_speak),
		TEST(bad_openings_fail_with_their_cause),
		TEST(roi_ends_exchange_hellos),
		TEST(a_call_that_is_turned_away_hears_why),
		TEST(the_first_release_is_refused_by_name),
		TEST(a_peers_words_are_escaped),
		TEST(start_up_survives_moving_a_byte_at_a_time),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
