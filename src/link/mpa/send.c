/* MPA's output: framing segments, gathering them, and writing them to the stream. */
#include "link/mpa/mpa.h"

#include "base/buffer.h"
#include "stream/cursor.h"
#include "stream/tcp.h"
#include "wire/crc32c.h"
#include "wire/ddp.h"
#include "wire/wide.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
	/* Two of loopback's segments. */
	GATHER_LIMIT = 127 * 1024,
	/* Up to this size, a copy that saves a write is the cheaper. */
	MEDIUM_PAYLOAD = 64 * 1024,
	CUTS_PER_SEGMENT_SIZE = 32,
	/* The most that an FPDU adds to its payload: length, header, pad, CRC and its first markers. */
	FPDU_OVERHEAD = 36,
	BYTES_PER_MARKER_BYTE = 120,
	SPARE_SIZE = BUFFER_SIZE + LONGEST_FRAME,
};

_Static_assert((int)GATHER_LIMIT <= (int)BUFFER_SIZE, "a batch fits a borrowed buffer");

/* A mapping, since the heap of each thread that had used one would keep its pages. */
static uint8_t *map_spare(void)
{
	long address = syscall(SYS_mmap, NULL, (size_t)SPARE_SIZE, PROT_READ | PROT_WRITE,
			       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0L);

	return address == -1 ? NULL : (uint8_t *)address;
}

void mpa_free_spare(struct mpa_output *out)
{
	if (out->spare)
		syscall(SYS_munmap, out->spare, (size_t)SPARE_SIZE);
	out->spare = NULL;
}

void mpa_free_output(struct mpa_output *out)
{
	if (out->capacity == SPARE_SIZE) {
		mpa_free_spare(out);
		out->spare = out->bytes;
	} else if (out->capacity > BUFFER_SIZE) {
		free(out->bytes);
	} else {
		buffer_return(out->bytes);
	}
	out->bytes = NULL;
	out->start = out->end = out->capacity = 0;
}

/* What has arrived is still to be read, and may tell a better cause. */
static COLD enum link_result break_output(struct mpa_link *mpa, bool by_stream)
{
	if (mpa->in.state != INPUT_ENDED && by_stream)
		mpa_fail_by_stream(mpa);
	else if (mpa->in.state != INPUT_ENDED)
		mpa_fail(mpa, ROI_NO_RESOURCES, TERM_NONE, "out of memory for a send buffer");
	mpa_free_output(&mpa->out);
	mpa_set_output(mpa, OUTPUT_BROKEN);
	mpa->out.blocked = mpa->out.refused = false;
	mpa_publish(mpa);
	return LINK_BROKEN;
}

/* One write of `length` bytes. LINK_AGAIN if it fell short. */
static enum link_result write_stream(struct mpa_link *mpa, const struct iovec *iov, int count,
				     size_t length, size_t *written)
{
	struct stream *stream = mpa->stream;
	ssize_t result = stream->ops->write(stream, iov, count, mpa->wide ? 0 : STREAM_END_SEGMENT);

	*written = result > 0 ? (size_t)result : 0;
	if (UNLIKELY(result == STREAM_FAILED))
		return break_output(mpa, true);
	mpa->out.blocked = *written < length;
	if (UNLIKELY((mpa->out.unsampled += (uint32_t)*written) >= STRIPED_FRAME)) {
		mpa->out.unsampled = 0;
		mpa->link.was_backlogged |= !stream->within_host &&
					    (mpa->out.blocked || tcp_unsent(stream) >= MEDIUM_PAYLOAD);
	}
	mpa_publish(mpa);
	return mpa->out.blocked ? LINK_AGAIN : LINK_DONE;
}

/* The standard frames at the front that one write can take with none crossing a segment of the
 * transport (RFC 5044, 5.1). Some receivers need that, and decoders need a marked frame to be alone. */
static uint32_t measure_run(struct mpa_output *out)
{
	size_t at = out->start, fill = 0;

	do {
		size_t size = fpdu_measure(&out->run_flow, out->bytes + at, out->end - at);

		if (at > out->start && fill + size > out->segment_size)
			break;
		fpdu_skip(&out->run_flow, size);
		at += size;
		fill = fill + size == out->segment_size ? 0 : fill + size;
	} while (at < out->end && !out->flow.markers);
	return (uint32_t)(at - out->start);
}

