/* Nodes, their addresses, and the paths between them. */
#include "manager/records.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct index_search id_key(const uint64_t *id)
{
	return (struct index_search){id, sizeof *id};
}

static struct node *owner_of(struct index_entry *address)
{
	return CONTAINER_OF(address, struct node_address, entry)->node;
}

bool node_has_gid(const struct node *node, const roi_gid *gid)
{
	for (size_t i = 0; i < node->record.gid_count; i++)
		if (gid_equals(&node->record.gids[i], gid))
			return true;
	return false;
}

static void free_addresses(struct directory *directory, struct node_address *addresses, size_t count)
{
	for (size_t i = 0; i < count; i++)
		index_remove(&directory->addresses, &addresses[i].entry);
	free(addresses);
}

/* False if out of memory, and then nothing has changed. */
static bool set_record(struct directory *directory, struct node *node, const struct fabric_node *record)
{
	struct node_address *addresses = calloc(MAX(record->gid_count, 1U), sizeof *addresses);

	if (!addresses)
		return false;
	for (size_t i = 0; i < record->gid_count; i++) {
		addresses[i].node = node;
		if (!index_add(&directory->addresses, &addresses[i].entry, gid_key(&record->gids[i]))) {
			free_addresses(directory, addresses, i);
			return false;
		}
	}
	free_addresses(directory, node->addresses, node->record.gid_count);
	node->addresses = addresses;
	node->record = *record;
	return true;
}

void node_remove(struct directory *directory, struct node *node)
{
	service_remove_all(directory, node);
	controller_remove_all(directory, node);
	free_addresses(directory, node->addresses, node->record.gid_count);
	index_remove(&directory->nodes, &node->entry);
	node->client->node = NULL;
	free(node);
}

static struct node *add_node(struct request *request, const struct fabric_node *record)
{
	struct directory *directory = request->directory;
	struct node *node = calloc(1, sizeof *node);

	if (!node)
		return NULL;
	node->client = request->client;
	list_init(&node->services.list);
	list_init(&node->memberships.list);
	list_init(&node->controllers.list);
	if (index_add(&directory->nodes, &node->entry, id_key(&record->id)) &&
	    set_record(directory, node, record))
		return node;
	node_remove(directory, node);
	return NULL;
}

/* Its earlier connection may have been cut without a word. */
static bool replace_namesake(struct request *request, const struct fabric_node *record)
{
	struct index_entry *entry = index_first(&request->directory->nodes, id_key(&record->id), 0);
	struct node *old = entry ? CONTAINER_OF(entry, struct node, entry) : NULL;

	if (old && strcmp(old->record.identity, record->identity) != 0)
		return request_refuse(request, FABRIC_DENIED, "a node of another identity has that id");
	if (old)
		directory_dismiss(request->directory, old->client, FABRIC_CONFLICT,
				  "the node has registered on another connection");
	return true;
}

static bool check_record(struct request *request, const struct fabric_node *record)
{
	const struct node *node = request->client->node;

	if (!record->id || (node && node->record.id != record->id))
		return request_refuse(request, FABRIC_INVALID, "a node keeps one id, which is not 0");
	if (request->identity && strlen(request->identity) >= sizeof record->identity)
		return request_refuse(request, FABRIC_LIMIT, "an identity has at most %d bytes",
				      ROI_NAME_SIZE - 1);
	for (size_t i = 0; i < record->gid_count; i++)
		if (gid_is_zero(&record->gids[i]))
			return request_refuse(request, FABRIC_INVALID, "a GID is all zeros");
	return true;
}

/* An address may be on several interfaces. */
static void drop_repeated_gids(struct fabric_node *record)
{
	uint8_t kept = 0;

	for (size_t i = 0; i < record->gid_count; i++) {
		size_t same = 0;

		while (same < kept && !gid_equals(&record->gids[same], &record->gids[i]))
			same++;
		if (same == kept)
			record->gids[kept++] = record->gids[i];
	}
	record->gid_count = kept;
}

