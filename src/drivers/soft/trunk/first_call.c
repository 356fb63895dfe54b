#include "drivers/soft/trunk/first_call.h"

#include "drivers/soft/trunk/call.h"
#include "drivers/soft/trunk/trunks.h"

#include <stdlib.h>

/* The answer that made a trunk may be right behind the one that names it. */
#define TWIN_PAUSE (2 * MILLISECOND)
/* A listener in a crowd of callers drops some unanswered. */
#define CROWD_PAUSE (10 * MILLISECOND)

enum { MOST_TWINS = 2, MOST_DROPS = 3 };

struct first_call {
	struct list node; /* if others may join it */
	struct list waiters;
	struct opening
		*asker; /* whose request it carries for a standard peer, or NULL if that has left */
	struct call *call;
	struct link_place place;
	union address peer;
	struct lane_terms terms;
};

static struct list shared_calls;

void first_calls_start(void)
{
	list_init(&shared_calls);
}

union address first_call_local(const struct first_call *call)
{
	return *call_local(call->call);
}

static void forget(struct first_call *call)
{
	list_remove(&call->node);
	free(call);
}

void first_call_leave(struct opening *opening)
{
	struct first_call *call = opening->call;

	list_remove(&opening->node);
	opening->call = NULL;
	if (call->asker == opening)
		call->asker = NULL;
	if (!list_is_empty(&call->waiters))
		return;
	call_cancel(call->call);
	trunk_withdraw(&call->terms);
	forget(call);
}

/* It takes over the carrier and the call's terms. False if there is no room. */
static bool found_trunk(struct first_call *call, struct link *carrier)
{
	struct trunk *trunk = trunk_create(carrier, call->place.zone, &call->terms, true);
	struct lane *lane = trunk ? trunk_add_lane(trunk, &call->terms, &call->peer) : NULL;
	uint64_t door = carrier->peer_offer->lane.door;

	if (!lane) {
		carrier->ops->destroy(carrier);
		if (trunk)
			trunk_drop_if_bare(trunk);
		return false;
	}
	lane_lock(lane);
	lane_adopt(lane, carrier, 0);
	lane_unlock(lane);
	return route_add(&call->place, &call->peer, trunk, door);
}

static void pass_failure(struct opening *opening, const struct link *link)
{
	struct link *own = &opening->channel->link;

	opening->has_failed = true;
	*own->failure = *link->failure;
	own->failure->accepted &= !link->is_carrier;
	own->extended = link->extended;
	own->local = link->local;
	*own->peer_offer = *link->peer_offer;
	if (link->is_carrier && own->failure->status == ROI_REJECTED)
		own->failure->status = ROI_NO_RESOURCES;
}

/* What a failed call means for one that waited for it. */
static void take_failure(const struct first_call *call, struct opening *opening,
			 const struct link *link)
{
	roi_status status = link->failure->status;
	bool is_askers = !link->is_carrier && (status == ROI_REJECTED || link->failure->accepted);

	if (link->is_carrier && link->peer_offer->lane.word == LANE_TWIN) {
		opening->wants_new_trunk |= ++opening->twins == MOST_TWINS;
		opening->retry_at = clock_now() + TWIN_PAUSE;
	} else if (is_askers && opening != call->asker) {
		opening->calls_alone = true;
	} else if (status == ROI_CONNECTION_LOST && !is_askers &&
		   (link->is_carrier || opening->offer.knows_peer_is_roi) &&
		   ++opening->tries < MOST_DROPS) {
		opening->retry_at = clock_now() + CROWD_PAUSE;
	} else {
		pass_failure(opening, link);
	}
}

static bool found_twin(const struct first_call *call, const struct link *link)
{
	const struct lane_terms *answer = &link->peer_offer->lane;
	struct trunk *trunk = link->is_carrier && answer->word == LANE_TWIN
				      ? trunk_twin_by_answer(link, call->place.zone)
				      : NULL;

	return trunk && route_add(&call->place, &call->peer, trunk, answer->door);
}

static void on_outcome(void *context, struct call *unused, struct link *link, bool is_ready)
{
	static struct link_notes notes = {
		.failure = {ROI_NO_RESOURCES, TERM_NONE, false, "there is no room for another trunk"}};
	static const struct link no_room = {.peer_offer = &notes.peer_offer, .failure = &notes.failure};
	struct first_call *call = context;
	bool is_new = is_ready && link->is_carrier, is_standard = is_ready && !is_new;
	const struct link *failed = is_new ? found_trunk(call, link) ? NULL : &no_room
				    : is_standard || found_twin(call, link) ? NULL
									    : link;

	(void)unused;
	if (!is_new)
		trunk_withdraw(&call->terms);
	if (is_standard && call->asker)
		call->asker->standard = link;
	else if (is_standard)
		link->ops->destroy(link);
	LIST_EACH(node, &call->waiters) {
		struct opening *opening = CONTAINER_OF(node, struct opening, node);

		list_remove(node);
		opening->call = NULL;
		opening->calls_alone |= is_standard;
		if (failed)
			take_failure(call, opening, failed);
		actor_kick(opening->channel->link.owner);
	}
	forget(call);
}

static struct first_call *find_shared(const struct opening *opening)
{
	LIST_EACH(node, &shared_calls) {
		struct first_call *call = CONTAINER_OF(node, struct first_call, node);

		if (is_same_call(call->place.zone, &call->place.local, &call->peer, opening->place.zone,
				 &opening->place.local, &opening->peer))
			return call;
	}
	return NULL;
}

static roi_status start(struct opening *opening, struct first_call **started)
{
	struct first_call *call = malloc(sizeof *call);
	struct link_offer *offer = &opening->offer;

	if (!call)
		return fail(ROI_NO_RESOURCES, "no memory for a connection");
	*call = (struct first_call){
		.asker = opening,
		.place = opening->place,
		.peer = opening->peer,
		.terms = trunk_propose(opening->wants_new_trunk ? LANE_FRESH : LANE_FIRST,
				       opening->place.zone, false),
	};
	call->terms.flags = lane_flags_for(opening);
	call->terms.traffic_class = opening->place.traffic_class;
	offer->lane = call->terms;
	list_init(&call->waiters);
	/* A trunk would keep the caller's own port from the program. */
	if (!opening->calls_alone)
		address_set_port(&call->place.local, 0);

	roi_status status = call_start(&call->place, &call->peer, offer, opening->patience, on_outcome,
				       call, &call->call);

	if (status) {
		trunk_withdraw(&call->terms);
		free(call);
		return status;
	}
	if (!opening->calls_alone)
		list_append(&shared_calls, &call->node);
	*started = call;
	return ROI_OK;
}

roi_status first_call_join(struct opening *opening)
{
	struct first_call *call = opening->calls_alone ? NULL : find_shared(opening);
	roi_status status = call ? ROI_OK : start(opening, &call);

	if (status || !call)
		return status;
	opening->call = call;
	list_append(&call->waiters, &opening->node);
	return ROI_OK;
}
