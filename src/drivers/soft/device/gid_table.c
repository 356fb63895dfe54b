#include "drivers/soft/device/gid_table.h"

#include "base/gid.h"
#include "base/log.h"

/* Programs written for RoCE expect the main address at any of the first four indexes. */
enum { MAIN_GIDS = 4 };

/* What a port chooses from. */
struct choice {
	const struct network *network;
	const char *interfaces;
};

static bool same_entry(const struct net_address *a, const struct net_address *b)
{
	return gid_entry_is_set(a) && gid_entry_is_set(b) && a->interface_index == b->interface_index &&
	       address_same_host(&a->address, &b->address);
}

static bool is_among(const struct net_address *entry, const struct net_address *all, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (same_entry(entry, &all[i]))
			return true;
	return false;
}

/* The address's interface, if the device lives on it. */
static const struct net_interface *chosen_interface(const struct choice *choice,
						    const struct net_address *entry)
{
	const struct net_interface *interface =
		network_interface(choice->network, entry->interface_index);

	return interface && interface_is_listed(interface, choice->interfaces) ? interface : NULL;
}

static struct net_route default_route(void)
{
	struct net_route route, to_gateway;

	if (route_find_default(AF_INET, &route) && route_find_default(AF_INET6, &route))
		return (struct net_route){0};
	if (!route.source.any.sa_family && route.gateway.any.sa_family == AF_INET &&
	    route_find(0, &route.gateway, 0, &to_gateway) == 0)
		route.source = to_gateway.source;
	return route;
}

/* How well an address would serve as the main one. */
static unsigned merit(const struct net_address *entry, const struct net_interface *interface,
		      const struct net_route *route)
{
	if (address_is_loopback(&entry->address))
		return 2;
	if (address_is_link_local(&entry->address))
		return interface->running ? 3 : 1;
	if (!interface->running)
		return 4;
	if (route->source.any.sa_family && address_same_host(&entry->address, &route->source))
		return 7;
	return entry->interface_index == route->interface_index ? 6 : 5;
}

static struct net_address main_address(const struct choice *choice)
{
	const struct network *network = choice->network;
	struct net_route route = default_route();
	struct net_address best = {0};
	unsigned best_merit = 0;

	for (size_t i = 0; i < network->address_count; i++) {
		const struct net_address *entry = &network->addresses[i];
		const struct net_interface *interface = chosen_interface(choice, entry);

		if (interface && merit(entry, interface, &route) > best_merit) {
			best = *entry;
			best_merit = merit(entry, interface, &route);
		}
	}
	return best;
}

static bool add_gid(struct gid_table *table, const struct net_address *entry)
{
	for (size_t i = MAIN_GIDS; i < PORT_GIDS; i++) {
		if (!gid_entry_is_set(&table->entries[i])) {
			table->entries[i] = *entry;
			return true;
		}
	}
	log_info("the table of %d GIDs has no room for %s", PORT_GIDS,
		 address_text(&entry->address).text);
	return false;
}

enum reach { REACH_NOWHERE, REACH_HOST, REACH_LINK, REACH_BEYOND };

static enum reach reach(const struct net_address *entry)
{
	if (!gid_entry_is_set(entry))
		return REACH_NOWHERE;
	if (address_is_loopback(&entry->address))
		return REACH_HOST;
	return address_is_link_local(&entry->address) ? REACH_LINK : REACH_BEYOND;
}

/* A program that picks a GID for itself could give loopback to another host. So it is listed only when
 * there is nothing else, or when a setting names it. */
static bool belongs(const struct choice *choice, const struct gid_table *table,
		    const struct net_address *entry)
{
	return chosen_interface(choice, entry) &&
	       (!address_is_loopback(&entry->address) || *choice->interfaces ||
		address_is_loopback(&table->entries[0].address));
}

static bool remains(const struct choice *choice, const struct net_address *entry)
{
	const struct network *network = choice->network;

	return gid_entry_is_set(entry) && is_among(entry, network->addresses, network->address_count) &&
	       chosen_interface(choice, entry);
}

/* The main address stays until it goes, or until one comes that reaches further. */
static struct net_address next_main_address(const struct choice *choice,
					    const struct net_address *before)
{
	enum reach kept = remains(choice, before) ? reach(before) : REACH_NOWHERE;

	/* Choosing reads all the routes. */
	if (kept == REACH_BEYOND)
		return *before;

	struct net_address best = main_address(choice);

	return kept && kept >= reach(&best) ? *before : best;
}

void gid_table_assign(struct gid_table *next, const struct gid_table *before,
		      const struct network *network, const char *interfaces)
{
	const struct choice choice = {network, interfaces};
	struct net_address first = next_main_address(&choice, &before->entries[0]);

	for (size_t i = 0; i < PORT_GIDS; i++)
		if (i < MAIN_GIDS)
			next->entries[i] = first;
		else if (remains(&choice, &before->entries[i]) &&
			 belongs(&choice, next, &before->entries[i]))
			next->entries[i] = before->entries[i];
	for (size_t i = 0; i < network->address_count; i++)
		if (belongs(&choice, next, &network->addresses[i]) &&
		    !is_among(&network->addresses[i], next->entries, PORT_GIDS) &&
		    !add_gid(next, &network->addresses[i]))
			break;
}

uint16_t gid_table_lid(const struct gid_table *table)
{
	return gid_entry_is_set(table->entries) ? address_lid(&table->entries[0].address) : 0;
}

bool gid_tables_differ(const struct gid_table *a, const struct gid_table *b)
{
	for (size_t i = 0; i < PORT_GIDS; i++)
		if ((gid_entry_is_set(&a->entries[i]) || gid_entry_is_set(&b->entries[i])) &&
		    !same_entry(&a->entries[i], &b->entries[i]))
			return true;
	return false;
}
