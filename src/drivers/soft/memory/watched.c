/* This file is never instrumented: see call_handler. */
#include "drivers/soft/memory/watched.h"

#include "base/clock.h"
#include "drivers/soft/memory/region_cache.h"

#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A handler that a timer runs again and again must let the access that it has interrupted go on. */
#define IMPATIENCE (100 * MILLISECOND)

static struct ranges watched;
static _Atomic uint64_t last_serial, change_count;
static _Thread_local uint64_t gave_up_at __attribute__((tls_model("initial-exec")));

void watched_start(void)
{
	ranges_init(&watched);
}

void watched_add(struct pages *pages)
{
	ranges_lock(&watched);
	pages->serial = atomic_load_explicit(&last_serial, memory_order_relaxed) + 1;
	atomic_store_explicit(&last_serial, pages->serial, memory_order_release);
	ranges_add(&watched, &pages->range);
	ranges_unlock(&watched);
}

void watched_remove(struct pages *pages)
{
	ranges_lock(&watched);
	ranges_remove(&watched, &pages->range);
	ranges_unlock(&watched);
}

/* Goes through the pages that a change affects. */
struct walk {
	struct change change;
	uint64_t last_serial; /* later ones may be of a later mapping */
	struct range_cursor cursor;
	uint32_t slot;
};

/* True to stop at these pages. They cannot be deregistered during the step. */
typedef bool step(struct pages *pages, const struct change *change);

static bool stops_at(const struct walk *walk, struct pages *pages, step *take)
{
	const struct change *change = &walk->change;

	if (pages->range.start >= change->end || pages->range.end <= change->start ||
	    pages->serial > walk->last_serial || pages->all_lost ||
	    (change->effect == EFFECT_NO_WRITING && !pages->are_written) ||
	    (change->effect == EFFECT_DISCARD && pages->are_shared))
		return false;
	return take(pages, change);
}

/* The key table needs no lock, but takes as long as it is large. */
static struct key *walk_keys(struct walk *walk, step *take)
{
	for (struct key *key; ranges_are_ours(&watched) && (key = key_pin_next(&walk->slot));) {
		bool stops = key->pages.key && stops_at(walk, &key->pages, take);

		for (uint32_t i = 0; i < key->span_count; i++)
			stops |= key->span_pages[i].key && stops_at(walk, &key->span_pages[i], take);
		key_unpin(key);
		if (stops)
			return key;
	}
	return NULL;
}

/* The key at which it next stops, which is safe to look at even if it is deregistered meanwhile. */
static struct key *walk_on(struct walk *walk, step *take)
{
	struct key *key = NULL;

	if (!ranges_lock_unless_stuck(&watched))
		return walk_keys(walk, take);
	for (bool is_first = true; !key; is_first = false) {
		struct pages *pages = (struct pages *)ranges_find(&watched, walk->cursor,
								  walk->change.start, walk->change.end);

		if (!pages || (is_first && !ranges_are_ours(&watched)))
			break;
		walk->cursor = range_cursor_after(&pages->range);
		key = stops_at(walk, pages, take) ? pages->key : NULL;
		if (pages->all_lost)
			ranges_remove(&watched, &pages->range);
	}
	ranges_unlock(&watched);
	return key;
}

static bool walk_all(struct change change, uint64_t serial, step *take)
{
	return walk_on(&(struct walk){.change = change, .last_serial = serial}, take);
}

/* The steps. */

static bool stop(struct pages *pages, const struct change *change)
{
	(void)pages, (void)change;
	return true;
}

static bool guard(struct pages *pages, const struct change *change)
{
	if (change->effect >= EFFECT_DISCARD)
		pages_prepare_loss(pages, change->start, change->end);
	pages->key->guarded = true;
	return !pages->are_drained;
}

static bool note_drained(struct pages *pages, const struct change *change)
{
	(void)change;
	pages->are_drained = pages->key->guarded;
	return false;
}

static bool is_being_reached(struct pages *pages, const struct change *change)
{
	(void)change;
	return pages->accesses;
}

static bool lose(struct pages *pages, const struct change *change)
{
	pages_lose(pages, change->start, change->end);
	return false;
}

