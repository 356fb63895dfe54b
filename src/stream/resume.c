#include "base/clock.h"
#include "base/stack.h"
#include "stream/cursor.h"
#include "stream/resume_state.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
	ACK_EVERY = 128 * 1024,
	MAX_IOV = 64,
	/* A peer that sends only empty records does not keep the thread. */
	READS_PER_CALL = 64,
};

#define TICK (100 * MILLISECOND)
#define RESEND_TICK MILLISECOND
/* A path whose host answers nothing for this long is a black hole. */
#define SILENCE (600 * MILLISECOND)

static bool owes_output(const struct resume_output *out)
{
	return out->header_start != out->header_end || out->sent != out->written ||
	       (out->ended && !out->end_sent);
}

static uint64_t next_deadline(struct resume *resume)
{
	const struct resume_output *out = &resume->out;

	if (resume->state == PATH_FAILED)
		return 0;
	if (resume->state != PATH_UP)
		return resume_next_glance(&resume->search, clock_now());
	if (!resume->tick_at && (out->acked != out->written || resume->in.told != resume->in.received))
		resume->tick_at = clock_now() + TICK;
	/* A poller does not wait for room, so what is sent again must not depend on that alone. */
	if (UNLIKELY(out->sent != out->written))
		return clock_now() + RESEND_TICK;
	return resume->tick_at;
}

/* Tells the holder what to wait for. */
static void resume_publish(struct resume *resume)
{
	struct stream *stream = &resume->stream, *lower = resume->lower;
	struct actor *holder = stream->watcher ? *stream->watcher : NULL;
	bool is_up = resume->state == PATH_UP;
	bool owes =
		is_up ? owes_output(&resume->out) : resume->out.header_start != resume->out.header_end;

	if (UNLIKELY(holder != resume->holder))
		resume_set_holder(resume, holder);
	if (lower)
		lower->watcher = stream->watcher;
	stream->fd = lower ? lower->fd : -1;
	stream->read_events = lower ? lower->read_events | (owes ? lower->write_events : 0) : 0;
	stream->write_events = lower && is_up && !resume->out.full ? lower->write_events : 0;
	stream->deadline = earlier_deadline(next_deadline(resume), lower ? lower->deadline : 0);
	stream->has_input = is_up ? resume->in.end - resume->in.start >=
						    (resume->in.record_left ? 1 : RECORD_HEADER) ||
					    lower->has_input || resume->call
				  : resume->state == PATH_FAILED;
}

/* The one or two pieces that hold the kept bytes from `offset`. */
static int kept_pieces(const struct resume_output *out, uint32_t offset, uint32_t length,
		       struct iovec *pieces)
{
	uint32_t at = (offset - out->origin) % RESUME_KEPT, first = MIN(length, RESUME_KEPT - at);

	pieces[0] = (struct iovec){out->kept + at, first};
	pieces[1] = (struct iovec){out->kept, length - first};
	return length == first ? 1 : 2;
}

static void keep(struct resume_output *out, struct cursor *from, uint32_t length)
{
	struct iovec pieces[2];
	int count = kept_pieces(out, out->written, length, pieces);

	for (int i = 0; i < count; i++)
		cursor_gather(from, pieces[i].iov_base, pieces[i].iov_len);
	out->written += length;
	out->touched = true;
}

bool resume_take_ack(struct resume *resume, uint32_t received, uint32_t limit)
{
	struct resume_output *out = &resume->out;

	if (UNLIKELY(received - out->acked > limit - out->acked)) {
		resume_fail(resume, EPROTO, "the peer acknowledged bytes that were not sent");
		return false;
	}
	out->full &= received == out->acked;
	out->acked = received;
	/* Starting again at the front keeps a quiet stream within a few cache lines. */
	if (received == out->written)
		out->origin = received;
	return true;
}

static void start_record(struct resume *resume, enum record_type type, uint32_t length)
{
	struct resume_output *out = &resume->out;

	record_encode(out->header, &(struct record){(uint8_t)type, length, resume->in.received});
	resume->in.told = resume->in.received;
	out->header_start = 0;
	out->header_end = RECORD_HEADER;
	out->record_left = length;
}

/* Writes the header that waits and then the data in iov[1] onward, counting the data in `*taken`. False
 * if the write fell short. A failure is left for reading to find, which first takes what had arrived.
 */
