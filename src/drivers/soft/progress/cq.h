/* Completion queues. Polling one also moves the connections that have lately had traffic for it. */
#pragma once

#include "drivers/soft/progress/active_set.h"

#include <roi/driver.h>

enum arming { ARMED_NOT, ARMED_SOLICITED, ARMED_ANY };

struct cq {
	/* Held for a whole poll. It guards `head` and `hot`, and is taken before any source's lock. */
	struct lock poll_lock;
	/* Guards `tail`, arming and moderation. The ring changes only under both locks. */
	struct lock fill_lock;
	_Atomic uint32_t head, tail;
	uint32_t mask, entries;
	uint32_t affinity; /* never 0; queue pairs share a lane by it */
	roi_completion *ring;
	bool timestamps;
	atomic_bool overrun;
	_Atomic enum arming armed;
	atomic_uint polls;

	uint32_t moderation_count, moderated;
	uint64_t moderation_time, notify_at;

	roi_cq *handle; /* NULL once destroyed */
	struct nic *nic;
	struct actor actor; /* on its vector; it times moderation */
	struct list served; /* sources that share its vector, under the control lock */
	struct list in_xrc; /* once it has been an XRC shared queue's; under the control lock */
	struct active_set active;
};

roi_status cq_create(roi_cq *handle, roi_device *device, const roi_cq_attr *attr);
void cq_destroy(roi_cq *handle);
roi_status cq_modify(roi_cq *handle, const roi_cq_attr *attr, uint32_t changes);
roi_status cq_poll(roi_cq *handle, roi_completion *completions, uint32_t room, uint32_t *count);
roi_status cq_arm(roi_cq *handle, bool solicited_only);

/* The unusual endings of cq_push(). They release the fill lock. */
bool cq_refuse_push(struct cq *cq);
void cq_finish_push(struct cq *cq, roi_completion *completion);

/* Removes a queue pair's completions. No source's lock may be held. */
void cq_purge(struct cq *cq, uint32_t qp_number);

/* An XRC queue pair completes to the queues of whichever shared queues its peer names, even to those
 * that outlive them. With the control lock held, and no other. */
void cq_serve_xrc(struct cq *cq);
void cqs_purge_xrc(uint32_t qp_number);
void cqs_start(void);

static inline bool cq_is_armed(const struct cq *cq)
{
	return atomic_load_explicit(&cq->armed, memory_order_relaxed) != ARMED_NOT;
}

static inline void cq_publish(struct cq *cq)
{
	atomic_store_explicit(&cq->tail, atomic_load_explicit(&cq->tail, memory_order_relaxed) + 1,
			      memory_order_release);
}

/* False if the queue has overflowed. Inlined, the completion is built in its place: copying one that
 * has just been written in pieces would stall. */
ALWAYS_INLINE bool cq_push(struct cq *cq, roi_completion completion)
{
	lock_take(&cq->fill_lock);

	uint32_t tail = atomic_load_explicit(&cq->tail, memory_order_relaxed);
	roi_completion *place = &cq->ring[tail & cq->mask];

	if (UNLIKELY(tail - atomic_load_explicit(&cq->head, memory_order_acquire) >= cq->entries ||
		     cq->overrun))
		return cq_refuse_push(cq);
	*place = completion;
	if (UNLIKELY(cq->timestamps || cq_is_armed(cq))) {
		cq_finish_push(cq, place);
	} else {
		cq_publish(cq);
		lock_release(&cq->fill_lock);
	}
	return true;
}

static inline bool cq_polls(const struct cq *cq, const struct progress_source *source)
{
	for (size_t i = 0; i < CQS_PER_SOURCE; i++)
		if (atomic_load_explicit(&polling_of(source)->active_in[i], memory_order_relaxed) == cq)
			return true;
	return false;
}

/* Has the queue's polls move the source's host, if there is room. With the source's lock held. */
static inline void cq_activate(struct cq *cq, struct progress_source *source)
{
	if (!cq_polls(cq, source->host))
		active_set_offer(cq, source->host);
}
