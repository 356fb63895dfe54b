/* Ids in rdma_resolve_addr whose next hop has yet to answer. A thread lives while there are any. */
#include "verbs/cm/internal.h"

#include "base/clock.h"
#include "base/thread.h"

#define SHORTEST_PAUSE (100 * MICROSECOND)
#define LONGEST_PAUSE (20 * MILLISECOND)

static struct list seeking = {&seeking, &seeking};
static bool thread_runs;
static uint64_t next_pause;

static void try_again(struct cm_id *id)
{
	struct cm_search *search = &id->search;

	id->state = search->state;

	int error = cm_id_resolve(id, id->state == CM_BOUND ? id->local : search->local, search->peer,
				  clock_now() < search->deadline);

	if (error == EINPROGRESS) {
		id->state = CM_SEEKING;
		return;
	}
	list_remove(&search->node);
	if (error)
		cm_event_post(id, CM_ADDR_ERROR, -error);
}

static void *seek(void *unused)
{
	cm_lock();
	while (!list_is_empty(&seeking)) {
		uint64_t start = clock_now();

		LIST_EACH(node, &seeking)
			try_again(CONTAINER_OF(node, struct cm_id, search.node));

		/* However many there are, the lock is free most of the time. */
		uint64_t now = clock_now(), pause = MAX(next_pause, 4 * (now - start));

		next_pause = MIN(2 * next_pause, LONGEST_PAUSE);
		cm_sleep_until(now + pause);
	}
	thread_runs = false;
	cm_unlock();
	return unused;
}

int cm_seek(struct cm_id *id, const union address *local, const union address *peer,
	    uint32_t timeout_ms)
{
	int error = thread_runs ? 0 : thread_start("roi-resolve", seek, NULL);

	if (error)
		return error;
	thread_runs = true;
	next_pause = SHORTEST_PAUSE;
	id->search = (struct cm_search){.state = id->state,
					.local = *local,
					.peer = *peer,
					.deadline = clock_now() + timeout_ms * MILLISECOND};
	list_append(&seeking, &id->search.node);
	id->state = CM_SEEKING;
	return 0;
}

void cm_seeking_after_fork(void)
{
	list_init(&seeking);
	thread_runs = false;
}
