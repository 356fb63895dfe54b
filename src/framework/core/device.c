#include "framework/core/device.h"

#include "base/gid.h"
#include "wire/fabric.h"

roi_status check_version(uint32_t version, const char *who)
{
	if (version != ROI_INTERFACE_VERSION)
		return fail(ROI_BAD_VERSION,
			    "%s declares interface version %u, and libroi has version %d", who, version,
			    ROI_INTERFACE_VERSION);
	return ROI_OK;
}

bool device_find_partition(roi_device *device, uint16_t wanted, uint16_t *index)
{
	uint16_t pkey;

	for (*index = 0; device->object.ops->pkey_query(device, *index, &pkey) == ROI_OK; ++*index)
		if (pkey && !((pkey ^ wanted) & (FABRIC_FULL_MEMBER - 1)))
			return true;
	return false;
}

bool device_find_gid(roi_device *device, const roi_gid *wanted, uint32_t *index)
{
	roi_port_attr port = {.size = sizeof(port)};

	device->object.ops->port_query(device, &port);
	for (uint32_t i = 0; i < port.gids; i++) {
		roi_gid_entry entry = {.size = sizeof(entry)};

		if (!device->object.ops->gid_query(device, i, &entry) &&
		    gid_equals(&entry.gid, wanted)) {
			*index = i;
			return true;
		}
	}
	return false;
}

roi_status device_require(const roi_device *device, uint32_t flag, const char *feature)
{
	if (!(device->attr.flags & flag))
		return fail(ROI_NOT_SUPPORTED, "%s has no %s", device->attr.name, feature);
	return ROI_OK;
}
