#include "framework/core/event.h"

#include "base/log.h"
#include "base/loop.h"
#include "base/mutex.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CODE_MASK = (1 << EVENT_CODE_BITS) - 1, DETAIL_MASK = (1 << EVENT_DETAIL_BITS) - 1 };

static _Thread_local const struct event_queue *dispatched_here;

static void lock_queue(struct event_queue *queue)
{
	pthread_mutex_lock(&queue->lock);
}

/* Brings the descriptor into line with the queue. */
static void unlock_queue(struct event_queue *queue)
{
	bool is_empty = !heap_first(&queue->sources);
	bool owed = !queue->handler && !is_empty && queue->has_news;

	queue->has_news = false;
	if (owed)
		doorbell_raise(&queue->doorbell);
	else if (is_empty)
		doorbell_lower(&queue->doorbell);

	struct doorbell doorbell = queue->doorbell;
	pthread_mutex_unlock(&queue->lock);
	if (owed)
		doorbell_ring(&doorbell);
}

/* False once the deadline has passed. */
static bool await_change(struct event_queue *queue, uint64_t deadline)
{
	return mutex_await(&queue->lock, &queue->changed, deadline);
}

static void name_object(struct object *object, roi_event *event)
{
	event->device = object->device;
	if (object->kind == KIND_CQ)
		event->cq = (roi_cq *)object;
	else if (object->kind == KIND_SRQ)
		event->srq = (roi_srq *)object;
	else if (object->kind == KIND_QP)
		event->qp = (roi_qp *)object;
	else if (object->kind == KIND_CONNECTION)
		event->connection = (roi_connection *)object;
}

static struct event_source *first_source(const struct event_queue *queue)
{
	struct heap_node *first = heap_first(&queue->sources);

	return first ? CONTAINER_OF(first, struct event_source, queued) : NULL;
}

static struct event_source *listener_of(const struct event_source *source)
{
	return source->line ? source->line->listener : NULL;
}

/* After any change to its slots, or to `muted`. */
static void requeue(struct event_source *source)
{
	struct event_queue *queue = source->queue;

	if (source->is_queued)
		heap_remove(&queue->sources, &source->queued);
	source->is_queued = source->pending && !source->muted;
	if (source->is_queued)
		heap_insert(&queue->sources, &source->queued,
			    queue->turns - (uint32_t)(queue->turns - source->slots->turn));
}

static void free_slot(struct event_source *source, struct event_slot *slot)
{
	memmove(slot, slot + 1, (size_t)(source->slots + --source->pending - slot) * sizeof(*slot));
}

static void take(struct event_source *source, struct event_slot *slot, roi_event *event)
{
	struct event_source *listener = listener_of(source);

	*event = ROI_STRUCT(roi_event, .code = slot->code, .context = source->context);
	if (slot->code == ROI_PORT_CHANGE_EVENT)
		event->port_changes = slot->detail;
	else
		event->status = (roi_status)slot->detail;
	if (source->object)
		name_object(source->object, event);
	if (source->device_name)
		snprintf(event->device_name, sizeof(event->device_name), "%s", source->device_name);
	if (listener) {
		event->listener = (roi_connection *)listener->object;
		event->context = source->context = listener->context;
		source->line->listener = NULL;
		list_remove(&source->line->sibling);
	}
	free_slot(source, slot);
	requeue(source);
}

static void free_queue(struct event_queue *queue, void *owner)
{
	fd_close(queue->doorbell.fd);
	pthread_cond_destroy(&queue->changed);
	pthread_mutex_destroy(&queue->lock);
	free(owner);
}

static void dispatch_one(struct event_queue *queue, struct event_source *source)
{
	roi_event event;

	queue->running[0] = source;
	queue->running[1] = listener_of(source);
	take(source, source->slots, &event);
	unlock_queue(queue);
	queue->handler(queue->context, &event);
	lock_queue(queue);
	queue->running[0] = queue->running[1] = NULL;
	pthread_cond_broadcast(&queue->changed);
}

static void *dispatch(void *argument)
{
	struct event_queue *queue = argument;

	dispatched_here = queue;
	lock_queue(queue);
	while (!queue->stopping) {
		if (first_source(queue))
			dispatch_one(queue, first_source(queue));
		else
			await_change(queue, 0);
	}

	void *owner = queue->free_on_exit;
	queue->dispatching = false;
	pthread_cond_broadcast(&queue->changed);
	pthread_mutex_unlock(&queue->lock);
	if (owner)
		free_queue(queue, owner);
	return NULL;
}

roi_status event_queue_open(struct event_queue *queue, roi_event_handler *handler, void *context)
{
	*queue = (struct event_queue){.doorbell.fd = -1,
				      .handler = handler,
				      .context = context,
				      .dispatching = handler != NULL};
	pthread_mutex_init(&queue->lock, NULL);
	pthread_cond_init(&queue->changed, NULL);
	if (!handler)
		return doorbell_open(&queue->doorbell);

	int error = thread_start("roi-events", dispatch, queue);
	return error ? fail_errno(error, "cannot start the thread for events") : ROI_OK;
}

void event_queue_close(struct event_queue *queue, void *owner)
{
	bool from_handler = dispatched_here == queue;

	lock_queue(queue);
	queue->stopping = true;
	queue->free_on_exit = from_handler ? owner : NULL;
	pthread_cond_broadcast(&queue->changed);
	while (queue->dispatching && !from_handler)
		await_change(queue, 0);
	pthread_mutex_unlock(&queue->lock);
	if (!from_handler)
		free_queue(queue, owner);
}

