/* The software device's limits. */
#pragma once

enum {
	MAX_MESSAGE = 1 << 30,
	MAX_SGE = 32,
	MAX_READ_SGE = 30, /* as on most adapters, so that programs meet the difference here first */
	MAX_INLINE = 1024,
	MAX_QUEUE_REQUESTS = 1 << 15,
	MAX_SRQ_REQUESTS = 1 << 17,
	MAX_CQ_ENTRIES = 1 << 22,
	MAX_READ_DEPTH = 128,
	MAX_REGIONS = 1 << 21,
	MAX_WINDOWS = 1 << 20,
	MAX_QUEUES = 1 << 16, /* of each kind, and protection domains */
	MAX_ADDRESS_HANDLES = 1 << 20,
	MAX_AREA_SPANS = 1024,
	MAX_QP_RANGE_LOG2 = 8,
	MAX_MULTICAST_GROUPS = 256,
	MAX_GROUP_MEMBERS = 64,
	MAX_DATAGRAM_FLOWS = 8192,
	DDP_QUEUES = 4,
	/* Keys that can be allocated without sleeping, between calls that may sleep. */
};
