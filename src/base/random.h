/* Unpredictable bytes, for keys and tokens. */
#pragma once

#include <stddef.h>

void random_fill(void *bytes, size_t length);
