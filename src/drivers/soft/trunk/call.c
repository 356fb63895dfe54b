#include "drivers/soft/trunk/call.h"

#include "drivers/soft/device/control.h"

#include <stdlib.h>
#include <string.h>

struct call {
	struct actor actor;
	struct link *link; /* NULL once it has ended */
	call_outcome *outcome;
	void *context;
};

static struct link *end(struct call *call)
{
	struct link *link = call->link;

	actor_stop(&call->actor);
	call->link = NULL;
	link->owner = NULL;
	return link;
}

void call_cancel(struct call *call)
{
	if (!call)
		return;

	struct link *link = end(call);

	link->ops->destroy(link);
	actor_unref(&call->actor);
}

static void step(struct call *call)
{
	enum link_step step = call->link->ops->handshake(&call->link);
	struct link *link = call->link;
	int error = step == LINK_STEP_PENDING ? actor_watch(&call->actor, link->fd, link->events) : 0;

	if (step == LINK_STEP_PENDING && !error) {
		actor_wake_by(&call->actor, link->deadline);
		return;
	}
	if (error) {
		link->failure->status = status_from_errno(error);
		snprintf(link->failure->cause, sizeof link->failure->cause, "%s", strerror(error));
	}
	call->outcome(call->context, call, end(call), step == LINK_STEP_READY);
	if (step != LINK_STEP_READY)
		link->ops->destroy(link);
	actor_unref(&call->actor);
}

static void call_run(struct actor *actor, uint32_t events)
{
	struct call *call = CONTAINER_OF(actor, struct call, actor);

	(void)events;
	control_lock();
	if (call->link)
		step(call);
	control_unlock();
}

static void call_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct call, actor));
}

roi_status call_start(const struct link_place *place, const union address *peer,
		      const struct link_offer *offer, uint64_t patience_ns, call_outcome *outcome,
		      void *context, struct call **call)
{
	static const struct actor_ops ops = {.run = call_run, .free = call_free};
	struct call *made = malloc(sizeof *made);

	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for a connection");

	roi_status status = link_dial(place, NULL, peer, offer, patience_ns, &made->link);

	if (status) {
		free(made);
		return status;
	}
	actor_init(&made->actor, &ops, control_loop());
	made->link->owner = &made->actor;
	made->outcome = outcome;
	made->context = context;
	actor_kick(&made->actor);
	*call = made;
	return ROI_OK;
}

const union address *call_local(const struct call *call)
{
	return &call->link->local;
}