static enum link_result write_run(struct mpa_link *mpa)
{
	struct mpa_output *out = &mpa->out;

	if (!mpa->wide && !out->run_left)
		out->run_left = measure_run(out);

	struct iovec run = {out->bytes + out->start, mpa->wide ? out->end - out->start : out->run_left};
	size_t written;
	enum link_result result = write_stream(mpa, &run, 1, run.iov_len, &written);

	out->start += (uint32_t)written;
	if (!mpa->wide)
		out->run_left -= (uint32_t)written;
	return result;
}

static enum link_result drain(struct mpa_link *mpa)
{
	struct mpa_output *out = &mpa->out;

	if (!out->bytes)
		return out->state == OUTPUT_BROKEN ? LINK_BROKEN : LINK_DONE;
	if (UNLIKELY(out->state == OUTPUT_FENCED))
		return LINK_AGAIN;
	out->segment_fill = 0;
	while (out->start < out->end) {
		enum link_result result = write_run(mpa);

		if (result != LINK_DONE)
			return result;
	}
	mpa_free_output(out);
	return LINK_DONE;
}

enum link_result mpa_flush(struct link *link)
{
	struct mpa_link *mpa = mpa_of(link);

	mpa->out.in_batch = false;

	enum link_result result = drain(mpa);

	/* As in mpa_send(): a lane holds back its channels until it hears of room. */
	if (UNLIKELY(result == LINK_AGAIN))
		mpa->out.refused |= mpa->wide && mpa->out.blocked;
	return result;
}

static bool enlarge(struct mpa_output *out, size_t size)
{
	uint32_t pending = out->end - out->start;
	size_t capacity = pending + size <= SPARE_SIZE ? SPARE_SIZE : pending + size + BUFFER_SIZE;
	uint8_t *bytes = capacity != SPARE_SIZE ? malloc(capacity)
			 : out->spare		? out->spare
						: map_spare();

	if (!bytes)
		return false;
	if (bytes == out->spare)
		out->spare = NULL;
	if (pending)
		memcpy(bytes, out->bytes + out->start, pending);
	mpa_free_output(out);
	out->bytes = bytes;
	out->end = pending;
	out->capacity = (uint32_t)capacity;
	return true;
}

/* Provides `size` bytes at `end`, however much is queued. */
static enum link_result provide(struct mpa_link *mpa, size_t size)
{
	struct mpa_output *out = &mpa->out;

	if (!out->bytes && (out->bytes = buffer_borrow()))
		out->capacity = BUFFER_SIZE;
	if (out->end + size <= out->capacity || enlarge(out, size))
		return LINK_DONE;
	return break_output(mpa, false);
}

/* The same, but what has gathered must leave first if it is enough. */
static inline enum link_result reserve(struct mpa_link *mpa, size_t size, unsigned flags)
{
	struct mpa_output *out = &mpa->out;

	if (!out->bytes)
		return provide(mpa, size);
	if (LIKELY(out->end + size <= GATHER_LIMIT))
		return LINK_DONE;

	enum link_result result = drain(mpa);

	if (result == LINK_BROKEN || (result == LINK_AGAIN && !(flags & LINK_SEND_FORCE)))
		return result;
	return provide(mpa, size);
}

/* The MULPDU (RFC 5044, 4.5). */
static size_t largest_ulpdu(const struct mpa_output *out)
{
	return MAX(fpdu_capacity(&out->flow, out->segment_size), FPDU_MIN_MULPDU);
}

/* How much of a ULPDU goes in the next frame. One that must be cut anyway starts by filling the
 * transport's current segment, so that a run of frames can go in one write. */
static size_t fit_ulpdu(struct mpa_output *out, size_t length, bool may_cut)
{
	size_t room = fpdu_capacity(&out->flow, out->segment_size - out->segment_fill);

	if (length <= room)
		return length;
	if (may_cut && out->segment_fill && room > DDP_UNTAGGED_HEADER)
		return room;
	out->segment_fill = 0;
	return MIN(length, largest_ulpdu(out));
}

