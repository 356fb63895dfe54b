#include "link/sctp/tunnel.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/netns.h"
#include "wire/bytes.h"
#include "wire/crc32c.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include <linux/errqueue.h>

enum { SOURCE_AT = 0, DESTINATION_AT = 2, TAG_AT = 4, CRC_AT = 8, INIT_TAG_AT = 16, INIT_SIZE = 32 };
enum { ALIASES = 1 << 16, BUCKETS = 1024, MAX_IDLE_ROUTES = 4096 };
enum { BUFFER_BYTES = 4 << 20, PACKETS_PER_TURN = 16, PACKETS_PER_POLL = 4 };

/* How often the thread sees whether pollers still keep up. */
#define POLLING_CHECK_INTERVAL (2 * MILLISECOND)

/* How long a path may leave a packet unanswered before the next is tried. */
#define PATH_PATIENCE (250 * MILLISECOND)

static struct list tunnels = {&tunnels, &tunnels}, idle_routes = {&idle_routes, &idle_routes};
static struct route *routes[ALIASES], *buckets[BUCKETS];
static uint32_t idle_count;

/* Both kinds come from one series, which a child of fork() continues: its usrsctp still has the
 * parent's sockets. */
static uint8_t alias_is_taken[ALIASES];
static uint16_t last_alias;

static uint16_t take_alias(void)
{
	for (int tries = 0; tries < ALIASES; tries++) {
		if (++last_alias && !alias_is_taken[last_alias]) {
			alias_is_taken[last_alias] = true;
			return last_alias;
		}
	}
	return 0;
}

void tunnels_forget_parent(void)
{
	if (list_is_empty(&tunnels))
		return;
	list_init(&tunnels);
	list_init(&idle_routes);
	idle_count = 0;
	memset(routes, 0, sizeof routes);
	memset(buckets, 0, sizeof buckets);
}

/* Routes. */

static struct route **bucket_of(const struct tunnel *tunnel, uint16_t peer_port)
{
	return &buckets[(unsigned)(tunnel->alias * 31 + peer_port) % BUCKETS];
}

struct route *route_by_alias(uint16_t alias)
{
	return routes[alias];
}

static void free_route(struct route *route)
{
	struct route **at = bucket_of(route->tunnel, route->peer_port);

	while (*at != route)
		at = &(*at)->next_in_bucket;
	*at = route->next_in_bucket;
	idle_count -= list_is_linked(&route->idle);
	list_remove(&route->idle);
	routes[route->alias] = NULL;
	alias_is_taken[route->alias] = false;
	free(route);
}

static void close_if_unused(struct tunnel *tunnel)
{
	if (tunnel->references || tunnel->routes_in_use)
		return;
	LIST_EACH(node, &idle_routes)
		if (CONTAINER_OF(node, struct route, idle)->tunnel == tunnel)
			free_route(CONTAINER_OF(node, struct route, idle));
	actor_stop(&tunnel->actor);
	fd_close(tunnel->fd);
	tunnel->fd = -1;
	alias_is_taken[tunnel->alias] = false;
	list_remove(&tunnel->node);
	actor_unref(&tunnel->actor);
}

struct route *route_create(struct tunnel *tunnel, const union address *local,
			   const union address *remote, uint16_t peer_port)
{
	if (idle_count >= MAX_IDLE_ROUTES)
		free_route(CONTAINER_OF(idle_routes.next, struct route, idle));

	struct route *route = calloc(1, sizeof *route), **bucket = bucket_of(tunnel, peer_port);

	if (!route || !(route->alias = take_alias())) {
		free(route);
		return NULL;
	}
	route->tunnel = tunnel;
	route->peer_port = peer_port;
	route->local = *local;
	route->remote = route->paths[0] = *remote;
	route->path_count = 1;
	route->next_in_bucket = *bucket;
	*bucket = routes[route->alias] = route;
	list_append(&idle_routes, &route->idle);
	idle_count++;
	return route;
}

void route_use(struct route *route, void *user)
{
	route->user = user;
	route->tunnel->routes_in_use++;
	list_remove(&route->idle);
	idle_count--;
}

void route_destroy(struct route *route)
{
	struct tunnel *tunnel = route->tunnel;

	tunnel->routes_in_use -= route->user != NULL;
	free_route(route);
	close_if_unused(tunnel);
}

static int path_of(const struct route *route, const union address *remote)
{
	for (int path = 0; path < route->path_count; path++)
		if (address_equal(&route->paths[path], remote))
			return path;
	return -1;
}

