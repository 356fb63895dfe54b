#include "link/shm/ring.h"

#include <sys/mman.h>
#include <unistd.h>

enum {
	FIRST_EXTENT = 4096,
	/* Once a process's rings hold this much, each grows only to fit a single record. */
	GROWTH_BUDGET = 256 * 1024 * 1024,
};

static atomic_size_t grown_bytes;

/* The line at the tail always belongs to the writer, so a jump needs no room. */
static void set_limit(struct shm_writer *writer)
{
	uint64_t lap = writer->tail - shm_offset(writer->tail);
	uint64_t end = MIN(lap + writer->extent - SHM_LANE_HEADER, writer->head + SHM_LANE_SIZE);

	writer->limit = end - SHM_LINE;
}

void shm_writer_init(struct shm_writer *writer, struct shm_lane *lane)
{
	*writer = (struct shm_writer){.lane = lane, .extent = FIRST_EXTENT, .touched = FIRST_EXTENT};
	set_limit(writer);
}

static void set_touched(struct shm_writer *writer, uint32_t touched)
{
	atomic_fetch_add_explicit(&grown_bytes, (size_t)touched - writer->touched,
				  memory_order_relaxed);
	writer->touched = touched;
}

void shm_writer_release(struct shm_writer *writer)
{
	set_touched(writer, FIRST_EXTENT);
}

static bool refresh_head(struct shm_writer *writer)
{
	uint64_t head = atomic_load_explicit(&writer->lane->head, memory_order_acquire);

	if (head < writer->head || head > writer->tail || head % SHM_LINE ||
	    shm_offset(head) >= SHM_RING_SIZE)
		return false;
	writer->head = head;
	return true;
}

static bool reader_is_on_this_lap(const struct shm_writer *writer)
{
	return writer->tail - writer->head <= shm_offset(writer->tail);
}

static bool extent_holds(const struct shm_writer *writer, uint64_t bytes)
{
	return SHM_LANE_HEADER + bytes + SHM_LINE <= writer->extent;
}

static bool may_grow(const struct shm_writer *writer)
{
	return writer->extent < writer->touched ||
	       (writer->extent < SHM_LANE_SIZE &&
		atomic_load_explicit(&grown_bytes, memory_order_relaxed) < GROWTH_BUDGET);
}

/* Aims at twice what is in flight, so that neither end waits for the other. */
static void grow(struct shm_writer *writer, uint32_t size)
{
	uint64_t in_flight = size + MIN(writer->tail - writer->head, writer->extent);

	while (!extent_holds(writer, size) ||
	       (!extent_holds(writer, 2 * in_flight) && may_grow(writer)))
		writer->extent *= 2;
	if (writer->extent > writer->touched)
		set_touched(writer, writer->extent);
}

/* A lap always starts with a stamp, never with payload, so nothing there needs clearing. */
static void jump(struct shm_writer *writer)
{
	atomic_store_explicit(&shm_record_at(writer->lane, writer->tail)->stamp,
			      writer->tail + SHM_RECORD_JUMP, memory_order_release);
	writer->tail = shm_next_lap(writer->tail);
}

enum shm_outcome shm_writer_make_room(struct shm_writer *writer, uint32_t size)
{
	if (!refresh_head(writer))
		return SHM_CORRUPT;
	if (!extent_holds(writer, shm_offset(writer->tail) + size))
		grow(writer, size);
	if (!extent_holds(writer, shm_offset(writer->tail) + size) && reader_is_on_this_lap(writer))
		jump(writer);
	set_limit(writer);
	return writer->tail + size <= writer->limit ? SHM_OK : SHM_WAIT;
}

enum shm_outcome shm_writer_audit(struct shm_writer *writer)
{
	struct shm_reader reader = {.lane = writer->lane};
	struct segment segment;
	const uint8_t *payload;

	if (!refresh_head(writer))
		return SHM_CORRUPT;
	if (writer->head == writer->tail)
		return SHM_OK;
	for (reader.head = writer->head; reader.head < writer->tail;)
		if (shm_reader_take(&reader, &segment, &payload) != SHM_OK)
			return SHM_CORRUPT;
	return reader.head == writer->tail ? SHM_WAIT : SHM_CORRUPT;
}

static void release_pages(struct shm_writer *writer)
{
	size_t kept = MAX((size_t)sysconf(_SC_PAGESIZE), writer->extent);

	/* This frees them in both processes. A refusal only leaves them resident. */
	if (kept < writer->touched)
		madvise((uint8_t *)writer->lane + kept, writer->touched - kept, MADV_REMOVE);
	set_touched(writer, writer->extent);
}

bool shm_writer_trim(struct shm_writer *writer)
{
	bool busy = writer->tail - writer->reviewed > 2 * (uint64_t)SHM_LANE_SIZE;

	if (!busy && reader_is_on_this_lap(writer)) {
		writer->extent = FIRST_EXTENT;
		if (!extent_holds(writer, shm_offset(writer->tail)))
			jump(writer);
	}
	if (writer->touched > writer->extent && reader_is_on_this_lap(writer))
		release_pages(writer);
	set_limit(writer);
	writer->reviewed = writer->tail;
	return writer->touched > FIRST_EXTENT;
}
