/* MPA's input: reading the stream, checking frames, and placing their payloads. */
#include "link/mpa/mpa.h"

#include "base/buffer.h"
#include "stream/cursor.h"
#include "wire/crc32c.h"
#include "wire/ddp.h"
#include "wire/wide.h"

enum {
	/* From this size on, copying a payload costs more than a read of its own. */
	LARGE_PAYLOAD = 32 * 1024,
	NARROW_READ = 512,
	NARROW_READS = 2,
	CHEAP_MOVE = 16 * 1024,
	DISCARDS_PER_CALL = 16,
};

_Static_assert((int)FPDU_MAX_SIZE <= (int)BUFFER_SIZE, "a standard frame is checked whole");
_Static_assert(WIDE_HEADER_SIZE + WIDE_MAX_COPIED + CRC32C_SIZE <= BUFFER_SIZE,
	       "and so is a copied one");

static uint32_t buffered(const struct mpa_input *in)
{
	return in->end - in->start;
}

void mpa_free_input(struct mpa_input *in)
{
	buffer_return(in->bytes);
	in->bytes = NULL;
	in->start = in->end = 0;
}

bool mpa_has_input(const struct mpa_link *mpa)
{
	const struct mpa_input *in = &mpa->in;

	return in->state != INPUT_ENDED &&
	       (buffered(in) >= MAX(in->needed, 1) || (mpa->stream && mpa->stream->has_input));
}

static enum link_result pause_input(struct mpa_input *in)
{
	in->drained = false;
	if (in->bytes && !buffered(in))
		mpa_free_input(in);
	return LINK_AGAIN;
}

/* No FPDU is passed up after a bad one (RFC 5044, 8). */
static COLD enum link_result break_input(struct mpa_link *mpa, enum term_code term)
{
	mpa_set_input(mpa, INPUT_ENDED);
	mpa_fail(mpa, ROI_PROTOCOL_ERROR, term, "the peer sent a bad frame: %s",
		 term_text((uint16_t)term));
	return LINK_BROKEN;
}

static COLD enum link_result end_input(struct mpa_link *mpa, ssize_t result)
{
	struct mpa_input *in = &mpa->in;
	bool between = !buffered(in) && !in->payload_left && !in->trailer_due;

	mpa_set_input(mpa, INPUT_ENDED);
	mpa->link.was_closed = result != STREAM_FAILED;
	if (result == STREAM_FAILED)
		mpa_fail_by_stream(mpa);
	else
		mpa_fail(mpa, between ? ROI_OK : ROI_CONNECTION_LOST, TERM_NONE,
			 "the peer closed the connection%s",
			 between ? "" : " in the middle of a frame");
	return LINK_BROKEN;
}

/* Makes room for `needed` bytes in one piece. */
static bool prepare_buffer(struct mpa_link *mpa)
{
	struct mpa_input *in = &mpa->in;

	if (!in->bytes && !(in->bytes = buffer_borrow())) {
		mpa_set_input(mpa, INPUT_ENDED);
		mpa_fail(mpa, ROI_NO_RESOURCES, TERM_MPA_LOCAL, "out of memory for a receive buffer");
		return false;
	}
	if (in->start && (buffered(in) <= CHEAP_MOVE || BUFFER_SIZE - in->start < in->needed)) {
		if (buffered(in))
			memmove(in->bytes, in->bytes + in->start, buffered(in));
		in->end -= in->start;
		in->start = 0;
	}
	return true;
}

/* One read: `direct` bytes into the first `count` entries, and what follows into the buffer, for which
 * `iov` has a spare entry. `*got` counts the former. */
static enum link_result read_stream(struct mpa_link *mpa, struct iovec *iov, int count, size_t direct,
				    size_t *got)
{
	struct mpa_input *in = &mpa->in;

	if (in->drained)
		return pause_input(in);
	if (!prepare_buffer(mpa))
		return LINK_BROKEN;

	size_t room = BUFFER_SIZE - in->end;

	if (in->narrow_reads)
		room = MIN(room, in->needed - buffered(in) + NARROW_READ);
	iov[count] = (struct iovec){in->bytes + in->end, room};

	ssize_t result = mpa->stream->ops->read(mpa->stream, iov, count + 1);

	mpa_publish(mpa);
	if (result <= 0)
		return result == STREAM_AGAIN ? pause_input(in) : end_input(mpa, result);
	*got = MIN((size_t)result, direct);
	in->end += (uint32_t)((size_t)result - *got);
	/* A stream that stops short with more to give has had its turn. Start-up has no way back. */
	if ((size_t)result < direct + room)
		in->drained = !mpa->stream->has_input || !mpa->startup;
	else if (in->narrow_reads && !direct)
		in->narrow_reads--;
	return LINK_DONE;
}

