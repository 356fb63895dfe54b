/* What stands in for pinning. An adapter keeps a registration's pages whatever the program does to
 * their addresses. roi uses the addresses, so it watches the system calls that change them.
 *
 * Before such a call goes on, each key over the range becomes guarded and its accesses in progress end.
 * From then on the key's memory is reached through the kernel (pages.h), and the pages that the call
 * gave up are not reached at all (watched.h). A key over a file is guarded from the start, and so is
 * every key in a process whose calls cannot be watched. */
#pragma once

#include "drivers/soft/memory/pages.h"

void watch_start(void);

/* As pages_usable(), for pages that are about to be watched. */
bool watch_finds_usable(void *memory, size_t length, bool for_writing);

/* Starts to watch the key's memory, and makes the key guarded if it must be. */
void watch_pages(struct pages *pages, struct key *key, void *memory, size_t length, bool are_written);

/* With no access in progress. Does nothing to pages that are all zeros. */
void watch_end(struct pages *pages);
