/* Completion channels. */
#include "verbs/core/waited.h"
#include "verbs/objects/calls.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>

struct channel {
	struct ibv_comp_channel ibv;
	roi_notifier *handle;
	unsigned generation;
	atomic_uint holders; /* the program, and each thread that waits for an event */
	pthread_mutex_t mutex;
	void *queues; /* a search tree, by address */
};

static struct channel *channel_of(struct ibv_comp_channel *channel)
{
	return CONTAINER_OF(channel, struct channel, ibv);
}

static int compare_addresses(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	roi_device *device = context_device(context);
	struct channel *channel = device ? face_allocate(__func__, sizeof(*channel)) : NULL;

	if (!channel || face_result(__func__, roi_notifier_create(device, &channel->handle)))
		return face_discard(channel);
	channel->ibv.context = context;
	channel->ibv.fd = roi_notifier_fd(channel->handle);
	waited_mark(channel->ibv.fd, true);
	channel->generation = face_generation;
	channel->holders = 1;
	pthread_mutex_init(&channel->mutex, NULL);
	return &channel->ibv;
}

static void drop(void *argument)
{
	struct channel *channel = argument;
	int error = errno;

	if (--channel->holders)
		return;
	waited_mark(channel->ibv.fd, false);
	face_result("ibv_destroy_comp_channel", roi_notifier_destroy(channel->handle));
	free(channel);
	errno = error;
}

static int count_queues(struct channel *channel)
{
	pthread_mutex_lock(&channel->mutex);
	int count = channel->ibv.refcnt;
	pthread_mutex_unlock(&channel->mutex);
	return count;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *ibv)
{
	struct channel *channel = channel_of(ibv);
	int queues = channel->generation == face_generation ? count_queues(channel) : 0;

	if (queues)
		return face_refuse(__func__, EBUSY,
				   "the completion channel is still used by %d completion queue%s",
				   queues, PLURAL(queues));
	drop(channel);
	return 0;
}

roi_notifier *channel_notifier(struct ibv_comp_channel *channel)
{
	return channel ? channel_of(channel)->handle : NULL;
}

int channel_attach(struct cq *cq)
{
	if (!cq->ibv.channel)
		return 0;

	struct channel *channel = channel_of(cq->ibv.channel);
	pthread_mutex_lock(&channel->mutex);
	bool added = tsearch(cq, &channel->queues, compare_addresses);
	channel->ibv.refcnt += added;
	pthread_mutex_unlock(&channel->mutex);
	return added ? 0 : face_refuse("ibv_create_cq", ENOMEM, "out of memory");
}

static void await_acknowledgements(struct cq *cq)
{
	struct acknowledgement_wait wait = {"ibv_destroy_cq", "ibv_ack_cq_events", &cq->ibv.cond,
					    &cq->ibv.mutex, .taker = cq->event_taker};

	pthread_mutex_lock(&cq->ibv.mutex);
	while ((int32_t)(cq->events_taken - cq->ibv.comp_events_completed) > 0)
		await_acknowledgement(&wait, cq->events_taken - cq->ibv.comp_events_completed);
	pthread_mutex_unlock(&cq->ibv.mutex);
}

void channel_detach(struct cq *cq)
{
	if (!cq->ibv.channel || object_is_inherited(&cq->object))
		return;

	struct channel *channel = channel_of(cq->ibv.channel);
	pthread_mutex_lock(&channel->mutex);
	tdelete(cq, &channel->queues, compare_addresses);
	channel->ibv.refcnt--;
	pthread_mutex_unlock(&channel->mutex);
	if (!cq->object.context->closing)
		await_acknowledgements(cq);
}

/* Another thread may have destroyed the queue since its notification was taken. */
static bool claim_event(struct channel *channel, struct cq *cq)
{
	pthread_mutex_lock(&channel->mutex);
	bool alive = tfind(cq, &channel->queues, compare_addresses);
	if (alive) {
		cq->events_taken++;
		cq->event_taker = pthread_self();
	}
	pthread_mutex_unlock(&channel->mutex);
	return alive;
}

static int take_notification(struct channel *channel, void **context)
{
	roi_cq *handle;
	roi_status status = roi_notifier_get(channel->handle, 0, &handle, context);

	if (status == ROI_TIMEOUT) {
		if (fcntl(channel->ibv.fd, F_GETFL) & O_NONBLOCK)
			return errno = EAGAIN;
		status = roi_notifier_get(channel->handle, ROI_FOREVER, &handle, context);
	}
	if (status == ROI_INTERRUPTED)
		return errno = EINTR;
	return face_result("ibv_get_cq_event", status);
}

static int await_event(struct channel *channel, struct ibv_cq **result, void **context)
{
	void *cq;

	do {
		if (take_notification(channel, &cq))
			return -1;
	} while (!claim_event(channel, cq));
	*result = cq;
	*context = (*result)->cq_context;
	return 0;
}

/* As in the kernel, a wait goes on when another thread destroys the channel. */
EXPORT int ibv_get_cq_event(struct ibv_comp_channel *ibv, struct ibv_cq **cq, void **context)
{
	struct channel *channel = channel_of(ibv);
	int result;

	channel->holders++;
	pthread_cleanup_push(drop, channel);
	result = await_event(channel, cq, context);
	pthread_cleanup_pop(true);
	return result;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	if (object_is_inherited(&FACE(cq, cq)->object))
		return;
	pthread_mutex_lock(&cq->mutex);
	cq->comp_events_completed += count;
	pthread_cond_signal(&cq->cond);
	pthread_mutex_unlock(&cq->mutex);
}
