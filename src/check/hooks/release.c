/* Hooks on the calls that give memory up. They only pass them on until the checker names an observer.
 */
#include "check/hooks/release.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT release_observer *_Atomic roi_release_observer;

static void (*_Atomic next_free)(void *block);
static void *(*_Atomic next_realloc)(void *block, size_t size);
static int (*_Atomic next_munmap)(void *start, size_t length);
static size_t (*_Atomic block_size)(void *block);

static bool in_one_library(void *a, void *b)
{
	Dl_info first, second;

	return dladdr(a, &first) && dladdr(b, &second) && first.dli_fbase == second.dli_fbase;
}

/* dlsym() may itself call free(), and that block is then lost. */
__attribute__((constructor)) static void find_next(void)
{
	static __thread volatile bool finding __attribute__((tls_model("initial-exec")));

	if (finding)
		return;
	finding = true;

	void *release = dlsym(RTLD_NEXT, "free"), *measure = dlsym(RTLD_NEXT, "malloc_usable_size");

	next_realloc = (void *(*)(void *, size_t))dlsym(RTLD_NEXT, "realloc");
	next_free = (void (*)(void *))release;
	next_munmap = (int (*)(void *, size_t))dlsym(RTLD_NEXT, "munmap");
	/* One allocator cannot measure another's blocks. */
	if (in_one_library(release, measure))
		block_size = (size_t(*)(void *))measure;
	finding = false;
}

static void tell(void *start, size_t length, bool unmaps)
{
	int saved_errno = errno;

	roi_release_observer((uintptr_t)start, length, unmaps);
	errno = saved_errno;
}

EXPORT void free(void *block)
{
	if (!next_free)
		find_next();
	if (block && roi_release_observer && block_size)
		tell(block, block_size(block), false);
	if (next_free)
		next_free(block);
}

/* A block that grows may move, so it counts as freed. */
EXPORT void *realloc(void *block, size_t size)
{
	if (!next_realloc)
		find_next();
	if (block && roi_release_observer && block_size && (!size || size > block_size(block)))
		tell(block, block_size(block), false);
	return next_realloc ? next_realloc(block, size) : NULL;
}

EXPORT int munmap(void *start, size_t length)
{
	if (roi_release_observer) {
		size_t page = (size_t)getpagesize();

		if ((uintptr_t)start % page == 0)
			tell(start, (length + page - 1) / page * page, true);
	}
	return next_munmap ? next_munmap(start, length) : (int)syscall(SYS_munmap, start, length);
}
