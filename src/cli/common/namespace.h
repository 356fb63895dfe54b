/* Joining another process's namespaces. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* `kind` is its name in /proc/PID/ns. False with errno. */
bool enter_namespace(pid_t member, const char *kind);
