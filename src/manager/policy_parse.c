/* Reads a policy. inih takes the lines apart; they are tidied on their way to it. */
#include "base/util.h"
#include "manager/policy.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <ini.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define UTF8_BOM "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"

enum { MAX_LINE = 196, MIN_TIMEOUT_MS = 10, MAX_MS = 3600000, MAX_DSCP = 63 };

enum section_kind { NO_SECTION, FABRIC, PARTITION, NODES };

struct parser {
	const char *at, *end;
	struct policy *policy;
	struct policy_fault *fault;
	unsigned line;

	unsigned section_line;
	enum section_kind kind; /* NO_SECTION until the section's first key */
	unsigned keys_seen;	/* a bit for each row of `keys` */
	bool has_version;
};

static bool refuse(struct parser *parser, const char *format, ...) PRINTF_LIKE(2);

static bool refuse(struct parser *parser, const char *format, ...)
{
	va_list arguments;

	if (*parser->fault->cause)
		return false;
	parser->fault->line = parser->line;
	va_start(arguments, format);
	vsnprintf(parser->fault->cause, sizeof parser->fault->cause, format, arguments);
	va_end(arguments);
	return false;
}

static struct policy_section *current_section(struct parser *parser)
{
	return &parser->policy->sections[parser->policy->section_count - 1];
}

/* Values */

static bool read_number(const char *text, uint32_t min, uint32_t max, uint32_t *number)
{
	bool hexadecimal = !strncasecmp(text, "0x", 2);
	const char *digits = hexadecimal ? text + 2 : text;
	unsigned long value = strtoul(digits, NULL, hexadecimal ? 16 : 10);

	*number = (uint32_t)value;
	return *digits &&
	       !digits[strspn(digits, hexadecimal ? "0123456789abcdefABCDEF" : "0123456789")] &&
	       value >= min && value <= max;
}

static bool take_number(struct parser *parser, const char *text, uint32_t min, uint32_t max,
			uint32_t *number)
{
	return read_number(text, min, max, number) ||
	       refuse(parser, "\"%s\" is not a whole number from %u to %u", text, min, max);
}

static bool take_choice(struct parser *parser, const char *text, enum policy_choice *choice)
{
	static const char *const words[] = {"yes", "no", "on", "off", "true", "false"};

	for (size_t i = 0; i < COUNT_OF(words); i++)
		if (!strcasecmp(text, words[i])) {
			*choice = i % 2 ? POLICY_NO : POLICY_YES;
			return true;
		}
	return refuse(parser, "\"%s\" is neither yes nor no", text);
}

static bool read_prefix(const char *text, struct policy_member *member)
{
	char address[MAX_LINE + 1];
	size_t length = strcspn(text, "/");
	uint32_t bits, most = 128;

	snprintf(address, sizeof address, "%.*s", (int)length, text);
	if (inet_pton(AF_INET, address, member->prefix.raw + 12) == 1) {
		member->prefix.raw[10] = member->prefix.raw[11] = 0xff;
		most = 32;
	} else if (inet_pton(AF_INET6, address, member->prefix.raw) != 1) {
		return false;
	}
	bits = most;
	if (text[length] && !read_number(text + length + 1, 0, most, &bits))
		return false;
	member->bits = (uint8_t)(128 - most + bits);
	return true;
}

/* Such as 192.0.2.7/2, a slip that would let in a quarter of all addresses. */
static bool has_bits_past_prefix(const struct policy_member *member)
{
	for (unsigned bit = member->bits; bit < 8 * sizeof member->prefix.raw; bit++)
		if (member->prefix.raw[bit / 8] & 0x80 >> bit % 8)
			return true;
	return false;
}

/* What follows "identity:", or NULL. */
static const char *identity_in(const char *item)
{
	static const char word[] = "identity";

	if (strncasecmp(item, word, strlen(word)) != 0)
		return NULL;
	item += strlen(word);
	item += strspn(item, " ");
	return *item == ':' ? item + 1 + strspn(item + 1, " ") : NULL;
}

static bool add_member(struct parser *parser, const char *item, bool full)
{
	struct policy *policy = parser->policy;
	struct policy_member member = {.full = full};
	const char *identity = identity_in(item);

	if (identity && (!*identity || strlen(identity) >= sizeof member.identity))
		return refuse(parser, "an identity has 1 to %d bytes", ROI_NAME_SIZE - 1);
	if (identity)
		snprintf(member.identity, sizeof member.identity, "%s", identity);
	else if (strcasecmp(item, "all") != 0 && !read_prefix(item, &member))
		return refuse(parser, "\"%s\" is not ADDRESS, ADDRESS/BITS, identity:NAME or all",
			      item);
	if (has_bits_past_prefix(&member))
		return refuse(parser, "\"%s\" has bits set past its prefix", item);
	if (policy->member_count == POLICY_MAX_MEMBERS)
		return refuse(parser, "a policy lists at most %d members", POLICY_MAX_MEMBERS);
	policy->members[policy->member_count++] = member;
	current_section(parser)->member_count++;
	return true;
}

