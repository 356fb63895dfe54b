#include "drivers/soft/progress/cq.h"

#include "base/aligned.h"
#include "base/log.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/progress/waiter.h"

#include <stdlib.h>

static struct list xrc_queues;
static atomic_uint affinities;

void cqs_start(void)
{
	list_init(&xrc_queues);
}

static void disarm(struct cq *cq)
{
	cq->armed = ARMED_NOT;
	cq->moderated = 0;
	cq->notify_at = 0;
}

static void cq_run(struct actor *actor, uint32_t events)
{
	struct cq *cq = CONTAINER_OF(actor, struct cq, actor);

	(void)events;
	lock_take(&cq->fill_lock);
	if (cq->handle && cq->notify_at && cq->notify_at <= clock_now()) {
		disarm(cq);
		roi_driver_notify(cq->handle);
	}
	actor_wake_by(actor, cq->notify_at);
	lock_release(&cq->fill_lock);
}

static void cq_free(struct actor *actor)
{
	struct cq *cq = CONTAINER_OF(actor, struct cq, actor);

	free(cq->ring);
	free(cq);
}

static roi_status resize(struct cq *cq, uint32_t entries)
{
	uint32_t slots = round_up_power_of_two(entries);
	roi_completion *ring = allocate_aligned(sizeof *ring, slots * sizeof *ring);

	if (!ring)
		return fail(ROI_NO_RESOURCES, "no memory for %u completions", entries);
	lock_take(&cq->poll_lock);
	lock_take(&cq->fill_lock);

	uint32_t waiting = cq->tail - cq->head;
	roi_completion *unused = ring;

	if (waiting <= entries) {
		for (uint32_t i = cq->head; i != cq->tail; i++)
			ring[i & (slots - 1)] = cq->ring[i & cq->mask];
		unused = cq->ring;
		cq->ring = ring;
		cq->mask = slots - 1;
		cq->entries = entries;
	}
	lock_release(&cq->fill_lock);
	lock_release(&cq->poll_lock);
	free(unused);
	if (waiting > entries)
		return fail(ROI_INVALID, "%u completions wait, more than the new size of %u", waiting,
			    entries);
	return ROI_OK;
}

static void set_moderation(struct cq *cq, const roi_cq_attr *attr)
{
	lock_take(&cq->fill_lock);
	cq->moderation_count = attr->moderation_us ? attr->moderation_count : 0;
	cq->moderation_time = attr->moderation_us * MICROSECOND;
	lock_release(&cq->fill_lock);
}

static roi_status find_vector(uint32_t handler_id, struct roi_loop **loop,
			      struct lease_timer **lease_timer)
{
	*loop = vector_loop_of(handler_id);
	if (!*loop)
		return ROI_NO_RESOURCES;
	control_lock();
	*lease_timer = lease_timer_of(*loop);
	control_unlock();
	return *lease_timer ? ROI_OK : fail(ROI_NO_RESOURCES, "no memory for a completion vector");
}

/* A queue that is polled may well get a thread of its own. A thread that sleeps on many is serving them
 * all, and one lane then carries all its posts in one system call. */
static uint32_t affinity_of(const roi_cq_attr *attr)
{
	static _Thread_local uint32_t of_thread;

	if (attr->notifier && of_thread)
		return of_thread;

	uint32_t affinity = ++affinities % UINT32_MAX + 1;

	if (attr->notifier)
		of_thread = affinity;
	return affinity;
}

roi_status cq_create(roi_cq *handle, roi_device *device, const roi_cq_attr *attr)
{
	static const struct actor_ops ops = {.run = cq_run, .free = cq_free};
	struct roi_loop *loop;
	struct cq *cq = calloc(1, sizeof *cq);

	if (!cq)
		return fail(ROI_NO_RESOURCES, "no memory for a completion queue");

	roi_status status = find_vector(attr->handler_id, &loop, &cq->active.lease_timer);

	if (status || (status = resize(cq, attr->entries))) {
		free(cq);
		return status;
	}
	cq->handle = handle;
	cq->affinity = affinity_of(attr);
	cq->nic = roi_driver_get(device);
	cq->poll_lock.may_bias = cq->fill_lock.may_bias = true;
	cq->timestamps = attr->flags & ROI_CQ_TIMESTAMPS;
	set_moderation(cq, attr);
	list_init(&cq->served);
	actor_init(&cq->actor, &ops, loop);
	roi_driver_set(handle, cq);
	return ROI_OK;
}

void cq_destroy(roi_cq *handle)
{
	struct cq *cq = roi_driver_get(handle);

	control_lock();
	list_remove(&cq->in_xrc);
	control_unlock();
	lock_take(&cq->poll_lock);
	active_set_clear(cq);
	lock_release(&cq->poll_lock);
	lock_take(&cq->fill_lock);
	cq->handle = NULL;
	lock_release(&cq->fill_lock);
	actor_stop(&cq->actor);
	actor_unref(&cq->actor);
}

static roi_status move_to_vector(struct cq *cq, uint32_t handler_id)
{
	struct roi_loop *loop;
	struct lease_timer *lease_timer = NULL;
	roi_status status = find_vector(handler_id, &loop, &lease_timer);

	if (status)
		return status;
	control_lock();
	lock_take(&cq->poll_lock);
	cq->active.lease_timer = lease_timer;
	active_set_end_leases(cq, false);
	lock_release(&cq->poll_lock);
	actor_move(&cq->actor, loop);
	LIST_EACH(node, &cq->served) {
		struct progress_source *source = CONTAINER_OF(node, struct progress_source, on_vector);

		progress_lock(source);
		actor_move(&source->actor, loop);
		actor_move(&source->host->actor, loop);
		progress_unlock(source);
	}
	control_unlock();
	return ROI_OK;
}

