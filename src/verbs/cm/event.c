/* Events that wait for the program. */
#include "verbs/cm/internal.h"

#include "base/log.h"

#include <stdlib.h>
#include <string.h>

struct cm_event *cm_event_post(struct cm_id *id, enum cm_event_type type, int status)
{
	struct cm_event *event = calloc(1, sizeof(*event));

	if (!event) {
		log_error("rdma_cm: no memory for event %d", type);
		return NULL;
	}
	event->id = id;
	event->body.uid = id->uid;
	event->body.id = id->handle;
	event->body.event = type;
	event->body.status = (uint32_t)status;
	list_append(&id->events, &event->in_id);
	cm_channel_add(id->channel, event);
	return event;
}

void cm_event_discard(struct cm_event *event)
{
	cm_channel_remove(event->id->channel, event);
	list_remove(&event->in_id);
	free(event);
}

int cm_get_event(struct cm_call *call)
{
	struct cm_event *event = CONTAINER_OF(call->channel->events.next, struct cm_event, in_channel);

	call->out.event = event->body;
	event->id->events_reported++;
	if (event->group)
		event->group->events_reported++;
	if (event->request)
		cm_id_adopt(event->request, call->channel);
	cm_event_discard(event);
	return 0;
}

int cm_write_event(struct cm_call *call)
{
	const struct cm_write_event *in = &call->in.write_event;

	if ((in->event != CM_USER && in->event != CM_INTERNAL) || !call->id->uid)
		return EINVAL;
	struct cm_event *event =
		cm_event_post(call->id, (enum cm_event_type)in->event, (int)in->status);
	if (!event)
		return ENOMEM;
	memcpy(&event->body.param, &in->argument, sizeof(in->argument));
	return 0;
}
