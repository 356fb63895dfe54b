/* This file is never instrumented: see call_handler. */
#include "drivers/soft/memory/watch.h"

#include "base/error.h"
#include "base/guest/intercept.h"
#include "base/guest/runtime.h"
#include "base/log.h"
#include "base/valgrind.h"
#include "drivers/soft/memory/key.h"
#include "drivers/soft/memory/mappings.h"
#include "drivers/soft/memory/watched.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif
#ifndef MREMAP_DONTUNMAP
#define MREMAP_DONTUNMAP 4
#endif

static bool sees_calls;
static uintptr_t page_mask;

static uintptr_t page_end(uintptr_t address)
{
	return (address + page_mask) & ~page_mask;
}

/* It is empty if the kernel will refuse the address. */
static struct change change_of(long address, long length, enum effect effect)
{
	uintptr_t start = (uintptr_t)address;

	return (struct change){start, start & page_mask ? start : page_end(start + (uintptr_t)length),
			       effect};
}

static struct change removal_of(long address, long length)
{
	return change_of(address, length, EFFECT_REMOVE);
}

/* For a call that would take memory from under an access. */
static bool refuse(struct system_call *call)
{
	call->result = -ENOMEM;
	return true;
}

static void make(struct system_call *call, const struct change *changes, size_t count)
{
	if (!watched_give_up(changes, count, call))
		refuse(call);
}

static void make_and_vacate(struct system_call *call, const struct change *changes, size_t count,
			    struct change vacated)
{
	uint64_t moment = mappings_moment();

	make(call, changes, count);
	if (call->result >= 0)
		mappings_forget(vacated.start, vacated.end, moment);
}

/* Records what is at the address that a call has given. */
static bool note_result(const struct system_call *call, long length, unsigned kind)
{
	if (call->result > 0)
		mappings_note((uintptr_t)call->result, page_end((uintptr_t)(call->result + length)),
			      kind | MAPPING_NO_LIBRARY);
	return true;
}

static bool on_munmap(struct system_call *call)
{
	struct change removal = removal_of(call->arguments[0], call->arguments[1]);

	make_and_vacate(call, &removal, 1, removal);
	return true;
}

static bool on_mmap(struct system_call *call)
{
	long length = call->arguments[1], flags = call->arguments[3];
	struct change removal = removal_of(call->arguments[0], length);

	make(call, &removal, (flags & MAP_FIXED) && !(flags & MAP_FIXED_NOREPLACE));
	return note_result(call, length,
			   (flags & MAP_SHARED ? MAPPING_SHARED : 0U) |
				   (flags & MAP_ANONYMOUS ? 0U : MAPPING_FILE));
}

static void resize_in_place(struct system_call *call, long length, long new_length)
{
	struct change tail = removal_of(call->arguments[0] + new_length, MAX(length - new_length, 0));
	long flags = call->arguments[3];

	call->arguments[3] = 0;
	make_and_vacate(call, &tail, 1, tail);
	call->arguments[3] = flags;
}

static bool on_mremap(struct system_call *call)
{
	long address = call->arguments[0], length = (long)page_end((uintptr_t)call->arguments[1]);
	long new_length = (long)page_end((uintptr_t)call->arguments[2]), flags = call->arguments[3];
	unsigned kind = mappings_kinds((uintptr_t)address, (uintptr_t)address + 1);
	struct change removals[] = {removal_of(address, length),
				    removal_of(call->arguments[4], new_length)};

	if (!new_length)
		return false;
	/* Nothing is lost if it can stay where it is. */
	if (!(flags & ~MREMAP_MAYMOVE) && length) {
		resize_in_place(call, length, new_length);
		if (call->result != -ENOMEM || !flags || new_length <= length)
			return note_result(call, new_length, kind);
	}
	make_and_vacate(call, removals, flags & MREMAP_FIXED ? 2 : 1,
			removal_of(address, flags & MREMAP_DONTUNMAP ? 0 : length));
	return note_result(call, new_length, kind);
}

