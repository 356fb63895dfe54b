/* Standing in for the stock library before the dynamic loader. This file is always optimised and
 * never instrumented: see dlopen(). */
#include "base/log.h"
#include "verbs/objects.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

/* The last version in exports.map. */
enum { NEWEST_MINOR_VERSION = 18 };

typedef void *open_function(const char *file, int flags);

static __attribute__((noinline)) open_function *real_dlopen(void)
{
	static open_function *_Atomic real;

	if (!real)
		real = (open_function *)dlsym(RTLD_NEXT, "dlopen");
	return real;
}

static bool is_libibverbs(const char *file)
{
	const char *slash = strrchr(file, '/');

	return !strncmp(slash ? slash + 1 : file, "libibverbs", strlen("libibverbs"));
}

static __attribute__((noinline)) const char *substitute(const char *file)
{
	Dl_info self;

	if (file && is_libibverbs(file) && dladdr((void *)substitute, &self))
		return self.dli_fname;
	return file;
}

/* The loader finds the caller's RUNPATH from the return address, so this must be a tail call. */
EXPORT void *dlopen(const char *file, int flags)
{
	file = substitute(file);
	return real_dlopen()(file, flags);
}

/* The loader relocates some entries of the dynamic section, and leaves others as offsets. */
static const char *dynamic_entry(const struct link_map *library, ElfW(Sxword) tag)
{
	for (const ElfW(Dyn) *entry = library->l_ld; entry->d_tag != DT_NULL; entry++) {
		ElfW(Addr) value = entry->d_un.d_ptr;

		if (entry->d_tag == tag)
			return (const char *)(value < library->l_addr ? library->l_addr + value
								      : value);
	}
	return NULL;
}

static long newest_version(const struct link_map *library)
{
	static const char prefix[] = "IBVERBS_1.";
	const char *strings = dynamic_entry(library, DT_STRTAB);
	const char *at = dynamic_entry(library, DT_VERDEF);
	long newest = 0;

	while (strings && at) {
		const ElfW(Verdef) *version = (const void *)at;
		const char *name = strings + ((const ElfW(Verdaux) *)(at + version->vd_aux))->vda_name;

		if (!strncmp(name, prefix, strlen(prefix)))
			newest = MAX(newest, strtol(name + strlen(prefix), NULL, 10));
		at = version->vd_next ? at + version->vd_next : NULL;
	}
	return newest;
}

void loader_check_stock_library(void)
{
	void *stock = real_dlopen()("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);
	struct link_map *library;

	if (!stock) {
		dlerror();
		return;
	}
	if (!dlinfo(stock, RTLD_DI_LINKMAP, &library) && newest_version(library) > NEWEST_MINOR_VERSION)
		log_warn("%s has verbs newer than IBVERBS_1.%d; a program that calls them will crash",
			 library->l_name, NEWEST_MINOR_VERSION);
	dlclose(stock);
}
