/* A position in a scatter list. No call may pass the list's end. */
#pragma once

#include "base/util.h"
#include "wire/crc32c.h"

#include <string.h>
#include <sys/uio.h>

struct cursor {
	const struct iovec *iov;
	size_t offset;
};

static inline size_t iov_length(const struct iovec *iov, int count)
{
	size_t length = 0;

	for (int i = 0; i < count; i++)
		length += iov[i].iov_len;
	return length;
}

/* Steps over the next contiguous piece, of 1 to `most` bytes. */
static inline struct iovec cursor_next(struct cursor *cursor, size_t most)
{
	while (cursor->offset == cursor->iov->iov_len) {
		cursor->iov++;
		cursor->offset = 0;
	}

	struct iovec piece = {(uint8_t *)cursor->iov->iov_base + cursor->offset,
			      MIN(most, cursor->iov->iov_len - cursor->offset)};

	cursor->offset += piece.iov_len;
	return piece;
}

static inline void cursor_skip(struct cursor *cursor, size_t length)
{
	while (length)
		length -= cursor_next(cursor, length).iov_len;
}

static inline void cursor_gather(struct cursor *cursor, uint8_t *to, size_t length)
{
	while (length) {
		struct iovec piece = cursor_next(cursor, length);

		memcpy(to, piece.iov_base, piece.iov_len);
		to += piece.iov_len;
		length -= piece.iov_len;
	}
}

static inline void cursor_scatter(struct cursor *cursor, const uint8_t *from, size_t length)
{
	while (length) {
		struct iovec piece = cursor_next(cursor, length);

		memcpy(piece.iov_base, from, piece.iov_len);
		from += piece.iov_len;
		length -= piece.iov_len;
	}
}

/* The next two look ahead without moving. This one lists the bytes, and returns the entries used. */
static inline int cursor_list(struct cursor cursor, struct iovec *list, size_t length)
{
	int count = 0;

	for (; length; length -= list[count++].iov_len)
		list[count] = cursor_next(&cursor, length);
	return count;
}

/* This one adds them to a CRC. */
static inline uint32_t cursor_sum(struct cursor cursor, uint32_t crc, size_t length)
{
	while (length) {
		struct iovec piece = cursor_next(&cursor, length);

		crc = crc32c_add(crc, piece.iov_base, piece.iov_len);
		length -= piece.iov_len;
	}
	return crc;
}
