/* Diverting a function's entry, while other threads may be running it. The caller serialises calls. */
#pragma once

#include <stdbool.h>

/* Where the jump at the entry leads, whoever put it there, or NULL if there is none. */
void *detour_target(const void *function);

/* Whether that jump is of the form by which its makers recognise each other, and so must stay. */
bool detour_is_marked(const void *function);

/* Makes the function jump to `replacement`, for good. False with errno. */
bool detour_install(void *function, void *replacement);
