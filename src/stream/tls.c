/* The TLS stream. Records cross the lower stream several at a time, through buffers that are borrowed
 * only while they hold bytes.
 *
 * A record cannot be taken back once it is sealed, so a write may leave some here. It then counts all
 * but their last byte as taken. The writer comes back for that one, which sends the rest, and so a
 * write that is complete has left the process, as on TCP. */
#include "stream/tls.h"

#include "base/buffer.h"
#include "base/stack.h"
#include "stream/cursor.h"

#include <errno.h>
#include <stdlib.h>

enum {
	/* What is left of the buffer takes key updates and alerts. */
	BATCH = 7 * (TLS_MAX_PLAIN + TLS_RECORD_OVERHEAD),
	/* A peer that sends only empty records does not keep the thread. */
	REFILLS_PER_CALL = 32,
	MAX_HANDSHAKE_INPUT = 64 * 1024,
	RECORD_ALERT = 21,
	RECORD_HANDSHAKE = 22,
	RECORD_VERSION_MAJOR = 3,
};

_Static_assert((int)BATCH < (int)BUFFER_SIZE, "a batch fits a borrowed buffer");

struct byte_queue {
	uint8_t *bytes; /* or NULL */
	uint32_t start, end;
};

struct tls_stream {
	struct stream stream;
	struct stream *lower;
	struct tls_session *session; /* NULL until there is something to say or to answer */
	struct byte_queue in, out;
	uint32_t handshake_input;
	unsigned refills; /* that this call may still make */
	bool open, shut;
	bool owes_byte;	    /* the writer's next byte is sealed already */
	bool lower_drained; /* in this call */
	bool lower_ended, ended, broken;
	struct tls_carrier carrier;
};

static struct tls_stream *tls_of(struct stream *stream)
{
	return CONTAINER_OF(stream, struct tls_stream, stream);
}

static struct stream *lower_of(struct stream *stream)
{
	struct stream *lower = tls_of(stream)->lower;

	lower->watcher = stream->watcher;
	return lower;
}

static uint32_t queued(const struct byte_queue *buffer)
{
	return buffer->end - buffer->start;
}

static void release(struct byte_queue *buffer)
{
	if (buffer->bytes)
		buffer_return(buffer->bytes);
	*buffer = (struct byte_queue){0};
}

static void publish(struct tls_stream *tls)
{
	struct stream *stream = &tls->stream;
	const struct stream *lower = tls->lower;

	stream->fd = lower->fd;
	stream->read_events =
		lower->read_events | (!tls->open && queued(&tls->out) ? lower->write_events : 0);
	stream->write_events = lower->write_events;
	stream->deadline = lower->deadline;
}

/* The first cause is kept. */
static COLD int fail_with(struct tls_stream *tls, int error, const char *reason)
{
	if (!tls->stream.error) {
		tls->stream.error = error;
		tls->stream.reason = reason;
	}
	return STREAM_FAILED;
}

static COLD int fail_by_lower(struct tls_stream *tls)
{
	return fail_with(tls, tls->lower->error, tls->lower->reason);
}

static int flush(struct tls_stream *tls)
{
	struct byte_queue *out = &tls->out;

	if (!queued(out))
		return 0;

	struct iovec iov = {out->bytes + out->start, queued(out)};
	ssize_t sent = tls->lower->ops->write(tls->lower, &iov, 1, 0);

	if (sent > 0)
		out->start += (uint32_t)sent;
	if (sent != STREAM_FAILED && queued(out))
		return STREAM_AGAIN;
	release(out);
	return sent == STREAM_FAILED ? STREAM_FAILED : 0;
}

/* An alert that waits is sent if there is room, but not behind a byte that the writer takes for unsent:
 * it may go on over another path. This cause replaces one that a write found below. */
static COLD int break_off(struct tls_stream *tls, int error, const char *reason)
{
	if (!tls->owes_byte)
		flush(tls);
	release(&tls->in);
	if (!tls->broken)
		tls->stream.error = 0;
	tls->broken = true;
	return fail_with(tls, error, reason);
}

enum step { HANDSHAKE, SEAL, UNSEAL, SHUT };

/* A call into OpenSSL. Any of them may write a record, which takes 5 KiB of stack. */
struct module_call {
	enum step step;
	struct tls_session *session;
	struct iovec bytes;
	ssize_t result;
};

