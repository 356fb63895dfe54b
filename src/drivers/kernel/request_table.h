/* The requests that a work queue holds. A failed verbs completion gives back only its id, so the id
 * that goes to the device is the address of an entry here.
 *
 * The caller serialises claims. Retiring needs no lock against them. */
#pragma once

#include <roi/roi.h>

#include <stdatomic.h>

struct request_entry {
	struct request_table *table;
	uint64_t id;
	roi_opcode opcode;
	uint32_t length;
	atomic_bool taken;
};

struct request_table {
	struct request_entry *entries;
	uint32_t size;
	uint32_t next;	 /* where the next claim looks */
	uint32_t oldest; /* in a queue pair's own queue, which completes in order */
	atomic_uint pending;
	struct kernel_qp *qp; /* NULL in a shared receive queue, which does not */
};

bool request_table_init(struct request_table *table, uint32_t size, struct kernel_qp *qp);
void request_table_free(struct request_table *table);

/* Forgets every request. */
void request_table_clear(struct request_table *table);

/* NULL if the queue is full. */
struct request_entry *request_table_claim(struct request_table *table, uint64_t id, roi_opcode opcode);

/* Undoes the latest claim. */
void request_table_return(struct request_entry *entry);

/* Frees a completed entry, and the unsignalled ones before it. */
void request_table_retire(struct request_entry *entry);
