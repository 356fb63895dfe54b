#include "base/module.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

void locate_module(const char *file, char *path, size_t room)
{
	static const char here;
	Dl_info library;
	const char *slash = dladdr(&here, &library) ? strrchr(library.dli_fname, '/') : NULL;

	if (strchr(file, '/') || !slash)
		snprintf(path, room, "%s", file);
	else
		snprintf(path, room, "%.*s/roi/%s", (int)(slash - library.dli_fname), library.dli_fname,
			 file);
}
