/* This file is never instrumented: see call_handler. */
#include "drivers/soft/memory/watch.h"

#include "base/error.h"
#include "base/guest/intercept.h"
#include "base/log.h"
#include "drivers/soft/memory/mappings.h"
#include "drivers/soft/memory/region_cache.h"

#include <dlfcn.h>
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

/* What a call does to the pages. */
enum change {
	CHANGE_NO_WRITING,
	CHANGE_NO_ACCESS,
	CHANGE_DISCARD, /* private ones go */
	CHANGE_REMOVE,
};

/* An access in progress may be waiting for a lock of the allocator that makes the call. So the calls
 * that allocators make under their locks wait for a limited time, and are then not made. */
enum wait { WAIT_FOR_GOOD, WAIT_A_WHILE };

static struct ranges watched, protecting;
static bool sees_calls;
static uintptr_t page_mask;

static uintptr_t page_end(uintptr_t address)
{
	return (address + page_mask) & ~page_mask;
}

static bool is_affected(const struct pages *pages, enum change change)
{
	return change == CHANGE_NO_WRITING ? pages->are_written
					   : change != CHANGE_DISCARD || !pages->are_shared;
}

/* Marks the next pages that the change affects, and gives their key, which is safe to look at even if
 * it is deregistered meanwhile. Pages that were all lost by the time of the last step are let go. */
static struct key *mark_next(struct range_cursor *cursor, bool has_settled, uintptr_t start,
			     uintptr_t end, enum change change)
{
	struct pages *pages;

	if (!ranges_lock_unless_stuck(&watched))
		return NULL;
	for (struct range_cursor from = *cursor;
	     (pages = (struct pages *)ranges_find(&watched, from, start, end));) {
		from = range_cursor_after(&pages->range);
		if (cursor->identity != (uintptr_t)pages && is_affected(pages, change))
			break;
		if (cursor->identity == (uintptr_t)pages && has_settled && pages->all_lost)
			ranges_remove(&watched, &pages->range);
	}

	struct key *key = pages && ranges_are_ours(&watched) ? pages->key : NULL;

	if (key) {
		*cursor = range_cursor_at(&pages->range);
		if (change >= CHANGE_DISCARD)
			pages_lose(pages, start, end);
		key->guarded = true;
	}
	ranges_unlock(&watched);
	return key;
}

/* False if an access may still be in progress. A call that the kernel will refuse changes nothing. */
static bool prepare(long address, long length, enum change change, enum wait wait)
{
	uintptr_t start = (uintptr_t)address, end = page_end(start + (uintptr_t)length);
	struct range_cursor cursor = {0};
	bool settled = true;
	int saved = errno;

	for (struct key *key;
	     !(start & page_mask) && (key = mark_next(&cursor, settled, start, end, change));)
		settled &= key_drain(key, wait == WAIT_A_WHILE) &&
			   region_caches_evict(key, wait == WAIT_A_WHILE);
	errno = saved;
	return settled;
}

static bool prepare_unmapping(long address, long length, enum wait wait)
{
	if (!prepare(address, length, CHANGE_REMOVE, wait))
		return false;
	if (!((uintptr_t)address & page_mask))
		mappings_note((uintptr_t)address, page_end((uintptr_t)(address + length)), 0);
	return true;
}

/* Makes a call that gives an address, and records what is there. */
static bool map(struct system_call *call, long length, unsigned kind)
{
	call->result = system_call_run(call);
	if (call->result > 0 && kind)
		mappings_note((uintptr_t)call->result, page_end((uintptr_t)(call->result + length)),
			      kind);
	return true;
}

static bool on_munmap(struct system_call *call)
{
	call->result = 0;
	return !prepare_unmapping(call->arguments[0], call->arguments[1], WAIT_A_WHILE);
}

static bool on_mmap(struct system_call *call)
{
	long address = call->arguments[0], length = call->arguments[1], flags = call->arguments[3];
	bool replaces = (flags & MAP_FIXED) && !(flags & MAP_FIXED_NOREPLACE);
	enum wait wait = call->arguments[2] == PROT_NONE ? WAIT_A_WHILE : WAIT_FOR_GOOD;

	call->result = -ENOMEM;
	if (replaces && !prepare_unmapping(address, length, wait))
		return true;
	return map(call, length,
		   (flags & MAP_SHARED ? MAPPING_SHARED : 0U) |
			   (flags & MAP_ANONYMOUS ? 0U : MAPPING_FILE));
}

static bool on_mremap(struct system_call *call)
{
	long address = call->arguments[0], length = (long)page_end((uintptr_t)call->arguments[1]);
	long new_length = (long)page_end((uintptr_t)call->arguments[2]), flags = call->arguments[3];
	unsigned kind = mappings_kinds((uintptr_t)address, (uintptr_t)address + 1);

	if (!new_length)
		return false;
	if (flags & MREMAP_FIXED)
		prepare_unmapping(call->arguments[4], new_length, WAIT_FOR_GOOD);
	if (!(flags & ~MREMAP_MAYMOVE) && length) {
		if (new_length < length)
			prepare_unmapping(address + new_length, length - new_length, WAIT_FOR_GOOD);
		/* Nothing is lost if it can stay where it is. */
		call->arguments[3] = 0;
		map(call, new_length, kind);
		call->arguments[3] = flags;
		if (call->result != -ENOMEM || !flags)
			return true;
	}
	prepare(address, length, CHANGE_REMOVE, WAIT_FOR_GOOD);
	if (!(flags & MREMAP_DONTUNMAP))
		mappings_note((uintptr_t)address, (uintptr_t)(address + length), 0);
	map(call, new_length, kind);
	if (call->result < 0)
		mappings_note((uintptr_t)address, (uintptr_t)(address + length), kind);
	return true;
}

