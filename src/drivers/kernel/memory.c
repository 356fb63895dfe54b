/* Protection domains, regions and address handles. */
#include "drivers/kernel/kernel.h"

#include <string.h>

/* The hop limit of a route that names none. */
enum { DEFAULT_HOP_LIMIT = 64 };

_Static_assert((int)ROI_ACCESS_LOCAL_WRITE == IBV_ACCESS_LOCAL_WRITE &&
		       (int)ROI_ACCESS_REMOTE_WRITE == IBV_ACCESS_REMOTE_WRITE &&
		       (int)ROI_ACCESS_REMOTE_READ == IBV_ACCESS_REMOTE_READ &&
		       (int)ROI_ACCESS_REMOTE_ATOMIC == IBV_ACCESS_REMOTE_ATOMIC,
	       "rights keep InfiniBand's values");

unsigned kernel_access(unsigned access)
{
	return access & (ROI_ACCESS_LOCAL_WRITE | ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_READ |
			 ROI_ACCESS_REMOTE_ATOMIC);
}

struct ibv_ah_attr kernel_route_to_verbs(const roi_route *route)
{
	struct ibv_ah_attr attr = {
		.grh = {.flow_label = route->flow_label,
			.sgid_index = (uint8_t)route->source_gid_index,
			.hop_limit = route->hop_limit ? route->hop_limit : DEFAULT_HOP_LIMIT,
			.traffic_class = route->traffic_class},
		.is_global = 1,
		.port_num = KERNEL_PORT,
	};
	memcpy(attr.grh.dgid.raw, route->gid.raw, sizeof(attr.grh.dgid.raw));
	return attr;
}

static roi_status pd_create(roi_pd *handle, roi_device *device_handle)
{
	const struct kernel_device *device = roi_driver_get(device_handle);
	struct ibv_pd *pd = stock.ibv_alloc_pd(device->context);
	if (!pd)
		return stock_fail("ibv_alloc_pd", 0);
	roi_driver_set(handle, pd);
	return ROI_OK;
}

static void pd_destroy(roi_pd *handle)
{
	stock.ibv_dealloc_pd(roi_driver_get(handle));
}

static roi_status mr_register(roi_mr *handle, roi_pd *pd, const roi_driver_region *region,
			      roi_driver_keys *keys)
{
	unsigned access = kernel_access(region->access);
	if (region->relaxed)
		access |= IBV_ACCESS_RELAXED_ORDERING;
	/* The kernel pins the pages, so they cannot go missing later. */
	struct ibv_mr *mr = stock.ibv_reg_mr_iova2(roi_driver_get(pd), region->address, region->length,
						   region->iova, access);
	if (!mr)
		return stock_fail("ibv_reg_mr", 0);
	*keys = (roi_driver_keys){mr->lkey, mr->rkey};
	roi_driver_set(handle, mr);
	return ROI_OK;
}

/* ibv_rereg_mr() may fail half-way, and few devices have it. */
static roi_status mr_reregister(roi_mr *handle, roi_pd *pd, const roi_driver_region *region,
				roi_driver_keys *keys)
{
	struct ibv_mr *old = roi_driver_get(handle);
	roi_status status = mr_register(handle, pd, region, keys);
	if (status == ROI_OK)
		stock.ibv_dereg_mr(old);
	return status;
}

static roi_status mr_deregister(roi_mr *handle)
{
	return stock_check("ibv_dereg_mr", stock.ibv_dereg_mr(roi_driver_get(handle)));
}

static roi_status ah_create(roi_ah *handle, roi_pd *pd, const roi_route *route)
{
	struct ibv_ah_attr attr = kernel_route_to_verbs(route);
	struct ibv_ah *ah = stock.ibv_create_ah(roi_driver_get(pd), &attr);
	if (!ah)
		return stock_fail("ibv_create_ah", 0);
	roi_driver_set(handle, ah);
	return ROI_OK;
}

static void ah_destroy(roi_ah *handle)
{
	stock.ibv_destroy_ah(roi_driver_get(handle));
}

void kernel_memory_ops(roi_driver_ops *ops)
{
	ops->pd_create = pd_create;
	ops->pd_destroy = pd_destroy;
	ops->mr_register = mr_register;
	ops->mr_reregister = mr_reregister;
	ops->mr_deregister = mr_deregister;
	ops->ah_create = ah_create;
	ops->ah_destroy = ah_destroy;
}
