#include "drivers/soft/connect/port_block.h"

#include "base/netns.h"
#include "drivers/soft/device/port.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { LARGEST_BLOCK = 256, BLOCK_STEP = 16, BLOCK_MARKS = 256, CHOICES = 64 };
/* Ports that are not chosen: ours that a program may still name, and those that never were ours. */
enum { STRUCK_OFF = UINT8_MAX - 1, FOREIGN = UINT8_MAX };

struct port_block {
	struct list node; /* those with room come first */
	roi_zone zone;
	uint8_t space;
	uint16_t first, size;
	uint32_t used, room;
	uint8_t depth;	 /* the most ids on one port */
	uint16_t cursor; /* ports are used again as late as possible */
	struct port_names name;
	uint8_t ids[]; /* on each port, or STRUCK_OFF or FOREIGN */
};

static struct list blocks;
static unsigned chosen_ports;

void port_blocks_start(void)
{
	list_init(&blocks);
	chosen_ports = 0;
}

/* A process with many ids would otherwise make a prober for each. */
static void count_chosen(int change)
{
	chosen_ports += (unsigned)change;
	port_registry_keep_prober(chosen_ports >= BLOCK_STEP);
}

static struct name_key block_key(unsigned size)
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
	block->ids[number - block->first] = STRUCK_OFF;
	block->room -= block->depth;
	file_block(block);
}

static struct port_block *own_block(const struct port_registry *registry, unsigned size)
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
 * taken, those speak for this holder too. A port keeps its mark, or a survey could miss both the old
 * and the new. */
void port_block_mark(struct port_registry *registry, struct port_names *mark)
{
	if (mark->count)
		return;

	struct port_range range = netns_local_ports(registry->zone);
	struct port_registry block = *registry;
	bool is_wanted = block.port >= range.first && block.port <= range.last;

	block.port = (uint16_t)(block.port - block.port % LARGEST_BLOCK);
	block.taken.count = 0;
	for (unsigned number = 0; is_wanted && !block.error && number < BLOCK_MARKS; number++) {
		struct name_key key = key_with("given", "/", 1, number);

		if (name_exists(&block, key.text))
			continue;
		name_take(&block, key.text);
		is_wanted = block.error == EADDRINUSE;
		if (is_wanted)
			block.error = 0;
	}
	*mark = block.taken;
	registry->error = block.error;
}

/* A block of this process's is in the way only where it is used. Where the port is its own, any other
 * came later and has passed over it. */
void port_blocks_yield(struct port_registry *registry)
{
	uint16_t number = registry->port;
	bool is_taken = false, is_ours = false;

	for (unsigned size = LARGEST_BLOCK; size; size /= BLOCK_STEP) {
		registry->port = (uint16_t)(number - number % size);
		if (!name_exists(registry, block_key(size).text))
			continue;

		struct port_block *own = own_block(registry, size);

		if (own && !own->ids[number % size])
			strike_off(own, number);
		if (!own || own->ids[number % size] < STRUCK_OFF)
			is_taken = true;
		else if (own->ids[number % size] == STRUCK_OFF)
			is_ours = true;
	}
	registry->port = number;
	if (is_taken && !is_ours)
		registry->error = EADDRINUSE;
}

static void drop_if_unused(struct port_block *block)
{
	if (block->used)
		return;
	list_remove(&block->node);
	port_names_release(&block->name);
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
	count_chosen(-1);
	file_block(block);
	port->block = NULL;
}

void port_block_leave(struct own_port *port, bool is_unfit)
{
	struct port_block *block = port->block;

	if (!block)
		return;
	vacate(port, is_unfit);
	drop_if_unused(block);
}

roi_status port_fail_to_bind(const struct own_port *port, int error)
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
roi_status port_check_address(const struct own_port *port, uint16_t given)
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
		       : port_check_address(port, 0);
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
		count_chosen(1);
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
static bool block_has(struct port_registry registry, uint16_t number, unsigned size,
		      struct name_key key)
{
	registry.port = (uint16_t)(number - number % size);
	return name_exists(&registry, key.text);
}

static bool has_given_ports(const struct port_registry *registry)
{
	bool found = false;

	for (unsigned mark = 0; !found && mark < BLOCK_MARKS; mark++)
		found = block_has(*registry, registry->port, LARGEST_BLOCK,
				  key_with("given", "/", 1, mark));
	return found;
}

/* Whoever came before the block keeps its ports, and so does what lies outside the kernel's range. */
static void survey(const struct port_registry *registry, struct port_block *block)
{
	struct port_range range =
		block->size > 1 ? netns_local_ports(block->zone) : (struct port_range){0, UINT16_MAX};

	for (unsigned size = LARGEST_BLOCK; size; size /= BLOCK_STEP)
		for (uint16_t i = 0; size != block->size && i < block->size; i += (uint16_t)size)
			if (block_has(*registry, (uint16_t)(block->first + i), size, block_key(size)))
				memset(block->ids + i, FOREIGN, MIN(size, block->size));

	/* Only now, since a listener takes these names before it leaves its block. */
	bool may_be_given = block->size < LARGEST_BLOCK || has_given_ports(registry);

	for (uint16_t i = 0; i < block->size; i++) {
		uint16_t number = (uint16_t)(block->first + i);

		if (block->ids[i] || number < range.first || number > range.last ||
		    (may_be_given && port_registry_is_given(*registry, number)))
			block->ids[i] = FOREIGN;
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

	struct port_registry registry = port_registry_open(block->zone, block->space, block->first);

	name_take(&registry, block_key(size).text);
	if (!registry.error)
		survey(&registry, block);
	if (port_registry_close(&registry, &block->name)) {
		free(block);
		return port_fail_to_bind(port, registry.error);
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
		    block->size != LARGEST_BLOCK || block->depth == STRUCK_OFF - 1)
			continue;
		block->depth++;
		for (size_t i = 0; i < block->size; i++)
			block->room += block->ids[i] < STRUCK_OFF;
		file_block(block);
	}
}

roi_status port_block_choose(struct own_port *port)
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
	return status;
}
