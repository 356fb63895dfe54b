/* Completion queues, their handlers, and waiting on one. */
#include "base/mutex.h"
#include "framework/core/sized.h"
#include "framework/host/vector.h"
#include "framework/objects/handles.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* About two wake-ups: polling for longer would cost more than sleeping does. */
#define POLL_BEFORE_SLEEP (50 * MICROSECOND)

static _Thread_local const roi_cq *handled_here;

/* While a queue moves, both of its vectors may come here. Only one runs the handler. */
static void run_handler(struct actor *actor, uint32_t events)
{
	roi_cq *cq = CONTAINER_OF(actor, roi_cq, actor);

	(void)events;
	pthread_mutex_lock(&cq->lock);
	if (!cq->in_handler && !cq->closing && cq->handled != atomic_load(&cq->notifications)) {
		cq->handled++;
		cq->in_handler = true;
		handled_here = cq;
		pthread_mutex_unlock(&cq->lock);
		cq->attr.handler(cq, cq->attr.context);
		pthread_mutex_lock(&cq->lock);
		handled_here = NULL;
		cq->in_handler = false;
		pthread_cond_broadcast(&cq->handler_returned);
		if (!cq->closing && cq->handled != atomic_load(&cq->notifications))
			actor_kick(actor);
	}
	pthread_mutex_unlock(&cq->lock);
}

static void free_cq(struct actor *actor)
{
	roi_cq *cq = CONTAINER_OF(actor, roi_cq, actor);

	pthread_cond_destroy(&cq->handler_returned);
	pthread_mutex_destroy(&cq->lock);
	free(cq);
}

static const struct actor_ops handler_ops = {run_handler, free_cq};

