#include "wire/fpdu.h"

#include "wire/bytes.h"
#include "wire/crc32c.h"

enum { MARKER_SIZE = 4, MARKER_PERIOD = 512, MARKER_GAP = MARKER_PERIOD - MARKER_SIZE };

static size_t unmarked_size(size_t ulpdu_length)
{
	return ((FPDU_ULPDU_AT + ulpdu_length + 3) & ~(size_t)3) + CRC32C_SIZE;
}

static size_t first_marker(const struct fpdu_flow *flow)
{
	return flow->phase ? MARKER_PERIOD - (size_t)flow->phase : 0;
}

/* A marker that follows a frame's last byte belongs to the next frame (RFC 5044, 4.3). */
static size_t count_markers(const struct fpdu_flow *flow, size_t unmarked)
{
	if (!flow->markers || first_marker(flow) >= unmarked)
		return 0;
	return 1 + (unmarked - first_marker(flow) - 1) / MARKER_GAP;
}

static size_t length_field_at(const struct fpdu_flow *flow)
{
	return flow->markers && flow->phase == 0 ? MARKER_SIZE : 0;
}

/* What the marker at this offset of a frame holds: the way back to the length field. */
static uint16_t marker_pointer(const struct fpdu_flow *flow, size_t at)
{
	return at ? (uint16_t)(at - length_field_at(flow)) : 0;
}

size_t fpdu_size(const struct fpdu_flow *flow, size_t ulpdu_length)
{
	size_t unmarked = unmarked_size(ulpdu_length);

	return unmarked + MARKER_SIZE * count_markers(flow, unmarked);
}

/* RFC 5044, 4.5. */
size_t fpdu_capacity(const struct fpdu_flow *flow, size_t room)
{
	size_t overhead = FPDU_ULPDU_AT + CRC32C_SIZE + room % 4;

	if (flow->markers)
		overhead += MARKER_SIZE * ((room + MARKER_PERIOD - 1) / MARKER_PERIOD);
	if (room <= overhead)
		return 0;
	return room - overhead < FPDU_MAX_MULPDU ? room - overhead : FPDU_MAX_MULPDU;
}

void fpdu_skip(struct fpdu_flow *flow, size_t size)
{
	flow->phase = (uint16_t)((flow->phase + size) % MARKER_PERIOD);
}

static size_t insert_markers(const struct fpdu_flow *flow, uint8_t *bytes, size_t unmarked)
{
	size_t count = count_markers(flow, unmarked), end = unmarked;

	for (size_t i = count; i-- > 0;) {
		size_t from = first_marker(flow) + i * MARKER_GAP, at = from + i * MARKER_SIZE;

		memmove(bytes + at + MARKER_SIZE, bytes + from, end - from);
		put_be32(bytes + at, marker_pointer(flow, at));
		end = from;
	}
	return unmarked + count * MARKER_SIZE;
}

size_t fpdu_seal(struct fpdu_flow *flow, uint8_t *bytes, size_t ulpdu_length)
{
	size_t size = unmarked_size(ulpdu_length), end = FPDU_ULPDU_AT + ulpdu_length;

	put_be16(bytes, (uint16_t)ulpdu_length);
	memset(bytes + end, 0, size - end);
	if (flow->markers)
		size = insert_markers(flow, bytes, size);
	if (flow->crc)
		crc32c_put(bytes + size - CRC32C_SIZE,
			   crc32c_add(CRC32C_START, bytes, size - CRC32C_SIZE));
	fpdu_skip(flow, size);
	return size;
}

size_t fpdu_measure(const struct fpdu_flow *flow, const uint8_t *bytes, size_t available)
{
	size_t at = length_field_at(flow);

	if (available < at + FPDU_ULPDU_AT)
		return at + FPDU_ULPDU_AT;
	return fpdu_size(flow, get_be16(bytes + at));
}

static bool remove_markers(const struct fpdu_flow *flow, uint8_t *bytes, size_t size)
{
	size_t to = first_marker(flow);

	for (size_t at = to; at < size; at += MARKER_PERIOD) {
		size_t left = size - at - MARKER_SIZE, run = left < MARKER_GAP ? left : MARKER_GAP;

		if ((get_be16(bytes + at + 2) & ~3) != marker_pointer(flow, at))
			return false;
		memmove(bytes + to, bytes + at + MARKER_SIZE, run);
		to += run;
	}
	return true;
}

enum term_code fpdu_open(struct fpdu_flow *flow, uint8_t *bytes, size_t size, size_t *ulpdu_length)
{
	size_t covered = size - CRC32C_SIZE;

	if (flow->crc && !crc32c_matches(bytes + covered, crc32c_add(CRC32C_START, bytes, covered)))
		return TERM_MPA_CRC;
	if (flow->markers && !remove_markers(flow, bytes, size))
		return TERM_MPA_MARKER;
	*ulpdu_length = get_be16(bytes);
	fpdu_skip(flow, size);
	return TERM_NONE;
}
