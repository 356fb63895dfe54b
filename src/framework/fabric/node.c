#include "framework/fabric/node.h"

#include "base/gid.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/driver.h"
#include "framework/core/sized.h"
#include "framework/fabric/offer.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FIRST_TIMEOUT_MS = 5000 };

static struct {
	uint64_t id; /* 0 until the first member enters, and the rest is set up */
	struct list members;
	uint64_t master;
	struct fabric_share share;
	bool owes_replay;
} node;

static void forget_parent(void)
{
	manager_forget();
	memset(&node, 0, sizeof(node));
}

struct list *node_members(void)
{
	return &node.members;
}

/* Any will do, since all are devices of one driver. */
static roi_device *any_device(void)
{
	return CONTAINER_OF(node.members.next, struct member, entered)->device;
}

static void raise_on_members(roi_event_code code, uint32_t detail)
{
	LIST_EACH(link, &node.members) {
		struct member *member = CONTAINER_OF(link, struct member, entered);

		if (member->is_open)
			event_raise(&member->device->events, code, detail);
	}
}

/* The policy. */

static uint32_t changes_between(const struct fabric_share *a, const struct fabric_share *b)
{
	return (a->dscp != b->dscp ? ROI_PORT_CHANGE_SM_SL : 0U) |
	       (a->timeout_ms != b->timeout_ms ? ROI_PORT_CHANGE_SUB_TIMEOUT : 0U) |
	       (a->manager_barred != b->manager_barred ? ROI_PORT_CHANGE_SM_FLAG : 0U) |
	       (a->reregister != b->reregister ? ROI_PORT_CHANGE_REREG : 0U);
}

static bool has_gid(const void *device, const roi_gid *gid)
{
	uint32_t index;

	return device_find_gid((roi_device *)device, gid, &index);
}

/* Gives the member's port its part of the node's partitions. True if that changes its table. */
static bool give_keys(const struct member *member)
{
	roi_device *device = member->device;
	struct fabric_share own;
	bool changed = false;

	fabric_share_narrow(&own, &node.share, has_gid, device);
	device->object.ops->pkeys_set(device, own.pkeys, own.pkey_count, &changed);
	if (changed && !own.pkey_count && node.share.pkey_count)
		log_warn("the fabric manager's policy puts %s in no partition, so it can reach nobody",
			 device->attr.name);
	return changed;
}

static bool give_keys_to_all(void)
{
	bool any = false;

	LIST_EACH(link, &node.members) {
		const struct member *member = CONTAINER_OF(link, struct member, entered);

		if (!give_keys(member))
			continue;
		any = true;
		LIST_EACH(other_link, &node.members) {
			struct member *other = CONTAINER_OF(other_link, struct member, entered);

			other->has_new_keys |= other->device->adapter == member->device->adapter;
		}
	}
	return any;
}

static void raise_changes(uint32_t changes)
{
	LIST_EACH(link, &node.members) {
		struct member *member = CONTAINER_OF(link, struct member, entered);
		uint32_t own = changes | (member->has_new_keys ? ROI_PORT_CHANGE_PKEY : 0U);

		member->has_new_keys = false;
		if (member->is_open && own)
			event_raise(&member->device->events, ROI_PORT_CHANGE_EVENT, own);
	}
}

/* Events follow the effects, so that handlers see them. */
static void apply_share(const struct fabric_share *share, uint32_t changes, bool is_first)
{
	changes |= changes_between(&node.share, share);
	node.share = *share;

	bool keys_changed = give_keys_to_all(), replays = node.owes_replay && share->reregister;

	node.owes_replay &= !replays;
	if (keys_changed && !share->pkey_count)
		log_warn("the fabric manager's policy puts this node in no partition, so it can reach "
			 "nobody");
	/* New partitions may allow what the manager has refused or ended. */
	if (replays || is_first || (keys_changed && !node.owes_replay)) {
		notices_resubscribe();
		offers_send(replays ? FABRIC_REPLAY : 0);
	}
	raise_changes(changes);
	if (replays)
		raise_on_members(ROI_CLNT_REREG_EVENT, ROI_OK);
}