static bool send_parts(struct resume *resume, struct iovec *iov, int count, uint32_t *taken)
{
	struct resume_output *out = &resume->out;
	size_t header = (size_t)(out->header_end - out->header_start);

	iov[0] = (struct iovec){out->header + out->header_start, header};

	ssize_t result = resume->lower->ops->write(resume->lower, iov + !header, count - !header, 0);
	size_t sent = result > 0 ? (size_t)result : 0, of_header = MIN(sent, header);

	out->header_start = (uint8_t)(out->header_start + of_header);
	*taken = (uint32_t)(sent - of_header);
	out->record_left -= *taken;
	out->sent += *taken;
	return sent == iov_length(iov, count);
}

bool resume_pump(struct resume *resume)
{
	struct resume_output *out = &resume->out;
	struct iovec iov[3];
	uint32_t taken;

	if (out->header_start != out->header_end && !send_parts(resume, iov, 1, &taken))
		return false;
	if (resume->state != PATH_UP)
		return true;
	while (out->sent != out->written) {
		if (!out->record_left)
			start_record(resume, RECORD_DATA,
				     MIN(out->written - out->sent, (uint32_t)RECORD_MAX_DATA));
		if (!send_parts(resume, iov, 1 + kept_pieces(out, out->sent, out->record_left, iov + 1),
				&taken))
			return false;
	}
	if (!out->ended || out->end_sent || out->record_left)
		return true;
	start_record(resume, RECORD_END, 0);
	out->end_sent = true;
	return send_parts(resume, iov, 1, &taken);
}

static void acknowledge(struct resume *resume)
{
	if (resume->in.told == resume->in.received || !resume_pump(resume) || resume->out.record_left)
		return;
	start_record(resume, RECORD_DATA, 0);
	resume_pump(resume);
}

/* A record's length is promised before its bytes are taken. That is safe, since a writer that fell
 * short goes on with the same bytes. */
static size_t write_records(struct resume *resume, const struct iovec *iov, int count)
{
	struct resume_output *out = &resume->out;
	struct cursor cursor = {iov, 0};
	size_t length = iov_length(iov, MIN(count, MAX_IOV - 1)), done = 0;
	struct iovec parts[MAX_IOV];

	for (bool room = true; room && done < length;) {
		uint32_t unused = RESUME_KEPT - (out->written - out->acked), taken;

		out->full = !unused;
		if (out->full)
			break;
		if (!out->record_left)
			start_record(
				resume, RECORD_DATA,
				(uint32_t)MIN(length - done, MIN(unused, (uint32_t)RECORD_MAX_DATA)));
		room = send_parts(
			resume, parts,
			1 + cursor_list(cursor, parts + 1, MIN(length - done, out->record_left)),
			&taken);
		keep(out, &cursor, taken);
		done += taken;
	}
	return done;
}

static inline void attend_to_path(struct resume *resume)
{
	if (UNLIKELY(resume->state != PATH_UP ||
		     atomic_load_explicit(&resume->call, memory_order_relaxed)))
		resume_advance(resume);
}

/* The caller's memory is no better on another path. */
static bool fail_if_faulted(struct resume *resume)
{
	if (LIKELY(!resume->lower || resume->lower->error != EFAULT))
		return false;
	resume_fail(resume, EFAULT, "%s", stream_failure_text(resume->lower));
	return true;
}

static ssize_t resume_write(struct stream *stream, const struct iovec *iov, int count, unsigned flags)
{
	struct resume *resume = resume_of(stream);

	(void)flags;
	attend_to_path(resume);

	size_t done =
		resume->state == PATH_UP && resume_pump(resume) ? write_records(resume, iov, count) : 0;

	fail_if_faulted(resume);
	resume_publish(resume);
	return resume->state == PATH_FAILED ? STREAM_FAILED : done ? (ssize_t)done : STREAM_AGAIN;
}

static void take_header(struct resume *resume)
{
	struct resume_input *in = &resume->in;
	struct record record = record_decode(in->bytes + in->start);

	in->start += RECORD_HEADER;
	if (record.type == RECORD_DATA ? record.length > RECORD_MAX_DATA || (in->ended && record.length)
				       : record.type != RECORD_END || record.length) {
		resume_fail(resume, EPROTO, "the peer sent a bad record, of type %u and length %u",
			    record.type, record.length);
		return;
	}
	in->record_left = record.length;
	in->ended |= record.type == RECORD_END;
	resume_take_ack(resume, record.received, resume->out.sent);
}

