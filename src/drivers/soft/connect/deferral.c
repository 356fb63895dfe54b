#include "drivers/soft/connect/deferral.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/trunk/trunk.h"

#include <stdlib.h>

/* Those that have dialled or listened while the policy was awaited. */
static struct list callers, listeners;

void deferrals_start(void)
{
	list_init(&callers);
	list_init(&listeners);
}

static struct connection *connection_of(struct list *node)
{
	return CONTAINER_OF(node, struct connection, in_deferrals);
}

static bool takes_calls_for(const struct connection *listener, const union address *address)
{
	union address bound;

	if (connection_address_in(&bound, (const struct sockaddr *)&listener->info.local) ||
	    address_port(&bound) != address_port(address))
		return false;
	if (!address_is_wildcard(&bound))
		return address_same_host(&bound, address);
	if (bound.any.sa_family != address->any.sa_family &&
	    (bound.any.sa_family == AF_INET || (listener->attr.flags & ROI_CONNECTION_V6_ONLY)))
		return false;
	return address_is_loopback(address) || address_is_wildcard(address) ||
	       (!listener->attr.zone && port_is_local(address));
}

static bool stays_in_process(const struct dial *dial)
{
	LIST_EACH(node, &listeners)
		if (connection_of(node)->attr.zone == dial->place.zone &&
		    takes_calls_for(connection_of(node), &dial->peer))
			return true;
	return false;
}

static void give_up(struct connection *connection)
{
	log_error("cannot connect to %s: " POLICY_IS_OVERDUE,
		  address_text(&connection->deferred->peer).text);
	deferral_leave(connection);
	connection_fail(connection, ROI_TIMEOUT, POLICY_IS_OVERDUE);
}

void deferral_on_timer(struct connection *connection)
{
	struct dial *dial = connection->deferred;
	uint64_t now = clock_now();

	if (now >= connection->deferred_until) {
		give_up(connection);
	} else if (partitions_are_awaited() && !stays_in_process(dial)) {
		actor_wake_by(&connection->actor, connection->deferred_until);
	} else {
		connection->deferred = NULL;
		dial->timeout_ms = (uint32_t)MAX((connection->deferred_until - now) / MILLISECOND, 1U);
		connection_launch(connection, dial);
		free(dial);
	}
}

void deferral_add_dial(struct connection *connection, const struct dial *dial)
{
	uint32_t timeout_ms = dial->timeout_ms ? dial->timeout_ms : settings()->connect_timeout_ms;

	connection->deferred = malloc(sizeof *dial);
	if (!connection->deferred) {
		link_port_close(dial->port);
		connection_fail(connection, ROI_NO_RESOURCES, "no memory for a connection");
		return;
	}
	*connection->deferred = *dial;
	connection->deferred_until = clock_now() + timeout_ms * MILLISECOND;
	list_append(&callers, &connection->in_deferrals);
	deferral_on_timer(connection);
}

static void attend_to_callers(void)
{
	LIST_EACH(node, &callers)
		if (connection_of(node)->deferred)
			deferral_on_timer(connection_of(node));
}

void deferral_add_listener(struct connection *listener)
{
	if (!list_is_linked(&listener->in_deferrals))
		list_append(&listeners, &listener->in_deferrals);
	attend_to_callers();
}

bool deferral_is_own_call(const struct link *link)
{
	if (channel_is_from_self(link))
		return true;
	LIST_EACH(node, &callers) {
		const struct handshake *call = connection_of(node)->handshake;

		if (call && !link->ops->establish && address_equal(&call->link->local, &link->peer) &&
		    address_port(&call->link->peer) == address_port(&link->local))
			return true;
	}
	return false;
}

void deferral_leave(struct connection *connection)
{
	list_remove(&connection->in_deferrals);
	if (connection->deferred)
		link_port_close(connection->deferred->port);
	free(connection->deferred);
	connection->deferred = NULL;
}

void deferrals_release(void)
{
	attend_to_callers();
	LIST_EACH(node, &listeners)
		acceptor_wake(connection_of(node)->acceptor);
}
