#include "drivers/soft/device/lid.h"

#include "base/error.h"
#include "base/gid.h"
#include "base/settings.h"

enum { HOST_ROUTE_BITS = 32 };

bool lids_are_used(void)
{
	return settings()->profile == PROFILE_IB;
}

uint16_t lid_of_port(const struct nic *nic)
{
	struct net_address main = port_main_address(nic);

	return lids_are_used() && gid_entry_is_set(&main) ? address_lid(&main.address) : 0;
}

/* False if the port's subnet has no address with that LID. */
static bool find_in_subnet(const struct nic *nic, uint16_t lid, roi_gid *gid)
{
	struct net_address main = port_main_address(nic);

	if (!gid_entry_is_set(&main) || lid > LAST_LID)
		return false;
	*gid = address_gid(&main.address);
	gid->raw[14] = (uint8_t)((gid->raw[14] & ~(LID_MASK >> 8)) | (lid & LID_MASK) >> 8);
	gid->raw[15] = (uint8_t)lid;

	union address found = address_from_gid(gid, 0);

	/* Some clouds and container networks give a host a /32, with its neighbours behind a gateway.
	 */
	return found.any.sa_family == AF_INET6 || main.prefix_length == HOST_ROUTE_BITS ||
	       net_address_covers(&main, &found);
}

/* Programs take all ports for one fabric, and may pair one rail with another. */
static bool find(const struct nic *own, uint16_t lid, roi_gid *gid)
{
	if (find_in_subnet(own, lid, gid))
		return true;
	EACH_NIC(nic)
		if (find_in_subnet(nic, lid, gid))
			return true;
	return false;
}

roi_status lid_resolve(const struct nic *nic, roi_route *route)
{
	if (!lids_are_used() || !gid_is_zero(&route->gid))
		route->lid = 0;
	if (!route->lid || find(nic, route->lid, &route->gid))
		return ROI_OK;

	struct net_address main = port_main_address(nic);

	return fail(ROI_UNREACHABLE,
		    "no host in the subnet of %s (%s) can have LID %#x; beyond it, give a GID",
		    nic->spec.name,
		    gid_entry_is_set(&main) ? address_text(&main.address).text : "which has no address",
		    route->lid);
}

bool lid_stands_for(uint16_t lid, const union address *address)
{
	roi_gid wanted = address_gid(address), gid;

	EACH_NIC(nic)
		if (lid && find_in_subnet(nic, lid, &gid) && gid_equals(&gid, &wanted))
			return true;
	return false;
}
