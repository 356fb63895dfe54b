/* The files in lib/roi. */
#pragma once

#include "base/module.h"

#include <limits.h>

/* Looks beside the command, so that a build tree works and an install can be moved. Returns the exit
 * status, having complained if it is not 0. */
int find_module(const char *name, char path[PATH_MAX]);

/* Says what is missing, if this roi was built without the module. Otherwise NULL. */
const char *why_no_module(const char *name);
