#include "verbs/rebind/thread_sanitizer.h"

#include "base/util.h"
#include "verbs/rebind/library.h"

#include <dlfcn.h>
#include <fnmatch.h>
#include <roi/roi.h>
#include <stdlib.h>
#include <sys/mman.h>

/* NULL without the sanitizer. */
#define FROM_SANITIZER(name) __asm__(#name) __attribute__((weak, visibility("default")))
void release(void *object) FROM_SANITIZER(__tsan_release);
void acquire(void *object) FROM_SANITIZER(__tsan_acquire);
void begin_ignoring(const char *file, int line) FROM_SANITIZER(AnnotateIgnoreWritesBegin);
void end_ignoring(const char *file, int line) FROM_SANITIZER(AnnotateIgnoreWritesEnd);

/* One for the process, since a request may cause a completion on any queue, by way of a peer. */
static long device_order;

static bool is_needed(void)
{
	return !ROI_THREAD_SANITIZED && release && acquire && begin_ignoring && end_ignoring;
}

void thread_sanitizer_note_request(void)
{
	if (is_needed())
		release(&device_order);
}

void thread_sanitizer_note_result(void)
{
	if (is_needed())
		acquire(&device_order);
}

/* A wrapper calls the original by a pointer, since its name now leads to the wrapper. Every argument
 * is an integer or a pointer, and so travels as a long. */
typedef long any_function(long a, long b, long c, long d, long e, long f);

#define REQUEST(name)                                                              \
	static any_function *original_##name;                                      \
	static long wrapped_##name(long a, long b, long c, long d, long e, long f) \
	{                                                                          \
		release(&device_order);                                            \
		return original_##name(a, b, c, d, e, f);                          \
	}

/* The sanitizer must know of memory that comes and goes, but takes that for a write. */
#define UNSEEN(name)                                                               \
	static any_function *original_##name;                                      \
	static long wrapped_##name(long a, long b, long c, long d, long e, long f) \
	{                                                                          \
		begin_ignoring(__FILE__, __LINE__);                                \
		long result = original_##name(a, b, c, d, e, f);                   \
		end_ignoring(__FILE__, __LINE__);                                  \
		return result;                                                     \
	}

#define REQUESTS(X)      \
	X(roi_post_send) \
	X(roi_post_receive) X(roi_srq_post) X(roi_cq_arm) X(roi_qp_modify) X(roi_srq_modify)

#define ALLOCATIONS(X) \
	X(malloc)      \
	X(calloc)      \
	X(realloc)     \
	X(reallocarray) X(aligned_alloc) X(posix_memalign) X(free) X(strdup) X(mmap) X(mmap64) X(munmap)

REQUESTS(REQUEST)
ALLOCATIONS(UNSEEN)

static __typeof__(roi_cq_poll) *original_roi_cq_poll;
static __typeof__(roi_notifier_get) *original_roi_notifier_get;

static roi_status wrapped_roi_cq_poll(roi_cq *cq, roi_completion *completions, uint32_t room,
				      uint32_t *count)
{
	roi_status status = original_roi_cq_poll(cq, completions, room, count);

	if (!status && *count)
		acquire(&device_order);
	return status;
}

static roi_status wrapped_roi_notifier_get(roi_notifier *notifier, int timeout_ms, roi_cq **cq,
					   void **context)
{
	roi_status status = original_roi_notifier_get(notifier, timeout_ms, cq, context);

	if (!status)
		acquire(&device_order);
	return status;
}

#define ROW(name) {#name, wrapped_##name, (void **)&original_##name},

static const struct {
	const char *name;
	void *wrapper, **original;
} wrappers[] = {REQUESTS(ROW) ALLOCATIONS(ROW) ROW(roi_cq_poll) ROW(roi_notifier_get)};

static void *wrap(const struct symbol *symbol)
{
	for (size_t i = 0; i < COUNT_OF(wrappers); i++) {
		if (strcmp(wrappers[i].name, symbol->name) != 0)
			continue;
		if (!*wrappers[i].original)
			*wrappers[i].original = dlsym(RTLD_DEFAULT, symbol->name);
		return *wrappers[i].original ? wrappers[i].wrapper : NULL;
	}
	return NULL;
}

static bool matches_any(const char *name, const char *const *patterns, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (!fnmatch(patterns[i], name, 0))
			return true;
	return false;
}

/* The sanitizer keeps track of threads, locks, libraries and the stack. It also holds back the
 * program's signal handlers during a wait that it does not know of. */
static bool must_be_seen(const char *name)
{
	/* Not a lock's making or destroying, which would count as writes. Its first use is enough. */
	static const char *const patterns[] = {
		"pthread_create",
		"pthread_*join*",
		"pthread_detach",
		"pthread_once",
		"pthread_*_*lock",
		"pthread_cond_*wait",
		"pthread_cond_signal",
		"pthread_cond_broadcast",
		"sem_post",
		"sem_*wait",
		"*poll",
		"*poll_chk",
		"sigaction",
		"*jmp*",
		"dl*",
		"*exit",
		"*fork",
		"abort",
		"malloc_*",
		"__cxa_*",
		"__tls_*",
	};

	return matches_any(name, patterns, COUNT_OF(patterns));
}

static void *choose_for_libc(const struct symbol *symbol)
{
	if (symbol->is_defined || !symbol->is_function || !starts_with(symbol->version, "GLIBC_") ||
	    must_be_seen(symbol->name))
		return NULL;

	void *wrapper = wrap(symbol);

	/* Asking for a version passes over the sanitizer's definitions, which have none. */
	return wrapper ? wrapper : dlvsym(RTLD_DEFAULT, symbol->name, symbol->version);
}

static void *choose_for_face(const struct symbol *symbol)
{
	return starts_with(symbol->name, "roi_") ? wrap(symbol) : choose_for_libc(symbol);
}

/* librdmacm and usrsctp. Their calls on descriptors must still reach the hooks, and their waits are the
 * program's. */
static void *choose_for_helper(const struct symbol *symbol)
{
	static const char *const patterns[] = {"*mem*", "*str*", "*alloc*", "free", "pthread_*"};

	return matches_any(symbol->name, patterns, COUNT_OF(patterns)) ? choose_for_libc(symbol) : NULL;
}

void thread_sanitizer_adopt(const struct library *library)
{
	if (!is_needed())
		return;
	if (starts_with(library->name, "libroi-verbs."))
		library_rebind(library, choose_for_face);
	else if (starts_with(library->name, "libroi.") || starts_with(library->name, "libroi-"))
		library_rebind(library, choose_for_libc);
	else if (starts_with(library->name, "librdmacm") || starts_with(library->name, "libusrsctp."))
		library_rebind(library, choose_for_helper);
}
