/* Which of the host's addresses are a port's GIDs, and at which indexes. */
#pragma once

#include "base/netlink.h"

enum { PORT_GIDS = 256 };

struct gid_table {
	struct net_address entries[PORT_GIDS]; /* the first is the main address */
};

static inline bool gid_entry_is_set(const struct net_address *entry)
{
	return entry->address.any.sa_family != AF_UNSPEC;
}

/* Fills an empty `next` from the interfaces of a list (interface_is_listed). Addresses that remain from
 * `before` keep their indexes. */
void gid_table_assign(struct gid_table *next, const struct gid_table *before,
		      const struct network *network, const char *interfaces);

/* That of the main address, or 0. */
uint16_t gid_table_lid(const struct gid_table *table);

bool gid_tables_differ(const struct gid_table *a, const struct gid_table *b);
