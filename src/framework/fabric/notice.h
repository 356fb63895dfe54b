/* The fabric manager's notices, which wait in each open device that has subscribed to them. The
 * manager's lock is held. */
#pragma once

#include "wire/fabric.h"

enum { WAITING_NOTICES = 256 };

struct notices {
	uint32_t topics;
	uint32_t first, count, missed;
	struct fabric_notice ring[WAITING_NOTICES];
};

void notices_spread(const struct fabric_notice *notice);

/* The same for one from the manager, which may raise only its own topics. */
void notices_take(const struct fabric_notice *notice);

/* Tells the manager the topics that any device wants. */
void notices_resubscribe(void);
