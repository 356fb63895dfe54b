/* Each binder takes its names first and then looks for its rivals', so of two that race, at least one
 * sees the other. */
#include "drivers/soft/connect/own_port.h"

#include "base/fd.h"
#include "base/netns.h"
#include "base/settings.h"
#include "drivers/soft/device/port.h"

#include <errno.h>
#include <roi/connection.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

/* Names cannot be listed, so holders of one kind each take one of a few numbered marks. */
enum { MARKS = 8, CHOICES = 64, PORT_DIGITS = 4, HEX = 16, KEY_SIZE = 80 };

/* One port's names, while they are taken and tested. */
struct registry {
	roi_zone zone;
	uint8_t space;
	uint16_t port;
	int prober;
	int error; /* the first; after it nothing more is done */
	struct port_names taken;
};

/* Ports that we choose are claimed in aligned blocks, so that thousands cost few descriptors. A process
 * takes no block larger than what it has in use. */
enum { LARGEST_BLOCK = 256, BLOCK_STEP = 16, BLOCK_MARKS = 256, UNFIT = UINT8_MAX };

struct port_block {
	struct list node; /* those with room come first */
	roi_zone zone;
	uint8_t space;
	uint16_t first, size;
	uint32_t used, room;
	uint8_t depth;	 /* the most ids on one port */
	uint16_t cursor; /* ports are used again as late as possible */
	struct port_names name;
	uint8_t ids[]; /* on each port, or UNFIT */
};

static struct list blocks;
static unsigned chosen_ports;

/* Of zone 0, or -1. A process with many ids keeps one. */
static int kept_prober;

void own_ports_start(void)
{
	list_init(&blocks);
	chosen_ports = 0;
	kept_prober = -1;
}

struct key {
	char text[KEY_SIZE];
};

static struct registry registry_open(roi_zone zone, uint8_t space, uint16_t port)
{
	int prober =
		!zone && kept_prober >= 0 ? kept_prober : netns_socket(zone, AF_UNIX, SOCK_DGRAM, 0);

	if (!zone && chosen_ports >= BLOCK_STEP)
		kept_prober = prober;

	return (struct registry){zone, space, port, prober, .error = prober < 0 ? errno : 0};
}

static void drop_prober(const struct registry *registry)
{
	if (registry->prober != kept_prober)
		fd_close(registry->prober);
}

static void release(struct port_names *names)
{
	while (names->count)
		fd_close(names->fds[--names->count]);
}

/* Puts what was taken in place of `names`, unless there was an error, which it returns. */
static int registry_close(struct registry *registry, struct port_names *names)
{
	drop_prober(registry);
	release(registry->error ? &registry->taken : names);
	if (!registry->error)
		*names = registry->taken;
	return registry->error;
}

