/* `roi fabric`: lists what the fabric manager knows. */
#include "base/error.h"
#include "base/gid.h"
#include "base/log.h"
#include "base/settings.h"
#include "cli/common/ask.h"
#include "cli/common/command.h"
#include "cli/common/output.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_COLUMNS = 8, CELL_SIZE = 2048 };

static const char *as_json, *subject_name;

static json_t *json_address(const roi_gid *gid)
{
	return json_string(gid_text(gid).text);
}

/* As text, since many readers of JSON round large numbers. */
static json_t *json_id(uint64_t id)
{
	return json_sprintf("0x%016" PRIx64, id);
}

static json_t *json_pkey(uint16_t pkey)
{
	return pkey ? json_sprintf("0x%04x", pkey) : json_null();
}

static json_t *describe_node(const struct fabric_message *message)
{
	const struct fabric_node *node = &message->node;
	json_t *addresses = json_array(), *pkeys = json_array();

	for (size_t i = 0; i < node->gid_count; i++)
		json_array_append_new(addresses, json_address(&node->gids[i]));
	for (size_t i = 0; i < node->pkey_count; i++)
		json_array_append_new(pkeys, json_pkey(node->pkeys[i]));
	return json_pack("{so so sI so so so so so}", "node", json_id(node->id), "host",
			 json_text(node->host), "pid", (json_int_t)node->pid, "program",
			 json_text(node->program), "guid", json_guid(node->guid), "identity",
			 json_optional(node->identity), "addresses", addresses, "pkeys", pkeys);
}

static json_t *describe_service(const struct fabric_message *message)
{
	const struct fabric_service *service = &message->service;
	char data[2 * FABRIC_MAX_SERVICE_DATA + 1] = "";

	for (size_t i = 0; i < service->data_length; i++)
		snprintf(data + 2 * i, 3, "%02x", service->data[i]);
	return json_pack("{so so so si so so ss}", "name", json_text(service->name), "id",
			 json_id(service->id), "address", json_address(&service->gid), "port",
			 service->port, "pkey", json_pkey(service->pkey), "node",
			 json_id(service->node), "data", data);
}

static json_t *describe_group(const struct fabric_message *message)
{
	const struct fabric_group *group = &message->group;

	return json_pack("{so so so si sI}", "address", json_address(&group->mgid), "qkey",
			 json_sprintf("0x%08x", group->qkey), "pkey", json_pkey(group->pkey),
			 "traffic_class", group->traffic_class, "members", (json_int_t)group->members);
}

static const struct subject {
	const char *name;
	enum fabric_kind request, record;
	json_t *(*describe)(const struct fabric_message *message);
	const char *columns[MAX_COLUMNS];
} subjects[] = {
	{"nodes",
	 FABRIC_FIND_NODES,
	 FABRIC_NODE,
	 describe_node,
	 {"node", "host", "pid", "program", "identity", "pkeys", "addresses"}},
	{"services",
	 FABRIC_FIND_SERVICES,
	 FABRIC_SERVICE,
	 describe_service,
	 {"name", "id", "address", "port", "pkey", "node"}},
	{"groups",
	 FABRIC_FIND_GROUPS,
	 FABRIC_GROUP,
	 describe_group,
	 {"address", "qkey", "pkey", "members"}},
};

static const struct subject *subject;

static void take_record(const struct fabric_message *message, void *rows)
{
	if (message->kind == subject->record)
		json_array_append_new(rows, subject->describe(message));
}

/* Returns the length of what a terminal is shown. */
static size_t write_cell(char cell[CELL_SIZE], const json_t *value)
{
	size_t length = 0;

	if (json_is_integer(value))
		return (size_t)snprintf(cell, CELL_SIZE, "%" JSON_INTEGER_FORMAT,
					json_integer_value(value));
	if (json_string_length(value))
		return log_escape(cell, CELL_SIZE, json_string_value(value));
	for (size_t i = 0; i < json_array_size(value); i++)
		length += (size_t)snprintf(cell + length, CELL_SIZE - length, "%s%s", i ? "," : "",
					   json_string_value(json_array_get(value, i)));
	return length ? length : (size_t)snprintf(cell, CELL_SIZE, "-");
}

static void print_row(const json_t *row, const size_t *widths)
{
	char cell[CELL_SIZE];

	for (size_t column = 0; subject->columns[column]; column++) {
		const char *name = subject->columns[column];

		if (row)
			write_cell(cell, json_object_get(row, name));
		for (size_t i = 0; !row && i <= strlen(name); i++)
			cell[i] = (char)toupper(name[i]);
		printf("%-*s", subject->columns[column + 1] ? (int)widths[column] + 2 : 0, cell);
	}
	putchar('\n');
}

static void print_table(const json_t *rows)
{
	size_t widths[MAX_COLUMNS] = {0};
	char cell[CELL_SIZE];

	for (size_t column = 0; subject->columns[column]; column++) {
		const char *name = subject->columns[column];

		widths[column] = strlen(name);
		for (size_t i = 0; i < json_array_size(rows); i++) {
			size_t width = write_cell(cell, json_object_get(json_array_get(rows, i), name));

			widths[column] = MAX(widths[column], width);
		}
	}
	print_row(NULL, widths);
	for (size_t i = 0; i < json_array_size(rows); i++)
		print_row(json_array_get(rows, i), widths);
}

static roi_status fetch(const char *list, json_t *rows, struct fabric_welcome *welcome)
{
	struct fabric_channel *channel;
	roi_status status = ask_connect(list, &channel, welcome);

	if (status)
		return status;
	status = ask_listing(channel, subject->request, take_record, rows);
	ask_close(channel);
	return status;
}

static int show_subject(void)
{
	const char *list = settings()->manager;
	struct fabric_welcome welcome;

	if (!*list)
		return complain(EXIT_USAGE,
				"name the manager, as in: roi fabric %s --manager 127.0.0.1",
				subject->name);

	json_t *rows = json_array();
	roi_status status = fetch(list, rows, &welcome);

	if (!status && as_json)
		return print_json(rows);
	if (!status)
		print_table(rows);
	if (!status && welcome.grace_ms)
		caution("this master is new, so nodes may still be registering");
	json_decref(rows);
	return status ? complain(status == ROI_INVALID ? EXIT_USAGE : EXIT_FAILURE, "%s",
				 error_message())
		      : EXIT_SUCCESS;
}

static int show_fabric(char **operands)
{
	(void)operands;
	for (subject = subjects; subject_name && subject < subjects + COUNT_OF(subjects); subject++)
		if (!strcmp(subject_name, subject->name))
			return show_subject();
	return complain(EXIT_USAGE,
			"roi fabric lists nodes, services or groups, as in: roi fabric nodes "
			"--manager 127.0.0.1");
}

const struct command fabric_command = {
	.name = "fabric",
	.synopsis = "nodes|services|groups --manager ADDR [--json] [SETTINGS]",
	.summary = "List a fabric's nodes, services or multicast groups",
	.description =
		"Asks whichever of the managers is master. A node is a process that has opened the "
		"device with --manager.",
	.examples = "  roi fabric nodes --manager 127.0.0.1\n"
		    "  roi fabric services --manager a:7470,b:7470,c:7470 --json\n",
	.flags = (const struct flag[]){{"json", NULL, "Print an array of objects.", &as_json}, {0}},
	.settings = (const char *const[]){"manager", "tls-ca", "tls-cert", "tls-key", "tls-names",
					  "log", NULL},
	.subject = &subject_name,
	.run = show_fabric,
};
