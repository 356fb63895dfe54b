/* Multicast groups. One lasts as long as it has members. */
#include "manager/records.h"

#include <stdlib.h>

struct group {
	struct index_entry entry; /* by MGID */
	struct fabric_group record;
};

struct membership {
	struct list held;
	struct group *group;
};

static struct membership *membership_of(struct node *node, const roi_gid *mgid)
{
	LIST_EACH(link, &node->memberships.list) {
		struct membership *membership = CONTAINER_OF(link, struct membership, held);

		if (gid_equals(&membership->group->record.mgid, mgid))
			return membership;
	}
	return NULL;
}

static struct group *group_at(struct directory *directory, const roi_gid *mgid)
{
	struct index_entry *entry =
		index_first(&directory->groups, (struct index_search){mgid, sizeof *mgid}, 0);

	return entry ? CONTAINER_OF(entry, struct group, entry) : NULL;
}

static bool check_join(struct request *request, const struct group *group)
{
	const struct fabric_group *asked = &request->message->group;
	uint16_t partition = (group ? group->record.pkey : asked->pkey) & PARTITION_MASK;
	union address address = address_from_gid(&asked->mgid, 0);

	if (!address_is_multicast(&address))
		return request_refuse(request, FABRIC_INVALID, "%s is not a multicast address",
				      gid_text(&asked->mgid).text);
	if (!share_key(&request->client->node->share, partition))
		return request_refuse(request, FABRIC_DENIED,
				      "the node is not in the group's partition");
	if (asked->pkey & PARTITION_MASK && (asked->pkey & PARTITION_MASK) != partition)
		return request_refuse(request, FABRIC_CONFLICT, "the group is in partition %#06x",
				      partition);
	if (group && group->record.qkey && asked->qkey && asked->qkey != group->record.qkey)
		return request_refuse(request, FABRIC_CONFLICT, "the group has the Q_Key %#x",
				      group->record.qkey);
	return true;
}

static struct group *create_group(struct request *request)
{
	const struct fabric_group *asked = &request->message->group;
	const struct node *node = request->client->node;
	struct group *group = calloc(1, sizeof *group);

	if (!group || !index_add(&request->directory->groups, &group->entry, gid_key(&asked->mgid))) {
		free(group);
		return NULL;
	}
	group->record = *asked;
	group->record.members = 0;
	group->record.pkey = share_key(&node->share, asked->pkey) | FABRIC_FULL_MEMBER;
	if (request_is_news(request))
		directory_notify(request->directory, FABRIC_GROUP_CREATED, node, &asked->mgid);
	return group;
}

/* `group` is NULL if there is none yet. Returns it, or NULL having refused. */
static struct group *add_member(struct request *request, struct group *group)
{
	struct holdings *held = &request->client->node->memberships;

	if (!request_has_room(request, "groups", held->count, FABRIC_MAX_JOINS,
			      group ? 0 : request->directory->groups.count, DIRECTORY_MAX_GROUPS))
		return NULL;

	struct membership *membership = calloc(1, sizeof *membership);

	if (!membership || (!group && !(group = create_group(request)))) {
		free(membership);
		request_refuse(request, FABRIC_LIMIT, "the manager is out of memory");
		return NULL;
	}
	membership->group = group;
	group->record.members++;
	list_append(&held->list, &membership->held);
	held->count++;
	return group;
}

/* The first to join, or to join again after a takeover, may not have known them. */
static void fill_in_unknowns(struct fabric_group *record, const struct fabric_group *asked)
{
	if (!record->qkey)
		record->qkey = asked->qkey;
	if (!record->traffic_class)
		record->traffic_class = asked->traffic_class;
}

void group_join(struct request *request)
{
	const roi_gid *mgid = &request->message->group.mgid;
	struct group *group = group_at(request->directory, mgid);

	if (!check_join(request, group))
		return;
	if (!membership_of(request->client->node, mgid))
		group = add_member(request, group);
	if (!group)
		return;
	fill_in_unknowns(&group->record, &request->message->group);
	request_reply(request, &(struct fabric_message){.kind = FABRIC_GROUP, .group = group->record});
}

static void end_membership(struct directory *directory, struct node *node,
			   struct membership *membership)
{
	struct group *group = membership->group;

	list_remove(&membership->held);
	node->memberships.count--;
	free(membership);
	if (--group->record.members)
		return;
	directory_notify(directory, FABRIC_GROUP_DELETED, node, &group->record.mgid);
	index_remove(&directory->groups, &group->entry);
	free(group);
}

void group_leave(struct request *request)
{
	struct node *node = request->client->node;
	struct membership *membership = membership_of(node, &request->message->group.mgid);

	if (membership)
		end_membership(request->directory, node, membership);
}

void group_leave_forbidden(struct directory *directory, struct node *node)
{
	LIST_EACH(link, &node->memberships.list) {
		struct membership *membership = CONTAINER_OF(link, struct membership, held);

		if (!share_key(&node->share, membership->group->record.pkey))
			end_membership(directory, node, membership);
	}
}

void group_leave_all(struct directory *directory, struct node *node)
{
	LIST_EACH(link, &node->memberships.list)
		end_membership(directory, node, CONTAINER_OF(link, struct membership, held));
}

static bool describe_group(const struct request *request, struct index_entry *entry,
			   struct fabric_message *message)
{
	(void)request;
	message->kind = FABRIC_GROUP;
	message->group = CONTAINER_OF(entry, struct group, entry)->record;
	return true;
}

void group_find(struct request *request)
{
	const struct fabric_query *query = &request->message->query;
	struct listing listing = {&request->directory->groups, gid_key(&query->gid), describe_group};

	if (!request_list(request, &listing) && listing.key.length && !query->after)
		request_refuse(request, FABRIC_NOT_FOUND, "there is no group %s",
			       gid_text(&query->gid).text);
}
