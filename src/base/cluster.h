/* What `roi cluster` shares with the libraries in its processes. */
#pragma once

#include "base/totals.h"

#include <limits.h>
#include <roi/status.h>

/* It exists only inside a cluster, where all hosts see the same one. */
#define CLUSTER_DIRECTORY "/run/roi-cluster"

/* As it ends, a process appends one of these to the ledger for each device that it has used. */
#define CLUSTER_LEDGER CLUSTER_DIRECTORY "/ledger"

struct ledger_entry {
	char host[HOST_NAME_MAX + 1];
	char device[ROI_NAME_SIZE];
	struct totals totals;
};
