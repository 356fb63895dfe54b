/* The manager's connections, served by a thread of their own. */
#pragma once

#include "base/address.h"
#include "manager/policy.h"

#include <roi/status.h>

/* Nanoseconds that go on counting while the host is suspended, as etcd's leases do. */
uint64_t lease_clock(void);

/* Fills in the port if that is 0. */
roi_status server_start(union address *address, const struct policy *policy, bool as_master);

/* The earlier policy is no longer used once this returns. */
void server_set_policy(const struct policy *policy);

/* Makes it the master, or keeps it so, until lease_clock() reaches `end`. */
void server_lead_until(uint64_t end);

/* Nothing is answered once this returns. */
void server_stand_by(void);

/* Tells clients why it cannot be master, in a text that lasts; or NULL. */
void server_explain(const char *why_unfit);

bool server_is_master(void);