void roi_driver_notify(roi_cq *cq)
{
	if (cq->attr.notifier) {
		notifier_post(cq->attr.notifier, cq);
		return;
	}
	atomic_fetch_add(&cq->notifications, 1);
	if (cq->attr.handler)
		actor_kick(&cq->actor);
	else
		syscall(SYS_futex, &cq->notifications, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static roi_status check_entries(const roi_device *device, uint32_t entries)
{
	if (!entries)
		return fail(ROI_INVALID, "a completion queue needs at least 1 entry");
	return check_limit(entries, device->attr.max_cq_entries, "entries");
}

static roi_status check_moderation(const roi_device *device, const roi_cq_attr *attr)
{
	if (!attr->moderation_count || !attr->moderation_us)
		return ROI_OK;
	return device_require(device, ROI_HCA_CQ_MODERATION, "moderation of completions");
}

static roi_status check_attr(const roi_device *device, const roi_cq_attr *attr)
{
	TRY(check_flags(attr->flags, ROI_CQ_TIMESTAMPS | ROI_CQ_HID, "flags"));
	TRY(check_entries(device, attr->entries));
	TRY(check_moderation(device, attr));
	TRY(object_check_part(attr->notifier, KIND_NOTIFIER, device));
	if (attr->flags & ROI_CQ_TIMESTAMPS)
		TRY(device_require(device, ROI_HCA_TIMESTAMPS, "timestamps"));
	if (attr->handler && attr->notifier)
		return fail(ROI_INVALID, "a completion queue has a handler or a notifier, not both");
	if ((attr->flags & ROI_CQ_HID) && attr->sched)
		return fail(ROI_INVALID, "a completion queue has ROI_CQ_HID or `sched`, not both");
	return attr->flags & ROI_CQ_HID ? vector_check(attr->handler_id) : ROI_OK;
}

/* A handler that destroys its queue returns into run_handler(), so the actor does the freeing. */
static void release(roi_cq *cq)
{
	object_leave(&cq->object);
	if (cq->attr.handler) {
		actor_stop(&cq->actor);
		actor_unref(&cq->actor);
	} else {
		free_cq(&cq->actor);
	}
}

roi_status roi_cq_create(roi_device *device, const roi_cq_attr *attr, roi_cq **cq)
{
	struct roi_loop *loop = NULL;
	roi_cq_attr wanted;
	roi_cq *made;

	TRY(object_check(device, KIND_DEVICE));
	TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(cq);
	TRY(check_attr(device, &wanted));
	if (!(wanted.flags & ROI_CQ_HID))
		TRY(vector_take_turn(device, wanted.sched, &wanted.handler_id));
	if (wanted.handler && !(loop = vector_loop(wanted.handler_id)))
		return ROI_NO_RESOURCES;
	TRY(object_create(&made, sizeof(*made), KIND_CQ, device));
	object_use(&made->object, wanted.notifier);
	made->attr = wanted;
	pthread_mutex_init(&made->lock, NULL);
	pthread_cond_init(&made->handler_returned, NULL);
	event_source_init(&made->events, &device->client->queue, &made->object, made->slots, CQ_EVENTS);
	made->events.context = wanted.context;
	if (loop)
		actor_init(&made->actor, &handler_ops, loop);

	roi_status status = made->object.ops->cq_create(made, device, &wanted);
	if (status) {
		release(made);
		return status;
	}
	*cq = made;
	if (loop)
		triggered_add(&made->triggered, &made->actor, &made->notifications);
	return ROI_OK;
}

static void end_handlers(roi_cq *cq)
{
	pthread_mutex_lock(&cq->lock);
	cq->closing = true;
	while (cq->in_handler && handled_here != cq)
		mutex_await(&cq->lock, &cq->handler_returned, 0);
	pthread_mutex_unlock(&cq->lock);
}

roi_status roi_cq_destroy(roi_cq *cq)
{
	if (object_is_inherited(cq))
		return ROI_OK;
	TRY(object_check_unused(cq, KIND_CQ));
	event_source_mute(&cq->events);
	if (cq->attr.handler)
		triggered_remove(&cq->triggered);
	end_handlers(cq);
	cq->object.ops->cq_destroy(cq);
	if (cq->attr.notifier)
		notifier_forget(cq->attr.notifier, cq);
	release(cq);
	return ROI_OK;
}

roi_status roi_cq_query(roi_cq *cq, roi_cq_attr *attr)
{
	TRY(object_check(cq, KIND_CQ));
	pthread_mutex_lock(&cq->lock);
	roi_cq_attr found = cq->attr;
	pthread_mutex_unlock(&cq->lock);
	return SIZED_WRITE(attr, &found);
}

static roi_status apply(roi_cq *cq, const roi_cq_attr *wanted, uint32_t changes)
{
	bool moves_handler = (changes & ROI_CQ_SET_HANDLER_ID) && cq->attr.handler;
	struct roi_loop *loop = moves_handler ? vector_loop(wanted->handler_id) : NULL;

	ASSERT_LOCKED(&cq->lock);
	if (moves_handler && !loop)
		return ROI_NO_RESOURCES;
	TRY(cq->object.ops->cq_modify(cq, wanted, changes));
	if (changes & ROI_CQ_SET_ENTRIES)
		cq->attr.entries = wanted->entries;
	if (changes & ROI_CQ_SET_HANDLER_ID)
		cq->attr.handler_id = wanted->handler_id;
	if (changes & ROI_CQ_SET_MODERATION) {
		cq->attr.moderation_count = wanted->moderation_count;
		cq->attr.moderation_us = wanted->moderation_us;
	}
	if (loop)
		actor_move(&cq->actor, loop);
	return ROI_OK;
}

roi_status roi_cq_modify(roi_cq *cq, const roi_cq_attr *attr, uint32_t changes)
{
	roi_cq_attr wanted;

	TRY(object_check(cq, KIND_CQ));
	TRY(SIZED_READ(&wanted, attr));
	TRY(check_flags(changes, ROI_CQ_SET_ENTRIES | ROI_CQ_SET_HANDLER_ID | ROI_CQ_SET_MODERATION,
			"changes"));
	if (changes & ROI_CQ_SET_ENTRIES)
		TRY(check_entries(cq->object.device, wanted.entries));
	if (changes & ROI_CQ_SET_HANDLER_ID)
		TRY(vector_check(wanted.handler_id));
	if (changes & ROI_CQ_SET_MODERATION)
		TRY(check_moderation(cq->object.device, &wanted));
	pthread_mutex_lock(&cq->lock);
	if (!(changes & ROI_CQ_SET_HANDLER_ID))
		wanted.handler_id = cq->attr.handler_id;
	roi_status status = apply(cq, &wanted, changes);
	pthread_mutex_unlock(&cq->lock);
	return status;
}

static roi_status sleep_until_notified(roi_cq *cq, unsigned seen, uint64_t deadline)
{
	struct timespec until = timespec_of(deadline);

	if (syscall(SYS_futex, &cq->notifications, FUTEX_WAIT_BITSET_PRIVATE, seen,
		    deadline ? &until : NULL, NULL, FUTEX_BITSET_MATCH_ANY) < 0 &&
	    errno == EINTR)
		return fail(ROI_INTERRUPTED, "a signal came before any completion");
	return ROI_OK;
}

static roi_status poll_or_sleep(roi_cq *cq, roi_completion *completion, uint64_t deadline)
{
	uint64_t sleep_from = 0;
	uint32_t count = 0;

	for (;;) {
		TRY(roi_cq_poll(cq, completion, 1, &count));
		if (count)
			return ROI_OK;

		uint64_t now = clock_now();
		if (deadline && now >= deadline)
			return fail(ROI_TIMEOUT, "no completion came in time");
		if (!sleep_from)
			sleep_from = now + POLL_BEFORE_SLEEP;
		if (now < sleep_from)
			continue;

		unsigned seen = atomic_load(&cq->notifications);
		TRY(roi_cq_arm(cq, false));
		TRY(roi_cq_poll(cq, completion, 1, &count));
		if (count)
			return ROI_OK;
		TRY(sleep_until_notified(cq, seen, deadline));
	}
}

roi_status roi_cq_wait(roi_cq *cq, int timeout_ms, roi_completion *completion)
{
	TRY(object_check(cq, KIND_CQ));
	CHECK_GIVEN(completion);
	if (cq->attr.handler || cq->attr.notifier)
		return fail(ROI_BAD_STATE, "the queue's notifications go to its handler or notifier");
	return poll_or_sleep(cq, completion, deadline_after(timeout_ms));
}
