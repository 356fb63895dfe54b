#include "framework/core/event.h"

#include "base/log.h"
#include "base/loop.h"
#include "base/mutex.h"

#include <stdio.h>
#include <stdlib.h>

static _Thread_local const struct event_queue *dispatched_here;

static void lock_queue(struct event_queue *queue)
{
	pthread_mutex_lock(&queue->lock);
}

/* Brings the descriptor into line with the queue. */
static void unlock_queue(struct event_queue *queue)
{
	bool is_empty = list_is_empty(&queue->events);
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

static void take(struct event_slot *slot, roi_event *event)
{
	struct event_source *source = slot->source;

	*event = ROI_STRUCT(roi_event, .code = slot->code, .context = source->context);
	if (slot->code == ROI_PORT_CHANGE_EVENT)
		event->port_changes = slot->detail;
	else
		event->status = (roi_status)slot->detail;
	if (source->object)
		name_object(source->object, event);
	if (source->device_name)
		snprintf(event->device_name, sizeof(event->device_name), "%s", source->device_name);
	if (source->listener) {
		event->listener = (roi_connection *)source->listener->object;
		event->context = source->context = source->listener->context;
		source->listener = NULL;
		list_remove(&source->sibling);
	}
	list_remove(&slot->queued);
	slot->pending = false;
}

static void free_queue(struct event_queue *queue, void *owner)
{
	fd_close(queue->doorbell.fd);
	pthread_cond_destroy(&queue->changed);
	pthread_mutex_destroy(&queue->lock);
	free(owner);
}

static void dispatch_one(struct event_queue *queue, struct event_slot *slot)
{
	roi_event event;

	queue->running[0] = slot->source;
	queue->running[1] = slot->source->listener;
	take(slot, &event);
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
		if (list_is_empty(&queue->events))
			await_change(queue, 0);
		else
			dispatch_one(queue,
				     CONTAINER_OF(queue->events.next, struct event_slot, queued));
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
	list_init(&queue->events);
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
		struct event_slot *slot = LIST_FIRST_OF(&queue->events, struct event_slot, queued);
		if (slot)
			take(slot, event);
		unlock_queue(queue);
		if (slot)
			return ROI_OK;
		TRY(doorbell_wait(&queue->doorbell, deadline, "event"));
	}
}

void event_source_init(struct event_source *source, struct event_queue *queue, struct object *object,
		       struct event_slot *slots, uint32_t slot_count)
{
	*source = (struct event_source){
		.queue = queue, .object = object, .slots = slots, .slot_count = slot_count};
	list_init(&source->requests);
}

void event_source_set_context(struct event_source *source, void *context)
{
	lock_queue(source->queue);
	source->context = context;
	unlock_queue(source->queue);
}

bool event_source_is_idle(struct event_source *source)
{
	bool idle = true;

	lock_queue(source->queue);
	for (uint32_t i = 0; i < source->slot_count; i++)
		idle = idle && !source->slots[i].pending;
	unlock_queue(source->queue);
	return idle;
}

static struct event_slot *find_pending(struct event_source *source, roi_event_code code)
{
	for (uint32_t i = 0; i < source->slot_count; i++)
		if (source->slots[i].pending && source->slots[i].code == code)
			return &source->slots[i];
	return NULL;
}

static struct event_slot *claim_slot(struct event_source *source, roi_event_code code)
{
	for (uint32_t i = 0; i < source->slot_count; i++) {
		if (!source->slots[i].pending) {
			source->slots[i] =
				(struct event_slot){.source = source, .code = code, .pending = true};
			return &source->slots[i];
		}
	}
	log_error("a driver raised event %d on an object that cannot have it", code);
	return NULL;
}

/* Of two opposites, the one that is delivered last must be the one that came last. */
static bool has_opposite(roi_event_code code)
{
	return code == ROI_PORT_UP_EVENT || code == ROI_PORT_DOWN_EVENT ||
	       code == ROI_DEVICE_ARRIVED_EVENT || code == ROI_DEVICE_LEFT_EVENT;
}

static void enqueue(struct event_queue *queue, struct event_slot *slot)
{
	if (!list_is_linked(&slot->queued))
		list_append(&queue->events, &slot->queued);
	queue->has_news = true;
}

static void raise_locked(struct event_source *source, roi_event_code code, uint32_t detail)
{
	struct event_slot *slot = find_pending(source, code);

	ASSERT_LOCKED(&source->queue->lock);
	if (!slot && !(slot = claim_slot(source, code)))
		return;
	if (code == ROI_PORT_CHANGE_EVENT || !slot->detail)
		slot->detail |= detail;
	if (has_opposite(code))
		list_remove(&slot->queued);
	if (!source->muted)
		enqueue(source->queue, slot);
	pthread_cond_broadcast(&source->queue->changed);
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
	request->listener = listener;
	request->muted = listener->muted;
	list_append(&listener->requests, &request->sibling);
	raise_locked(request, ROI_CONNECT_REQUEST_EVENT, ROI_OK);
	unlock_queue(queue);
}

static void hold_back(struct event_source *source)
{
	ASSERT_LOCKED(&source->queue->lock);
	source->muted = true;
	for (uint32_t i = 0; i < source->slot_count; i++)
		list_remove(&source->slots[i].queued);
}

void event_source_mute(struct event_source *source)
{
	struct event_queue *queue = source->queue;

	lock_queue(queue);
	hold_back(source);
	LIST_EACH(node, &source->requests)
		hold_back(CONTAINER_OF(node, struct event_source, sibling));
	while (dispatched_here != queue && (queue->running[0] == source || queue->running[1] == source))
		await_change(queue, 0);
	unlock_queue(queue);
}

void event_source_unmute(struct event_source *source)
{
	lock_queue(source->queue);
	source->muted = false;
	for (uint32_t i = 0; i < source->slot_count; i++)
		if (source->slots[i].pending)
			enqueue(source->queue, &source->slots[i]);
	pthread_cond_broadcast(&source->queue->changed);
	unlock_queue(source->queue);
}

struct object *event_await_request(struct event_source *listener, uint64_t deadline)
{
	struct event_queue *queue = listener->queue;
	roi_event event = {0};

	lock_queue(queue);
	while (list_is_empty(&listener->requests) && await_change(queue, deadline))
		;

	struct event_source *request = LIST_FIRST_OF(&listener->requests, struct event_source, sibling);
	if (request)
		take(find_pending(request, ROI_CONNECT_REQUEST_EVENT), &event);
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
	take(slot, event);
	unlock_queue(source->queue);
}
