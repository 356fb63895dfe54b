#include "drivers/soft/memory/pages.h"

#include "base/guest/intercept.h"
#include "base/lock.h"
#include "base/valgrind.h"
#include "drivers/soft/memory/mappings.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

enum { WORD_BITS = sizeof(unsigned long) * CHAR_BIT };

static atomic_uint holders; /* of accesses */
static struct lock guarded_words;

void pages_start(void)
{
	reach_start();
	holders = 0;
	guarded_words = (struct lock){0};
}

void pages_hold_accesses(void)
{
	holders++;
}

void pages_resume_accesses(void)
{
	holders--;
}

static size_t index_of(const struct pages *pages, uintptr_t address)
{
	return (address - pages->range.start) / (size_t)getpagesize();
}

static size_t bitmap_size(const struct pages *pages)
{
	return (index_of(pages, pages->range.end) / WORD_BITS + 1) * sizeof(unsigned long);
}

/* Not from malloc(), which may be the caller. */
static void add_bitmap(struct pages *pages)
{
	atomic_ulong *none = NULL;
	long address = SYSTEM_CALL(SYS_mmap, 0, (long)bitmap_size(pages), PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (address > 0 &&
	    !atomic_compare_exchange_strong(&pages->lost, &none, (atomic_ulong *)address))
		SYSTEM_CALL(SYS_munmap, address, (long)bitmap_size(pages));
}

static bool is_part(const struct pages *pages, uintptr_t start, uintptr_t end)
{
	return start > pages->range.start || end < pages->range.end;
}

void pages_prepare_loss(struct pages *pages, uintptr_t start, uintptr_t end)
{
	if (is_part(pages, start, end) && !pages->lost)
		add_bitmap(pages);
}

void pages_lose(struct pages *pages, uintptr_t start, uintptr_t end)
{
	pages_prepare_loss(pages, start, end);
	if (!is_part(pages, start, end) || !pages->lost) {
		pages->all_lost = true;
		return;
	}

	size_t last = index_of(pages, MIN(end, pages->range.end) - 1);

	for (size_t page = index_of(pages, MAX(start, pages->range.start)); page <= last; page++)
		pages->lost[page / WORD_BITS] |= 1UL << page % WORD_BITS;
}

void pages_forget_losses(struct pages *pages)
{
	if (pages->lost)
		SYSTEM_CALL(SYS_munmap, (long)pages->lost, (long)bitmap_size(pages));
	atomic_store_explicit(&pages->lost, NULL, memory_order_relaxed);
	atomic_store_explicit(&pages->all_lost, false, memory_order_relaxed);
}

bool pages_are_lost(const struct pages *pages, const void *memory, size_t length)
{
	const atomic_ulong *lost = pages->lost;

	if (!length || pages->all_lost || !lost)
		return length && pages->all_lost;

	size_t last = index_of(pages, (uintptr_t)memory + length - 1);

	for (size_t page = index_of(pages, (uintptr_t)memory); page <= last; page++)
		if (lost[page / WORD_BITS] >> page % WORD_BITS & 1)
			return true;
	return false;
}

/* The kernel adds 0 to it, atomically. */
static bool is_writable(void *word)
{
	int unwaited = 0;

	return UNCHECKED_CALL(SYS_futex, (long)&unwaited, FUTEX_WAKE_OP_PRIVATE, 0, 0, (long)word,
			      FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, -1)) >= 0;
}

/* The kernel compares it with something, and moves no waiter whatever it finds. */
static bool is_readable(void *word)
{
	int unwaited = 0;
	long result = UNCHECKED_CALL(SYS_futex, (long)word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0,
				     (long)&unwaited, 0);

	return result >= 0 || result == -EAGAIN;
}

static bool has_each_page(uintptr_t start, uintptr_t end, bool for_writing)
{
	for (uintptr_t at = start & -sizeof(int); at < end;
	     at = (at | ((uintptr_t)getpagesize() - 1)) + 1)
		if (!(for_writing ? is_writable : is_readable)((void *)at))
			return false;
	return true;
}

