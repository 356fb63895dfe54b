/* The port's table of partition keys. Any thread may read it, holding any lock. */
#ifndef ROI_SOFT_PARTITION_H
#define ROI_SOFT_PARTITION_H

#include "drivers/soft/port.h"

enum { PKEY_FULL_MEMBER = 0x8000, PKEY_DEFAULT = 0xffff };

/* Until a manager says otherwise, the port is a full member of the default partition. */
void partitions_start(void);

uint32_t partitions_length(void);
roi_status partitions_query(roi_device *device, uint32_t index, uint16_t *pkey);
void partitions_set(roi_device *device, const uint16_t *pkeys, uint32_t count, bool *changed);

/* The key at an index of the port's table, or 0, which matches nothing. */
uint16_t port_pkey(uint32_t index);

static inline bool port_pkey_matches(uint16_t a, uint16_t b)
{
	return (a & ~PKEY_FULL_MEMBER) && !((a ^ b) & ~PKEY_FULL_MEMBER) &&
	       ((a | b) & PKEY_FULL_MEMBER);
}

#endif
