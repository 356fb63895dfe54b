#include "drivers/soft/device/timing.h"

#include "base/util.h"

#include <roi/qp.h>

enum { MOST_SPIN_MISSES = 12 };

void ban_leases(struct lease_ban *ban, unsigned crowding, uint64_t now)
{
	bool recurs = now < ban->until + 2 * ban->length + 4 * lease_tick(crowding);

	ban->length = recurs ? MIN(4 * ban->length, LONGEST_BAN) : SHORTEST_BAN;
	ban->until = now + ban->length;
}

bool post_run_extend(struct post_run *run, unsigned segments, uint64_t now)
{
	bool goes_on = now - run->last_at < POST_GAP && segments == run->segments;

	*run = (struct post_run){now, goes_on ? MIN(run->length + 1, (unsigned)POSTS_OF_A_STREAM) : 0,
				 segments};
	return run->length == POSTS_OF_A_STREAM;
}

uint64_t spin_deadline(uint64_t deadline, unsigned segments, uint64_t now)
{
	if (segments >= SEGMENTS_OF_A_BURST || (segments && deadline))
		return now + SPIN_TIME;
	return now < deadline ? deadline : 0;
}

bool spin_is_worthwhile(const struct spin_record *record)
{
	return !record->sleeps_due;
}

void spin_note_outcome(struct spin_record *record, bool has_paid)
{
	if (has_paid && record->misses)
		record->misses--;
	if (!has_paid && record->misses < MOST_SPIN_MISSES)
		record->misses++;
	record->sleeps_due = has_paid ? 0 : (1U << record->misses) / 4;
}

void spin_note_sleep(struct spin_record *record, uint64_t length)
{
	if (record->sleeps_due && length < 2 * SPIN_TIME)
		record->sleeps_due--;
}

bool poller_gives_way(uint64_t *idle_since, uint64_t crowded_until, uint64_t now)
{
	bool is_crowded = now < crowded_until;

	if (now - *idle_since < (is_crowded ? CROWDED_PATIENCE : POLLER_PATIENCE))
		return false;
	if (is_crowded)
		*idle_since = now;
	return true;
}

uint64_t crowded_after_yield(uint64_t yielded_at, uint64_t now)
{
	return now - yielded_at > LONG_YIELD ? now + CROWDED_TIME : 0;
}

bool ride_begin(struct ride *ride, uint64_t now)
{
	if (ride->credit > 0)
		ride->by = now + RIDE_TIME;
	else
		ride->bare_at = now;
	return ride->credit > 0;
}

bool ride_is_missed(struct ride *ride, uint64_t now)
{
	if (now < ride->by)
		return false;
	ride->by = 0;
	ride->credit = 1 - MISSED_RIDE_PENALTY;
	return true;
}

void ride_note_post(struct ride *ride, uint64_t now)
{
	if (ride->credit <= 0 && now - ride->bare_at < QUICK_ANSWER)
		ride->credit++;
	ride->bare_at = 0;
}

/* InfiniBand, 9.7.6.1.3: each try waits 4.096 us times two to the power of the timeout. */
uint64_t retry_time(unsigned timeout, unsigned retry_count)
{
	return timeout ? (UINT64_C(4096) << timeout) * (retry_count + 1) : ENDLESS;
}

uint64_t silence_limit(struct retries retries, uint64_t setting)
{
	return MAX(retries.time, retries.exact ? SHORTEST_SILENCE : setting);
}

uint64_t give_up_at(struct retries retries, uint64_t since, uint64_t now)
{
	return MAX(since + retries.time, now + (retries.exact ? 0 : MIN(retries.time, LAST_TRIES)));
}

uint64_t redial_at(uint64_t since, uint64_t now)
{
	return now + MIN(MAX((now - since) / 8, REDIAL_PAUSE), LONGEST_REDIAL_PAUSE);
}

bool is_overdue(struct retries retries, uint64_t waited)
{
	return waited > MAX(retries.time, SHORTEST_SILENCE);
}

/* InfiniBand, 9.7.5.2.8: code 0 is 655.36 ms, and from 10 us they rise by turns by a half and a third.
 */
static uint64_t rnr_delay(uint64_t code)
{
	unsigned step = code % 32 ? (unsigned)(code % 32) : 32;

	return 10 * MICROSECOND * (step == 1 ? 1 : step % 2 ? 3U << (step - 3) / 2 : 1U << step / 2);
}

uint64_t rnr_give_up_at(unsigned rnr_retry, uint64_t min_rnr_timer, bool exact, uint64_t now)
{
	if (rnr_retry >= ROI_RNR_FOREVER)
		return 0;
	return now +
	       MAX(rnr_retry * rnr_delay(min_rnr_timer), rnr_retry && !exact ? SHORTEST_RNR_WAIT : 0);
}
