#include "drivers/soft/device/partition.h"

#include "base/error.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"

#include <assert.h>
#include <string.h>

/* It and the tables change under the control lock. */
static atomic_bool is_awaited;

void partitions_start(void)
{
	EACH_NIC(nic)
		nic->pkeys[0] = PKEY_DEFAULT;
	is_awaited = *settings()->manager && settings()->manager_required != TRISTATE_OFF;
}

bool partitions_are_awaited(void)
{
	return is_awaited;
}

uint32_t partitions_length(void)
{
	return *settings()->manager ? MANAGED_PKEYS : 1;
}

uint16_t port_pkey(const struct nic *nic, uint32_t index)
{
	return index < MANAGED_PKEYS ? atomic_load_explicit(&nic->pkeys[index], memory_order_relaxed)
				     : 0;
}

roi_status partitions_query(roi_device *device, uint32_t index, uint16_t *pkey)
{
	if (index >= partitions_length())
		return fail(ROI_INVALID, "P_Key index %u is past the table of %u", index,
			    partitions_length());
	*pkey = port_pkey(roi_driver_get(device), index);
	return ROI_OK;
}

/* `count` if the partition is not there. Partition 0 finds an empty entry. */
static size_t find(const uint16_t *pkeys, size_t count, uint16_t partition)
{
	size_t i = 0;

	while (i < count && partition_of(pkeys[i]) != partition)
		i++;
	return i;
}

/* Partitions that remain keep their indexes, which queue pairs hold. */
static void arrange(uint16_t *next, const uint16_t *before, const uint16_t *pkeys, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		size_t place = find(before, MANAGED_PKEYS, partition_of(pkeys[i]));

		if (partition_of(pkeys[i]) && place < MANAGED_PKEYS)
			next[place] = pkeys[i];
	}
	for (size_t i = 0; i < count; i++) {
		size_t place = find(next, MANAGED_PKEYS, 0);

		if (place < MANAGED_PKEYS &&
		    find(next, MANAGED_PKEYS, partition_of(pkeys[i])) == MANAGED_PKEYS)
			next[place] = pkeys[i];
	}
}

bool partitions_replace(struct nic *nic, const uint16_t *pkeys, uint32_t count,
			uint16_t before[MANAGED_PKEYS])
{
	uint16_t next[MANAGED_PKEYS] = {0};

	assert(control_is_mine());
	for (uint32_t i = 0; i < MANAGED_PKEYS; i++)
		before[i] = port_pkey(nic, i);
	arrange(next, before, pkeys, count);
	for (size_t i = 0; i < MANAGED_PKEYS; i++)
		nic->pkeys[i] = next[i];
	nic->has_policy = true;
	return memcmp(next, before, sizeof next) != 0;
}

bool partitions_are_complete(void)
{
	EACH_NIC(nic)
		if (nic->opens && !nic->has_policy)
			return false;
	return true;
}

void partitions_end_wait(void)
{
	is_awaited = false;
}
