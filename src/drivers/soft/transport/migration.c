#include "drivers/soft/transport/migration.h"

#include "base/gid.h"
#include "base/settings.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/queues/failure.h"
#include "stream/tls.h"

#include <string.h>

bool migration_has_alternate(const struct qp *qp)
{
	return qp->params.alternate && !gid_is_zero(&qp->params.alternate->route.gid);
}

static bool is_listed(const struct paths *terms, const roi_gid *gid)
{
	for (size_t i = 0; i < terms->address_count; i++)
		if (memcmp(terms->addresses[i], gid, sizeof *gid) == 0)
			return true;
	return false;
}

static void list_addresses(struct paths *terms, const struct nic *nic, sa_family_t family)
{
	union address address;

	for (uint32_t index = 0; index < PORT_GIDS && terms->address_count < MAX_PATHS; index++) {
		if (!port_source(nic, index, &address, NULL) || address.any.sa_family != family ||
		    address_is_loopback(&address) || address_is_link_local(&address))
			continue;

		roi_gid gid = address_gid(&address);

		if (!is_listed(terms, &gid))
			memcpy(terms->addresses[terms->address_count++], &gid, sizeof gid);
	}
}

/* Otherwise it would show only in an outage. Every connection would say the same. */
static void warn_of_uncertified(const struct paths *terms)
{
	static atomic_bool warned;

	if (*settings()->tls_names || atomic_exchange(&warned, true))
		return;
	for (size_t i = 0; i < terms->address_count; i++) {
		roi_gid gid;

		memcpy(&gid, terms->addresses[i], sizeof gid);

		union address address = address_from_gid(&gid, 0);

		if (!tls_covers(&address))
			log_warn("failover cannot use %s, which tls-cert does not hold "
				 "(see tls-names and interface)",
				 address_text(&address).text);
	}
}

/* A connection may move to any device's interface. IPv4 addresses come first, so that each interface
 * has a place before any has two. */
static void offer_at(uint32_t number, struct link_offer *offer)
{
	offer->paths.port = qpn_listener_port(number);
	EACH_NIC(nic)
		list_addresses(&offer->paths, nic, AF_INET);
	EACH_NIC(nic)
		list_addresses(&offer->paths, nic, AF_INET6);
	warn_of_uncertified(&offer->paths);
}

void migration_choose_lane(const struct qp *qp, struct link_place *place)
{
	place->affinity = qp_home(qp) ? qp_home(qp)->affinity : 0;
	place->wants_own_lane = migration_has_alternate(qp);
}

void migration_offer(const struct qp *qp, struct link_offer *offer)
{
	if (settings()->failover || (qp->attr.flags & ROI_QP_FAILOVER) || migration_has_alternate(qp))
		offer_at(qp->number, offer);
}

void migration_offer_for_datagrams(uint32_t number, struct link_offer *offer)
{
	if (settings()->failover)
		offer_at(number, offer);
}

static struct link_steering alternate_of(const struct qp *qp)
{
	struct link_steering steering = {0};

	if (migration_has_alternate(qp)) {
		const roi_route *route = &qp->params.alternate->route;

		steering.peer = address_from_gid(&route->gid, 0);
		if (!port_source(qp->nic, route->source_gid_index, &steering.local, NULL) ||
		    steering.local.any.sa_family != steering.peer.any.sa_family)
			steering.local = (union address){0};
	}
	return steering;
}

static void steer(struct qp *qp, const char *leave_because)
{
	struct link_steering steering = alternate_of(qp);
	struct migration *migration = qp->params.alternate;
	struct link *link = qp->progress.link;

	migration->peer = address_gid(&link->peer);
	migration->is_forced = leave_because != NULL;
	steering.leave_because = leave_because;
	link->ops->steer(link, &steering);
}

void migration_arm(struct qp *qp)
{
	const struct link *link = qp->progress.link;

	if (link && qp->params.alternate && qp->params.alternate->is_untold) {
		qp->params.alternate->is_untold = false;
		roi_driver_event(qp->handle, ROI_QP_MIGRATED_EVENT, ROI_OK);
	}
	if (!link || !migration_has_alternate(qp) || qp->params.migration == ROI_MIGRATED)
		return;
	/* A channel that was opened ahead knows nothing of the alternate, so the first request opens
	 * another. */
	if (qp->connection.is_ahead && !qp->out.sequence && !qp->out.offset && !qp->in.executed &&
	    !link->in_memory) {
		qp_lose_link(qp, ROI_OK, "an alternate path has been loaded");
	} else if (link->has_failover) {
		steer(qp, NULL);
		qp->params.migration = ROI_MIGRATION_ARMED;
	} else if (!link->in_memory) {
		log_warn("queue pair %#x cannot arm its alternate path: both ends must load one before "
			 "they connect, or have failover on",
			 qp->number);
		qp->params.migration = ROI_MIGRATED;
		roi_driver_event(qp->handle, ROI_QP_MIGRATION_FAILED_EVENT, ROI_NOT_SUPPORTED);
	}
}

void migration_change(struct qp *qp, roi_migration before)
{
	if (qp->params.migration != ROI_MIGRATED) {
		qp->params.migration = ROI_MIGRATION_REARM;
		migration_arm(qp);
	} else if (before == ROI_MIGRATION_ARMED && qp->progress.link &&
		   qp->progress.link->has_failover) {
		qp->params.migration = before;
		steer(qp, "the program asked to migrate");
	}
}

static void take_alternate(struct qp *qp)
{
	qp->params.route = qp->params.alternate->route;
	qp->params.alternate->route = (roi_route){0};
	qp->params.migration = ROI_MIGRATED;
}

void migration_fall_back(struct qp *qp)
{
	take_alternate(qp);
	qp->params.alternate->is_untold = true;
}

/* This end's address counts only if nothing else sets the alternate apart, since a peer that dials may
 * pick any. */
static bool is_on_alternate(const struct qp *qp)
{
	const struct link *link = qp->progress.link;
	struct link_steering alternate = alternate_of(qp);
	union address old_peer = address_from_gid(&qp->params.alternate->peer, 0);

	return address_same_host(&link->peer, &alternate.peer) &&
	       (!address_same_host(&alternate.peer, &old_peer) || !alternate.local.any.sa_family ||
		address_same_host(&link->local, &alternate.local));
}

/* The link has gone back to its path, or on to a third, so the alternate is still to be used. */
static void stay_armed(struct qp *qp)
{
	if (qp->params.alternate->is_forced) {
		log_warn("queue pair %#x could not migrate to its alternate path, and goes on with %s",
			 qp->number, address_text(&qp->progress.link->peer).text);
		roi_driver_event(qp->handle, ROI_QP_MIGRATION_FAILED_EVENT, ROI_UNREACHABLE);
	}
	steer(qp, NULL);
}

void migration_notice(struct qp *qp)
{
	const struct link *link = qp->progress.link;

	if (!link || link->migrations == qp->out.migrations)
		return;
	qp->counters.migrations += link->migrations - qp->out.migrations;
	qp->out.migrations = link->migrations;

	bool armed = qp->params.migration == ROI_MIGRATION_ARMED;

	if (armed && !is_on_alternate(qp)) {
		stay_armed(qp);
		return;
	}
	if (armed)
		take_alternate(qp);
	/* A program that knows nothing of failover may take any event for an error. */
	if (armed || (qp->attr.flags & ROI_QP_FAILOVER))
		roi_driver_event(qp->handle, ROI_QP_MIGRATED_EVENT, ROI_OK);
}
