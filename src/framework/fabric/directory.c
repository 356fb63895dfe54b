/* The manager's nodes, services, groups and controllers, as roi/fabric.h gives them. */
#include "framework/fabric/directory.h"

#include "base/gid.h"
#include "framework/core/sized.h"
#include "framework/fabric/offer.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_LISTED_CONTROLLERS = 16384 };

static_assert(ROI_MAX_NODE_GIDS == FABRIC_MAX_GIDS && ROI_MAX_SERVICE_DATA == FABRIC_MAX_SERVICE_DATA &&
		      ROI_MAX_CONTROLLER_SERVICES == FABRIC_MAX_CONTROLLER_SERVICES,
	      "the interface's limits are the protocol's");

static roi_status copy_name(char copy[ROI_NAME_SIZE], const char *name)
{
	size_t length = name ? strnlen(name, ROI_NAME_SIZE) : 0;

	if (!length || length == ROI_NAME_SIZE)
		return fail(ROI_INVALID, "a name has 1 to %d bytes", ROI_NAME_SIZE - 1);
	memcpy(copy, name, length + 1);
	return ROI_OK;
}

roi_status query_by_name(struct fabric_query *query, const char *name)
{
	*query = (struct fabric_query){0};
	return copy_name(query->name, name);
}

roi_status query_by_gid(struct fabric_query *query, const roi_gid *gid)
{
	*query = (struct fabric_query){0};
	CHECK_GIVEN(gid);
	if (gid_is_zero(gid))
		return fail(ROI_INVALID, "the GID is all zeros");
	query->gid = *gid;
	return ROI_OK;
}

static roi_status find_by_gid(roi_device *device, uint8_t kind, const roi_gid *gid, int timeout_ms,
			      struct fabric_message *record)
{
	struct fabric_query query;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(query_by_gid(&query, gid));
	return node_find_first(kind, &query, deadline, record);
}

roi_status roi_node_query(roi_device *device, const roi_gid *gid, int timeout_ms, roi_node *node)
{
	struct fabric_message record;

	TRY(SIZED_CHECK(node));
	TRY(find_by_gid(device, FABRIC_FIND_NODES, gid, timeout_ms, &record));

	roi_node found = ROI_STRUCT(roi_node, .id = record.node.id, .guid = record.node.guid,
				    .pid = record.node.pid);
	memcpy(found.host, record.node.host, ROI_NAME_SIZE);
	memcpy(found.program, record.node.program, ROI_NAME_SIZE);
	memcpy(found.identity, record.node.identity, ROI_NAME_SIZE);
	return SIZED_WRITE(node, &found);
}

roi_status roi_node_companions(roi_device *device, const roi_gid *gid, int timeout_ms,
			       roi_gid companions[ROI_MAX_NODE_GIDS], uint32_t *count)
{
	struct fabric_message record;

	CHECK_GIVEN(companions);
	CHECK_GIVEN(count);
	TRY(find_by_gid(device, FABRIC_FIND_NODES, gid, timeout_ms, &record));

	roi_gid asked = *gid;
	*count = 0;
	for (size_t i = 0; i < record.node.gid_count; i++)
		if (!gid_equals(&record.node.gids[i], &asked))
			companions[(*count)++] = record.node.gids[i];
	return ROI_OK;
}

roi_status roi_service_register(roi_device *device, const roi_service *service, int timeout_ms)
{
	roi_service wanted;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_READ(&wanted, service));
	TRY(check_limit(wanted.data_length, ROI_MAX_SERVICE_DATA, "data_length"));
	/* The manager would take the node's first address, which may be another device's. */
	if (gid_is_zero(&wanted.gid) && *device->own_interface) {
		roi_gid_entry first = ROI_STRUCT(roi_gid_entry);

		TRY(roi_gid_query(device, 0, &first));
		wanted.gid = first.gid;
	}

	struct fabric_message offer = {.kind = FABRIC_OFFER_SERVICE,
				       .service = {.id = wanted.id,
						   .gid = wanted.gid,
						   .port = wanted.port,
						   .pkey = wanted.pkey,
						   .data_length = (uint8_t)wanted.data_length}};
	TRY(copy_name(offer.service.name, wanted.name));
	memcpy(offer.service.data, wanted.data, wanted.data_length);
	return offer_make(device, &offer, deadline);
}

roi_status roi_service_deregister(roi_device *device, const char *name, uint64_t id, int timeout_ms)
{
	struct fabric_message offer = {.kind = FABRIC_OFFER_SERVICE, .service.id = id};
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(copy_name(offer.service.name, name));
	return offer_withdraw(device, &offer, deadline);
}

roi_status roi_service_query(roi_device *device, const char *name, int timeout_ms, roi_service *service)
{
	struct fabric_message record;
	struct fabric_query query;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_CHECK(service));
	TRY(query_by_name(&query, name));
	TRY(node_find_first(FABRIC_FIND_SERVICES, &query, deadline, &record));

	const struct fabric_service *given = &record.service;
	roi_service found =
		ROI_STRUCT(roi_service, .id = given->id, .node = given->node, .gid = given->gid,
			   .port = given->port, .pkey = given->pkey, .data_length = given->data_length);
	memcpy(found.name, given->name, ROI_NAME_SIZE);
	memcpy(found.data, given->data, given->data_length);
	return SIZED_WRITE(service, &found);
}

static roi_status give_group(roi_group *group, const struct fabric_group *given)
{
	roi_group found = ROI_STRUCT(roi_group, .gid = given->mgid, .qkey = given->qkey,
				     .members = given->members, .pkey = given->pkey,
				     .traffic_class = given->traffic_class);

	return SIZED_WRITE(group, &found);
}