/* Gives the caller what has been read ahead, up to `room` bytes. */
static size_t take_lookahead(struct resume *resume, struct cursor *to, size_t room)
{
	struct resume_input *in = &resume->in;
	size_t done = 0;

	while (resume->state == PATH_UP) {
		uint32_t held = in->end - in->start;
		uint32_t part = (uint32_t)MIN(MIN(held, in->record_left), room - done);

		if (!in->record_left && held >= RECORD_HEADER) {
			take_header(resume);
			continue;
		}
		if (!part)
			break;
		cursor_scatter(to, in->bytes + in->start, part);
		in->start += part;
		in->record_left -= part;
		in->received += part;
		done += part;
	}
	return done;
}

static void rewind_lookahead(struct resume_input *in)
{
	memmove(in->lookahead, in->bytes + in->start, in->end - in->start);
	if (in->bytes != in->lookahead)
		free(in->bytes);
	in->bytes = in->lookahead;
	in->end -= in->start;
	in->start = 0;
}

static void end_of_path(struct resume *resume, ssize_t result)
{
	const struct resume_output *out = &resume->out;

	/* With nothing left to say either way, the peer has simply closed. */
	if (resume->in.ended || (out->ended && out->acked == out->written))
		resume_fail(resume, EPIPE, "the peer has closed the connection");
	else if (!fail_if_faulted(resume))
		resume_lose_path(resume, resume->lower->error == ETIMEDOUT ? LOSS_SILENCE : LOSS_RESET,
				 result ? stream_failure_text(resume->lower)
					: "the peer's end was closed");
}

/* One read: the rest of the record into the caller's memory, and what follows into the look-ahead.
 * False if nothing more waits. */
static bool read_lower(struct resume *resume, struct cursor *to, size_t room, size_t *done)
{
	struct resume_input *in = &resume->in;
	size_t direct = MIN(room, in->record_left);
	struct iovec iov[MAX_IOV];
	int count = cursor_list(*to, iov, direct);

	rewind_lookahead(in);
	if (direct == in->record_left)
		iov[count++] = (struct iovec){in->lookahead + in->end, RESUME_LOOKAHEAD - in->end};

	ssize_t got = resume->lower->ops->read(resume->lower, iov, count);

	if (got <= 0) {
		if (got != STREAM_AGAIN)
			end_of_path(resume, got);
		return false;
	}
	direct = MIN(direct, (size_t)got);
	cursor_skip(to, direct);
	in->record_left -= (uint32_t)direct;
	in->received += (uint32_t)direct;
	in->end += (uint32_t)((size_t)got - direct);
	*done += direct;
	return (size_t)got == iov_length(iov, count) || resume->lower->has_input;
}

static ssize_t resume_read(struct stream *stream, const struct iovec *iov, int count)
{
	struct resume *resume = resume_of(stream);
	struct resume_input *in = &resume->in;
	struct cursor cursor = {iov, 0};
	size_t room = iov_length(iov, MIN(count, MAX_IOV - 1));

	attend_to_path(resume);

	size_t done = take_lookahead(resume, &cursor, room);
	bool more = true;

	for (int i = 0; more && i < READS_PER_CALL && done < room && resume->state == PATH_UP; i++) {
		more = read_lower(resume, &cursor, room - done, &done);
		done += take_lookahead(resume, &cursor, room - done);
	}
	if (resume->state == PATH_UP && UNLIKELY(owes_output(&resume->out)))
		resume_pump(resume);
	if (resume->state == PATH_UP && (in->received - in->told >= ACK_EVERY || in->ended))
		acknowledge(resume);
	resume_publish(resume);
	stream->has_input |= (done && in->ended) || (more && done < room && resume->state == PATH_UP);
	if (done || in->ended)
		return (ssize_t)done;
	return resume->state == PATH_FAILED ? STREAM_FAILED : STREAM_AGAIN;
}

static bool is_silent_for(const struct resume *resume, uint64_t time)
{
	return resume->lower->ops->is_silent(resume->lower, (uint32_t)(time / MILLISECOND));
}

static void tick(struct resume *resume, uint64_t now)
{
	resume->tick_at = 0;
	acknowledge(resume);
	if (!is_silent_for(resume, TICK)) {
		resume->silent_since = 0;
		return;
	}
	/* If this process was held up, an answer may have come since the last tick. */
	if (!resume->silent_since || !is_silent_for(resume, now - resume->silent_since))
		resume->silent_since = now;
	resume->tick_at = now + TICK;
	if (now - resume->silent_since >= SILENCE)
		resume_lose_path(resume, LOSS_SILENCE, "the peer's host has stopped answering");
}

