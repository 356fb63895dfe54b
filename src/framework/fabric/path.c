/* Paths to nodes. The manager knows the node and the partition, and the zone's routes the way. */
#include "base/gid.h"
#include "framework/core/sized.h"
#include "framework/core/zone.h"
#include "framework/fabric/directory.h"
#include "framework/objects/handles.h"

#include <stdlib.h>

static roi_gid gid_of(const struct sockaddr_storage *storage)
{
	union address address = {0};

	address_from_sockaddr(&address, (const struct sockaddr *)storage);
	return address_gid(&address);
}

static roi_status ask_for_path(const roi_gid *gid, uint16_t pkey, uint64_t deadline,
			       struct fabric_path *given)
{
	struct fabric_message record;
	struct fabric_query query;

	TRY(query_by_gid(&query, gid));
	query.pkey = pkey & (FABRIC_FULL_MEMBER - 1);
	TRY(node_find_first(FABRIC_FIND_PATH, &query, deadline, &record));
	*given = record.path;
	return ROI_OK;
}

/* 0 if the table lacks the address, as it does those of other zones. */
static uint32_t find_gid_index(roi_device *device, roi_gid gid)
{
	uint32_t index;

	return device_find_gid(device, &gid, &index) ? index : 0;
}

/* Adds what a queue pair needs to a path from the routes. */
static roi_status give_path(roi_device *device, roi_path *found, uint16_t pkey, roi_path *path)
{
	found->gid = gid_of(&found->destination);
	found->source_gid_index = found->zone ? 0 : find_gid_index(device, gid_of(&found->source));
	found->pkey = pkey;
	if (!device_find_partition(device, pkey, &found->pkey_index))
		return fail(ROI_DENIED, "the port is not in partition %#x", pkey);
	return SIZED_WRITE(path, found);
}

/* Asked for any partition, the manager may pick one that only another of the node's ports is in. */
static roi_status ask_for_own_path(roi_device *device, const roi_gid *gid, uint16_t pkey,
				   uint64_t deadline, struct fabric_path *given)
{
	uint16_t index, own;
	roi_status status = ask_for_path(gid, pkey, deadline, given);

	if (status || pkey || device_find_partition(device, given->pkey, &index))
		return status;
	for (index = 0; device->object.ops->pkey_query(device, index, &own) == ROI_OK; index++)
		if (own && (status = ask_for_path(gid, own, deadline, given)) != ROI_DENIED)
			return status;
	return fail(ROI_DENIED, "%s is in no partition that reaches %s", device->attr.name,
		    gid_text(gid).text);
}

static roi_status find_path(roi_device *device, roi_zone zone, const union address *destination,
			    uint16_t pkey, uint64_t deadline, roi_path *path)
{
	roi_gid gid = address_gid(destination);
	roi_path found = {.size = sizeof(found)};
	struct fabric_path given;

	TRY(SIZED_CHECK(path));
	TRY(ask_for_own_path(device, &gid, pkey, deadline, &given));
	TRY(roi_path_query(device, zone, &destination->any, &found));
	return give_path(device, &found, given.pkey, path);
}

roi_status roi_path_by_gid(roi_device *device, const roi_gid *gid, uint16_t pkey, int timeout_ms,
			   roi_path *path)
{
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	CHECK_GIVEN(gid);

	union address destination = address_from_gid(gid, 0);
	return find_path(device, 0, &destination, pkey, deadline, path);
}

roi_status roi_path_by_address(roi_device *device, roi_zone zone, const struct sockaddr *destination,
			       uint16_t pkey, int timeout_ms, roi_path *path)
{
	union address target;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(address_read(&target, destination));
	return find_path(device, zone, &target, pkey, deadline, path);
}

roi_status roi_path_by_service(roi_device *device, const char *name, int timeout_ms, roi_path *path)
{
	struct answer offers = {.most = FABRIC_PAGE};
	struct fabric_query query;
	uint64_t deadline;
	roi_status status = ROI_NOT_FOUND;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(query_by_name(&query, name));
	TRY(node_find(FABRIC_FIND_SERVICES, &query, deadline, &offers));
	/* The oldest offer that can be reached. */
	for (size_t i = 0; i < offers.count && status && status != ROI_IBMF_TIMEOUT; i++) {
		const struct fabric_service *service = &offers.records[i].service;
		union address destination = address_from_gid(&service->gid, service->port);

		status = find_path(device, 0, &destination, service->pkey, deadline, path);
	}
	free(offers.records);
	return status;
}

