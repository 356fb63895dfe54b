/* Changing over to a new path. Either end may notice a loss, and each then calls the other's addresses.
 * The arbiter gives each path that it takes up a new epoch, and the other end follows the highest. */
#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "base/stack.h"
#include "stream/resume_state.h"
#include "wire/bytes.h"

#include <errno.h>
#include <stdarg.h>

/* Once a host has answered, its process may still be waiting for a CPU. It grows with each round. */
#define SWITCH_TIME SECOND

void resume_drop_lower(struct resume *resume, bool discard)
{
	if (resume->lower) {
		resume->lower->watcher = resume->stream.watcher;
		resume->lower->ops->close(resume->lower, discard);
	}
	resume->lower = NULL;
	resume->in.start = resume->in.end = resume->in.record_left = 0;
	resume->out.header_start = resume->out.header_end = 0;
	resume->out.record_left = 0;
	resume->out.end_sent = false;
	resume->silent_since = 0;
}

void resume_fail(struct resume *resume, int error, const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	stack_vformat(resume->reason, sizeof resume->reason, format, arguments);
	va_end(arguments);
	resume->stream.error = error;
	resume->stream.reason = resume->reason;
	resume->state = PATH_FAILED;
	resume_drop_lower(resume, true);
	resume_stop_dialling(&resume->search);
	resume_leave_table(resume);
}

static void start_search(struct resume *resume, const char *why)
{
	log_info("the path from %s to %s is lost: %s", address_text(&resume->stream.local).text,
		 address_text(&resume->stream.peer).text, why);
	resume->search = (struct resume_search){.started_at = clock_now()};
}

static void abandon_attempt(struct resume *resume)
{
	resume_drop_lower(resume, true);
	resume->state = PATH_SEARCHING;
}

void resume_lose_path(struct resume *resume, enum path_loss loss, const char *why)
{
	if (resume->state != PATH_UP)
		return;
	start_search(resume, why);
	resume->search.was_reset = loss == LOSS_RESET;
	if (loss == LOSS_LEFT) {
		resume_unwatch(resume->lower);
		resume->search.left = resume->lower;
		resume->lower = NULL;
	}
	abandon_attempt(resume);
	resume_advance(resume);
}

static void append_output(struct resume *resume, const uint8_t *bytes, size_t length)
{
	memcpy(resume->out.header + resume->out.header_end, bytes, length);
	resume->out.header_end = (uint8_t)(resume->out.header_end + length);
}

static void start_switching(struct resume *resume)
{
	uint8_t bytes[RECORD_SWITCH_SIZE];

	record_encode(bytes, &(struct record){RECORD_SWITCH, sizeof bytes - RECORD_HEADER,
					      resume->in.received});
	put_be32(bytes + RECORD_HEADER, resume->epoch);
	memcpy(bytes + RECORD_HEADER + 4, resume->agreement.own.proof, RESUME_PROOF_SIZE);
	append_output(resume, bytes, sizeof bytes);
	resume->in.told = resume->in.received;
	resume->state = PATH_SWITCHING;
	resume->switch_by = clock_now() + SWITCH_TIME * (1 + MIN(resume->search.round, 3U));
}

static void send_call(struct resume *resume)
{
	uint8_t call[RESUME_CALL_SIZE], frame[MPA_HEADER_SIZE + RESUME_CALL_SIZE];
	struct mpa_frame request = {
		.flags = MPA_ROI_OFFER | MPA_ROI_RESUME,
		.revision = 1,
		.private_length = sizeof call,
		.private_data = call,
	};

	resume->epoch += resume->agreement.is_arbiter;
	memcpy(call, resume->agreement.peer.id, RESUME_ID_SIZE);
	put_be32(call + RESUME_ID_SIZE, resume->epoch);
	append_output(resume, frame, mpa_encode(frame, MPA_REQUEST, &request));
	start_switching(resume);
}

static bool is_news(const struct resume *resume, uint32_t epoch)
{
	int32_t ahead = (int32_t)(epoch - resume->epoch);

	if (!resume->agreement.is_arbiter)
		return ahead > 0;
	return resume->state != PATH_UP || ahead >= 0;
}

