/* RDMA_CM_EVENT_TIMEWAIT_EXIT.
 *
 * Nothing lingers on roi's links, but some programs free a connection only on this event, and others
 * are gone before it comes and would be surprised by it. So it comes when it would on RoCE. A thread
 * lives for as long as some id waits. */
#include "verbs/cm/internal.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/loop.h"

#include <string.h>

#define TIMEWAIT (512 * MILLISECOND)

/* In order of their ends. */
static struct list waiting = {&waiting, &waiting};
static bool thread_runs;

void cm_sleep_until(uint64_t deadline)
{
	struct timespec end = timespec_of(deadline);

	cm_unlock();
	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
	cm_lock();
}

static void *report_exits(void *unused)
{
	struct cm_id *id;

	cm_lock();
	while ((id = LIST_FIRST_OF(&waiting, struct cm_id, in_timewait))) {
		if (clock_now() < id->timewait_end) {
			cm_sleep_until(id->timewait_end);
			continue;
		}
		list_remove(&id->in_timewait);
		cm_event_post(id, CM_TIMEWAIT_EXIT, 0);
	}
	thread_runs = false;
	cm_unlock();
	return unused;
}

void cm_timewait_enter(struct cm_id *id)
{
	if (face_is_iwarp())
		return;
	id->timewait_end = clock_now() + TIMEWAIT;
	list_append(&waiting, &id->in_timewait);
	if (thread_runs)
		return;
	int error = thread_start("roi-timewait", report_exits, NULL);
	if (error)
		log_warn("rdma_cm: cannot start the thread that ends time-wait: %s", strerror(error));
	thread_runs = !error;
}

void cm_timewait_after_fork(void)
{
	list_init(&waiting);
	thread_runs = false;
}
