/* Connection handles: binding, listening, dialling and accepting. */
#include "base/netns.h"
#include "framework/core/sized.h"
#include "framework/core/zone.h"
#include "framework/objects/handles.h"

enum {
	ALL_CONNECTION_FLAGS = ROI_CONNECTION_V6_ONLY | ROI_CONNECTION_MANUAL |
			       ROI_CONNECTION_DATAGRAM | ROI_CONNECTION_SHARE_PORT |
			       ROI_CONNECTION_IB_SPACE | ROI_CONNECTION_IPOIB_SPACE |
			       ROI_CONNECTION_ANY_DEVICE | ROI_CONNECTION_CONFIRM,
};

static roi_status make_handle(roi_device *device, roi_zone zone, roi_connection **handle)
{
	TRY(zone_hold(device, zone));

	roi_status status = object_create(handle, sizeof(**handle), KIND_CONNECTION, device);
	if (status) {
		netns_drop(zone);
		return status;
	}

	roi_connection *connection = *handle;
	connection->zone = zone;
	event_source_init(&connection->events, &device->client->queue, &connection->object,
			  connection->slots, CONNECTION_EVENTS);
	event_source_add_line(&connection->events, &connection->line);
	return ROI_OK;
}

static void free_handle(roi_connection *connection)
{
	netns_drop(connection->zone);
	object_destroy(&connection->object);
}

roi_status connection_make(roi_device *device, const roi_connection_attr *attr, uint32_t driver_flags,
			   roi_connection **connection)
{
	roi_connection_attr wanted = {.size = sizeof(wanted)};
	roi_connection *made;

	TRY(object_check(device, KIND_DEVICE));
	if (attr)
		TRY(SIZED_READ(&wanted, attr));
	CHECK_GIVEN(connection);
	TRY(check_flags(wanted.flags, ALL_CONNECTION_FLAGS, "flags"));
	TRY(make_handle(device, wanted.zone, &made));
	made->events.context = wanted.context;
	made->is_look_up = wanted.flags & ROI_CONNECTION_DATAGRAM;
	made->on_any_device = wanted.flags & ROI_CONNECTION_ANY_DEVICE;
	wanted.flags |= driver_flags;

	roi_status status = made->object.ops->connection_create(made, device, &wanted);
	if (status)
		free_handle(made);
	else
		*connection = made;
	return status;
}

roi_status roi_connection_create(roi_device *device, const roi_connection_attr *attr,
				 roi_connection **connection)
{
	return connection_make(device, attr, 0, connection);
}

roi_status roi_driver_connect_request(roi_connection *listener, void *data, roi_connection **request)
{
	roi_connection *made;

	TRY(make_handle(listener->object.device, listener->zone, &made));
	made->is_look_up = listener->is_look_up;
	roi_driver_set(made, data);
	made->on_any_device = listener->on_any_device;
	*request = made;
	event_raise_request(&made->events, &listener->events);
	return ROI_OK;
}

roi_status roi_connection_destroy(roi_connection *connection)
{
	if (object_is_inherited(connection))
		return ROI_OK;
	TRY(object_check(connection, KIND_CONNECTION));
	event_source_mute(&connection->events);
	connection->object.ops->connection_destroy(connection);
	for (struct object *request; (request = event_take_request(&connection->events));) {
		request->ops->connection_destroy((roi_connection *)request);
		free_handle((roi_connection *)request);
	}
	free_handle(connection);
	return ROI_OK;
}

roi_status roi_connection_bind(roi_connection *connection, const struct sockaddr *address)
{
	TRY(object_check(connection, KIND_CONNECTION));
	TRY(check_address(address));
	return connection->object.ops->connection_bind(connection, address);
}

roi_status roi_connection_listen(roi_connection *connection, uint32_t backlog)
{
	TRY(object_check(connection, KIND_CONNECTION));
	TRY(connection->object.ops->connection_listen(connection, backlog));
	connection->listens = true;
	return ROI_OK;
}

static roi_status check_private_data(const roi_device *device, const void *private_data,
				     uint32_t length)
{
	if (length)
		CHECK_GIVEN(private_data);
	return check_limit(length, device->attr.max_private_data, "private_data_length");
}

static roi_status check_qp(const roi_connection *connection, const roi_qp *qp)
{
	const roi_device *device = connection->object.device;

	if (!qp || !connection->on_any_device)
		return object_check_part(qp, KIND_QP, device);
	TRY(object_check(qp, KIND_QP));
	if (qp->object.device->adapter->driver != device->adapter->driver)
		return fail(ROI_INVALID, "the queue pair belongs to a device of another driver");
	return ROI_OK;
}

static roi_status read_params(const roi_connection *connection, roi_connect_params *wanted,
			      const roi_connect_params *params)
{
	const roi_device *device = connection->object.device;

	TRY(SIZED_READ(wanted, params));
	TRY(check_qp(connection, wanted->qp));
	TRY(check_limit(wanted->read_depth, device->attr.max_read_depth, "read_depth"));
	TRY(check_limit(wanted->peer_read_depth, device->attr.max_read_depth, "peer_read_depth"));
	return check_private_data(device, wanted->private_data, wanted->private_data_length);
}

roi_status roi_connection_dial(roi_connection *connection, const struct sockaddr *address,
			       const roi_connect_params *params)
{
	roi_connect_params wanted;

	TRY(object_check(connection, KIND_CONNECTION));
	TRY(check_address(address));
	TRY(read_params(connection, &wanted, params));
	return connection->object.ops->connection_dial(connection, address, &wanted);
}

roi_status roi_connection_accept(roi_connection *request, const roi_connect_params *params)
{
	roi_connect_params wanted;

	TRY(object_check(request, KIND_CONNECTION));
	TRY(read_params(request, &wanted, params));
	return request->object.ops->connection_accept(request, &wanted);
}

roi_status roi_connection_reject(roi_connection *request, const void *private_data, uint32_t length)
{
	TRY(object_check(request, KIND_CONNECTION));
	TRY(check_private_data(request->object.device, private_data, length));
	return request->object.ops->connection_reject(request, private_data, length);
}

roi_status roi_connection_disconnect(roi_connection *connection)
{
	TRY(object_check(connection, KIND_CONNECTION));
	return connection->object.ops->connection_disconnect(connection);
}

roi_status roi_connection_query(roi_connection *connection, roi_connection_info *info)
{
	roi_connection_info found = {.size = sizeof(found)};

	TRY(object_check(connection, KIND_CONNECTION));
	TRY(connection->object.ops->connection_query(connection, &found));
	found.zone = connection->zone;
	return SIZED_WRITE(info, &found);
}

roi_status roi_connection_set_context(roi_connection *connection, void *context)
{
	TRY(object_check(connection, KIND_CONNECTION));
	event_source_set_context(&connection->events, context);
	return ROI_OK;
}
