/* Records of memory regions, and of the latest that were deregistered. */
#include "check/records.h"

#include <search.h>
#include <stdlib.h>

enum { PAST_REGIONS = 4096, PEER_WRITES = ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_ATOMIC };

struct region *region_find(const roi_driver_ops *driver, uint32_t local_key)
{
	struct name **found =
		tfind(&(struct name){driver, local_key}, &records.regions_by_key, compare_names);

	assert(records_lock_is_mine());
	return found ? CONTAINER_OF(*found, struct region, name) : NULL;
}

struct piece piece_of(const struct region *region, const roi_sge *sge)
{
	struct piece piece = {.key = sge->key};

	if (region && sge->address >= region->iova && sge->length <= region->memory.length &&
	    sge->address - region->iova <= region->memory.length - sge->length)
		piece.memory = (struct range){region->memory.start + (sge->address - region->iova),
					      sge->length};
	return piece;
}

static const struct region *newest_in(const struct list *regions, const roi_driver_ops *driver,
				      uint32_t key)
{
	for (const struct list *node = regions->prev; node != regions; node = node->prev) {
		const struct region *region = CONTAINER_OF(node, struct region, link);

		if (region->name.driver == driver &&
		    (region->name.number == key || region->remote_key == key))
			return region;
	}
	return NULL;
}

void finding_add_key(struct finding *finding, const roi_driver_ops *driver, uint32_t key)
{
	const struct region *region = newest_in(&records.regions, driver, key);

	if (!region && !(region = newest_in(&records.past_regions, driver, key)))
		return;
	finding_add_place(finding, "registered", region->record.created);
	finding_add_place(finding, "deregistered", region->deregistered);
	finding_add_place(finding, "unmapped", region->unmapped);
	finding_add_place(finding, "freed", region->freed);
}

/* A window may grant what its region does not. */
static bool peer_may_write(const struct region *region)
{
	return region->access & (PEER_WRITES | ROI_ACCESS_BIND);
}

static void enter(roi_mr *mr, const roi_driver_region *given, const roi_driver_keys *keys,
		  const struct stack *stack)
{
	struct region *region = record_create(mr, sizeof(*region), "a memory region", stack);

	region->name = (struct name){DRIVER(mr), keys->local};
	region->remote_key = keys->remote;
	region->memory = (struct range){(uintptr_t)given->address, given->is_null ? 0 : given->length};
	region->iova = given->iova;
	region->access = given->access;
	region->on_demand = given->on_demand;
	list_append(&records.regions, &region->link);
	records_index(&region->name, &records.regions_by_key, compare_names);
	records.peer_writable_regions += peer_may_write(region);
	if (!region->on_demand)
		release_watch(region->memory, 1);
}

static void remember(struct region *region)
{
	list_append(&records.past_regions, &region->link);
	if (records.past_region_count < PAST_REGIONS) {
		records.past_region_count++;
		return;
	}

	struct region *oldest = CONTAINER_OF(records.past_regions.next, struct region, link);

	list_remove(&oldest->link);
	free(oldest);
}

static bool uses_key(const struct request *request, const struct name *key)
{
	for (uint32_t i = 0; request->queue->driver == key->driver && i < request->count; i++)
		if (request->pieces[i].key == key->number)
			return true;
	return false;
}

/* An adapter may not have read the buffer yet, though roi has. */
static void abandon_sources(const struct region *region)
{
	LIST_EACH(node, &records.sources) {
		struct request *request = CONTAINER_OF(node, struct request, use);

		if (!uses_key(request, &region->name))
			continue;
		list_remove(&request->use);
		if (request->signalled && !request->queue->stopped)
			report(WARNING("memory-in-use", {"deregistered", region->deregistered},
				       {"posted", request->posted}),
			       "key %#x is deregistered before the completion of %s is polled",
			       region->name.number, request_text(request).text);
	}
}

static void retire(struct region *region, const struct stack *stack)
{
	region->deregistered = stack;
	abandon_sources(region);
	list_remove(&region->record.link);
	list_remove(&region->link);
	/* The driver may have given the key to another thread already. */
	if (region_find(region->name.driver, region->name.number) == region)
		tdelete(&region->name, &records.regions_by_key, compare_names);
	records.peer_writable_regions -= peer_may_write(region);
	if (!region->on_demand)
		release_watch(region->memory, -1);
	remember(region);
}

/* The handle's earlier region, if any, gives way to `region`, if any. */
static roi_status note_change(roi_status status, roi_mr *mr, const roi_driver_region *region,
			      const roi_driver_keys *keys)
{
	struct region *earlier = RECORD(mr);

	if (status || (!earlier && !region))
		return status;

	const struct stack *stack = stack_here();

	records_lock();
	*host.record_of(mr) = NULL;
	if (earlier)
		retire(earlier, stack);
	if (region)
		enter(mr, region, keys, stack);
	records_unlock();
	return ROI_OK;
}

static roi_status mr_register(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
			      roi_driver_keys *keys)
{
	return note_change(DRIVER(mr)->mr_register(mr, pd, region, keys), mr, region, keys);
}

static roi_status mr_reregister(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
				roi_driver_keys *keys)
{
	return note_change(DRIVER(mr)->mr_reregister(mr, pd, region, keys), mr, region, keys);
}

static roi_status mr_deregister(roi_mr *mr)
{
	return note_change(DRIVER(mr)->mr_deregister(mr), mr, NULL, NULL);
}

void regions_wrap(roi_driver_ops *ops)
{
	ops->mr_register = mr_register;
	ops->mr_reregister = mr_reregister;
	ops->mr_deregister = mr_deregister;
}
