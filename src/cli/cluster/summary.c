/* The cluster's last word: what went through each rail. */
#include "base/log.h"
#include "cli/cluster/cluster.h"
#include "cli/common/output.h"

#include <inttypes.h>
#include <string.h>

struct tally {
	const struct plan *plan;
	/* Devices that a job named for itself go in the place of the network that has none. */
	struct totals on[FIRST_RAIL + MAX_RAILS];
	uint64_t messages;
};

static void count_entry(const struct ledger_entry *entry, void *context)
{
	struct tally *tally = context;
	unsigned network = tally->plan->networks - 1;

	while (network != MANAGEMENT && strcmp(tally->plan->on[network].name, entry->device) != 0)
		network--;
	totals_add(&tally->on[network], &entry->totals);
	tally->messages +=
		entry->totals.of[TOTAL_MESSAGES_SENT] + entry->totals.of[TOTAL_MESSAGES_RECEIVED];
}

static void print_totals(const char *name, const struct totals *totals)
{
	const uint64_t *of = totals->of;

	complain(0,
		 "%s sent %" PRIu64 " bytes and %" PRIu64 " messages, and received %" PRIu64
		 " and %" PRIu64 "; %" PRIu64 " errors, %" PRIu64 " changes of path",
		 name, of[TOTAL_BYTES_SENT], of[TOTAL_MESSAGES_SENT], of[TOTAL_BYTES_RECEIVED],
		 of[TOTAL_MESSAGES_RECEIVED], of[TOTAL_ERRORS], of[TOTAL_MIGRATIONS]);
}

void print_summary(const struct plan *plan)
{
	struct tally tally = {.plan = plan};

	if (!log_enabled(LOG_LEVEL_WARN))
		return;
	ledger_each(count_entry, &tally);
	if (!tally.messages)
		return caution("nothing went through roi, by the totals of the processes that exited; "
			       "a library may have chosen TCP instead");
	for (unsigned network = FIRST_RAIL; network < plan->networks; network++)
		print_totals(plan->on[network].name, &tally.on[network]);
	if (memcmp(&tally.on[MANAGEMENT], &(struct totals){0}, sizeof(struct totals)) != 0)
		print_totals("other devices", &tally.on[MANAGEMENT]);
}
