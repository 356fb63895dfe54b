/* One direction of a shared-memory link: a ring of records, with one writer and one reader.
 *
 * The writer uses only as much of the ring as the reader's lag calls for, and jumps back to the start
 * from there. So a light connection lives in its lane's first page, and a stream stays in the cache. */
#pragma once

#include "base/util.h"
#include "link/shm/layout.h"

#include <stdbool.h>
#include <string.h>
#include <sys/uio.h>

enum {
	SHM_PACKED_PAYLOAD = 256, /* a payload up to this long follows its header at once */
	SHM_PUBLISH_STEP = 1024,  /* the reader says where it is after this many bytes */
	/* Each line comes from the other core, so both ends ask for it early. */
	SHM_WRITE_AHEAD = 16 * SHM_LINE,
	SHM_READ_AHEAD = 16 * SHM_LINE,
	/* memcpy gives a longer one to a string instruction, which a prefetch slows to half. */
	SHM_PREFETCHED_PAYLOAD = 2048,
};

enum shm_outcome { SHM_OK, SHM_WAIT, SHM_CORRUPT };

struct shm_writer {
	struct shm_lane *lane;
	uint64_t tail;
	uint64_t limit;	   /* records may end up to here with no further check */
	uint64_t head;	   /* as last seen */
	uint64_t reviewed; /* the tail at the last trim */
	uint32_t extent;   /* bytes of the lane in use, a power of two */
	uint32_t touched;  /* bytes of the lane that may be resident */
};

struct shm_reader {
	struct shm_lane *lane;
	uint64_t head;
	uint64_t published;
};

void shm_writer_init(struct shm_writer *writer, struct shm_lane *lane);
void shm_writer_release(struct shm_writer *writer);

/* The slow half of shm_writer_reserve(). It may write a jump, even if it then says SHM_WAIT. */
enum shm_outcome shm_writer_make_room(struct shm_writer *writer, uint32_t size);

/* SHM_OK if all has been read, and SHM_WAIT if the rest is still as it was written. */
enum shm_outcome shm_writer_audit(struct shm_writer *writer);

/* Gives back the pages that traffic since the last call did not need. It follows an audit, and may
 * write a jump. True while there are more to give. */
bool shm_writer_trim(struct shm_writer *writer);

static inline uint32_t shm_offset(uint64_t position)
{
	return (uint32_t)(position % SHM_LANE_SIZE);
}

static inline uint64_t shm_next_lap(uint64_t position)
{
	return position - shm_offset(position) + SHM_LANE_SIZE;
}

static inline struct shm_record *shm_record_at(struct shm_lane *lane, uint64_t position)
{
	return (struct shm_record *)(void *)(lane->ring + shm_offset(position));
}

static inline uint32_t shm_payload_start(uint32_t length)
{
	return length <= SHM_PACKED_PAYLOAD ? sizeof(struct shm_record) : SHM_LINE;
}

static inline uint32_t shm_record_size(uint32_t length)
{
	return (shm_payload_start(length) + length + SHM_LINE - 1) & ~(uint32_t)(SHM_LINE - 1);
}

/* Whether a record with this payload can lie at `position`, leaving a line for a jump. */
static inline bool shm_record_fits(uint64_t position, uint32_t length)
{
	return length <= SHM_MAX_PAYLOAD &&
	       shm_offset(position) + shm_record_size(length) + SHM_LINE <= SHM_RING_SIZE;
}

static inline enum shm_outcome shm_writer_reserve(struct shm_writer *writer, uint32_t length)
{
	uint32_t size = shm_record_size(length);

	if (LIKELY(writer->tail + size <= writer->limit))
		return SHM_OK;
	return shm_writer_make_room(writer, size);
}

/* By members: a wide load of what has just been written in pieces would stall. */
static inline void shm_copy_header(struct segment *to, const volatile struct segment *from)
{
	*to = (struct segment){
		.ulp = from->ulp,
		.flags = from->flags,
		.queue = from->queue,
		.control = from->control,
		.length = from->length,
		.msn = from->msn,
		.message_offset = from->message_offset,
		.stag = from->stag,
		.ack = from->ack,
		.immediate = from->immediate,
		.message_length = from->message_length,
		.target = from->target,
		.channel = from->channel,
	};
}

