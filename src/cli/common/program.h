/* What can be learnt of a program before it runs. */
#pragma once

#include <stdbool.h>

/* Whether PATH leads to a file of this name, executable or not. */
bool program_exists(const char *name);

/* Why the loader will not preload into the program that execvp() would find for `name`, as a phrase
 * that follows the name. NULL if it will, or if that cannot be told. */
const char *preload_obstacle(const char *name);
