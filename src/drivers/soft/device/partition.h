/* Each port's table of partition keys. Any thread may read them, holding any lock. */
#pragma once

#include "drivers/soft/device/port.h"

enum { PKEY_FULL_MEMBER = 0x8000, PKEY_DEFAULT = 0xffff };

#define POLICY_IS_OVERDUE "no fabric manager has given this node its partitions (see manager-required)"

/* Until a manager says otherwise, each table shows a full member of the default partition. */
void partitions_start(void);

/* Whether traffic with other processes must wait for a manager's first policy. It ends under the
 * control lock, and what waits is then woken. */
bool partitions_are_awaited(void);
void partitions_end_wait(void);

/* Whether each open device has been given its table. With the control lock held. */
bool partitions_are_complete(void);

uint32_t partitions_length(void);
roi_status partitions_query(roi_device *device, uint32_t index, uint16_t *pkey);

/* True if that changes the table. With the control lock held. */
bool partitions_replace(struct nic *nic, const uint16_t *pkeys, uint32_t count,
			uint16_t before[MANAGED_PKEYS]);

/* The key at an index of the port's table, or 0, which matches nothing. */
uint16_t port_pkey(const struct nic *nic, uint32_t index);

static inline uint16_t partition_of(uint16_t pkey)
{
	return pkey & (PKEY_FULL_MEMBER - 1);
}

/* InfiniBand, 10.9.3. */
static inline bool port_pkey_matches(uint16_t a, uint16_t b)
{
	return (a & ~PKEY_FULL_MEMBER) && !((a ^ b) & ~PKEY_FULL_MEMBER) &&
	       ((a | b) & PKEY_FULL_MEMBER);
}