/* Frames the front of `rest`, and leaves there what is still to go (RFC 5041, 5.2). */
static void append_fpdu(struct mpa_output *out, struct segment *rest, struct cursor *cursor,
			bool may_cut)
{
	uint8_t *frame = out->bytes + out->end, *ulpdu = frame + FPDU_ULPDU_AT;
	size_t header = rest->flags & SEGMENT_TAGGED ? DDP_TAGGED_HEADER : DDP_UNTAGGED_HEADER;
	uint32_t length = (uint32_t)(fit_ulpdu(out, header + rest->length, may_cut) - header);
	struct segment piece = *rest;

	if (length < rest->length)
		piece.flags &= (uint8_t)~SEGMENT_LAST;
	ddp_encode(ulpdu, &piece);
	cursor_gather(cursor, ulpdu + header, length);

	uint32_t size = (uint32_t)fpdu_seal(&out->flow, frame, header + length);

	out->end += size;
	out->segment_fill += size;
	if (out->segment_fill >= out->segment_size || out->flow.markers)
		out->segment_fill = 0;
	rest->length -= length;
	if (rest->flags & SEGMENT_TAGGED)
		rest->tagged_offset += length;
	else
		rest->message_offset += length;
}

static void note_message(struct mpa_link *mpa, const struct segment *segment)
{
	struct mpa_output *out = &mpa->out;
	uint8_t kind = segment->flags & SEGMENT_TAGGED ? 1 : 2;

	if (segment->flags & SEGMENT_LAST)
		out->open_messages &= (uint8_t)~kind;
	else
		out->open_messages |= kind;
	if (!(segment->flags & SEGMENT_TAGGED) && segment->queue == QUEUE_TERMINATE)
		mpa->probes = 0; /* nothing may follow it (RFC 5040, 5.4) */
}

/* Every piece of a payload but the first and the last is a full FPDU. */
static size_t framed_size_bound(const struct mpa_output *out, size_t length)
{
	size_t pieces = length / (largest_ulpdu(out) - DDP_UNTAGGED_HEADER) + 2;

	return length + pieces * FPDU_OVERHEAD +
	       (out->flow.markers ? length / BYTES_PER_MARKER_BYTE : 0);
}

/* The link cuts a segment into FPDUs itself, since only it knows where the transport's segments end. */
static enum link_result send_standard(struct mpa_link *mpa, struct segment segment,
				      struct cursor cursor, unsigned flags)
{
	struct mpa_output *out = &mpa->out;
	size_t length = segment.length;
	bool may_cut = DDP_UNTAGGED_HEADER + length > largest_ulpdu(out);

	if (may_cut && out->cuts++ % CUTS_PER_SEGMENT_SIZE == 0) {
		out->segment_size = mpa->stream->ops->segment_size(mpa->stream);
		out->segment_fill = MIN(out->segment_fill, out->segment_size);
	}

	enum link_result result = reserve(mpa, framed_size_bound(out, length), flags);

	if (result != LINK_DONE)
		return result;
	note_message(mpa, &segment);
	do
		append_fpdu(out, &segment, &cursor, may_cut);
	while (segment.length);
	return LINK_DONE;
}

static enum link_result send_copy(struct mpa_link *mpa, const struct segment *segment,
				  struct cursor cursor, unsigned flags)
{
	struct mpa_output *out = &mpa->out;
	uint32_t length = segment->length;
	size_t trailer_size = wide_trailer_size(length, out->flow.crc);
	size_t size = WIDE_HEADER_SIZE + length + trailer_size;
	enum link_result result = reserve(mpa, size, flags);

	if (result != LINK_DONE)
		return result;

	uint8_t *header = out->bytes + out->end, *payload = header + WIDE_HEADER_SIZE;

	wide_encode(header, segment, out->flow.crc);
	cursor_gather(&cursor, payload, length);
	if (trailer_size)
		crc32c_put(payload + length, crc32c_add(CRC32C_START, payload, length));
	out->end += (uint32_t)size;
	return LINK_DONE;
}

/* Writes the entries behind what has gathered, which `iov` has a first one for. What the stream does
 * not take is copied: the sender is ahead of the wire then, and no frame is ever left half sent. */