void route_add_paths(struct route *route, const struct paths *peer)
{
	const union address *first = &route->paths[0];

	for (size_t i = 0; i < peer->address_count && route->path_count < COUNT_OF(route->paths); i++) {
		roi_gid gid;

		memcpy(gid.raw, peer->addresses[i], sizeof gid.raw);

		union address address = address_from_gid(&gid, address_port(first));

		if (address.any.sa_family == first->any.sa_family && !address_is_wildcard(&address) &&
		    address_is_loopback(&address) == address_is_loopback(first) &&
		    path_of(route, &address) < 0)
			route->paths[route->path_count++] = address;
	}
}

/* Another path than the first must also show the association's tag. */
static struct route *find_route(const struct tunnel *tunnel, const union address *remote,
				const uint8_t *packet)
{
	uint16_t peer_port = get_be16(packet + SOURCE_AT);

	for (struct route *route = *bucket_of(tunnel, peer_port); route;
	     route = route->next_in_bucket) {
		int path = route->tunnel == tunnel && route->peer_port == peer_port
				   ? path_of(route, remote)
				   : -1;

		if (path == 0 || (path > 0 && get_be32(packet + TAG_AT) == route->own_tag))
			return route;
	}
	return NULL;
}

static void take_path(struct route *route, int path, const union address *local)
{
	if (path != route->path)
		log_info("the association with %s goes on through %s",
			 address_text(&route->paths[0]).text, address_text(&route->paths[path]).text);
	route->path = (uint8_t)path;
	route->remote = route->paths[path];
	route->local = *local;
	route->unanswered_since = 0;
}

static bool asks_for_answer(const uint8_t *packet, size_t length)
{
	for (size_t at = SCTP_COMMON_HEADER; at + CHUNK_HEADER <= length;
	     at += MAX((get_be16(packet + at + 2) + 3U) & ~3U, (unsigned)CHUNK_HEADER))
		if (packet[at] == CHUNK_DATA || packet[at] == CHUNK_HEARTBEAT)
			return true;
	return false;
}

static void choose_path(struct route *route)
{
	uint64_t now = clock_now();

	if (route->path_count > 1 && route->unanswered_since &&
	    now - route->unanswered_since >= PATH_PATIENCE)
		take_path(route, (route->path + 1) % route->path_count, &(union address){0});
	if (!route->unanswered_since)
		route->unanswered_since = now;
}

/* Packets. */

union control {
	struct cmsghdr header;
	uint8_t bytes[256];
};

static size_t put_control(union control *control, int level, int type, const void *data, size_t size)
{
	memset(control, 0, CMSG_SPACE(size));
	control->header.cmsg_len = CMSG_LEN(size);
	control->header.cmsg_level = level;
	control->header.cmsg_type = type;
	memcpy(CMSG_DATA(&control->header), data, size);
	return CMSG_SPACE(size);
}

static size_t put_source(union control *control, const union address *local)
{
	if (local->any.sa_family == AF_INET)
		return put_control(control, IPPROTO_IP, IP_PKTINFO,
				   &(struct in_pktinfo){.ipi_spec_dst = local->v4.sin_addr},
				   sizeof(struct in_pktinfo));
	if (local->any.sa_family == AF_INET6)
		return put_control(control, IPPROTO_IPV6, IPV6_PKTINFO,
				   &(struct in6_pktinfo){.ipi6_addr = local->v6.sin6_addr},
				   sizeof(struct in6_pktinfo));
	return 0;
}

static uint32_t checksum(uint8_t *packet, size_t length)
{
	put_be32(packet + CRC_AT, 0);
	return crc32c_add(CRC32C_START, packet, length);
}

void tunnel_output(uint8_t *packet, size_t length)
{
	struct route *route = routes[get_be16(packet + DESTINATION_AT)];

	if (!route || route->tunnel->alias != get_be16(packet + SOURCE_AT))
		return;

	if (length >= INIT_SIZE && packet[SCTP_COMMON_HEADER] == CHUNK_INIT)
		route->own_tag = get_be32(packet + INIT_TAG_AT);
	if (asks_for_answer(packet, length))
		choose_path(route);
	route->peer_tag = get_be32(packet + TAG_AT);
	put_be16(packet + SOURCE_AT, address_port(&route->tunnel->place.local));
	put_be16(packet + DESTINATION_AT, route->peer_port);
	crc32c_put(packet + CRC_AT, checksum(packet, length));

	union control control;
	struct msghdr message = {.msg_name = &route->remote,
				 .msg_namelen = address_length(&route->remote),
				 .msg_iov = &(struct iovec){packet, length},
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = put_source(&control, &route->local)};

	/* The first try may only collect an earlier packet's error. SCTP repeats what is lost. */
	if (sendmsg(route->tunnel->fd, &message, 0) < 0 && errno != EAGAIN)
		sendmsg(route->tunnel->fd, &message, 0);
}

struct datagram {
	union address local, remote;
	int error;
	size_t length;
	uint8_t bytes[1 << 16];
};

