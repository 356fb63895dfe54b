#include "drivers/soft/spans.h"

#include "drivers/soft/pages.h"

#include <stdio.h>
#include <string.h>

enum refusal spans_pin(struct spans *spans, const struct buffer_list *list, uint32_t offset,
		       uint32_t length)
{
	spans->count = 0;
	spans->indirect = false;
	for (const roi_sge *sge = list->sge; length; sge++) {
		if (offset >= sge->length) {
			offset -= sge->length;
			continue;
		}

		struct key *key;
		enum refusal refusal =
			key_pin(sge->key, list->scope, list->right, sge->address, sge->length, &key);

		if (UNLIKELY(refusal)) {
			spans_unpin(spans);
			return refusal;
		}

		uint32_t part = MIN(length, sge->length - offset);
		uintptr_t start = (uintptr_t)key->memory + (sge->address - key->iova) + offset;

		spans->indirect |= key->guarded || key->spans;
		spans->keys[spans->count] = key;
		spans->iov[spans->count++] = (struct iovec){(void *)start, part};
		length -= part;
		offset = 0;
	}
	return REFUSAL_NONE;
}

enum refusal spans_check(const struct buffer_list *list, uint32_t length)
{
	struct spans spans;
	enum refusal refusal = spans_pin(&spans, list, 0, length);

	if (!refusal)
		spans_unpin(&spans);
	return refusal;
}

static bool copy_piece(const struct key *key, uint8_t *memory, uint8_t *bytes, size_t length,
		       bool to_memory)
{
	if (key->guarded)
		return to_memory ? pages_write(memory, bytes, length)
				 : pages_read(bytes, memory, length);
	memcpy(to_memory ? memory : bytes, to_memory ? bytes : memory, length);
	return true;
}

/* For a key in pieces, `at` is the offset into them. */
static bool copy_span(const struct key *key, uint8_t *at, uint8_t *bytes, size_t length, bool to_memory)
{
	size_t offset = (uintptr_t)at;

	if (!key->spans)
		return copy_piece(key, at, bytes, length, to_memory);
	for (const struct iovec *piece = key->spans; length; piece++) {
		if (offset >= piece->iov_len) {
			offset -= piece->iov_len;
			continue;
		}

		size_t part = MIN(length, piece->iov_len - offset);

		if (!copy_piece(key, (uint8_t *)piece->iov_base + offset, bytes, part, to_memory))
			return false;
		bytes += part;
		length -= part;
		offset = 0;
	}
	return true;
}

bool spans_read(const struct spans *spans, uint8_t *to)
{
	for (int i = 0; i < spans->count; to += spans->iov[i++].iov_len)
		if (!copy_span(spans->keys[i], spans->iov[i].iov_base, to, spans->iov[i].iov_len,
			       false))
			return false;
	return true;
}

static bool write_indirect_ending(const struct key *key, const struct iovec *span, uint8_t *from)
{
	size_t body = span->iov_len - 1;

	if (body && !copy_span(key, span->iov_base, from, body, true))
		return false;
#ifndef __SANITIZE_THREAD__
	atomic_thread_fence(memory_order_release);
#endif
	return copy_span(key, (uint8_t *)((uintptr_t)span->iov_base + body), from + body, 1, true);
}

bool spans_write(const struct spans *spans, const uint8_t *from, bool last)
{
	int plain = spans->count - (last && spans->count);
	uint8_t *bytes = (uint8_t *)from;

	for (int i = 0; i < plain; bytes += spans->iov[i++].iov_len)
		if (!copy_span(spans->keys[i], spans->iov[i].iov_base, bytes, spans->iov[i].iov_len,
			       true))
			return false;
	if (plain == spans->count)
		return true;
	if (UNLIKELY(spans->indirect))
		return write_indirect_ending(spans->keys[plain], &spans->iov[plain], bytes);
	memory_write_ending(spans->iov[plain].iov_base, bytes, spans->iov[plain].iov_len);
	return true;
}

void spans_explain(char *text, size_t size, const struct buffer_list *list)
{
	for (const roi_sge *sge = list->sge; sge < list->sge + list->count; sge++) {
		struct buffer_list one = {sge, 1, list->right, list->scope};

		if (spans_check(&one, sge->length) || list->count == 1) {
			key_explain(text, size, sge->key, list->scope, list->right, sge->address,
				    sge->length);
			return;
		}
	}
	snprintf(text, size, "a page of the scatter list is not mapped for this access");
}
