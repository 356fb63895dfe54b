/* The files in lib/roi. */
#pragma once

#include <limits.h>

/* Looks beside the command, so that a build tree works and an install can be moved. Returns the exit
 * status, having complained if it is not 0. */
int find_module(const char *name, char path[PATH_MAX]);
