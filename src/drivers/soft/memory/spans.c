#include "drivers/soft/memory/spans.h"

#include "base/buffer.h"
#include "base/stack.h"

#include <string.h>

/* Overlapping accesses would never leave the key without a pin. */
COLD static void let_drain(struct key *key)
{
	struct key *owner = key_owner(key);

	key_unpin(key);
	for (unsigned rounds = 0; owner->drainers;)
		back_off(&rounds);
}

enum refusal spans_pin(struct spans *spans, const struct buffer_list *list, uint32_t offset,
		       uint32_t length)
{
	spans->count = 0;
	spans->indirect = false;
	for (const roi_sge *sge = list->sge; length;) {
		if (offset >= sge->length) {
			offset -= sge++->length;
			continue;
		}

		struct key *key;
		enum refusal refusal =
			key_pin(sge->key, list->scope, list->right, sge->address, sge->length, &key);

		if (UNLIKELY(refusal)) {
			spans_unpin(spans);
			return refusal;
		}
		if (UNLIKELY(key_owner(key)->drainers) && !spans->count) {
			let_drain(key);
			continue;
		}

		uint32_t part = MIN(length, sge->length - offset);
		uintptr_t start = (uintptr_t)view_memory(&key->view, sge->address) + offset;

		spans->indirect |= key_owner(key)->guarded || key->spans;
		spans->keys[spans->count] = key;
		spans->iov[spans->count++] = (struct iovec){(void *)start, part};
		length -= part;
		offset = 0;
		sge++;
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

/* A run of bytes that are next to each other in memory. */
struct piece {
	uint8_t *memory;
	size_t length;
	bool guarded;
	struct pages *pinned; /* NULL if on demand */
};

/* The first of `length` bytes at `at`, which for a key in pieces is the offset into them. */
static struct piece piece_at(struct key *key, uintptr_t at, size_t length)
{
	struct key *owner = key_owner(key);
	struct pages *pages = &owner->pages;

	if (key->spans) {
		size_t i = 0;

		for (; at >= key->spans[i].iov_len; i++)
			at -= key->spans[i].iov_len;
		length = MIN(length, key->spans[i].iov_len - at);
		at += (uintptr_t)key->spans[i].iov_base;
		pages = &key->span_pages[i];
	}
	return (struct piece){(uint8_t *)at, length, owner->guarded, owner->on_demand ? NULL : pages};
}

static bool copy_guarded(struct piece piece, uint8_t *bytes, bool to_memory)
{
	bool tears = to_memory && string_copy_tears((uintptr_t)piece.memory, bytes);
	uint8_t *buffer = tears && piece.length <= BUFFER_SIZE - CLOSE_AHEAD ? buffer_borrow() : NULL;

	if (buffer)
		bytes = memcpy(untearing_source((uintptr_t)piece.memory, buffer), bytes, piece.length);

	bool copied = pages_copy(piece.pinned, piece.memory, bytes, piece.length, to_memory);

	buffer_return(buffer);
	return copied;
}

static bool copy_span(struct key *key, const void *start, uint8_t *bytes, size_t length, bool to_memory)
{
	if (UNLIKELY(key->is_null)) {
		if (!to_memory)
			memset(bytes, 0, length);
		return true;
	}
	for (size_t done = 0; done < length;) {
		struct piece piece = piece_at(key, (uintptr_t)start + done, length - done);

		if (!piece.guarded && to_memory)
			words_copy(piece.memory, bytes + done, piece.length);
		else if (!piece.guarded)
			memcpy(bytes + done, piece.memory, piece.length);
		else if (!copy_guarded(piece, bytes + done, to_memory))
			return false;
		done += piece.length;
	}
	return true;
}

bool buffer_list_read(const struct buffer_list *list, uint32_t offset, uint8_t *to, uint32_t length)
{
	struct spans spans;
	bool readable = true;

	if (spans_pin(&spans, list, offset, length))
		return false;
	for (int i = 0; readable && i < spans.count; to += spans.iov[i++].iov_len)
		readable = copy_span(spans.keys[i], spans.iov[i].iov_base, to, spans.iov[i].iov_len,
				     false);
	spans_unpin(&spans);
	return readable;
}

static bool write_indirect_ending(struct key *key, const struct iovec *span, uint8_t *from)
{
	uintptr_t end = (uintptr_t)span->iov_base + span->iov_len;
	size_t unit = ending_size((uintptr_t)piece_at(key, end - 1, 1).memory + 1, span->iov_len);
	size_t body = span->iov_len - unit;
	uint64_t ending; /* so that it lies in one page */

	if (!copy_span(key, span->iov_base, from, body, true))
		return false;
#ifndef __SANITIZE_THREAD__
	atomic_thread_fence(memory_order_release);
#endif
	memcpy(&ending, from + body, unit);
	return copy_span(key, (void *)(end - unit), (uint8_t *)&ending, unit, true);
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
	words_copy_with_ending(spans->iov[plain].iov_base, bytes, spans->iov[plain].iov_len);
	return true;
}

enum refusal buffer_list_write(const struct buffer_list *list, uint32_t offset, const uint8_t *from,
			       uint32_t length, bool last)
{
	struct spans spans;
	enum refusal refusal = spans_pin(&spans, list, offset, length);

	if (UNLIKELY(refusal))
		return refusal;

	bool written = spans_write(&spans, from, last);

	spans_unpin(&spans);
	return written ? REFUSAL_NONE : REFUSAL_UNMAPPED;
}

static struct piece word_of(const struct spans *spans)
{
	return piece_at(spans->keys[0], (uintptr_t)spans->iov->iov_base, WORD_SIZE);
}

bool spans_are_word(const struct spans *spans)
{
	struct piece word = word_of(spans);

	return word.length == WORD_SIZE && (uintptr_t)word.memory % WORD_SIZE == 0;
}

static uint64_t update_in_place(uint64_t *word, word_update *update, const void *context)
{
	uint64_t original = __atomic_load_n(word, __ATOMIC_ACQUIRE);

	while (!__atomic_compare_exchange_n(word, &original, update(context, original), true,
					    __ATOMIC_SEQ_CST, __ATOMIC_ACQUIRE))
		continue;
	return original;
}

bool spans_update_word(const struct spans *spans, word_update *update, const void *context,
		       uint64_t *original)
{
	struct piece word = word_of(spans);
	uint64_t *memory = (uint64_t *)(void *)word.memory;

	if (UNLIKELY(word.guarded))
		return pages_update_word(word.pinned, memory, update, context, original);
	*original = update_in_place(memory, update, context);
	return true;
}

/* The disk is waited for with no pin, which would hold up whoever changes the pages meanwhile. */
enum refusal spans_flush(struct flush *flush, const struct key_scope *scope)
{
	struct key *key = flush->whole_region ? key_pin_unchecked(flush->stag) : NULL;
	uint64_t done = 0;

	if (key) {
		flush->address = key->view.iova;
		flush->length = key->view.length;
		key_unpin(key);
	}
	do {
		uint64_t address = flush->address + done, left = flush->length - done;
		enum refusal refusal = key_pin(flush->stag, scope, flush->rights, address, left, &key);

		if (refusal)
			return refusal;

		struct piece piece =
			left ? piece_at(key, (uintptr_t)view_memory(&key->view, address), left)
			     : (struct piece){0};
		bool is_lost = piece.pinned && pages_are_lost(piece.pinned, piece.memory, piece.length);

		key_unpin(key);
		if (is_lost)
			return REFUSAL_UNMAPPED;
		if (flush->rights & ROI_ACCESS_FLUSH_PERSISTENT)
			flush->error = pages_write_back(piece.memory, piece.length);
		done += piece.length;
	} while (done < flush->length && !flush->error);
	return REFUSAL_NONE;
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
	stack_format(text, size, "a page of the scatter list is not mapped for this access");
}
