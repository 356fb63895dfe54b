/* Binding, listening, and resolving addresses and routes. seeking.c waits for a next hop. */
#include "verbs/cm/internal.h"

#include "base/clock.h"
#include "base/gid.h"
#include "base/log.h"
#include "base/netns.h"
#include "base/settings.h"

#include <endian.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ROUTE_LIFETIME (MILLISECOND / 2)

enum { SELECT_EXACTLY = 2, FIRST_MULTICAST_LID = 0xc000 };

/* An id keeps an address as the program spelled it: a mapped IPv4 address stays AF_INET6. */
static bool take_address(union address *address, const struct sockaddr_in6 *from)
{
	memset(address, 0, sizeof(*address));
	if (from->sin6_family != AF_INET && from->sin6_family != AF_INET6)
		return false;
	memcpy(address, from, from->sin6_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6));
	return true;
}

/* Gives `address` the host of `host`, and keeps its family and port. */
static void set_host(union address *address, const union address *host)
{
	roi_gid gid = address_gid(host);

	if (address->any.sa_family == AF_INET) {
		memcpy(&address->v4.sin_addr, &gid.raw[12], sizeof(address->v4.sin_addr));
		return;
	}
	memcpy(&address->v6.sin6_addr, gid.raw, sizeof(gid.raw));
	address->v6.sin6_scope_id = host->any.sa_family == AF_INET6 ? host->v6.sin6_scope_id : 0;
}

static bool device_is_on_loopback(const struct device *device)
{
	roi_gid_entry entry = ROI_STRUCT(roi_gid_entry);

	if (roi_gid_query(device->handle, 0, &entry) != ROI_OK)
		return false;
	union address address = address_from_gid(&entry.gid, 0);
	return address_is_loopback(&address);
}

/* A loopback address with no port is a wildcard until the id listens or has a peer. libfabric counts on
 * that: it binds so to mean no address in particular, and with a device would offer it to other hosts.
 */
bool cm_id_has_device(const struct cm_id *id)
{
	if (id->state == CM_IDLE || address_is_wildcard(&id->local))
		return false;
	return !address_is_loopback(&id->local) || id->state != CM_BOUND || id->chose_port ||
	       cm_is_datagram(id) || device_is_on_loopback(id->device);
}

enum { MAIN_GIDS = 4 };

/* Several interfaces may have one link-local address. */
static bool find_gid(const struct device *device, const union address *address, uint32_t *index)
{
	roi_gid gid = address_gid(address);
	/* Loopback needs no GID and seldom has one, and a search in vain is a sixth of a connection's
	 * cost. */
	uint32_t count =
		MIN(face_port(device).gids, address_is_loopback(address) ? MAIN_GIDS : UINT32_MAX);
	uint32_t scope = address->any.sa_family == AF_INET6 && address_is_link_local(address)
				 ? address->v6.sin6_scope_id
				 : 0;

	for (uint32_t i = 0; i < count; i++) {
		roi_gid_entry entry = ROI_STRUCT(roi_gid_entry);

		if (roi_gid_query(device->handle, i, &entry) == ROI_OK &&
		    memcmp(&entry.gid, &gid, sizeof(gid)) == 0 &&
		    (!scope || scope == entry.interface_index)) {
			*index = i;
			return true;
		}
	}
	return false;
}

/* The kernel's choice for loopback. */
static const struct device *first_active_device(void)
{
	const struct device *device;

	for (unsigned i = 0; (device = face_device(i)); i++)
		if (face_port(device).active)
			return device;
	return face_device(0);
}

void cm_id_locate(struct cm_id *id)
{
	id->gid_index = 0;
	id->has_gid = false;
	for (unsigned i = 0;
	     !id->has_gid && !address_is_wildcard(&id->local) && (id->device = face_device(i)); i++)
		id->has_gid = find_gid(id->device, &id->local, &id->gid_index);
	if (!id->has_gid)
		id->device = first_active_device();
}

/* They are only for show: the GIDs are given too, and reach further. */
static uint16_t lid_of(const struct cm_id *id, const union address *address)
{
	if (!face_has_lids())
		return 0;
	if (address_is_multicast(address))
		return FIRST_MULTICAST_LID;
	return address_is_loopback(address) ? face_port(id->device).lid : address_lid(address);
}

