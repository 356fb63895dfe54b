/* Records in order of arrival, and by a key that several may share. It is a balanced tree, so no choice
 * of keys makes it slow. */
#pragma once

#include "base/list.h"

enum { INDEX_MAX_KEY = 64 };

struct index {
	void *tree;
	struct list all;
	size_t count;
	uint64_t last_serial;
};

/* All zeros is in no index. */
struct index_entry {
	struct list among_all, among_equals;
	struct index_key *key;
	uint64_t serial;
};

/* With no bytes it matches every entry. */
struct index_search {
	const void *bytes;
	size_t length;
};

void index_init(struct index *index);

/* False if out of memory. */
bool index_add(struct index *index, struct index_entry *entry, struct index_search key);
void index_remove(struct index *index, struct index_entry *entry);

/* The oldest match whose serial is above `after`, and the match after one. NULL if there is none. */
struct index_entry *index_first(struct index *index, struct index_search key, uint64_t after);
struct index_entry *index_next(struct index *index, struct index_search key, struct index_entry *entry);
