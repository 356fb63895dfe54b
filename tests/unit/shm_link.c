/* The shared-memory link: waking, closing, idling, and peers that die or scribble. */
#include "shm_support.h"

#include <sys/mman.h>

struct pair {
	struct link *a, *b;
};

static int open_pair(void **state)
{
	static struct pair pair;

	make_pair(&pair.a, &pair.b);
	*state = &pair;
	return 0;
}

static void destroy(struct link **link)
{
	if (*link)
		(*link)->ops->destroy(*link);
	*link = NULL;
}

static int close_pair(void **state)
{
	struct pair *pair = *state;

	destroy(&pair->a);
	destroy(&pair->b);
	return 0;
}

static void post(struct link *link, uint32_t number, uint32_t length)
{
	assert_int_equal(send_numbered(link, number, length, 0), LINK_DONE);
	assert_int_equal(link->ops->flush(link), LINK_DONE);
}

/* Returns how many it sent. */
static uint32_t fill(struct link *link, uint32_t length)
{
	uint32_t count = 0;

	while (send_numbered(link, count, length, 0) == LINK_DONE)
		count++;
	link->ops->flush(link);
	return count;
}

/* Takes what has come, counting in `*number`, and returns why it stopped. */
static enum link_result drain(struct link *link, uint32_t *number)
{
	struct arrival arrival;
	enum link_result result;

	while ((result = link->ops->receive(link, &arrival)) == LINK_DONE)
		REQUIRE(is_numbered(&arrival, (*number)++));
	return result;
}

static void the_bell_rings_once_and_only_for_a_waiter(void **state)
{
	struct pair *pair = *state;
	uint32_t number = 0;
	char bells[8];

	post(pair->a, 0, 8);
	post(pair->a, 1, 8);
	assert_int_equal(recv(pair->b->fd, bells, sizeof(bells), MSG_DONTWAIT), 1);
	pair->b->ops->set_waiting(pair->b, false);
	post(pair->a, 2, 8);
	assert_false(is_readable(pair->b->fd, 0));
	assert_true(pair->b->ops->set_waiting(pair->b, true));
	assert_int_equal(drain(pair->b, &number), LINK_AGAIN);
	assert_int_equal(number, 3);
	assert_false(pair->b->ops->set_waiting(pair->b, true));
	post(pair->a, 3, 8);
	assert_true(is_readable(pair->b->fd, 0));
}

static void a_writer_is_woken_for_room(void **state)
{
	struct pair *pair = *state;
	uint32_t sent = fill(pair->a, 1000), number = 0;

	assert_false(pair->a->ops->set_waiting(pair->a, true));
	assert_false(is_readable(pair->a->fd, 0));
	drain(pair->b, &number);
	assert_int_equal(number, sent);
	assert_true(is_readable(pair->a->fd, 0));
	post(pair->a, sent, 1000);
}

/* An acknowledgement may fit where the data did not. */
static void a_short_segment_leaves_the_wish_for_room(void **state)
{
	struct pair *pair = *state;
	uint32_t number = 0;

	pair->a->ops->set_waiting(pair->a, false);
	post(pair->a, 0, 2000);
	drain(pair->b, &(uint32_t){0});
	post(pair->a, fill(pair->a, SHM_MAX_PAYLOAD), 0);
	assert_false(pair->a->ops->set_waiting(pair->a, true));
	drain(pair->b, &number);
	assert_true(is_readable(pair->a->fd, 0));
}

static void last_words_follow_a_full_ring(void **state)
{
	struct pair *pair = *state;
	uint32_t sent = fill(pair->a, 8), number = 0;

	assert_int_equal(send_numbered(pair->a, sent++, 500, LINK_SEND_FORCE), LINK_DONE);
	assert_int_equal(send_numbered(pair->a, sent, 0, 0), LINK_AGAIN);
	assert_int_equal(pair->a->ops->finish(pair->a), LINK_AGAIN);
	assert_int_equal(drain(pair->b, &number), LINK_AGAIN);
	assert_true(is_readable(pair->a->fd, 0));
	assert_int_equal(pair->a->ops->finish(pair->a), LINK_DONE);
	destroy(&pair->a);

	pair->b->ops->on_event(pair->b, EPOLLIN, 0);
	pair->b->ops->on_event(pair->b, EPOLLIN, 0);
	assert_int_equal(send_numbered(pair->b, 0, 8, 0), LINK_BROKEN);
	assert_int_equal(drain(pair->b, &number), LINK_BROKEN);
	assert_int_equal(number, sent);
	assert_int_equal(pair->b->failure->status, ROI_OK);
}

