/* Address handles. */
#include "verbs/objects/calls.h"

#include <endian.h>
#include <netinet/in.h>
#include <netinet/ip.h>

/* Programs leave the path's own port number 0 when they name the port elsewhere. */
int route_from_path(const char *verb, const struct ibv_ah_attr *path, roi_route *route)
{
	*route = (roi_route){.lid = path->dlid};
	if (path->port_num && check_port(verb, path->port_num))
		return errno;
	if (!path->is_global)
		return 0;
	memcpy(route->gid.raw, path->grh.dgid.raw, sizeof(route->gid));
	route->source_gid_index = path->grh.sgid_index;
	route->flow_label = path->grh.flow_label & IB_GRH_FLOWLABEL_MASK;
	route->traffic_class = path->grh.traffic_class;
	route->hop_limit = path->grh.hop_limit;
	return 0;
}

/* RoCE refuses a handle with no GID. Programs written for InfiniBand make one once they have swapped
 * LIDs and queue pair numbers, and for them it means this host, unless the device has LIDs. */
static int check_destination(const char *verb, struct pd *pd, const struct ibv_ah_attr *path)
{
	if (path->is_global || path->dlid || pd->datagram_qps)
		return 0;
	return face_refuse(verb, EINVAL, "the address has neither a GID (is_global is 0) nor a LID");
}

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path)
{
	roi_pd *domain = pd_handle(pd);
	roi_route route;

	if (!domain || check_port(__func__, path->port_num) ||
	    check_destination(__func__, FACE(pd, pd), path) || route_from_path(__func__, path, &route))
		return NULL;

	struct ah *ah = face_allocate(__func__, sizeof(*ah));
	if (!ah || face_result(__func__, roi_ah_create(domain, &route, &ah->handle)))
		return face_discard(ah);
	ah->ibv = (struct ibv_ah){pd->context, pd, object_add(&ah->object, pd->context, KIND_AH)};
	OBJECT_USE(ah, FACE(pd, pd));
	return &ah->ibv;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ibv)
{
	struct ah *ah = FACE(ah, ibv);

	if (check_alive(__func__, &ah->object) ||
	    object_remove(__func__, &ah->object, roi_ah_destroy(ah->handle)))
		return errno;
	ah->handle = NULL;
	object_free(&ah->object, ah);
	return 0;
}

static union ibv_gid mapped_gid(uint32_t address)
{
	union ibv_gid gid = {.raw = {[10] = 0xff, [11] = 0xff}};

	memcpy(&gid.raw[12], &address, sizeof(address));
	return gid;
}

/* Reads the way back from a datagram's header, and gives the address that it was sent to. */
static int read_header(const struct ibv_grh *grh, struct ibv_global_route *back, union ibv_gid *local)
{
	uint32_t first_word = be32toh(grh->version_tclass_flow);
	struct iphdr ipv4;

	memcpy(&ipv4, (const char *)(grh + 1) - sizeof(ipv4), sizeof(ipv4));
	if (first_word >> 28 == 6) {
		*local = grh->dgid;
		back->dgid = grh->sgid;
		back->flow_label = first_word & IB_GRH_FLOWLABEL_MASK;
		back->traffic_class = (uint8_t)(first_word >> 20);
		back->hop_limit = grh->hop_limit;
	} else if (ipv4.version == 4) {
		*local = mapped_gid(ipv4.daddr);
		back->dgid = mapped_gid(ipv4.saddr);
		back->traffic_class = ipv4.tos;
		back->hop_limit = ipv4.ttl;
	} else {
		return face_refuse("ibv_init_ah_from_wc", EPROTONOSUPPORT,
				   "the buffer starts with no IP header");
	}
	return 0;
}

/* What came to a group, or to an address that is not in the table, is answered from the default. */
static uint8_t source_index(struct ibv_context *context, const union ibv_gid *local)
{
	union ibv_gid gid;

	for (int i = 0; i <= UINT8_MAX && !ibv_query_gid(context, ONLY_PORT, i, &gid); i++) {
		if (!memcmp(gid.raw, local->raw, sizeof(gid)))
			return (uint8_t)i;
	}
	return 0;
}

EXPORT int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
			       struct ibv_grh *grh, struct ibv_ah_attr *path)
{
	union ibv_gid local;

	*path = (struct ibv_ah_attr){.dlid = wc->slid, .port_num = port};
	if (check_port(__func__, port))
		return -1;
	if (!(wc->wc_flags & IBV_WC_GRH))
		return 0;
	if (read_header(grh, &path->grh, &local))
		return -1;
	path->is_global = 1;
	path->grh.sgid_index = source_index(context, &local);
	return 0;
}

EXPORT struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
					    uint8_t port)
{
	struct ibv_ah_attr path;

	return ibv_init_ah_from_wc(pd->context, port, wc, grh, &path) ? NULL : ibv_create_ah(pd, &path);
}