static void resume_on_event(struct stream *stream, uint32_t events, uint64_t now)
{
	struct resume *resume = resume_of(stream);

	if (resume->lower && resume->lower->ops->on_event)
		resume->lower->ops->on_event(resume->lower, events, now);
	attend_to_path(resume);
	if (resume->state == PATH_UP)
		resume_pump(resume);
	if (resume->state == PATH_UP && resume->tick_at && resume->tick_at <= now)
		tick(resume, now);
	resume_publish(resume);
}

static bool resume_check_health(struct stream *stream, uint64_t now)
{
	struct resume *resume = resume_of(stream);
	struct resume_output *out = &resume->out;

	if (!out->touched && out->has_pages && out->acked == out->written)
		madvise(out->kept, RESUME_KEPT, MADV_DONTNEED);
	out->has_pages = out->touched || (out->has_pages && out->acked != out->written);
	out->touched = false;
	if (resume->state == PATH_UP)
		resume->lower->silence_limit_ms = stream->silence_limit_ms;
	return (resume->state == PATH_UP && resume->lower->ops->check_health(resume->lower, now)) ||
	       out->has_pages;
}

static void resume_steer(struct stream *stream, const struct stream_steering *steering)
{
	struct resume *resume = resume_of(stream);

	if (steering->peer.any.sa_family != AF_UNSPEC)
		resume->alternate = *steering;
	if (steering->leave_because)
		resume_lose_path(resume, LOSS_LEFT, steering->leave_because);
	resume_publish(resume);
}

static int resume_open(struct stream *stream)
{
	(void)stream;
	return 0;
}

static uint32_t resume_segment_size(struct stream *stream)
{
	(void)stream;
	return RECORD_MAX_DATA;
}

static bool resume_delivered(struct stream *stream)
{
	struct resume *resume = resume_of(stream);

	if (resume->state != PATH_UP)
		return resume->state == PATH_FAILED;
	return resume->out.acked == resume->out.written && !owes_output(&resume->out) &&
	       resume->lower->ops->delivered(resume->lower);
}

static int resume_shut(struct stream *stream)
{
	struct resume *resume = resume_of(stream);

	resume->out.ended = true;
	attend_to_path(resume);
	/* Nothing can follow a record whose bytes will never come. */
	if (resume->out.record_left && resume->out.sent == resume->out.written)
		resume_fail(resume, ECONNABORTED, "this end stopped in the middle of a record");

	bool done = resume->state == PATH_UP && resume_pump(resume) && resume->out.end_sent;

	resume_publish(resume);
	return done ? 0 : resume->state == PATH_FAILED ? STREAM_FAILED : STREAM_AGAIN;
}

static void resume_close(struct stream *stream, bool discard)
{
	struct resume *resume = resume_of(stream);

	resume_leave_table(resume);
	resume_drop_lower(resume, discard);
	resume_stop_dialling(&resume->search);
	resume_set_holder(resume, NULL);
	rewind_lookahead(&resume->in);
	munmap(resume->out.kept, RESUME_KEPT);
	free(resume);
}

static const struct stream_ops resume_ops = {
	.open = resume_open,
	.read = resume_read,
	.write = resume_write,
	.on_event = resume_on_event,
	.check_health = resume_check_health,
	.segment_size = resume_segment_size,
	.delivered = resume_delivered,
	.shut = resume_shut,
	.close = resume_close,
	.steer = resume_steer,
};

struct stream *resume_wrap(struct stream *lower, const struct resume_agreement *agreement,
			   const uint8_t *early, size_t early_length)
{
	struct resume *resume = calloc(1, sizeof *resume);
	uint8_t *kept = mmap(NULL, RESUME_KEPT, PROT_READ | PROT_WRITE,
			     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	uint8_t *bytes = malloc(MAX(early_length, (size_t)RECORD_SWITCH_SIZE));

	if (!resume || kept == MAP_FAILED || !bytes) {
		if (kept != MAP_FAILED)
			munmap(kept, RESUME_KEPT);
		free(resume);
		free(bytes);
		return NULL;
	}
	/* A huge page would make the first byte cost megabytes. */
	madvise(kept, RESUME_KEPT, MADV_NOHUGEPAGE);
	if (early_length)
		memcpy(bytes, early, early_length);
	resume->stream = *lower;
	resume->stream.ops = &resume_ops;
	resume->lower = lower;
	resume->agreement = *agreement;
	resume->out.kept = kept;
	resume->in.bytes = bytes;
	resume->in.end = (uint32_t)early_length;
	if (lower->peer_identity) {
		stack_format(resume->identity, sizeof resume->identity, "%s", lower->peer_identity);
		resume->stream.peer_identity = resume->identity;
	}
	resume_enter_table(resume);
	resume_publish(resume);
	return &resume->stream;
}
