#include "framework/node.h"

#include "base/address.h"
#include "base/random.h"
#include "base/settings.h"
#include "framework/sized.h"

#include <assert.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
	WAITING_NOTICES = 256,
	FIRST_TIMEOUT_MS = 5000,
	MANAGERS_TOPICS =
		FABRIC_NODE_CAME | FABRIC_NODE_WENT | FABRIC_GROUP_CREATED | FABRIC_GROUP_DELETED,
	ALL_TOPICS = MANAGERS_TOPICS | ROI_NOTICE_MANAGER_LOST | ROI_NOTICE_MANAGER_BACK,
};

static_assert(MANAGERS_TOPICS == ROI_NOTICE_MANAGER_LOST - 1, "topics keep their values on the wire");

/* An open device. */
struct member {
	struct list entered;
	roi_device *device;
	bool is_open; /* so that changes are news to it */
	uint32_t topics;
	uint32_t first_notice, notice_count, missed;
	struct fabric_notice notices[WAITING_NOTICES];
};

struct offer {
	struct list kept;
	const struct member *member;
	uint64_t serial;
	struct fabric_message request;
};

static struct {
	uint64_t id; /* 0 until the first member enters, and the rest is set up */
	struct list members, offers;
	uint64_t last_serial;
	uint64_t master;
	struct fabric_share share;
	bool owes_replay;
} node;

void node_forget(void)
{
	memset(&node, 0, sizeof(node));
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

/* Notices. */

static void post_notice(struct member *member, const struct fabric_notice *notice)
{
	if (member->notice_count == WAITING_NOTICES) {
		member->first_notice++;
		member->notice_count--;
		member->missed++;
	}
	member->notices[(member->first_notice + member->notice_count++) % WAITING_NOTICES] = *notice;
	event_raise(&member->device->events, ROI_NOTICE_EVENT, ROI_OK);
}

static void spread_notice(const struct fabric_notice *notice)
{
	LIST_EACH(link, &node.members) {
		struct member *member = CONTAINER_OF(link, struct member, entered);

		if (member->topics & notice->topic)
			post_notice(member, notice);
	}
	manager_wake();
}

void node_take_notice(const struct fabric_notice *notice)
{
	if ((notice->topic & MANAGERS_TOPICS) && !(notice->topic & (notice->topic - 1)))
		spread_notice(notice);
}

static struct fabric_message subscription(void)
{
	struct fabric_message request = {.kind = FABRIC_SUBSCRIBE};

	LIST_EACH(link, &node.members)
		request.topics |= CONTAINER_OF(link, struct member, entered)->topics & MANAGERS_TOPICS;
	return request;
}

roi_status roi_notice_subscribe(roi_device *device, uint32_t topics, int timeout_ms)
{
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(check_flags(topics, ALL_TOPICS, "topics"));
	manager_lock();
	device->member->topics = topics;
	struct fabric_message request = subscription();
	roi_status status = manager_ask(&request, deadline, &(struct answer){0});
	manager_unlock();
	return status;
}

static bool take_notice(struct member *member, roi_notice *notice)
{
	if (!member->notice_count)
		return false;

	const struct fabric_notice *oldest = &member->notices[member->first_notice++ % WAITING_NOTICES];
	*notice = ROI_STRUCT(roi_notice, .topic = oldest->topic, .missed = member->missed,
			     .node = oldest->node, .gid = oldest->gid);
	member->notice_count--;
	member->missed = 0;
	return true;
}

roi_status roi_notice_get(roi_device *device, int timeout_ms, roi_notice *notice)
{
	uint64_t deadline;
	roi_notice next;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_CHECK(notice));
	manager_lock();
	while (!device->member->notice_count && manager_await(deadline))
		;
	bool taken = take_notice(device->member, &next);
	manager_unlock();
	return taken ? SIZED_WRITE(notice, &next) : fail(ROI_TIMEOUT, "no notice came in time");
}

/* Offers. */

static bool same_key(const struct fabric_message *a, const struct fabric_message *b)
{
	if (a->kind != b->kind)
		return false;
	if (a->kind == FABRIC_OFFER_SERVICE)
		return a->service.id == b->service.id && !strcmp(a->service.name, b->service.name);
	if (a->kind == FABRIC_JOIN)
		return !memcmp(&a->group.mgid, &b->group.mgid, sizeof(roi_gid));
	return a->controller.guid == b->controller.guid;
}

/* The latest with that key: a member's, or with NULL anyone's. */
static struct offer *find_offer(const struct member *member, const struct fabric_message *key)
{
	for (struct list *link = node.offers.prev; link != &node.offers; link = link->prev) {
		struct offer *offer = CONTAINER_OF(link, struct offer, kept);

		if ((!member || offer->member == member) && same_key(&offer->request, key))
			return offer;
	}
	return NULL;
}

static void drop_offer(struct offer *offer)
{
	list_remove(&offer->kept);
	free(offer);
}

/* What the manager must hear once a member's offer has gone. Another member's may take its place. */
static struct fabric_message withdrawal(struct fabric_message offer)
{
	const struct offer *other = find_offer(NULL, &offer);

	if (other)
		return other->request;
	offer.kind = offer.kind == FABRIC_OFFER_SERVICE ? FABRIC_WITHDRAW_SERVICE
		     : offer.kind == FABRIC_JOIN	? FABRIC_LEAVE
							: FABRIC_WITHDRAW_CONTROLLER;
	return offer;
}

