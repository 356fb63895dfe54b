#include "base/module.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define OPTIONAL(name, file, what, libraries)                                                \
	{                                                                                    \
		"module-" name, file,                                                        \
			"this roi lacks " what " (" file "); build it again with " libraries \
			" installed"                                                         \
	}

const struct optional_module optional_modules[] = {
	OPTIONAL("check", CHECKER_MODULE, "the checker", "libdw"),
	OPTIONAL("manager", MANAGER_MODULE, "the manager", "libcurl and inih"),
	OPTIONAL("sctp", SCTP_MODULE, "the SCTP link", "usrsctp"),
	OPTIONAL("tls", TLS_MODULE, "TLS", "OpenSSL 3's static libraries"),
	{0},
};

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

const char *module_absence(const char *path)
{
	for (const struct optional_module *module = optional_modules; module->file; module++)
		if (!strcmp(basename(path), module->file) && access(path, F_OK) && errno == ENOENT)
			return module->absence;
	return NULL;
}

const char *module_error(const char *path)
{
	const char *error = dlerror(), *absence = module_absence(path);

	return absence ? absence : error;
}
