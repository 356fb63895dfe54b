/* The few regions that a connected queue pair holds on to. It uses them under its own lock with no pin,
 * which saves two atomic instructions a message, and it may grant them to a peer on this host, which
 * then copies by itself while this end is not polling.
 *
 * Only ordinary regions are held. They are revoked only by calls that hold no queue pair's lock, so
 * revoking can take the lock of each queue pair that holds one. */
#ifndef ROI_SOFT_HOLD_H
#define ROI_SOFT_HOLD_H

#include "drivers/soft/key.h"

enum { HOLDS_PER_QP = 4 };

struct qp;

struct hold {
	struct key *key; /* NULL when unused */
	bool granted;
	struct qp *qp;
	struct list node; /* in its key's list, under the key's `holds_lock` */
};

struct holds {
	uint32_t names[HOLDS_PER_QP];
	unsigned misses, next; /* to be replaced */
	struct hold entries[HOLDS_PER_QP];
};

/* All but the last are called with the queue pair's lock held, and while it has a link. */

/* The key, if it is worth holding from now on, or NULL. */
struct key *holds_miss(struct holds *holds, uint32_t name);

/* The memory for an access through a key that is held. NULL says nothing of the access: pin the key.
 * The pointer lasts until the lock is released, or the next call here. */
static inline uint8_t *holds_memory(const struct key_scope *scope, uint32_t right, const roi_sge *sge)
{
	struct holds *holds = scope->holds;
	size_t i = 0;

	while (i < HOLDS_PER_QP && holds->names[i] != sge->key)
		i++;

	const struct key *key = i < HOLDS_PER_QP ? holds->entries[i].key : holds_miss(holds, sge->key);

	if (!key || key->pd != scope->pd || (key->access & right) != right ||
	    !key_covers(key, sge->address, sge->length))
		return NULL;
	return key->memory + (sge->address - key->iova);
}

/* The peer has just used this pinned key rightly. */
void holds_grant(struct qp *qp, struct key *key);

void holds_release_all(struct qp *qp);

/* After key_revoke(), with no lock held. */
void holds_revoke_key(struct key *key);

#endif
