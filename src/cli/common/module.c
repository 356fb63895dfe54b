#include "cli/common/module.h"

#include "cli/common/output.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PLACE_SIZE = 2 * PATH_MAX };

/* Leaves in `place` the last that it tried. */
static bool search(const char *name, char place[PLACE_SIZE], char path[PATH_MAX])
{
	static const char *const library_directories[] = {"../lib", LIBDIR_FROM_BINDIR};
	char self[PATH_MAX];

	snprintf(place, PLACE_SIZE, "/proc/self/exe");
	if (!realpath(place, self))
		return false;
	const char *directory = dirname(self);
	for (size_t i = 0; i < COUNT_OF(library_directories); i++) {
		snprintf(place, PLACE_SIZE, "%s/%s/roi/%s", directory, library_directories[i], name);
		if (realpath(place, path) && !access(path, R_OK))
			return true;
	}
	return false;
}

int find_module(const char *name, char path[PATH_MAX])
{
	char place[PLACE_SIZE];

	if (search(name, place, path))
		return EXIT_SUCCESS;

	const char *cause = strerror(errno), *absence = module_absence(place);

	if (absence)
		return complain(EXIT_FAILURE, "%s", absence);
	return complain(
		EXIT_FAILURE,
		"cannot read %s: %s; keep /proc mounted, and roi's bin and lib directories together",
		place, cause);
}

const char *why_no_module(const char *name)
{
	char place[PLACE_SIZE], path[PATH_MAX];

	return search(name, place, path) ? NULL : module_absence(place);
}
