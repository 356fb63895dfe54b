/* The I/O controllers that device management agents advertise. */
#include "manager/records.h"

struct controller {
	struct offer offer; /* by GUID */
	struct fabric_controller record;
};

static struct controller *held_by(struct node *node, uint64_t guid)
{
	LIST_EACH(link, &node->controllers.list) {
		struct controller *controller = CONTAINER_OF(link, struct controller, offer.held);

		if (controller->record.guid == guid)
			return controller;
	}
	return NULL;
}

static struct controller *add_controller(struct request *request, uint64_t guid)
{
	struct index *index = &request->directory->controllers;
	struct node *node = request->client->node;

	if (!request_has_room(request, "I/O controllers", node->controllers.count,
			      FABRIC_MAX_CONTROLLERS, index->count, DIRECTORY_MAX_CONTROLLERS))
		return NULL;
	return offer_add(request, sizeof(struct controller), index,
			 (struct index_search){&guid, sizeof guid}, &node->controllers);
}

static void remove_controller(struct directory *directory, struct controller *controller)
{
	offer_remove(&controller->offer, &directory->controllers, &controller->offer.node->controllers);
}

void controller_offer(struct request *request)
{
	const struct fabric_controller *record = &request->message->controller;
	struct controller *controller = held_by(request->client->node, record->guid);

	if (controller || (controller = add_controller(request, record->guid)))
		controller->record = *record;
}

void controller_withdraw(struct request *request)
{
	struct controller *controller =
		held_by(request->client->node, request->message->controller.guid);

	if (controller)
		remove_controller(request->directory, controller);
}

void controller_remove_all(struct directory *directory, struct node *node)
{
	LIST_EACH(link, &node->controllers.list)
		remove_controller(directory, CONTAINER_OF(link, struct controller, offer.held));
}

static bool describe_controller(const struct request *request, struct index_entry *entry,
				struct fabric_message *message)
{
	const struct controller *controller = CONTAINER_OF(entry, struct controller, offer.entry);
	const struct node *node = controller->offer.node;
	const roi_gid *gid = &request->message->query.gid;

	if (!gid_is_zero(gid) && !node_has_gid(node, gid))
		return false;
	message->kind = FABRIC_CONTROLLER;
	message->controller = controller->record;
	message->controller.node = node->record.id;
	message->controller.gid = gid_is_zero(gid) ? node->record.gids[0] : *gid;
	return true;
}

void controller_find(struct request *request)
{
	const struct fabric_query *query = &request->message->query;
	struct listing listing = {.index = &request->directory->controllers,
				  .describe = describe_controller};

	if (!request_list(request, &listing) && !gid_is_zero(&query->gid) && !query->after)
		request_refuse(request, FABRIC_NOT_FOUND, "no I/O controller is at %s",
			       gid_text(&query->gid).text);
}
