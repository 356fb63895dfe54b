/* Opening a device, and asking about it. */
#include "base/checker.h"
#include "base/nics.h"
#include "base/settings.h"
#include "framework/core/sized.h"
#include "framework/host/registry.h"
#include "framework/host/vector.h"
#include "framework/objects/handles.h"
#include "framework/objects/key_pool.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

roi_status roi_device_name(roi_client *client, uint32_t index, char name[ROI_NAME_SIZE])
{
	TRY(object_check(client, KIND_CLIENT));
	CHECK_GIVEN(name);
	return registry_name(index, name) ? ROI_OK
					  : fail(ROI_NOT_FOUND, "there is no device %u", index);
}

static roi_status describe(roi_device *device, roi_device_attr *attr)
{
	*attr = (roi_device_attr){.size = sizeof(*attr)};
	TRY(device->object.ops->device_query(device, attr));
	snprintf(attr->name, sizeof(attr->name), "%s", device->adapter->name);
	snprintf(attr->driver, sizeof(attr->driver), "%s", device->adapter->driver->name);
	attr->handler_ids = vector_count();
	return ROI_OK;
}

static void note_interface(roi_device *device)
{
	const char *name = device->adapter->name;
	int index = nics_find(settings()->nics, name, strlen(name));
	struct nic_spec nic;

	if (index >= 0 && nics_at(settings()->nics, (unsigned)index, &nic))
		memcpy(device->own_interface, nic.interface, sizeof(nic.interface));
}

static roi_status open_adapter(roi_device *device)
{
	const roi_driver_ops *ops = &device->adapter->ops;

	device->object.ops = ops;
	device->events.device_name = device->adapter->name;
	note_interface(device);
	TRY(ops->device_open(device, device->adapter->data));

	roi_status status = describe(device, &device->attr);
	if (!status && (device->attr.flags & ROI_HCA_FAST_REGISTER))
		status = key_pool_stock(device);
	if (!status)
		status = fabric_hooks->device_opening(device);
	if (status) {
		ops->device_close(device);
		key_pool_free(device);
	}
	return status;
}

roi_status roi_device_open(roi_client *client, const char *name, roi_device **device)
{
	TRY(object_check(client, KIND_CLIENT));
	CHECK_GIVEN(device);

	roi_device *made = calloc(1, sizeof(*made));
	if (!made)
		return fail(ROI_NO_RESOURCES, "out of memory for an open device");
	made->object.kind = KIND_DEVICE;
	made->object.generation = fork_generation;
	made->object.device = made;
	made->client = client;
	event_source_init(&made->events, &client->queue, &made->object, made->slots, DEVICE_EVENTS);
	event_source_mute(&made->events);

	roi_status status = registry_claim(made, name ? name : settings()->device);
	if (!status && (status = open_adapter(made)))
		registry_release(made);
	if (status) {
		free(made);
		return status;
	}
	object_use(&made->object, client);
	registry_publish(made);
	*device = made;
	event_source_unmute(&made->events);
	return ROI_OK;
}

roi_status roi_device_close(roi_device *device)
{
	if (object_is_inherited(device))
		return ROI_OK;
	TRY(object_check_unused(device, KIND_DEVICE));
	event_source_mute(&device->events);
	fabric_hooks->device_closing(device);
	device->object.ops->device_close(device);
	registry_release(device);
	key_pool_free(device);
	object_unuse(&device->object, device->client);
	free(device);
	return ROI_OK;
}

roi_status roi_device_query(roi_device *device, roi_device_attr *attr)
{
	roi_device_attr found;

	TRY(object_check(device, KIND_DEVICE));
	TRY(describe(device, &found));
	return SIZED_WRITE(attr, &found);
}

roi_status roi_port_query(roi_device *device, roi_port_attr *attr)
{
	roi_port_attr found = {.size = sizeof(found)};

	TRY(object_check(device, KIND_DEVICE));
	TRY(device->object.ops->port_query(device, &found));
	fabric_hooks->describe_port(device, &found);
	return SIZED_WRITE(attr, &found);
}

roi_status roi_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry)
{
	roi_gid_entry found = {.size = sizeof(found)};

	TRY(object_check(device, KIND_DEVICE));
	TRY(device->object.ops->gid_query(device, index, &found));
	return SIZED_WRITE(entry, &found);
}

roi_status roi_pkey_query(roi_device *device, uint32_t index, uint16_t *pkey)
{
	TRY(object_check(device, KIND_DEVICE));
	CHECK_GIVEN(pkey);
	return device->object.ops->pkey_query(device, index, pkey);
}

void roi_driver_event(void *handle, roi_event_code code, roi_status status)
{
	struct object *object = handle;

	if (checker && status == ROI_CQ_OVERRUN && object->kind == KIND_CQ)
		checker->overflowed(handle);
	if (object->kind == KIND_DEVICE)
		event_raise(&((roi_device *)handle)->events, code, status);
	else if (object->kind == KIND_CQ)
		event_raise(&((roi_cq *)handle)->events, code, status);
	else if (object->kind == KIND_SRQ)
		event_raise(&((roi_srq *)handle)->events, code, status);
	else if (object->kind == KIND_QP)
		event_raise(&((roi_qp *)handle)->events, code, status);
	else if (object->kind == KIND_CONNECTION)
		event_raise(&((roi_connection *)handle)->events, code, status);
}
