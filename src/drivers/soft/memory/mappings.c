/* This file is never instrumented: see call_handler. */
#include "drivers/soft/memory/mappings.h"

#include "base/error.h"
#include "base/guest/intercept.h"
#include "base/guest/ranges.h"
#include "base/lock.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

/* The kernel allows as many by default. */
enum { MOST_MAPPINGS = 1 << 16, DEFERRED_NOTES = 256 };
enum { LIBRARY_MAPPINGS = 256 }; /* in a program with a few dozen */

extern void *__curbrk;

struct mapping {
	struct range range;
	uintptr_t base; /* where it began, before anything was cut from it */
	unsigned kind;
	uint64_t moment; /* when it was noted */
	struct mapping *next_spare;
};

/* None overlap. */
static struct ranges mappings;
/* Not from malloc(), which may be the caller, nor mapped on need: that could fill a hole which the
 * program has just made, and means to map over. */
static struct mapping store[MOST_MAPPINGS], *spares;
static size_t stored, count; /* ever taken from the store; in use */
/* One could not be recorded, so any address may be in a file. */
static atomic_bool is_incomplete;
static uintptr_t heap_start;
static _Atomic uint64_t last_moment;

/* Notes that found the lock stuck. Its next holder makes them. */
static struct {
	atomic_uint left, taken;
	struct {
		struct mapping note;
		atomic_bool is_written;
	} places[DEFERRED_NOTES];
} deferred;

/* A child of fork() would inherit the loader's lock held, so the two take turns. Either may go on
 * without, since the other may be waiting for a lock of the program's that it holds. */
static struct lock loader_turn;
static atomic_uint forks_waiting; /* they go first, since the lock is not fair */
static _Thread_local bool has_turn __attribute__((tls_model("initial-exec")));

static void take_turn(void)
{
	for (unsigned rounds = 0; forks_waiting && back_off_unless_tired(&rounds, true);)
		continue;
	has_turn = lock_take_unless_tired(&loader_turn, true);
}

static void take_turn_to_fork(void)
{
	forks_waiting++;
	has_turn = lock_take_unless_tired(&loader_turn, true);
	forks_waiting--;
}

static void end_turn(void)
{
	if (has_turn)
		lock_release(&loader_turn);
}

static void free_turn(void)
{
	loader_turn = (struct lock){0};
	forks_waiting = 0;
}

void mappings_start(void)
{
	static bool follows_forks;

	if (!follows_forks)
		follows_forks = !pthread_atfork(take_turn_to_fork, end_turn, free_turn);
	ranges_init(&mappings);
	memset(&deferred, 0, sizeof deferred);
	spares = NULL;
	stored = count = 0;
	is_incomplete = false;
	heap_start = (uintptr_t)SYSTEM_CALL(SYS_brk, 0);
}

uintptr_t mappings_heap_start(void)
{
	return heap_start;
}

static void put_aside(struct mapping *mapping)
{
	count--;
	mapping->next_spare = spares;
	spares = mapping;
}

static void add(const struct mapping *whole, uintptr_t start, uintptr_t end)
{
	/* Private and anonymous ones only spare asking the loader, and so leave room for the rest. */
	if (start >= end || !whole->kind ||
	    (whole->kind == MAPPING_NO_LIBRARY && count >= MOST_MAPPINGS / 2))
		return;

	struct mapping *mapping = spares ? spares : stored < MOST_MAPPINGS ? &store[stored++] : NULL;

	if (!mapping) {
		is_incomplete = true;
		return;
	}
	count++;
	spares = spares ? spares->next_spare : NULL;
	*mapping = *whole;
	mapping->range = (struct range){.start = start, .end = end};
	ranges_add(&mappings, &mapping->range);
}

static struct mapping *first_between(uintptr_t start, uintptr_t end)
{
	return (struct mapping *)ranges_find(&mappings, (struct range_cursor){0}, start, end);
}

/* A note of kind 0 clears only what was noted before its moment. */
static void apply(const struct mapping *note)
{
	uintptr_t start = note->range.start, end = note->range.end, from = start;

	for (struct mapping *old; (old = first_between(from, end));) {
		from = old->range.end;
		if (!note->kind && old->moment > note->moment)
			continue;
		ranges_remove(&mappings, &old->range);
		add(old, old->range.start, start);
		add(old, end, old->range.end);
		put_aside(old);
	}
	add(note, start, end);
}

static void defer(const struct mapping *note)
{
	for (unsigned place = deferred.left; place - deferred.taken < DEFERRED_NOTES;
	     place = deferred.left) {
		if (!atomic_compare_exchange_strong(&deferred.left, &place, place + 1))
			continue;
		deferred.places[place % DEFERRED_NOTES].note = *note;
		deferred.places[place % DEFERRED_NOTES].is_written = true;
		return;
	}
	is_incomplete = true;
}

static bool lock_and_catch_up(void)
{
	if (!ranges_lock_unless_stuck(&mappings))
		return false;
	for (unsigned place; deferred.places[place = deferred.taken % DEFERRED_NOTES].is_written;
	     deferred.taken++) {
		apply(&deferred.places[place].note);
		deferred.places[place].is_written = false;
	}
	return true;
}

static void record(uintptr_t start, uintptr_t end, uintptr_t base, unsigned kind, uint64_t moment)
{
	struct mapping note = {{.start = start, .end = end}, base, kind, moment, NULL};

	if (!lock_and_catch_up()) {
		defer(&note);
		return;
	}
	apply(&note);
	ranges_unlock(&mappings);
}

void mappings_note(uintptr_t start, uintptr_t end, unsigned kind)
{
	record(start, end, start, kind, ++last_moment);
}