/* LINK_DONE once the buffer holds `size` bytes. */
static inline enum link_result require(struct mpa_link *mpa, size_t size)
{
	struct mpa_input *in = &mpa->in;

	while (buffered(in) < size) {
		struct iovec iov;
		size_t got;

		in->needed = (uint32_t)size;

		enum link_result result = read_stream(mpa, &iov, 0, 0, &got);

		if (result != LINK_DONE)
			return result;
	}
	in->needed = 1;
	return LINK_DONE;
}

enum link_result mpa_await_input(struct mpa_link *mpa)
{
	return require(mpa, 1);
}

static enum link_result require_fpdu(struct mpa_link *mpa, size_t *size)
{
	struct mpa_input *in = &mpa->in;
	enum link_result result = require(mpa, 1);

	while (result == LINK_DONE) {
		*size = fpdu_measure(&in->flow, in->bytes + in->start, buffered(in));
		if (*size <= buffered(in))
			break;
		result = require(mpa, *size);
	}
	return result;
}

static enum link_result receive_fpdu(struct mpa_link *mpa, struct arrival *arrival)
{
	struct mpa_input *in = &mpa->in;
	size_t size, length;
	enum link_result result = require_fpdu(mpa, &size);

	if (result != LINK_DONE)
		return result;

	uint8_t *frame = in->bytes + in->start, *ulpdu = frame + FPDU_ULPDU_AT;
	enum term_code term = fpdu_open(&in->flow, frame, size, &length);

	in->start += (uint32_t)size;
	if (UNLIKELY(in->state == INPUT_SILENT))
		mpa_take_first_fpdu(mpa);
	if (term != TERM_NONE)
		return break_input(mpa, term);
	term = ddp_decode(ulpdu, length, &arrival->segment);
	arrival->raw_header = term == TERM_DDP_LOCAL ? NULL : ulpdu;
	arrival->payload = ulpdu + length - arrival->segment.length;
	return term == TERM_NONE ? LINK_DONE : break_input(mpa, term);
}

static bool is_empty_response(const struct segment *segment)
{
	return segment->ulp == (RDMAP_VERSION_1 | RDMAP_READ_RESPONSE) && !segment->length &&
	       segment->flags == (SEGMENT_TAGGED | SEGMENT_LAST);
}

static enum link_result receive_standard(struct mpa_link *mpa, struct arrival *arrival)
{
	enum link_result result = receive_fpdu(mpa, arrival);

	if (LIKELY(!mpa->in.rtr_response_due) || result != LINK_DONE ||
	    !is_empty_response(&arrival->segment))
		return result;
	mpa->in.rtr_response_due = false;
	arrival->raw_header = NULL;
	return receive_fpdu(mpa, arrival);
}

/* Leaves the payload to mpa_place(). */
static enum link_result begin_placing(struct mpa_input *in, struct arrival *arrival)
{
	memcpy(in->header, in->bytes + in->start, sizeof in->header);
	in->start += WIDE_HEADER_SIZE;
	in->payload_left = arrival->segment.length;
	in->trailer_due = in->flow.crc;
	in->crc = CRC32C_START;
	arrival->raw_header = in->header;
	arrival->payload = NULL;
	return LINK_DONE;
}

static enum link_result take_whole(struct mpa_link *mpa, struct arrival *arrival, size_t size)
{
	struct mpa_input *in = &mpa->in;
	const uint8_t *header = in->bytes + in->start, *payload = header + WIDE_HEADER_SIZE;
	uint32_t length = arrival->segment.length;

	in->start += (uint32_t)size;
	arrival->raw_header = header;
	arrival->payload = payload;
	if (in->flow.crc && length &&
	    !crc32c_matches(payload + length, crc32c_add(CRC32C_START, payload, length)))
		return LINK_CORRUPT;
	return LINK_DONE;
}

static enum link_result receive_wide(struct mpa_link *mpa, struct arrival *arrival)
{
	struct mpa_input *in = &mpa->in;
	enum link_result result = require(mpa, WIDE_HEADER_SIZE);

