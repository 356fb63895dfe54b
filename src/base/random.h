/* Unpredictable bytes, for keys and tokens. */
#ifndef ROI_BASE_RANDOM_H
#define ROI_BASE_RANDOM_H

#include <stddef.h>

void random_fill(void *bytes, size_t length);

#endif