uint64_t mappings_moment(void)
{
	return last_moment;
}

void mappings_forget(uintptr_t start, uintptr_t end, uint64_t moment)
{
	if (start < end)
		record(start, end, start, 0, moment);
}

unsigned mappings_kinds(uintptr_t start, uintptr_t end)
{
	unsigned kinds = is_incomplete ? MAPPING_FILE : 0;

	if (start >= heap_start && start < (uintptr_t)__atomic_load_n(&__curbrk, __ATOMIC_RELAXED))
		kinds |= MAPPING_NO_LIBRARY;
	if (!lock_and_catch_up())
		return MAPPING_FILE;
	for (const struct mapping *next; (next = first_between(start, end)); start = next->range.end)
		kinds |= next->kind;
	ranges_unlock(&mappings);
	return kinds;
}

enum piece_search mappings_next_piece(uintptr_t base, uintptr_t *start, uintptr_t *end)
{
	const struct mapping *piece;

	if (!lock_and_catch_up())
		return ranges_are_ours(&mappings) ? PIECE_UNKNOWN : PIECE_NONE;
	while ((piece = first_between(*end, UINTPTR_MAX))) {
		*start = piece->range.start;
		*end = piece->range.end;
		if (piece->base == base && piece->kind & MAPPING_SEGMENT)
			break;
	}
	ranges_unlock(&mappings);
	return piece ? PIECE_FOUND : PIECE_NONE;
}

struct object_search {
	uintptr_t address;
	const char *name; /* "" for the program itself */
};

static int search_object(struct dl_phdr_info *object, size_t size, void *context)
{
	struct object_search *search = context;

	(void)size;
	for (int i = 0; object->dlpi_addr <= search->address && i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *part = &object->dlpi_phdr[i];
		uintptr_t start = object->dlpi_addr + part->p_vaddr;

		if (part->p_type == PT_LOAD && search->address >= (start & -part->p_align) &&
		    search->address < start + part->p_memsz) {
			search->name = object->dlpi_name;
			return true;
		}
	}
	return false;
}

static const char *object_at(uintptr_t address)
{
	struct object_search search = {address, NULL};

	dl_iterate_phdr(search_object, &search);
	return search.name;
}

void *mappings_keep_library(uintptr_t address)
{
	take_turn();

	const char *name = object_at(address);
	void *library = name && *name ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD) : NULL;

	end_turn();
	return library;
}

void mappings_release_library(void *library)
{
	take_turn();
	dlclose(library);
	end_turn();
}

/* A line of /proc's list. */
struct listed {
	uintptr_t start, end, offset;
	const char *rights, *path;
};

/* Stops when `visit` returns false. Not /proc/self, which is empty once the main thread has ended. */
static bool each_listed(bool (*visit)(const struct listed *listed, void *context), void *context)
{
	FILE *maps = fopen("/proc/thread-self/maps", "re");
	char *line = NULL, *at;
	size_t room = 0;

	if (!maps)
		return false;
	for (bool more = true; more && getline(&line, &room, maps) > 0;) {
		struct listed listed = {.start = strtoumax(line, &at, 16)};

		listed.end = strtoumax(at + 1, &at, 16);
		listed.rights = at + 1;
		listed.offset = strtoumax(listed.rights + strlen("rwxp"), NULL, 16);
		listed.path = at + strcspn(at, "/[");
		more = visit(&listed, context);
	}
	free(line);
	fclose(maps);
	return true;
}

/* The kernel names shared anonymous memory as if it were a file. */
static bool is_file(const char *path)
{
	static const char *const anonymous[] = {"/SYSV", "/dev/zero", "/anon_hugepage"};

	for (size_t i = 0; i < COUNT_OF(anonymous); i++)
		if (!strncmp(path, anonymous[i], strlen(anonymous[i])))
			return false;
	return *path == '/';
}

static bool load_one(const struct listed *listed, void *unused)
{
	bool is_shared = listed->rights[3] == 's';
	const char *object = is_shared ? NULL : object_at(listed->start);
	unsigned kind = object && *object ? 0 : MAPPING_NO_LIBRARY;

	(void)unused;
	if (is_shared)
		kind |= MAPPING_SHARED;
	if (is_file(listed->path) && !object)
		kind |= MAPPING_FILE;
	if (!strncmp(listed->path, "/SYSV", strlen("/SYSV")))
		kind |= MAPPING_SEGMENT;
	if (!strcmp(listed->path, "[heap]\n"))
		heap_start = MIN(heap_start, listed->start);
	else if (kind)
		record(listed->start, listed->end, listed->start - listed->offset, kind, 0);
	return true;
}

bool mappings_load(void)
{
	take_turn();

	bool is_listed = each_listed(load_one, NULL);
	int error = errno;

	end_turn();
	return is_listed || !fail_errno(error, "cannot list this process's mappings");
}

struct rights_search {
	uintptr_t from, to;
	bool for_writing;
};

static bool search_rights(const struct listed *listed, void *context)
{
	struct rights_search *search = context;

	if (listed->end <= search->from)
		return true;
	if (listed->start > search->from || listed->rights[0] != 'r' ||
	    (search->for_writing && listed->rights[1] != 'w'))
		return false;
	search->from = listed->end;
	return search->from < search->to;
}

/* The libraries' are not counted. */
size_t mappings_list_cost(void)
{
	return LIBRARY_MAPPINGS + __atomic_load_n(&count, __ATOMIC_RELAXED);
}

bool mappings_allow(uintptr_t start, uintptr_t end, bool for_writing)
{
	struct rights_search search = {start, end, for_writing};

	each_listed(search_rights, &search);
	return search.from >= end;
}