/* Commas or spaces part the members, but an identity may hold spaces. */
static bool take_members(struct parser *parser, const char *list, bool full)
{
	while (*(list += strspn(list, ", "))) {
		char item[MAX_LINE + 1];
		size_t length = strcspn(list, identity_in(list) ? "," : ", ");

		while (list[length - 1] == ' ')
			length--;
		snprintf(item, sizeof item, "%.*s", (int)length, list);
		if (!add_member(parser, item, full))
			return false;
		list += length;
	}
	return true;
}

/* Keys */

static bool take_version(struct parser *parser, const char *value)
{
	uint32_t version;

	parser->has_version = true;
	return read_number(value, 1, POLICY_VERSION, &version) ||
	       refuse(parser, "the format's version is \"%s\", and this release reads version %d",
		      value, POLICY_VERSION);
}

static bool take_dscp(struct parser *parser, const char *value)
{
	uint32_t dscp;

	if (!take_number(parser, value, 0, MAX_DSCP, &dscp))
		return false;
	parser->policy->dscp = (uint8_t)dscp;
	return true;
}

static bool take_timeout(struct parser *parser, const char *value)
{
	return take_number(parser, value, MIN_TIMEOUT_MS, MAX_MS, &parser->policy->timeout_ms);
}

static bool take_grace(struct parser *parser, const char *value)
{
	return take_number(parser, value, 0, MAX_MS, &parser->policy->grace_ms);
}

static bool take_partition_key(struct parser *parser, const char *value)
{
	uint32_t key;

	if (!read_number(value, 1, PARTITION_MASK, &key))
		return refuse(parser,
			      "\"%s\" is not a key from 0x0001 to 0x7fff; `full` sets the top bit",
			      value);
	for (size_t i = 0; i < parser->policy->section_count; i++)
		if (parser->policy->sections[i].key == key)
			return refuse(parser, "an earlier partition has the key %#06x", key);
	current_section(parser)->key = (uint16_t)key;
	return true;
}

static bool take_full(struct parser *parser, const char *value)
{
	return take_members(parser, value, true);
}

static bool take_limited(struct parser *parser, const char *value)
{
	return take_members(parser, value, false);
}

static bool take_manager(struct parser *parser, const char *value)
{
	return take_choice(parser, value, &current_section(parser)->manager);
}

static bool take_reregister(struct parser *parser, const char *value)
{
	return take_choice(parser, value, &current_section(parser)->reregister);
}

static const struct key {
	const char *name;
	bool (*take)(struct parser *parser, const char *value);
	enum section_kind kind;
	bool repeats;
} keys[] = {
	{"version", take_version, FABRIC, false},      {"dscp", take_dscp, FABRIC, false},
	{"timeout-ms", take_timeout, FABRIC, false},   {"grace-ms", take_grace, FABRIC, false},
	{"key", take_partition_key, PARTITION, false}, {"full", take_full, PARTITION, true},
	{"limited", take_limited, PARTITION, true},    {"match", take_full, NODES, true},
	{"manager", take_manager, NODES, false},       {"reregister", take_reregister, NODES, false},
};

static bool refuse_key(struct parser *parser, const char *name)
{
	char known[128] = "";
	size_t used = 0;

	for (size_t i = 0; i < COUNT_OF(keys); i++)
		if (keys[i].kind == parser->kind)
			used += (size_t)snprintf(known + used, sizeof known - used, "%s%s",
						 used ? ", " : "", keys[i].name);
	return refuse(parser, "unknown key \"%s\"; this section takes %s", name, known);
}

static bool take_key(struct parser *parser, const char *name, const char *value)
{
	for (size_t i = 0; i < COUNT_OF(keys); i++) {
		if (keys[i].kind != parser->kind || strcasecmp(keys[i].name, name) != 0)
			continue;
		if (parser->keys_seen & 1U << i && !keys[i].repeats)
			return refuse(parser, "%s is given twice", keys[i].name);
		parser->keys_seen |= 1U << i;
		return keys[i].take(parser, value);
	}
	return refuse_key(parser, name);
}

/* Sections */

static bool refuse_section(struct parser *parser, const char *cause)
{
	parser->line = parser->section_line;
	return refuse(parser, "%s", cause);
}

static enum section_kind kind_of(const char *title)
{
	static const char *const words[] = {
		[FABRIC] = "fabric", [PARTITION] = "partition", [NODES] = "nodes"};
	const char *word = title + strspn(title, " ");
	size_t length = strcspn(word, " ]");

	for (enum section_kind kind = FABRIC; kind <= NODES; kind++)
		if (length == strlen(words[kind]) && !strncasecmp(word, words[kind], length))
			return kind;
	return NO_SECTION;
}

