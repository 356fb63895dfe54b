/* How many strands a sender asks for, on simulated paths and a clock of the test's own. */
#include "drivers/soft/device/width.h"

#include "base/util.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

#define MB UINT64_C(1000000)

enum { MOST = 8 };

struct path {
	uint64_t flow_rate, link_rate; /* bytes a second */
	uint64_t now, bytes, wide_time;
	struct width width;
};

static void send_for(struct path *path, uint64_t time)
{
	for (uint64_t end = path->now + time; path->now < end; path->now += MILLISECOND) {
		unsigned strands = MAX(path->width.wanted, 1U);

		path->bytes += MIN(strands * path->flow_rate, path->link_rate) / 1000;
		path->wide_time += strands > 1 ? MILLISECOND : 0;
		path->width.has_strands = true;
		width_review(&path->width, path->now, path->bytes, true, MOST);
	}
}

static struct path path_of(uint64_t flow_rate, uint64_t link_rate)
{
	return (struct path){flow_rate, link_rate, .now = 1000 * SECOND};
}

TEST(a_capped_flow_soon_gets_all_and_keeps_them)
{
	struct path path = path_of(60 * MB, 3000 * MB);

	send_for(&path, 100 * MILLISECOND);
	assert_int_equal(path.width.phase, WIDTH_WIDE);
	send_for(&path, 60 * SECOND);
	assert_int_equal(path.width.wanted, MOST);
}

TEST(it_keeps_few_more_than_fill_the_link)
{
	struct path path = path_of(100 * MB, 200 * MB);

	send_for(&path, SECOND);
	assert_in_range(path.width.wanted, 2, 4);
}

TEST(a_full_link_is_tried_ever_more_seldom)
{
	struct path path = path_of(120 * MB, 120 * MB);

	send_for(&path, 600 * SECOND);
	assert_in_range(path.wide_time, 1, 2 * SECOND);
}

TEST(a_sender_that_is_backlogged_only_now_and_then_tries_nothing)
{
	struct path path = path_of(60 * MB, 3000 * MB);

	for (int burst = 0; burst < 100; burst++, path.now += 2 * WIDTH_LULL)
		send_for(&path, WIDTH_WINDOW / 2);
	assert_int_equal(path.wide_time, 0);
}

TEST(idle_strands_are_given_up)
{
	struct path path = path_of(60 * MB, 3000 * MB);

	send_for(&path, SECOND);
	for (int reviews = 0; reviews < 2; reviews++)
		width_review(&path.width, width_deadline(&path.width), path.bytes, false, MOST);
	assert_int_equal(path.width.wanted, 0);
	assert_int_equal(width_deadline(&path.width), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_capped_flow_soon_gets_all_and_keeps_them),
		cmocka_unit_test(it_keeps_few_more_than_fill_the_link),
		cmocka_unit_test(a_full_link_is_tried_ever_more_seldom),
		cmocka_unit_test(a_sender_that_is_backlogged_only_now_and_then_tries_nothing),
		cmocka_unit_test(idle_strands_are_given_up),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
