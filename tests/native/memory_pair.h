/* The one connected pair on which the tests of memory work. */
#ifndef ROI_TESTS_NATIVE_MEMORY_PAIR_H
#define ROI_TESTS_NATIVE_MEMORY_PAIR_H

#include "support.h"

extern struct pair pair;

/* It also fills a's buffer. */
void connect_pair(void);

/* After a failed request. */
void reconnect_pair(void);

/* A request of a's on b's buffer. */
roi_wc_status to_b(roi_opcode opcode, const roi_sge *sge, uint32_t count);
roi_wc_status write_from_a(uint64_t address, uint32_t key, uint32_t length);

/* By b, so that the area starts at 0x1000. */
roi_wc_status fast_register(roi_mr *mr, roi_area *area, uint8_t key_tag);

#endif
