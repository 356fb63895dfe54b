#include "drivers/soft/device/port.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* A reading that failed is made again after this, and a doubtful one after this much quiet. */
#define REREAD_PAUSE SECOND

struct nic nics[MAX_NICS];
unsigned nic_count;

static struct {
	const roi_driver *driver;
	void (*on_change)(void);
	/* Changing `network`, or a device's `gids` or `active`, takes both locks. Reading takes either.
	 */
	pthread_mutex_t refresh_lock;
	struct lock lock;
	struct network network;
	struct gid_table next_gids; /* too much for the caller's stack */
	struct actor follower;
	int watch_fd;
	bool cannot_follow;
	bool has_lost_changes;
	uint64_t quiet_at;
} host;

static const char *interfaces_of(const struct nic *nic)
{
	return nic_has_own_interface(nic) ? nic->spec.interface : settings()->interface;
}

static bool any_running(const struct nic *nic)
{
	for (size_t i = 0; i < host.network.interface_count; i++)
		if (host.network.interfaces[i].running &&
		    interface_is_listed(&host.network.interfaces[i], interfaces_of(nic)))
			return true;
	return false;
}

void port_raise(const struct nic *nic, roi_event_code code)
{
	roi_driver_device_event(host.driver, nic->spec.name, code, 0);
}

static uint32_t changes_between(const struct gid_table *a, const struct gid_table *b)
{
	if (!gid_tables_differ(a, b))
		return 0;
	return settings()->profile == PROFILE_IB && gid_table_lid(a) != gid_table_lid(b)
		       ? ROI_PORT_CHANGE_SGID | ROI_PORT_CHANGE_LID
		       : ROI_PORT_CHANGE_SGID;
}

/* Events follow the new state, so that handlers see it. */
static void update(struct nic *nic)
{
	memset(&host.next_gids, 0, sizeof host.next_gids);
	gid_table_assign(&host.next_gids, &nic->gids, &host.network, interfaces_of(nic));

	uint32_t changes = changes_between(&host.next_gids, &nic->gids);
	bool was_active = nic->active, active = !nic->held_down && any_running(nic);

	lock_take(&host.lock);
	nic->gids = host.next_gids;
	nic->active = active;
	lock_release(&host.lock);
	if (changes)
		roi_driver_device_event(host.driver, nic->spec.name, ROI_PORT_CHANGE_EVENT, changes);
	if (active != was_active)
		port_raise(nic, active ? ROI_PORT_UP_EVENT : ROI_PORT_DOWN_EVENT);
}

/* Takes over `network`, under `refresh_lock`. */
static void publish(const struct network *network)
{
	struct network old = host.network;

	lock_take(&host.lock);
	host.network = *network;
	lock_release(&host.lock);
	network_free(&old);
	EACH_NIC(nic)
		update(nic);
}

static int refresh(void)
{
	struct network network;
	int error = network_read(0, &network);

	if (!error)
		publish(&network);
	return error;
}

void port_force_down(struct nic *nic, bool down)
{
	pthread_mutex_lock(&host.refresh_lock);
	nic->held_down = down;
	update(nic);
	pthread_mutex_unlock(&host.refresh_lock);
}

static roi_status check_interfaces(const char *variable, const char *list)
{
	const struct network *network = &host.network;

	for (; *list; list += *list == ',') {
		size_t length = strcspn(list, ","), i = 0;
		char name[ROI_NAME_SIZE], known[CAUSE_SIZE / 2] = "";

		snprintf(name, sizeof(name), "%.*s", (int)length, list);
		for (; i < network->interface_count && strcmp(network->interfaces[i].name, name) != 0;
		     i++)
			snprintf(known + strlen(known), sizeof(known) - strlen(known), " %s",
				 network->interfaces[i].name);
		if (i == network->interface_count)
			return fail(ROI_BAD_SETTING, "%s: there is no interface \"%s\"; there are:%s",
				    variable, name, known);
		list += length;
	}
	return ROI_OK;
}

static uint64_t add_to_hash(uint64_t hash, const void *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001b3);
	return hash;
}

/* A locally administered EUI-64, from the name, the main address and the interface. */
static uint64_t make_guid(const struct nic *nic)
{
	const struct net_address *main = &nic->gids.entries[0];
	roi_gid gid = gid_entry_is_set(main) ? address_gid(&main->address) : (roi_gid){0};
	uint64_t hash =
		add_to_hash(UINT64_C(0xcbf29ce484222325), nic->spec.name, strlen(nic->spec.name));

	for (size_t i = 0; i < host.network.interface_count; i++) {
		const struct net_interface *interface = &host.network.interfaces[i];

		if (interface->index == main->interface_index ||
		    !strcmp(interface->name, nic->spec.interface))
			hash = add_to_hash(hash, interface->mac, sizeof interface->mac);
	}
	return UINT64_C(0x02) << 56 | (add_to_hash(hash, &gid, sizeof gid) & UINT64_MAX >> 8);
}

