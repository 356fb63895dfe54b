#include "drivers/soft/connect/qp_number.h"

#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"

#include <stdlib.h>

enum { BLOCK_QPS = 1 << QP_INDEX_BITS, PORTS = 1 << 16, ANY_PORT_TRIES = 4 };
enum { LAST_LOOPBACK_ADDRESS = 0x7ffffffe };

struct block {
	struct list node;
	struct link_port *bound; /* until it listens */
	struct acceptor *acceptor;
	uint16_t port;
	uint32_t used, holds;
	uint32_t cursor; /* numbers are reused as late as possible */
	struct qp *qps[BLOCK_QPS];
};

static struct list blocks;

/* The table and the blocks' `qps` change under both this and the control lock. */
static struct lock table_lock;
static struct block **by_port;

static request_handler *request_taker;
static bool takes_calls;

void qpn_start(request_handler *take_request)
{
	request_taker = take_request;
	takes_calls = false;
	list_init(&blocks);
	table_lock = (struct lock){0};
	by_port = NULL;
}

static roi_status start_listening(struct block *block)
{
	roi_status status =
		block->bound ? acceptor_open(block->bound, 0, request_taker, NULL, &block->acceptor)
			     : ROI_OK;

	if (!status)
		block->bound = NULL;
	return status;
}

roi_status qpn_take_calls(void)
{
	if (takes_calls)
		return ROI_OK;
	LIST_EACH(node, &blocks) {
		roi_status status = start_listening(CONTAINER_OF(node, struct block, node));

		if (status)
			return status;
	}
	takes_calls = true;
	return ROI_OK;
}

static roi_status open_port(uint16_t number, struct link_port **port)
{
	struct link_place place = {.local.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(number)}};
	roi_status status = link_port_open(&place, port);

	if (status != ROI_NOT_SUPPORTED)
		return status;
	place.local = (union address){.v4 = {.sin_family = AF_INET, .sin_port = htons(number)}};
	return link_port_open(&place, port);
}

/* Only a port that is held on every address clashes at one that nobody uses. An ordinary bind would
 * get past a holder that is about to listen, which has SO_REUSEADDR on. */
bool qpn_is_held_here(uint32_t qp_number)
{
	struct link_place place = {.local.v4 = {.sin_family = AF_INET,
						.sin_port = htons(qpn_listener_port(qp_number)),
						.sin_addr.s_addr = htonl(LAST_LOOPBACK_ADDRESS)},
				   .is_probe = true};
	struct link_port *port = NULL;
	roi_status status = link_port_open(&place, &port);

	link_port_close(port);
	return status == ROI_ADDRESS_IN_USE;
}

static roi_status take_port(struct block *block, uint16_t number)
{
	roi_status status = open_port(number, &block->bound);

	if (status)
		return status;
	block->port = address_port(link_port_address(block->bound));
	/* The last port's last number would be the multicast one. */
	if (block->port == PORTS - 1)
		status = fail(ROI_ADDRESS_IN_USE, "port 65535 cannot be used");
	else if (takes_calls)
		status = start_listening(block);
	if (status)
		link_port_close(block->bound);
	return status;
}

static roi_status take_port_in_range(struct block *block)
{
	struct port_range range = settings()->port_range;
	uint32_t span = range.last - range.first + 1U, tries = range.first ? span : ANY_PORT_TRIES,
		 start;
	roi_status status = ROI_ADDRESS_IN_USE;

	random_fill(&start, sizeof start);
	for (uint32_t i = 0; status == ROI_ADDRESS_IN_USE && i < tries; i++)
		status = take_port(block, (uint16_t)(range.first + (start % span + i) % span));
	if (status == ROI_ADDRESS_IN_USE && range.first)
		return fail(ROI_NO_RESOURCES,
			    "no port is free in the port-range %u-%u; each process needs one for every "
			    "%d queue pairs",
			    range.first, range.last, BLOCK_QPS);
	return status;
}

static roi_status add_block(struct block **added)
{
	struct block **table = by_port ? by_port : calloc(PORTS, sizeof(struct block *));
	struct block *block = table ? calloc(1, sizeof *block) : NULL;
	roi_status status =
		block ? take_port_in_range(block) : fail(ROI_NO_RESOURCES, "no memory for a listener");

	lock_take(&table_lock);
	by_port = table;
	if (block && !status)
		table[block->port] = block;
	lock_release(&table_lock);
	if (!block || status) {
		free(block);
		return status;
	}
	list_append(&blocks, &block->node);
	*added = block;
	return ROI_OK;
}