/* A path to one of the node's addresses that is not the primary. */
static roi_status route_apart(roi_device *device, const roi_path *primary, const roi_gid *gid,
			      roi_path *found)
{
	roi_gid first_gid = gid_of(&primary->destination);
	union address first;

	if (gid_equals(gid, &first_gid))
		return roi_path_query_alternate(device, primary, found);
	address_from_sockaddr(&first, (const struct sockaddr *)&primary->destination);

	union address destination = address_from_gid(gid, address_port(&first));
	return roi_path_query(device, primary->zone, &destination.any, found);
}

/* Another address behind another interface is best. Next is any other address, since the routes bring
 * answers from the same address back by the primary's interface. */
static roi_status choose_alternate(roi_device *device, const roi_path *primary,
				   const struct fabric_node *node, roi_path *best)
{
	roi_gid first_gid = gid_of(&primary->destination);
	unsigned best_merit = 0;

	for (size_t i = 0; i < node->gid_count; i++) {
		roi_path found = {.size = sizeof(found)};

		if (route_apart(device, primary, &node->gids[i], &found))
			continue;

		unsigned merit = (gid_equals(&node->gids[i], &first_gid) ? 0U : 2U) +
				 (found.interface_index != primary->interface_index);
		if (merit > best_merit) {
			*best = found;
			best_merit = merit;
		}
	}
	return best_merit ? ROI_OK : fail(ROI_UNREACHABLE, "there is no other path to that node");
}

static bool node_has(const struct fabric_node *node, roi_gid gid)
{
	for (size_t i = 0; i < node->gid_count; i++)
		if (gid_equals(&node->gids[i], &gid))
			return true;
	return false;
}

roi_status roi_alternate_by_gid(roi_device *device, const roi_path *primary, const roi_gid *gid,
				int timeout_ms, roi_path *path)
{
	roi_path first, found = {.size = sizeof(found)};
	struct fabric_path given;
	uint64_t deadline;

	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_READ(&first, primary));
	TRY(SIZED_CHECK(path));
	TRY(check_address((struct sockaddr *)&first.destination));

	roi_gid first_gid = gid_of(&first.destination);
	TRY(ask_for_path(gid ? gid : &first_gid, first.pkey, deadline, &given));
	if (!node_has(&given.node, first_gid))
		return fail(ROI_INVALID, "that address is another node's than the primary path's");
	TRY(gid ? route_apart(device, &first, gid, &found)
		: choose_alternate(device, &first, &given.node, &found));
	return give_path(device, &found, given.pkey, path);
}

roi_status roi_alternate_by_address(roi_device *device, const roi_path *primary,
				    const struct sockaddr *destination, int timeout_ms, roi_path *path)
{
	union address target;

	if (!destination)
		return roi_alternate_by_gid(device, primary, NULL, timeout_ms, path);
	TRY(address_read(&target, destination));

	roi_gid gid = address_gid(&target);
	return roi_alternate_by_gid(device, primary, &gid, timeout_ms, path);
}

roi_status roi_alternate_set(roi_qp *qp, const roi_path *path, int timeout_ms)
{
	roi_qp_params params = {.size = sizeof(params)};
	struct fabric_path given;
	roi_path wanted;
	uint64_t deadline;
	uint16_t pkey;

	TRY(object_check(qp, KIND_QP));

	roi_device *device = qp->object.device;
	TRY(node_begin(device, timeout_ms, &deadline));
	TRY(SIZED_READ(&wanted, path));
	TRY(check_address((struct sockaddr *)&wanted.destination));
	if (wanted.zone)
		return fail(ROI_NOT_SUPPORTED, "only connections in zone 0 migrate");
	TRY(roi_qp_query(qp, NULL, &params));
	TRY(roi_pkey_query(device, params.pkey_index, &pkey));

	roi_route *route = &params.alternate_route;
	*route = params.route;
	route->gid = gid_of(&wanted.destination);
	route->source_gid_index = find_gid_index(device, gid_of(&wanted.source));
	TRY(ask_for_path(&route->gid, pkey, deadline, &given));
	params.migration = ROI_MIGRATION_REARM;
	return roi_qp_modify(qp, &params, ROI_QP_SET_ALTERNATE_ROUTE | ROI_QP_SET_MIGRATION);
}