static enum link_result write_or_keep(struct mpa_link *mpa, struct iovec *iov, int count)
{
	struct mpa_output *out = &mpa->out;
	size_t gathered = out->end - out->start, written;

	iov[0] = (struct iovec){out->bytes + out->start, gathered};

	size_t length = iov_length(iov, count);

	if (write_stream(mpa, iov, count, length, &written) == LINK_BROKEN)
		return LINK_BROKEN;
	out->start += (uint32_t)MIN(written, gathered);
	if (out->start == out->end)
		mpa_free_output(out);
	if (written == length)
		return LINK_DONE;

	size_t skipped = MAX(written, gathered), rest = length - skipped;
	struct cursor cursor = {iov + 1, 0};

	if (provide(mpa, rest) != LINK_DONE)
		return LINK_BROKEN;
	cursor_skip(&cursor, skipped - gathered);
	cursor_gather(&cursor, out->bytes + out->end, rest);
	out->end += (uint32_t)rest;
	return LINK_DONE;
}

/* If the program changes the memory meanwhile, the CRC is wrong and the channel replays from copies. */
static enum link_result send_in_place(struct mpa_link *mpa, const struct segment *segment,
				      struct cursor cursor)
{
	struct mpa_output *out = &mpa->out;
	enum link_result result = out->blocked ? drain(mpa) : LINK_DONE;

	if (result != LINK_DONE || (result = reserve(mpa, WIDE_HEADER_SIZE, 0)) != LINK_DONE)
		return result;
	wide_encode(out->bytes + out->end, segment, out->flow.crc);
	out->end += WIDE_HEADER_SIZE;

	struct iovec iov[LINK_MAX_IOV + 2];
	uint8_t trailer[CRC32C_SIZE];
	int count = 1 + cursor_list(cursor, iov + 1, segment->length);

	if (out->flow.crc) {
		crc32c_put(trailer, cursor_sum(cursor, CRC32C_START, segment->length));
		iov[count++] = (struct iovec){trailer, sizeof trailer};
	}
	return write_or_keep(mpa, iov, count);
}

/* A medium payload is copied only to share a write: not if it may be alone, nor if it ends the batch
 * anyway, since it can then leave with what has gathered. */
static bool is_worth_copying(const struct mpa_output *out, uint32_t length)
{
	if (length <= LINK_WHOLE_PAYLOAD)
		return true;
	return out->in_batch && length <= MEDIUM_PAYLOAD &&
	       out->end + WIDE_HEADER_SIZE + length + CRC32C_SIZE <= GATHER_LIMIT;
}

static inline enum link_result send_segment(struct mpa_link *mpa, const struct segment *segment,
					    struct cursor cursor, unsigned flags)
{
	if (UNLIKELY(mpa->out.state == OUTPUT_BROKEN))
		return LINK_BROKEN;
	if (!mpa->wide)
		return send_standard(mpa, *segment, cursor, flags);

	bool copies = flags || is_worth_copying(&mpa->out, segment->length);

	mpa->out.in_batch = true;
	return copies ? send_copy(mpa, segment, cursor, flags) : send_in_place(mpa, segment, cursor);
}

enum link_result mpa_send(struct link *link, struct segment *segment, const struct iovec *iov,
			  int count, unsigned flags)
{
	struct mpa_output *out = &mpa_of(link)->out;
	enum link_result result = send_segment(mpa_of(link), segment, (struct cursor){iov, 0}, flags);

	(void)count;
	/* The owner now waits to hear of room, even if a flush gets rid of all that has gathered. */
	if (UNLIKELY(result == LINK_AGAIN))
		out->refused |= out->blocked;
	return result;
}

void mpa_queue_frame(struct mpa_link *mpa, enum mpa_kind kind, const struct mpa_frame *frame)
{
	struct mpa_output *out = &mpa->out;

	if (provide(mpa, MPA_MAX_FRAME) == LINK_DONE)
		out->run_left = out->end = (uint32_t)mpa_encode(out->bytes, kind, frame);
}

void mpa_queue_message(struct link *link, const struct segment *segment, const struct iovec *payload)
{
	struct segment header = *segment;

	mpa_send(link, &header, payload, 1, LINK_SEND_FORCE);
}
