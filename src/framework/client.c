/* Attaching and detaching clients, and giving them their events. */
#include "base/fd.h"
#include "base/log.h"
#include "base/settings.h"
#include "framework/core/sized.h"
#include "framework/fabric/node.h"
#include "framework/host/registry.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static roi_status read_client_attr(roi_client_attr *wanted, const roi_client_attr *attr)
{
	CHECK_GIVEN(attr);
	TRY(check_version(attr->version, "the client"));
	TRY(SIZED_READ(wanted, attr));
	if ((unsigned)wanted->client_class > ROI_CLASS_DM_AGENT)
		return fail(ROI_INVALID, "there is no client class %d", wanted->client_class);
	if (!wanted->name || !*wanted->name || strlen(wanted->name) >= ROI_NAME_SIZE)
		return fail(ROI_INVALID, "a client's name has 1 to %d bytes", ROI_NAME_SIZE - 1);
	return ROI_OK;
}

roi_status roi_setting_set(const char *name, const char *value)
{
	CHECK_GIVEN(name);
	CHECK_GIVEN(value);
	return settings_choose(name, value);
}

roi_status roi_attach(const roi_client_attr *attr, roi_client **client)
{
	roi_client_attr wanted;

	TRY(read_client_attr(&wanted, attr));
	CHECK_GIVEN(client);
	TRY(registry_start(&node_hooks));

	roi_client *made = calloc(1, sizeof(*made));
	if (!made)
		return fail(ROI_NO_RESOURCES, "out of memory for a new client");

	roi_status status = event_queue_open(&made->queue, wanted.handler, wanted.context);
	if (status) {
		free(made);
		return status;
	}
	made->object.kind = KIND_CLIENT;
	made->object.generation = fork_generation;
	made->client_class = wanted.client_class;
	snprintf(made->name, sizeof(made->name), "%s", wanted.name);
	log_debug("client \"%s\" of class %d attached", made->name, made->client_class);
	*client = made;
	registry_add_client(made);
	return ROI_OK;
}

roi_status roi_detach(roi_client *client)
{
	if (object_is_inherited(client))
		return ROI_OK;
	TRY(object_check_unused(client, KIND_CLIENT));
	registry_remove_client(client);
	event_queue_close(&client->queue, client);
	return ROI_OK;
}

roi_status roi_event_get(roi_client *client, int timeout_ms, roi_event *event)
{
	roi_event next;

	TRY(object_check(client, KIND_CLIENT));
	TRY(SIZED_CHECK(event));
	if (client->queue.handler)
		return fail(ROI_BAD_STATE, "the client \"%s\" has a handler, which takes its events",
			    client->name);
	TRY(event_queue_get(&client->queue, deadline_after(timeout_ms), &next));
	return SIZED_WRITE(event, &next);
}

int roi_event_fd(roi_client *client)
{
	return object_check(client, KIND_CLIENT) ? -1 : fd_number(client->queue.doorbell.fd);
}
