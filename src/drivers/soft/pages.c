#include "drivers/soft/pages.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#define MADV_POPULATE_WRITE 23
#endif

/* The slow way, for kernels before 5.14 and for device mappings, which cannot be populated. */
static bool listed_in_maps(uintptr_t from, uintptr_t to, bool for_writing)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char *line = NULL;
	size_t room = 0;

	if (!maps)
		return false;
	while (from < to && getline(&line, &room, maps) > 0) {
		char *at;
		uintptr_t start = strtoumax(line, &at, 16), end = strtoumax(at + 1, &at, 16);

		if (end <= from)
			continue;
		if (start > from || at[1] != 'r' || (for_writing && at[2] != 'w'))
			break;
		from = end;
	}
	free(line);
	fclose(maps);
	return from >= to;
}

/* An emulator such as qemu-user says yes to any advice, even about the page at 0. */
static bool populating_is_real(void)
{
	static atomic_int answer; /* 0 until it is known */

	if (!answer)
		answer = madvise(NULL, 1, MADV_POPULATE_READ) ? 1 : -1;
	return answer > 0;
}

bool pages_usable(void *memory, size_t length, bool for_writing)
{
	uintptr_t start = (uintptr_t)memory, end = start + length;
	size_t skew = start % (size_t)getpagesize();

	if (!length)
		return true;
	if (end < start)
		return false;
	if (!populating_is_real())
		return listed_in_maps(start, end, for_writing);
	if (!madvise((char *)memory - skew, length + skew,
		     for_writing ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
		return true;
	return errno != ENOMEM && errno != EFAULT && listed_in_maps(start, end, for_writing);
}

/* Where a sandbox refuses the copying calls, the pages are checked just before an ordinary copy. */
static bool copy_through_kernel(void *plain, void *guarded, size_t length, bool to_guarded)
{
	struct iovec local = {plain, length}, remote = {guarded, length};
	ssize_t copied = to_guarded ? process_vm_writev(gettid(), &local, 1, &remote, 1, 0)
				    : process_vm_readv(gettid(), &local, 1, &remote, 1, 0);

	if (copied >= 0 || errno == EFAULT)
		return copied == (ssize_t)length;
	if (!pages_usable(guarded, length, to_guarded))
		return false;
	memcpy(to_guarded ? guarded : plain, to_guarded ? plain : guarded, length);
	return true;
}

bool pages_read(void *to, const void *guarded, size_t length)
{
	return copy_through_kernel(to, (void *)guarded, length, false);
}

bool pages_write(void *guarded, const void *from, size_t length)
{
	return copy_through_kernel((void *)from, guarded, length, true);
}
