/* What has gone through a device. */
#pragma once

#include <stdint.h>

enum total {
	TOTAL_BYTES_SENT,
	TOTAL_BYTES_RECEIVED,
	TOTAL_MESSAGES_SENT,
	TOTAL_MESSAGES_RECEIVED,
	TOTAL_ERRORS,
	TOTAL_DROPPED,
	TOTAL_DIRECT,
	TOTAL_PLACED_EARLY,
	TOTAL_MIGRATIONS,
	TOTALS
};

struct totals {
	uint64_t of[TOTALS];
};

/* As in a report, and in hw_counters. */
static inline const char *total_name(enum total total)
{
	static const char *const names[TOTALS] = {
		"bytes_sent", "bytes_received", "messages_sent", "messages_received", "errors",
		"dropped",    "direct",		"placed_early",	 "migrations"};

	return names[total];
}

static inline void totals_add(struct totals *sum, const struct totals *part)
{
	for (enum total total = 0; total < TOTALS; total++)
		sum->of[total] += part->of[total];
}
