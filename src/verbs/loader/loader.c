/* Standing in for the stock library before the dynamic loader.
 *
 * Preloading wins only the look-ups that start in the global scope, and only for the names that we
 * know. The rest are put right here, after a library is relocated and before its constructors run. */
#include "verbs/core/face.h"
#include "verbs/loader/newer.h"
#include "verbs/rebind/library.h"
#include "verbs/rebind/thread_sanitizer.h"

#include <dlfcn.h>
#include <errno.h>

enum { SHORTEST_HASH = 6 };

typedef void *open_function(const char *file, int flags);

#define START_NOTICE "__gmon_start__"

/* Each library's _init() calls this, for the sake of profilers. The loader gives no other notice at
 * that point, short of auditing the whole process. */
EXPORT void library_starts(void) __asm__(START_NOTICE);

static struct library self;

/* The loader counts the libraries that it has ever added. These many have been seen to. */
static unsigned long long adopted;

/* This thread's latest dlopen(), until its libraries have been seen to. */
static _Thread_local struct {
	bool is_pending, binds_deep;
	unsigned long long added_before;
} opening __attribute__((tls_model("initial-exec")));

/* libibverbs.so, with any version after it, and any hashes that bundling has put before the dot. */
static bool is_libibverbs(const char *path)
{
	const char *at = file_name(path);

	if (!starts_with(at, "libibverbs"))
		return false;
	at += strlen("libibverbs");
	for (size_t digits;
	     *at == '-' && (digits = strspn(at + 1, "0123456789abcdef")) >= SHORTEST_HASH;)
		at += 1 + digits;
	if (!starts_with(at, ".so"))
		return false;
	at += strlen(".so");
	return !*at || (*at == '.' && !at[strspn(at, ".0123456789")]);
}

/* The first ABI's forms are left to the stock library, which adapts them and calls ours. */
static void *choose_newer(const struct symbol *symbol)
{
	if (!starts_with(symbol->version, "IBVERBS_") ||
	    starts_with(symbol->version, "IBVERBS_PRIVATE") ||
	    !strcmp(symbol->version, "IBVERBS_1.0") || !symbol->is_function ||
	    library_find(&self, symbol))
		return NULL;
	return newer_verb(symbol->name);
}

static void *choose_verb(const struct symbol *symbol)
{
	void *ours = library_find(&self, symbol);

	return ours ? ours : choose_newer(symbol);
}

/* A plug-in keeps what it or its other libraries define, which is what RTLD_DEEPBIND is for. */
static void *choose_for_deep_binding(const struct symbol *symbol)
{
	if (starts_with(symbol->version, "IBVERBS_") ||
	    (!symbol->is_defined && !*symbol->version && strstr(symbol->name, "ibv_")))
		return choose_verb(symbol);
	if (!symbol->is_defined && starts_with(symbol->version, "GLIBC_"))
		return library_find(&self, symbol);
	return NULL;
}

static void *choose_start_notice(const struct symbol *symbol)
{
	return strcmp(symbol->name, START_NOTICE) != 0 ? NULL : library_starts;
}

static void adopt(const struct library *library)
{
	/* A program linked with -pg defines it too, and calls its own directly. */
	if (!*library->name && dlsym(RTLD_DEFAULT, START_NOTICE) != library_starts)
		library_redefine(library, choose_start_notice);
	if (is_libibverbs(library->name))
		library_redefine(library, choose_verb);
	if (opening.binds_deep)
		library_rebind(library, choose_for_deep_binding);
	else if (library_needs(library, "IBVERBS_"))
		library_rebind(library, choose_newer);
	thread_sanitizer_adopt(library);
}

struct census {
	unsigned long long added, present, position;
};

static int note_added(struct dl_phdr_info *info, size_t size, void *added)
{
	(void)size;
	*(unsigned long long *)added = info->dlpi_adds;
	return true;
}

static int count_library(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct census *census = argument;
	struct library library;

	(void)size;
	census->added = info->dlpi_adds;
	census->present++;
	if (!self.name && library_read(&library, info) && library_holds(&library, &self))
		self = library;
	return false;
}

/* New libraries are at the end of the list. */
static int adopt_if_new(struct dl_phdr_info *info, size_t size, void *argument)
{
	struct census *census = argument;
	unsigned long long new = census->added - MAX(adopted, opening.added_before);
	struct library library;

	(void)size;
	if (census->position++ + new >= census->present && library_read(&library, info))
		adopt(&library);
	return false;
}

/* It runs before the first constructor, and then under the loader's lock in each dlopen(). */
__attribute__((constructor)) static void adopt_new_libraries(void)
{
	struct census census = {0};

	if (adopted && !opening.is_pending)
		return;

	int saved_errno = errno;

	dl_iterate_phdr(count_library, &census);
	dl_iterate_phdr(adopt_if_new, &census);
	adopted = census.added;
	opening.is_pending = false;
	errno = saved_errno;
}

void library_starts(void)
{
	adopt_new_libraries();
}

static __attribute__((noinline)) open_function *real_dlopen(void)
{
	static open_function *_Atomic real;

	if (!real)
		real = (open_function *)dlsym(RTLD_NEXT, "dlopen");
	return real;
}

/* Returns the file to open instead. */
static __attribute__((noinline)) const char *prepare_to_open(const char *file, int flags)
{
	Dl_info ours;

	opening.is_pending = true;
	opening.binds_deep = flags & RTLD_DEEPBIND;
	dl_iterate_phdr(note_added, &opening.added_before);
	return file && is_libibverbs(file) && dladdr(&self, &ours) ? ours.dli_fname : file;
}

/* The loader finds the caller's RUNPATH from the return address, so this must be a tail call. */
EXPORT void *dlopen(const char *file, int flags)
{
	file = prepare_to_open(file, flags);
	return real_dlopen()(file, flags);
}