static void perform(void *argument)
{
	struct module_call *call = argument;
	struct tls_session *session = call->session;

	switch (call->step) {
	case HANDSHAKE:
		call->result = tls_module->handshake(session);
		break;
	case SEAL:
		call->result = tls_module->seal(session, call->bytes.iov_base, call->bytes.iov_len);
		break;
	case UNSEAL:
		call->result = tls_module->unseal(session, call->bytes.iov_base, call->bytes.iov_len);
		break;
	case SHUT:
		call->result = tls_module->shut(session);
		break;
	}
}

static ssize_t call_module(struct tls_stream *tls, enum step step, void *bytes, size_t length)
{
	struct module_call call = {step, tls->session, {bytes, length}, 0};

	stack_call_deep(perform, &call);
	return call.result;
}

static COLD int break_by_module(struct tls_stream *tls)
{
	return break_off(tls, tls->carrier.error, tls->carrier.reason);
}

static bool put(struct tls_carrier *carrier, const void *bytes, size_t length)
{
	struct byte_queue *out = &CONTAINER_OF(carrier, struct tls_stream, carrier)->out;

	if (length > BUFFER_SIZE - out->end || (!out->bytes && !(out->bytes = buffer_borrow())))
		return false;
	memcpy(out->bytes + out->end, bytes, length);
	out->end += (uint32_t)length;
	return true;
}

static void begin_reading(struct tls_stream *tls)
{
	tls->refills = REFILLS_PER_CALL;
	tls->lower_drained = false;
}

/* False if there are no bytes to be had in this call. */
static bool refill(struct tls_stream *tls)
{
	struct byte_queue *in = &tls->in;
	size_t room = tls->open ? BUFFER_SIZE : MAX_HANDSHAKE_INPUT - tls->handshake_input;

	if (queued(in))
		return true;
	if (tls->lower_drained || tls->lower_ended || !tls->refills || !room)
		return false;
	if (!in->bytes && !(in->bytes = buffer_borrow())) {
		tls->lower_ended = true;
		fail_with(tls, ENOMEM, NULL);
		return false;
	}

	ssize_t got = tls->lower->ops->read(tls->lower, &(struct iovec){in->bytes, room}, 1);

	if (got == STREAM_FAILED)
		fail_by_lower(tls);
	tls->refills--;
	tls->lower_ended = got == 0 || got == STREAM_FAILED;
	tls->lower_drained = got < (ssize_t)room && !tls->lower->has_input;
	in->start = 0;
	in->end = got > 0 ? (uint32_t)got : 0;
	if (!tls->open)
		tls->handshake_input += in->end;
	return got > 0;
}

static size_t get(struct tls_carrier *carrier, void *bytes, size_t room)
{
	struct tls_stream *tls = CONTAINER_OF(carrier, struct tls_stream, carrier);
	struct byte_queue *in = &tls->in;

	if (!refill(tls))
		return 0;

	uint32_t length = (uint32_t)MIN(room, queued(in));

	memcpy(bytes, in->bytes + in->start, length);
	in->start += length;
	return length;
}

static void end_reading(struct tls_stream *tls)
{
	if (!queued(&tls->in))
		release(&tls->in);
	tls->stream.has_input = tls->open && !tls->broken && !tls->ended &&
				(queued(&tls->in) || !tls->refills || tls->lower->has_input ||
				 tls_module->has_input(tls->session));
	publish(tls);
}

/* Start-up. */

bool tls_is_spoken(const uint8_t *bytes, size_t length)
{
	return length && (bytes[0] == RECORD_HANDSHAKE || bytes[0] == RECORD_ALERT) &&
	       (length == 1 || bytes[1] == RECORD_VERSION_MAJOR);
}

/* OpenSSL would say nothing to such a peer. The alert, protocol_version, lets it tell why. */
static int refuse_plain_peer(struct tls_stream *tls)
{
	static const uint8_t alert[] = {RECORD_ALERT, RECORD_VERSION_MAJOR, 3, 0, 2, 2, 70};

	put(&tls->carrier, alert, sizeof alert);
	return break_off(tls, EACCES, "the peer does not speak TLS, which this end requires");
}

