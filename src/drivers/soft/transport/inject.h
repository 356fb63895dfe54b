/* Faults on purpose, as the fault setting asks. Each rule counts its own occasions, and a share is a
 * function of that count and the seed, so a program that does the same gets the same faults. */
#pragma once

#include "base/fault_spec.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/queues/qp.h"

#define FOR_EVER UINT64_MAX
#define log_fault(format, ...) log_unlimited(LOG_LEVEL_WARN, "fault: " format, __VA_ARGS__)

/* What has befallen one device. */
struct device_faults {
	atomic_bool has_outage; /* the port is down */
	atomic_bool killed;
	_Atomic uint64_t outage_end;
	bool port_is_down, is_dead; /* as far as the actor has got */
};

extern struct faults {
	struct fault_spec spec;
	_Atomic uint64_t occasions[MAX_FAULT_RULES];
	const struct nic *named[MAX_FAULT_RULES]; /* or NULL */
	struct device_faults devices[MAX_NICS];

	/* Under the control lock. The actor does what reaches beyond one queue pair. */
	struct actor actor;
	uint64_t opened_at;
} faults;

#define EACH_RULE(rule)                                           \
	for (const struct fault_rule *(rule) = faults.spec.rules; \
	     (rule) < faults.spec.rules + faults.spec.count; (rule)++)

extern bool injecting;
/* That, or the checker is on: each request that is posted needs inject_into_request(). */
extern bool marking_requests;

static inline struct device_faults *faults_of(const struct nic *nic)
{
	return &faults.devices[nic_index(nic)];
}

static inline bool inject_has_outage(const struct nic *nic)
{
	return UNLIKELY(injecting) && faults_of(nic)->has_outage;
}

/* Whether the rule applies to the device. One that names a device does not apply to NULL. */
static inline bool rule_covers(const struct fault_rule *rule, const struct nic *nic)
{
	return !rule->device || faults.named[rule - faults.spec.rules] == nic;
}

void inject_start(void);

/* Not ROI_OK, with a message, if the call or the dial is to fail. `nic` is NULL for a connection that
 * may be on any, which only suffers what all do. */
roi_status inject_verb(const struct nic *nic, enum fault_verb verb);
roi_status inject_dial(const struct nic *nic);

/* Takes the port down, or kills the device, as the rule says. With no device named, all of them. */
void inject_strike_device(const struct fault_rule *rule);

/* These are called with the queue pair's lock held. */

void inject_break(struct qp *qp);

/* Decides the fate of a request that is being posted. */
void inject_into_request(struct qp *qp, struct request *request);

/* Carries out the next request's fate. True if the request has thereby been dealt with. */
bool inject_fate(struct qp *qp, struct request *request);
