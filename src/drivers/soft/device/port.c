#include "drivers/soft/device/port.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/netlink.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* Programs written for RoCE expect the main address at any of the first four indexes. */
enum { MAIN_GIDS = 4 };

/* A reading that failed is made again after this, and a doubtful one after this much quiet. */
#define REREAD_PAUSE SECOND

struct port_state {
	struct network network;
	struct net_address gids[PORT_GIDS];
	bool active;
};

static struct {
	const roi_driver *driver;
	void (*on_change)(void);
	uint64_t guid;
	bool held_down;
	/* Changing `state` takes both locks, and reading it either. */
	pthread_mutex_t refresh_lock;
	struct lock lock;
	struct port_state state;
	struct actor follower;
	int watch_fd;
	bool has_lost_changes;
	uint64_t quiet_at;
} port;

static bool is_set(const struct net_address *entry)
{
	return entry->address.any.sa_family != AF_UNSPEC;
}

static bool same_entry(const struct net_address *a, const struct net_address *b)
{
	return is_set(a) && is_set(b) && a->interface_index == b->interface_index &&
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
static const struct net_interface *chosen_interface(const struct network *network,
						    const struct net_address *entry)
{
	const struct net_interface *interface = network_interface(network, entry->interface_index);

	return interface && interface_is_listed(interface, settings()->interface) ? interface : NULL;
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

static struct net_address main_address(const struct network *network)
{
	struct net_route route = default_route();
	struct net_address best = {0};
	unsigned best_merit = 0;

	for (size_t i = 0; i < network->address_count; i++) {
		const struct net_address *entry = &network->addresses[i];
		const struct net_interface *interface = chosen_interface(network, entry);

		if (interface && merit(entry, interface, &route) > best_merit) {
			best = *entry;
			best_merit = merit(entry, interface, &route);
		}
	}
	return best;
}

static bool add_gid(struct port_state *state, const struct net_address *entry)
{
	for (size_t i = MAIN_GIDS; i < PORT_GIDS; i++) {
		if (!is_set(&state->gids[i])) {
			state->gids[i] = *entry;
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
	if (!is_set(entry))
		return REACH_NOWHERE;
	if (address_is_loopback(&entry->address))
		return REACH_HOST;
	return address_is_link_local(&entry->address) ? REACH_LINK : REACH_BEYOND;
}

/* A program that picks a GID for itself could give loopback to another host. So it is listed only when
 * there is nothing else, or when the interface setting names it. */
static bool belongs(const struct port_state *state, const struct net_address *entry)
{
	return chosen_interface(&state->network, entry) &&
	       (!address_is_loopback(&entry->address) || *settings()->interface ||
		address_is_loopback(&state->gids[0].address));
}

static bool remains(const struct network *network, const struct net_address *entry)
{
	return is_set(entry) && is_among(entry, network->addresses, network->address_count) &&
	       chosen_interface(network, entry);
}

/* The main address stays until it goes, or until one comes that reaches further. */
static struct net_address next_main_address(const struct network *network,
					    const struct net_address *before)
{
	enum reach kept = remains(network, before) ? reach(before) : REACH_NOWHERE;

	/* Choosing reads all the routes. */
	if (kept == REACH_BEYOND)
		return *before;

	struct net_address best = main_address(network);

	return kept && kept >= reach(&best) ? *before : best;
}

/* Other addresses that remain keep their indexes. */
static void assign_gids(struct port_state *next, const struct port_state *before)
{
	const struct network *network = &next->network;
	struct net_address first = next_main_address(network, &before->gids[0]);

	for (size_t i = 0; i < PORT_GIDS; i++)
		if (i < MAIN_GIDS)
			next->gids[i] = first;
		else if (remains(network, &before->gids[i]) && belongs(next, &before->gids[i]))
			next->gids[i] = before->gids[i];
	for (size_t i = 0; i < network->address_count; i++)
		if (belongs(next, &network->addresses[i]) &&
		    !is_among(&network->addresses[i], next->gids, PORT_GIDS) &&
		    !add_gid(next, &network->addresses[i]))
			break;
}

static bool any_running(const struct network *network)
{
	for (size_t i = 0; i < network->interface_count; i++)
		if (network->interfaces[i].running &&
		    interface_is_listed(&network->interfaces[i], settings()->interface))
			return true;
	return false;
}

static bool gids_differ(const struct port_state *a, const struct port_state *b)
{
	for (size_t i = 0; i < PORT_GIDS; i++)
		if ((is_set(&a->gids[i]) || is_set(&b->gids[i])) &&
		    !same_entry(&a->gids[i], &b->gids[i]))
			return true;
	return false;
}

void port_raise(roi_event_code code)
{
	roi_driver_device_event(port.driver, SOFT_DEVICE_NAME, code, 0);
}

/* Takes over `network`, under `refresh_lock`. Events follow the new state, so that handlers see it. */
static void publish(const struct network *network)
{
	struct port_state next = {.network = *network};

	assign_gids(&next, &port.state);
	next.active = !port.held_down && any_running(&next.network);

	struct network old_network = port.state.network;
	bool gids_changed = gids_differ(&next, &port.state);
	bool was_active = port.state.active;

	lock_take(&port.lock);
	port.state = next;
	lock_release(&port.lock);
	network_free(&old_network);
	if (gids_changed)
		roi_driver_device_event(port.driver, SOFT_DEVICE_NAME, ROI_PORT_CHANGE_EVENT,
					ROI_PORT_CHANGE_SGID);
	if (next.active != was_active)
		port_raise(next.active ? ROI_PORT_UP_EVENT : ROI_PORT_DOWN_EVENT);
}

static int refresh(void)
{
	struct network network;
	int error = network_read(0, &network);

	if (!error)
		publish(&network);
	return error;
}

void port_force_down(bool down)
{
	pthread_mutex_lock(&port.refresh_lock);
	port.held_down = down;
	refresh();
	pthread_mutex_unlock(&port.refresh_lock);
}

static roi_status check_interface_setting(const struct network *network)
{
	for (const char *list = settings()->interface; *list; list += *list == ',') {
		size_t length = strcspn(list, ","), i = 0;
		char name[ROI_NAME_SIZE], known[CAUSE_SIZE / 2] = "";

		snprintf(name, sizeof(name), "%.*s", (int)length, list);
		for (; i < network->interface_count && strcmp(network->interfaces[i].name, name) != 0;
		     i++)
			snprintf(known + strlen(known), sizeof(known) - strlen(known), " %s",
				 network->interfaces[i].name);
		if (i == network->interface_count)
			return fail(ROI_BAD_SETTING,
				    "ROI_INTERFACE: there is no interface \"%s\"; there are:%s", name,
				    known);
		list += length;
	}
	return ROI_OK;
}

/* A locally administered EUI-64, from the main address and its interface. */
static uint64_t make_guid(const struct port_state *state)
{
	const struct net_interface *interface =
		network_interface(&state->network, state->gids[0].interface_index);
	roi_gid gid = is_set(&state->gids[0]) ? address_gid(&state->gids[0].address) : (roi_gid){0};
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	for (size_t i = 0; i < sizeof(gid.raw); i++) {
		uint8_t mac = interface ? interface->mac[i % sizeof(interface->mac)] : 0;

		hash = (hash ^ gid.raw[i] ^ ((uint64_t)mac << 8)) * UINT64_C(0x100000001b3);
	}
	return UINT64_C(0x02) << 56 | hash >> 8;
}

roi_status port_start(const roi_driver *driver, void (*on_change)(void))
{
	memset(&port, 0, sizeof(port));
	pthread_mutex_init(&port.refresh_lock, NULL);
	port.driver = driver;
	port.on_change = on_change;
	port.watch_fd = -1;

	int error = refresh();
	if (error)
		return fail_errno(error, "cannot read the network interfaces");
	port.guid = make_guid(&port.state);

	roi_status status = check_interface_setting(&port.state.network);
	if (status)
		network_free(&port.state.network);
	return status;
}

/* On a copy, since the data path reads the state meanwhile. */
static int apply_changes(void)
{
	struct network network;
	int error = network_copy(&network, &port.state.network);

	if (error || (error = network_follow(port.watch_fd, &network)))
		network_free(&network);
	else
		publish(&network);
	return error;
}

static void catch_up(bool has_news)
{
	if (has_news)
		port.quiet_at = clock_now() + REREAD_PAUSE;
	if (has_news && !port.has_lost_changes)
		port.has_lost_changes = apply_changes() != 0;
	if (!port.has_lost_changes && !(port.state.network.is_doubtful && clock_now() >= port.quiet_at))
		return;
	network_watch_clear(port.watch_fd);

	int error = refresh();

	if (error)
		log_warn("cannot read the network interfaces: %s", strerror(error));
	port.has_lost_changes = error != 0;
	port.quiet_at = clock_now() + REREAD_PAUSE;
}

static void follow(struct actor *actor, uint32_t events)
{
	pthread_mutex_lock(&port.refresh_lock);
	catch_up(events != 0);
	if (port.has_lost_changes || port.state.network.is_doubtful)
		actor_wake_by(actor, port.quiet_at);
	pthread_mutex_unlock(&port.refresh_lock);
	port.on_change();
}

static roi_status start_following(void)
{
	/* It keeps its first reference, so it is never freed. */
	static const struct actor_ops follower_ops = {.run = follow};
	int fd = network_watch();
	/* Something may have changed before the watch began. */
	int error = fd < 0 ? errno : refresh();
	if (!error) {
		actor_init(&port.follower, &follower_ops, control_loop());
		error = actor_watch(&port.follower, fd, EPOLLIN);
	}
	if (error) {
		fd_close(fd);
		return fail_errno(error, "cannot follow the network interfaces");
	}
	port.watch_fd = fd;
	if (port.state.network.is_doubtful)
		actor_wake_by(&port.follower, clock_now() + REREAD_PAUSE);
	return ROI_OK;
}

roi_status port_follow(void)
{
	control_lock();
	roi_status status = control_need_loop();
	control_unlock();

	pthread_mutex_lock(&port.refresh_lock);
	if (!status && port.watch_fd < 0)
		status = start_following();
	pthread_mutex_unlock(&port.refresh_lock);
	return status;
}

roi_status port_query(roi_device *device, roi_port_attr *attr)
{
	(void)device;
	lock_take(&port.lock);
	attr->active = port.state.active;
	lock_release(&port.lock);
	attr->mtu = PORT_MTU;
	attr->gids = PORT_GIDS;
	attr->pkeys = partitions_length();
	return ROI_OK;
}

/* Gives the entry at a valid index, and names its interface. */
static struct net_address read_gid(uint32_t index, char name[ROI_NAME_SIZE])
{
	lock_take(&port.lock);
	struct net_address entry = port.state.gids[index];
	const struct net_interface *interface =
		network_interface(&port.state.network, entry.interface_index);
	if (interface)
		memcpy(name, interface->name, sizeof(interface->name));
	lock_release(&port.lock);
	return entry;
}

roi_status port_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry)
{
	(void)device;
	if (index >= PORT_GIDS)
		return fail(ROI_INVALID, "GID index %u is past the table of %d", index, PORT_GIDS);

	struct net_address found = read_gid(index, entry->interface);
	if (!is_set(&found))
		return fail(ROI_NOT_FOUND, "GID index %u is empty", index);
	entry->gid = address_gid(&found.address);
	entry->interface_index = found.interface_index;
	return ROI_OK;
}

void port_describe(roi_device_attr *attr)
{
	read_gid(0, attr->interface);
	attr->guid = port.guid;
}

bool port_source(uint32_t gid_index, union address *address, uint32_t *interface_index)
{
	if (gid_index >= PORT_GIDS)
		return false;
	lock_take(&port.lock);
	struct net_address entry = port.state.gids[gid_index];
	lock_release(&port.lock);
	*address = entry.address;
	if (interface_index)
		*interface_index = entry.interface_index;
	return is_set(&entry);
}

static bool has_address(const union address *address, bool on_chosen_interface)
{
	const struct network *network = &port.state.network;
	bool found = false;

	lock_take(&port.lock);
	for (size_t i = 0; i < network->address_count && !found; i++) {
		const struct net_address *entry = &network->addresses[i];

		/* All of 127/8 is local, though only one address is listed. */
		found = (address_same_host(address, &entry->address) ||
			 (address_is_loopback(address) && address_is_loopback(&entry->address))) &&
			(!on_chosen_interface || chosen_interface(network, entry));
	}
	lock_release(&port.lock);
	return found;
}

bool port_is_local(const union address *address)
{
	return address_is_loopback(address) || has_address(address, false);
}

bool port_is_running(const union address *address)
{
	const struct network *network = &port.state.network;
	bool running = address_is_loopback(address);

	lock_take(&port.lock);
	for (size_t i = 0; i < network->address_count && !running; i++) {
		const struct net_address *entry = &network->addresses[i];
		const struct net_interface *interface =
			network_interface(network, entry->interface_index);

		running =
			address_same_host(address, &entry->address) && interface && interface->running;
	}
	lock_release(&port.lock);
	return running;
}

bool port_allows(const union address *address)
{
	return !*settings()->interface || address_is_wildcard(address) || has_address(address, true);
}
