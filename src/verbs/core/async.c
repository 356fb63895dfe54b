/* Asynchronous events. Each context has a queue, and a descriptor that is readable while the queue
 * holds any. */
#include "base/fd.h"
#include "base/log.h"
#include "base/mutex.h"
#include "verbs/core/objects.h"
#include "verbs/rebind/thread_sanitizer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>

struct queued_event {
	struct list link;
	struct object *object; /* NULL for the port and the device */
	struct ibv_async_event event;
};

/* A port event that repeats before it is taken replaces the older one, so that a flapping interface
 * cannot fill the memory of a program that never looks. */
static struct queued_event *find_repeat(struct context *context, const struct object *object,
					enum ibv_event_type type)
{
	if (object)
		return NULL;
	LIST_EACH(node, &context->events) {
		struct queued_event *queued = CONTAINER_OF(node, struct queued_event, link);

		if (!queued->object && queued->event.event_type == type)
			return queued;
	}
	return NULL;
}

static void push(struct context *context, struct object *object, struct ibv_async_event event)
{
	struct queued_event *queued = find_repeat(context, object, event.event_type);

	ASSERT_LOCKED(&face_lock);
	if (!queued)
		queued = calloc(1, sizeof(*queued));
	if (!queued) {
		log_error("out of memory: lost the event \"%s\"", ibv_event_type_str(event.event_type));
		return;
	}
	/* For each event, since an edge-triggered epoll expects that. */
	FD_USE(context->verbs.context.async_fd, eventfd_write(number, 1));
	list_remove(&queued->link);
	queued->object = object;
	queued->event = event;
	list_append(&context->events, &queued->link);
	for (; context->event_waiters; context->event_waiters--)
		sem_post(&context->event_posted);
}

static void discard(struct context *context, struct queued_event *queued)
{
	ASSERT_LOCKED(&face_lock);
	int fd = context->verbs.context.async_fd;
	eventfd_t count;
	int cancellation;

	list_remove(&queued->link);
	free(queued);
	if (!list_is_empty(&context->events))
		return;
	/* The write keeps the read from blocking if the program has drained the descriptor itself. */
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	FD_USE(fd, eventfd_write(number, 1));
	FD_USE(fd, eventfd_read(number, &count));
	pthread_setcancelstate(cancellation, NULL);
}

void async_drop_locked(struct context *context, const struct object *object)
{
	ASSERT_LOCKED(&face_lock);
	LIST_EACH(node, &context->events) {
		struct queued_event *queued = CONTAINER_OF(node, struct queued_event, link);

		if (queued->object == object)
			discard(context, queued);
	}
}

static void raise_on_object(struct object *object, struct ibv_async_event event)
{
	if (object->context && !object->retired)
		push(object->context, object, event);
}

static void raise_on_qp(struct endpoint *endpoint, enum ibv_event_type type)
{
	LIST_EACH(node, &endpoint->openers) {
		struct qp *qp = CONTAINER_OF(node, struct qp, opener);

		raise_on_object(&qp->object, (struct ibv_async_event){{.qp = &qp->ibv}, type});
	}
}

static void take_alternate_path(struct endpoint *endpoint)
{
	if (endpoint->alternate_path)
		endpoint->path = *endpoint->alternate_path;
}

static void raise_on_port(const roi_event *event, enum ibv_event_type type)
{
	LIST_EACH(node, &registry.contexts) {
		struct context *context = CONTAINER_OF(node, struct context, link);

		if (device_of(&context->verbs.context)->handle == event->device)
			push(context, NULL, (struct ibv_async_event){{.port_num = ONLY_PORT}, type});
	}
}

static void raise_port_changes(const roi_event *event)
{
	uint32_t changes = event->port_changes;

	if (changes & ROI_PORT_CHANGE_SGID)
		raise_on_port(event, IBV_EVENT_GID_CHANGE);
	if (changes & ROI_PORT_CHANGE_LID)
		raise_on_port(event, IBV_EVENT_LID_CHANGE);
	if (changes & ROI_PORT_CHANGE_PKEY)
		raise_on_port(event, IBV_EVENT_PKEY_CHANGE);
	if (changes & (ROI_PORT_CHANGE_SM_LID | ROI_PORT_CHANGE_SM_SL))
		raise_on_port(event, IBV_EVENT_SM_CHANGE);
}

