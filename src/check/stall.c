/* A thread that looks for Sends that wait for a receive, since the program may be making no call. */
#include "base/clock.h"
#include "base/log.h"
#include "base/loop.h"
#include "check/records.h"

#include <time.h>

#define PATIENCE SECOND
#define INTERVAL (250 * MILLISECOND)

/* True once for each wait that lasts. A change of `progress` starts another. */
static bool has_lasted(struct stall *stall, bool waits, uint64_t progress)
{
	if (stall->progress != progress)
		*stall = (struct stall){.progress = progress};
	if (!waits || stall->reported)
		return false;
	if (!stall->since)
		stall->since = clock_now();
	stall->reported = clock_now() - stall->since >= PATIENCE;
	return stall->reported;
}

static void examine(struct queue_pair *qp, const roi_qp_report *seen)
{
	if (has_lasted(&qp->sending, seen->waiting == ROI_WAIT_PEER_RECEIVE, seen->messages_sent)) {
		const struct request *request = request_at_message(qp, seen->messages_sent);

		if (request)
			report(WARNING("no-receive", {"posted", request->posted}),
			       "%s has waited over 1 s for %s to post a receive",
			       request_text(request).text, seen->peer);
	}
	if (has_lasted(&qp->receiving, seen->waiting == ROI_WAIT_LOCAL_RECEIVE,
		       seen->messages_received))
		report(WARNING("no-receive", {"queue pair created", qp->record.created}),
		       "a message from %s has waited over 1 s for a receive on queue pair %#x",
		       seen->peer, qp->name.number);
}

static void *watch(void *unused)
{
	for (;;) {
		nanosleep(&(struct timespec){.tv_nsec = INTERVAL}, NULL);
		pthread_mutex_lock(&records.inspecting);
		LIST_EACH(node, &records.queue_pairs) {
			struct queue_pair *qp = CONTAINER_OF(node, struct queue_pair, link);
			roi_qp_report seen = queue_pair_inspect(qp);

			records_lock();
			examine(qp, &seen);
			records_unlock();
		}
		pthread_mutex_unlock(&records.inspecting);
	}
	return unused;
}

void stalls_watch(void)
{
	ASSERT_LOCKED(&records.inspecting);
	if (records.has_watcher)
		return;
	records.has_watcher = !thread_start("roi-check", watch, NULL);
	if (!records.has_watcher)
		log_warn("check: cannot start a thread, so Sends that wait will not be found");
}
