#include "framework/host/registry.h"

#include "base/guest/last_thread.h"
#include "base/guest/leaving.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/settings.h"
#include "framework/core/sized.h"
#include "framework/host/vector.h"
#include "stream/tls.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const struct fabric_hooks *_Atomic fabric_hooks;

static pthread_mutex_t start_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list clients = {&clients, &clients};
static struct adapter *adapters[MAX_ADAPTERS];

static void forget_parent(void)
{
	pthread_mutex_init(&start_lock, NULL);
	pthread_mutex_init(&registry_lock, NULL);
	list_init(&clients);
	memset(adapters, 0, sizeof(adapters));
	vectors_forget();
	drivers_forget();
	fabric_hooks->forked();
}

static void start_once(void)
{
	locks_start();
	fd_follow_forks();
	pthread_atfork(NULL, NULL, forget_parent);
}

static void guard_once(void)
{
	if (!fd_guard() || !leaving_guard())
		log_info("close(), dup2(), _exit() and exec will not be seen: %s", error_message());
}

roi_status registry_start(const struct fabric_hooks *hooks)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT, guarded = PTHREAD_ONCE_INIT;

	fabric_hooks = hooks;
	pthread_once(&once, start_once);
	last_thread_follow();
	pthread_mutex_lock(&start_lock);
	roi_status status = settings_load();
	pthread_once(&guarded, guard_once);
	if (!status)
		status = tls_start();
	if (!status)
		status = vectors_plan();
	if (!status)
		status = checking_start();
	if (!status)
		status = drivers_start();
	pthread_mutex_unlock(&start_lock);
	return status;
}

void registry_add_client(roi_client *client)
{
	for (size_t i = 0; i < MAX_ADAPTERS; i++)
		event_source_init(&client->presence[i].events, &client->queue, NULL,
				  client->presence[i].slots, PRESENCE_EVENTS);
	pthread_mutex_lock(&registry_lock);
	list_append(&clients, &client->attached);
	pthread_mutex_unlock(&registry_lock);
}

void registry_remove_client(roi_client *client)
{
	pthread_mutex_lock(&registry_lock);
	list_remove(&client->attached);
	pthread_mutex_unlock(&registry_lock);
}

static bool is_present(size_t index)
{
	return adapters[index] && atomic_load(&adapters[index]->present);
}

/* MAX_ADAPTERS if there is none. An empty name finds the first. */
static size_t find(const char *name)
{
	size_t i = 0;

	ASSERT_LOCKED(&registry_lock);
	while (i < MAX_ADAPTERS && !(is_present(i) && (!*name || !strcmp(adapters[i]->name, name))))
		i++;
	return i;
}

static roi_status refuse_name(const char *name)
{
	char known[CAUSE_SIZE / 2] = "";

	for (size_t i = 0; i < MAX_ADAPTERS; i++)
		if (is_present(i))
			snprintf(known + strlen(known), sizeof(known) - strlen(known), " %s",
				 adapters[i]->name);
	return fail(ROI_NOT_FOUND, "there is no device \"%.64s\"; there are:%s", name, known);
}

roi_status registry_claim(roi_device *device, const char *name)
{
	pthread_mutex_lock(&registry_lock);
	size_t index = find(name);
	roi_status status = index < MAX_ADAPTERS ? ROI_OK : refuse_name(name);
	if (index < MAX_ADAPTERS) {
		device->adapter = adapters[index];
		device->adapter->opens++;
	}
	pthread_mutex_unlock(&registry_lock);
	return status;
}

void registry_publish(roi_device *device)
{
	pthread_mutex_lock(&registry_lock);
	list_append(&device->adapter->devices, &device->opened);
	pthread_mutex_unlock(&registry_lock);
}

void registry_release(roi_device *device)
{
	pthread_mutex_lock(&registry_lock);
	list_remove(&device->opened);
	device->adapter->opens--;
	pthread_mutex_unlock(&registry_lock);
}

bool registry_name(uint32_t index, char name[ROI_NAME_SIZE])
{
	bool found = false;

	pthread_mutex_lock(&registry_lock);
	for (size_t i = 0; i < MAX_ADAPTERS && !found; i++) {
		found = is_present(i) && index-- == 0;
		if (found)
			memcpy(name, adapters[i]->name, ROI_NAME_SIZE);
	}
	pthread_mutex_unlock(&registry_lock);
	return found;
}

