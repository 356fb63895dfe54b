/* This file is never instrumented: see call_handler. */
#include "drivers/soft/memory/mappings.h"

#include "base/error.h"
#include "base/guest/intercept.h"
#include "base/guest/ranges.h"

#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { CHUNK_SIZE = 64 << 10 };

struct mapping {
	struct range range;
	uintptr_t base; /* where it began, before anything was cut from it */
	unsigned kind;
	struct mapping *next_spare;
};

/* None overlap. */
static struct ranges mappings;
static struct mapping *spares;
/* One could not be recorded, so any address may be in a file. */
static bool is_incomplete;

void mappings_start(void)
{
	ranges_init(&mappings);
	spares = NULL;
	is_incomplete = false;
}

static void put_aside(struct mapping *mapping)
{
	mapping->next_spare = spares;
	spares = mapping;
}

/* Not from malloc(), which may be the caller. */
static void add_spares(void)
{
	long chunk = SYSTEM_CALL(SYS_mmap, 0, CHUNK_SIZE, PROT_READ | PROT_WRITE,
				 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	for (size_t i = 0; chunk > 0 && i < CHUNK_SIZE / sizeof(struct mapping); i++)
		put_aside((struct mapping *)chunk + i);
}

static void add(uintptr_t start, uintptr_t end, uintptr_t base, unsigned kind)
{
	if (start >= end || !kind)
		return;
	if (!spares)
		add_spares();

	struct mapping *mapping = spares;

	is_incomplete |= !mapping;
	if (!mapping)
		return;
	spares = mapping->next_spare;
	*mapping = (struct mapping){{.start = start, .end = end}, base, kind, NULL};
	ranges_add(&mappings, &mapping->range);
}

static struct mapping *first_between(uintptr_t start, uintptr_t end)
{
	return (struct mapping *)ranges_find(&mappings, (struct range_cursor){0}, start, end);
}

void mappings_note(uintptr_t start, uintptr_t end, unsigned kind)
{
	if (!ranges_lock_unless_stuck(&mappings)) {
		is_incomplete |= kind != 0;
		return;
	}
	for (struct mapping *old; (old = first_between(start, end)); put_aside(old)) {
		ranges_remove(&mappings, &old->range);
		add(old->range.start, start, old->base, old->kind);
		add(end, old->range.end, old->base, old->kind);
	}
	add(start, end, start, kind);
	ranges_unlock(&mappings);
}

unsigned mappings_kinds(uintptr_t start, uintptr_t end)
{
	unsigned kinds = is_incomplete ? MAPPING_FILE : 0;

	if (!ranges_lock_unless_stuck(&mappings))
		return MAPPING_FILE;
	for (const struct mapping *next; (next = first_between(start, end)); start = next->range.end)
		kinds |= next->kind;
	ranges_unlock(&mappings);
	return kinds;
}

bool mappings_next_piece(uintptr_t base, uintptr_t *start, uintptr_t *end)
{
	if (!ranges_lock_unless_stuck(&mappings))
		return false;

	const struct mapping *piece = first_between(*end, UINTPTR_MAX);
	bool found = piece && piece->base == base;

	if (found) {
		*start = piece->range.start;
		*end = piece->range.end;
	}
	ranges_unlock(&mappings);
	return found;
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
	const char *name = object_at(address);

	return name && *name ? dlopen(name, RTLD_LAZY | RTLD_NOLOAD) : NULL;
}

/* A line of /proc's list. */
struct listed {
	uintptr_t start, end;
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
	unsigned kind = listed->rights[3] == 's' ? MAPPING_SHARED : 0;

	(void)unused;
	if (is_file(listed->path) && (kind || !object_at(listed->start)))
		kind |= MAPPING_FILE;
	if (kind)
		mappings_note(listed->start, listed->end, kind);
	return true;
}

bool mappings_load(void)
{
	return each_listed(load_one, NULL) || !fail_errno(errno, "cannot list this process's mappings");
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

bool mappings_allow(uintptr_t start, uintptr_t end, bool for_writing)
{
	struct rights_search search = {start, end, for_writing};

	each_listed(search_rights, &search);
	return search.from >= end;
}
