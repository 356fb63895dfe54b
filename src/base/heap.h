/* An intrusive pairing heap, least key first. It never allocates, so setting a timer cannot fail. */
#pragma once

#include <stdint.h>

struct heap_node {
	uint64_t key;
	struct heap_node *child, *next;
	struct heap_node *prev; /* the sibling before it, or the parent of a first child */
};

/* All zeros is empty. */
struct heap {
	struct heap_node *root;
};

static inline struct heap_node *heap_first(const struct heap *heap)
{
	return heap->root;
}

void heap_insert(struct heap *heap, struct heap_node *node, uint64_t key);
void heap_remove(struct heap *heap, struct heap_node *node);
