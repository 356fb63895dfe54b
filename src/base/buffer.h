/* Scratch buffers that connections borrow only while they hold bytes, so that idle ones cost nothing.
 * Each thread keeps a few, so borrowing takes no lock and seldom allocates. */
#pragma once

#include <stdint.h>

/* Holds the longest MPA frame with its markers, and most of another. */
enum { BUFFER_SIZE = 128 * 1024 - 64 };

/* NULL if out of memory. */
uint8_t *buffer_borrow(void);

/* Any thread may return it. NULL is ignored. */
void buffer_return(uint8_t *buffer);
