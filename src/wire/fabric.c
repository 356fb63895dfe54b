/* Each body is described once, by a function that reads or writes it as the codec is set. */
#include "wire/fabric.h"

#include "base/util.h"
#include "wire/bytes.h"

#include <assert.h>

static_assert(sizeof(struct fabric_message) < FABRIC_MAX_FRAME,
	      "a body is no longer than its structure");

struct codec {
	const uint8_t *in; /* one of these two */
	uint8_t *out;
	size_t at, end;
	bool malformed;
};

static void code_bytes(struct codec *codec, void *bytes, size_t length)
{
	if (length > codec->end - codec->at) {
		codec->malformed = true;
		return;
	}
	if (codec->out)
		memcpy(codec->out + codec->at, bytes, length);
	else
		memcpy(bytes, codec->in + codec->at, length);
	codec->at += length;
}

static void code8(struct codec *codec, uint8_t *value)
{
	code_bytes(codec, value, 1);
}

#define DEFINE_CODE(bits)                                                  \
	static void code##bits(struct codec *codec, uint##bits##_t *value) \
	{                                                                  \
		uint8_t bytes[sizeof *value];                              \
		put_be##bits(bytes, *value);                               \
		code_bytes(codec, bytes, sizeof bytes);                    \
		if (codec->in)                                             \
			*value = get_be##bits(bytes);                      \
	}

DEFINE_CODE(16)
DEFINE_CODE(32)
DEFINE_CODE(64)

static void code_bool(struct codec *codec, bool *value)
{
	uint8_t byte = *value;

	code8(codec, &byte);
	if (codec->in)
		*value = byte;
}

static void code_gid(struct codec *codec, roi_gid *gid)
{
	code_bytes(codec, gid->raw, sizeof gid->raw);
}

/* Returns how many elements follow. */
static size_t code_count(struct codec *codec, uint8_t *count, size_t most)
{
	uint8_t value = (uint8_t)MIN(*count, most);

	code8(codec, &value);
	if (value > most) {
		codec->malformed = true;
		return 0;
	}
	if (codec->in)
		*count = value;
	return value;
}

static void code_text(struct codec *codec, char *text, size_t size)
{
	uint8_t count = (uint8_t)strnlen(text, size);
	size_t length = code_count(codec, &count, size - 1);

	code_bytes(codec, text, length);
	if (memchr(text, 0, length))
		codec->malformed = true;
}

static void code_hello(struct codec *codec, struct fabric_hello *hello)
{
	code32(codec, &hello->magic);
	code16(codec, &hello->version);
}

static void code_welcome(struct codec *codec, struct fabric_welcome *welcome)
{
	code16(codec, &welcome->version);
	code64(codec, &welcome->master);
	code32(codec, &welcome->lease_ms);
	code32(codec, &welcome->grace_ms);
}

static void code_done(struct codec *codec, struct fabric_done *done)
{
	code8(codec, &done->result);
	code64(codec, &done->next);
	code_text(codec, done->cause, sizeof done->cause);
}

static void code_node(struct codec *codec, struct fabric_node *node)
{
	code64(codec, &node->id);
	code64(codec, &node->guid);
	code32(codec, &node->pid);
	code_text(codec, node->host, sizeof node->host);
	code_text(codec, node->program, sizeof node->program);
	code_text(codec, node->identity, sizeof node->identity);
	code_bytes(codec, node->gids,
		   code_count(codec, &node->gid_count, FABRIC_MAX_GIDS) * sizeof(roi_gid));
}

static void code_pkeys(struct codec *codec, uint8_t *pkey_count, uint16_t *pkeys)
{
	size_t count = code_count(codec, pkey_count, FABRIC_MAX_PKEYS);

	for (size_t i = 0; i < count; i++)
		code16(codec, &pkeys[i]);
}

static void code_share(struct codec *codec, struct fabric_share *share)
{
	code8(codec, &share->dscp);
	code32(codec, &share->timeout_ms);
	code_bool(codec, &share->manager_barred);
	code_bool(codec, &share->reregister);
	code_pkeys(codec, &share->pkey_count, share->pkeys);
	if (codec->in ? codec->at == codec->end : !share->address_count)
		return;

	size_t count = code_count(codec, &share->address_count, FABRIC_MAX_GIDS);

	for (size_t i = 0; i < count; i++) {
		code_gid(codec, &share->addresses[i].gid);
		code64(codec, &share->addresses[i].member);
		code64(codec, &share->addresses[i].full);
	}
}

static void code_query(struct codec *codec, struct fabric_query *query)
{
	code_gid(codec, &query->gid);
	code16(codec, &query->pkey);
	code64(codec, &query->after);
	code_text(codec, query->name, sizeof query->name);
}

static void code_path(struct codec *codec, struct fabric_path *path)
{
	code16(codec, &path->pkey);
	code16(codec, &path->peer_pkey);
	code_node(codec, &path->node);
}

static void code_service(struct codec *codec, struct fabric_service *service)
{
	code64(codec, &service->node);
	code_text(codec, service->name, sizeof service->name);
	code64(codec, &service->id);
	code_gid(codec, &service->gid);
	code16(codec, &service->port);
	code16(codec, &service->pkey);
	code_bytes(codec, service->data,
		   code_count(codec, &service->data_length, sizeof service->data));
}

static void code_group(struct codec *codec, struct fabric_group *group)
{
	code_gid(codec, &group->mgid);
	code32(codec, &group->qkey);
	code16(codec, &group->pkey);
	code8(codec, &group->traffic_class);
	code32(codec, &group->members);
}

