/* The port's table of partition keys. Any thread may read it, holding any lock. */
#ifndef ROI_SOFT_PARTITION_H
#define ROI_SOFT_PARTITION_H

#include "drivers/soft/device/port.h"

struct qp;

enum { PKEY_FULL_MEMBER = 0x8000, PKEY_DEFAULT = 0xffff };

#define POLICY_IS_OVERDUE "no fabric manager has given this node its partitions (see manager-required)"

/* Until a manager says otherwise, the table shows a full member of the default partition. */
void partitions_start(void);

/* Whether traffic with other processes must wait for a manager's first policy. It ends under the
 * control lock, and what waits is then woken. */
bool partitions_are_awaited(void);

/* Starts the queue pair's wait for that, after which its requests fail. With its lock held. */
void partitions_await(struct qp *qp);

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
