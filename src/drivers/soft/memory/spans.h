/* Registered memory, checked and pinned for one step of a transfer. */
#pragma once

#include "base/words.h"
#include "drivers/soft/device/capacity.h"
#include "drivers/soft/memory/key.h"

/* A scatter list, with who uses it and for what. A tagged buffer is a list of one. */
struct buffer_list {
	const roi_sge *sge;
	uint32_t count;
	uint32_t right;
	const struct key_scope *scope;
};

struct spans {
	int count;
	/* `iov` cannot be dereferenced: use only the calls below. */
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

/* Pins, copies and unpins. False if the list is refused, or a page is missing. */
bool buffer_list_read(const struct buffer_list *list, uint32_t offset, uint8_t *to, uint32_t length);

/* With `last`, the final aligned word is stored in one piece, after everything else. */
bool spans_write(const struct spans *spans, const uint8_t *from, bool last);

/* Whether the spans are one word that is aligned in memory. */
bool spans_are_word(const struct spans *spans);

/* Replaces such a word atomically, and says what it was. False if its page is missing. */
bool spans_update_word(const struct spans *spans, word_update *update, const void *context,
		       uint64_t *original);

/* Pins, writes and unpins. */
enum refusal buffer_list_write(const struct buffer_list *list, uint32_t offset, const uint8_t *from,
			       uint32_t length, bool last);

struct flush {
	uint32_t stag, rights;
	uint64_t address, length; /* filled in for a whole region */
	bool whole_region;
	int error; /* why a file could not be written */
};

/* Checks a Flush, and has a persistent one reach the files that the memory maps. What a CPU has placed
 * is visible to all by the time that it answers. */
enum refusal spans_flush(struct flush *flush, const struct key_scope *scope);

/* Says why the list was refused. */
void spans_explain(char *text, size_t size, const struct buffer_list *list);
