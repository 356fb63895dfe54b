/* Which addresses map files and shared memory. It is read from /proc once, and then kept up to date by
 * the handlers in watch.c, since reading it takes far longer than a registration. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* 0 is private and anonymous, or part of a loaded library. */
enum mapping_kind {
	MAPPING_SHARED = 1 << 0,
	MAPPING_FILE = 1 << 1,	     /* which any process may truncate, unseen */
	MAPPING_SEGMENT = 1 << 2,    /* of System V */
	MAPPING_NO_LIBRARY = 1 << 3, /* it saves asking the loader */
};

/* Forgets the parent's. Before the handlers are installed. */
void mappings_start(void);

/* After they are. False with a message (base/error.h). */
bool mappings_load(void);

/* The kinds of all that overlap [start, end), together. */
unsigned mappings_kinds(uintptr_t start, uintptr_t end);

/* Whether all of it may be read, or written, by /proc's account. */
bool mappings_allow(uintptr_t start, uintptr_t end, bool for_writing);

/* A reference that keeps dlclose() from unmapping the address, or NULL if it is in no library. It
 * asks the loader, which is slow. */
void *mappings_keep_library(uintptr_t address);
void mappings_release_library(void *library);

/* Handlers may call the rest, and mappings_kinds(). */

/* [start, end) is now of this kind. */
void mappings_note(uintptr_t start, uintptr_t end, unsigned kind);

/* [start, end) has been unmapped by a call that began at this moment. Another thread may have mapped it
 * again since. */
uint64_t mappings_moment(void);
void mappings_forget(uintptr_t start, uintptr_t end, uint64_t moment);

/* No break can be set below this. */
uintptr_t mappings_heap_start(void);

/* Finds the next piece, from `*end` on, of the segment that was attached at `base`. */
enum piece_search { PIECE_FOUND, PIECE_NONE, PIECE_UNKNOWN };
enum piece_search mappings_next_piece(uintptr_t base, uintptr_t *start, uintptr_t *end);

/* About how many cheap system calls would take as long as mappings_allow(). */
size_t mappings_list_cost(void);
