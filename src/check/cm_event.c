/* rdma_cm events that the program has taken and not acknowledged. */
#include "base/clock.h"
#include "check/hooks/cm_events.h"
#include "check/records.h"

#include <dlfcn.h>
#include <stdlib.h>

struct held_event {
	struct list link;
	const void *event, *id;
	const char *name;
	const struct stack *taken;
	pthread_t taker;
};

static void taken(const void *event, const void *id, const char *name)
{
	const struct stack *stack = stack_here();

	records_lock();
	struct held_event *held = records_allocate(sizeof(*held));
	*held = (struct held_event){
		.event = event, .id = id, .name = name, .taken = stack, .taker = pthread_self()};
	list_append(&records.cm_events, &held->link);
	records_unlock();
}

static void acknowledged(const void *event)
{
	records_lock();
	LIST_EACH(node, &records.cm_events) {
		struct held_event *held = CONTAINER_OF(node, struct held_event, link);

		if (held->event == event) {
			list_remove(node);
			free(held);
			break;
		}
	}
	records_unlock();
}

/* Copies one, if there is any. */
static bool find_obstacle(const void *id, const void *own_event, struct held_event *found)
{
	found->event = NULL;
	records_lock();
	LIST_EACH(node, &records.cm_events) {
		const struct held_event *held = CONTAINER_OF(node, struct held_event, link);

		if (held->id == id && held->event != own_event)
			*found = *held;
	}
	records_unlock();
	return found->event;
}

/* librdmacm would wait for the same thing, and for ever. */
static void destroying(const void *id, const void *own_event)
{
	uint64_t deadline = clock_now() + SECOND;
	struct held_event held;
	bool blocked;

	while ((blocked = find_obstacle(id, own_event, &held)) && clock_now() < deadline)
		nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
	if (!blocked)
		return;

	struct finding *finding =
		ERROR("unacknowledged", {"called", stack_here()}, {"taken", held.taken});

	if (!pthread_equal(held.taker, pthread_self()))
		finding->grade = GRADE_WARNING;
	records_lock();
	report(finding,
	       "rdma_destroy_id has waited 1 s for %s to be acknowledged with rdma_ack_cm_event",
	       held.name);
	records_unlock();
}

void cm_events_start(void)
{
	static const struct cm_observer ours = {taken, acknowledged, destroying};
	const struct cm_observer *_Atomic *observer = dlsym(RTLD_DEFAULT, CM_OBSERVER_SYMBOL);

	if (observer)
		*observer = &ours;
	else
		dlerror();
}
