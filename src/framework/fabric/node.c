#include "framework/fabric/node.h"

#include "base/gid.h"
#include "base/log.h"
#include "base/random.h"
#include "base/settings.h"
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

/* Any will do, since all are open instances of one adapter. */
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

/* Events follow the effects, so that handlers see them. */
static void apply_share(const struct fabric_share *share, uint32_t changes, bool is_first)
{
	roi_device *device = any_device();
	bool keys_changed = false, replays = node.owes_replay && share->reregister;

	device->object.ops->pkeys_set(device, share->pkeys, share->pkey_count, &keys_changed);
	changes |= changes_between(&node.share, share) | (keys_changed ? ROI_PORT_CHANGE_PKEY : 0U);
	node.share = *share;
	node.owes_replay &= !replays;
	if (keys_changed && !share->pkey_count)
		log_warn("the fabric manager's policy puts this node in no partition, so it can reach "
			 "nobody");
	/* New partitions may allow what the manager has refused or ended. */
	if (replays || is_first || (keys_changed && !node.owes_replay)) {
		notices_resubscribe();
		offers_send(replays ? FABRIC_REPLAY : 0);
	}
	if (changes)
		raise_on_members(ROI_PORT_CHANGE_EVENT, changes);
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

void node_describe(struct fabric_node *description)
{
	roi_device *device = any_device();

	*description = (struct fabric_node){
		.id = node.id, .guid = device->attr.guid, .pid = (uint32_t)getpid()};
	gethostname(description->host, sizeof(description->host) - 1);
	snprintf(description->program, sizeof(description->program), "%s",
		 program_invocation_short_name);
	list_gids(device, false, description);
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
	/* A node has one port. */
	if (!list_is_empty(&node.members) && any_device()->adapter != device->adapter)
		return ROI_OK;

	struct member *member = calloc(1, sizeof(*member));
	if (!member)
		return fail(ROI_NO_RESOURCES, "out of memory for an open device");
	member->device = device;
	device->member = member;
	list_append(&node.members, &member->entered);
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

static uint32_t node_port_caps(const roi_device *device)
{
	if (!device->member)
		return 0;
	manager_lock();
	bool reregisters = node.share.reregister;
	manager_unlock();
	return reregisters ? ROI_PORT_CAP_CLNT_REREG : 0;
}

const struct fabric_hooks node_hooks = {
	.device_opening = node_enter,
	.device_closing = node_leave,
	.port_caps = node_port_caps,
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
