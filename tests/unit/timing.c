/* The engine's rules of time, on a clock of the test's own. */
#include "drivers/soft/device/timing.h"
#include "base/util.h"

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
		ban_leases(&ban, 1, now);
		assert_int_equal(ban.until - now, milliseconds[i] * MILLISECOND);
	}
	now += 2 * SECOND;
	ban_leases(&ban, 1, now);
	assert_int_equal(ban.until - now, 2 * MILLISECOND);
}

TEST(a_crowd_lengthens_ticks_and_a_sweep_outlasts_a_lease)
{
	assert_int_equal(lease_tick(1), MILLISECOND);
	assert_int_equal(sweep_period(1), 4 * MILLISECOND);
	assert_int_equal(lease_tick(8), 16 * MILLISECOND);
	for (unsigned crowding = 2; crowding <= 8; crowding++) {
		assert_true(lease_tick(crowding) > lease_tick(crowding - 1));
		assert_true(sweep_period(crowding) > 2 * lease_tick(crowding));
	}
}

/* A lease that is taken as a ban ends needs two ticks to expire. */
TEST(ban_recurs_in_a_crowd_though_leases_last_longer)
{
	for (unsigned crowding = 2; crowding <= 8; crowding++) {
		struct lease_ban ban = {0};

		ban_leases(&ban, crowding, START);
		assert_int_equal(ban.length, SHORTEST_BAN);

		struct lease_ban alone = ban;
		uint64_t now = ban.until + 2 * lease_tick(crowding);

		ban_leases(&ban, crowding, now);
		assert_int_equal(ban.length, 4 * SHORTEST_BAN);
		ban_leases(&alone, 1, now);
		assert_int_equal(alone.length, SHORTEST_BAN);
		ban_leases(&ban, crowding, now + SECOND);
		assert_int_equal(ban.length, SHORTEST_BAN);
	}
}

/* How many posts in quick succession go alone before one gathers. */
static unsigned lone_posts(struct post_run *run, unsigned segments, uint64_t *now)
{
	unsigned count = 0;

	for (; count < 1000 && !post_run_extend(run, segments, *now); count++)
		*now += POST_GAP - 1;
	return count;
}

TEST(posts_gather_until_a_pause_or_a_message)
{
	struct post_run run = {0};
	uint64_t now = START;

	assert_int_equal(lone_posts(&run, 0, &now), POSTS_OF_A_STREAM);
	for (int i = 0; i < 1000; i++)
		assert_true(post_run_extend(&run, 0, now += POST_GAP - 1));
	now += POST_GAP;
	assert_int_equal(lone_posts(&run, 0, &now), POSTS_OF_A_STREAM);
	assert_int_equal(lone_posts(&run, 1, &now), POSTS_OF_A_STREAM);
}

