/* Partition keys. */
#ifndef ROI_SOFT_PARTITION_H
#define ROI_SOFT_PARTITION_H

#include "drivers/soft/port.h"

enum { PKEY_FULL_MEMBER = 0x8000 };

/* The key at an index of the port's table, or 0, which matches nothing. */
static inline uint16_t port_pkey(uint32_t index)
{
	uint16_t pkey;

	return port_pkey_query(NULL, index, &pkey) ? 0 : pkey;
}

static inline bool port_pkey_matches(uint16_t a, uint16_t b)
{
	return (a & ~PKEY_FULL_MEMBER) && !((a ^ b) & ~PKEY_FULL_MEMBER) &&
	       ((a | b) & PKEY_FULL_MEMBER);
}

#endif
