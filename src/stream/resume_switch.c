/* Either end may notice a loss, and each then calls the other's addresses in turn. The arbiter gives
 * each path that it takes up a new epoch, and the other end follows the highest. */
#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "stream/resume_state.h"
#include "wire/bytes.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

/* A peer that refuses on every address, this many rounds running, has ended. */
enum { REFUSED_ROUNDS = 3 };

/* The time that one address gets. It doubles each round, for long paths. */
#define FIRST_ATTEMPT_TIME (250 * MILLISECOND)
#define LONGEST_ATTEMPT_TIME (2 * SECOND)
/* Once a host has answered, its process may still be waiting for a CPU. */
#define SWITCH_TIME SECOND
#define FIRST_PAUSE (5 * MILLISECOND)
#define LONGEST_PAUSE (100 * MILLISECOND)

static uint64_t doubled(uint64_t first, unsigned times, uint64_t most)
{
	return MIN(first << MIN(times, 16U), most);
}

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
	vsnprintf(resume->reason, sizeof resume->reason, format, arguments);
	va_end(arguments);
	resume->stream.error = error;
	resume->stream.reason = resume->reason;
	resume->state = PATH_FAILED;
	resume_drop_lower(resume, true);
	resume_leave_table(resume);
}

static void start_search(struct resume *resume, const char *why)
{
	log_info("the path from %s to %s is lost: %s", address_text(&resume->stream.local).text,
		 address_text(&resume->stream.peer).text, why);
	resume->lost_at = clock_now();
	resume->candidate = resume->round = resume->refused_rounds = 0;
	resume->may_be_alive = resume->refused = false;
}

static void abandon_attempt(struct resume *resume)
{
	resume_drop_lower(resume, true);
	resume->state = PATH_NONE;
	resume->attempt_at = clock_now();
}

void resume_lose_path(struct resume *resume, const char *why)
{
	if (resume->state != PATH_UP)
		return;
	start_search(resume, why);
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
	resume->attempt_at = clock_now() + MAX(SWITCH_TIME, doubled(FIRST_ATTEMPT_TIME, resume->round,
								    LONGEST_ATTEMPT_TIME));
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
	resume->epoch = resume->agreement.is_arbiter ? resume->epoch + 1 : epoch;
	start_switching(resume);
}

static bool is_own(const struct resume *resume, const uint8_t *address)
{
	for (size_t i = 0; i < resume->agreement.own.address_count; i++)
		if (memcmp(resume->agreement.own.addresses[i], address, sizeof(roi_gid)) == 0)
			return true;
	return false;
}

/* The alternate comes first, then the peer's other addresses, and last the one that has just failed.
 * False if this candidate is to be skipped. */
static bool route_of(const struct resume *resume, unsigned candidate, struct stream_route *route)
{
	const struct resume_terms *peer = &resume->agreement.peer;
	roi_gid gid;

	if (candidate == 0) {
		route->local = resume->alternate.local;
		route->peer = resume->alternate.peer;
		return route->peer.any.sa_family != AF_UNSPEC;
	}
	route->peer = resume->stream.peer;
	if (candidate > peer->address_count)
		return true;
	memcpy(gid.raw, peer->addresses[candidate - 1], sizeof gid.raw);
	route->peer = address_from_gid(&gid, 0);
	/* Hosts often share an address, as that of a container bridge, and it would lead back here. */
	if (!resume->stream.within_host &&
	    (is_own(resume, gid.raw) || address_is_loopback(&route->peer)))
		return false;
	return !address_same_host(&route->peer, &resume->stream.peer) &&
	       !address_is_wildcard(&route->peer);
}

static void end_round(struct resume *resume, uint64_t now)
{
	resume->refused_rounds =
		resume->refused && !resume->may_be_alive ? resume->refused_rounds + 1 : 0;
	resume->candidate = 0;
	resume->may_be_alive = resume->refused = false;
	resume->attempt_at = now + doubled(FIRST_PAUSE, resume->round++, LONGEST_PAUSE);
	if (resume->refused_rounds == REFUSED_ROUNDS)
		resume_fail(resume, ECONNRESET,
			    "the peer's process has ended, or has let go of the connection");
}