/* The manager checks this too, but offers are kept while it is away. */
static roi_status check_room(const struct fabric_message *request)
{
	uint32_t count = 0, limit = request->kind == FABRIC_OFFER_SERVICE ? FABRIC_MAX_SERVICES
				    : request->kind == FABRIC_JOIN	  ? FABRIC_MAX_JOINS
									  : FABRIC_MAX_CONTROLLERS;

	LIST_EACH(link, &node.offers)
		count += CONTAINER_OF(link, struct offer, kept)->request.kind == request->kind;
	return count < limit
		       ? ROI_OK
		       : fail(ROI_LIMIT, "this process has %u of those, which is the limit", limit);
}

static roi_status make_offer(const struct member *member, struct fabric_message *request,
			     uint64_t deadline)
{
	struct offer *offer = find_offer(member, request);
	struct fabric_message before = offer ? offer->request : (struct fabric_message){0};
	struct answer answer = {.most = 1};
	uint64_t serial = ++node.last_serial;

	if (!offer) {
		TRY(check_room(request));
		if (!(offer = calloc(1, sizeof(*offer))))
			return fail(ROI_NO_RESOURCES, "out of memory for a registration");
	}
	list_remove(&offer->kept);
	*offer = (struct offer){.member = member, .serial = serial, .request = *request};
	list_append(&node.offers, &offer->kept);

	roi_status status = manager_ask(request, deadline, &answer);
	if (answer.count)
		request->group = answer.records->group;
	free(answer.records);

	/* Another thread may have replaced or withdrawn it meanwhile. */
	offer = find_offer(member, request);
	if (!offer || offer->serial != serial || status == ROI_IBMF_TIMEOUT)
		return status;
	if (status && !before.kind)
		drop_offer(offer);
	else
		offer->request = status ? before : *request;
	return status;
}

roi_status node_offer(roi_device *device, struct fabric_message *offer, uint64_t deadline)
{
	manager_lock();
	roi_status status = make_offer(device->member, offer, deadline);
	manager_unlock();
	return status;
}

roi_status node_withdraw(roi_device *device, const struct fabric_message *offer, uint64_t deadline)
{
	struct answer answer = {0};

	manager_lock();
	struct offer *own = find_offer(device->member, offer);
	if (own)
		drop_offer(own);

	struct fabric_message request = withdrawal(*offer);
	roi_status status = manager_ask(&request, deadline, &answer);
	manager_unlock();
	return status;
}

static void send_offers(uint8_t flags)
{
	struct fabric_message request = subscription();

	if (request.topics)
		manager_tell(request);
	LIST_EACH(link, &node.offers) {
		request = CONTAINER_OF(link, struct offer, kept)->request;
		request.flags = flags;
		manager_tell(request);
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
static void apply_share(const struct fabric_share *share, uint32_t changes)
{
	roi_device *device = any_device();
	bool keys_changed = false;

	device->object.ops->pkeys_set(device, share->pkeys, share->pkey_count, &keys_changed);
	changes |= changes_between(&node.share, share) | (keys_changed ? ROI_PORT_CHANGE_PKEY : 0U);
	node.share = *share;
	if (changes)
		raise_on_members(ROI_PORT_CHANGE_EVENT, changes);
	if (node.owes_replay && share->reregister) {
		node.owes_replay = false;
		send_offers(FABRIC_REPLAY);
		raise_on_members(ROI_CLNT_REREG_EVENT, ROI_OK);
	}
}

void node_take_share(const struct fabric_share *share)
{
	apply_share(share, 0);
}

void node_find_manager(uint64_t master, const struct fabric_share *share, bool again)
{
	uint32_t changes = master != node.master ? ROI_PORT_CHANGE_SM_LID : 0;

	node.master = master;
	node.owes_replay = again;
	if (!again)
		send_offers(0);
	apply_share(share, changes);
	spread_notice(&(struct fabric_notice){.topic = ROI_NOTICE_MANAGER_BACK});
}

void node_lose_manager(void)
{
	spread_notice(&(struct fabric_notice){.topic = ROI_NOTICE_MANAGER_LOST});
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
		if (!memcmp(&description->gids[i], gid, sizeof(*gid)))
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
	list_init(&node.offers);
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

roi_status node_enter(roi_device *device)
{
	if (!*settings()->manager || !device->object.ops->pkeys_set)
		return ROI_OK;
	manager_lock();
	roi_status status = add_member(device);
	manager_unlock();
	if (status)
		node_leave(device);
	return status;
}

static void withdraw_all(const struct member *member)
{
	LIST_EACH(link, &node.offers) {
		struct offer *offer = CONTAINER_OF(link, struct offer, kept);
		struct fabric_message request = offer->request;

		if (offer->member == member) {
			drop_offer(offer);
			manager_tell(withdrawal(request));
		}
	}
	if (member->topics)
		manager_tell(subscription());
}

void node_leave(roi_device *device)
{
	struct member *member = device->member;

	if (!member)
		return;
	manager_lock();
	list_remove(&member->entered);
	if (list_is_empty(&node.members))
		manager_stop();
	withdraw_all(member);
	manager_unlock();
	device->member = NULL;
	free(member);
}

uint32_t node_port_caps(const roi_device *device)
{
	if (!device->member)
		return 0;
	manager_lock();
	bool reregisters = node.share.reregister;
	manager_unlock();
	return reregisters ? ROI_PORT_CAP_CLNT_REREG : 0;
}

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
