#include "manager/index.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

struct index_key {
	uint8_t bytes[INDEX_MAX_KEY];
	struct list entries;
};

static int compare_keys(const void *a, const void *b)
{
	return memcmp(a, b, INDEX_MAX_KEY);
}

static struct index_key *find_key(struct index *index, struct index_search search)
{
	struct index_key wanted = {0};

	memcpy(wanted.bytes, search.bytes, search.length);

	struct index_key **found = tfind(&wanted, &index->tree, compare_keys);

	return found ? *found : NULL;
}

static struct index_key *add_key(struct index *index, struct index_search search)
{
	struct index_key *key = calloc(1, sizeof *key);

	if (!key)
		return NULL;
	memcpy(key->bytes, search.bytes, search.length);
	list_init(&key->entries);
	if (tsearch(key, &index->tree, compare_keys))
		return key;
	free(key);
	return NULL;
}

void index_init(struct index *index)
{
	*index = (struct index){0};
	list_init(&index->all);
}

bool index_add(struct index *index, struct index_entry *entry, struct index_search key)
{
	entry->key = find_key(index, key);
	if (!entry->key && !(entry->key = add_key(index, key)))
		return false;
	entry->serial = ++index->last_serial;
	list_append(&index->all, &entry->among_all);
	list_append(&entry->key->entries, &entry->among_equals);
	index->count++;
	return true;
}

void index_remove(struct index *index, struct index_entry *entry)
{
	if (!entry->key)
		return;
	list_remove(&entry->among_all);
	list_remove(&entry->among_equals);
	if (list_is_empty(&entry->key->entries)) {
		tdelete(entry->key, &index->tree, compare_keys);
		free(entry->key);
	}
	entry->key = NULL;
	index->count--;
}

struct index_entry *index_next(struct index *index, struct index_search key, struct index_entry *entry)
{
	struct list *next = key.length ? entry->among_equals.next : entry->among_all.next;

	if (!key.length)
		return next == &index->all ? NULL : CONTAINER_OF(next, struct index_entry, among_all);
	return next == &entry->key->entries ? NULL
					    : CONTAINER_OF(next, struct index_entry, among_equals);
}

static struct index_entry *oldest(struct index *index, struct index_search search)
{
	if (!search.length)
		return LIST_FIRST_OF(&index->all, struct index_entry, among_all);

	struct index_key *key = find_key(index, search);

	return key ? LIST_FIRST_OF(&key->entries, struct index_entry, among_equals) : NULL;
}

struct index_entry *index_first(struct index *index, struct index_search key, uint64_t after)
{
	struct index_entry *entry = oldest(index, key);

	while (entry && entry->serial <= after)
		entry = index_next(index, key, entry);
	return entry;
}
