/* Which addresses map files and shared memory. It is read from /proc once, and then kept up to date by
 * the handlers in watch.c, since reading it takes far longer than a registration. */
#ifndef ROI_SOFT_MAPPINGS_H
#define ROI_SOFT_MAPPINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* 0 is private and anonymous, or part of a loaded object. */
enum mapping_kind {
	MAPPING_SHARED = 1 << 0,
	MAPPING_FILE = 1 << 1, /* which any process may truncate, unseen */
};

/* Forgets the parent's. Before the handlers are installed. */
void mappings_start(void);

/* After they are. False with a message (base/error.h). */
bool mappings_load(void);

/* The kinds of all that overlap [start, end), together. */
unsigned mappings_kinds(uintptr_t start, uintptr_t end);

/* Whether all of it may be read, or written, by /proc's account. */
bool mappings_allow(uintptr_t start, uintptr_t end, bool for_writing);

/* A reference that keeps dlclose() from unmapping the address, or NULL if it is in no library. */
void *mappings_keep_library(uintptr_t address);

/* Handlers may call the rest, and mappings_kinds(). */

/* [start, end) is now of this kind. */
void mappings_note(uintptr_t start, uintptr_t end, unsigned kind);

/* Finds the next piece, from `*end` on, of the mapping that began at `base`. */
bool mappings_next_piece(uintptr_t base, uintptr_t *start, uintptr_t *end);

#endif
