/* The limits of a whole fabric. They take hundreds of nodes, so the directory is asked directly. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include "manager/directory.h"

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_NODES = 1025 };

static struct client clients[MOST_NODES];
static struct directory directory;
static struct fabric_done done;

static void keep_result(struct client *client, const struct fabric_message *message)
{
	(void)client;
	if (message->kind == FABRIC_DONE)
		done = message->done;
}

static uint8_t ask(uint32_t node, struct fabric_message message)
{
	message.id = 1;
	directory_answer(&directory, &clients[node], NULL, &message, 0);
	return done.result;
}

static void enter(uint32_t node)
{
	static const struct client_ops ops = {.send = keep_result};

	clients[node] = (struct client){.ops = &ops};
	ask(node,
	    (struct fabric_message){.kind = FABRIC_HELLO, .hello = {FABRIC_MAGIC, FABRIC_VERSION}});
	assert_int_equal(
		ask(node, (struct fabric_message){.kind = FABRIC_REGISTER, .node.id = node + 1}),
		FABRIC_OK);
}

static struct fabric_message numbered(uint8_t kind, uint32_t number)
{
	struct fabric_message message = {.kind = kind};

	if (kind == FABRIC_OFFER_SERVICE)
		message.service = (struct fabric_service){.name = "disk", .id = number};
	else if (kind == FABRIC_JOIN)
		message.group.mgid = (roi_gid){{0xff, (uint8_t)(number >> 8), (uint8_t)number}};
	else
		message.controller.guid = number;
	return message;
}

static void fill_up(uint8_t kind, uint32_t for_a_node, uint32_t limit)
{
	struct policy *policy = policy_default();
	uint32_t last = limit / for_a_node;
	char named[16];

	directory_init(&directory, policy);
	directory_lead(&directory, 1, 0);
	for (uint32_t node = 0; node <= last; node++)
		enter(node);
	for (uint32_t number = 0; number < limit; number++)
		assert_int_equal(ask(number / for_a_node, numbered(kind, number)), FABRIC_OK);
	assert_int_equal(ask(last, numbered(kind, limit)), FABRIC_LIMIT);
	snprintf(named, sizeof(named), "%u", limit);
	assert_non_null(strstr(done.cause, named));
	assert_int_equal(ask(0, numbered(kind, 0)), FABRIC_OK);
	directory_drop(&directory, &clients[0]);
	assert_int_equal(ask(last, numbered(kind, limit)), FABRIC_OK);
	for (uint32_t node = 0; node <= last; node++)
		directory_drop(&directory, &clients[node]);
	free(policy);
}

static void each_limit_is_reached_named_and_freed_again(void **state)
{
	(void)state;
	fill_up(FABRIC_OFFER_SERVICE, 256, 65536);
	fill_up(FABRIC_JOIN, 256, 16384);
	fill_up(FABRIC_OFFER_CONTROLLER, 16, 16384);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_limit_is_reached_named_and_freed_again),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