static bool on_mprotect(struct system_call *call)
{
	long protection = call->arguments[2];
	bool has_key = call->number == SYS_pkey_mprotect && call->arguments[3] > 0;
	uintptr_t start = (uintptr_t)call->arguments[0];
	struct range range = {.start = start, .end = page_end(start + (uintptr_t)call->arguments[1])};

	if (((protection & PROT_WRITE) && !has_key) || !ranges_are_ours(&protecting) ||
	    !ranges_lock_unless_stuck(&protecting))
		return false;
	ranges_add(&protecting, &range);
	ranges_unlock(&protecting);
	prepare(call->arguments[0], call->arguments[1],
		(protection & PROT_READ) && !has_key ? CHANGE_NO_WRITING : CHANGE_NO_ACCESS,
		WAIT_FOR_GOOD);
	call->result = system_call_run(call);
	ranges_lock(&protecting);
	ranges_remove(&protecting, &range);
	ranges_unlock(&protecting);
	return true;
}

/* MADV_FREE spares pinned pages, and the addresses stay mapped: so it needs nothing, and the others
 * need not wait for long. */
static bool on_madvise(struct system_call *call)
{
	long advice = call->arguments[2];

	if (advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED)
		prepare(call->arguments[0], call->arguments[1], CHANGE_DISCARD, WAIT_A_WHILE);
	else if (advice == MADV_REMOVE || advice == MADV_GUARD_INSTALL)
		prepare(call->arguments[0], call->arguments[1], CHANGE_REMOVE, WAIT_FOR_GOOD);
	return false;
}

/* The kernel refuses a break by giving the old one, and so does this. */
static bool on_brk(struct system_call *call)
{
	long from = (long)page_end((uintptr_t)call->arguments[0]);

	call->result = SYSTEM_CALL(SYS_brk, 0);
	return from && from < call->result &&
	       !prepare(from, call->result - from, CHANGE_REMOVE, WAIT_A_WHILE);
}

static bool on_shmat(struct system_call *call)
{
	struct shmid_ds segment = {.shm_segsz = 0};
	long address = call->arguments[1], flags = call->arguments[2];

	SYSTEM_CALL(SYS_shmctl, call->arguments[0], IPC_STAT, (long)&segment);
	if (flags & SHM_REMAP)
		prepare_unmapping(flags & SHM_RND ? address & ~(long)page_mask : address,
				  (long)segment.shm_segsz, WAIT_FOR_GOOD);
	return map(call, (long)segment.shm_segsz, MAPPING_SHARED);
}

static bool on_shmdt(struct system_call *call)
{
	uintptr_t base = (uintptr_t)call->arguments[0], start, end = base;

	while (mappings_next_piece(base, &start, &end))
		prepare_unmapping((long)start, (long)(end - start), WAIT_FOR_GOOD);
	return false;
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
		prepare((long)first, (long)(end - first), CHANGE_REMOVE, WAIT_A_WHILE);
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
	page_mask = (uintptr_t)getpagesize() - 1;
	ranges_init(&protecting);
	ranges_init(&watched);
	mappings_start();
	sees_calls = see_calls() && mappings_load();
	if (!sees_calls)
		log_info("registered memory is copied through the kernel, which is slower: %s",
			 error_message());
}

void watch_pages(struct pages *pages, struct key *key, void *memory, size_t length, bool are_written)
{
	uintptr_t start = (uintptr_t)memory & ~page_mask, end = page_end((uintptr_t)memory + length);

	if (!length)
		return;
	intercept_renew();

	unsigned kinds = mappings_kinds(start, end);

	*pages = (struct pages){
		.range = {.start = start, .end = end},
		.key = key,
		.are_shared = kinds & MAPPING_SHARED,
		.are_written = are_written,
		.library = kinds ? NULL : mappings_keep_library((uintptr_t)memory),
	};
	if ((kinds & MAPPING_FILE) || !sees_calls)
		key->guarded = true;
	ranges_lock(&watched);
	ranges_add(&watched, &pages->range);
	ranges_unlock(&watched);
}

void watch_end(struct pages *pages)
{
	if (!pages->key)
		return;
	ranges_lock(&watched);
	ranges_remove(&watched, &pages->range);
	ranges_unlock(&watched);
	pages_forget_losses(pages);
	if (pages->library)
		dlclose(pages->library);
	pages->key = NULL;
}

bool watch_is_protecting(const void *address)
{
	ranges_lock(&protecting);

	bool found = ranges_find(&protecting, (struct range_cursor){0}, (uintptr_t)address,
				 (uintptr_t)address + 1);

	ranges_unlock(&protecting);
	return found;
}