static void read_control(struct datagram *datagram, const struct cmsghdr *header)
{
	union {
		struct in_pktinfo v4;
		struct in6_pktinfo v6;
		struct sock_extended_err error;
	} data = {0};
	bool is_v6 = header->cmsg_level == IPPROTO_IPV6;

	memcpy(&data, CMSG_DATA(header), MIN(sizeof data, header->cmsg_len - CMSG_LEN(0)));
	if (header->cmsg_type == (is_v6 ? IPV6_RECVERR : IP_RECVERR))
		datagram->error = (int)data.error.ee_errno;
	else if (is_v6 && header->cmsg_type == IPV6_PKTINFO)
		address_from_sockaddr(&datagram->local,
				      &(union address){.v6 = {.sin6_family = AF_INET6,
							      .sin6_addr = data.v6.ipi6_addr}}
					       .any);
	else if (!is_v6 && header->cmsg_type == IP_PKTINFO)
		datagram->local =
			(union address){.v4 = {.sin_family = AF_INET, .sin_addr = data.v4.ipi_addr}};
}

static bool read_datagram(const struct tunnel *tunnel, struct datagram *datagram, int flags)
{
	union address from = {0};
	union control control;
	struct msghdr message = {.msg_name = &from,
				 .msg_namelen = sizeof from,
				 .msg_iov = &(struct iovec){datagram->bytes, sizeof datagram->bytes},
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = sizeof control};
	ssize_t length = recvmsg(tunnel->fd, &message, flags);

	if (length < 0)
		return false;
	datagram->length = (size_t)length;
	datagram->error = 0;
	datagram->local = datagram->remote = (union address){0};
	address_from_sockaddr(&datagram->remote, &from.any);
	for (struct cmsghdr *header = CMSG_FIRSTHDR(&message); header;
	     header = CMSG_NXTHDR(&message, header))
		read_control(datagram, header);
	return true;
}

static bool is_intact(const struct tunnel *tunnel, uint8_t *packet, size_t length)
{
	uint8_t crc[CRC32C_SIZE];

	if (length < SCTP_COMMON_HEADER + CHUNK_HEADER ||
	    get_be16(packet + DESTINATION_AT) != address_port(&tunnel->place.local))
		return false;
	memcpy(crc, packet + CRC_AT, sizeof crc);
	return crc32c_matches(crc, checksum(packet, length));
}

static void take_packet(struct tunnel *tunnel, struct datagram *datagram)
{
	uint8_t *packet = datagram->bytes;

	if (!is_intact(tunnel, packet, datagram->length))
		return;

	struct route *route = find_route(tunnel, &datagram->remote, packet);

	/* A stranger's packet gets a route too, for the INIT ACK or the ABORT. */
	if (!route && !tunnel->dials)
		route = route_create(tunnel, &datagram->local, &datagram->remote,
				     get_be16(packet + SOURCE_AT));
	if (!route)
		return;
	/* Each INIT ACK offers another tag. The packet that brings the association up has the true one.
	 */
	if (!route->user)
		route->own_tag = get_be32(packet + TAG_AT);
	if (get_be32(packet + TAG_AT) == route->own_tag)
		take_path(route, path_of(route, &datagram->remote), &datagram->local);
	put_be16(packet + SOURCE_AT, route->alias);
	put_be16(packet + DESTINATION_AT, tunnel->alias);
	user_input(route, packet, datagram->length);
}

/* An ICMP error counts only if it quotes the association's tag, which is 0 in an INIT. */
static void take_error(const struct tunnel *tunnel, struct datagram *datagram)
{
	uint8_t *packet = datagram->bytes;

	if (datagram->length < SCTP_COMMON_HEADER)
		return;
	put_be16(packet + SOURCE_AT, get_be16(packet + DESTINATION_AT));

	struct route *route = find_route(tunnel, &datagram->remote, packet);

	if (!route || !route->user || get_be32(packet + TAG_AT) != route->peer_tag)
		return;
	if (datagram->error == ECONNREFUSED || (!route->peer_tag && datagram->error != EMSGSIZE)) {
		route->error = datagram->error;
		user_input(route, NULL, 0);
	}
}

/* What the peer sent before it went is read first. True if it has taken all. */
static bool take_input(struct tunnel *tunnel, int packets, bool has_errors)
{
	static struct datagram datagram;

	for (int turn = 0; turn < packets; turn++) {
		if (read_datagram(tunnel, &datagram, 0))
			take_packet(tunnel, &datagram);
		else if (errno != EAGAIN)
			has_errors = true;
		else if (has_errors && read_datagram(tunnel, &datagram, MSG_ERRQUEUE))
			take_error(tunnel, &datagram);
		else
			return true;
	}
	return false;
}

