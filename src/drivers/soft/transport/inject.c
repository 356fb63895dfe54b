#include "drivers/soft/transport/inject.h"

#include "base/checker.h"
#include "base/settings.h"
#include "drivers/soft/queues/failure.h"
#include "drivers/soft/transport/qp_connection.h"

#include <inttypes.h>
#include <string.h>

bool injecting, marking_requests;
struct faults faults;

void inject_start(void)
{
	memset(&faults, 0, sizeof faults);
	injecting = !fault_spec_parse(settings()->fault, &faults.spec) && faults.spec.count;
	marking_requests = injecting || checker;
	EACH_RULE(rule)
		if (rule->device)
			faults.named[rule - faults.spec.rules] =
				&nics[nics_find(settings()->nics, rule->device, rule->device_length)];
}

/* SplitMix64's finaliser. */
static uint64_t scramble(uint64_t value)
{
	value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
	value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
	return value ^ value >> 31;
}

/* Counts an occasion, and gives its number if the rule fires on it, or else 0. */
static uint64_t fires(const struct fault_rule *rule)
{
	size_t index = (size_t)(rule - faults.spec.rules);
	uint64_t count = ++faults.occasions[index];
	uint64_t draw =
		scramble(scramble(faults.spec.seed * MAX_FAULT_RULES + index + 1) + count) % 1000000;

	if (rule->nth	  ? count == rule->nth
	    : rule->every ? count % rule->every == 0
			  : !rule->share || draw < rule->share)
		return count;
	return 0;
}

static bool is_killed(const struct nic *nic)
{
	return faults_of(nic)->killed;
}

static bool suffers(const struct nic *nic, bool (*fault)(const struct nic *nic))
{
	EACH_NIC(each)
		if ((!nic || each == nic) && !fault(each))
			return false;
	return true;
}

roi_status inject_verb(const struct nic *nic, enum fault_verb verb)
{
	uint64_t count;

	/* Arming cannot fail on an adapter, and programs need it to learn of the flushes. */
	if (suffers(nic, is_killed) && verb != VERB_REQ_NOTIFY_CQ)
		return fail(ROI_DEVICE_GONE, "the fault setting has killed the device");
	EACH_RULE(rule) {
		if (rule->kind != INJECT_VERB || rule->verb != verb || !rule_covers(rule, nic) ||
		    !(count = fires(rule)))
			continue;
		log_fault("call %" PRIu64 " of %s fails", count, fault_verb_name(verb));
		return fail(ROI_NO_RESOURCES, "the fault setting has made it fail");
	}
	return ROI_OK;
}

roi_status inject_dial(const struct nic *nic)
{
	uint64_t count;

	if (suffers(nic, inject_has_outage))
		return fail(ROI_UNREACHABLE, "the fault setting has taken the port down");
	EACH_RULE(rule) {
		if (rule->kind != INJECT_REFUSE || !rule_covers(rule, nic) || !(count = fires(rule)))
			continue;
		log_fault("connection attempt %" PRIu64 " is refused", count);
		return fail(ROI_REFUSED, "the fault setting has refused it");
	}
	return ROI_OK;
}

void inject_break(struct qp *qp)
{
	static const char cause[] = "the fault setting has broken the connection";
	struct link *link = qp->progress.link;

	if (link->has_failover) {
		link->ops->steer(link, &(struct link_steering){.leave_because = cause});
		return;
	}
	progress_set_output(&qp->progress, OUTPUT_BROKEN);
	qp_lose_link(qp, ROI_CONNECTION_LOST, cause);
	qp_set_link_state(qp, QP_LINK_SPENT);
}

static void strike(const struct fault_rule *rule, const struct nic *nic)
{
	struct device_faults *device = faults_of(nic);

	if (rule->kind == INJECT_KILL) {
		if (!atomic_exchange(&device->killed, true))
			log_fault("the device %s dies", nic->spec.name);
	} else {
		log_fault("the port of %s goes down %s", nic->spec.name,
			  rule->time ? "for a time" : "for good");
	}
	device->outage_end = rule->time && !device->killed ? clock_now() + rule->time : FOR_EVER;
	device->has_outage = true;
}

/* The flags take effect at once, so that the outcome does not depend on when the actor runs. */
void inject_strike_device(const struct fault_rule *rule)
{
	EACH_NIC(nic)
		if (rule_covers(rule, nic))
			strike(rule, nic);
	actor_kick(&faults.actor);
}

