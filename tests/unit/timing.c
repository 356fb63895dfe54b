/* The engine's rules of time, on a clock of the test's own. */
#include "drivers/soft/device/timing.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <roi/qp.h>

#define START (1000 * SECOND)
#define TEST(name) static void name(void **state __attribute__((unused)))

TEST(ban_grows_while_it_recurs_and_starts_again_after_a_pause)
{
	static const unsigned milliseconds[] = {2, 8, 32, 128, 512, 512};
	struct lease_ban ban = {0};
	uint64_t now = START;

	for (size_t i = 0; i < sizeof milliseconds / sizeof *milliseconds;
	     i++, now = ban.until + LEASE_TICK) {
		ban_leases(&ban, now);
		assert_int_equal(ban.until - now, milliseconds[i] * MILLISECOND);
	}
	now += 2 * SECOND;
	ban_leases(&ban, now);
	assert_int_equal(ban.until - now, 2 * MILLISECOND);
}

TEST(only_a_burst_starts_a_spin_and_any_segment_prolongs_it)
{
	assert_int_equal(spin_deadline(0, 2, START), 0);

	uint64_t deadline = spin_deadline(0, 3, START);

	assert_int_equal(deadline, START + SPIN_TIME);
	assert_int_equal(spin_deadline(deadline, 0, deadline - 1), deadline);
	assert_int_equal(spin_deadline(deadline, 1, deadline - 1), deadline - 1 + SPIN_TIME);
	assert_int_equal(spin_deadline(deadline, 0, deadline), 0);
}

TEST(idle_poller_yields_each_time_and_naps_seldom)
{
	uint64_t idle_since = START, now = START + POLLER_PATIENCE;

	assert_false(poller_gives_way(&idle_since, 0, now - 1));
	assert_true(poller_gives_way(&idle_since, 0, now));
	assert_true(poller_gives_way(&idle_since, 0, now + 1));
	assert_int_equal(crowded_after_yield(now, now + LONG_YIELD), 0);

	uint64_t crowded_until = crowded_after_yield(now, now + 2 * LONG_YIELD);

	now += 2 * LONG_YIELD;
	assert_true(poller_gives_way(&idle_since, crowded_until, now));
	assert_false(poller_gives_way(&idle_since, crowded_until, now + NAP));
	assert_true(poller_gives_way(&idle_since, crowded_until, now + CROWDED_PATIENCE));
	assert_true(poller_gives_way(&idle_since, crowded_until, crowded_until));
}

/* Counts the acknowledgements that go alone, for a program that answers each request after `delay`. */
static unsigned bare_among(struct ride *ride, unsigned requests, uint64_t delay)
{
	unsigned bare = 0;

	for (uint64_t now = START; requests--; now += SECOND) {
		bool goes_alone = !ride_begin(ride, now) || ride_is_missed(ride, now + delay);

		bare += goes_alone;
		if (ride->bare_at)
			ride_note_post(ride, now + delay);
	}
	return bare;
}

TEST(acknowledgements_ride_only_on_quick_answers)
{
	struct ride ride = {0};

	assert_int_equal(bare_among(&ride, 100, QUICK_ANSWER), 100);
	assert_int_equal(bare_among(&ride, 100, QUICK_ANSWER - 1), 1);
	assert_int_equal(bare_among(&ride, 100, RIDE_TIME - 1), 0);
	assert_int_equal(bare_among(&ride, 1, RIDE_TIME), 1);
	assert_int_equal(bare_among(&ride, 100, 0), MISSED_RIDE_PENALTY);
}

TEST(retry_time_is_an_adapters_up_to_a_second)
{
	assert_int_equal(retry_time(1, 0), 8192);
	assert_int_equal(retry_time(14, 7), 536870912);
	assert_int_equal(retry_time(31, 7), SECOND);
	assert_int_equal(retry_time(0, 0), SECOND);
}

TEST(rnr_wait_follows_the_timer_codes)
{
	assert_int_equal(rnr_give_up_at(ROI_RNR_FOREVER, 1, START), 0);
	assert_int_equal(rnr_give_up_at(0, 31, START), START);
	assert_int_equal(rnr_give_up_at(6, 12, START), START + SHORTEST_RNR_WAIT);
	assert_int_equal(rnr_give_up_at(1, 26, START), START + 81920 * MICROSECOND);
	assert_int_equal(rnr_give_up_at(2, 31, START), START + 2 * 491520 * MICROSECOND);
	assert_int_equal(rnr_give_up_at(1, 0, START), START + 655360 * MICROSECOND);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(ban_grows_while_it_recurs_and_starts_again_after_a_pause),
		cmocka_unit_test(only_a_burst_starts_a_spin_and_any_segment_prolongs_it),
		cmocka_unit_test(idle_poller_yields_each_time_and_naps_seldom),
		cmocka_unit_test(acknowledgements_ride_only_on_quick_answers),
		cmocka_unit_test(retry_time_is_an_adapters_up_to_a_second),
		cmocka_unit_test(rnr_wait_follows_the_timer_codes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
