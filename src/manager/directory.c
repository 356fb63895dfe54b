#include "base/clock.h"
#include "manager/records.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

struct index_search gid_key(const roi_gid *gid)
{
	return (struct index_search){gid, gid_is_zero(gid) ? 0 : sizeof *gid};
}

static bool in_grace(const struct request *request)
{
	return request->now < request->directory->grace_end;
}

bool request_is_news(const struct request *request)
{
	return !(request->message->flags & FABRIC_REPLAY) || !in_grace(request);
}

bool request_refuse(struct request *request, enum fabric_result result, const char *format, ...)
{
	va_list arguments;

	if (result == FABRIC_NOT_FOUND && in_grace(request))
		result = FABRIC_NOT_YET;
	request->done.result = (uint8_t)result;
	va_start(arguments, format);
	vsnprintf(request->done.cause, sizeof request->done.cause, format, arguments);
	va_end(arguments);
	return false;
}

bool request_has_room(struct request *request, const char *what, size_t held, size_t most_held,
		      size_t total, size_t most_total)
{
	if (held >= most_held)
		return request_refuse(request, FABRIC_LIMIT, "a node has at most %zu %s", most_held,
				      what);
	return total < most_total ||
	       request_refuse(request, FABRIC_LIMIT, "a fabric has at most %zu %s", most_total, what);
}

void request_reply(struct request *request, struct fabric_message *message)
{
	message->id = request->message->id;
	request->client->ops->send(request->client, message);
}

size_t request_list(struct request *request, const struct listing *listing)
{
	struct index_entry *entry =
		index_first(listing->index, listing->key, request->message->query.after);
	struct fabric_message message = {0};
	uint64_t last = 0;
	size_t count = 0;

	for (; entry; entry = index_next(listing->index, listing->key, entry)) {
		if (!listing->describe(request, entry, &message))
			continue;
		if (count == FABRIC_PAGE) {
			request->done.next = last;
			break;
		}
		request_reply(request, &message);
		last = entry->serial;
		count++;
	}
	return count;
}

void directory_notify(struct directory *directory, uint32_t topic, const struct node *node,
		      const roi_gid *gid)
{
	struct fabric_message message = {.kind = FABRIC_NOTICE,
					 .notice = {topic, node->record.id, *gid}};

	if (!directory->master)
		return;
	LIST_EACH(link, &directory->subscribers) {
		struct client *client = CONTAINER_OF(link, struct client, subscribed);

		if (client->topics & topic)
			client->ops->send(client, &message);
	}
}

static void greet(struct request *request)
{
	const struct directory *directory = request->directory;
	const struct fabric_message *message = request->message;
	uint64_t grace = in_grace(request) ? directory->grace_end - request->now : 0;
	struct fabric_message welcome = {
		.kind = FABRIC_WELCOME,
		.welcome = {FABRIC_VERSION, directory->master, DIRECTORY_LEASE_MS,
			    (uint32_t)((grace + MILLISECOND - 1) / MILLISECOND)}};

	if (message->kind != FABRIC_HELLO || message->hello.magic != FABRIC_MAGIC)
		request_refuse(request, FABRIC_INVALID, "the first message is not a hello");
	else if (message->hello.version < FABRIC_VERSION)
		request_refuse(request, FABRIC_UNSUPPORTED, "this manager speaks version %d",
			       FABRIC_VERSION);
	else if (!directory->master)
		request_refuse(request, FABRIC_NOT_MASTER, "it is not the master%s%s",
			       directory->why_unfit ? ": " : "",
			       directory->why_unfit ? directory->why_unfit : "");
	else
		request_reply(request, &welcome);
	request->client->greeted = request->done.result == FABRIC_OK;
}

static void greet_again(struct request *request)
{
	request_refuse(request, FABRIC_INVALID, "a connection has one hello");
}

static void note_heartbeat(struct request *request)
{
	(void)request;
}