static bool concerns(const struct fault_rule *rule, const struct qp *qp, const struct request *request)
{
	static const enum fault_operation operations[] = {
		[ROI_OP_SEND] = OPERATION_SEND,		  [ROI_OP_WRITE] = OPERATION_WRITE,
		[ROI_OP_READ] = OPERATION_READ,		  [ROI_OP_FETCH_ADD] = OPERATION_ATOMIC,
		[ROI_OP_COMPARE_SWAP] = OPERATION_ATOMIC, [ROI_OP_ATOMIC_WRITE] = OPERATION_ATOMIC,
		[ROI_OP_FLUSH] = OPERATION_ATOMIC,
	};

	if (rule->after || rule->kind == INJECT_VERB || rule->kind == INJECT_REFUSE ||
	    !rule_covers(rule, qp->nic))
		return false;
	if (rule->kind == INJECT_DROP)
		return !qp_is_reliable(qp);
	if (rule->kind == INJECT_BREAK && !qp_is_reliable(qp))
		return false;
	return !rule->operation || rule->operation == operations[request->opcode];
}

static void delay(struct request *request, uint64_t until)
{
	request->not_before =
		request->injection & INJECTED_DELAY ? MAX(request->not_before, until) : until;
	request->injection |= INJECTED_DELAY;
}

static void apply(const struct fault_rule *rule, uint64_t count, struct request *request)
{
	const char *name = request_name(request);

	switch (rule->kind) {
	case INJECT_REQUEST:
		log_fault("request %" PRIu64 " (%s %#" PRIx64 ") fails: %s", count, name, request->id,
			  roi_wc_status_text(rule->status));
		request->status = (uint8_t)rule->status;
		break;
	case INJECT_DELAY:
		log_fault("request %" PRIu64 " (%s %#" PRIx64 ") waits %" PRIu64 " us", count, name,
			  request->id, rule->time / MICROSECOND);
		delay(request, clock_now() + rule->time);
		break;
	case INJECT_DROP:
		log_fault("unreliable request %" PRIu64 " (%s %#" PRIx64 ") is dropped", count, name,
			  request->id);
		request->injection |= INJECTED_DROP;
		break;
	case INJECT_BREAK:
		log_fault("the connection breaks at request %" PRIu64 " (%s %#" PRIx64 ")", count, name,
			  request->id);
		request->injection |= INJECTED_BREAK;
		break;
	default:
		inject_strike_device(rule);
	}
}

/* Hardware retries through a short outage, and gives up on a long one. */
static void meet_outage(const struct qp *qp, struct request *request)
{
	uint64_t limit = clock_now() + qp_retries(qp).time, end = faults_of(qp->nic)->outage_end;

	if (is_killed(qp->nic)) {
		request->status = ROI_WC_FLUSHED;
	} else if (!qp_is_reliable(qp)) {
		request->injection |= INJECTED_DROP;
	} else {
		delay(request, MIN(end, limit));
		if (end > limit && !request->status)
			request->status = ROI_WC_RETRY_EXCEEDED_ERR;
	}
}

void inject_into_request(struct qp *qp, struct request *request)
{
	uint64_t count;

	if (request_is_local(request))
		return;
	if (checker && request->opcode <= ROI_OP_WRITE && !(request->flags & ROI_SEND_INLINE))
		request->injection |= INJECTED_CHECK;
	EACH_RULE(rule)
		if (concerns(rule, qp, request) && (count = fires(rule)))
			apply(rule, count, request);
	if (inject_has_outage(qp->nic))
		meet_outage(qp, request);
}

static void tell_checker(const struct qp *qp, const struct request *request)
{
	uint64_t message = qp->counters.messages_sent;

	for (uint32_t i = qp->sq.completed; i != qp->sq.sent; i++)
		message += !request_is_local(send_queue_at(&qp->sq, i));
	checker->sending(qp->handle, message, request->id);
}

bool inject_fate(struct qp *qp, struct request *request)
{
	if ((request->injection & INJECTED_CHECK) && !qp->out.offset)
		tell_checker(qp, request);
	if (request->injection & INJECTED_BREAK) {
		request->injection &= (uint8_t)~INJECTED_BREAK;
		/* Failing the request closes the link once those before it have completed, so the same
		 * requests succeed every time. */
		if (qp->progress.link && qp->progress.link->has_failover)
			inject_break(qp);
		else
			request->status = ROI_WC_RETRY_EXCEEDED_ERR;
	}
	if (request->status) {
		send_queue_halt(qp, request->status, "");
		return true;
	}
	if (!(request->injection & INJECTED_DROP))
		return false;
	request->done = true;
	qp->sq.sent++;
	qp->counters.dropped++;
	return true;
}