static roi_status check_multicast(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	if (address_is_multicast(&address))
		return ROI_OK;
	return fail(ROI_INVALID, "%s is not a multicast address", address_text(&address).text);
}

roi_status roi_group_join(roi_device *device, roi_group *group, int timeout_ms)
{
	roi_group wanted;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_READ(&wanted, group));
	TRY(check_multicast(&wanted.gid));

	struct fabric_message offer = {.kind = FABRIC_JOIN,
				       .group = {.mgid = wanted.gid,
						 .qkey = wanted.qkey,
						 .pkey = wanted.pkey,
						 .traffic_class = wanted.traffic_class}};
	TRY(offer_make(device, &offer, deadline));
	return give_group(group, &offer.group);
}

roi_status roi_group_leave(roi_device *device, const roi_gid *gid, int timeout_ms)
{
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	CHECK_GIVEN(gid);
	TRY(check_multicast(gid));
	return offer_withdraw(device, &(struct fabric_message){.kind = FABRIC_JOIN, .group.mgid = *gid},
			      deadline);
}

roi_status roi_group_query(roi_device *device, const roi_gid *gid, int timeout_ms, roi_group *group)
{
	struct fabric_message record;

	TRY(SIZED_CHECK(group));
	TRY(find_by_gid(device, FABRIC_FIND_GROUPS, gid, timeout_ms, &record));
	return give_group(group, &record.group);
}

static roi_status begin_as_agent(roi_device *device, int timeout_ms, uint64_t *deadline)
{
	TRY(node_begin(device, timeout_ms, deadline));
	if (device->client->client_class != ROI_CLASS_DM_AGENT)
		return fail(ROI_DENIED, "the client \"%s\" is not of ROI_CLASS_DM_AGENT",
			    device->client->name);
	return ROI_OK;
}

static roi_status read_controller(struct fabric_controller *ours, const roi_controller *controller)
{
	CHECK_GIVEN(controller);
	TRY(check_limit(controller->service_count, ROI_MAX_CONTROLLER_SERVICES, "service_count"));
	*ours = (struct fabric_controller){
		.guid = controller->guid,
		.vendor = controller->vendor,
		.device = controller->device,
		.io_class = controller->io_class,
		.io_subclass = controller->io_subclass,
		.protocol = controller->protocol,
		.protocol_version = controller->protocol_version,
		.service_count = (uint8_t)controller->service_count,
	};
	for (size_t i = 0; i < controller->service_count; i++) {
		ours->services[i].id = controller->services[i].id;
		TRY(copy_name(ours->services[i].name, controller->services[i].name));
	}
	return copy_name(ours->name, controller->name);
}

static void write_controller(roi_controller *controller, const struct fabric_controller *given)
{
	*controller = (roi_controller){
		.guid = given->guid,
		.node = given->node,
		.gid = given->gid,
		.vendor = given->vendor,
		.device = given->device,
		.io_class = given->io_class,
		.io_subclass = given->io_subclass,
		.protocol = given->protocol,
		.protocol_version = given->protocol_version,
		.service_count = given->service_count,
	};
	memcpy(controller->name, given->name, ROI_NAME_SIZE);
	for (size_t i = 0; i < given->service_count; i++) {
		controller->services[i].id = given->services[i].id;
		memcpy(controller->services[i].name, given->services[i].name, ROI_NAME_SIZE);
	}
}

roi_status roi_controller_advertise(roi_device *device, const roi_controller *controller,
				    int timeout_ms)
{
	struct fabric_message offer = {.kind = FABRIC_OFFER_CONTROLLER};
	uint64_t deadline;

	TRY(begin_as_agent(device, timeout_ms, &deadline));
	TRY(read_controller(&offer.controller, controller));
	return offer_make(device, &offer, deadline);
}

roi_status roi_controller_withdraw(roi_device *device, uint64_t guid, int timeout_ms)
{
	struct fabric_message offer = {.kind = FABRIC_OFFER_CONTROLLER, .controller.guid = guid};
	uint64_t deadline;

	TRY(begin_as_agent(device, timeout_ms, &deadline));
	return offer_withdraw(device, &offer, deadline);
}

static roi_status give_controllers(const struct answer *answer, roi_controller **controllers,
				   uint32_t *count)
{
	if (answer->count > MAX_LISTED_CONTROLLERS)
		return fail(ROI_LIMIT, "there are more than %d controllers", MAX_LISTED_CONTROLLERS);

	roi_controller *list = calloc(answer->count, sizeof(*list));
	if (!list)
		return fail(ROI_NO_RESOURCES, "out of memory for %u controllers", answer->count);
	for (size_t i = 0; i < answer->count; i++)
		write_controller(&list[i], &answer->records[i].controller);
	*controllers = list;
	*count = answer->count;
	return ROI_OK;
}

roi_status roi_controller_list(roi_device *device, const roi_gid *gid, int timeout_ms,
			       roi_controller **controllers, uint32_t *count)
{
	struct answer answer = {.most = MAX_LISTED_CONTROLLERS + 1};
	struct fabric_query query = {0};
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	CHECK_GIVEN(controllers);
	CHECK_GIVEN(count);
	if (gid)
		TRY(query_by_gid(&query, gid));
	TRY(node_find(FABRIC_FIND_CONTROLLERS, &query, deadline, &answer));

	roi_status status = give_controllers(&answer, controllers, count);
	free(answer.records);
	return status;
}

void roi_controller_free(roi_controller *controllers)
{
	free(controllers);
}
