/* Regions that a peer on this host may copy to and from by itself, while this end is not polling.
 *
 * Only ordinary regions are granted. They are revoked only by calls that hold no queue pair's lock, so
 * revoking can take the lock of each queue pair that holds a grant. */
#ifndef ROI_SOFT_GRANT_H
#define ROI_SOFT_GRANT_H

#include "drivers/soft/key.h"

enum { GRANTS_PER_QP = 4 };

struct qp;

struct grant {
	struct list node; /* in its key's list, under the key's `grants_lock` */
	struct qp *qp;
	struct key *key; /* NULL when unused */
	uint32_t stag;
};

struct grants {
	struct grant entries[GRANTS_PER_QP];
	unsigned next; /* to be replaced */
};

/* The peer has just used this pinned key rightly. With the queue pair's lock held. */
void grants_offer(struct qp *qp, struct key *key);

/* With the queue pair's lock held. */
void grants_revoke_all(struct qp *qp);

/* After key_revoke(), with no lock held. */
void grants_revoke_key(struct key *key);

#endif
