/* What `roi cluster` shares with the libraries in its processes. */
#pragma once

#include "base/totals.h"

#include <limits.h>
#include <roi/status.h>
#include <stdio.h>
#include <sys/types.h>

/* It exists only inside a cluster, where all hosts see the same one. */
#define CLUSTER_DIRECTORY "/run/roi-cluster"

/* The name of the process that holds each host. It opens the devices, but is no program of the user's.
 */
#define CLUSTER_KEEPER_NAME "roi-host"

/* As it ends, a process appends one of these to the ledger for each device that it has used. */
#define CLUSTER_LEDGER CLUSTER_DIRECTORY "/ledger"

struct ledger_entry {
	char host[HOST_NAME_MAX + 1];
	char device[ROI_NAME_SIZE];
	struct totals totals;
};

/* Returns how many entries there were. */
static inline size_t ledger_each(void (*visit)(const struct ledger_entry *entry, void *context),
				 void *context)
{
	FILE *ledger = fopen(CLUSTER_LEDGER, "re");
	struct ledger_entry entry;
	size_t count = 0;

	for (; ledger && fread(&entry, sizeof(entry), 1, ledger); count++) {
		entry.host[sizeof(entry.host) - 1] = entry.device[sizeof(entry.device) - 1] = '\0';
		visit(&entry, context);
	}
	if (ledger)
		fclose(ledger);
	return count;
}

/* The verbs face exports a sysfs_tour by this name. It visits the files that it adds to /sys, each
 * directory before what it holds, and leaves out the empty entries of tables. False if a device cannot
 * be opened. */
#define SYSFS_TOUR_NAME "roi_private_visit_sysfs"

/* `type` is S_IFDIR, S_IFREG or S_IFLNK. `text` is a file's line without its end, or a link's target.
 */
typedef void file_visitor(const char *path, mode_t type, const char *text, void *context);
typedef bool sysfs_tour(file_visitor *visit, void *context);
