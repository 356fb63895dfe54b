/* GIDs, which here are IP addresses in IPv6 form. */
#pragma once

#include "base/address.h"

#include <string.h>

static inline bool gid_equals(const roi_gid *a, const roi_gid *b)
{
	return !memcmp(a, b, sizeof(*a));
}

static inline bool gid_is_zero(const roi_gid *gid)
{
	return gid_equals(gid, &(roi_gid){0});
}

static inline struct address_text gid_text(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	return address_text(&address);
}
