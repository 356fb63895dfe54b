/* Registered memory, checked and pinned for one step of a transfer. */
#ifndef ROI_SOFT_SPANS_H
#define ROI_SOFT_SPANS_H

#include "drivers/soft/capacity.h"
#include "drivers/soft/key.h"

#include <string.h>

/* A scatter list, with who uses it and for what. A tagged buffer is a list of one. */
struct buffer_list {
	const roi_sge *sge;
	uint32_t count;
	uint32_t right;
	const struct key_scope *scope;
};

struct spans {
	int count;
	/* `iov` cannot be dereferenced: use only spans_read() and spans_write(). */
	bool indirect;
	struct iovec iov[MAX_SGE + 1]; /* the last is spare, for the caller */
	struct key *keys[MAX_SGE];
};

/* Pins `length` bytes of the list from `offset`. Nothing stays pinned after a refusal. */
enum refusal spans_pin(struct spans *spans, const struct buffer_list *list, uint32_t offset,
		       uint32_t length);

static inline void spans_unpin(struct spans *spans)
{
	for (int i = 0; i < spans->count; i++)
		key_unpin(spans->keys[i]);
}

/* Checks the first `length` bytes of the list without keeping them pinned. */
enum refusal spans_check(const struct buffer_list *list, uint32_t length);

/* Programs spin on a message's last byte or word, and memcpy promises no order. */
ALWAYS_INLINE void memory_write_ending(uint8_t *to, const uint8_t *from, size_t length)
{
	uintptr_t end = (uintptr_t)to + length;
	size_t unit = length >= 8 && end % 8 == 0 ? 8 : length >= 4 && end % 4 == 0 ? 4 : 1;
	size_t body = length - unit;

	if (body)
		memcpy(to, from, body);
	if (unit == 8) {
		uint64_t word;

		memcpy(&word, from + body, sizeof word);
		__atomic_store_n((uint64_t *)(void *)(to + body), word, __ATOMIC_RELEASE);
	} else if (unit == 4) {
		uint32_t word;

		memcpy(&word, from + body, sizeof word);
		__atomic_store_n((uint32_t *)(void *)(to + body), word, __ATOMIC_RELEASE);
	} else {
		__atomic_store_n(to + body, from[body], __ATOMIC_RELEASE);
	}
}

/* False if a page is missing. */
bool spans_read(const struct spans *spans, uint8_t *to);

/* With `last`, the final aligned word is stored in one piece, after everything else. */
bool spans_write(const struct spans *spans, const uint8_t *from, bool last);

/* Says why the list was refused. */
void spans_explain(char *text, size_t size, const struct buffer_list *list);

#endif