static bool on_mprotect(struct system_call *call)
{
	long protection = call->arguments[2];
	bool has_key = call->number == SYS_pkey_mprotect && call->arguments[3] > 0;
	enum effect effect =
		(protection & PROT_READ) && !has_key ? EFFECT_NO_WRITING : EFFECT_NO_ACCESS;

	if ((protection & PROT_WRITE) && !has_key)
		return false;
	return !watched_guard(change_of(call->arguments[0], call->arguments[1], effect)) &&
	       refuse(call);
}

/* The kernel does not drop pinned pages, so registered ones are left out. */
static bool free_lazily(struct system_call *call, struct change all)
{
	call->result = 0;
	for (uintptr_t from = all.start, start, end; from < all.end; from = end) {
		start = from;
		end = all.end;
		if (!watched_find(&start, &end))
			start = end;

		long error = SYSTEM_CALL(SYS_madvise, (long)from, (long)(start - from), MADV_FREE);

		if (error)
			call->result = error;
	}
	return all.start < all.end;
}

/* Allocators count on zeros after a discard, which can make no access fault: so it always goes on. */
static bool on_madvise(struct system_call *call)
{
	struct change change = removal_of(call->arguments[0], call->arguments[1]);

	switch (call->arguments[2]) {
	case MADV_FREE:
		return free_lazily(call, change);
	case MADV_DONTNEED:
	case MADV_DONTNEED_LOCKED:
		change.effect = EFFECT_DISCARD;
		return watched_give_up(&change, 1, call);
	case MADV_REMOVE:
	case MADV_GUARD_INSTALL:
		make(call, &change, 1);
		return true;
	default:
		return false;
	}
}

/* The kernel refuses a break by giving the old one, and so does this. Another library may be about to
 * make the call, so the pages are struck off beforehand. */
static bool on_brk(struct system_call *call)
{
	long from = (long)page_end((uintptr_t)call->arguments[0]);

	call->result = SYSTEM_CALL(SYS_brk, 0);

	struct change removal = removal_of(from, call->result - from);

	return (uintptr_t)call->arguments[0] >= mappings_heap_start() && from < call->result &&
	       !watched_give_up(&removal, 1, NULL);
}

static bool on_shmat(struct system_call *call)
{
	struct shmid_ds segment = {.shm_segsz = 0};
	long address = call->arguments[1], flags = call->arguments[2];

	SYSTEM_CALL(SYS_shmctl, call->arguments[0], IPC_STAT, (long)&segment);

	long length = (long)segment.shm_segsz;
	struct change removal =
		removal_of(flags & SHM_RND ? address & ~(long)page_mask : address, length);

	make(call, &removal, flags & SHM_REMAP ? 1 : 0);
	return note_result(call, length, MAPPING_SHARED | MAPPING_SEGMENT);
}

static bool strike_off(struct change piece)
{
	if (!watched_give_up(&piece, 1, NULL))
		return false;
	mappings_forget(piece.start, piece.end, mappings_moment());
	return true;
}

static bool each_piece(uintptr_t base, bool (*succeeds)(struct change piece))
{
	struct change piece = {base, base, EFFECT_REMOVE};
	enum piece_search search;

	while ((search = mappings_next_piece(base, &piece.start, &piece.end)) == PIECE_FOUND)
		if (!succeeds(piece))
			return false;
	return search == PIECE_NONE;
}

/* The kernel does not refuse it if there is any piece. */
static bool on_shmdt(struct system_call *call)
{
	uintptr_t base = (uintptr_t)call->arguments[0];

	return !(each_piece(base, watched_guard) && each_piece(base, strike_off)) && refuse(call);
}

/* A sanitizer's allocator gives each large block a mapping, and unmaps it by a bare instruction. */

typedef void malloc_hook(const volatile void *block, size_t size);
typedef void free_hook(const volatile void *block);

__attribute__((weak, visibility("default"))) int
__sanitizer_install_malloc_and_free_hooks(malloc_hook *, free_hook *);
__attribute__((weak, visibility("default"))) int __sanitizer_get_ownership(const volatile void *block);
__attribute__((weak, visibility("default"))) size_t
__sanitizer_get_allocated_size(const volatile void *block);

static void on_sanitized_malloc(const volatile void *block, size_t size)
{
	(void)block, (void)size;
}