/* Says why a handshake that lacks bytes will get no more, or else lets it wait. */
static int starve(struct tls_stream *tls)
{
	bool was_closed = !tls->stream.error || tls->stream.error == ECONNRESET;

	if (tls->handshake_input == MAX_HANDSHAKE_INPUT)
		return break_off(tls, EACCES, "the peer's TLS handshake is longer than 64 KiB");
	if (!tls->lower_ended)
		return STREAM_AGAIN;
	if (!was_closed)
		return STREAM_FAILED;
	return break_off(
		tls, ECONNABORTED,
		tls->carrier.dials && !tls->handshake_input
			? "the peer closed the connection in answer to TLS; it may not speak TLS"
			: "the peer closed the connection during the TLS handshake");
}

static int shake_hands(struct tls_stream *tls)
{
	if (!tls->handshake_input && refill(tls) && !tls_is_spoken(tls->in.bytes, tls->in.end))
		return refuse_plain_peer(tls);
	/* A caller that has said nothing costs no session. */
	if (!tls->carrier.dials && !tls->handshake_input)
		return starve(tls);
	if (!tls->session && !(tls->session = tls_module->create(tls_credentials, &tls->carrier)))
		return break_off(tls, ENOMEM, NULL);
	/* The first bytes must pass the check above. */
	tls->lower_drained |= !tls->handshake_input;

	ssize_t result = call_module(tls, HANDSHAKE, NULL, 0);

	if (result == TLS_FAILED)
		return break_by_module(tls);

	/* If that fails, reading finds out why. */
	int flushed = flush(tls);

	if (result == TLS_STARVED)
		return starve(tls);
	return flushed == STREAM_AGAIN ? STREAM_AGAIN : 0;
}

static int tls_open(struct stream *stream)
{
	struct tls_stream *tls = tls_of(stream);
	struct stream *lower = lower_of(stream);

	if (tls->open)
		return 0;
	if (stream->error)
		return STREAM_FAILED;

	int result = lower->ops->open(lower);

	begin_reading(tls);
	if (result == STREAM_FAILED) {
		fail_by_lower(tls);
	} else if (result == 0) {
		stream->local = lower->local;
		stream->peer = lower->peer;
		stream->within_host = tls->carrier.within_host = lower->within_host;
		result = shake_hands(tls);
	}
	tls->open = result == 0;
	if (tls->open)
		stream->peer_identity = tls->carrier.identity;
	end_reading(tls);
	return result;
}

/* Data. */

/* Fills `piece` as far as it can, and returns how far. */
static size_t unseal_into(struct tls_stream *tls, struct iovec piece)
{
	size_t done = 0;

	while (done < piece.iov_len && (tls_module->has_input(tls->session) || refill(tls))) {
		ssize_t got = call_module(tls, UNSEAL, (uint8_t *)piece.iov_base + done,
					  piece.iov_len - done);

		if (UNLIKELY(got == TLS_FAILED))
			break_by_module(tls);
		tls->ended = got == 0;
		if (got <= 0)
			break;
		done += (size_t)got;
	}
	return done;
}

/* A process that dies sends no close_notify, so a bare close counts as an end too. The framing above
 * knows whether that cut a message short. */
static ssize_t tls_read(struct stream *stream, const struct iovec *iov, int count)
{
	struct tls_stream *tls = tls_of(stream);
	size_t done = 0;

	if (UNLIKELY(!tls->open))
		return stream->error ? STREAM_FAILED : STREAM_AGAIN;
	begin_reading(tls);
	for (int i = 0; i < count && !tls->broken && !tls->ended; i++) {
		size_t got = unseal_into(tls, iov[i]);

		done += got;
		if (got < iov[i].iov_len)
			break;
	}
	end_reading(tls);

	bool is_over = tls->broken || tls->ended || (tls->lower_ended && !stream->has_input);

	if (done) {
		stream->has_input |= is_over;
		return (ssize_t)done;
	}
	if (!is_over)
		return STREAM_AGAIN;
	/* EPIPE follows an orderly close. */
	return tls->ended || !stream->error || stream->error == EPIPE ? 0 : STREAM_FAILED;
}

/* Seals the next `length` bytes as one record. Those in several pieces are joined first. */
static int seal_record(struct tls_stream *tls, struct cursor *cursor, size_t length)
{
	struct iovec first = cursor_next(cursor, length);

	if (first.iov_len == length)
		return call_module(tls, SEAL, first.iov_base, length) ? break_by_module(tls) : 0;

	uint8_t *joined = buffer_borrow();

	if (!joined)
		return break_off(tls, ENOMEM, NULL);
	memcpy(joined, first.iov_base, first.iov_len);
	cursor_gather(cursor, joined + first.iov_len, length - first.iov_len);

	ssize_t result = call_module(tls, SEAL, joined, length);

	buffer_return(joined);
	return result ? break_by_module(tls) : 0;
}