static void answer_call(struct resume *resume)
{
	uint32_t epoch;

	/* The arbiter's own call stands until it fails. */
	if (!resume->call || (resume->agreement.is_arbiter && resume->state == PATH_SWITCHING))
		return;

	struct stream *call = resume_take_waiting_call(resume, &epoch);

	if (!is_news(resume, epoch)) {
		call->ops->close(call, true);
		return;
	}
	if (resume->state == PATH_UP)
		start_search(resume, "the peer has left it");
	resume_drop_lower(resume, true);
	resume->lower = call;
	resume->search.chosen = RESUME_CANDIDATES;
	resume->epoch = resume->agreement.is_arbiter ? resume->epoch + 1 : epoch;
	start_switching(resume);
}

static void take_up_path(struct resume *resume, uint32_t epoch, uint32_t received)
{
	struct stream *stream = &resume->stream;
	/* A move to the alternate path raises an event. Otherwise only the log tells that one is used
	 * up. */
	bool is_unnoticed = !address_same_host(&resume->alternate.peer, &resume->lower->peer) &&
			    !address_same_host(&stream->peer, &resume->lower->peer);

	if (!resume_take_ack(resume, received, resume->out.written))
		return;
	resume_stop_dialling(&resume->search);
	resume->out.sent = received;
	resume->in.start = resume->in.end = 0;
	resume->epoch = epoch;
	resume->state = PATH_UP;
	resume->tick_at = clock_now();
	stream->local = resume->lower->local;
	stream->peer = resume->lower->peer;
	stream->migrations++;
	resume->alternate = (struct stream_steering){0};
	LOG_AT(is_unnoticed ? LOG_LEVEL_WARN : LOG_LEVEL_INFO,
	       "the connection goes on from %s to %s, %.1f ms after its path was lost",
	       address_text(&stream->local).text, address_text(&stream->peer).text,
	       (double)(resume->tick_at - resume->search.started_at) / MILLISECOND);
}

static void await_switch(struct resume *resume)
{
	struct resume_input *in = &resume->in;
	struct iovec rest = {in->bytes + in->end, RECORD_SWITCH_SIZE - in->end};

	resume_pump(resume);

	ssize_t got = resume->lower->ops->read(resume->lower, &rest, 1);

	if (got == STREAM_AGAIN)
		return;
	if (got <= 0) {
		/* It may have preferred another path, which is then on its way. */
		resume->search.answered = true;
		resume_note_denial(resume, resume->lower);
		abandon_attempt(resume);
		return;
	}
	in->end += (uint32_t)got;
	if (in->end < RECORD_SWITCH_SIZE)
		return;

	struct record record = record_decode(in->bytes);
	uint32_t epoch = get_be32(in->bytes + RECORD_HEADER);

	if (record.type != RECORD_SWITCH || record.length != RECORD_SWITCH_SIZE - RECORD_HEADER ||
	    !resume_same_secret(in->bytes + RECORD_HEADER + 4, resume->agreement.peer.proof,
				RESUME_PROOF_SIZE)) {
		resume_note_refusal(resume);
		abandon_attempt(resume);
	} else if ((int32_t)(record.received - resume->out.acked) < 0) {
		/* The peer has acknowledged more since it made this call, so it has given the call up.
		 */
		resume->search.answered = true;
		abandon_attempt(resume);
	} else {
		take_up_path(resume, resume->agreement.is_arbiter ? resume->epoch : epoch,
			     record.received);
	}
}

/* False if it has to wait. */
static bool step(struct resume *resume)
{
	uint32_t limit_ms = MAX(settings()->failover_timeout_ms, resume->stream.retry_ms);
	enum path_state state = resume->state;
	uint64_t now = clock_now();

	if (state == PATH_SWITCHING)
		await_switch(resume);
	if (resume->state != state)
		return true;
	if (now - resume->search.started_at >= limit_ms * MILLISECOND) {
		resume_fail(resume, ETIMEDOUT,
			    "no path to the peer was found within %u ms (see failover-timeout-ms)",
			    limit_ms);
		log_warn("lost %s: %s", address_text(&resume->stream.peer).text, resume->reason);
	} else if (state == PATH_SWITCHING && now >= resume->switch_by) {
		resume->search.answered = true;
		abandon_attempt(resume);
	} else if (state == PATH_SEARCHING && (resume->lower = resume_search(resume, now))) {
		send_call(resume);
	}
	return resume->state != state;
}

void resume_advance(struct resume *resume)
{
	do {
		if (resume->state != PATH_FAILED)
			answer_call(resume);
	} while (resume->state != PATH_UP && resume->state != PATH_FAILED && step(resume));
}