static void code_controller(struct codec *codec, struct fabric_controller *controller)
{
	code64(codec, &controller->node);
	code_gid(codec, &controller->gid);
	code64(codec, &controller->guid);
	code32(codec, &controller->vendor);
	code32(codec, &controller->device);
	code16(codec, &controller->io_class);
	code16(codec, &controller->io_subclass);
	code16(codec, &controller->protocol);
	code16(codec, &controller->protocol_version);
	code_text(codec, controller->name, sizeof controller->name);

	size_t count = code_count(codec, &controller->service_count, FABRIC_MAX_CONTROLLER_SERVICES);

	for (size_t i = 0; i < count; i++) {
		code64(codec, &controller->services[i].id);
		code_text(codec, controller->services[i].name, ROI_NAME_SIZE);
	}
}

static void code_notice(struct codec *codec, struct fabric_notice *notice)
{
	code32(codec, &notice->topic);
	code64(codec, &notice->node);
	code_gid(codec, &notice->gid);
}

static void code_body(struct codec *codec, struct fabric_message *message)
{
	switch (message->kind) {
	case FABRIC_HELLO:
		code_hello(codec, &message->hello);
		break;
	case FABRIC_WELCOME:
		code_welcome(codec, &message->welcome);
		break;
	case FABRIC_DONE:
		code_done(codec, &message->done);
		break;
	case FABRIC_REGISTER:
		code_node(codec, &message->node);
		break;
	case FABRIC_NODE:
		code_node(codec, &message->node);
		code_pkeys(codec, &message->node.pkey_count, message->node.pkeys);
		break;
	case FABRIC_SHARE:
		code_share(codec, &message->share);
		break;
	case FABRIC_SUBSCRIBE:
		code32(codec, &message->topics);
		break;
	case FABRIC_FIND_PATH:
	case FABRIC_FIND_NODES:
	case FABRIC_FIND_SERVICES:
	case FABRIC_FIND_GROUPS:
	case FABRIC_FIND_CONTROLLERS:
		code_query(codec, &message->query);
		break;
	case FABRIC_PATH:
		code_path(codec, &message->path);
		break;
	case FABRIC_OFFER_SERVICE:
	case FABRIC_WITHDRAW_SERVICE:
	case FABRIC_SERVICE:
		code_service(codec, &message->service);
		break;
	case FABRIC_JOIN:
	case FABRIC_LEAVE:
	case FABRIC_GROUP:
		code_group(codec, &message->group);
		break;
	case FABRIC_OFFER_CONTROLLER:
	case FABRIC_WITHDRAW_CONTROLLER:
	case FABRIC_CONTROLLER:
		code_controller(codec, &message->controller);
		break;
	case FABRIC_NOTICE:
		code_notice(codec, &message->notice);
		break;
	default:
		break;
	}
}

size_t fabric_encode(uint8_t *bytes, const struct fabric_message *message)
{
	struct codec codec = {.out = bytes, .at = FABRIC_HEADER_SIZE, .end = FABRIC_MAX_FRAME};

	/* Writing changes nothing in it. */
	code_body(&codec, (struct fabric_message *)message);
	put_be32(bytes, (uint32_t)codec.at);
	bytes[4] = message->kind;
	bytes[5] = message->flags;
	put_be16(bytes + 6, 0);
	put_be32(bytes + 8, message->id);
	return codec.at;
}

int fabric_decode(const uint8_t *bytes, size_t length, struct fabric_message *message)
{
	if (length < sizeof(uint32_t))
		return 0;

	struct codec codec = {.in = bytes, .at = FABRIC_HEADER_SIZE, .end = get_be32(bytes)};

	if (codec.end < FABRIC_HEADER_SIZE || codec.end > FABRIC_MAX_FRAME)
		return -1;
	if (length < codec.end)
		return 0;
	memset(message, 0, sizeof *message);
	message->kind = bytes[4];
	message->flags = bytes[5];
	message->id = get_be32(bytes + 8);
	code_body(&codec, message);
	return codec.malformed ? -1 : (int)codec.end;
}

void fabric_share_narrow(struct fabric_share *narrow, const struct fabric_share *share,
			 bool (*owns)(const void *port, const roi_gid *gid), const void *port)
{
	struct fabric_membership own = {0}, common = {.member = UINT64_MAX, .full = UINT64_MAX};
	const struct fabric_membership *given = &common;

	for (size_t i = 0; i < share->address_count; i++) {
		const struct fabric_membership *address = &share->addresses[i];

		common.member &= address->member;
		common.full &= address->full;
		if (owns(port, &address->gid)) {
			own.member |= address->member;
			own.full |= address->full;
			given = &own;
		}
	}
	narrow->pkey_count = 0;
	for (size_t i = 0; i < share->pkey_count; i++)
		if (given->member >> i & 1)
			narrow->pkeys[narrow->pkey_count++] =
				share->pkeys[i] &
				(given->full >> i & 1 ? UINT16_MAX : FABRIC_FULL_MEMBER - 1);
}

static bool is_gid(const void *wanted, const roi_gid *gid)
{
	return !memcmp(wanted, gid, sizeof *gid);
}

void fabric_share_of_address(struct fabric_share *narrow, const struct fabric_share *share,
			     const roi_gid *gid)
{
	fabric_share_narrow(narrow, share, is_gid, gid);
}
