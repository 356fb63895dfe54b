/* The language of the fault setting: rules with semicolons between, each KIND or KIND:KEY=VALUE,... */
#pragma once

#include <roi/status.h>

enum { MAX_FAULT_RULES = 16 };

enum fault_kind {
	INJECT_REQUEST,
	INJECT_VERB,
	INJECT_DELAY,
	INJECT_DROP,
	INJECT_REFUSE,
	INJECT_BREAK,
	INJECT_PORT_DOWN,
	INJECT_KILL,
};

enum fault_verb {
	VERB_OPEN_DEVICE,
	VERB_ALLOC_PD,
	VERB_REG_MR,
	VERB_ALLOC_MW,
	VERB_CREATE_CQ,
	VERB_CREATE_QP,
	VERB_MODIFY_QP,
	VERB_CREATE_SRQ,
	VERB_CREATE_AH,
	VERB_ATTACH_MCAST,
	VERB_POST_SEND,
	VERB_POST_RECV,
	VERB_POST_SRQ_RECV,
	VERB_REQ_NOTIFY_CQ,
	VERB_BIND_ADDR,
	VERB_LISTEN,
	VERB_CONNECT,
	VERB_ACCEPT,
};

enum fault_operation {
	OPERATION_ANY,
	OPERATION_SEND,
	OPERATION_WRITE,
	OPERATION_READ,
	OPERATION_ATOMIC
};

/* With none of `nth`, `every`, `share` and `after`, a rule fires every time. */
struct fault_rule {
	enum fault_kind kind;
	uint64_t nth, every;
	uint64_t share; /* in millionths */
	uint64_t after; /* nanoseconds from the first opening of a device */
	uint64_t time;	/* nanoseconds that a delay or an outage lasts */
	enum fault_operation operation;
	enum fault_verb verb;
	roi_wc_status status;
	const char *device; /* within the text, or NULL for all */
	size_t device_length;
};

struct fault_spec {
	uint64_t seed;
	uint32_t count;
	struct fault_rule rules[MAX_FAULT_RULES];
};

/* ROI_BAD_SETTING with a message (base/error.h) that gives the place and what may stand there. */
roi_status fault_spec_parse(const char *text, struct fault_spec *spec);

const char *fault_verb_name(enum fault_verb verb);
