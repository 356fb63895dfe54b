#include "drivers/soft/device/timing.h"

#include "base/util.h"

#include <roi/qp.h>

enum { SEGMENTS_OF_A_BURST = 3 };

void ban_leases(struct lease_ban *ban, uint64_t now)
{
	bool recurs = now < ban->until + 2 * ban->length + 4 * LEASE_TICK;

	ban->length = recurs ? MIN(4 * ban->length, LONGEST_BAN) : SHORTEST_BAN;
	ban->until = now + ban->length;
}

uint64_t spin_deadline(uint64_t deadline, unsigned segments, uint64_t now)
{
	if (segments >= SEGMENTS_OF_A_BURST || (segments && deadline))
		return now + SPIN_TIME;
	return now < deadline ? deadline : 0;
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
	uint64_t time = (UINT64_C(4096) << timeout) * (retry_count + 1);

	return timeout ? MIN(time, LONGEST_RETRY_TIME) : LONGEST_RETRY_TIME;
}

/* InfiniBand, 9.7.5.2.8: code 0 is 655.36 ms, and from 10 us they rise by turns by a half and a third. */
static uint64_t rnr_delay(uint64_t code)
{
	unsigned step = code % 32 ? (unsigned)(code % 32) : 32;

	return 10 * MICROSECOND * (step == 1 ? 1 : step % 2 ? 3U << (step - 3) / 2 : 1U << step / 2);
}

uint64_t rnr_give_up_at(unsigned rnr_retry, uint64_t min_rnr_timer, uint64_t now)
{
	if (rnr_retry >= ROI_RNR_FOREVER)
		return 0;
	return now + (rnr_retry ? MAX(rnr_retry * rnr_delay(min_rnr_timer), SHORTEST_RNR_WAIT) : 0);
}
