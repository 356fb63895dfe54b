/* Faults on purpose, as the fault setting asks. Each rule counts its own occasions, and a share is a
 * function of that count and the seed, so a program that does the same gets the same faults. */
#pragma once

#include "base/fault_spec.h"
#include "drivers/soft/queues/qp.h"

#define FOR_EVER UINT64_MAX
#define log_fault(format, ...) log_unlimited(LOG_LEVEL_WARN, "fault: " format, __VA_ARGS__)

extern struct faults {
	struct fault_spec spec;
	_Atomic uint64_t occasions[MAX_FAULT_RULES];
	_Atomic uint64_t outage_end;
	atomic_bool killed;

	/* Under the control lock. The actor does what reaches beyond one queue pair. */
	struct actor actor;
	uint64_t opened_at;
	bool port_is_down, is_dead;
} faults;

#define EACH_RULE(rule)                                           \
	for (const struct fault_rule *(rule) = faults.spec.rules; \
	     (rule) < faults.spec.rules + faults.spec.count; (rule)++)

extern bool injecting;
extern atomic_bool injected_outage; /* the port is down */

void inject_start(void);

/* Not ROI_OK, with a message, if the call or the dial is to fail. */
roi_status inject_verb(enum fault_verb verb);
roi_status inject_dial(void);

/* Takes the port down, or kills the device, as the rule says. */
void inject_strike_device(const struct fault_rule *rule);

/* These are called with the queue pair's lock held. */

void inject_break(struct qp *qp);

/* Decides the fate of a request that is being posted. */
void inject_into_request(struct qp *qp, struct request *request);

/* Carries out the next request's fate. True if the request has thereby been dealt with. */
bool inject_fate(struct qp *qp, struct request *request);