void node_register(struct request *request)
{
	struct directory *directory = request->directory;
	struct fabric_node record = request->message->node;
	struct node *node = request->client->node;
	bool is_new = !node;

	snprintf(record.identity, sizeof record.identity, "%s",
		 request->identity ? request->identity : "");
	drop_repeated_gids(&record);
	if (!check_record(request, &record) || (is_new && !replace_namesake(request, &record)))
		return;
	if (is_new ? !(node = add_node(request, &record)) : !set_record(directory, node, &record)) {
		request_refuse(request, FABRIC_LIMIT, "the manager is out of memory");
		return;
	}
	request->client->node = node;
	node->share = policy_share(directory->policy, &record);
	group_leave_forbidden(directory, node);
	if (is_new && request_is_news(request))
		directory_notify(directory, FABRIC_NODE_CAME, node, &record.gids[0]);
	request_reply(request, &(struct fabric_message){.kind = FABRIC_SHARE, .share = node->share});
}

static bool shares_equal(const struct fabric_share *a, const struct fabric_share *b)
{
	return a->dscp == b->dscp && a->timeout_ms == b->timeout_ms &&
	       a->manager_barred == b->manager_barred && a->reregister == b->reregister &&
	       !memcmp(a->pkeys, b->pkeys, sizeof a->pkeys) &&
	       !memcmp(a->addresses, b->addresses, sizeof a->addresses);
}

void node_apply_policy(struct directory *directory, struct node *node)
{
	struct fabric_message push = {.kind = FABRIC_SHARE,
				      .share = policy_share(directory->policy, &node->record)};

	if (shares_equal(&node->share, &push.share))
		return;
	node->share = push.share;
	node->client->ops->send(node->client, &push);
	group_leave_forbidden(directory, node);
}

static bool describe_node(const struct request *request, struct index_entry *entry,
			  struct fabric_message *message)
{
	bool by_gid = !gid_is_zero(&request->message->query.gid);
	const struct node *node = by_gid ? owner_of(entry) : CONTAINER_OF(entry, struct node, entry);

	message->kind = FABRIC_NODE;
	message->node = node->record;
	message->node.pkey_count = node->share.pkey_count;
	memcpy(message->node.pkeys, node->share.pkeys, sizeof message->node.pkeys);
	return true;
}

static void refuse_unknown(struct request *request)
{
	request_refuse(request, FABRIC_NOT_FOUND, "no node has the address %s",
		       gid_text(&request->message->query.gid).text);
}

void node_find(struct request *request)
{
	struct directory *directory = request->directory;
	const struct fabric_query *query = &request->message->query;
	struct index_search key = gid_key(&query->gid);
	struct listing listing = {key.length ? &directory->addresses : &directory->nodes, key,
				  describe_node};

	if (!request_list(request, &listing) && key.length && !query->after)
		refuse_unknown(request);
}

/* The address's own partitions come first, since the peer's others may be those of another port. */
static uint16_t reach(const struct node *asker, const struct node *peer,
		      const struct fabric_query *query)
{
	struct fabric_share narrow;

	fabric_share_of_address(&narrow, &peer->share, &query->gid);

	uint16_t pkey = share_reach(&asker->share, &narrow, query->pkey);

	return pkey ? pkey : share_reach(&asker->share, &peer->share, query->pkey);
}

void node_find_path(struct request *request)
{
	struct index *addresses = &request->directory->addresses;
	const struct fabric_query *query = &request->message->query;
	struct index_search key = {&query->gid, sizeof query->gid};
	struct index_entry *entry = index_first(addresses, key, 0);

	if (!entry) {
		refuse_unknown(request);
		return;
	}
	for (; entry; entry = index_next(addresses, key, entry)) {
		const struct node *peer = owner_of(entry);
		uint16_t pkey = reach(request->client->node, peer, query);

		if (pkey) {
			request_reply(request, &(struct fabric_message){
						       .kind = FABRIC_PATH,
						       .path = {pkey, share_key(&peer->share, pkey),
								peer->record}});
			return;
		}
	}
	request_refuse(request, FABRIC_DENIED,
		       "the policy allows no path to %s: both ends need the partition, and one must be "
		       "a full member",
		       gid_text(&query->gid).text);
}

void *offer_add(struct request *request, size_t size, struct index *index, struct index_search key,
		struct holdings *held)
{
	struct offer *offer = calloc(1, size);

	if (!offer || !index_add(index, &offer->entry, key)) {
		free(offer);
		request_refuse(request, FABRIC_LIMIT, "the manager is out of memory");
		return NULL;
	}
	offer->node = request->client->node;
	list_append(&held->list, &offer->held);
	held->count++;
	return offer;
}

void offer_remove(struct offer *offer, struct index *index, struct holdings *held)
{
	index_remove(index, &offer->entry);
	list_remove(&offer->held);
	held->count--;
	free(offer);
}