static void dial_next(struct resume *resume, uint64_t now)
{
	struct stream_route route = {.zone = resume->agreement.zone,
				     .traffic_class = resume->agreement.traffic_class};

	if (resume->candidate > resume->agreement.peer.address_count + 1U) {
		end_round(resume, now);
		return;
	}
	if (!route_of(resume, resume->candidate++, &route))
		return;
	address_set_port(&route.peer, resume->agreement.peer.port);
	if (stream_dial(&route, &resume->lower)) {
		resume->lower = NULL;
		return;
	}
	resume->state = PATH_OPENING;
	resume->attempt_at = now + doubled(FIRST_ATTEMPT_TIME, resume->round, LONGEST_ATTEMPT_TIME);
}

static void open_path(struct resume *resume)
{
	struct stream *lower = resume->lower;
	int result = lower->ops->open(lower);

	if (result == STREAM_AGAIN)
		return;
	resume->refused |= lower->error == ECONNREFUSED;
	if (result == 0 &&
	    strcmp(resume->identity, lower->peer_identity ? lower->peer_identity : "") == 0)
		send_call(resume);
	else
		abandon_attempt(resume);
}

static void take_up_path(struct resume *resume, uint32_t epoch, uint32_t received)
{
	struct stream *stream = &resume->stream;

	if (!resume_take_ack(resume, received, resume->out.written))
		return;
	resume->out.sent = received;
	resume->in.start = resume->in.end = 0;
	resume->epoch = epoch;
	resume->state = PATH_UP;
	resume->tick_at = clock_now();
	stream->local = resume->lower->local;
	stream->peer = resume->lower->peer;
	stream->migrations++;
	resume->alternate = (struct stream_steering){0};
	log_info("the connection goes on from %s to %s, after %.1f ms",
		 address_text(&stream->local).text, address_text(&stream->peer).text,
		 (double)(resume->tick_at - resume->lost_at) / MILLISECOND);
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
		resume->may_be_alive = true;
		abandon_attempt(resume);
		return;
	}
	in->end += (uint32_t)got;
	if (in->end < RECORD_SWITCH_SIZE)
		return;

	struct record record = record_decode(in->bytes);
	uint32_t epoch = get_be32(in->bytes + RECORD_HEADER);

	if (record.type == RECORD_SWITCH && record.length == RECORD_SWITCH_SIZE - RECORD_HEADER &&
	    resume_same_secret(in->bytes + RECORD_HEADER + 4, resume->agreement.peer.proof,
			       RESUME_PROOF_SIZE)) {
		take_up_path(resume, resume->agreement.is_arbiter ? resume->epoch : epoch,
			     record.received);
	} else {
		resume->refused = true;
		abandon_attempt(resume);
	}
}

/* False if it has to wait. */
static bool step(struct resume *resume)
{
	uint32_t limit_ms = settings()->failover_timeout_ms;
	enum path_state state = resume->state;
	uint64_t now = clock_now();

	if (state == PATH_OPENING)
		open_path(resume);
	else if (state == PATH_SWITCHING)
		await_switch(resume);
	if (resume->state != state)
		return true;
	if (now - resume->lost_at >= limit_ms * MILLISECOND) {
		resume_fail(resume, ETIMEDOUT,
			    "no path to the peer was found within %u ms (see failover-timeout-ms)",
			    limit_ms);
		return false;
	}
	if (now < resume->attempt_at)
		return false;
	if (state == PATH_NONE) {
		dial_next(resume, now);
	} else {
		resume->may_be_alive |= state == PATH_SWITCHING;
		abandon_attempt(resume);
	}
	return true;
}

void resume_advance(struct resume *resume)
{
	do {
		if (resume->state != PATH_FAILED)
			answer_call(resume);
	} while (resume->state != PATH_UP && resume->state != PATH_FAILED && step(resume));
}
