/* `roi devices`: lists the devices and their addresses. */
#include "base/gid.h"
#include "cli/common/command.h"
#include "cli/common/output.h"

#include <roi/roi.h>
#include <stdio.h>

static const char *as_json;

static json_t *addresses_json(roi_device *device, uint32_t count)
{
	json_t *list = json_array();

	for (uint32_t index = 0; index < count; index++) {
		roi_gid_entry entry = {.size = sizeof(entry)};

		if (roi_gid_query(device, index, &entry) != ROI_OK)
			continue;
		json_array_append_new(list, json_pack("{sI ss so}", "index", (json_int_t)index,
						      "address", gid_text(&entry.gid).text, "interface",
						      json_text(entry.interface)));
	}
	return list;
}

static const char *profile_of(const roi_device_attr *attr)
{
	if (attr->flags & ROI_HCA_IWARP)
		return "iwarp";
	return attr->flags & ROI_HCA_LIDS ? "ib" : "roce";
}

static json_t *json_lid(uint16_t lid)
{
	return lid ? json_integer(lid) : json_null();
}

static roi_status describe(roi_device *device, json_t *list)
{
	roi_device_attr attr = {.size = sizeof(attr)};
	roi_port_attr port = {.size = sizeof(port)};
	roi_status status;

	if ((status = roi_device_query(device, &attr)) || (status = roi_port_query(device, &port)))
		return status;
	json_array_append_new(
		list, json_pack("{so so ss so ss sI so so so}", "name", json_text(attr.name), "driver",
				json_text(attr.driver), "profile", profile_of(&attr), "guid",
				json_guid(attr.guid), "state", port.active ? "active" : "down", "mtu",
				(json_int_t)port.mtu, "lid", json_lid(port.lid), "sm_lid",
				json_lid(port.sm_lid), "gids", addresses_json(device, port.gids)));
	return ROI_OK;
}

static int describe_all(roi_client *client, json_t *list)
{
	int status = EXIT_SUCCESS;
	char name[ROI_NAME_SIZE];

	for (uint32_t index = 0; roi_device_name(client, index, name) == ROI_OK; index++) {
		roi_device *device = NULL;

		if (roi_device_open(client, name, &device) || describe(device, list))
			status = complain(EXIT_FAILURE, "%s: %s", name, roi_last_error());
		if (device)
			roi_device_close(device);
	}
	return status;
}

static const char *text_at(const json_t *object, const char *key)
{
	return json_string_value(json_object_get(object, key));
}

static json_int_t number_at(const json_t *object, const char *key)
{
	return json_integer_value(json_object_get(object, key));
}

static void print_device(const json_t *device)
{
	const json_t *gids = json_object_get(device, "gids");

	print_column(text_at(device, "name"), 0);
	printf(": %s, driver ", text_at(device, "state"));
	print_column(text_at(device, "driver"), 0);
	printf(", profile %s, MTU %" JSON_INTEGER_FORMAT ", GUID %s", text_at(device, "profile"),
	       number_at(device, "mtu"), text_at(device, "guid"));
	if (number_at(device, "lid"))
		printf(", LID %" JSON_INTEGER_FORMAT, number_at(device, "lid"));
	printf("\n  GID  %-16sADDRESS\n", "INTERFACE");
	for (size_t i = 0; i < json_array_size(gids); i++) {
		const json_t *gid = json_array_get(gids, i);

		printf("  %-5" JSON_INTEGER_FORMAT, number_at(gid, "index"));
		print_column(text_at(gid, "interface"), 16);
		print_column(text_at(gid, "address"), 0);
		putchar('\n');
	}
}

static int show_devices(char **operands)
{
	roi_client *client;

	(void)operands;
	if (roi_attach(&ROI_CLIENT(.name = "roi devices"), &client))
		return complain(EXIT_FAILURE, "%s", roi_last_error());
	json_t *list = json_array();
	int status = describe_all(client, list);
	roi_detach(client);

	if (as_json)
		return print_json(list) ? EXIT_FAILURE : status;
	for (size_t i = 0; i < json_array_size(list); i++)
		print_device(json_array_get(list, i));
	json_decref(list);
	return status;
}

const struct command devices_command = {
	.name = "devices",
	.synopsis = "[--json] [SETTINGS]",
	.summary = "Show the RDMA devices and their addresses",
	.description = "Shows the devices that a program under `roi run` sees. A GID is one of this "
		       "host's IP addresses, and programs that ask for a GID index take the number "
		       "beside it. `roi run ibv_devinfo -v` shows a device's limits.",
	.examples = "  roi devices\n"
		    "  roi devices --interface eth0 --json\n",
	.flags = (const struct flag[]){{"json", NULL, "Print an array of objects.", &as_json}, {0}},
	.run = show_devices,
};
