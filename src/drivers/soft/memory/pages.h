/* Reaching program memory that may be missing. roi installs no signal handler, so the kernel is asked.
 */
#ifndef ROI_SOFT_PAGES_H
#define ROI_SOFT_PAGES_H

#include "base/guest/ranges.h"

/* The pages that were under a registration when it was made, which an adapter would have pinned. */
struct pages {
	struct range range; /* whole pages */
	struct key *key;
	bool are_shared;
	atomic_bool are_written;
	void *library; /* see mappings_keep_library() */

	/* Those that the process has given up since. Whatever is at their addresses now is another's.
	 */
	atomic_bool all_lost;
	_Atomic(atomic_ulong *) lost; /* a bit for each, or NULL */
};

/* A handler of system calls may call this. The caller serialises calls. */
void pages_lose(struct pages *pages, uintptr_t start, uintptr_t end);
void pages_forget_losses(struct pages *pages);

bool pages_are_lost(const struct pages *pages, const void *memory, size_t length);

/* Whether all of it can be read, or written. It faults the pages in, as pinning them would. */
bool pages_usable(void *memory, size_t length, bool for_writing);

/* Copies, or returns false where memcpy would fault. Pinned pages serve whatever their protection, and
 * fail once they are lost; NULL `pinned` is on-demand memory, which is the other way round. */
bool pages_copy(const struct pages *pinned, void *memory, void *bytes, size_t length, bool to_memory);

/* Whether a store to the aligned word would succeed now. It changes nothing. */
bool pages_word_is_writable(void *word);

#endif
