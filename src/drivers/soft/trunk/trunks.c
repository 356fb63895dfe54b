#include "drivers/soft/trunk/trunks.h"

#include "base/guest/leaving.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/trunk/first_call.h"
#include "drivers/soft/trunk/search.h"

#include <stdlib.h>
#include <string.h>

enum { ROUTE_BUCKETS = 1024 };

#define GROWTH_PAUSE SECOND

const struct trunk_hooks *trunk_hooks;

static struct {
	struct list all;
	unsigned count;
	uint64_t token;
	struct route *routes[ROUTE_BUCKETS];
} trunks;

#define EACH_TRUNK(name)                                                                \
	for (struct trunk * (name) = CONTAINER_OF(trunks.all.next, struct trunk, node); \
	     &(name)->node != &trunks.all;                                              \
	     (name) = CONTAINER_OF((name)->node.next, struct trunk, node))

void trunks_start(const struct trunk_hooks *hooks)
{
	memset(&trunks, 0, sizeof trunks);
	list_init(&trunks.all);
	random_fill(&trunks.token, sizeof trunks.token);
	trunk_hooks = hooks;
	guests_start();
	first_calls_start();
}

/* Routes. */

static struct route **place_of(roi_zone zone, const union address *local, const union address *peer)
{
	roi_gid gid = address_gid(peer);
	uint32_t host;

	memcpy(&host, gid.raw + sizeof gid - sizeof host, sizeof host);

	struct route **at =
		&trunks.routes[((host ^ address_port(peer)) * 0x9e3779b1U >> 16) % ROUTE_BUCKETS];

	while (*at && !is_same_call((*at)->zone, &(*at)->local, &(*at)->peer, zone, local, peer))
		at = &(*at)->next;
	return at;
}

static void remove_route(struct route **at)
{
	struct route *route = *at;

	*at = route->next;
	list_remove(&route->in_trunk);
	free(route);
}

const struct route *route_look_up(const struct link_place *place, const union address *peer)
{
	const struct route *route = *place_of(place->zone, &place->local, peer);

	if (!route)
		return NULL;
	LIST_EACH(node, &route->trunk->lanes)
		if (CONTAINER_OF(node, struct lane, in_trunk)->state != LANE_ENDED)
			return route;
	return NULL;
}

bool trunk_leads_to(const struct link_place *place, const union address *peer)
{
	return route_look_up(place, peer);
}

void route_forget(const struct link_place *place, const union address *peer, uint64_t door)
{
	struct route **at = place_of(place->zone, &place->local, peer);

	if (*at && (*at)->door == door)
		remove_route(at);
}

bool route_add(const struct link_place *place, const union address *peer, struct trunk *trunk,
	       uint64_t door)
{
	struct route **at = place_of(place->zone, &place->local, peer), *route = malloc(sizeof *route);

	if (*at)
		remove_route(at);
	if (!route)
		return false;
	*route = (struct route){*at, {0}, trunk, place->zone, place->local, *peer, door};
	*at = route;
	list_append(&trunk->routes, &route->in_trunk);
	return true;
}

/* Trunks. */

struct lane_terms trunk_propose(enum lane_word word, roi_zone zone, bool may_listen)
{
	/* The listeners of queue pairs are in zone 0. */
	struct lane_terms terms = {.word = (uint8_t)word,
				   .token = trunks.token,
				   .port = zone ? 0 : trunk_hooks->hold_port(may_listen)};

	random_fill(&terms.name, sizeof terms.name);
	random_fill(terms.proof, sizeof terms.proof);
	return terms;
}

void trunk_withdraw(const struct lane_terms *proposal)
{
	if (proposal->port)
		trunk_hooks->release_port(proposal->port);
}

static const char *identity_of(const struct link *carrier)
{
	return carrier->peer_identity ? carrier->peer_identity : "";
}

struct trunk *trunk_create(const struct link *carrier, roi_zone zone, const struct lane_terms *own,
			   bool is_maker)
{
	struct trunk *trunk = trunks.count < MAX_TRUNKS ? malloc(sizeof *trunk) : NULL;

	if (!trunk) {
		log_warn("no room for a trunk to %s; a process can have %d",
			 address_text(&carrier->peer).text, MAX_TRUNKS);
		trunk_withdraw(own);
		return NULL;
	}
	*trunk = (struct trunk){.zone = zone,
				.local = carrier->local,
				.peer = carrier->peer,
				.own = *own,
				.peers = carrier->peer_offer->lane,
				.is_maker = is_maker};
	snprintf(trunk->identity, sizeof trunk->identity, "%s", identity_of(carrier));
	list_init(&trunk->lanes);
	list_init(&trunk->routes);
	list_append(&trunks.all, &trunk->node);
	trunks.count++;
	return trunk;
}

