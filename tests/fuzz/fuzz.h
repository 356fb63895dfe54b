#ifndef ROI_TESTS_FUZZ_H
#define ROI_TESTS_FUZZ_H

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition)     \
	((condition) ? (void)0 \
		     : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* The size of a struct segment, without its padding. */
#define SEGMENT_FIELDS (offsetof(struct segment, channel) + sizeof(uint32_t))

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
