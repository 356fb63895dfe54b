/* This file is never instrumented: see call_handler. */
#include "base/guest/intercept.h"

#include "base/error.h"
#include "base/guest/detour.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <gnu/lib-names.h>
#include <gnu/libc-version.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>

enum { CALL_NUMBERS = 512 };

extern void *__curbrk;

static call_handler *_Atomic handlers[CALL_NUMBERS];

static inline bool is_handled(struct system_call *call)
{
	call_handler *handler =
		(unsigned long)call->number < CALL_NUMBERS ? handlers[call->number] : NULL;

	return UNLIKELY(handler) && handler(call);
}

/* What stands in for libc's functions. */

static long new_syscall(long number, long a, long b, long c, long d, long e, long f)
{
	struct system_call call = {number, {a, b, c, d, e, f}, 0};

	return with_errno(is_handled(&call) ? call.result : system_call_run(&call));
}

static long new_mmap(long address, long length, int protection, int flags, int fd, long offset)
{
	return new_syscall(SYS_mmap, address, length, protection, flags, fd, offset);
}

static long new_munmap(long address, long length)
{
	return new_syscall(SYS_munmap, address, length, 0, 0, 0, 0);
}

/* The last argument is there only with some flags. */
static long new_mremap(long address, long length, long new_length, int flags, long new_address)
{
	return new_syscall(SYS_mremap, address, length, new_length, flags,
			   flags & ~MREMAP_MAYMOVE ? new_address : 0, 0);
}

static long new_mprotect(long address, long length, int protection)
{
	return new_syscall(SYS_mprotect, address, length, protection, 0, 0, 0);
}

static long new_pkey_mprotect(long address, long length, int protection, int key)
{
	return key == -1 ? new_mprotect(address, length, protection)
			 : new_syscall(SYS_pkey_mprotect, address, length, protection, key, 0, 0);
}

static long new_madvise(long address, long length, int advice)
{
	return new_syscall(SYS_madvise, address, length, advice, 0, 0, 0);
}

static long new_shmat(int id, long address, int flags)
{
	return new_syscall(SYS_shmat, id, address, flags, 0, 0, 0);
}

static long new_shmdt(long address)
{
	return new_syscall(SYS_shmdt, address, 0, 0, 0, 0, 0);
}

static int new_brk(long end)
{
	__curbrk = (void *)new_syscall(SYS_brk, end, 0, 0, 0, 0, 0);
	if ((uintptr_t)__curbrk >= (uintptr_t)end)
		return 0;
	errno = ENOMEM;
	return -1;
}

static long new_close(int fd)
{
	pthread_testcancel();
	return new_syscall(SYS_close, fd, 0, 0, 0, 0, 0);
}

static long new_close_range(unsigned first, unsigned last, int flags)
{
	return new_syscall(SYS_close_range, first, last, flags, 0, 0, 0);
}

static long new_dup3(int from, int to, int flags)
{
	return new_syscall(SYS_dup3, from, to, flags, 0, 0, 0);
}

static long new_dup2(int from, int to)
{
#ifdef SYS_dup2
	return new_syscall(SYS_dup2, from, to, 0, 0, 0, 0);
#else
	if (from != to)
		return new_dup3(from, to, 0);
	return new_syscall(SYS_fcntl, from, F_GETFD, 0, 0, 0, 0) < 0 ? -1 : to;
#endif
}

static long new_bind(int fd, long address, unsigned length)
{
	return new_syscall(SYS_bind, fd, address, length, 0, 0, 0);
}

static long new_listen(int fd, int backlog)
{
	return new_syscall(SYS_listen, fd, backlog, 0, 0, 0, 0);
}

static long new_unshare(int flags)
{
	return new_syscall(SYS_unshare, flags, 0, 0, 0, 0, 0);
}

static void new_exit(int status)
{
	new_syscall(SYS_exit_group, status, 0, 0, 0, 0, 0);
	for (;;)
		SYSTEM_CALL(SYS_exit, status);
}

static long new_execve(long path, long arguments, long environment)
{
	return new_syscall(SYS_execve, path, arguments, environment, 0, 0, 0);
}

static long new_execveat(int directory, long path, long arguments, long environment, int flags)
{
	return new_syscall(SYS_execveat, directory, path, arguments, environment, flags, 0);
}

static long new_fexecve(int fd, long arguments, long environment)
{
	if (fd >= 0 && arguments && environment)
		return new_execveat(fd, (long)"", arguments, environment, AT_EMPTY_PATH);
	errno = EINVAL;
	return -1;
}

/* Some libraries that divert brk() and sbrk() go on to the kernel by a bare instruction. So these two
 * go in front of theirs. */

static long (*_Atomic their_brk)(long end), (*_Atomic their_sbrk)(long change);

static bool refuses_break(long end)
{
	if (!is_handled(&(struct system_call){SYS_brk, {end}, 0}))
		return false;
	errno = ENOMEM;
	return true;
}

static long before_their_brk(long end)
{
	return refuses_break(end) ? -1 : their_brk(end);
}

static long before_their_sbrk(long change)
{
	return change < 0 && refuses_break(SYSTEM_CALL(SYS_brk, 0) + change) ? -1 : their_sbrk(change);
}

