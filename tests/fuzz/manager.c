/* The fabric manager's directory under four clients, and its policy parser.
 *
 * An input that starts with a printable byte is a policy. Any other is a series of steps: one byte that
 * picks a client and an action, and for a request the frame that follows. */
#include "base/clock.h"
#include "fuzz.h"
#include "manager/directory.h"

enum { CLIENTS = 4, DROP = 1, CHANGE_POLICY = 2 };

static const char partitioned[] = "[fabric]\nversion = 1\n"
				  "[partition default]\nkey = 0x7fff\nlimited = all\n"
				  "[partition a]\nkey = 1\nfull = 10.0.0.0/8, identity:a\n";

struct peer {
	struct client client;
	unsigned answers;
	bool dismissed;
};

/* Whatever decodes must encode to something that decodes and encodes to the same. */
static void check_round_trip(const struct fabric_message *message)
{
	uint8_t first[FABRIC_MAX_FRAME], second[FABRIC_MAX_FRAME];
	struct fabric_message decoded;
	size_t length = fabric_encode(first, message);

	REQUIRE(fabric_decode(first, length - 1, &decoded) == 0);
	REQUIRE(fabric_decode(first, length, &decoded) == (int)length);
	REQUIRE(fabric_encode(second, &decoded) == length && !memcmp(first, second, length));
}

static void take_message(struct client *client, const struct fabric_message *message)
{
	check_round_trip(message);
	CONTAINER_OF(client, struct peer, client)->answers += message->kind == FABRIC_DONE;
}

static void note_dismissal(struct client *client, const char *cause)
{
	REQUIRE(*cause);
	CONTAINER_OF(client, struct peer, client)->dismissed = true;
}

static void reconnect(struct directory *directory, struct peer *peer)
{
	static const struct client_ops ops = {take_message, note_dismissal};

	directory_drop(directory, &peer->client);
	*peer = (struct peer){.client.ops = &ops};
}

static void check_policy(const uint8_t *data, size_t size)
{
	struct policy_fault term;
	struct policy *policy = policy_parse((const char *)data, size, &term);
	struct fabric_node node = {.identity = "a", .gid_count = 1};

	REQUIRE(!policy != !*term.cause);
	if (policy)
		REQUIRE(policy_share(policy, &node).pkey_count <= FABRIC_MAX_PKEYS);
	free(policy);
}

/* Returns the frame's length, or 0 if there is none. */
static size_t request(struct directory *directory, struct peer *peer, const char *identity,
		      const uint8_t *data, size_t size, uint64_t now)
{
	struct fabric_message message;
	int length = fabric_decode(data, size, &message);

	if (length <= 0)
		return 0;
	check_round_trip(&message);
	peer->answers = 0;
	directory_answer(directory, &peer->client, identity, &message, now);
	REQUIRE(peer->answers == 1);
	return (size_t)length;
}

static void check_directory(const uint8_t *data, size_t size, struct policy *const *policies)
{
	struct directory directory;
	struct peer peers[CLIENTS] = {0};

	directory_init(&directory, policies[0]);
	directory_lead(&directory, 1, 0);
	for (size_t i = 0; i < CLIENTS; i++)
		reconnect(&directory, &peers[i]);
	for (size_t at = 0; at < size;) {
		unsigned who = data[at] % CLIENTS, action = data[at] / CLIENTS;

		at++;
		if (action == DROP || peers[who].dismissed)
			reconnect(&directory, &peers[who]);
		if (action == CHANGE_POLICY)
			directory_set_policy(&directory, policies[who % 2]);
		else if (action != DROP)
			at += request(&directory, &peers[who], who ? NULL : "a", data + at, size - at,
				      at * 10 * MILLISECOND);
	}
	for (size_t i = 0; i < CLIENTS; i++)
		reconnect(&directory, &peers[i]);
	REQUIRE(!directory.nodes.tree && !directory.addresses.tree && !directory.services.tree &&
		!directory.groups.tree && !directory.controllers.tree);
	REQUIRE(list_is_empty(&directory.subscribers));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static struct policy *policies[2];

	if (!policies[0]) {
		policies[0] = policy_default();
		policies[1] = policy_parse(partitioned, strlen(partitioned), &(struct policy_fault){0});
		REQUIRE(policies[0] && policies[1]);
	}
	if (size && *data >= ' ')
		check_policy(data, size);
	else
		check_directory(data, size, policies);
	return 0;
}