roi_status ports_start(const roi_driver *driver, void (*on_change)(void))
{
	struct nic_spec spec;

	memset(&host, 0, sizeof(host));
	pthread_mutex_init(&host.refresh_lock, NULL);
	host.driver = driver;
	host.on_change = on_change;
	host.watch_fd = -1;
	for (nic_count = 0; nics_at(settings()->nics, nic_count, &spec); nic_count++) {
		memset(&nics[nic_count], 0, sizeof *nics);
		nics[nic_count].spec = spec;
	}

	int error = refresh();
	if (error)
		return fail_errno(error, "cannot read the network interfaces");

	roi_status status = check_interfaces("ROI_INTERFACE", settings()->interface);

	EACH_NIC(nic) {
		nic->guid = make_guid(nic);
		if (!status)
			status = check_interfaces("ROI_NICS", nic->spec.interface);
	}
	if (status)
		network_free(&host.network);
	return status;
}

/* On a copy, since the data path reads the state meanwhile. */
static int apply_changes(void)
{
	struct network network;
	int error = network_copy(&network, &host.network);

	if (error || (error = network_follow(host.watch_fd, &network)))
		network_free(&network);
	else
		publish(&network);
	return error;
}

static void catch_up(bool has_news)
{
	if (has_news)
		host.quiet_at = clock_now() + REREAD_PAUSE;
	if (has_news && !host.has_lost_changes)
		host.has_lost_changes = apply_changes() != 0;
	if (!host.has_lost_changes && !(host.network.is_doubtful && clock_now() >= host.quiet_at))
		return;
	network_watch_clear(host.watch_fd);

	int error = refresh();

	if (error)
		log_warn("cannot read the network interfaces: %s", strerror(error));
	host.has_lost_changes = error != 0;
	host.quiet_at = clock_now() + REREAD_PAUSE;
}

static void follow(struct actor *actor, uint32_t events)
{
	pthread_mutex_lock(&host.refresh_lock);
	catch_up(events != 0);
	if (host.has_lost_changes || host.network.is_doubtful)
		actor_wake_by(actor, host.quiet_at);
	pthread_mutex_unlock(&host.refresh_lock);
	host.on_change();
}

static roi_status start_following(void)
{
	/* It keeps its first reference, so it is never freed. */
	static const struct actor_ops follower_ops = {.run = follow};
	int fd = network_watch();

	/* As in a sandbox, where they seldom change. */
	if (fd < 0 && status_from_errno(errno) != ROI_NO_RESOURCES) {
		log_info("changes of address will not be followed: %s", strerror(errno));
		host.cannot_follow = true;
		return ROI_OK;
	}

	/* Something may have changed before the watch began. */
	int error = fd < 0 ? errno : refresh();
	if (!error) {
		actor_init(&host.follower, &follower_ops, control_loop());
		error = actor_watch(&host.follower, fd, EPOLLIN);
	}
	if (error) {
		fd_close(fd);
		return fail_errno(error, "cannot follow the network interfaces");
	}
	host.watch_fd = fd;
	if (host.network.is_doubtful)
		actor_wake_by(&host.follower, clock_now() + REREAD_PAUSE);
	return ROI_OK;
}

roi_status ports_follow(void)
{
	control_lock();
	roi_status status = control_need_loop();
	control_unlock();

	pthread_mutex_lock(&host.refresh_lock);
	if (!status && host.watch_fd < 0 && !host.cannot_follow)
		status = start_following();
	pthread_mutex_unlock(&host.refresh_lock);
	return status;
}

bool port_is_active(const struct nic *nic)
{
	lock_take(&host.lock);
	bool active = nic->active;
	lock_release(&host.lock);
	return active;
}

/* Gives the entry at a valid index, and names its interface. */
static struct net_address read_gid(const struct nic *nic, uint32_t index, char name[ROI_NAME_SIZE])
{
	lock_take(&host.lock);
	struct net_address entry = nic->gids.entries[index];
	const struct net_interface *interface = network_interface(&host.network, entry.interface_index);
	if (interface)
		memcpy(name, interface->name, sizeof(interface->name));
	lock_release(&host.lock);
	return entry;
}

roi_status port_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry)
{
	if (index >= PORT_GIDS)
		return fail(ROI_INVALID, "GID index %u is past the table of %d", index, PORT_GIDS);

	struct net_address found = read_gid(roi_driver_get(device), index, entry->interface);
	if (!gid_entry_is_set(&found))
		return fail(ROI_NOT_FOUND, "GID index %u is empty", index);
	entry->gid = address_gid(&found.address);
	entry->interface_index = found.interface_index;
	return ROI_OK;
}

void port_describe(const struct nic *nic, roi_device_attr *attr)
{
	memcpy(attr->interface, nic->spec.interface, sizeof nic->spec.interface);
	read_gid(nic, 0, attr->interface);
	attr->guid = nic->guid;
}

