/* The pages of every registration, and what is done to them around a call that changes their addresses.
 * A handler of system calls may use all but the first three. */
#pragma once

#include "base/guest/intercept.h"
#include "drivers/soft/memory/pages.h"

void watched_start(void);
void watched_add(struct pages *pages);
void watched_remove(struct pages *pages);

/* What a call does to whole pages. */
struct change {
	uintptr_t start, end;
	enum effect {
		EFFECT_NO_WRITING,
		EFFECT_NO_ACCESS,
		EFFECT_DISCARD, /* private ones go */
		EFFECT_REMOVE,
	} effect;
};

/* Guards the keys over the pages, and waits for the accesses that began unguarded. False after about a
 * second: the caller may have interrupted one, or hold a lock that it needs. */
bool watched_guard(struct change change);

/* Makes the call with no access in progress, and strikes off the pages that it has given up. False,
 * with the call not made, as above. Without a call they are struck off in any case. */
bool watched_give_up(const struct change *changes, size_t count, struct system_call *call);

/* Rises with each of those two calls, whatever it affects. */
uint64_t watched_changes(void);

/* Narrows [*start, *end) to its first run of pages that may be registered. False if there is none. */
bool watched_find(uintptr_t *start, uintptr_t *end);