roi_status event_queue_get(struct event_queue *queue, uint64_t deadline, roi_event *event)
{
	for (;;) {
		lock_queue(queue);
		struct event_source *source = first_source(queue);
		if (source)
			take(source, source->slots, event);
		unlock_queue(queue);
		if (source)
			return ROI_OK;
		TRY(doorbell_wait(&queue->doorbell, deadline, "event"));
	}
}

void event_source_init(struct event_source *source, struct event_queue *queue, struct object *object,
		       struct event_slot *slots, uint8_t slot_count)
{
	*source = (struct event_source){
		.queue = queue, .object = object, .slots = slots, .slot_count = slot_count};
}

void event_source_add_line(struct event_source *source, struct event_line *line)
{
	*line = (struct event_line){.source = source};
	list_init(&line->requests);
	source->line = line;
}

void event_source_set_context(struct event_source *source, void *context)
{
	lock_queue(source->queue);
	source->context = context;
	unlock_queue(source->queue);
}

bool event_source_is_idle(struct event_source *source)
{
	lock_queue(source->queue);

	bool idle = !source->pending;

	unlock_queue(source->queue);
	return idle;
}

static struct event_slot *find_pending(struct event_source *source, roi_event_code code)
{
	for (uint32_t i = 0; i < source->pending; i++)
		if (source->slots[i].code == code)
			return &source->slots[i];
	return NULL;
}

/* Of two opposites, the one that is delivered last must be the one that came last. */
static bool has_opposite(roi_event_code code)
{
	return code == ROI_PORT_UP_EVENT || code == ROI_PORT_DOWN_EVENT ||
	       code == ROI_DEVICE_ARRIVED_EVENT || code == ROI_DEVICE_LEFT_EVENT;
}

static void raise_locked(struct event_source *source, roi_event_code code, uint32_t detail)
{
	struct event_queue *queue = source->queue;
	struct event_slot *slot = find_pending(source, code);

	ASSERT_LOCKED(&queue->lock);
	assert((uint32_t)code <= CODE_MASK && detail <= DETAIL_MASK);
	if (slot && has_opposite(code)) {
		free_slot(source, slot);
		slot = NULL;
	}
	if (!slot && source->pending == source->slot_count) {
		log_error("a driver raised event %d on an object that cannot have it", code);
		return;
	}
	if (!slot) {
		slot = &source->slots[source->pending++];
		*slot = (struct event_slot){.turn = (uint32_t)++queue->turns, .code = code & CODE_MASK};
	}
	if (code == ROI_PORT_CHANGE_EVENT || !slot->detail)
		slot->detail = (slot->detail | detail) & DETAIL_MASK;
	requeue(source);
	queue->has_news |= source->is_queued;
	pthread_cond_broadcast(&queue->changed);
}

void event_raise(struct event_source *source, roi_event_code code, uint32_t detail)
{
	struct event_queue *queue = source->queue;

	lock_queue(queue);
	raise_locked(source, code, detail);
	unlock_queue(queue);
}

void event_raise_request(struct event_source *request, struct event_source *listener)
{
	struct event_queue *queue = listener->queue;

	lock_queue(queue);
	request->line->listener = listener;
	request->muted = listener->muted;
	list_append(&listener->line->requests, &request->line->sibling);
	raise_locked(request, ROI_CONNECT_REQUEST_EVENT, ROI_OK);
	unlock_queue(queue);
}

static void hold_back(struct event_source *source)
{
	ASSERT_LOCKED(&source->queue->lock);
	source->muted = true;
	requeue(source);
}

void event_source_mute(struct event_source *source)
{
	struct event_queue *queue = source->queue;

	lock_queue(queue);
	hold_back(source);
	if (source->line)
		LIST_EACH(node, &source->line->requests)
			hold_back(CONTAINER_OF(node, struct event_line, sibling)->source);
	while (dispatched_here != queue && (queue->running[0] == source || queue->running[1] == source))
		await_change(queue, 0);
	unlock_queue(queue);
}

void event_source_unmute(struct event_source *source)
{
	lock_queue(source->queue);
	source->muted = false;
	requeue(source);
	source->queue->has_news |= source->is_queued;
	pthread_cond_broadcast(&source->queue->changed);
	unlock_queue(source->queue);
}

struct object *event_await_request(struct event_source *listener, uint64_t deadline)
{
	struct event_queue *queue = listener->queue;
	roi_event event = {0};

	lock_queue(queue);
	while (list_is_empty(&listener->line->requests) && await_change(queue, deadline))
		;

	struct event_line *request =
		LIST_FIRST_OF(&listener->line->requests, struct event_line, sibling);
	if (request)
		take(request->source, find_pending(request->source, ROI_CONNECT_REQUEST_EVENT), &event);
	unlock_queue(queue);
	return (struct object *)event.connection;
}

struct object *event_take_request(struct event_source *listener)
{
	return event_await_request(listener, deadline_after(0));
}

void event_await_outcome(struct event_source *source, roi_event *event)
{
	struct event_slot *slot;

	lock_queue(source->queue);
	while (!(slot = find_pending(source, ROI_CONNECTED_EVENT)) &&
	       !(slot = find_pending(source, ROI_CONNECT_FAILED_EVENT)) &&
	       !(slot = find_pending(source, ROI_DISCONNECTED_EVENT)))
		await_change(source->queue, 0);
	take(source, slot, event);
	unlock_queue(source->queue);
}