void trunk_drop_if_bare(struct trunk *trunk)
{
	if (trunk->lane_count)
		return;
	LIST_EACH(node, &trunk->routes) {
		const struct route *route = CONTAINER_OF(node, struct route, in_trunk);

		remove_route(place_of(route->zone, &route->local, &route->peer));
	}
	trunk_withdraw(&trunk->own);
	list_remove(&trunk->node);
	trunks.count--;
	free(trunk);
}

const struct trunk *trunk_after(const struct trunk *trunk)
{
	struct list *next = trunk ? trunk->node.next : trunks.all.next;

	return next == &trunks.all ? NULL : CONTAINER_OF(next, struct trunk, node);
}

struct trunk *trunk_named(uint64_t name)
{
	EACH_TRUNK(trunk)
	if (trunk->own.name == name)
		return trunk;
	return NULL;
}

static bool is_twin(const struct trunk *trunk, const struct link *carrier, roi_zone zone)
{
	return trunk->zone == zone && address_same_host(&trunk->local, &carrier->local) &&
	       address_same_host(&trunk->peer, &carrier->peer) &&
	       !strcmp(trunk->identity, identity_of(carrier));
}

static uint16_t first_called_port(const struct trunk *trunk)
{
	return address_port(trunk->is_maker ? &trunk->peer : &trunk->local);
}

struct lane_terms trunk_describe_to_twin(const struct trunk *trunk, uint64_t door)
{
	return (struct lane_terms){.word = LANE_TWIN,
				   .port = first_called_port(trunk),
				   .lane = trunk->is_maker,
				   .door = door,
				   .name = trunk->peers.name};
}

/* A third process of the host could have a trunk with each end, and pass on their tokens and names. But
 * the two would then disagree on who called, or at which port. */
struct trunk *trunk_twin_by_answer(const struct link *carrier, roi_zone zone)
{
	const struct lane_terms *answer = &carrier->peer_offer->lane;
	struct trunk *trunk = trunk_named(answer->name);
	bool is_same = trunk && is_twin(trunk, carrier, zone) && answer->lane == !trunk->is_maker &&
		       answer->port == first_called_port(trunk);

	return is_same ? trunk : NULL;
}

struct trunk *trunk_twin_by_token(const struct link *carrier, roi_zone zone, uint64_t token)
{
	EACH_TRUNK(trunk)
	if (trunk->peers.token == token && is_twin(trunk, carrier, zone))
		return trunk;
	return NULL;
}

bool trunk_is_proven(const struct trunk *trunk, const struct link *carrier)
{
	uint8_t difference = 0;

	for (size_t i = 0; i < PROOF_SIZE; i++)
		difference |= trunk->peers.proof[i] ^ carrier->peer_offer->lane.proof[i];
	return !difference && !strcmp(trunk->identity, identity_of(carrier));
}

bool trunk_is_to_self(const struct trunk *trunk)
{
	const struct trunk *mirror = trunk_named(trunk->peers.name);

	return mirror && !memcmp(mirror->own.proof, trunk->peers.proof, PROOF_SIZE) &&
	       !memcmp(mirror->peers.proof, trunk->own.proof, PROOF_SIZE);
}

/* Lanes. */

static void reap(struct lane *lane)
{
	struct trunk *trunk = lane->trunk;

	search_stop(lane);
	striping_stop_calling(lane);
	lane_lock(lane);
	if (!lane->local.any.sa_family)
		trunk->grows_at = clock_now() + GROWTH_PAUSE;
	progress_close(&lane->host.source);
	lane->trunk = NULL;
	progress_unlock(&lane->host.source);
	actor_stop(&lane->keeper);
	list_remove(&lane->in_trunk);
	trunk->lane_count--;
	trunk_drop_if_bare(trunk);
	actor_unref(&lane->keeper);
}

/* What a lane needs the control lock for. */
static void keep(struct lane *lane)
{
	bool has_ended = lane->state == LANE_ENDED;

	lane_lock(lane);
	if (lane->is_unflushed)
		lane_flush(lane);
	progress_rearm(&lane->host.source);
	progress_unlock(&lane->host.source);

	opening_admit_newcomers(lane);
	if (has_ended) {
		reap(lane);
		return;
	}
	search_advance(lane);
	striping_call(lane);
}

static void keeper_run(struct actor *actor, uint32_t events)
{
	struct lane *lane = CONTAINER_OF(actor, struct lane, keeper);

	(void)events;
	control_lock();
	if (lane->trunk)
		keep(lane);
	control_unlock();
}

static void keeper_free(struct actor *actor)
{
	actor_unref(&CONTAINER_OF(actor, struct lane, keeper)->host.source.actor);
}

