/* How many connections a sender wants for its long payloads. One that stays backlogged tries the most
 * that it may have, and keeps as many as raised its rate. So a capped flow gains, and a full link is
 * not crowded. Like the rules of timing.h it takes the time as an argument. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

/* A rate is measured over this long at least, and over this many bytes. */
#define WIDTH_WINDOW (20 * MILLISECOND)
enum { WIDTH_WINDOW_BYTES = 1 << 20 };

/* A backlog that has not been seen for this long has ended. */
#define WIDTH_LULL (100 * MILLISECOND)
#define WIDTH_LONGEST_TRIAL (3 * SECOND)
#define WIDTH_IDLE_TIME (5 * SECOND)
/* After a trial in vain. It doubles each time. */
#define WIDTH_FIRST_REST (2 * SECOND)
#define WIDTH_LONGEST_REST (128 * SECOND)

enum width_phase { WIDTH_NARROW, WIDTH_ON_TRIAL, WIDTH_WIDE };

/* All zeros is the starting state. */
struct width {
	enum width_phase phase;
	unsigned wanted;  /* 0 while narrow */
	bool has_strands; /* set by the user: all that it wants */
	uint64_t window_at, window_bytes, reviewed_at;
	uint64_t phase_at, rests_until, rest;
	double narrow_rate;
};

/* Called whenever the sender finds itself backlogged, and at the deadline. `bytes` counts what it has
 * sent. */
void width_review(struct width *width, uint64_t now, uint64_t bytes, bool is_backlogged, unsigned most);
uint64_t width_deadline(const struct width *width);
