/* Writing to the program's standard error, which may be full, stopped or without a reader. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* False if some of the text was not taken. It waits for room for at most 100 ms, and after such a wait
 * has failed, not at all until a text gets through. It raises no signal, changes no flag of the stream,
 * takes no lock and is no cancellation point. */
bool stderr_write(const char *text, size_t length);