/* The first index of an aligned free run, or -1. */
static int find_run(const struct block *block, uint32_t count)
{
	for (uint32_t tried = 0; block->used + count <= BLOCK_QPS && tried < BLOCK_QPS;
	     tried += count) {
		uint32_t first = ((block->cursor + count - 1) / count * count + tried) % BLOCK_QPS,
			 free = 0;

		while (free < count && !block->qps[first + free])
			free++;
		if (free == count)
			return (int)first;
	}
	return -1;
}

roi_status qpn_assign(struct qp *const *qps, uint32_t count)
{
	struct block *block = NULL;
	int first = -1;

	for (struct list *node = blocks.prev; first < 0 && node != &blocks; node = node->prev) {
		block = CONTAINER_OF(node, struct block, node);
		first = find_run(block, count);
	}

	roi_status status = first < 0 ? add_block(&block) : ROI_OK;

	if (status || !block)
		return status;
	block->cursor = (uint32_t)MAX(first, 0);
	block->used += count;
	lock_take(&table_lock);
	for (uint32_t i = 0; i < count; i++, block->cursor++) {
		qps[i]->number = (uint32_t)block->port << QP_INDEX_BITS | block->cursor;
		block->qps[block->cursor] = qps[i];
	}
	lock_release(&table_lock);
	return ROI_OK;
}

static void remove_block(struct block *block)
{
	lock_take(&table_lock);
	by_port[block->port] = NULL;
	lock_release(&table_lock);
	list_remove(&block->node);
	if (block->acceptor)
		acceptor_close(block->acceptor);
	link_port_close(block->bound);
	free(block);
}

/* The newest stays, for a program that makes and destroys one queue pair after another. */
static void remove_if_unused(struct block *block)
{
	if (!block->used && !block->holds && &block->node != blocks.prev)
		remove_block(block);
}

void qpn_release(const struct qp *qp)
{
	struct block *block = by_port[qpn_listener_port(qp->number)];

	lock_take(&table_lock);
	block->qps[qp->number % BLOCK_QPS] = NULL;
	lock_release(&table_lock);
	block->used--;
	remove_if_unused(block);
}

uint16_t qpn_hold_port(bool may_start)
{
	struct block *block = LIST_FIRST_OF(&blocks, struct block, node);

	if (!takes_calls && !may_start)
		return 0;
	if ((!block && (!may_start || add_block(&block))) || !block || qpn_take_calls())
		return 0;
	block->holds++;
	return block->port;
}

void qpn_release_port(uint16_t port)
{
	by_port[port]->holds--;
	remove_if_unused(by_port[port]);
}

void qpn_trim(void)
{
	LIST_EACH(node, &blocks)
		if (!CONTAINER_OF(node, struct block, node)->used &&
		    !CONTAINER_OF(node, struct block, node)->holds)
			remove_block(CONTAINER_OF(node, struct block, node));
}

void qpn_each(void (*visit)(struct qp *qp, void *context), void *context)
{
	assert(control_is_mine());
	LIST_EACH(node, &blocks) {
		struct block *block = CONTAINER_OF(node, struct block, node);

		for (size_t i = 0; i < BLOCK_QPS; i++)
			if (block->qps[i])
				visit(block->qps[i], context);
	}
}

static struct block *block_of(uint32_t qp_number)
{
	return by_port && qp_number <= QP_NUMBER_MASK ? by_port[qpn_listener_port(qp_number)] : NULL;
}

/* The lowest port above this that has a block, or PORTS. */
static uint32_t port_after(uint32_t port)
{
	uint32_t lowest = PORTS;

	LIST_EACH(node, &blocks) {
		uint32_t other = CONTAINER_OF(node, struct block, node)->port;

		if (other > port)
			lowest = MIN(lowest, other);
	}
	return lowest;
}

struct qp *qpn_first_from(uint32_t qp_number)
{
	while (qp_number <= QP_NUMBER_MASK) {
		const struct block *block = block_of(qp_number);

		for (uint32_t i = qp_number % BLOCK_QPS; block && i < BLOCK_QPS; i++)
			if (block->qps[i])
				return block->qps[i];
		qp_number = port_after(qpn_listener_port(qp_number)) << QP_INDEX_BITS;
	}
	return NULL;
}

struct qp *qpn_get(uint32_t qp_number)
{
	lock_take(&table_lock);

	struct block *block = block_of(qp_number);
	struct qp *qp = block ? block->qps[qp_number % BLOCK_QPS] : NULL;

	if (qp)
		actor_ref(&qp->progress.actor);
	lock_release(&table_lock);
	return qp;
}

bool qpn_is_ours(uint32_t qp_number)
{
	lock_take(&table_lock);

	bool ours = block_of(qp_number) != NULL;

	lock_release(&table_lock);
	return ours;
}
