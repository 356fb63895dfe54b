/* What several managers keep in etcd: who is master, and the policy. The master is whoever's lease
 * holds the key /roi/master. Calls block, and those that return false leave a message (base/error.h).
 */
#pragma once

#include "manager/etcd.h"
#include "manager/text.h"

#define CLUSTER_POLICY_KEY "/roi/policy"

struct cluster {
	struct etcd *etcd;
	int64_t lease;	    /* or 0 */
	uint64_t lease_end; /* by lease_clock(), and safely before a successor begins */
	int64_t term;	    /* the revision at which it took the key, or 0 */
	uint64_t term_start;
};

struct cluster_view {
	int64_t master_lease;	 /* 0 if there is no master */
	int64_t policy_revision; /* 0 if there is no policy */
};

/* Renews the lease if there is one, and then reads what a quorum agrees on. */
bool cluster_survey(struct cluster *cluster, struct cluster_view *view);

/* Takes the master's key if it is free. The next survey tells whether it was. */
bool cluster_campaign(struct cluster *cluster, const char *address);

/* Whether the manager that held the key before this one has surely stopped answering. */
bool cluster_term_has_begun(const struct cluster *cluster);

/* Gives up the lease, so that the next master need not wait for its end. Stop answering first. */
void cluster_resign(struct cluster *cluster);

bool cluster_load_policy(struct cluster *cluster, struct text *text, int64_t *revision);

/* Without `replace`, a stored policy stays. */
bool cluster_store_policy(struct cluster *cluster, const struct text *text, bool replace);
