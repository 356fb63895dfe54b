#include "drivers/soft/connect/handshake.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/netlink.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/trunk/trunk.h"
#include "link/capture/pcap.h"
#include "link/capture/tap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Dials that can wait start together, and so share a wake-up and a packet. */
#define GATHERING_TIME (MILLISECOND / 2)

bool trunks_are_used(void)
{
	return settings()->profile != PROFILE_IWARP && settings()->link != LINK_SCTP;
}

static void leave_lobby(struct handshake *handshake)
{
	if (!handshake->lobby)
		return;
	list_remove(&handshake->node);
	handshake->lobby->count--;
	handshake->lobby = NULL;
}

/* The caller drops the reference once the link has a new owner or none. */
static struct link *end(struct handshake *handshake)
{
	struct link *link = handshake->link;

	leave_lobby(handshake);
	actor_stop(&handshake->actor);
	handshake->link = NULL;
	return link;
}

struct link *handshake_release(struct handshake *handshake)
{
	struct link *link = end(handshake);

	actor_unref(&handshake->actor);
	return link;
}

void handshake_cancel(struct handshake *handshake)
{
	struct link *link = end(handshake);

	link->ops->destroy(link);
	actor_unref(&handshake->actor);
}

void handshake_reject(struct handshake *handshake, const void *private_data, size_t length)
{
	struct link_offer offer = {.private_length = (uint16_t)length};
	struct link *link = end(handshake);

	if (length)
		memcpy(offer.private_data, private_data, length);
	link->ops->answer(link, &offer, false);
	linger(link);
	actor_unref(&handshake->actor);
}

void handshake_log_failure(enum log_level level, const struct link *link, bool dialled)
{
	struct address_text peer = address_text(&link->peer);

	if (strstr(link->failure->cause, peer.text))
		LOG_AT(level, "an %s connection failed: %s", dialled ? "outgoing" : "incoming",
		       link->failure->cause);
	else
		LOG_AT(level, "the connection %s %s failed: %s", dialled ? "to" : "from", peer.text,
		       link->failure->cause);
}

static void report_failure(struct handshake *handshake)
{
	struct link *link = end(handshake);

	if (handshake->ops)
		handshake->ops->failed(handshake->owner, handshake, link);
	else if (link->failure->status == ROI_PROTOCOL_ERROR || link->failure->status == ROI_DENIED)
		handshake_log_failure(LOG_LEVEL_WARN, link, false);
	else if (link->failure->status)
		handshake_log_failure(LOG_LEVEL_INFO, link, false);
	link->ops->destroy(link);
	actor_unref(&handshake->actor);
}

void handshake_give_up(struct handshake *handshake, roi_status status, const char *cause)
{
	struct link_failure *failure = handshake->link->failure;

	failure->status = status;
	snprintf(failure->cause, sizeof failure->cause, "%s", cause);
	report_failure(handshake);
}

static void await(struct handshake *handshake)
{
	const struct link *link = handshake->link;
	int error = actor_watch(&handshake->actor, link->fd, link->events);
	char cause[CAUSE_SIZE];

	if (error) {
		handshake_give_up(handshake, status_from_errno(error), strerror(error));
	} else if (handshake->waits_for_program && address_port(&link->local)) {
		actor_wake_by(&handshake->actor, link->deadline);
	} else if (clock_now() < handshake->deadline) {
		actor_wake_by(&handshake->actor, earlier_deadline(handshake->deadline, link->deadline));
	} else if (handshake->is_put_off) {
		/* A caller that is just closed on would try again as plain iWARP. */
		handshake_reject(handshake, NULL, 0);
	} else {
		snprintf(cause, sizeof cause, "%s did not %s within %u ms",
			 address_text(&link->peer).text,
			 address_port(&link->local) ? "finish start-up" : "answer",
			 handshake->timeout_ms);
		handshake_give_up(handshake, ROI_TIMEOUT, cause);
	}
}

static void step(struct handshake *handshake)
{
	handshake->link->owner = &handshake->actor;
	switch (handshake->link->ops->handshake(&handshake->link)) {
	case LINK_STEP_READY:
		if (handshake->offer)
			tap_link(handshake->link, handshake->offer, handshake->dialled);
		handshake->ops->ready(handshake->owner, handshake, end(handshake));
		actor_unref(&handshake->actor);
		return;
	case LINK_STEP_FAILED:
		report_failure(handshake);
		return;
	case LINK_STEP_REQUESTED:
		if (handshake->lobby)
			handshake->lobby->hear(handshake->lobby, handshake);
		break;
	case LINK_STEP_PENDING:
		break;
	}
	if (handshake->link)
		await(handshake);
}

void handshake_hurry(struct handshake *handshake)
{
	actor_ref(&handshake->actor);
	step(handshake);
	actor_unref(&handshake->actor);
}