/* Pollers keep up if they empty the socket, or spend a fair part of their time on it. */
void tunnel_poll(struct tunnel *tunnel)
{
	uint64_t start = clock_now();

	if (take_input(tunnel, PACKETS_PER_POLL, false) ||
	    (tunnel->time_polled += clock_now() - start) >= POLLING_CHECK_INTERVAL / 8)
		tunnel->polled = true;
}

static void watch(struct tunnel *tunnel)
{
	if (actor_watch(&tunnel->actor, tunnel->fd, tunnel->polled ? 0 : EPOLLIN) || tunnel->polled)
		actor_wake_by(&tunnel->actor, clock_now() + POLLING_CHECK_INTERVAL);
	tunnel->polled = false;
	tunnel->time_polled = 0;
}

void tunnel_stop_polling(struct tunnel *tunnel)
{
	tunnel->polled = false;
	watch(tunnel);
}

/* Sockets. */

static void run(struct actor *actor, uint32_t events)
{
	struct tunnel *tunnel = CONTAINER_OF(actor, struct tunnel, actor);

	sctp_lock();
	if (tunnel->fd >= 0 && !tunnel->polled)
		take_input(tunnel, PACKETS_PER_TURN, events & EPOLLERR);
	if (tunnel->fd >= 0)
		watch(tunnel);
	sctp_unlock();
}

static void release(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct tunnel, actor));
}

static void set_option(int fd, int level, int name, int value)
{
	setsockopt(fd, level, name, &value, sizeof value);
}

static int open_socket(struct link_place *place)
{
	union address *address = &place->local;
	int fd = netns_socket(place->zone, address->any.sa_family, SOCK_DGRAM, 0);

	if (fd < 0)
		return -1;
	netns_keep_to_host(place->zone, fd);
	set_option(fd, SOL_SOCKET, SO_SNDBUF, BUFFER_BYTES);
	set_option(fd, SOL_SOCKET, SO_RCVBUF, BUFFER_BYTES);
	set_option(fd, IPPROTO_IP, IP_TOS, place->traffic_class);
	set_option(fd, IPPROTO_IP, IP_RECVERR, 1);
	if (address->any.sa_family == AF_INET6) {
		set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, place->v6_only);
		set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, place->traffic_class);
		set_option(fd, IPPROTO_IPV6, IPV6_RECVERR, 1);
		set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
	} else {
		set_option(fd, IPPROTO_IP, IP_PKTINFO, 1);
	}
	if (!bind(fd, &address->any, address_length(address)) &&
	    !getsockname(fd, &address->any, &(socklen_t){sizeof *address}))
		return fd;
	fd_close(fd);
	return -1;
}

/* A closed listener's socket stays for its associations, and the next listener there takes it over.
 * Ports that ask to share have one socket too, until one of them listens. */
static struct tunnel *find_open(const struct link_place *place)
{
	LIST_EACH(node, &tunnels) {
		struct tunnel *tunnel = CONTAINER_OF(node, struct tunnel, node);
		const struct link_place *old = &tunnel->place;
		bool is_free = !tunnel->references ||
			       (old->share_port && place->share_port && !tunnel->listener);

		if (is_free && !tunnel->dials && old->zone == place->zone &&
		    old->v6_only == place->v6_only && address_equal(&old->local, &place->local))
			return tunnel;
	}
	return NULL;
}

static struct tunnel *create(struct link_place *place, bool dials)
{
	static const struct actor_ops ops = {.run = run, .free = release};
	struct tunnel *tunnel = calloc(1, sizeof *tunnel);

	if (!tunnel || (tunnel->fd = open_socket(place)) < 0) {
		free(tunnel);
		return NULL;
	}
	actor_init(&tunnel->actor, &ops, sctp_loop());
	list_append(&tunnels, &tunnel->node);
	tunnel->place = *place;
	tunnel->dials = dials;
	tunnel->alias = take_alias();
	getsockopt(tunnel->fd, SOL_SOCKET, SO_RCVBUF, &tunnel->receive_buffer,
		   &(socklen_t){sizeof tunnel->receive_buffer});

	int error = tunnel->alias ? actor_watch(&tunnel->actor, tunnel->fd, EPOLLIN) : ENOBUFS;

	if (error)
		close_if_unused(tunnel);
	errno = error;
	return error ? NULL : tunnel;
}

roi_status tunnel_open(struct link_place *place, bool dials, struct tunnel **tunnel)
{
	if (!(*tunnel = find_open(place)) && !(*tunnel = create(place, dials)))
		return fail_errno(errno, "cannot bind %s for SCTP in UDP",
				  address_text(&place->local).text);
	(*tunnel)->place.share_port = place->share_port;
	(*tunnel)->references++;
	return ROI_OK;
}

void tunnel_release(struct tunnel *tunnel)
{
	tunnel->references--;
	close_if_unused(tunnel);
}
