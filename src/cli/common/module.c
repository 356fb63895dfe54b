#include "cli/common/module.h"

#include "cli/common/output.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int find_module(const char *name, char path[PATH_MAX])
{
	static const char *const library_directories[] = {"../lib", LIBDIR_FROM_BINDIR};
	char self[PATH_MAX], candidate[2 * PATH_MAX];

	if (!realpath("/proc/self/exe", self))
		return complain(EXIT_FAILURE, "cannot find my own path in /proc: %s", strerror(errno));
	const char *directory = dirname(self);
	for (size_t i = 0; i < COUNT_OF(library_directories); i++) {
		snprintf(candidate, sizeof(candidate), "%s/%s/roi/%s", directory,
			 library_directories[i], name);
		if (realpath(candidate, path) && !access(path, R_OK))
			return EXIT_SUCCESS;
	}
	return complain(EXIT_FAILURE, "cannot read %s: %s; keep roi's bin and lib directories together",
			candidate, strerror(errno));
}