static void subscribe(struct request *request)
{
	struct client *client = request->client;

	client->topics = request->message->topics;
	list_remove(&client->subscribed);
	if (client->topics)
		list_append(&request->directory->subscribers, &client->subscribed);
}

static const struct handler {
	void (*answer)(struct request *request);
	bool needs_node;
} handlers[] = {
	[FABRIC_HELLO] = {greet_again, false},
	[FABRIC_HEARTBEAT] = {note_heartbeat, false},
	[FABRIC_REGISTER] = {node_register, false},
	[FABRIC_SUBSCRIBE] = {subscribe, false},
	[FABRIC_FIND_PATH] = {node_find_path, true},
	[FABRIC_FIND_NODES] = {node_find, false},
	[FABRIC_FIND_SERVICES] = {service_find, false},
	[FABRIC_FIND_GROUPS] = {group_find, false},
	[FABRIC_FIND_CONTROLLERS] = {controller_find, false},
	[FABRIC_OFFER_SERVICE] = {service_offer, true},
	[FABRIC_WITHDRAW_SERVICE] = {service_withdraw, true},
	[FABRIC_JOIN] = {group_join, true},
	[FABRIC_LEAVE] = {group_leave, true},
	[FABRIC_OFFER_CONTROLLER] = {controller_offer, true},
	[FABRIC_WITHDRAW_CONTROLLER] = {controller_withdraw, true},
};

static void dispatch(struct request *request)
{
	uint8_t kind = request->message->kind;

	if (!request->client->greeted)
		greet(request);
	else if (kind >= COUNT_OF(handlers) || !handlers[kind].answer)
		request_refuse(request, FABRIC_UNSUPPORTED, "this manager knows no request %u", kind);
	else if (handlers[kind].needs_node && !request->client->node)
		request_refuse(request, FABRIC_INVALID, "only a registered node may ask that");
	else
		handlers[kind].answer(request);
}

void directory_answer(struct directory *directory, struct client *client, const char *identity,
		      const struct fabric_message *message, uint64_t now)
{
	struct request request = {directory, client, identity, message, now, {0}};

	if (!message->id) {
		directory_dismiss(directory, client, FABRIC_INVALID, "a request has id 0");
		return;
	}
	dispatch(&request);
	request_reply(&request, &(struct fabric_message){.kind = FABRIC_DONE, .done = request.done});
	if (!client->greeted)
		client->ops->dismiss(client, request.done.cause);
}

void directory_drop(struct directory *directory, struct client *client)
{
	struct node *node = client->node;

	list_remove(&client->subscribed);
	if (!node)
		return;
	group_leave_all(directory, node);
	directory_notify(directory, FABRIC_NODE_WENT, node, &node->record.gids[0]);
	node_remove(directory, node);
}

void directory_dismiss(struct directory *directory, struct client *client, enum fabric_result result,
		       const char *cause)
{
	struct fabric_message farewell = {.kind = FABRIC_DONE, .done.result = (uint8_t)result};

	snprintf(farewell.done.cause, sizeof farewell.done.cause, "%s", cause);
	directory_drop(directory, client);
	client->ops->send(client, &farewell);
	client->ops->dismiss(client, cause);
}

void directory_init(struct directory *directory, const struct policy *policy)
{
	*directory = (struct directory){.policy = policy};
	index_init(&directory->nodes);
	index_init(&directory->addresses);
	index_init(&directory->services);
	index_init(&directory->groups);
	index_init(&directory->controllers);
	list_init(&directory->subscribers);
}

void directory_lead(struct directory *directory, uint64_t master, uint64_t now)
{
	directory->master = master;
	directory->grace_end = now + directory->policy->grace_ms * MILLISECOND;
}

void directory_stand_by(struct directory *directory)
{
	directory->master = 0;
}

void directory_set_policy(struct directory *directory, const struct policy *policy)
{
	directory->policy = policy;
	LIST_EACH(link, &directory->nodes.all)
		node_apply_policy(directory, CONTAINER_OF(link, struct node, entry.among_all));
}