/* No kernel populates a device's mapping, and touching one may have effects. */
bool pages_usable(void *memory, size_t length, bool for_writing)
{
	uintptr_t start = (uintptr_t)memory, end = start + length;
	size_t skew = start % (size_t)getpagesize();
	long error = -ENOSYS;

	if (!length || end < start)
		return !length;
	if (reach_can_populate())
		error = SYSTEM_CALL(SYS_madvise, (long)(start - skew), (long)(length + skew),
				    for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
	else if (length / (size_t)getpagesize() <= mappings_list_cost() &&
		 !(mappings_kinds(start, end) & MAPPING_FILE))
		return has_each_page(start, end, for_writing);
	return !error ||
	       (error != -ENOMEM && error != -EFAULT && mappings_allow(start, end, for_writing));
}

/* ENOMEM says only that there are holes. The kernel would take the whole address space for none of it.
 */
int pages_write_back(void *memory, size_t length)
{
	size_t skew = (uintptr_t)memory % (size_t)getpagesize();
	long result = SYSTEM_CALL(SYS_msync, (long)((uintptr_t)memory - skew),
				  (long)(MIN(length, (size_t)1 << 62) + skew), MS_SYNC);

	return result == -ENOMEM ? 0 : (int)-result;
}

/* The kernel reaches the local side as any system call does, and pins the remote one: so the
 * program's memory is the local side. */
static long copy_as_argument(void *memory, void *bytes, size_t length, bool to_memory)
{
	return SYSTEM_CALL(to_memory ? SYS_process_vm_readv : SYS_process_vm_writev, gettid(),
			   (long)&(struct iovec){memory, length}, 1,
			   (long)&(struct iovec){bytes, length}, 1, 0);
}

static bool copy(bool is_pinned, void *memory, void *bytes, size_t length, bool to_memory)
{
	long copied = copy_as_argument(memory, bytes, length, to_memory);
	bool call_is_refused = copied < 0 && copied != -EFAULT;

	if (copied == (long)length)
		return true;
	if (!is_pinned && !(call_is_refused && pages_usable(memory, length, to_memory)))
		return false;
	return reach_by_force(memory, bytes, length, to_memory) ||
	       (call_is_refused && reach_through_file(memory, bytes, length, to_memory));
}

static void end_access(struct pages *pinned)
{
	if (pinned)
		atomic_fetch_sub_explicit(&pinned->accesses, 1, memory_order_release);
}

/* False if the pages are lost. An end must follow in either case. */
static bool begin_access(struct pages *pinned, const void *memory, size_t length)
{
	if (!pinned)
		return true;
	for (pinned->accesses++; UNLIKELY(holders); pinned->accesses++) {
		end_access(pinned);
		for (unsigned rounds = 0; holders;)
			back_off(&rounds);
	}
	return !pages_are_lost(pinned, memory, length);
}

bool pages_copy(struct pages *pinned, void *memory, void *bytes, size_t length, bool to_memory)
{
	bool is_done =
		begin_access(pinned, memory, length) && copy(pinned, memory, bytes, length, to_memory);

	end_access(pinned);
	return is_done;
}

/* For a page that is protected, so that nothing else writes it. */
static bool update_protected(uint64_t *word, word_update *update, const void *context,
			     uint64_t *original)
{
	return copy(true, word, original, sizeof *word, false) &&
	       copy(true, word, &(uint64_t){update(context, *original)}, sizeof *word, true);
}

/* Asking first whether it is writable spares a debugger all but the rare fault. */
bool pages_update_word(struct pages *pinned, uint64_t *word, word_update *update, const void *context,
		       uint64_t *original)
{
	lock_take(&guarded_words);

	bool is_done = begin_access(pinned, word, sizeof *word) &&
		       ((is_writable(word) && reach_word(word, update, context, original)) ||
			(pinned && update_protected(word, update, context, original)));

	end_access(pinned);
	lock_release(&guarded_words);
	return is_done;
}
