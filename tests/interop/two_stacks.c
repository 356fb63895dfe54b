/* Puts the two ends of every SCTP association on different stacks, for suites that have both ends in
 * one process. It takes the place of the link's module, and loads two copies of the real one from the
 * folder in TWO_STACKS. One listens, on the stack that sctp-stack names. The other dials, on the other
 * stack. Like two processes, the copies share no lock, thread or association. */
#include "link/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static struct settings of_dialler;

static const struct settings *dialler_settings(void)
{
	return &of_dialler;
}

static const struct link_transport *start_copy(const char *name, const struct link_services *services)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/%s", getenv("TWO_STACKS"), name);

	void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
	const struct link_module *module = handle ? dlsym(handle, "roi_link_module") : NULL;

	if (!module) {
		fprintf(stderr, "two stacks: %s\n", dlerror());
		abort();
	}
	return module->start(services);
}

static const struct link_transport *start(const struct link_services *services)
{
	static struct link_services for_dialler;
	static struct link_transport both;

	of_dialler = *services->settings();
	of_dialler.sctp_stack =
		of_dialler.sctp_stack == SCTP_STACK_USER ? SCTP_STACK_KERNEL : SCTP_STACK_USER;
	for_dialler = *services;
	for_dialler.settings = dialler_settings;
	both = *start_copy("listener.so", services);
	both.dial = start_copy("dialler.so", &for_dialler)->dial;
	return &both;
}

__attribute__((visibility("default"))) const struct link_module roi_link_module = {ROI_VERSION, start};