static bool is_mapped(uintptr_t start, uintptr_t end)
{
	return SYSTEM_CALL(SYS_msync, (long)start, (long)(end - start), MS_ASYNC) != -ENOMEM;
}

/* The kernel may clear the way for a mapping, and then fail to make it. */
static bool lose_unmapped(struct pages *pages, const struct change *change)
{
	uintptr_t start = MAX(change->start, pages->range.start), page = (uintptr_t)getpagesize();
	uintptr_t end = MIN(change->end, pages->range.end);

	for (; start < end && !is_mapped(start, end); start += page)
		if (!is_mapped(start, start + page))
			pages_lose(pages, start, start + page);
	return false;
}

static uint64_t now(void)
{
	struct timespec time = {0};

	SYSTEM_CALL(SYS_clock_gettime, CLOCK_MONOTONIC, (long)&time);
	return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

static bool has_patience(void)
{
	return !gave_up_at || now() - gave_up_at > IMPATIENCE;
}

/* Ends a wait. */
static bool conclude(bool succeeded, bool was_patient, int saved_errno)
{
	if (!succeeded && was_patient)
		gave_up_at = now();
	errno = saved_errno;
	return succeeded;
}

static bool guard_all(struct change change, uint64_t serial)
{
	struct walk walk = {.change = change, .last_serial = serial};
	struct key *key = walk_on(&walk, guard);

	if (!key)
		return true;

	bool is_patient = has_patience();
	int saved = errno;

	while (key && key_drain(key, is_patient) && region_caches_evict(key, is_patient))
		key = walk_on(&walk, guard);
	if (!key)
		walk_all(change, serial, note_drained);
	return conclude(!key, is_patient, saved);
}

bool watched_guard(struct change change)
{
	change_count++;
	return guard_all(change, last_serial);
}

uint64_t watched_changes(void)
{
	return change_count;
}

static bool await_accesses(struct change change, uint64_t serial)
{
	bool is_patient = has_patience(), waits = true;
	int saved = errno;

	for (unsigned rounds = 0; waits && walk_all(change, serial, is_being_reached);)
		waits = back_off_unless_tired(&rounds, is_patient);
	return conclude(waits, is_patient, saved);
}

/* Advice is taken wherever there is a mapping, even if it fails for a hole. */
static bool took_effect(const struct system_call *call)
{
	return call->result >= 0 || (call->number == SYS_madvise && call->result == -ENOMEM);
}

static bool give_up_held(const struct change *changes, size_t count, uint64_t serial,
			 struct system_call *call)
{
	for (size_t i = 0; i < count; i++)
		if (!await_accesses(changes[i], serial))
			return false;
	if (call)
		call->result = system_call_run(call);
	for (size_t i = 0; i < count; i++)
		walk_all(changes[i], serial, !call || took_effect(call) ? lose : lose_unmapped);
	return true;
}

bool watched_give_up(const struct change *changes, size_t count, struct system_call *call)
{
	uint64_t serial = last_serial, all = UINT64_MAX, mask = 0;
	bool affects = false;

	change_count += count;
	for (size_t i = 0; i < count; i++)
		affects |= walk_all(changes[i], serial, stop);
	if (!affects)
		return give_up_held(NULL, 0, serial, call);
	for (size_t i = 0; i < count; i++)
		if (!guard_all(changes[i], serial))
			return false;

	/* Accesses wait for this thread, so no signal may suspend it. */
	SYSTEM_CALL(SYS_rt_sigprocmask, SIG_BLOCK, (long)&all, (long)&mask, sizeof mask);
	pages_hold_accesses();

	bool is_done = give_up_held(changes, count, serial, call);

	pages_resume_accesses();
	SYSTEM_CALL(SYS_rt_sigprocmask, SIG_SETMASK, (long)&mask, 0, sizeof mask);
	return is_done;
}

bool watched_find(uintptr_t *start, uintptr_t *end)
{
	if (!ranges_lock_unless_stuck(&watched))
		return *start < *end;

	const struct range *range = ranges_find(&watched, (struct range_cursor){0}, *start, *end);
	bool found = range && ranges_are_ours(&watched);

	if (found) {
		*start = MAX(*start, range->start);
		*end = MIN(*end, range->end);
	}
	ranges_unlock(&watched);
	return found;
}
