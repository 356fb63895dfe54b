/* Named services. */
#include "manager/records.h"

#include <string.h>

struct service {
	struct offer offer; /* by name */
	struct fabric_service record;
};

static struct index_search name_key(const char *name)
{
	return (struct index_search){name, strlen(name)};
}

static struct service *held_by(struct node *node, const struct fabric_service *record)
{
	LIST_EACH(link, &node->services.list) {
		struct service *service = CONTAINER_OF(link, struct service, offer.held);

		if (service->record.id == record->id && !strcmp(service->record.name, record->name))
			return service;
	}
	return NULL;
}

static struct service *add_service(struct request *request, const char *name)
{
	struct index *index = &request->directory->services;
	struct node *node = request->client->node;

	if (!request_has_room(request, "services", node->services.count, FABRIC_MAX_SERVICES,
			      index->count, DIRECTORY_MAX_SERVICES))
		return NULL;
	return offer_add(request, sizeof(struct service), index, name_key(name), &node->services);
}

static void remove_service(struct directory *directory, struct service *service)
{
	offer_remove(&service->offer, &directory->services, &service->offer.node->services);
}

static bool is_at_its_node(const struct fabric_service *record, const struct node *node)
{
	return gid_is_zero(&record->gid) || node_has_gid(node, &record->gid);
}

static bool check_offer(struct request *request, const struct fabric_service *record)
{
	const struct node *node = request->client->node;

	if (!*record->name)
		return request_refuse(request, FABRIC_INVALID, "a service needs a name");
	if (!is_at_its_node(record, node))
		return request_refuse(request, FABRIC_INVALID, "%s is not one of the node's addresses",
				      gid_text(&record->gid).text);
	if (record->pkey & PARTITION_MASK && !share_key(&node->share, record->pkey))
		return request_refuse(request, FABRIC_DENIED, "the node is not in partition %#06x",
				      record->pkey & PARTITION_MASK);
	return true;
}

void service_offer(struct request *request)
{
	const struct fabric_service *record = &request->message->service;
	struct service *service = held_by(request->client->node, record);

	if (check_offer(request, record) && (service || (service = add_service(request, record->name))))
		service->record = *record;
}

void service_withdraw(struct request *request)
{
	struct service *service = held_by(request->client->node, &request->message->service);

	if (service)
		remove_service(request->directory, service);
}

void service_remove_all(struct directory *directory, struct node *node)
{
	LIST_EACH(link, &node->services.list)
		remove_service(directory, CONTAINER_OF(link, struct service, offer.held));
}

static bool describe_service(const struct request *request, struct index_entry *entry,
			     struct fabric_message *message)
{
	const struct service *service = CONTAINER_OF(entry, struct service, offer.entry);
	const struct node *asker = request->client->node, *node = service->offer.node;

	if (!is_at_its_node(&service->record, node) || !node->record.gid_count ||
	    (asker && asker != node && !share_reach(&asker->share, &node->share, service->record.pkey)))
		return false;
	message->kind = FABRIC_SERVICE;
	message->service = service->record;
	message->service.node = node->record.id;
	if (gid_is_zero(&service->record.gid))
		message->service.gid = node->record.gids[0];
	return true;
}

void service_find(struct request *request)
{
	const struct fabric_query *query = &request->message->query;
	struct listing listing = {&request->directory->services, name_key(query->name),
				  describe_service};

	if (!request_list(request, &listing) && *query->name && !query->after)
		request_refuse(request, FABRIC_NOT_FOUND, "no service within reach is named \"%s\"",
			       query->name);
}
