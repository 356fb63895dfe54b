#include "drivers/soft/memory/pages.h"

#include "base/fd.h"
#include "base/guest/intercept.h"
#include "drivers/soft/memory/mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

enum { WORD_BITS = sizeof(unsigned long) * CHAR_BIT };

static size_t index_of(const struct pages *pages, uintptr_t address)
{
	return (address - pages->range.start) / (size_t)getpagesize();
}

static size_t bitmap_size(const struct pages *pages)
{
	return (index_of(pages, pages->range.end) / WORD_BITS + 1) * sizeof(unsigned long);
}

/* Not from malloc(), which may be the caller. */
static atomic_ulong *map_bitmap(const struct pages *pages)
{
	long address = SYSTEM_CALL(SYS_mmap, 0, (long)bitmap_size(pages), PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	return address > 0 ? (atomic_ulong *)address : NULL;
}

void pages_lose(struct pages *pages, uintptr_t start, uintptr_t end)
{
	bool is_part = start > pages->range.start || end < pages->range.end;

	if (is_part && !pages->lost)
		pages->lost = map_bitmap(pages);
	if (!is_part || !pages->lost) {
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

/* An emulator such as qemu-user says yes to any advice, even about the page at 0. */
static bool populating_is_real(void)
{
	static atomic_int answer; /* 0 until it is known */

	if (!answer)
		answer = SYSTEM_CALL(SYS_madvise, 0, 1, MADV_POPULATE_READ) ? 1 : -1;
	return answer > 0;
}

/* Kernels before 5.14 cannot populate, and none can in a device's mapping. */
bool pages_usable(void *memory, size_t length, bool for_writing)
{
	uintptr_t start = (uintptr_t)memory, end = start + length;
	size_t skew = start % (size_t)getpagesize();
	long error = -ENOSYS;

	if (!length || end < start)
		return !length;
	if (populating_is_real())
		error = SYSTEM_CALL(SYS_madvise, (long)(start - skew), (long)(length + skew),
				    for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
	return !error ||
	       (error != -ENOMEM && error != -EFAULT && mappings_allow(start, end, for_writing));
}

/* The kernel reaches the local side as any system call does, and pins the remote one: so the
 * program's memory is the local side. */
static long copy_as_argument(void *memory, void *bytes, size_t length, bool to_memory)
{
	return SYSTEM_CALL(to_memory ? SYS_process_vm_readv : SYS_process_vm_writev, gettid(),
			   (long)&(struct iovec){memory, length}, 1,
			   (long)&(struct iovec){bytes, length}, 1, 0);
}

/* As a debugger does, past the pages' protection. */
static bool copy_by_force(void *memory, void *bytes, size_t length, bool to_memory)
{
	int fd =
		FD_OWN((int)syscall(SYS_openat, AT_FDCWD, "/proc/thread-self/mem", O_RDWR | O_CLOEXEC));
	long copied = FD_USE(fd, SYSTEM_CALL(to_memory ? SYS_pwrite64 : SYS_pread64, number,
					     (long)bytes, (long)length, (long)memory));

	fd_close(fd);
	return copied == (long)length;
}

bool pages_copy(const struct pages *pinned, void *memory, void *bytes, size_t length, bool to_memory)
{
	if (pinned && pages_are_lost(pinned, memory, length))
		return false;

	long copied = copy_as_argument(memory, bytes, length, to_memory);
	bool call_is_refused = copied < 0 && copied != -EFAULT;

	if (copied == (long)length)
		return true;
	return (pinned || (call_is_refused && pages_usable(memory, length, to_memory))) &&
	       copy_by_force(memory, bytes, length, to_memory);
}

/* The kernel adds 0 to it, atomically. */
bool pages_word_is_writable(void *word)
{
	int unwaited = 0;

	return SYSTEM_CALL(SYS_futex, (long)&unwaited, FUTEX_WAKE_OP_PRIVATE, 0, 0, (long)word,
			   FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, -1)) >= 0;
}
