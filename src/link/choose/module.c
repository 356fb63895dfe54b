#include "link/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static const struct link_transport *sctp;
static char obstacle[CAUSE_SIZE];

static void load_sctp(void)
{
#define VALUE(name) name,
	static const struct link_services services = {LINK_SERVICES(VALUE)};
#undef VALUE
	Dl_info library;
	const char *slash = dladdr(&sctp, &library) ? strrchr(library.dli_fname, '/') : NULL;
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%.*sroi/libroi-link-sctp.so",
		 slash ? (int)(slash + 1 - library.dli_fname) : 0, slash ? library.dli_fname : "");

	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct link_module *module = handle ? dlsym(handle, "roi_link_module") : NULL;

	if (!module)
		snprintf(obstacle, sizeof obstacle, "%s", dlerror());
	else if (strcmp(module->version, ROI_VERSION) != 0)
		snprintf(obstacle, sizeof obstacle, "its module is from roi %s", module->version);
	else
		sctp = module->start(&services);
}

roi_status sctp_transport(const struct link_transport **transport)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load_sctp);
	*transport = sctp;
	return sctp ? ROI_OK : fail(ROI_BAD_SETTING, "cannot load the sctp link: %s", obstacle);
}