static void two_full_ends_can_both_finish(void **state)
{
	struct pair *pair = *state;

	assert_int_equal(send_numbered(pair->a, fill(pair->a, 8), 8, LINK_SEND_FORCE), LINK_DONE);
	assert_int_equal(send_numbered(pair->b, fill(pair->b, 8), 8, LINK_SEND_FORCE), LINK_DONE);
	assert_int_equal(pair->a->ops->finish(pair->a), LINK_AGAIN);
	assert_int_equal(pair->b->ops->finish(pair->b), LINK_DONE);
	assert_int_equal(pair->a->ops->finish(pair->a), LINK_DONE);
}

static void forced_segments_have_a_limit(void **state)
{
	struct pair *pair = *state;
	enum link_result result = LINK_DONE;

	for (uint32_t i = 0; i < 100 && result == LINK_DONE; i++)
		result = send_numbered(pair->a, i, SHM_MAX_PAYLOAD, LINK_SEND_FORCE);
	assert_int_equal(result, LINK_BROKEN);
	assert_int_equal(pair->a->failure->status, ROI_NO_RESOURCES);
}

static size_t resident_pages(void)
{
	size_t page = (size_t)sysconf(_SC_PAGESIZE), count = 0;
	unsigned char resident[SHM_MAPPING_SIZE / 4096];

	assert_int_equal(mincore(shared_lanes(), SHM_MAPPING_SIZE, resident), 0);
	for (size_t i = 0; i < SHM_MAPPING_SIZE / page; i++)
		count += resident[i] & 1;
	return count;
}

static void an_idle_link_gives_its_pages_back(void **state)
{
	struct pair *pair = *state;
	uint32_t sent = fill(pair->a, SHM_MAX_PAYLOAD), number = 0, reviews = 0;

	assert_true(resident_pages() > 4);
	do {
		drain(pair->b, &number);
		pair->b->ops->set_waiting(pair->b, true);
		assert_true(reviews++ < 4);
	} while (pair->a->ops->check_health(pair->a, 0));
	assert_int_equal(resident_pages(), 2);
	post(pair->a, sent, SHM_MAX_PAYLOAD);
	drain(pair->b, &number);
	assert_int_equal(number, sent + 1);
}

static void an_erased_record_ends_both_ends(void **state)
{
	struct pair *pair = *state;
	uint32_t number = 0;

	pair->b->ops->set_waiting(pair->b, false);
	post(pair->a, 0, 8);
	memset(shared_lanes()[0].ring, 0xa5, SHM_LINE);
	assert_int_equal(drain(pair->b, &number), LINK_AGAIN);
	pair->a->ops->check_health(pair->a, 0);
	assert_int_equal(drain(pair->a, &number), LINK_BROKEN);
	assert_int_equal(pair->a->failure->status, ROI_PROTOCOL_ERROR);
	assert_true(await(pair->b));
	assert_int_equal(drain(pair->b, &number), LINK_BROKEN);
}

static void an_overwritten_state_only_delays_the_bell(void **state)
{
	struct pair *pair = *state;

	shared_lanes()[1].state = SHM_POLLING;
	post(pair->a, 0, 8);
	assert_false(is_readable(pair->b->fd, 0));
	assert_true(pair->a->ops->check_health(pair->a, 0));
	assert_true(is_readable(pair->b->fd, 0));
}

/* Mostly plausible values, since noise seldom passes the first check. */
static void scribble(struct shm_lane *lanes, uint64_t *seed)
{
	uint64_t *words = (uint64_t *)(void *)&lanes[next_random(seed) % 2];
	uint32_t at = random_length(seed, SHM_LANE_SIZE / sizeof(*words) - 1),
		 noise = next_random(seed);

	switch (next_random(seed) % 4) {
	case 0:
		words[at & ~7U] ^= 3;
		break;
	case 1:
		words[(at & ~7U) + 1] = (uint64_t)random_length(seed, 2 * SHM_MAX_PAYLOAD) << 32;
		break;
	case 2:
		words[at] += (uint64_t)(noise % 64) * SHM_LINE;
		break;
	default:
		words[at] = (uint64_t)noise << 33 | next_random(seed);
	}
}

/* False once the link has failed. */
static bool use_scribbled(struct link *link, uint64_t *seed)
{
	static uint8_t sink[SHM_MAX_PAYLOAD];
	struct arrival arrival;
	enum link_result result;

	for (uint32_t n = next_random(seed) % 20; n; n--)
		send_numbered(link, n, random_length(seed, 4000), 0);
	link->ops->flush(link);
	link->ops->on_event(link, EPOLLIN, 0);
	link->ops->check_health(link, 0);
	link->ops->set_waiting(link, next_random(seed) % 2);
	while ((result = link->ops->receive(link, &arrival)) == LINK_DONE) {
		assert_in_range(arrival.segment.length, 0, sizeof(sink));
		memcpy(sink, arrival.payload, arrival.segment.length);
	}
	return result != LINK_BROKEN;
}

