/* Managers' addresses as people write them: HOST, HOST:PORT, [IPV6] or [IPV6]:PORT. */
#pragma once

#include "base/address.h"

#include <roi/status.h>

enum { FABRIC_MAX_MANAGERS = 16, FABRIC_ITEM_SIZE = 2 * NI_MAXHOST };

struct fabric_endpoints {
	size_t count;
	union address addresses[FABRIC_MAX_MANAGERS];
};

/* Copies the first of a list with commas between. Returns the rest, or NULL after the last. */
const char *fabric_take_item(const char *list, char item[FABRIC_ITEM_SIZE]);

/* Resolves such a list, which may block. A name gives all its addresses, and one that
 * does not resolve is passed over if another does. ROI_INVALID or ROI_NOT_FOUND, with a message. */
roi_status fabric_resolve(const char *list, struct fabric_endpoints *endpoints);