struct ib_uverbs_ah_attr cm_route_to(const struct cm_id *id, const union address *destination)
{
	struct ib_uverbs_ah_attr route = {
		.grh = {.sgid_index = (uint8_t)id->gid_index,
			.hop_limit = CM_HOP_LIMIT,
			.traffic_class = id->traffic_class},
		.dlid = lid_of(id, destination),
		.is_global = 1,
		.port_num = ONLY_PORT,
	};

	memcpy(route.grh.dgid, address_gid(destination).raw, sizeof(route.grh.dgid));
	return route;
}

enum ibv_mtu cm_path_mtu(const struct cm_id *id)
{
	roi_port_attr port = face_port(id->device);

	return face_mtu(&port);
}

/* The default of RDMA_OPTION_ID_AFONLY is that of IPV6_V6ONLY. It is read as a stream, since the hook
 * on close() may take the lock that is held here. */
static bool v6_only_by_default(void)
{
	FILE *file = fopen("/proc/sys/net/ipv6/bindv6only", "re");
	bool is_on = file && fgetc(file) == '1';

	if (file)
		fclose(file);
	return is_on;
}

static uint32_t connection_flags(const struct cm_id *id, const union address *local)
{
	/* On iWARP the kernel moves the queue pair. On InfiniBand and RoCE librdmacm does. */
	uint32_t flags = face_is_iwarp() ? 0 : ROI_CONNECTION_MANUAL | ROI_CONNECTION_CONFIRM;

	if (cm_is_datagram(id))
		flags |= ROI_CONNECTION_DATAGRAM;
	if (id->port_space == RDMA_PS_IB)
		flags |= ROI_CONNECTION_IB_SPACE;
	if (id->port_space == RDMA_PS_IPOIB)
		flags |= ROI_CONNECTION_IPOIB_SPACE;
	if (!id->has_gid && face_device(1))
		flags |= ROI_CONNECTION_ANY_DEVICE;
	if (id->share_port)
		flags |= ROI_CONNECTION_SHARE_PORT;
	if (local->any.sa_family == AF_INET6 && address_is_wildcard(local) &&
	    (id->v6_only_chosen ? id->v6_only : v6_only_by_default()))
		flags |= ROI_CONNECTION_V6_ONLY;
	return flags;
}

/* A connection that has neither listened nor dialled has no event to wait for, so this needs no
 * release of the lock. */
static void unbind(struct cm_id *id)
{
	if (id->connection)
		roi_connection_destroy(id->connection);
	id->connection = NULL;
	id->state = CM_IDLE;
}

/* The kernel picks no port that a closed connection holds in TIME-WAIT, and many short connections
 * leave it none. It does grant such a port when asked for it by number. */
static roi_status bind_to_used_port(roi_connection *connection, union address local)
{
	roi_status status = ROI_ADDRESS_IN_USE;
	uint8_t held[CM_PORT_MAP_SIZE] = {0};

	/* It would grant one that a live connection dialled from, too. */
	cm_ids_mark_ports(held);

	struct port_range range = netns_local_ports(0);
	long count = range.last - range.first + 1;
	static long next; /* in turn, from a different place in each process */

	if (!next)
		next = getpid();
	for (long tried = 0; tried < count && status == ROI_ADDRESS_IN_USE; tried++) {
		long port = range.first + next++ % count - settings()->port_offset;

		if (port <= 0 || port > UINT16_MAX || held[port / 8] >> port % 8 & 1)
			continue;
		address_set_port(&local, (uint16_t)port);
		status = roi_connection_bind(connection, &local.any);
	}
	return status;
}

static int bind_to(struct cm_id *id, union address local, const char *verb)
{
	union address before = id->local;

	id->local = local;
	cm_id_locate(id);

	roi_connection_attr attr = ROI_STRUCT(
		roi_connection_attr, .flags = connection_flags(id, &local), .context = cm_context(id));
	roi_connection_info info = ROI_STRUCT(roi_connection_info);
	union address bound;

	roi_status status = roi_connection_create(id->device->handle, &attr, &id->connection);
	if (status == ROI_OK)
		status = roi_connection_bind(id->connection, &local.any);
	if (status == ROI_ADDRESS_IN_USE && !address_port(&local))
		status = bind_to_used_port(id->connection, local);
	if (status == ROI_OK)
		status = roi_connection_query(id->connection, &info);
	if (status != ROI_OK) {
		int error = face_failed(verb, status);

		unbind(id);
		id->local = before;
		return error;
	}
	if (!address_port(&local) && address_from_sockaddr(&bound, (struct sockaddr *)&info.local))
		address_set_port(&local, address_port(&bound));
	id->local = local;
	id->connection_flags = attr.flags;
	id->state = CM_BOUND;
	return 0;
}

