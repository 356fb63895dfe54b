/* Finding the modules that are installed with the library. */
#pragma once

#include <stddef.h>

/* A bare name is a file in the directory roi/ beside the library that calls this. */
void locate_module(const char *file, char *path, size_t room);