/* Writes a record for which there is room. `iov` holds `segment->length` bytes. */
static inline void shm_writer_put(struct shm_writer *writer, const struct segment *segment,
				  const struct iovec *iov, int count)
{
	uint64_t position = writer->tail, end = position + shm_record_size(segment->length);
	struct shm_record *record = shm_record_at(writer->lane, position);
	struct shm_record *next = shm_record_at(writer->lane, end);
	uint8_t *payload = (uint8_t *)record + shm_payload_start(segment->length);

	/* An earlier lap's payload must not pass for the next record. */
	if (UNLIKELY(atomic_load_explicit(&next->stamp, memory_order_relaxed) - end < SHM_LINE))
		atomic_store_explicit(&next->stamp, 0, memory_order_relaxed);
	for (int i = 0; i < count; i++) {
		if (iov[i].iov_len == sizeof(uint64_t))
			memcpy(payload, iov[i].iov_base, sizeof(uint64_t)); /* with no call */
		else if (iov[i].iov_len)
			memcpy(payload, iov[i].iov_base, iov[i].iov_len);
		payload += iov[i].iov_len;
	}
	shm_copy_header(&record->segment, segment);
	atomic_store_explicit(&record->stamp, position + SHM_RECORD_SEGMENT, memory_order_release);
	writer->tail = end;
	if (segment->length > SHM_PREFETCHED_PAYLOAD)
		return;
	for (uint64_t at = 0; at < MIN(end - position, SHM_WRITE_AHEAD); at += SHM_LINE)
		prefetch_to_write((uint8_t *)next + SHM_WRITE_AHEAD - at);
}

/* An enum shm_record_kind, or anything else if nothing has come. */
static inline uint64_t shm_kind_at(struct shm_lane *lane, uint64_t position)
{
	return atomic_load_explicit(&shm_record_at(lane, position)->stamp, memory_order_acquire) -
	       position;
}

static inline bool shm_reader_has_input(const struct shm_reader *reader)
{
	uint64_t kind = shm_kind_at(reader->lane, reader->head);

	return kind == SHM_RECORD_SEGMENT || kind == SHM_RECORD_JUMP;
}

/* A writer lacks room only behind a jump, and passing one always makes this true. */
static inline bool shm_reader_should_publish(const struct shm_reader *reader)
{
	return reader->head - reader->published >= SHM_PUBLISH_STEP;
}

/* Lets the writer reuse every record taken so far. */
static inline void shm_reader_publish(struct shm_reader *reader)
{
	reader->published = reader->head;
	atomic_store_explicit(&reader->lane->head, reader->head, memory_order_release);
}

/* Takes the next record, whose payload stays in place until shm_reader_publish(). At a jump it gives
 * SHM_OK and no payload. */
static inline enum shm_outcome shm_reader_take(struct shm_reader *reader, struct segment *segment,
					       const uint8_t **payload)
{
	uint64_t kind = shm_kind_at(reader->lane, reader->head);
	const struct shm_record *record = shm_record_at(reader->lane, reader->head);

	if (kind != SHM_RECORD_SEGMENT) {
		if (LIKELY(kind != SHM_RECORD_JUMP))
			return SHM_WAIT;
		reader->head = shm_next_lap(reader->head);
		*payload = NULL;
		return SHM_OK;
	}
	*segment = record->segment;
	/* The compiler must not go back to the shared copy for what is checked below. */
	__asm__ volatile("" : : : "memory");
	if (UNLIKELY(!shm_record_fits(reader->head, segment->length)))
		return SHM_CORRUPT;
	*payload = (const uint8_t *)record + shm_payload_start(segment->length);
	reader->head += shm_record_size(segment->length);
	for (uint32_t at = SHM_LINE; at < MIN(shm_record_size(segment->length), SHM_READ_AHEAD);
	     at += SHM_LINE)
		__builtin_prefetch((const uint8_t *)record + at);
	return SHM_OK;
}

static_assert((int)SHM_PUBLISH_STEP <= (int)SHM_LANE_HEADER, "a jump passes at least a header's size");
