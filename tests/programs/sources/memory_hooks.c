/* A library to preload, which starts the memory hooks that HOOKS names: before roi starts, or with
 * HOOKS_LATE after. Where their makers let it be seen, it prints how many unmappings they saw. */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long seen;

static void count(void)
{
	__atomic_add_fetch(&seen, 1, __ATOMIC_RELAXED);
}

static void *find(const char *library, const char *name)
{
	void *symbol = dlsym(dlopen(library, RTLD_NOW), name);

	if (!symbol) {
		fprintf(stderr, "%s\n", dlerror());
		exit(1);
	}
	return symbol;
}

#define CALL(library, name, ...) ((int (*)())find(library, name))(__VA_ARGS__)

static int start_ucx(void)
{
	enum { VM_UNMAPPED = 1 << 17 };

	find("libucs.so.0", "ucs_status_string");
	return (char)CALL("libucm.so.0", "ucm_set_event_handler", VM_UNMAPPED, 0, count, NULL);
}

static int start_open_mpi(void)
{
	const char *opal = "libopen-pal.so.40";

	return CALL(opal, "opal_init", NULL, NULL) ||
	       CALL(opal, "mca_base_framework_open", find(opal, "opal_memory_base_framework"), 0) ||
	       CALL(opal, "opal_mem_hooks_register_release", count, NULL);
}

__attribute__((constructor)) static void start(void)
{
	if (getenv("HOOKS_LATE"))
		ibv_free_device_list(ibv_get_device_list(NULL));
	if (strcmp(getenv("HOOKS"), "ucx") ? start_open_mpi() : start_ucx())
		exit(1);
}

__attribute__((destructor)) static void report(void)
{
	printf("their hooks saw %ld\n", seen);
}