struct net_address port_main_address(const struct nic *nic)
{
	lock_take(&host.lock);
	struct net_address entry = nic->gids.entries[0];
	lock_release(&host.lock);
	return entry;
}

bool port_source(const struct nic *nic, uint32_t gid_index, union address *address,
		 uint32_t *interface_index)
{
	if (gid_index >= PORT_GIDS)
		return false;
	lock_take(&host.lock);
	struct net_address entry = nic->gids.entries[gid_index];
	lock_release(&host.lock);
	*address = entry.address;
	if (interface_index)
		*interface_index = entry.interface_index;
	return gid_entry_is_set(&entry);
}

/* The address that a route through the device's interface prefers, or else its first of that kind. */
static bool find_source(const struct nic *nic, const union address *peer, union address *source)
{
	struct net_route route;

	if (!route_find(0, peer, port_main_address(nic).interface_index, &route) &&
	    route.source.any.sa_family && port_serves(nic, &route.source)) {
		*source = route.source;
		return true;
	}
	for (uint32_t index = 0; index < PORT_GIDS; index++)
		if (port_source(nic, index, source, NULL) &&
		    source->any.sa_family == peer->any.sa_family &&
		    address_is_link_local(source) == address_is_link_local(peer))
			return true;
	return false;
}

roi_status port_choose_source(const struct nic *nic, const union address *peer, union address *local)
{
	union address source;

	if (!nic || !nic_has_own_interface(nic) || !address_is_wildcard(local) ||
	    address_is_wildcard(peer) || address_is_loopback(peer))
		return ROI_OK;
	if (!find_source(nic, peer, &source))
		return fail(ROI_UNREACHABLE, "%s has no address on %s from which to reach %s",
			    nic->spec.name, nic->spec.interface, address_text(peer).text);
	address_set_port(&source, address_port(local));
	*local = source;
	return ROI_OK;
}

/* The address's entry on one of the listed interfaces, or NULL. With a lock held. */
static const struct net_address *find_address(const union address *address, const char *interfaces)
{
	for (size_t i = 0; i < host.network.address_count; i++) {
		const struct net_address *entry = &host.network.addresses[i];

		/* All of 127/8 is local, though only one address is listed. */
		if (!address_same_host(address, &entry->address) &&
		    !(address_is_loopback(address) && address_is_loopback(&entry->address)))
			continue;

		const struct net_interface *interface =
			network_interface(&host.network, entry->interface_index);

		if (interface && interface_is_listed(interface, interfaces))
			return entry;
	}
	return NULL;
}

static bool has_address(const union address *address, const char *interfaces)
{
	lock_take(&host.lock);
	bool found = find_address(address, interfaces);
	lock_release(&host.lock);
	return found;
}

bool port_is_local(const union address *address)
{
	return address_is_loopback(address) || has_address(address, "");
}

bool port_is_running(const union address *address)
{
	const struct network *network = &host.network;
	bool running = address_is_loopback(address);

	lock_take(&host.lock);
	for (size_t i = 0; i < network->address_count && !running; i++) {
		const struct net_address *entry = &network->addresses[i];
		const struct net_interface *interface =
			network_interface(network, entry->interface_index);

		running =
			address_same_host(address, &entry->address) && interface && interface->running;
	}
	lock_release(&host.lock);
	return running;
}

/* As in the kernel, loopback goes with any device. */
bool port_serves(const struct nic *nic, const union address *address)
{
	const char *interfaces =
		address_is_loopback(address) ? settings()->interface : interfaces_of(nic);

	return !*interfaces || address_is_wildcard(address) || has_address(address, interfaces);
}

bool port_allows(const union address *address)
{
	EACH_NIC(nic)
		if (port_serves(nic, address))
			return true;
	return false;
}

bool ports_are_confined(void)
{
	EACH_NIC(nic)
		if (!*interfaces_of(nic))
			return false;
	return true;
}

/* Linux answers ARP for an address on every interface of its subnet, so a reply may come by any, and a
 * bound socket would refuse it. There the host's routing rules choose, by the source. */
static bool shares_subnet(const struct net_address *entry)
{
	for (size_t i = 0; i < host.network.address_count; i++) {
		const struct net_address *other = &host.network.addresses[i];

		if (other->interface_index != entry->interface_index &&
		    net_address_covers(other, &entry->address))
			return true;
	}
	return false;
}

uint32_t port_binding(const union address *local, const union address *peer)
{
	uint32_t index = 0;

	/* Neither loopback nor further paths could be reached through it. */
	if (address_is_wildcard(local) || port_is_local(peer) || settings()->multipath)
		return 0;
	lock_take(&host.lock);
	EACH_NIC(nic) {
		const struct net_address *entry =
			nic_has_own_interface(nic) ? find_address(local, nic->spec.interface) : NULL;

		if (entry && !shares_subnet(entry))
			index = entry->interface_index;
	}
	lock_release(&host.lock);
	return index;
}
