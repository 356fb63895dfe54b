/* Inside the directory: its records, and the handler of each request. */
#pragma once

#include "base/gid.h"
#include "manager/directory.h"

/* What one node holds of one kind. */
struct holdings {
	struct list list;
	size_t count;
};

struct node {
	struct index_entry entry; /* by id */
	struct client *client;
	struct fabric_node record;
	struct fabric_share share;
	struct node_address *addresses; /* one for each GID */
	struct holdings services, memberships, controllers;
};

struct node_address {
	struct index_entry entry; /* by GID */
	struct node *node;
};

/* What a service's or a controller's record starts with. */
struct offer {
	struct index_entry entry;
	struct list held;
	struct node *node;
};

struct request {
	struct directory *directory;
	struct client *client;
	const char *identity;
	const struct fabric_message *message;
	uint64_t now;
	struct fabric_done done;
};

/* How one kind of record is searched. */
struct listing {
	struct index *index;
	struct index_search key;
	/* Fills in the message, or returns false to leave the entry out. */
	bool (*describe)(const struct request *request, struct index_entry *entry,
			 struct fabric_message *message);
};

/* Makes the request fail. Returns false. */
bool request_refuse(struct request *request, enum fabric_result result, const char *format, ...)
	PRINTF_LIKE(3);

/* Sends a record of the answer. */
void request_reply(struct request *request, struct fabric_message *message);

/* Sends the page that the query asks for, and returns how many records that was. */
size_t request_list(struct request *request, const struct listing *listing);

/* Whether one more may be added, both to a node's and to the fabric's. Otherwise it refuses. */
bool request_has_room(struct request *request, const char *what, size_t held, size_t most_held,
		      size_t total, size_t most_total);

/* Makes a zeroed record of `size` bytes, in the index and among the node's. NULL having refused. */
void *offer_add(struct request *request, size_t size, struct index *index, struct index_search key,
		struct holdings *held);
void offer_remove(struct offer *offer, struct index *index, struct holdings *held);

/* False for what a new master hears again in its grace period. */
bool request_is_news(const struct request *request);

void directory_notify(struct directory *directory, uint32_t topic, const struct node *node,
		      const roi_gid *gid);

/* All zeros matches everything. */
struct index_search gid_key(const roi_gid *gid);

void node_register(struct request *request);
void node_find(struct request *request);
void node_find_path(struct request *request);
void node_apply_policy(struct directory *directory, struct node *node);
void node_remove(struct directory *directory, struct node *node);
bool node_has_gid(const struct node *node, const roi_gid *gid);

void service_offer(struct request *request);
void service_withdraw(struct request *request);
void service_find(struct request *request);
void service_remove_all(struct directory *directory, struct node *node);

void group_join(struct request *request);
void group_leave(struct request *request);
void group_find(struct request *request);
void group_leave_forbidden(struct directory *directory, struct node *node);
void group_leave_all(struct directory *directory, struct node *node);

void controller_offer(struct request *request);
void controller_withdraw(struct request *request);
void controller_find(struct request *request);
void controller_remove_all(struct directory *directory, struct node *node);
