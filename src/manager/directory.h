/* What the master knows, and its answers. It does no input or output, and is told the time. */
#pragma once

#include "manager/index.h"
#include "manager/policy.h"

enum {
	DIRECTORY_LEASE_MS = 3000,
	DIRECTORY_MAX_SERVICES = 65536,
	DIRECTORY_MAX_GROUPS = 16384,
	DIRECTORY_MAX_CONTROLLERS = 16384,
};

struct client;

struct client_ops {
	void (*send)(struct client *client, const struct fabric_message *message);
	/* The directory has dropped the client and said why. Its connection should close. */
	void (*dismiss)(struct client *client, const char *cause);
};

struct client {
	const struct client_ops *ops;
	bool greeted;
	uint32_t topics;
	struct list subscribed;
	struct node *node; /* once it has registered */
};

struct directory {
	const struct policy *policy;
	uint64_t master;       /* 0 on a standby */
	const char *why_unfit; /* to be master, or NULL */
	uint64_t grace_end;
	struct index nodes, addresses, services, groups, controllers;
	struct list subscribers;
};

/* It starts as a standby's. The policy must last until it is replaced. */
void directory_init(struct directory *directory, const struct policy *policy);

void directory_lead(struct directory *directory, uint64_t master, uint64_t now);

/* The caller then drops every client, which raises no notices. */
void directory_stand_by(struct directory *directory);

void directory_set_policy(struct directory *directory, const struct policy *policy);

/* `identity` is what the connection has proven, or NULL. */
void directory_answer(struct directory *directory, struct client *client, const char *identity,
		      const struct fabric_message *message, uint64_t now);

/* Forgets all that was the client's. Dropping it twice is harmless. */
void directory_drop(struct directory *directory, struct client *client);

/* Drops it, tells it why, and has its connection closed. */
void directory_dismiss(struct directory *directory, struct client *client, enum fabric_result result,
		       const char *cause);
