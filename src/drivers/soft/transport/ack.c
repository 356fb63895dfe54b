#include "drivers/soft/transport/ack.h"

#include "base/clock.h"

enum {
	/* One that nobody waits for looks for a ride during this many polls. */
	LAZY_POLLS = 16,
	/* Waiting in vain costs the peer RIDE_TIME, so it takes this many quick answers to try again.
	 */
	MISS_PENALTY = 32,
};

#define QUICK_ANSWER (100 * MICROSECOND)
#define RIDE_TIME (200 * MICROSECOND)

/* Each record in a ring costs its reader a cache miss. The thread sends one when it stops looking. */
static bool can_wait_for_stream(const struct qp *qp)
{
	return qp->progress.link->in_memory && qp->progress.spin_until && !qp->in.ack.is_urgent;
}

bool ack_can_wait(struct qp *qp)
{
	const struct progress_source *source = &qp->progress;
	struct ack *ack = &qp->in.ack;

	/* The poller's next visit sends it, or else the end of the lease. */
	if (source->on_thread ? can_wait_for_stream(qp) : source->leased)
		return true;
	if (source->link->in_memory || ack->ride_by)
		return false;

	uint64_t now = clock_now();

	if (ack->credit <= 0) {
		ack->bare_at = now;
		return false;
	}
	ack->ride_by = now + RIDE_TIME;
	actor_wake_by(&qp->progress.actor, ack->ride_by);
	return true;
}

bool ack_is_overdue(struct qp *qp)
{
	const struct progress_source *source = &qp->progress;
	struct ack *ack = &qp->in.ack;

	if (!source->on_thread)
		return !source->leased || ack->is_urgent || ++ack->age > LAZY_POLLS;
	if (!ack->ride_by)
		return !can_wait_for_stream(qp);
	if (clock_now() < ack->ride_by)
		return false;
	ack->ride_by = 0;
	ack->credit = 1 - MISS_PENALTY;
	return true;
}

void ack_note_post(struct qp *qp)
{
	struct ack *ack = &qp->in.ack;

	if (ack->credit <= 0 && clock_now() - ack->bare_at < QUICK_ANSWER)
		ack->credit++;
	ack->bare_at = 0;
}