struct lane *trunk_add_lane(struct trunk *trunk, const struct lane_terms *terms,
			    const union address *dialled)
{
	static const struct actor_ops ops = {.run = keeper_run, .free = keeper_free};
	struct lane *lane = trunk->lane_count < MAX_LANES ? lane_create(&ops) : NULL;

	if (!lane)
		return NULL;
	lane->id = lane->host.source.number = terms->lane;
	lane->flags = terms->flags;
	lane->host.source.times_silences |= terms->flags & LANE_FAILOVER;
	lane->traffic_class = terms->traffic_class;
	lane->is_maker = dialled;
	if (dialled)
		lane->dialled = *dialled;
	lane->peer = trunk->peer;
	lane->trunk = trunk;
	list_append(&trunk->lanes, &lane->in_trunk);
	trunk->lane_count++;
	return lane;
}

struct link_offer lane_offer(const struct lane *lane, enum lane_word word)
{
	struct link_offer offer = {
		.knows_peer_is_roi = true,
		.lane = {.word = (uint8_t)word,
			 .flags = lane->flags,
			 .traffic_class = lane->traffic_class,
			 .lane = lane->id,
			 .epoch = lane->epoch,
			 .name = lane->trunk->peers.name},
	};

	memcpy(offer.lane.proof, lane->trunk->own.proof, PROOF_SIZE);
	return offer;
}

struct link_place lane_place(const struct lane *lane, const union address *local,
			     const union address *peer)
{
	return (struct link_place){
		.zone = lane->trunk->zone,
		.local = *local,
		.interface_index = lane->trunk->zone ? 0 : port_binding(local, peer),
		.traffic_class = lane->traffic_class,
	};
}

struct lane *trunk_find_lane(const struct trunk *trunk, uint32_t id)
{
	LIST_EACH(node, &trunk->lanes)
		if (CONTAINER_OF(node, struct lane, in_trunk)->id == id)
			return CONTAINER_OF(node, struct lane, in_trunk);
	return NULL;
}

static struct lane *grow(const struct route *route, uint8_t traffic_class, uint8_t flags)
{
	struct trunk *trunk = route->trunk;
	struct lane_terms terms = {.flags = flags,
				   .traffic_class = traffic_class,
				   .lane = ++trunk->lanes_made << 1 | !trunk->is_maker};
	struct lane *lane =
		clock_now() >= trunk->grows_at ? trunk_add_lane(trunk, &terms, &route->peer) : NULL;

	if (lane)
		actor_kick(&lane->keeper);
	return lane;
}

/* Queue pairs of one completion queue share a lane, since one thread is likely to drive them. Others
 * get another while there are few, and then the one with the fewest channels. */
struct lane *trunk_choose_lane(const struct route *route, const struct link_place *place, uint8_t flags)
{
	struct lane *lightest = NULL;
	unsigned count = 0;

	LIST_EACH(node, &route->trunk->lanes) {
		struct lane *lane = CONTAINER_OF(node, struct lane, in_trunk);

		if (lane->state == LANE_ENDED || lane->flags != flags ||
		    lane->traffic_class != place->traffic_class ||
		    ((flags & LANE_PRIVATE) && (lane->channels || !lane->is_maker)))
			continue;
		if (!place->affinity || lane->affinity == place->affinity)
			return lane;
		if (!lightest || lane->channels < lightest->channels)
			lightest = lane;
		count++;
	}

	bool is_free = lightest && (!lightest->channels || !lightest->affinity);
	struct lane *added =
		!is_free && count < settings()->lanes ? grow(route, place->traffic_class, flags) : NULL;

	if (added || is_free)
		(added ? added : lightest)->affinity = place->affinity;
	return added ? added : lightest;
}

bool trunks_trim(void)
{
	struct list bare;

	list_init(&bare);
	EACH_TRUNK(trunk)
	{
		LIST_EACH(node, &trunk->lanes) {
			struct lane *lane = CONTAINER_OF(node, struct lane, in_trunk);

			lane_lock(lane);
			if (!lane->channels)
				lane_close(lane);
			lane_unlock(lane);
			if (lane->state == LANE_ENDED) {
				list_remove(node);
				list_append(&bare, node);
			}
		}
	}

	bool has_trimmed = !list_is_empty(&bare);

	LIST_EACH(node, &bare)
		keep(CONTAINER_OF(node, struct lane, in_trunk));
	return has_trimmed;
}

bool trunks_have_output(void)
{
	bool found = false;

	EACH_TRUNK(trunk)
	{
		LIST_EACH(node, &trunk->lanes) {
			struct lane *lane = CONTAINER_OF(node, struct lane, in_trunk);
			struct progress_source *source = &lane->host.source;

			if (!progress_try_lock(source)) {
				/* A verb that a signal handler has interrupted will never go on. */
				found |= !lock_is_held_by(source->lock, leaving_thread());
				continue;
			}
			progress_end_lease(source);
			lane_flush(lane);
			found |= source->link && source->output != OUTPUT_BROKEN &&
				 (lane->is_unflushed || lane->outbox.unsent);
			lane_unlock(lane);
		}
	}
	return found;
}