TEST(slow_or_answered_posts_never_gather)
{
	struct post_run slow = {0}, answered = {0};

	for (unsigned i = 0; i < 1000; i++) {
		assert_false(post_run_extend(&slow, 0, START + i * POST_GAP));
		assert_false(post_run_extend(&answered, i / POSTS_OF_A_STREAM, START + i));
	}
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

TEST(a_waiter_whose_spins_fail_sleeps_ever_longer_before_the_next)
{
	struct spin_record record = {0};
	unsigned spins = 0;

	for (int wait = 0; wait < 10000; wait++) {
		if (spin_is_worthwhile(&record)) {
			spin_note_outcome(&record, false);
			spins++;
		}
		spin_note_sleep(&record, SPIN_TIME);
	}
	assert_in_range(spins, 10, 30);
	for (int wait = 0; wait < 10000; wait++)
		spin_note_sleep(&record, MILLISECOND);
	assert_false(spin_is_worthwhile(&record));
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

TEST(retry_time_is_an_adapters)
{
	assert_int_equal(retry_time(1, 0), 8192);
	assert_int_equal(retry_time(14, 7), 536870912);
	assert_int_equal(retry_time(20, 7) / SECOND, 34);
	assert_int_equal(retry_time(31, 7), UINT64_C(1) << 46);
	assert_int_equal(retry_time(0, 7), ENDLESS);
}

#define PATIENT(time) ((struct retries){time, false})
#define EXACT(time) ((struct retries){time, true})

TEST(setting_is_the_floor_of_a_silence_unless_exact)
{
	assert_int_equal(silence_limit(PATIENT(SECOND), 10 * SECOND), 10 * SECOND);
	assert_int_equal(silence_limit(PATIENT(34 * SECOND), 10 * SECOND), 34 * SECOND);
	assert_int_equal(silence_limit(EXACT(SECOND), 10 * SECOND), SECOND);
	assert_int_equal(silence_limit(EXACT(MICROSECOND), 10 * SECOND), SHORTEST_SILENCE);
	assert_int_equal(silence_limit(EXACT(ENDLESS), 10 * SECOND), ENDLESS);
}

TEST(request_never_fails_sooner_than_on_an_adapter)
{
	for (unsigned timeout = 0; timeout < 32; timeout++)
		for (uint64_t waited = 1; waited < 1000 * SECOND; waited *= 7) {
			uint64_t time = retry_time(timeout, 7), now = START + waited;
			uint64_t exact = give_up_at(EXACT(time), START, now);

			assert_int_equal(exact, START + MAX(time, waited));
			assert_in_range(give_up_at(PATIENT(time), START, now), exact,
					exact + LAST_TRIES);
		}
}

TEST(late_refusal_still_gets_its_last_tries)
{
	uint64_t now = START + 30 * SECOND;

	assert_int_equal(give_up_at(PATIENT(MILLISECOND), START, now), now + MILLISECOND);
	assert_int_equal(give_up_at(PATIENT(4 * SECOND), START, now), now + LAST_TRIES);
}

TEST(redialling_slows_down)
{
	assert_int_equal(redial_at(START, START), START + REDIAL_PAUSE);
	assert_int_equal(redial_at(START, START + 4 * SECOND), START + 4500 * MILLISECOND);
	assert_int_equal(redial_at(START, START + 60 * SECOND), START + 61 * SECOND);
}

TEST(wait_is_overdue_after_an_adapters_time)
{
	assert_false(is_overdue(PATIENT(SECOND), SECOND));
	assert_true(is_overdue(PATIENT(SECOND), SECOND + 1));
	assert_false(is_overdue(PATIENT(MICROSECOND), SHORTEST_SILENCE));
	assert_false(is_overdue(PATIENT(ENDLESS), 1000000 * SECOND));
}

TEST(rnr_wait_follows_the_timer_codes)
{
	assert_int_equal(rnr_give_up_at(ROI_RNR_FOREVER, 1, false, START), 0);
	assert_int_equal(rnr_give_up_at(0, 31, false, START), START);
	assert_int_equal(rnr_give_up_at(6, 12, false, START), START + SHORTEST_RNR_WAIT);
	assert_int_equal(rnr_give_up_at(6, 12, true, START), START + 6 * 640 * MICROSECOND);
	assert_int_equal(rnr_give_up_at(1, 26, false, START), START + 81920 * MICROSECOND);
	assert_int_equal(rnr_give_up_at(2, 31, false, START), START + 2 * 491520 * MICROSECOND);
	assert_int_equal(rnr_give_up_at(1, 0, false, START), START + 655360 * MICROSECOND);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(ban_grows_while_it_recurs_and_starts_again_after_a_pause),
		cmocka_unit_test(a_crowd_lengthens_ticks_and_a_sweep_outlasts_a_lease),
		cmocka_unit_test(ban_recurs_in_a_crowd_though_leases_last_longer),
		cmocka_unit_test(posts_gather_until_a_pause_or_a_message),
		cmocka_unit_test(slow_or_answered_posts_never_gather),
		cmocka_unit_test(only_a_burst_starts_a_spin_and_any_segment_prolongs_it),
		cmocka_unit_test(idle_poller_yields_each_time_and_naps_seldom),
		cmocka_unit_test(acknowledgements_ride_only_on_quick_answers),
		cmocka_unit_test(a_waiter_whose_spins_fail_sleeps_ever_longer_before_the_next),
		cmocka_unit_test(retry_time_is_an_adapters),
		cmocka_unit_test(setting_is_the_floor_of_a_silence_unless_exact),
		cmocka_unit_test(request_never_fails_sooner_than_on_an_adapter),
		cmocka_unit_test(late_refusal_still_gets_its_last_tries),
		cmocka_unit_test(redialling_slows_down),
		cmocka_unit_test(wait_is_overdue_after_an_adapters_time),
		cmocka_unit_test(rnr_wait_follows_the_timer_codes),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
