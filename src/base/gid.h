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

/* A LID is the low 15 bits of an address. 0 is no LID, so the next number up stands for it. */
enum { LID_MASK = 0x7fff, LAST_LID = LID_MASK + 1 };

static inline uint16_t gid_lid(const roi_gid *gid)
{
	uint16_t bits = (gid->raw[14] << 8 | gid->raw[15]) & LID_MASK;

	return bits ? bits : LAST_LID;
}

static inline uint16_t address_lid(const union address *address)
{
	roi_gid gid = address_gid(address);

	return gid_lid(&gid);
}

static inline struct address_text gid_text(const roi_gid *gid)
{
	union address address = address_from_gid(gid, 0);

	return address_text(&address);
}