static void handshake_run(struct actor *actor, uint32_t events)
{
	struct handshake *handshake = CONTAINER_OF(actor, struct handshake, actor);

	(void)events;
	control_lock();
	if (handshake->link)
		step(handshake);
	control_unlock();
}

static void handshake_free(struct actor *actor)
{
	struct handshake *handshake = CONTAINER_OF(actor, struct handshake, actor);

	free(handshake->offer);
	free(handshake);
}

static void keep_for_capture(struct handshake *handshake, const struct link_offer *offer)
{
	if (pcap_is_on() && (handshake->offer = malloc(sizeof *offer)))
		*handshake->offer = *offer;
}

void handshake_set_timeout(struct handshake *handshake, uint32_t timeout_ms)
{
	handshake->timeout_ms = timeout_ms;
	handshake->deadline = clock_now() + timeout_ms * MILLISECOND;
}

/* Takes over the link. */
static struct handshake *handshake_create(struct link *link, uint32_t timeout_ms)
{
	static const struct actor_ops ops = {.run = handshake_run, .free = handshake_free};
	struct handshake *handshake = calloc(1, sizeof *handshake);

	if (!handshake) {
		link->ops->destroy(link);
		return NULL;
	}
	actor_init(&handshake->actor, &ops, control_loop());
	handshake->link = link;
	link->owner = &handshake->actor;
	handshake_set_timeout(handshake, timeout_ms);
	return handshake;
}

/* With no source address, the routing table picks the interface. */
roi_status handshake_check_interface(const struct dial *dial)
{
	const union address *local = dial->port ? link_port_address(dial->port) : &dial->place.local;
	struct net_route route;

	if (!ports_are_confined() || dial->place.zone || !address_is_wildcard(local) ||
	    address_is_wildcard(&dial->peer) || port_is_local(&dial->peer) ||
	    route_find(0, &dial->peer, 0, &route) || port_allows(&route.source))
		return ROI_OK;
	return fail(ROI_ADDRESS_NOT_LOCAL,
		    "the interface or nics setting excludes %s, where the route starts",
		    address_text(&route.source).text);
}

roi_status handshake_dial(const struct dial *dial, const struct handshake_ops *ops, void *owner,
			  struct handshake **handshake)
{
	struct link_place place = dial->place;
	struct link *link;
	roi_status status = injecting ? inject_dial(dial->nic) : ROI_OK;

	if (status || (status = handshake_check_interface(dial))) {
		link_port_close(dial->port);
		return status;
	}
	if (!place.zone)
		place.interface_index = port_binding(
			dial->port ? link_port_address(dial->port) : &place.local, &dial->peer);
	if (dial->peer.any.sa_family == AF_UNSPEC)
		status = link_open_loop(&link);
	else if (trunks_are_used() && !place.plain_ddp)
		status = channel_dial(&place, &dial->peer, &dial->offer, dial->patience_ns, &link);
	else
		status = link_dial(&place, dial->port, &dial->peer, &dial->offer, dial->patience_ns,
				   &link);
	if (status)
		return status;
	*handshake = handshake_create(link, dial->timeout_ms ? dial->timeout_ms
							     : settings()->connect_timeout_ms);
	if (!*handshake)
		return fail(ROI_NO_RESOURCES, "no memory for a connection");
	(*handshake)->ops = ops;
	(*handshake)->owner = owner;
	(*handshake)->dialled = true;
	(*handshake)->waits_for_program = dial->waits_for_program;
	keep_for_capture(*handshake, &dial->offer);
	if (dial->can_wait)
		actor_wake_by(&(*handshake)->actor,
			      (clock_now() / GATHERING_TIME + 1) * GATHERING_TIME);
	else
		actor_kick(&(*handshake)->actor);
	return ROI_OK;
}

struct handshake *handshake_admit(struct link *link, struct lobby *lobby)
{
	struct handshake *handshake = handshake_create(link, settings()->handshake_timeout_ms);

	if (!handshake)
		return NULL;
	handshake->lobby = lobby;
	list_append(&lobby->callers, &handshake->node);
	lobby->count++;
	if (!link->ops->establish)
		actor_kick(&handshake->actor);
	return handshake;
}

void handshake_claim(struct handshake *handshake, const struct handshake_ops *ops, void *owner)
{
	leave_lobby(handshake);
	handshake->is_put_off = false;
	handshake->ops = ops;
	handshake->owner = owner;
	handshake_set_timeout(handshake, settings()->connect_timeout_ms);
}

void handshake_put_off(struct handshake *handshake)
{
	if (!handshake->is_put_off)
		handshake_set_timeout(handshake, settings()->connect_timeout_ms);
	handshake->is_put_off = true;
}

void handshake_accept(struct handshake *handshake, const struct link_offer *offer)
{
	keep_for_capture(handshake, offer);
	handshake->link->ops->answer(handshake->link, offer, true);
	handshake_set_timeout(handshake, settings()->connect_timeout_ms);
	actor_kick(&handshake->actor);
}
