/* Named states. Each machine has one function that changes its state, and that function calls
 * state_change(), which asserts that the change is legal and traces it under `--log debug`. */
#pragma once

#include "base/log.h"

#include <assert.h>

/* A machine is an array of these, indexed by its states. */
struct state {
	const char *name;
	unsigned next; /* TO() of each state that may follow */
};

#define TO(state) (1U << (state))

/* `what` and `number` say whose state it is. */
static inline void state_change(const struct state *machine, const char *what, uint32_t number,
				unsigned from, unsigned to)
{
	if (from == to)
		return;
	assert(machine[from].next & TO(to));
	log_debug("%s %#x: %s to %s", what, number, machine[from].name, machine[to].name);
}