static void on_sanitized_free(const volatile void *block)
{
	enum { LARGE_BLOCK = 96 << 10 };
	size_t size = __sanitizer_get_ownership(block) ? __sanitizer_get_allocated_size(block) : 0;
	uintptr_t start = (uintptr_t)block, first = start & page_mask ? page_end(start) : start;
	/* Such a block starts a page, and has its last one to itself. */
	uintptr_t end = first == start ? start + size : (start + size) & ~page_mask;

	if (size >= LARGE_BLOCK)
		watched_give_up(&(struct change){first, page_end(end), EFFECT_REMOVE}, 1, NULL);
}

static bool see_calls(void)
{
	static const struct {
		long number;
		call_handler *handler;
	} calls[] = {
		{SYS_munmap, on_munmap},
		{SYS_mmap, on_mmap},
		{SYS_mremap, on_mremap},
		{SYS_mprotect, on_mprotect},
		{SYS_pkey_mprotect, on_mprotect},
		{SYS_madvise, on_madvise},
		{SYS_brk, on_brk},
		{SYS_shmat, on_shmat},
		{SYS_shmdt, on_shmdt},
	};
	static bool hooks_sanitizer;

	for (size_t i = 0; i < COUNT_OF(calls); i++)
		if (!intercept(calls[i].number, calls[i].handler))
			return false;
	if (__sanitizer_install_malloc_and_free_hooks && !hooks_sanitizer)
		hooks_sanitizer = __sanitizer_install_malloc_and_free_hooks(on_sanitized_malloc,
									    on_sanitized_free);
	return true;
}

void watch_start(void)
{
	static bool has_warned;

	page_mask = (uintptr_t)getpagesize() - 1;
	pages_start();
	watched_start();
	mappings_start();
	sees_calls = see_calls() && mappings_load() && runtime_calls_through_libc();
	if (sees_calls || has_warned)
		return;
	has_warned = true;
	LOG_AT(valgrind_is_watching() ? LOG_LEVEL_INFO : LOG_LEVEL_WARN,
	       "registered memory is copied through the kernel, which is slower, and must be "
	       "deregistered before it is unmapped: %s",
	       error_message());
}

/* Programs that register for each transfer come back to the same pages. Private and anonymous ones stay
 * as they were found until some call changes the address space, which spares asking the kernel again.
 */
static _Thread_local struct {
	uintptr_t start, end;
	uint64_t changes;
	bool are_written;
} found __attribute__((tls_model("initial-exec")));

static bool was_found(uintptr_t address, size_t length, bool for_writing)
{
	return found.changes == watched_changes() && found.are_written >= for_writing &&
	       range_covers(found.start, found.end - found.start, address, length);
}

bool watch_finds_usable(void *memory, size_t length, bool for_writing)
{
	intercept_renew();
	if (was_found((uintptr_t)memory, length, for_writing))
		return true;
	found.start = found.end = 0;
	found.changes = watched_changes();
	return pages_usable(memory, length, for_writing);
}

void watch_pages(struct pages *pages, struct key *key, void *memory, size_t length, bool are_written)
{
	uintptr_t start = (uintptr_t)memory & ~page_mask, end = page_end((uintptr_t)memory + length);

	if (!length)
		return;

	bool is_known = was_found(start, end - start, are_written);
	unsigned kinds = is_known ? MAPPING_NO_LIBRARY : mappings_kinds(start, end);

	*pages = (struct pages){
		.range = {.start = start, .end = end},
		.key = key,
		.are_shared = kinds & MAPPING_SHARED,
		.are_written = are_written,
		.library = kinds ? NULL : mappings_keep_library((uintptr_t)memory),
	};
	if ((kinds & MAPPING_FILE) || !sees_calls)
		pages->are_drained = key->guarded = true;
	else if (!is_known && !pages->are_shared && !pages->library)
		found.start = start, found.end = end, found.are_written = are_written;
	watched_add(pages);
}

void watch_end(struct pages *pages)
{
	if (!pages->key)
		return;
	watched_remove(pages);
	pages_forget_losses(pages);
	if (pages->library)
		mappings_release_library(pages->library);
	pages->key = NULL;
}
