#include "base/heap.h"

#include <stddef.h>

/* Joins two trees, either of which may be empty. */
static struct heap_node *meld(struct heap_node *a, struct heap_node *b)
{
	if (!a || !b)
		return a ? a : b;

	struct heap_node *parent = b->key < a->key ? b : a, *child = parent == a ? b : a;

	child->next = parent->child;
	if (child->next)
		child->next->prev = child;
	child->prev = parent;
	parent->child = child;
	return parent;
}

/* Joins siblings in pairs, then the pairs from last to first: the order that keeps the heap shallow. */
static struct heap_node *meld_siblings(struct heap_node *first)
{
	struct heap_node *pairs = NULL, *tree = NULL;

	while (first) {
		struct heap_node *second = first->next, *rest = second ? second->next : NULL;
		struct heap_node *pair = meld(first, second);

		pair->next = pairs;
		pairs = pair;
		first = rest;
	}
	while (pairs) {
		struct heap_node *rest = pairs->next;

		tree = meld(tree, pairs);
		pairs = rest;
	}
	return tree;
}

void heap_insert(struct heap *heap, struct heap_node *node, uint64_t key)
{
	*node = (struct heap_node){.key = key};
	heap->root = meld(heap->root, node);
}

void heap_remove(struct heap *heap, struct heap_node *node)
{
	if (node == heap->root) {
		heap->root = NULL;
	} else {
		*(node->prev->child == node ? &node->prev->child : &node->prev->next) = node->next;
		if (node->next)
			node->next->prev = node->prev;
	}
	heap->root = meld(heap->root, meld_siblings(node->child));
}