void node_take_share(const struct fabric_share *share)
{
	apply_share(share, 0, false);
}

void node_find_manager(uint64_t master, const struct fabric_share *share, bool again)
{
	uint32_t changes = master != node.master ? ROI_PORT_CHANGE_SM_LID : 0;

	node.master = master;
	node.owes_replay = again;
	apply_share(share, changes, !again);
	notices_spread(&(struct fabric_notice){.topic = ROI_NOTICE_MANAGER_BACK});
}

/* The node itself. */

static bool is_host_wide(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	return address_is_loopback(&address) ||
	       (address.any.sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr));
}

static void add_gid(struct fabric_node *description, const roi_gid *gid)
{
	for (size_t i = 0; i < description->gid_count; i++)
		if (gid_equals(&description->gids[i], gid))
			return;
	if (description->gid_count < FABRIC_MAX_GIDS)
		description->gids[description->gid_count++] = *gid;
}

static void list_gids(roi_device *device, bool host_wide, struct fabric_node *description)
{
	roi_port_attr port = {.size = sizeof(port)};

	device->object.ops->port_query(device, &port);
	for (uint32_t i = 0; i < port.gids; i++) {
		roi_gid_entry entry = {.size = sizeof(entry)};

		if (!device->object.ops->gid_query(device, i, &entry) &&
		    is_host_wide(&entry.gid) == host_wide)
			add_gid(description, &entry.gid);
	}
}

static void add_far_reaching_gid(void *description, const roi_gid *gid)
{
	if (!is_host_wide(gid))
		add_gid(description, gid);
}

void node_describe(struct fabric_node *description)
{
	roi_device *device = any_device();

	*description = (struct fabric_node){
		.id = node.id, .guid = device->attr.guid, .pid = (uint32_t)getpid()};
	gethostname(description->host, sizeof(description->host) - 1);
	snprintf(description->program, sizeof(description->program), "%s",
		 program_invocation_short_name);
	list_gids(device, false, description);
	/* Those that are not open too, so that each has its partitions as soon as it is. */
	soft_driver_each_gid(device->adapter->driver, add_far_reaching_gid, description);
	if (!description->gid_count)
		list_gids(device, true, description);
}

static void set_up(void)
{
	while (!node.id)
		random_fill(&node.id, sizeof(node.id));
	list_init(&node.members);
	offers_init();
	node.share = (struct fabric_share){.timeout_ms = FIRST_TIMEOUT_MS, .reregister = true};
}

static roi_status add_member(roi_device *device)
{
	if (!node.id)
		set_up();
	/* A node's ports are those of one driver. */
	if (!list_is_empty(&node.members) && any_device()->adapter->driver != device->adapter->driver)
		return ROI_OK;

	struct member *member = calloc(1, sizeof(*member));
	if (!member)
		return fail(ROI_NO_RESOURCES, "out of memory for an open device");
	member->device = device;
	device->member = member;
	list_append(&node.members, &member->entered);
	if (node.master)
		give_keys(member);
	TRY(manager_start());
	member->is_open = true;
	return ROI_OK;
}

static void node_leave(roi_device *device)
{
	struct member *member = device->member;

	if (!member)
		return;
	manager_lock();
	list_remove(&member->entered);
	if (list_is_empty(&node.members))
		manager_stop();
	offers_withdraw_all(member);
	if (member->notices.topics)
		notices_resubscribe();
	manager_unlock();
	device->member = NULL;
	free(member);
}