static socklen_t spell(const struct registry *registry, const char *key, struct sockaddr_un *name)
{
	*name = (struct sockaddr_un){.sun_family = AF_UNIX};

	int length = snprintf(name->sun_path + 1, sizeof name->sun_path - 1, "roi-port/%02x/%u/%s",
			      registry->space, registry->port, key);

	return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static bool exists(const struct registry *registry, const char *key)
{
	struct sockaddr_un name;
	socklen_t length = spell(registry, key, &name);

	return !registry->error && connect(registry->prober, (struct sockaddr *)&name, length) == 0;
}

static void take(struct registry *registry, const char *key)
{
	if (registry->error)
		return;

	struct sockaddr_un name;
	socklen_t length = spell(registry, key, &name);
	int fd = netns_socket(registry->zone, AF_UNIX, SOCK_DGRAM, 0);

	if (fd < 0 || bind(fd, (struct sockaddr *)&name, length) != 0) {
		registry->error = errno;
		fd_close(fd);
		return;
	}
	/* Nothing is ever read, so nothing may be queued. */
	shutdown(fd, SHUT_RD);
	registry->taken.fds[registry->taken.count++] = fd;
}

static void yield_to(struct registry *registry, const char *key)
{
	if (exists(registry, key))
		registry->error = EADDRINUSE;
}

/* `number` follows in so many hexadecimal digits, which may be none. */
static struct key key_with(const char *start, const char *middle, int digits, unsigned number)
{
	struct key key;

	snprintf(key.text, sizeof key.text, "%.60s%.10s%.*x", start, middle, digits, number);
	return key;
}

/* If all are taken, those speak for this holder too. */
static void take_mark(struct registry *registry, const char *key, const char *kind)
{
	for (unsigned mark = 0; mark < MARKS && !registry->error; mark++) {
		take(registry, key_with(key, kind, 1, mark).text);
		if (registry->error != EADDRINUSE)
			return;
		registry->error = 0;
	}
}

static void yield_to_marks(struct registry *registry, const char *key, const char *kind)
{
	for (unsigned mark = 0; mark < MARKS; mark++)
		yield_to(registry, key_with(key, kind, 1, mark).text);
}

static const char every_family[] = "ip", bound[] = "/bound/", shared[] = "/shared/", same[] = "/same",
		  other[] = "/other/";

static const char *family_key(int family)
{
	return family == AF_INET ? "ipv4" : "ipv6";
}

static struct key host_key(union address address)
{
	bool has_scope = address_is_link_local(&address);

	address_set_port(&address, 0);
	return key_with(address_text(&address).text, has_scope ? "%" : "", 0,
			has_scope ? address.v6.sin6_scope_id : 0);
}

static struct key wildcard_key(int family)
{
	return host_key((union address){.any.sa_family = (sa_family_t)family});
}

/* An IPv6 wildcard may stand for IPv4's too. */
static unsigned hosts_of(const struct link_place *place, union address hosts[2])
{
	bool is_dual = place->local.any.sa_family == AF_INET6 && address_is_wildcard(&place->local) &&
		       !place->v6_only;

	hosts[0] = place->local;
	hosts[1] = (union address){.any.sa_family = AF_INET};
	return 1 + is_dual;
}

static void claim_host(struct registry *registry, const union address *host, bool shares)
{
	const char *family = family_key(host->any.sa_family);
	struct key key = host_key(*host);

	if (shares) {
		take_mark(registry, key.text, shared);
		take_mark(registry, every_family, shared);
		yield_to(registry, key.text);
	} else {
		take(registry, key.text);
	}
	if (address_is_wildcard(host))
		yield_to_marks(registry, family, bound);
	if (!shares)
		take_mark(registry, family, bound);
	if (!address_is_wildcard(host))
		yield_to(registry, wildcard_key(host->any.sa_family).text);
}

static void yield_to_sharers(struct registry *registry, const union address *host)
{
	if (address_is_wildcard(host)) {
		yield_to_marks(registry, every_family, shared);
		return;
	}
	yield_to_marks(registry, host_key(*host).text, shared);
	yield_to_marks(registry, wildcard_key(host->any.sa_family).text, shared);
}

static struct registry registry_of(const struct own_port *port)
{
	return registry_open(port->place.zone, port->space, address_port(&port->place.local));
}

static struct key block_key(unsigned size)
{
	return key_with("whole", size > 1 ? "/" : "", 0, size > 1 ? size : 0);
}

static void file_block(struct port_block *block)
{
	list_remove(&block->node);
	list_append(block->room ? blocks.next : &blocks, &block->node);
}

/* A port that no id has from the block is not to be chosen any more. */
static void strike_off(struct port_block *block, uint16_t number)
{
	block->ids[number - block->first] = UNFIT;
	block->room -= block->depth;
	file_block(block);
}

static struct port_block *own_block(const struct registry *registry, unsigned size)
{
	LIST_EACH(node, &blocks) {
		struct port_block *block = CONTAINER_OF(node, struct port_block, node);

		if (block->first == registry->port && block->size == size &&
		    block->space == registry->space && block->zone == registry->zone)
			return block;
	}
	return NULL;
}

/* It tells whoever takes the largest block around a port to look at each of them. If all marks are
 * taken, those speak for this holder too. */
static void mark_block(struct registry *registry)
{
	struct port_range range = netns_local_ports(registry->zone);
	uint16_t number = registry->port;
	bool is_wanted = number >= range.first && number <= range.last;

	registry->port = (uint16_t)(number - number % LARGEST_BLOCK);
	for (unsigned mark = 0; is_wanted && !registry->error && mark < BLOCK_MARKS; mark++) {
		struct key key = key_with("given", "/", 1, mark);

		if (exists(registry, key.text))
			continue;
		take(registry, key.text);
		is_wanted = registry->error == EADDRINUSE;
		if (is_wanted)
			registry->error = 0;
	}
	registry->port = number;
}

/* A block of this process's is in the way only where it is used. */
static void yield_to_blocks(struct registry *registry)
{
	uint16_t number = registry->port;

	for (unsigned size = LARGEST_BLOCK; size; size /= BLOCK_STEP) {
		registry->port = (uint16_t)(number - number % size);
		if (!exists(registry, block_key(size).text))
			continue;

		struct port_block *own = own_block(registry, size);

		if (!own || (own->ids[number % size] && own->ids[number % size] != UNFIT))
			registry->error = EADDRINUSE;
		else if (!own->ids[number % size])
			strike_off(own, number);
	}
	registry->port = number;
}

static void drop_if_unused(struct port_block *block)
{
	if (block->used)
		return;
	list_remove(&block->node);
	release(&block->name);
	free(block);
}

static void vacate(struct own_port *port, bool is_unfit)
{
	struct port_block *block = port->block;
	uint16_t number = address_port(&port->place.local);

	block->room++;
	if (!--block->ids[number - block->first] && is_unfit)
		strike_off(block, number);
	block->used--;
	chosen_ports--;
	file_block(block);
	port->block = NULL;
}

static void leave_block(struct own_port *port, bool is_unfit)
{
	struct port_block *block = port->block;

	if (!block)
		return;
	vacate(port, is_unfit);
	drop_if_unused(block);
}

/* A listener that was bound as a sharer lets the others stay. */
static int claim(struct own_port *port, bool shares)
{
	struct registry registry = registry_of(port);
	union address hosts[2];

	for (unsigned i = 0, count = hosts_of(&port->place, hosts); i < count; i++) {
		claim_host(&registry, &hosts[i], shares);
		if (!port->place.share_port)
			yield_to_sharers(&registry, &hosts[i]);
	}
	mark_block(&registry);
	/* A block that was taken after the port has passed over it. */
	if (!port->block && !port->claim.count)
		yield_to_blocks(&registry);

	int error = registry_close(&registry, &port->claim);

	if (!error)
		leave_block(port, true);
	return error;
}

static roi_status fail_to_bind(const struct own_port *port, int error)
{
	return fail_errno(error, "cannot bind %s", address_text(&port->place.local).text);
}

/* Has the kernel judge the address, and choose a TCP port if `*number` is 0. */
static roi_status try_tcp(struct link_place place, uint16_t *number)
{
	struct link_port *tcp;

	address_set_port(&place.local, *number);

	roi_status status = link_port_open(&place, &tcp);

	if (status)
		return status;
	*number = address_port(link_port_address(tcp));
	link_port_close(tcp);
	return ROI_OK;
}

/* The TCP port itself is tried only where it needs privilege, which the kernel's rdma_cm asks too. */
static roi_status check_address(const struct own_port *port, uint16_t given)
{
	roi_status status = try_tcp(port->place, &(uint16_t){given < IPPORT_RESERVED ? given : 0});

	return status == ROI_ADDRESS_IN_USE ? ROI_OK : status;
}

/* A listener would like the TCP port of its number too. The kernel has just chosen a lone one, and
 * those of the largest blocks are nearly all dialled from. */
static roi_status check_chosen(const struct own_port *port)
{
	const union address *local = &port->place.local;

	if (port->block->size == 1)
		return ROI_OK;
	if (port->block->size < LARGEST_BLOCK)
		return try_tcp(port->place, &(uint16_t){address_port(local)});
	return !port->place.zone && !address_is_link_local(local) && port_is_local(local)
		       ? ROI_OK
		       : check_address(port, 0);
}

static roi_status choose_from(struct own_port *port, struct port_block *block)
{
	roi_status status = ROI_ADDRESS_IN_USE;

	while (status == ROI_ADDRESS_IN_USE && block->room) {
		do
			block->cursor = (uint16_t)((block->cursor + 1) % block->size);
		while (block->ids[block->cursor] >= block->depth);
		block->ids[block->cursor]++;
		block->room--;
		block->used++;
		chosen_ports++;
		file_block(block);
		port->block = block;
		address_set_port(&port->place.local, (uint16_t)(block->first + block->cursor));
		if ((status = check_chosen(port)))
			vacate(port, status == ROI_ADDRESS_IN_USE);
	}
	drop_if_unused(block);
	return status;
}

/* Whether there is a name at the start of the block of this size that holds `number`. */
static bool block_has(struct registry registry, uint16_t number, unsigned size, struct key key)
{
	registry.port = (uint16_t)(number - number % size);
	return exists(&registry, key.text);
}

static bool has_given_ports(const struct registry *registry)
{
	bool found = false;

	for (unsigned mark = 0; !found && mark < BLOCK_MARKS; mark++)
		found = block_has(*registry, registry->port, LARGEST_BLOCK,
				  key_with("given", "/", 1, mark));
	return found;
}

static bool is_given(struct registry registry, uint16_t number)
{
	registry.port = number;
	/* First, since a sharer that starts to listen trades this mark for the others. */
	yield_to_marks(&registry, every_family, shared);
	yield_to_marks(&registry, family_key(AF_INET), bound);
	yield_to_marks(&registry, family_key(AF_INET6), bound);
	return registry.error;
}

/* Whoever came before the block keeps its ports, and so does what lies outside the kernel's range. */
static void survey(const struct registry *registry, struct port_block *block)
{
	struct port_range range =
		block->size > 1 ? netns_local_ports(block->zone) : (struct port_range){0, UINT16_MAX};

	for (unsigned size = LARGEST_BLOCK; size; size /= BLOCK_STEP)
		for (uint16_t i = 0; size != block->size && i < block->size; i += (uint16_t)size)
			if (block_has(*registry, (uint16_t)(block->first + i), size, block_key(size)))
				memset(block->ids + i, UNFIT, MIN(size, block->size));

	/* Only now, since a listener takes these names before it leaves its block. */
	bool may_be_given = block->size < LARGEST_BLOCK || has_given_ports(registry);

	for (uint16_t i = 0; i < block->size; i++) {
		uint16_t number = (uint16_t)(block->first + i);

		if (block->ids[i] || number < range.first || number > range.last ||
		    (may_be_given && is_given(*registry, number)))
			block->ids[i] = UNFIT;
		else
			block->room++;
	}
}

/* The block around a port that the kernel has chosen. */
static roi_status add_block(const struct own_port *port, uint16_t size, struct port_block **added)
{
	uint16_t number = 0;
	roi_status status = try_tcp(port->place, &number);

	if (status)
		return status;

	struct port_block *block = calloc(1, sizeof *block + size);

	if (!block)
		return fail(ROI_NO_RESOURCES, "no memory for a port");
	*block = (struct port_block){.zone = port->place.zone,
				     .space = port->space,
				     .first = (uint16_t)(number - number % size),
				     .size = size,
				     .depth = 1};

	struct registry registry = registry_open(block->zone, block->space, block->first);

	take(&registry, block_key(size).text);
	if (!registry.error)
		survey(&registry, block);
	if (registry_close(&registry, &block->name)) {
		free(block);
		return fail_to_bind(port, registry.error);
	}
	*added = block;
	return ROI_OK;
}

static struct port_block *block_with_room(const struct own_port *port)
{
	LIST_EACH(node, &blocks) {
		struct port_block *block = CONTAINER_OF(node, struct port_block, node);

		if (!block->room)
			break;
		if (block->zone == port->place.zone && block->space == port->space)
			return block;
	}
	return NULL;
}

static roi_status choose_from_own(struct own_port *port)
{
	roi_status status = ROI_ADDRESS_IN_USE;

	for (struct port_block *block; status == ROI_ADDRESS_IN_USE && (block = block_with_room(port));)
		status = choose_from(port, block);
	return status;
}

static roi_status choose_from_new(struct own_port *port, uint16_t size)
{
	roi_status status = ROI_ADDRESS_IN_USE;
	struct port_block *block = NULL;

	for (int i = 0; status == ROI_ADDRESS_IN_USE && i < CHOICES; i++)
		if (!(status = add_block(port, size, &block)) && block)
			status = choose_from(port, block);
	return status;
}

/* The kernel too gives one port to several ids, if their destinations differ. Nothing is found by the
 * port that an id dials from. */
static void deepen_blocks(const struct own_port *port)
{
	LIST_EACH(node, &blocks) {
		struct port_block *block = CONTAINER_OF(node, struct port_block, node);

		if (block->zone != port->place.zone || block->space != port->space ||
		    block->size != LARGEST_BLOCK || block->depth == UNFIT - 1)
			continue;
		block->depth++;
		for (size_t i = 0; i < block->size; i++)
			block->room += block->ids[i] != UNFIT;
		file_block(block);
	}
}

static roi_status bind_any(struct own_port *port)
{
	roi_status status = choose_from_own(port);

	for (uint16_t size = LARGEST_BLOCK; size && status == ROI_ADDRESS_IN_USE; size /= BLOCK_STEP) {
		if (size <= MAX(chosen_ports, 1U))
			status = choose_from_new(port, size);
		if (status == ROI_ADDRESS_IN_USE && size == LARGEST_BLOCK) {
			deepen_blocks(port);
			status = choose_from_own(port);
		}
	}

	int error = !status && port->place.share_port ? claim(port, true) : 0;

	return error ? fail_to_bind(port, error) : status;
}

static roi_status bind_given(struct own_port *port)
{
	roi_status status = check_address(port, address_port(&port->place.local));

	if (status)
		return status;

	int error = claim(port, port->place.share_port);

	return error ? fail_to_bind(port, error) : ROI_OK;
}

uint8_t own_port_space(uint32_t flags)
{
	if (flags & ROI_CONNECTION_IB_SPACE)
		return SPACE_IB;
	if (flags & ROI_CONNECTION_IPOIB_SPACE)
		return SPACE_IPOIB;
	return flags & ROI_CONNECTION_DATAGRAM ? SPACE_UDP : SPACE_TCP;
}

roi_status own_port_bind(const struct link_place *place, uint8_t space, struct own_port **port)
{
	struct own_port *made = malloc(sizeof *made);

	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for a port");
	*made = (struct own_port){.place = *place, .space = space};

	roi_status status = address_port(&place->local) ? bind_given(made) : bind_any(made);

	if (status)
		own_port_close(made);
	else
		*port = made;
	return status;
}

void own_port_close(struct own_port *port)
{
	if (!port)
		return;
	release(&port->claim);
	leave_block(port, false);
	if (chosen_ports < BLOCK_STEP) {
		fd_close(kept_prober);
		kept_prober = -1;
	}
	free(port);
}

roi_status own_port_prepare_to_listen(struct own_port *port)
{
	int error = port->block || port->place.share_port ? claim(port, false) : 0;

	if (error)
		return fail_errno(error, "cannot listen on %s", address_text(&port->place.local).text);
	port->place.share_port = false;
	return ROI_OK;
}

/* Another number is spelled out, with a name for each of its digits and those before. */
roi_status own_port_publish(struct own_port *port, uint16_t tcp_port)
{
	struct registry registry = registry_of(port);
	union address hosts[2];

	for (unsigned i = 0, count = hosts_of(&port->place, hosts); i < count; i++) {
		struct key host = host_key(hosts[i]);

		if (tcp_port == registry.port)
			take(&registry, key_with(host.text, same, 0, 0).text);
		for (int n = 1; tcp_port != registry.port && n <= PORT_DIGITS; n++)
			take(&registry,
			     key_with(host.text, other, n, (unsigned)tcp_port >> 4 * (PORT_DIGITS - n))
				     .text);
	}

	int error = registry_close(&registry, &port->directions);

	return error ? fail_errno(error, "cannot listen on %s", address_text(&port->place.local).text)
		     : ROI_OK;
}

void own_port_withdraw(struct own_port *port)
{
	release(&port->directions);
}

/* Anyone can add a name, so a digit that has two readings has none. */
static uint16_t read_directions(const struct registry *registry, struct key host)
{
	unsigned number = 0;

	if (exists(registry, key_with(host.text, same, 0, 0).text))
		return registry->port;
	for (int n = 1; n <= PORT_DIGITS; n++) {
		unsigned start = number * HEX, readings = 0;

		for (unsigned guess = start; guess < start + HEX; guess++) {
			if (exists(registry, key_with(host.text, other, n, guess).text)) {
				number = guess;
				readings++;
			}
		}
		if (readings != 1)
			return 0;
	}
	return (uint16_t)number;
}

static bool has_listener(const struct registry *registry, struct key host)
{
	if (!exists(registry, host.text))
		return false;

	bool found = exists(registry, key_with(host.text, same, 0, 0).text);

	for (unsigned digit = 0; !found && digit < HEX; digit++)
		found = exists(registry, key_with(host.text, other, 1, digit).text);
	return found;
}

/* An address and its wildcard never both have a listener. If both seem to, either may be forged. */
uint16_t own_port_look_up(roi_zone zone, uint8_t space, const union address *address)
{
	struct registry registry = registry_open(zone, space, address_port(address));
	struct key exact = host_key(*address), wildcard = wildcard_key(address->any.sa_family);
	bool at_exact = !address_is_wildcard(address) && has_listener(&registry, exact);
	bool at_wildcard = has_listener(&registry, wildcard);
	uint16_t found =
		at_exact == at_wildcard ? 0 : read_directions(&registry, at_exact ? exact : wildcard);

	drop_prober(&registry);
	return found;
}
