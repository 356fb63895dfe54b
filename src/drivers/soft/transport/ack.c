#include "drivers/soft/transport/ack.h"

/* One that nobody waits for looks for a ride during this many polls. */
enum { LAZY_POLLS = 16 };

/* Each record in a ring costs its reader a cache miss. The thread sends one when it stops looking. */
static bool can_wait_for_stream(const struct qp *qp)
{
	return qp->progress.link->in_memory && qp->progress.host->spin_until && !qp->in.ack.is_urgent;
}

bool ack_can_wait(struct qp *qp)
{
	const struct progress_source *source = &qp->progress;
	struct ack *ack = &qp->in.ack;

	/* The poller's next poll sends it, or else the end of the lease. */
	if (source->host->on_thread ? can_wait_for_stream(qp) : progress_is_leased(source->host))
		return true;
	if (source->link->in_memory || ack->ride.by || !ride_begin(&ack->ride, clock_now()))
		return false;
	actor_wake_by(&qp->progress.actor, ack->ride.by);
	return true;
}

bool ack_is_overdue(struct qp *qp)
{
	const struct progress_source *source = &qp->progress;
	struct ack *ack = &qp->in.ack;

	if (!source->host->on_thread)
		return !progress_is_leased(source->host) || ack->is_urgent || ++ack->age > LAZY_POLLS;
	return ack->ride.by ? ride_is_missed(&ack->ride, clock_now()) : !can_wait_for_stream(qp);
}