static void scribbling_gives_an_error(void **state)
{
	(void)state;
	for (uint64_t round = 0; round < 300; round++) {
		struct pair pair;
		struct shm_lane *lanes;
		uint64_t seed = round;
		unsigned steps = 0;

		make_pair(&pair.a, &pair.b);
		lanes = shared_lanes();
		while (use_scribbled(pair.a, &seed) && use_scribbled(pair.b, &seed)) {
			scribble(lanes, &seed);
			assert_true(steps++ < 100000);
		}
		assert_true(pair.a->failure->status == ROI_PROTOCOL_ERROR ||
			    pair.b->failure->status == ROI_PROTOCOL_ERROR);
		destroy(&pair.a);
		destroy(&pair.b);
	}
}

static void stream(struct link *link, uint64_t seed, uint32_t count)
{
	for (uint32_t number = 0; number < count; number++) {
		uint32_t length = random_length(&seed, SHM_MAX_PAYLOAD);

		while (send_numbered(link, number, length, 0) != LINK_DONE)
			REQUIRE(await(link));
		link->ops->flush(link);
	}
}

static void no_wake_up_is_lost_between_processes(void **state)
{
	enum { COUNT = 200000 };
	struct child child = start_child();
	struct link *link = link_up(&child);
	uint32_t number = 0;

	(void)state;
	if (!child.pid) {
		stream(link, 3, COUNT);
		_exit(0);
	}
	while (drain(link, &number) == LINK_AGAIN)
		assert_true(await(link));
	assert_int_equal(number, COUNT);
	destroy(&link);
	expect_success(&child);
}

static void a_writer_killed_at_any_moment_leaves_whole_messages(void **state)
{
	(void)state;
	for (uint64_t round = 0; round < 40; round++) {
		struct child child = start_child();
		struct link *link = link_up(&child);
		uint64_t seed = round;
		uint32_t number = 0, fatal = random_length(&seed, 5000);

		if (!child.pid) {
			stream(link, round, UINT32_MAX);
			_exit(1);
		}
		while (drain(link, &number) == LINK_AGAIN) {
			if (number >= fatal)
				kill(child.pid, SIGKILL);
			assert_true(await(link));
		}
		assert_true(number >= fatal);
		destroy(&link);
		kill_child(&child);
	}
}

static void a_killed_reader_releases_a_blocked_writer(void **state)
{
	struct child child = start_child();
	struct link *link = link_up(&child);

	(void)state;
	while (!child.pid)
		pause();
	fill(link, 4000);
	kill_child(&child);
	assert_true(await(link));
	assert_int_equal(send_numbered(link, 0, 4000, 0), LINK_BROKEN);
	destroy(&link);
}

static void a_poller_notices_that_the_peer_has_gone(void **state)
{
	struct pair *pair = *state;
	uint32_t number = 0;

	pair->b->ops->set_waiting(pair->b, false);
	post(pair->a, 0, 8);
	destroy(&pair->a);
	for (int polls = 0; drain(pair->b, &number) == LINK_AGAIN; polls++)
		assert_true(polls < 100000);
	assert_int_equal(number, 1);
}

#define PAIR_TEST(name) cmocka_unit_test_setup_teardown(name, open_pair, close_pair)

int main(void)
{
	const struct CMUnitTest tests[] = {
		PAIR_TEST(the_bell_rings_once_and_only_for_a_waiter),
		PAIR_TEST(a_writer_is_woken_for_room),
		PAIR_TEST(a_short_segment_leaves_the_wish_for_room),
		PAIR_TEST(a_poller_notices_that_the_peer_has_gone),
		PAIR_TEST(last_words_follow_a_full_ring),
		PAIR_TEST(two_full_ends_can_both_finish),
		PAIR_TEST(forced_segments_have_a_limit),
		PAIR_TEST(an_idle_link_gives_its_pages_back),
		PAIR_TEST(an_erased_record_ends_both_ends),
		PAIR_TEST(an_overwritten_state_only_delays_the_bell),
		cmocka_unit_test(scribbling_gives_an_error),
		cmocka_unit_test(no_wake_up_is_lost_between_processes),
		cmocka_unit_test(a_writer_killed_at_any_moment_leaves_whole_messages),
		cmocka_unit_test(a_killed_reader_releases_a_blocked_writer),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
