#include "base/fault_spec.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/nics.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

enum key {
	KEY_NTH,
	KEY_EVERY,
	KEY_SHARE,
	KEY_AFTER,
	KEY_OP,
	KEY_STATUS,
	KEY_NAME,
	KEY_FOR,
	KEY_DEVICE,
	KEYS
};

#define KEY(name) (1U << KEY_##name)
#define MILLION UINT64_C(1000000)
#define LONGEST_TIME (3600 * SECOND)

enum {
	COUNTED = KEY(NTH) | KEY(EVERY) | KEY(SHARE),
	TRIGGERS = COUNTED | KEY(AFTER),
	SEED = INJECT_KILL + 1
};

static const char *const kinds[] = {"request", "verb",	    "delay", "drop", "refuse",
				    "break",   "port-down", "kill",  "seed"};
static const char *const keys[KEYS] = {"nth",	 "every", "share", "after", "op",
				       "status", "name",  "for",   "device"};
static const char *const operations[] = {"any", "send", "write", "read", "atomic"};

static const char *const verbs[] = {
	"open_device",	 "alloc_pd",	  "reg_mr",    "alloc_mw",     "create_cq", "create_qp",
	"modify_qp",	 "create_srq",	  "create_ah", "attach_mcast", "post_send", "post_recv",
	"post_srq_recv", "req_notify_cq", "bind_addr", "listen",       "connect",   "accept",
};

/* Verbs' names for them. */
static const char *const statuses[] = {
	[ROI_WC_LOCAL_LENGTH_ERR] = "loc_len_err",	[ROI_WC_LOCAL_OP_ERR] = "loc_qp_op_err",
	[ROI_WC_LOCAL_PROTECTION_ERR] = "loc_prot_err", [ROI_WC_FLUSHED] = "wr_flush_err",
	[ROI_WC_BAD_RESPONSE_ERR] = "bad_resp_err",	[ROI_WC_REMOTE_INVALID_ERR] = "rem_inv_req_err",
	[ROI_WC_REMOTE_ACCESS_ERR] = "rem_access_err",	[ROI_WC_REMOTE_OP_ERR] = "rem_op_err",
	[ROI_WC_RETRY_EXCEEDED_ERR] = "retry_exc_err",	[ROI_WC_RNR_EXCEEDED_ERR] = "rnr_retry_exc_err",
	[ROI_WC_GENERAL_ERR] = "general_err",
};

static const struct {
	unsigned allows, needs;
} grammar[] = {
	[INJECT_REQUEST] = {COUNTED | KEY(OP) | KEY(STATUS), 0},
	[INJECT_VERB] = {COUNTED | KEY(NAME), KEY(NAME)},
	[INJECT_DELAY] = {COUNTED | KEY(OP) | KEY(FOR), KEY(FOR)},
	[INJECT_DROP] = {COUNTED, 0},
	[INJECT_REFUSE] = {COUNTED, 0},
	[INJECT_BREAK] = {TRIGGERS | KEY(OP), 0},
	[INJECT_PORT_DOWN] = {TRIGGERS | KEY(OP) | KEY(FOR), 0},
	[INJECT_KILL] = {KEY(NTH) | KEY(SHARE) | KEY(AFTER) | KEY(OP), 0},
};

struct parser {
	const char *text, *at;
};

const char *fault_verb_name(enum fault_verb verb)
{
	return verbs[verb];
}

static size_t word_length(const char *at)
{
	return strcspn(at, ":=,; \t");
}

static void skip_spaces(struct parser *parser)
{
	parser->at += strspn(parser->at, " \t");
}

static roi_status expected(const struct parser *parser, const char *what)
{
	int length = (int)MIN(MAX(word_length(parser->at), 1U), 32U);

	if (!*parser->at)
		return fail(ROI_BAD_SETTING, "at its end, %s is missing", what);
	return fail(ROI_BAD_SETTING, "at character %td, \"%.*s\" is not %s",
		    parser->at - parser->text + 1, length, parser->at, what);
}

static bool take_sign(struct parser *parser, char sign)
{
	skip_spaces(parser);
	if (*parser->at != sign)
		return false;
	parser->at++;
	skip_spaces(parser);
	return true;
}

/* Takes one of the `words` whose bit is in `mask`, in any letter case. */
static roi_status take_word(struct parser *parser, const char *const *words, size_t count,
			    unsigned mask, unsigned *choice)
{
	size_t length = word_length(parser->at);
	char list[CAUSE_SIZE] = "one of:";

	for (unsigned i = 0; i < count; i++) {
		if (!words[i] || !(mask >> i & 1))
			continue;
		if (strlen(words[i]) == length && strncasecmp(parser->at, words[i], length) == 0) {
			parser->at += length;
			*choice = i;
			return ROI_OK;
		}
		snprintf(list + strlen(list), sizeof list - strlen(list), " %s", words[i]);
	}
	return expected(parser, list);
}

struct unit {
	const char *suffix;
	uint64_t size;
};

/* Takes a decimal number and one of the units, and gives their product if it is whole and in range. Not
 * strtod(), which follows the program's locale. */
