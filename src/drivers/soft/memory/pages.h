/* Reaching program memory that may be missing. */
#pragma once

#include "base/guest/ranges.h"
#include "base/guest/reach.h"

/* The pages that were under a registration when it was made, which an adapter would have pinned. */
struct pages {
	struct range range; /* whole pages */
	struct key *key;
	bool are_shared;
	atomic_bool are_written;
	void *library;		 /* see mappings_keep_library() */
	uint64_t serial;	 /* rises with each registration */
	atomic_bool are_drained; /* the key is guarded, and no access is left from before */
	atomic_uint accesses;	 /* guarded ones in progress */

	/* Those that the process has given up since. Whatever is at their addresses now is another's.
	 */
	atomic_bool all_lost;
	_Atomic(atomic_ulong *) lost; /* a bit for each, or NULL */
};

void pages_start(void);

/* No guarded access to pinned pages begins between these two, while it is unknown what is lost. A
 * handler of system calls may call them, and the next. */
void pages_hold_accesses(void);
void pages_resume_accesses(void);

/* Before the call, or what records the loss could be mapped in the hole that it leaves. */
void pages_prepare_loss(struct pages *pages, uintptr_t start, uintptr_t end);
void pages_lose(struct pages *pages, uintptr_t start, uintptr_t end);
void pages_forget_losses(struct pages *pages);
bool pages_are_lost(const struct pages *pages, const void *memory, size_t length);

/* Whether all of it can be read, or written. It faults the pages in, as pinning them would. */
bool pages_usable(void *memory, size_t length, bool for_writing);

/* Copies, or returns false where memcpy would fault. Pinned pages serve whatever their protection, and
 * fail once they are lost; NULL `pinned` is on-demand memory, which is the other way round. */
bool pages_copy(struct pages *pinned, void *memory, void *bytes, size_t length, bool to_memory);

/* The same for an atomic update of an aligned word. */
bool pages_update_word(struct pages *pinned, uint64_t *word, word_update *update, const void *context,
		       uint64_t *original);

/* Waits until what has changed is in the files that are mapped there. 0, or an error number. */
int pages_write_back(void *memory, size_t length);