static void deliver_locked(const roi_event *event)
{
	static const enum ibv_event_type qp_events[] = {
		[ROI_QP_FATAL_EVENT] = IBV_EVENT_QP_FATAL,
		[ROI_QP_REQUEST_ERROR_EVENT] = IBV_EVENT_QP_REQ_ERR,
		[ROI_QP_ACCESS_ERROR_EVENT] = IBV_EVENT_QP_ACCESS_ERR,
		[ROI_QP_ESTABLISHED_EVENT] = IBV_EVENT_COMM_EST,
		[ROI_QP_DRAINED_EVENT] = IBV_EVENT_SQ_DRAINED,
		[ROI_QP_LAST_RECEIVE_EVENT] = IBV_EVENT_QP_LAST_WQE_REACHED,
		[ROI_QP_MIGRATION_FAILED_EVENT] = IBV_EVENT_PATH_MIG_ERR,
	};
	struct cq *cq = event->context;
	struct srq *srq = event->context;

	switch (event->code) {
	case ROI_DEVICE_FATAL_EVENT:
		raise_on_port(event, IBV_EVENT_DEVICE_FATAL);
		break;
	case ROI_PORT_UP_EVENT:
		raise_on_port(event, IBV_EVENT_PORT_ACTIVE);
		break;
	case ROI_PORT_DOWN_EVENT:
		raise_on_port(event, IBV_EVENT_PORT_ERR);
		break;
	case ROI_PORT_CHANGE_EVENT:
		raise_port_changes(event);
		break;
	case ROI_CLNT_REREG_EVENT:
		raise_on_port(event, IBV_EVENT_CLIENT_REREGISTER);
		break;
	case ROI_CQ_ERROR_EVENT:
		raise_on_object(&cq->object,
				(struct ibv_async_event){{.cq = &cq->ibv}, IBV_EVENT_CQ_ERR});
		break;
	case ROI_SRQ_LIMIT_EVENT:
		raise_on_object(&srq->object, (struct ibv_async_event){{.srq = &srq->ibv},
								       IBV_EVENT_SRQ_LIMIT_REACHED});
		break;
	case ROI_QP_MIGRATED_EVENT:
		take_alternate_path(event->context);
		raise_on_qp(event->context, IBV_EVENT_PATH_MIG);
		break;
	default:
		if (event->code >= ROI_QP_FATAL_EVENT && event->code < COUNT_OF(qp_events))
			raise_on_qp(event->context, qp_events[event->code]);
	}
}

void async_deliver(const roi_event *event)
{
	pthread_mutex_lock(&face_lock);
	deliver_locked(event);
	pthread_mutex_unlock(&face_lock);
}

/* With none to take, a caller that `will_wait` is woken by the next. */
static bool take(struct context *context, struct ibv_async_event *event, bool will_wait)
{
	pthread_mutex_lock(&face_lock);
	struct queued_event *queued = LIST_FIRST_OF(&context->events, struct queued_event, link);
	bool found = queued;
	if (found) {
		*event = queued->event;
		if (queued->object) {
			queued->object->unacknowledged++;
			queued->object->event_taker = pthread_self();
		}
		discard(context, queued);
	} else if (will_wait) {
		context->event_waiters++;
	}
	pthread_mutex_unlock(&face_lock);
	return found;
}

static int await_event(struct context *context, struct ibv_async_event *event)
{
	bool blocking = !(fcntl(fd_number(context->verbs.context.async_fd), F_GETFL) & O_NONBLOCK);
	while (!take(context, event, blocking)) {
		if (!blocking) {
			errno = EAGAIN;
			return -1;
		}
		/* Unlike poll(), this obeys SA_RESTART, as the kernel's read does. */
		if (sem_wait(&context->event_posted))
			return -1;
	}
	return 0;
}

/* As in the kernel, a wait goes on when another thread closes the context. */
EXPORT int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *event)
{
	struct context *context = context_of(ibv);
	int result;

	if (!context_device(ibv))
		return -1;
	context->holders++;
	pthread_cleanup_push(context_drop, context);
	result = await_event(context, event);
	pthread_cleanup_pop(true);
	thread_sanitizer_note_result();
	return result;
}

static struct object *object_of(const struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		return &FACE(cq, event->element.cq)->object;
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		return &FACE(srq, event->element.srq)->object;
	case IBV_EVENT_QP_FATAL:
	case IBV_EVENT_QP_REQ_ERR:
	case IBV_EVENT_QP_ACCESS_ERR:
	case IBV_EVENT_COMM_EST:
	case IBV_EVENT_SQ_DRAINED:
	case IBV_EVENT_PATH_MIG:
	case IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		return &FACE(qp, event->element.qp)->object;
	default:
		return NULL;
	}
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event)
{
	struct object *object = object_of(event);

	if (!object)
		return;
	pthread_mutex_lock(&face_lock);
	if (object->unacknowledged)
		object->unacknowledged--;
	pthread_cond_broadcast(&face_acknowledged);
	pthread_mutex_unlock(&face_lock);
}