static bool begin_section(struct parser *parser, const char *title)
{
	struct policy *policy = parser->policy;

	if (!parser->section_line)
		return refuse(parser, "a key comes before any section; start with [fabric]");
	parser->kind = kind_of(title);
	parser->keys_seen = 0;
	if (parser->kind == FABRIC)
		return !parser->has_version || refuse_section(parser, "[fabric] is given twice");
	if (policy->section_count == POLICY_MAX_SECTIONS)
		return refuse_section(parser, "a policy has at most 1024 partitions and rules");
	policy->sections[policy->section_count++].first_member = policy->member_count;
	return true;
}

static bool end_section(struct parser *parser)
{
	if (parser->section_line && parser->kind == NO_SECTION)
		return refuse_section(parser, "the section is empty");
	if (parser->kind == FABRIC && !parser->has_version)
		return refuse_section(parser, "[fabric] lacks \"version = 1\"");
	if (parser->kind == PARTITION && !current_section(parser)->key)
		return refuse_section(parser, "the partition has no key");
	if (parser->kind == NODES && !current_section(parser)->member_count)
		return refuse_section(parser, "the section matches no nodes; give it `match`");
	parser->kind = NO_SECTION;
	return true;
}

static int take_entry(void *user, const char *title, const char *name, const char *value)
{
	struct parser *parser = user;

	if (parser->kind != NO_SECTION || begin_section(parser, title))
		take_key(parser, name, value);
	/* So that inih reports only faults of syntax. */
	return true;
}

/* Lines */

static bool skip(struct parser *parser, const char *bytes)
{
	size_t length = strlen(bytes);
	bool found = (size_t)(parser->end - parser->at) >= length && !memcmp(parser->at, bytes, length);

	if (found)
		parser->at += length;
	return found;
}

static bool skip_line_end(struct parser *parser)
{
	return parser->at == parser->end || skip(parser, "\r\n") || skip(parser, "\n") ||
	       skip(parser, "\r");
}

/* Copies a line without its comment, with one space for each run of blanks inside it. To inih, an
 * indented line would continue the one before. */
static bool copy_line(struct parser *parser, char *line, size_t most)
{
	size_t length = 0;
	bool after_blank = true, in_comment = false;

	while (!skip_line_end(parser)) {
		if (skip(parser, " ") || skip(parser, "\t") || skip(parser, NO_BREAK_SPACE) ||
		    skip(parser, UTF8_BOM)) {
			after_blank = true;
			continue;
		}

		char byte = *parser->at++;

		if (iscntrl((unsigned char)byte))
			return refuse(parser, "it holds the byte 0x%02x; save it as UTF-8 text", byte);
		if ((in_comment |= after_blank && (byte == '#' || byte == ';')))
			continue;
		if (after_blank && length)
			line[length++] = ' ';
		if (length >= most)
			return refuse(parser, "a line holds at most %zu bytes; repeat the key for more",
				      most);
		line[length++] = byte;
		after_blank = false;
	}
	line[length] = '\0';
	return true;
}

static char *next_line(char *line, int size, void *user)
{
	struct parser *parser = user;

	if (parser->at == parser->end || *parser->fault->cause)
		return NULL;
	parser->line++;
	if (!copy_line(parser, line, MIN((size_t)size - 4, MAX_LINE)))
		return NULL;
	if (*line != '[')
		return line;
	if (!end_section(parser))
		return NULL;
	parser->section_line = parser->line;

	const char *bracket = strchr(line, ']');

	if (!bracket || bracket[1])
		refuse(parser, "a section's title stands alone between [ and ]");
	else if (kind_of(line + 1) == NO_SECTION)
		refuse(parser, "a section is [fabric], [partition NAME] or [nodes NAME]");
	return *parser->fault->cause ? NULL : line;
}

static void parse(struct parser *parser)
{
	int bad_line = ini_parse_stream(next_line, parser, take_entry, parser);

	/* Reading stops at a fault of ours, so inih's came first. */
	if (bad_line) {
		*parser->fault->cause = '\0';
		parser->line = (unsigned)MAX(bad_line, 0);
		refuse(parser, "it is neither [SECTION] nor KEY = VALUE");
	}
	end_section(parser);
	parser->line = 1;
	if (!parser->has_version)
		refuse(parser, "a policy needs [fabric] with \"version = 1\"");
}

struct policy *policy_parse(const char *text, size_t length, struct policy_fault *fault)
{
	struct parser parser = {
		.at = text, .end = text + length, .policy = policy_default(), .fault = fault};

	*fault = (struct policy_fault){0};
	if (!parser.policy)
		refuse(&parser, "out of memory");
	else if (length > POLICY_MAX_SIZE)
		refuse(&parser, "a policy has at most %d KiB", POLICY_MAX_SIZE / 1024);
	else
		parse(&parser);
	if (!*fault->cause)
		return parser.policy;
	free(parser.policy);
	return NULL;
}