static struct wrapper {
	long number;
	const char *name;
	void *replacement;   /* NULL if libc's own goes through another of these */
	bool is_libpthreads; /* which has copies of its own before glibc 2.34 */
	void *in_front;
	long (*_Atomic *theirs)(long);

	void *_Atomic function; /* once it is wanted */
	_Atomic uint64_t entry; /* its first bytes, as they were left */
} wrappers[] = {
#define WRAPPER(call, ...)                                                                  \
	{                                                                                   \
		.number = SYS_##call, .name = #call, .replacement = new_##call, __VA_ARGS__ \
	}
	{.number = -1, .name = "syscall", .replacement = new_syscall},
	WRAPPER(mmap),
	WRAPPER(munmap),
	WRAPPER(mremap),
	WRAPPER(mprotect),
	WRAPPER(pkey_mprotect),
	WRAPPER(madvise),
	WRAPPER(shmat),
	WRAPPER(shmdt),
	WRAPPER(brk, .in_front = before_their_brk, .theirs = &their_brk),
	{.number = SYS_brk, .name = "sbrk", .in_front = before_their_sbrk, .theirs = &their_sbrk},
	WRAPPER(close),
	WRAPPER(close, .is_libpthreads = true),
	WRAPPER(close_range),
	WRAPPER(dup3),
	{.number = SYS_dup3, .name = "dup2", .replacement = new_dup2},
	WRAPPER(bind),
	WRAPPER(listen),
	WRAPPER(unshare),
	{.number = SYS_exit_group, .name = "_exit", .replacement = new_exit},
	WRAPPER(execve),
	WRAPPER(execveat),
	{.number = SYS_execveat, .name = "fexecve", .replacement = new_fexecve},
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static void *libc, *libpthread;

static uint64_t entry_of(const struct wrapper *wrapper)
{
	return *(const volatile uint64_t *)wrapper->function;
}

static bool divert(struct wrapper *wrapper)
{
	void *target = detour_target(wrapper->function);
	void *wanted = target ? NULL : wrapper->replacement;

	if (target && wrapper->in_front && target != wrapper->replacement &&
	    target != wrapper->in_front && !detour_is_marked(wrapper->function)) {
		*wrapper->theirs = (long (*)(long))target;
		wanted = wrapper->in_front;
	}

	bool diverted = !wanted || detour_install(wrapper->function, wanted);

	wrapper->entry = entry_of(wrapper);
	return diverted;
}

/* A function that this libc lacks is reached through syscall(). */
static bool divert_all(long number)
{
	for (struct wrapper *wrapper = wrappers; wrapper < wrappers + COUNT_OF(wrappers); wrapper++) {
		if (wrapper->number != number)
			continue;

		void *library = wrapper->is_libpthreads ? libpthread : libc;

		if (!wrapper->function && library)
			wrapper->function = dlsym(library, wrapper->name);
		if (wrapper->function && !divert(wrapper))
			return false;
	}
	return true;
}

static bool answer_probe(struct system_call *call)
{
	call->result = -ENOTRECOVERABLE;
	return call->arguments[0] == (long)answer_probe;
}

NEVER_INLINE bool probe_is_answered(void)
{
	long (*volatile libc_syscall)(long, ...) = (long (*)(long, ...))wrappers->function;

	return libc_syscall(SYS_getppid, answer_probe) < 0;
}

/* An emulator may go on running its translation of the old code, so the probe is run before too. */
static bool can_divert(void)
{
	static enum { UNTRIED, WORKS, REFUSED, IGNORED } state;
	static int error;

	if (state == UNTRIED) {
		libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);
		if (strverscmp(gnu_get_libc_version(), "2.34") < 0)
			libpthread = dlopen(LIBPTHREAD_SO, RTLD_LAZY | RTLD_NOLOAD);
		wrappers->function = dlsym(libc, wrappers->name);
		probe_is_answered();
		handlers[SYS_getppid] = answer_probe;
		state = !divert(wrappers) ? REFUSED : probe_is_answered() ? WORKS : IGNORED;
		error = errno;
		handlers[SYS_getppid] = NULL;
	}
	if (state == REFUSED)
		fail_errno(error, "cannot change libc's code");
	else if (state == IGNORED)
		fail(ROI_NOT_SUPPORTED, "changes to libc's code have no effect");
	return state == WORKS;
}

static void free_mutex(void)
{
	mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static void follow_forks(void)
{
	pthread_atfork(NULL, NULL, free_mutex);
}

bool intercept(long number, call_handler *handler)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, follow_forks);
	pthread_mutex_lock(&mutex);

	bool works = can_divert();

	if (works) {
		handlers[number] = handler;
		works = divert_all(number);
		if (!works)
			fail_errno(errno, "cannot change libc's code");
	}
	pthread_mutex_unlock(&mutex);
	return works;
}

void intercept_renew(void)
{
	for (struct wrapper *wrapper = wrappers; wrapper < wrappers + COUNT_OF(wrappers); wrapper++) {
		if (LIKELY(!wrapper->function || wrapper->entry == entry_of(wrapper)))
			continue;
		pthread_mutex_lock(&mutex);
		divert(wrapper);
		pthread_mutex_unlock(&mutex);
	}
}