roi_status cq_modify(roi_cq *handle, const roi_cq_attr *attr, uint32_t changes)
{
	struct cq *cq = roi_driver_get(handle);
	roi_status status = changes & ROI_CQ_SET_ENTRIES ? resize(cq, attr->entries) : ROI_OK;

	if (!status && (changes & ROI_CQ_SET_HANDLER_ID))
		status = move_to_vector(cq, attr->handler_id);
	if (!status && (changes & ROI_CQ_SET_MODERATION))
		set_moderation(cq, attr);
	return status;
}

static inline uint32_t take(struct cq *cq, roi_completion *completions, uint32_t room)
{
	uint32_t head = atomic_load_explicit(&cq->head, memory_order_relaxed);
	uint32_t waiting = atomic_load_explicit(&cq->tail, memory_order_acquire) - head;
	uint32_t count = MIN(waiting, room);

	for (uint32_t i = 0; i < count; i++)
		completions[i] = cq->ring[(head + i) & cq->mask];
	atomic_store_explicit(&cq->head, head + count, memory_order_release);
	return count;
}

/* True if it is time to let others have the CPU. */
ALWAYS_INLINE bool poll_once(struct cq *cq, roi_completion *completions, uint32_t room, uint32_t *count)
{
	bool gives_way = false;

	lock_take(&cq->poll_lock);
	atomic_store_explicit(&cq->polls, atomic_load_explicit(&cq->polls, memory_order_relaxed) + 1,
			      memory_order_relaxed);
	*count = take(cq, completions, room);
	if (!*count) {
		gives_way = active_set_poll(cq);
		*count = take(cq, completions, room);
	} else if (UNLIKELY(atomic_load_explicit(&cq->head, memory_order_relaxed) -
				    cq->active.tended_at >=
			    TENDING_STEP)) {
		active_set_tend(cq);
	}
	if (*count)
		cq->active.idle_polls = 0;
	lock_release(&cq->poll_lock);
	return gives_way && !*count;
}

roi_status cq_poll(roi_cq *handle, roi_completion *completions, uint32_t room, uint32_t *count)
{
	struct cq *cq = roi_driver_get(handle);

	/* "Empty" must be true as the call returns: a program may next see the connection's end, and
	 * take a request that has no completion for lost. */
	for (bool gave_way = false; UNLIKELY(poll_once(cq, completions, room, count)) && !gave_way;
	     gave_way = true)
		active_set_give_way();
	if (!*count && UNLIKELY(cq->overrun) && cq->head == cq->tail)
		return fail(ROI_CQ_OVERRUN, "the completion queue has overflowed");
	return ROI_OK;
}

roi_status cq_arm(roi_cq *handle, bool solicited_only)
{
	struct cq *cq = roi_driver_get(handle);

	lock_take(&cq->fill_lock);
	if (cq->armed != ARMED_ANY)
		cq->armed = solicited_only ? ARMED_SOLICITED : ARMED_ANY;
	lock_release(&cq->fill_lock);
	lock_take(&cq->poll_lock);
	active_set_end_leases(cq, true);
	lock_release(&cq->poll_lock);
	return ROI_OK;
}

/* Whether an armed queue fires now. InfiniBand, 11.4.2.2. */
static bool fires(struct cq *cq, const roi_completion *completion)
{
	if (cq->armed == ARMED_SOLICITED && !completion->status &&
	    !(completion->flags & ROI_WC_SOLICITED))
		return false;
	if (++cq->moderated >= cq->moderation_count || completion->status) {
		disarm(cq);
		return true;
	}
	if (!cq->notify_at) {
		cq->notify_at = clock_now() + cq->moderation_time;
		actor_wake_by(&cq->actor, cq->notify_at);
	}
	return false;
}

COLD static void overflow(struct cq *cq)
{
	if (atomic_exchange(&cq->overrun, true))
		return;
	log_error(
		"a completion queue of %u entries has overflowed: make it as large as the work queues "
		"that feed it, or poll it sooner",
		cq->entries);
	roi_driver_event(cq->handle, ROI_CQ_ERROR_EVENT, ROI_CQ_OVERRUN);
}

bool cq_refuse_push(struct cq *cq)
{
	overflow(cq);
	lock_release(&cq->fill_lock);
	return false;
}

void cq_finish_push(struct cq *cq, roi_completion *completion)
{
	if (cq->timestamps)
		completion->timestamp = clock_now();

	bool notify = cq_is_armed(cq) && fires(cq, completion);

	cq_publish(cq);
	lock_release(&cq->fill_lock);
	if (notify) {
		waiter_notifications++;
		roi_driver_notify(cq->handle);
	}
}

void cq_purge(struct cq *cq, uint32_t qp_number)
{
	lock_take(&cq->poll_lock);
	lock_take(&cq->fill_lock);

	uint32_t kept = cq->head;

	for (uint32_t i = cq->head; i != cq->tail; i++)
		if (cq->ring[i & cq->mask].qp_number != qp_number)
			cq->ring[kept++ & cq->mask] = cq->ring[i & cq->mask];
	cq->tail = kept;
	lock_release(&cq->fill_lock);
	lock_release(&cq->poll_lock);
}

void cq_serve_xrc(struct cq *cq)
{
	assert(control_is_mine());
	if (!list_is_linked(&cq->in_xrc))
		list_append(&xrc_queues, &cq->in_xrc);
}

void cqs_purge_xrc(uint32_t qp_number)
{
	LIST_EACH(node, &xrc_queues)
		cq_purge(CONTAINER_OF(node, struct cq, in_xrc), qp_number);
}
