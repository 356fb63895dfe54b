#include "framework/fabric/call.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

#include <stdlib.h>

#define GRACE_PAUSE (100 * MILLISECOND)

void call_start_over(struct call *call, uint64_t send_at)
{
	call->send_at = send_at;
	if (call->answer->count && call->request.kind != FABRIC_JOIN)
		call->request.query.after = 0;
	call->answer->count = 0;
}

/* The kind of the records that answer a request, or 0. */
static uint8_t record_kind(uint8_t request)
{
	static const uint8_t kinds[] = {
		[FABRIC_FIND_PATH] = FABRIC_PATH,
		[FABRIC_FIND_NODES] = FABRIC_NODE,
		[FABRIC_FIND_SERVICES] = FABRIC_SERVICE,
		[FABRIC_FIND_GROUPS] = FABRIC_GROUP,
		[FABRIC_FIND_CONTROLLERS] = FABRIC_CONTROLLER,
		[FABRIC_JOIN] = FABRIC_GROUP,
	};

	return request < COUNT_OF(kinds) ? kinds[request] : 0;
}

static void take_record(struct call *call, const struct fabric_message *record)
{
	struct answer *answer = call->answer;

	if (record->kind != record_kind(call->request.kind) || answer->count == answer->most)
		return;
	/* The room doubles whenever the count is a power of two. */
	if (!(answer->count & (answer->count - 1))) {
		void *records =
			reallocarray(answer->records, MAX(2 * answer->count, 1), sizeof(*record));

		call->out_of_memory |= !records;
		if (!records)
			return;
		answer->records = records;
	}
	answer->records[answer->count++] = *record;
}

static void take_done(struct call *call, const struct fabric_done *done, uint64_t now)
{
	call->held_back = done->result == FABRIC_NOT_YET;
	if (call->held_back) {
		call_start_over(call, now + GRACE_PAUSE);
	} else if (!done->result && done->next && call->answer->count &&
		   call->answer->count < call->answer->most) {
		call->request.query.after = done->next;
		call->send_at = now;
	} else {
		call->done = *done;
		call->finished = true;
	}
}

void call_take(struct call *call, const struct fabric_message *message, uint64_t now)
{
	if (message->kind == FABRIC_DONE)
		take_done(call, &message->done, now);
	else
		take_record(call, message);
}

roi_status call_outcome(const struct call *call, const char *trouble)
{
	static const roi_status statuses[] = {
		[FABRIC_NOT_FOUND] = ROI_NOT_FOUND, [FABRIC_DENIED] = ROI_DENIED,
		[FABRIC_CONFLICT] = ROI_INVALID,    [FABRIC_LIMIT] = ROI_LIMIT,
		[FABRIC_INVALID] = ROI_INVALID,	    [FABRIC_UNSUPPORTED] = ROI_NOT_SUPPORTED,
	};
	uint8_t result = call->done.result;
	char cause[FABRIC_CAUSE_SIZE];

	if (!call->finished)
		return fail(ROI_IBMF_TIMEOUT, "the fabric manager did not answer in time: %s",
			    trouble	      ? trouble
			    : call->held_back ? "it is new, and nodes are still registering"
					      : "it is silent");
	if (call->out_of_memory)
		return fail(ROI_NO_RESOURCES, "out of memory for the fabric manager's answer");
	if (!result)
		return ROI_OK;
	log_escape(cause, sizeof(cause), call->done.cause);
	return fail(result < COUNT_OF(statuses) && statuses[result] ? statuses[result] : ROI_FAILURE,
		    "the fabric manager says: %s", cause);
}