/* Seals as many of the `left` bytes as make a batch, and returns how many. */
static ssize_t seal_batch(struct tls_stream *tls, struct cursor *cursor, size_t left)
{
	size_t done = 0;

	while (done < left) {
		size_t length = MIN(left - done, (size_t)TLS_MAX_PLAIN);

		if (tls->out.end + length > BATCH)
			break;
		if (seal_record(tls, cursor, length))
			return STREAM_FAILED;
		done += length;
	}
	return (ssize_t)done;
}

static ssize_t tls_write(struct stream *stream, const struct iovec *iov, int count, unsigned flags)
{
	struct tls_stream *tls = tls_of(stream);
	struct cursor cursor = {iov, 0};
	size_t length = iov_length(iov, count), done = 0;
	int result = stream->error ? STREAM_FAILED : flush(tls);

	(void)flags;
	if (result == 0 && tls->owes_byte && length) {
		tls->owes_byte = false;
		cursor_skip(&cursor, ++done);
	}
	while (result == 0 && done < length) {
		ssize_t sealed = seal_batch(tls, &cursor, length - done);

		if (sealed < 0)
			return STREAM_FAILED;
		result = flush(tls);
		tls->owes_byte = result != 0;
		done += (size_t)sealed - tls->owes_byte;
	}
	if (UNLIKELY(result == STREAM_FAILED))
		fail_by_lower(tls);
	return done ? (ssize_t)done : result;
}

static int tls_shut(struct stream *stream)
{
	struct tls_stream *tls = tls_of(stream);

	if (stream->error)
		return STREAM_FAILED;
	if (!tls->shut && call_module(tls, SHUT, NULL, 0))
		return break_by_module(tls);
	tls->shut = true;

	int result = flush(tls);

	if (result == 0)
		result = tls->lower->ops->shut(tls->lower);
	return result == STREAM_FAILED ? fail_by_lower(tls) : result;
}

static void tls_on_event(struct stream *stream, uint32_t events, uint64_t now)
{
	struct stream *lower = lower_of(stream);

	if (lower->ops->on_event)
		lower->ops->on_event(lower, events, now);
	publish(tls_of(stream));
}

static bool tls_check_health(struct stream *stream, uint64_t now)
{
	struct stream *lower = lower_of(stream);

	lower->silence_limit_ms = stream->silence_limit_ms;

	bool again = lower->ops->check_health(lower, now);

	stream->silence = lower->silence;
	return again;
}

static uint32_t tls_segment_size(struct stream *stream)
{
	(void)stream;
	return TLS_MAX_PLAIN;
}

static bool tls_delivered(struct stream *stream)
{
	struct stream *lower = lower_of(stream);

	return !queued(&tls_of(stream)->out) && lower->ops->delivered(lower);
}

static void tls_close(struct stream *stream, bool discard)
{
	struct tls_stream *tls = tls_of(stream);
	struct stream *lower = lower_of(stream);

	lower->ops->close(lower, discard);
	if (tls->session)
		tls_module->destroy(tls->session);
	release(&tls->in);
	release(&tls->out);
	free(tls);
}

static const struct stream_ops tls_ops = {
	.open = tls_open,
	.read = tls_read,
	.write = tls_write,
	.on_event = tls_on_event,
	.check_health = tls_check_health,
	.segment_size = tls_segment_size,
	.delivered = tls_delivered,
	.shut = tls_shut,
	.close = tls_close,
};

struct stream *tls_wrap(struct stream *lower, bool dials)
{
	struct tls_stream *tls = calloc(1, sizeof *tls);

	if (!tls) {
		lower->ops->close(lower, true);
		errno = ENOMEM;
		return NULL;
	}
	tls->stream = (struct stream){.ops = &tls_ops,
				      .local = lower->local,
				      .peer = lower->peer,
				      .within_host = lower->within_host};
	tls->lower = lower;
	tls->carrier.get = get;
	tls->carrier.put = put;
	tls->carrier.dials = dials;
	tls->carrier.peer = &tls->stream.peer;
	publish(tls);
	return &tls->stream;
}
