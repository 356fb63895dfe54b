/* Finding the modules that are installed with the library. */
#pragma once

#include <stddef.h>

#define CHECKER_MODULE "libroi-check.so"
#define MANAGER_MODULE "libroi-manager.so"
#define SCTP_MODULE "libroi-link-sctp.so"
#define TLS_MODULE "libroi-tls.so"

/* Those that a build leaves out if it lacks their libraries. One with no file ends the list. */
extern const struct optional_module {
	const char *name, *file, *absence;
} optional_modules[];

/* A bare name is a file in the directory roi/ beside the library that calls this. */
void locate_module(const char *file, char *path, size_t room);

/* Says what is missing, if `path` names an optional module that is not there. Otherwise NULL. */
const char *module_absence(const char *path);

/* Why dlopen() or dlsym() has just failed on the module at `path`. */
const char *module_error(const char *path);
