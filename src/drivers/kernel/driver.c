/* The plug-in's entry point, and its table of operations. */
#include "drivers/kernel/kernel.h"

static roi_driver_ops operations = {.size = sizeof(roi_driver_ops)};

static roi_status start(const roi_driver *driver)
{
	if (!stock_has_devices())
		return ROI_OK;
	roi_status status = stock_load();
	if (status != ROI_OK)
		return status;
	/* The list is kept, since it owns the devices. */
	struct ibv_device **devices = stock.ibv_get_device_list(NULL);
	if (!devices)
		return stock_fail("ibv_get_device_list", 0);
	for (; *devices && status == ROI_OK; devices++)
		status = roi_driver_add_device(driver, (*devices)->name, *devices);
	return status;
}

__attribute__((constructor)) static void gather_operations(void)
{
	kernel_device_ops(&operations);
	kernel_memory_ops(&operations);
	kernel_cq_ops(&operations);
	kernel_qp_ops(&operations);
	kernel_srq_ops(&operations);
	kernel_work_ops(&operations);
	kernel_connection_ops(&operations);
}

const roi_driver roi_driver_plugin = {
	.version = ROI_INTERFACE_VERSION,
	.size = sizeof(roi_driver),
	.name = "kernel",
	.ops = &operations,
	.start = start,
};