int cm_id_rebind(struct cm_id *id)
{
	if (connection_flags(id, &id->local) == id->connection_flags)
		return 0;
	unbind(id);
	return bind_to(id, id->local, "rdma_set_option");
}

int cm_bind(struct cm_call *call)
{
	union address local;

	if (!take_address(&local, &call->in.bind_ip.addr))
		return EAFNOSUPPORT;
	if (call->id->state != CM_IDLE)
		return face_refuse("rdma_bind_addr", EINVAL, "the id is bound already");
	call->id->chose_port = address_port(&local) != 0;
	return bind_to(call->id, local, "rdma_bind_addr");
}

int cm_listen(struct cm_call *call)
{
	struct cm_id *id = call->id;
	int backlog = (int)call->in.listen.backlog;

	if (id->state == CM_IDLE) {
		int error = bind_to(id, (union address){.v4.sin_family = AF_INET}, "rdma_listen");

		if (error)
			return error;
	}
	if (id->state != CM_BOUND)
		return face_refuse("rdma_listen", EINVAL, "the id is listening or has a destination");
	roi_status status = roi_connection_listen(id->connection, (uint32_t)MAX(backlog, 0));
	if (status != ROI_OK)
		return face_failed("rdma_listen", status);
	id->state = CM_LISTENING;
	return 0;
}

/* A wildcard destination is this host. */
static void aim_at_this_host(union address *peer, const union address *local)
{
	if (!address_is_wildcard(local))
		set_host(peer, local);
	else if (peer->any.sa_family == AF_INET)
		peer->v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	else
		peer->v6.sin6_addr = in6addr_loopback;
}

static bool is_same_place(const union address *a, const union address *b)
{
	union address first = *a, second = *b;

	address_set_port(&first, 0);
	address_set_port(&second, 0);
	return memcmp(&first, &second, address_length(a)) == 0;
}

/* Checks that `peer` can be reached from `local`, and fills in a wildcard `local`. */
static roi_status find_source(union address *local, const union address *peer)
{
	/* Ids are often resolved in bursts, and asking the kernel is a large part of their cost. */
	static struct {
		union address local, peer;
		struct sockaddr_storage found;
		uint64_t until;
	} last;
	union address source;

	/* A group is reached through the interface of the bound address, with no route. */
	if (address_is_multicast(peer) && !address_is_wildcard(local))
		return ROI_OK;

	uint64_t now = clock_now();

	if (now >= last.until || !is_same_place(&last.local, local) ||
	    !is_same_place(&last.peer, peer)) {
		roi_status status = roi_route_resolve(face_device(0)->handle, 0, &local->any,
						      &peer->any, &last.found);

		last.until = status ? 0 : now + ROUTE_LIFETIME;
		last.local = *local;
		last.peer = *peer;
		if (status)
			return status;
	}
	if (address_is_wildcard(local) &&
	    address_from_sockaddr(&source, (struct sockaddr *)&last.found))
		set_host(local, &source);
	return ROI_OK;
}

/* An address may be a device's and yet find no room among its GIDs. */
static bool is_on_a_device(const union address *local)
{
	roi_source_filter filter = ROI_STRUCT(roi_source_filter, .gid = address_gid(local));
	struct cm_id probe = {.local = *local};
	const struct device *device;
	roi_source *sources;
	uint32_t count;

	cm_id_locate(&probe);
	if (probe.has_gid || address_is_loopback(local))
		return true;
	for (unsigned i = 0; (device = face_device(i)); i++) {
		if (roi_source_query(device->handle, &filter, &sources, &count) == ROI_OK) {
			roi_source_free(sources);
			return true;
		}
	}
	return false;
}

static int post(struct cm_id *id, enum cm_event_type type, int status)
{
	return cm_event_post(id, type, status) ? 0 : ENOMEM;
}