void registry_count_resources(struct monitor_device *device)
{
	static const enum kind kinds[RESOURCES] = {
		[RESOURCE_PD] = KIND_PD, [RESOURCE_CQ] = KIND_CQ,
		[RESOURCE_QP] = KIND_QP, [RESOURCE_CONNECTION] = KIND_CONNECTION,
		[RESOURCE_MR] = KIND_MR, [RESOURCE_SRQ] = KIND_SRQ};

	pthread_mutex_lock(&registry_lock);
	for (size_t i = 0; i < MAX_ADAPTERS; i++)
		if (is_present(i) && !strcmp(adapters[i]->name, device->name))
			for (enum resource resource = 0; resource < RESOURCES; resource++)
				device->resources[resource] = adapters[i]->objects[kinds[resource]];
	pthread_mutex_unlock(&registry_lock);
}

static void tell_clients(size_t index, roi_event_code code)
{
	ASSERT_LOCKED(&registry_lock);
	LIST_EACH(node, &clients) {
		struct event_source *events =
			&CONTAINER_OF(node, roi_client, attached)->presence[index].events;

		if (!events->device_name)
			events->device_name = adapters[index]->name;
		event_raise(events, code, ROI_OK);
	}
}

static void tell_devices(struct adapter *adapter, roi_event_code code, uint32_t detail)
{
	ASSERT_LOCKED(&registry_lock);
	LIST_EACH(node, &adapter->devices)
		event_raise(&CONTAINER_OF(node, roi_device, opened)->events, code, detail);
}

static bool has_undelivered_news(size_t index)
{
	LIST_EACH(node, &clients)
		if (!event_source_is_idle(
			    &CONTAINER_OF(node, roi_client, attached)->presence[index].events))
			return true;
	return false;
}

/* A device that returns takes its old place, so that its events merge. MAX_ADAPTERS if full. */
static size_t find_place(const char *name)
{
	size_t place = MAX_ADAPTERS;

	for (size_t i = MAX_ADAPTERS; i-- > 0;) {
		if (adapters[i] && (is_present(i) || adapters[i]->opens))
			continue;
		if (adapters[i] && !strcmp(adapters[i]->name, name))
			return i;
		if (!has_undelivered_news(i))
			place = i;
	}
	return place;
}

static roi_status add_adapter(const roi_driver *driver, const char *name, void *data)
{
	if (find(name) < MAX_ADAPTERS)
		return fail(ROI_BUSY, "there is a device %s already", name);

	size_t index = find_place(name);
	if (index == MAX_ADAPTERS)
		return fail(ROI_LIMIT, "there are %d devices, which is the limit", MAX_ADAPTERS);
	if (!adapters[index] && !(adapters[index] = calloc(1, sizeof(struct adapter))))
		return fail(ROI_NO_RESOURCES, "out of memory for the device %s", name);

	struct adapter *adapter = adapters[index];
	adapter->driver = driver;
	adapter->data = data;
	if (strcmp(adapter->name, name) != 0)
		snprintf(adapter->name, sizeof(adapter->name), "%s", name);
	driver_ops_complete(&adapter->ops, driver->ops);
	checking_wrap(adapter);
	list_init(&adapter->devices);
	atomic_store(&adapter->present, true);
	tell_clients(index, ROI_DEVICE_ARRIVED_EVENT);
	return ROI_OK;
}

roi_status roi_driver_add_device(const roi_driver *driver, const char *name, void *data)
{
	CHECK_GIVEN(driver);
	TRY(check_version(driver->version, "the driver"));
	CHECK_GIVEN(driver->name);
	TRY(SIZED_CHECK(driver->ops));
	if (!name || !*name || strlen(name) >= ROI_NAME_SIZE)
		return fail(ROI_INVALID, "a device's name has 1 to %d bytes", ROI_NAME_SIZE - 1);
	pthread_mutex_lock(&registry_lock);
	roi_status status = add_adapter(driver, name, data);
	pthread_mutex_unlock(&registry_lock);
	return status;
}

void roi_driver_remove_device(const roi_driver *driver, const char *name)
{
	pthread_mutex_lock(&registry_lock);
	size_t index = find(name);
	if (index < MAX_ADAPTERS && adapters[index]->driver == driver) {
		atomic_store(&adapters[index]->present, false);
		tell_devices(adapters[index], ROI_DEVICE_FATAL_EVENT, ROI_DEVICE_GONE);
		tell_clients(index, ROI_DEVICE_LEFT_EVENT);
	}
	pthread_mutex_unlock(&registry_lock);
}

void roi_driver_device_event(const roi_driver *driver, const char *name, roi_event_code code,
			     uint32_t port_changes)
{
	if (code == ROI_PORT_CHANGE_EVENT && (port_changes & ROI_PORT_CHANGE_SGID) && fabric_hooks)
		fabric_hooks->addresses_changed();
	pthread_mutex_lock(&registry_lock);
	size_t index = find(name);
	if (index < MAX_ADAPTERS && adapters[index]->driver == driver)
		tell_devices(adapters[index], code, code == ROI_PORT_CHANGE_EVENT ? port_changes : 0);
	pthread_mutex_unlock(&registry_lock);
}
