/* The times that progress, acknowledgements and retries go by, and the rules that use them. A rule
 * takes the time as an argument and touches nothing but its own record, so it is tested without
 * sleeping. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

/* A lease ends at the first of these ticks that finds no poll since the one before. */
#define LEASE_TICK MILLISECOND
/* How long the thread stays with one stream in memory before it looks at the others. */
#define TURN_TIME (10 * MICROSECOND)
/* How long the thread keeps looking after a burst, which spares the sender a wake-up for the next. */
#define SPIN_TIME (50 * MICROSECOND)
#define HEALTH_CHECK_PERIOD SECOND
/* The longest pause between two posts of a stream of long messages. */
#define BULK_GAP (50 * MICROSECOND)
/* Posts closer together than this are a stream, which the ring carries faster than direct copies. */
#define LONE_POST_GAP (MICROSECOND / 2)
/* How long input that came before ROI_QP_RTR is kept once the peer has closed. */
#define UNREAD_INPUT_TIME SECOND
/* A refused dial may only mean that the peer is between two states. */
#define REDIAL_PAUSE (20 * MILLISECOND)

static inline bool has_passed(uint64_t deadline, uint64_t now)
{
	return deadline && deadline <= now;
}

/* Where threads outnumber cores by `crowding`, a poller that misses a tick is only waiting for its
 * turn. Taking its leases can double the time of an MPI job. */
static inline uint64_t lease_tick(unsigned crowding)
{
	return LEASE_TICK * (crowding > 1 ? 2 * crowding : 1);
}

/* A source leaves a completion queue's active set after two of these with no traffic. */
static inline uint64_t sweep_period(unsigned crowding)
{
	return lease_tick(crowding) * (crowding > 1 ? 8 : 4);
}

/* A source stays with the thread for a while after a lease has held something up. Without that, a
 * program that polls and then spins on its memory waits 1.6 ms for each Write, and not 3 us. */

#define SHORTEST_BAN (2 * MILLISECOND)
#define LONGEST_BAN (512 * MILLISECOND)

struct lease_ban {
	uint64_t until, length;
};

void ban_leases(struct lease_ban *ban, unsigned crowding, uint64_t now);

/* With no lease, posts gather once so many have come with nothing in between: no pause, no poll and no
 * message. The thread then sends them in time. */

#define POST_GAP (25 * MICROSECOND)
#define GATHER_TIME (100 * MICROSECOND)

enum { POSTS_OF_A_STREAM = 8 };

struct post_run {
	uint64_t last_at;
	unsigned length, segments; /* that had come in by then */
};

bool post_run_extend(struct post_run *run, unsigned segments, uint64_t now);

enum { SEGMENTS_OF_A_BURST = 3 };

/* When the thread is to stop spinning, or 0, given that and the segments that have just come. */
uint64_t spin_deadline(uint64_t deadline, unsigned segments, uint64_t now);

/* A thread that waits for a notification spins first, unless that has lately been in vain. Then it
 * takes ever more short sleeps to try again. */

/* It takes leases only if it waited less than this long ago, and keeps them through a sleep this long.
 */
#define BUSY_WAIT_GAP (2 * MILLISECOND)
#define LONGEST_DOZE (10 * MILLISECOND)

struct spin_record {
	unsigned misses, sleeps_due;
};

bool spin_is_worthwhile(const struct spin_record *record);
void spin_note_outcome(struct spin_record *record, bool has_paid);
void spin_note_sleep(struct spin_record *record, uint64_t length);

/* A poller that finds nothing lets others have the CPU. Yielding suits a crowd of pollers. Beside
 * threads that compute it gives up a whole slice, while a short sleep earns the CPU back at once. */

#define POLLER_PATIENCE (20 * MICROSECOND)
#define NAP (20 * MICROSECOND)
/* A yield that lasts this long went to a thread that does not yield back: so nap, for CROWDED_TIME. */
#define LONG_YIELD MILLISECOND
#define CROWDED_TIME (100 * MILLISECOND)
/* Longer than a nap, so that two ends that nap in turn meet again. */
#define CROWDED_PATIENCE (200 * MICROSECOND)

bool poller_gives_way(uint64_t *idle_since, uint64_t crowded_until, uint64_t now);
uint64_t crowded_after_yield(uint64_t yielded_at, uint64_t now);

/* An acknowledgement waits to ride on the program's answer, if it has been answering at once. Without
 * that, the mean of ib_write_lat over TCP is twelve times as long. */

#define QUICK_ANSWER (100 * MICROSECOND)
#define RIDE_TIME (200 * MICROSECOND)

/* Waiting in vain costs the peer RIDE_TIME, so it takes this many quick answers to try again. */
enum { MISSED_RIDE_PENALTY = 32 };

struct ride {
	int credit;
	uint64_t bare_at; /* when one went out alone, if nothing has been posted since */
	uint64_t by;	  /* while one waits */
};

/* False if it must go alone. */
bool ride_begin(struct ride *ride, uint64_t now);
bool ride_is_missed(struct ride *ride, uint64_t now);

/* The program posts for the first time since `bare_at`. */
void ride_note_post(struct ride *ride, uint64_t now);

/* A shared receive queue tells one waiter of each receive. One that does not come for it in this time
 * loses its turn. */
#define RECEIVE_TURN (4 * MILLISECOND)

/* InfiniBand's retries. A request never fails sooner than it would on an adapter. Unless timeouts are
 * exact, it also waits out what a loaded host may take. */

/* As a length of time. It can be added to any reading of the clock. */
#define ENDLESS (UINT64_C(1) << 62)
/* How long a peer that was slow to refuse is still tried, at most. */
#define LAST_TRIES SECOND
/* A receiver that would be in time on an adapter may be off the CPU for this long. */
#define SHORTEST_RNR_WAIT (50 * MILLISECOND)
/* A host that is well may delay its answer for a good part of this. Under exact timeouts and the
 * checker, it is also the time between checks of a link's health. */
#define SHORTEST_SILENCE (100 * MILLISECOND)
#define LONGEST_REDIAL_PAUSE SECOND
/* How long another host that refuses a first dial is tried, at least: its program may be late. */
#define REFUSED_DIAL_MS 5000U

struct retries {
	uint64_t time; /* for which an adapter would try */
	bool exact;
};

/* How long an adapter would try to reach a silent peer. */
uint64_t retry_time(unsigned timeout, unsigned retry_count);

/* How long to bear a silence, given the setting that limits it. */
uint64_t silence_limit(struct retries retries, uint64_t setting);

/* When a request fails that has waited `since`, and whose peer is `now` found gone or unwilling. */
uint64_t give_up_at(struct retries retries, uint64_t since, uint64_t now);

/* When to dial again for that request. */
uint64_t redial_at(uint64_t since, uint64_t now);

/* Whether an adapter would have given up on a request that has `waited` for an answer. */
bool is_overdue(struct retries retries, uint64_t waited);

/* When a request that first found no receive `now` fails, or 0 for never. */
uint64_t rnr_give_up_at(unsigned rnr_retry, uint64_t min_rnr_timer, bool exact, uint64_t now);