int cm_id_resolve(struct cm_id *id, union address local, union address peer, bool may_wait)
{
	roi_status status = find_source(&local, &peer);

	if (status == ROI_TIMEOUT && may_wait)
		return EINPROGRESS;
	if (status != ROI_OK) {
		log_info("rdma_resolve_addr: %s", roi_last_error());
		return post(id, CM_ADDR_ERROR,
			    status == ROI_UNREACHABLE ? -ENETUNREACH : -face_errno(status));
	}
	if (!is_on_a_device(&local)) {
		log_warn("rdma_resolve_addr: the route to %s starts at %s, which the interface or nics "
			 "setting excludes",
			 address_text(&peer).text, address_text(&local).text);
		return post(id, CM_ADDR_ERROR, -ENODEV);
	}
	if (id->state == CM_IDLE) {
		int error = bind_to(id, local, "rdma_resolve_addr");

		if (error)
			return error;
	} else {
		id->local = local;
		cm_id_locate(id);
	}
	id->peer = peer;
	id->state = CM_ADDRESS_KNOWN;
	return post(id, CM_ADDR_RESOLVED, 0);
}

int cm_resolve_address(struct cm_call *call)
{
	const struct rdma_ucm_resolve_ip *in = &call->in.resolve_ip;
	struct cm_id *id = call->id;
	union address local = id->local, peer;

	if (!take_address(&peer, &in->dst_addr))
		return EINVAL;
	if (id->state != CM_IDLE && id->state != CM_BOUND)
		return face_refuse("rdma_resolve_addr", EINVAL,
				   "the id is listening or has a destination");
	if (id->state == CM_IDLE && !take_address(&local, &in->src_addr))
		local.any.sa_family = peer.any.sa_family;
	if (local.any.sa_family != peer.any.sa_family)
		return face_refuse("rdma_resolve_addr", EINVAL,
				   "the source and the destination are of different address families");
	if (address_is_wildcard(&peer))
		aim_at_this_host(&peer, &local);

	/* A source that is not this host's fails the call, and gives no event. */
	int error = id->state == CM_IDLE && !address_is_wildcard(&local)
			    ? bind_to(id, local, "rdma_resolve_addr")
			    : 0;
	if (!error)
		error = cm_id_resolve(id, id->state == CM_BOUND ? id->local : local, peer, true);
	return error == EINPROGRESS ? cm_seek(id, &local, &peer, in->timeout_ms) : error;
}

int cm_resolve_route(struct cm_call *call)
{
	struct cm_id *id = call->id;

	if (id->state != CM_ADDRESS_KNOWN)
		return face_refuse("rdma_resolve_route", EINVAL,
				   "it must come once, after the address is resolved");
	id->state = CM_ROUTE_KNOWN;
	id->has_route = true;
	return post(id, CM_ROUTE_RESOLVED, 0);
}

static void describe_path(const struct cm_id *id, struct ib_user_path_rec *path)
{
	path->slid = htobe16(face_port(id->device).lid);
	path->dlid = htobe16(lid_of(id, &id->peer));
	path->reversible = 1;
	path->numb_path = 1;
	path->hop_limit = CM_HOP_LIMIT;
	path->traffic_class = id->traffic_class;
	path->mtu = cm_path_mtu(id);
	path->rate = IBV_RATE_10_GBPS;
	path->packet_life_time = (uint8_t)MAX(id->ack_timeout - 1, 0);
	path->mtu_selector = path->rate_selector = path->packet_life_time_selector = SELECT_EXACTLY;
}

int cm_query_route(struct cm_call *call)
{
	struct rdma_ucm_query_route_resp *out = &call->out.route;
	struct ib_user_path_rec *path = &out->ib_route[0];
	const struct cm_id *id = call->id;

	out->src_addr = id->local.v6;
	out->dst_addr = id->peer.v6;
	if (!cm_id_has_device(id))
		return 0;
	out->node_guid = htobe64(id->device->attr.guid);
	out->port_num = ONLY_PORT;
	out->ibdev_index = UINT32_MAX; /* none */
	memcpy(path->sgid, address_gid(&id->local).raw, sizeof(path->sgid));
	if (id->peer.any.sa_family)
		memcpy(path->dgid, address_gid(&id->peer).raw, sizeof(path->dgid));
	path->pkey = htobe16(CM_PKEY);
	if (id->has_route && !face_is_iwarp()) {
		out->num_paths = 1;
		describe_path(id, path);
	}
	return 0;
}