static roi_status take_amount(struct parser *parser, const struct unit *units, uint64_t least,
			      uint64_t most, const char *what, uint64_t *amount)
{
	const char *at = parser->at, *end = at + word_length(at);
	uint64_t digits = 0, scale = 0;
	bool fits = *at >= '0' && *at <= '9';

	for (; (*at >= '0' && *at <= '9') || (*at == '.' && !scale); at++) {
		if (*at != '.')
			fits &= !__builtin_mul_overflow(digits, 10, &digits) &&
				!__builtin_add_overflow(digits, *at - '0', &digits);
		fits &= !__builtin_mul_overflow(scale, 10, &scale);
		scale += *at == '.';
	}
	while (units->suffix && (strlen(units->suffix) != (size_t)(end - at) ||
				 strncasecmp(at, units->suffix, (size_t)(end - at)) != 0))
		units++;
	scale = MAX(scale, 1U);
	if (!fits || !units->suffix || __builtin_mul_overflow(digits, units->size, &digits) ||
	    digits % scale || digits / scale < least || digits / scale > most)
		return expected(parser, what);
	*amount = digits / scale;
	parser->at = end;
	return ROI_OK;
}

static const struct unit plain[] = {{"", 1}, {0}};

static roi_status take_value(struct parser *parser, enum key key, struct fault_rule *rule)
{
	static const struct unit shares[] = {{"%", MILLION / 100}, {"", MILLION}, {0}};
	static const struct unit times[] = {
		{"us", MICROSECOND}, {"ms", MILLISECOND}, {"s", SECOND}, {0}};

	switch (key) {
	case KEY_NTH:
	case KEY_EVERY:
		return take_amount(parser, plain, 1, UINT64_MAX, "a whole number from 1",
				   key == KEY_NTH ? &rule->nth : &rule->every);
	case KEY_SHARE:
		return take_amount(parser, shares, 1, MILLION, "a share above 0, such as 5% or 0.05",
				   &rule->share);
	case KEY_AFTER:
	case KEY_FOR:
		return take_amount(parser, times, MICROSECOND, LONGEST_TIME,
				   "a time of up to an hour, such as 500us, 20ms or 1.5s",
				   key == KEY_AFTER ? &rule->after : &rule->time);
	case KEY_DEVICE:
		rule->device = parser->at;
		rule->device_length = nic_name_length(parser->at);
		parser->at += rule->device_length;
		return rule->device_length ? ROI_OK : expected(parser, "a device's name");
	case KEY_OP:
		return take_word(parser, operations, COUNT_OF(operations), ~0U, &rule->operation);
	case KEY_STATUS:
		return take_word(parser, statuses, COUNT_OF(statuses), ~0U, &rule->status);
	default:
		return take_word(parser, verbs, COUNT_OF(verbs), ~0U, &rule->verb);
	}
}

static bool names_trigger(struct parser parser)
{
	unsigned key;

	return take_word(&parser, keys, KEYS, TRIGGERS, &key) == ROI_OK;
}

static roi_status take_options(struct parser *parser, struct fault_rule *rule)
{
	unsigned open = grammar[rule->kind].allows | KEY(DEVICE), key = 0;
	roi_status status = ROI_OK;

	for (char sign = ':'; !status && take_sign(parser, sign); sign = ',') {
		if (!(open & TRIGGERS) && names_trigger(*parser))
			return expected(parser, "allowed here: a rule has one trigger");
		status = open ? take_word(parser, keys, KEYS, open, &key)
			      : expected(parser,
					 "an option here; put \";\" before a seed or a new rule");
		if (!status)
			status = take_sign(parser, '=') ? take_value(parser, key, rule)
							: expected(parser, "\"=\" with a value");
		/* A rule has one trigger, and a timer counts no requests. */
		open &= ~(1U << key & TRIGGERS ? TRIGGERS : 1U << key);
		open &= ~(key == KEY_AFTER ? KEY(OP) : key == KEY_OP ? KEY(AFTER) : 0);
	}

	unsigned missing = open & grammar[rule->kind].needs;

	if (status || !missing)
		return status;
	return fail(ROI_BAD_SETTING,
		    "before character %td, the %s rule needs %s=", parser->at - parser->text + 1,
		    kinds[rule->kind], keys[__builtin_ctz(missing)]);
}

static roi_status take_rule(struct parser *parser, struct fault_spec *spec)
{
	unsigned kind = 0;
	roi_status status = take_word(parser, kinds, COUNT_OF(kinds), ~0U, &kind);

	if (status)
		return status;
	if (kind == SEED)
		return take_sign(parser, '=') ? take_amount(parser, plain, 0, UINT64_MAX,
							    "a whole number", &spec->seed)
					      : expected(parser, "\"=\" with a number");
	if (spec->count == MAX_FAULT_RULES)
		return fail(ROI_BAD_SETTING, "it has more than %d rules", MAX_FAULT_RULES);

	struct fault_rule *rule = &spec->rules[spec->count++];

	*rule = (struct fault_rule){.kind = kind, .status = ROI_WC_RETRY_EXCEEDED_ERR};
	return take_options(parser, rule);
}

roi_status fault_spec_parse(const char *text, struct fault_spec *spec)
{
	struct parser parser = {text, text};

	*spec = (struct fault_spec){0};
	for (skip_spaces(&parser); *parser.at;) {
		roi_status status = take_rule(&parser, spec);

		if (status)
			return status;
		if (!take_sign(&parser, ';') && *parser.at)
			return expected(&parser, "the \";\" between rules, the \":\" before options or "
						 "the \",\" between them");
	}
	return ROI_OK;
}