	if (result != LINK_DONE)
		return result;

	enum term_code term = wide_decode(in->bytes + in->start, in->flow.crc, &arrival->segment);

	if (UNLIKELY(term != TERM_NONE)) {
		arrival->raw_header = term == TERM_MPA_CRC ? NULL : in->bytes + in->start;
		return break_input(mpa, term);
	}

	uint32_t length = arrival->segment.length;
	size_t size = WIDE_HEADER_SIZE + length + wide_trailer_size(length, in->flow.crc);
	bool comes_whole = arrival->segment.flags & (SEGMENT_COPIED | SEGMENT_NOTICE);

	if (length >= LARGE_PAYLOAD && !comes_whole)
		in->narrow_reads = NARROW_READS;
	if (length > LINK_WHOLE_PAYLOAD && buffered(in) < size && !comes_whole)
		return begin_placing(in, arrival);
	result = require(mpa, size);
	return result == LINK_DONE ? take_whole(mpa, arrival, size) : result;
}

enum link_result mpa_receive(struct link *link, struct arrival *arrival)
{
	struct mpa_link *mpa = mpa_of(link);

	arrival->raw_header = NULL;
	if (UNLIKELY(mpa->in.state == INPUT_ENDED))
		return LINK_BROKEN;
	return mpa->wide ? receive_wide(mpa, arrival) : receive_standard(mpa, arrival);
}

static size_t place_buffered(struct mpa_input *in, struct cursor *cursor, size_t wanted)
{
	uint32_t length = (uint32_t)MIN(wanted, buffered(in));

	if (!length)
		return 0;
	if (in->trailer_due)
		in->crc = crc32c_add(in->crc, in->bytes + in->start, length);
	cursor_scatter(cursor, in->bytes + in->start, length);
	in->start += length;
	in->payload_left -= length;
	return length;
}

static enum link_result place_directly(struct mpa_link *mpa, struct cursor cursor, size_t wanted,
				       size_t *placed)
{
	struct mpa_input *in = &mpa->in;
	struct iovec iov[LINK_MAX_IOV + 1];
	size_t got = 0;
	enum link_result result = read_stream(mpa, iov, cursor_list(cursor, iov, wanted), wanted, &got);

	/* If the memory has changed already, the channel replays, and then takes payloads whole. */
	if (in->trailer_due)
		in->crc = cursor_sum(cursor, in->crc, got);
	in->payload_left -= (uint32_t)got;
	*placed += got;
	return result == LINK_DONE && got < wanted ? pause_input(in) : result;
}

static enum link_result check_payload_crc(struct mpa_link *mpa)
{
	struct mpa_input *in = &mpa->in;
	enum link_result result = require(mpa, CRC32C_SIZE);

	if (result != LINK_DONE)
		return result;
	in->start += CRC32C_SIZE;
	in->trailer_due = false;
	return crc32c_matches(in->bytes + in->start - CRC32C_SIZE, in->crc) ? LINK_DONE : LINK_CORRUPT;
}

enum link_result mpa_place(struct link *link, const struct iovec *iov, int count, size_t *placed)
{
	struct mpa_link *mpa = mpa_of(link);
	struct mpa_input *in = &mpa->in;
	struct cursor cursor = {iov, 0};
	size_t wanted = iov_length(iov, count);
	enum link_result result = LINK_DONE;

	*placed = 0;
	if (UNLIKELY(in->state == INPUT_ENDED))
		return LINK_BROKEN;
	*placed = place_buffered(in, &cursor, wanted);
	if (*placed < wanted)
		result = place_directly(mpa, cursor, wanted - *placed, placed);
	if (result == LINK_DONE && !in->payload_left && in->trailer_due)
		return check_payload_crc(mpa);
	return result;
}

enum link_result mpa_discard_input(struct mpa_link *mpa)
{
	struct iovec scratch = {NULL, BUFFER_SIZE};
	ssize_t result = 1;

	mpa_set_input(mpa, INPUT_ENDED);
	mpa_free_input(&mpa->in);
	scratch.iov_base = buffer_borrow();
	if (!scratch.iov_base)
		return LINK_DONE;
	for (int i = 0; i < DISCARDS_PER_CALL && result > 0; i++)
		result = mpa->stream->ops->read(mpa->stream, &scratch, 1);
	buffer_return(scratch.iov_base);
	return result > 0 || result == STREAM_AGAIN ? LINK_AGAIN : LINK_DONE;
}