/* The device becomes a member if there is a manager and its driver follows one. */
static roi_status node_enter(roi_device *device)
{
	if (!*settings()->manager && settings()->manager_required == TRISTATE_ON)
		return fail(ROI_BAD_SETTING, "ROI_MANAGER_REQUIRED is on, and ROI_MANAGER names none");
	if (!*settings()->manager || !device->object.ops->pkeys_set)
		return ROI_OK;
	manager_lock();
	roi_status status = add_member(device);
	manager_unlock();
	if (status)
		node_leave(device);
	return status;
}

static void node_describe_port(const roi_device *device, roi_port_attr *port)
{
	roi_fabric_attr fabric = ROI_STRUCT(roi_fabric_attr);
	union address master;

	if (!device->member)
		return;
	manager_lock();
	port->caps |= node.share.reregister ? ROI_PORT_CAP_CLNT_REREG : 0;
	manager_describe(&fabric);
	manager_unlock();
	if ((device->attr.flags & ROI_HCA_LIDS) &&
	    address_from_sockaddr(&master, (struct sockaddr *)&fabric.address))
		port->sm_lid = address_is_loopback(&master) ? port->lid : address_lid(&master);
}

static bool node_has_partition(const roi_device *device, const roi_gid *gid, uint16_t pkey)
{
	struct fabric_share own;

	if (!device->member)
		return true;
	manager_lock();
	bool has = !node.share.address_count;
	fabric_share_of_address(&own, &node.share, gid);
	manager_unlock();
	for (size_t i = 0; i < own.pkey_count; i++)
		has |= !((own.pkeys[i] ^ pkey) & (FABRIC_FULL_MEMBER - 1));
	return has;
}

const struct fabric_hooks node_hooks = {
	.device_opening = node_enter,
	.device_closing = node_leave,
	.describe_port = node_describe_port,
	.has_partition = node_has_partition,
	.addresses_changed = manager_note_addresses,
	.multicast_attached = offer_attach,
	.multicast_detached = offer_detach,
	.forked = forget_parent,
};

roi_status node_begin(roi_device *device, int timeout_ms, uint64_t *deadline)
{
	*deadline = 0;
	TRY(object_check(device, KIND_DEVICE));
	if (!device->member)
		return *settings()->manager
			       ? fail(ROI_NOT_SUPPORTED, "%s follows no fabric manager",
				      device->attr.name)
			       : fail(ROI_NOT_SUPPORTED, "ROI_MANAGER names no fabric manager");
	if (timeout_ms == ROI_FABRIC_DEADLINE) {
		manager_lock();
		timeout_ms = (int)MIN(node.share.timeout_ms, INT32_MAX);
		manager_unlock();
	}
	*deadline = deadline_after(timeout_ms);
	return ROI_OK;
}

roi_status roi_fabric_query(roi_device *device, roi_fabric_attr *attr)
{
	uint64_t unused;

	TRY(node_begin(device, 0, &unused));
	manager_lock();
	roi_fabric_attr found = ROI_STRUCT(roi_fabric_attr, .node = node.id, .master = node.master,
					   .timeout_ms = node.share.timeout_ms, .dscp = node.share.dscp,
					   .manager_barred = node.share.manager_barred);
	manager_describe(&found);
	manager_unlock();
	return SIZED_WRITE(attr, &found);
}

roi_status node_find(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
		     struct answer *answer)
{
	manager_lock();
	roi_status status =
		manager_ask(&(struct fabric_message){.kind = kind, .query = *query}, deadline, answer);
	manager_unlock();
	if (status || answer->count)
		return status;
	free(answer->records);
	answer->records = NULL;
	fail(ROI_NOT_FOUND, "the fabric manager knows of none");
	return ROI_NOT_FOUND;
}

roi_status node_find_first(uint8_t kind, const struct fabric_query *query, uint64_t deadline,
			   struct fabric_message *record)
{
	struct answer answer = {.most = 1};

	TRY(node_find(kind, query, deadline, &answer));
	*record = answer.records[0];
	free(answer.records);
	return ROI_OK;
}
