/* The requests that a work queue holds. A failed verbs completion gives back only its id, so the id
 * that goes to the device is the address of an entry here.
 *
 * The caller serialises claims. Retiring needs no lock against them. */
#ifndef ROI_KERNEL_LEDGER_H
#define ROI_KERNEL_LEDGER_H

#include <roi/roi.h>

#include <stdatomic.h>

struct ledger_entry {
	struct ledger *ledger;
	uint64_t id;
	roi_opcode opcode;
	uint32_t length;
	atomic_bool taken;
};

struct ledger {
	struct ledger_entry *entries;
	uint32_t size;
	uint32_t next;	 /* where the next claim looks */
	uint32_t oldest; /* in a queue pair's own queue, which completes in order */
	atomic_uint pending;
	struct kernel_qp *qp; /* NULL in a shared receive queue, which does not */
};

bool ledger_init(struct ledger *ledger, uint32_t size, struct kernel_qp *qp);
void ledger_free(struct ledger *ledger);

/* Forgets every request. */
void ledger_clear(struct ledger *ledger);

/* NULL if the queue is full. */
struct ledger_entry *ledger_claim(struct ledger *ledger, uint64_t id, roi_opcode opcode);

/* Undoes the latest claim. */
void ledger_return(struct ledger_entry *entry);

/* Frees a completed entry, and the unsignalled ones before it. */
void ledger_retire(struct ledger_entry *entry);

#endif
