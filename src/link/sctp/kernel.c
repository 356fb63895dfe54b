/* The kernel's SCTP, with one socket for each association. */
#include "base/clock.h"
#include "base/fd.h"
#include "base/netns.h"
#include "base/settings.h"
#include "link/sctp/backend.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include <linux/sctp.h>
#include <linux/sock_diag.h>

typedef int stack_socket;
#define SET(fd, level, name, type, ...) setsockopt(fd, level, name, &(type){__VA_ARGS__}, sizeof(type))

#include "link/sctp/sockets_api.h"

enum { BUFFER_BYTES = 4 << 20, ACCEPTS_PER_RUN = 32 };

#define ACCEPT_PAUSE (100 * MILLISECOND)

struct kernel_socket {
	union {
		struct channel channel;
		struct binding binding;
	};
	struct actor actor;
	int fd;			 /* -1 once closed */
	int error;		 /* that a call other than reading was given */
	struct link_place place; /* of a listener */
};

static struct kernel_socket *socket_of(void *channel_or_binding)
{
	return channel_or_binding;
}

bool kernel_has_sctp(void)
{
	int fd = netns_socket(0, AF_INET, SOCK_STREAM, IPPROTO_SCTP);

	fd_close(fd);
	return fd >= 0 || status_from_errno(errno) == ROI_NO_RESOURCES;
}

/* Accepted sockets inherit these. */
static void tune(int fd, uint8_t traffic_class)
{
	struct patience wait = patience();

	SET(fd, SOL_SOCKET, SO_SNDBUF, int, BUFFER_BYTES);
	SET(fd, SOL_SOCKET, SO_RCVBUF, int, BUFFER_BYTES);
	SET(fd, IPPROTO_IP, IP_TOS, int, traffic_class);
	SET(fd, IPPROTO_IPV6, IPV6_TCLASS, int, traffic_class);
	SET(fd, IPPROTO_SCTP, SCTP_DELAYED_SACK, struct sctp_sack_info, .sack_delay = SACK_DELAY_MS,
	    .sack_freq = 2);
	set_timers(fd, wait);
	SET(fd, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
	    .spp_hbinterval = wait.longest_rto_ms, .spp_flags = SPP_HB_ENABLE);
	/* A peer lists all its addresses, and those may lie outside a VPN or an IPsec policy. SCTP
	 * sends no data to one that no heartbeat has confirmed. */
	if (!settings()->failover)
		SET(fd, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
		    .spp_flags = SPP_HB_DISABLE);
}

static void start_heartbeats(const struct kernel_socket *socket)
{
	struct sctp_paddrparams path = {.spp_flags = SPP_HB_ENABLE};

	memcpy(&path.spp_address, &socket->channel.peer, sizeof socket->channel.peer);
	setsockopt(socket->fd, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, &path, sizeof path);
}

static int open_socket(const struct link_place *place)
{
	int fd = netns_socket(place->zone, place->local.any.sa_family, SOCK_STREAM, IPPROTO_SCTP);

	if (fd < 0)
		return -1;
	netns_keep_to_host(place->zone, fd);
	tune(fd, place->traffic_class);
	SET(fd, IPPROTO_IPV6, IPV6_V6ONLY, int, place->v6_only);
	if (set_up_for_ddp(fd) || SET(fd, IPPROTO_SCTP, SCTP_EVENTS, struct sctp_event_subscribe,
				      .sctp_association_event = 1, .sctp_adaptation_layer_event = 1)) {
		fd_close(fd);
		return -1;
	}
	return fd;
}

static void release(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct kernel_socket, actor));
}

/* Takes over the descriptor. */
static struct kernel_socket *wrap(int fd, const struct actor_ops *ops)
{
	struct kernel_socket *socket = calloc(1, sizeof *socket);

	if (!socket) {
		fd_close(fd);
		return NULL;
	}
	actor_init(&socket->actor, ops, sctp_loop());
	socket->fd = fd;
	return socket;
}

static void close_socket(struct kernel_socket *socket)
{
	actor_stop(&socket->actor);
	fd_close(socket->fd);
	socket->fd = -1;
	actor_unref(&socket->actor);
}

static union address local_address(int fd)
{
	union address raw = {0}, address = {0};

	if (!getsockname(fd, &raw.any, &(socklen_t){sizeof raw}))
		address_from_sockaddr(&address, &raw.any);
	return address;
}

static void watch(struct channel *channel, bool input, bool room)
{
	struct kernel_socket *socket = socket_of(channel);

	if (actor_watch(&socket->actor, socket->fd, (input ? EPOLLIN : 0) | (room ? EPOLLOUT : 0)))
		actor_wake_by(&socket->actor, clock_now() + MILLISECOND);
}

static void run_channel(struct actor *actor, uint32_t events)
{
	struct kernel_socket *socket = CONTAINER_OF(actor, struct kernel_socket, actor);

	(void)events;
	sctp_lock();
	if (socket->fd >= 0)
		association_serve(socket->channel.association);
	sctp_unlock();
}

static const struct actor_ops channel_ops = {.run = run_channel, .free = release};

/* A wildcard listener's association is on every address, and getsockname() may give the one that
 * another association uses. So this gives the one from which the peer is answered. */
static union address answering_address(const struct link_place *place, const union address *peer)
{
	union address local = {.any.sa_family = peer->any.sa_family};

	if (!address_is_wildcard(&place->local))
		return place->local;
	probe_path(place->zone, &local, peer);
	address_set_port(&local, address_port(&place->local));
	return local;
}

/* False if it should pause. */
static bool accept_some(struct kernel_socket *listener)
{
	for (int i = 0; i < ACCEPTS_PER_RUN; i++) {
		union address peer;
		int fd = FD_OWN(accept4(listener->fd, &peer.any, &(socklen_t){sizeof peer},
					SOCK_NONBLOCK | SOCK_CLOEXEC));
		struct kernel_socket *socket = fd < 0 ? NULL : wrap(fd, &channel_ops);

		if (!socket)
			return errno == EAGAIN || errno == ECONNABORTED;
		address_from_sockaddr(&socket->channel.peer, &peer.any);
		socket->channel.local = answering_address(&listener->place, &socket->channel.peer);
		association_accept(listener->binding.port, &socket->channel);
	}
	return true;
}

static void run_listener(struct actor *actor, uint32_t events)
{
	struct kernel_socket *listener = CONTAINER_OF(actor, struct kernel_socket, actor);

	(void)events;
	sctp_lock();
	if (listener->fd >= 0 &&
	    (!accept_some(listener) || actor_watch(actor, listener->fd, EPOLLIN))) {
		actor_watch(actor, -1, 0);
		actor_wake_by(actor, clock_now() + ACCEPT_PAUSE);
	}
	sctp_unlock();
}

/* As on TCP, the option is on only to get past old associations, and while listening. */
static int bind_exclusively(int fd, const struct link_place *place)
{
	const union address *address = &place->local;

	if (!place->share_port && !bind(fd, &address->any, address_length(address)))
		return 0;
	if (place->is_probe)
		return -1;
	SET(fd, SOL_SOCKET, SO_REUSEADDR, int, 1);

	int result = bind(fd, &address->any, address_length(address));

	if (!result)
		SET(fd, SOL_SOCKET, SO_REUSEADDR, int, place->share_port);
	return result;
}

static roi_status bind_port(struct link_place *place, struct binding **binding)
{
	static const struct actor_ops ops = {.run = run_listener, .free = release};
	int fd = open_socket(place);

	if (fd < 0 || bind_exclusively(fd, place)) {
		fd_close(fd);
		return fail_errno(errno, "cannot bind %s for SCTP", address_text(&place->local).text);
	}

	union address bound = local_address(fd);
	struct kernel_socket *socket = wrap(fd, &ops);

	if (!socket)
		return fail(ROI_NO_RESOURCES, "out of memory for a port");
	address_set_port(&place->local, address_port(&bound));
	socket->place = *place;
	*binding = &socket->binding;
	return ROI_OK;
}

static roi_status listen_on(struct binding *binding)
{
	struct kernel_socket *socket = socket_of(binding);

	SET(socket->fd, SOL_SOCKET, SO_REUSEADDR, int, 1);
	if (listen(socket->fd, INT_MAX))
		return fail_errno(errno, "cannot listen for SCTP");
	actor_kick(&socket->actor);
	return ROI_OK;
}

static void unbind(struct binding *binding)
{
	close_socket(socket_of(binding));
}

static void add_own_addresses(int fd, const union address *first, const struct paths *own)
{
	for (size_t i = 0; own->port && i < own->address_count; i++) {
		roi_gid gid;

		memcpy(gid.raw, own->addresses[i], sizeof gid.raw);

		union address address = address_from_gid(&gid, 0);

		if (address.any.sa_family == first->any.sa_family &&
		    address_is_loopback(&address) == address_is_loopback(first))
			setsockopt(fd, IPPROTO_SCTP, SCTP_SOCKOPT_BINDX_ADD, &address,
				   address_length(&address));
	}
}

static roi_status connect_to(const struct link_place *place, const union address *peer,
			     const struct paths *own, struct channel **channel)
{
	union address source = place->local;
	int fd = probe_path(place->zone, &source, peer) ? open_socket(place) : -1;

	if (fd < 0 || bind(fd, &source.any, address_length(&source))) {
		fd_close(fd);
		return fail_errno(errno, "cannot connect to %s", address_text(peer).text);
	}
	source = local_address(fd);
	add_own_addresses(fd, &source, own);

	int error = connect(fd, &peer->any, address_length(peer)) && errno != EINPROGRESS ? errno : 0;
	struct kernel_socket *socket = wrap(fd, &channel_ops);

	if (!socket)
		return fail(ROI_NO_RESOURCES, "out of memory for an association");
	socket->error = error;
	socket->channel = (struct channel){.local = source, .peer = *peer};
	*channel = &socket->channel;
	return ROI_OK;
}

static int send_message(struct channel *channel, const struct message *message)
{
	struct kernel_socket *socket = socket_of(channel);
	struct sctp_sndinfo info = send_info(message);
	union {
		struct cmsghdr header;
		uint8_t bytes[CMSG_SPACE(sizeof info)];
	} control = {.bytes = {0}};
	struct msghdr header = {.msg_iov = &(struct iovec){(void *)message->bytes, message->length},
				.msg_iovlen = 1,
				.msg_control = &control,
				.msg_controllen = sizeof control};

	control.header.cmsg_len = CMSG_LEN(sizeof info);
	control.header.cmsg_level = IPPROTO_SCTP;
	control.header.cmsg_type = SCTP_SNDINFO;
	memcpy(CMSG_DATA(&control.header), &info, sizeof info);
	if (sendmsg(socket->fd, &header, MSG_NOSIGNAL) >= 0)
		return 0;
	if (errno != EAGAIN && errno != ENOMEM && errno != ENOBUFS)
		socket->error = errno;
	return errno;
}

static struct notice receive(struct channel *channel, uint8_t *buffer)
{
	const struct kernel_socket *socket = socket_of(channel);
	struct sctp_rcvinfo info = {0};
	union {
		struct cmsghdr header;
		uint8_t bytes[CMSG_SPACE(sizeof info)];
	} control;
	struct msghdr header = {.msg_iov = &(struct iovec){buffer, MAX_MESSAGE},
				.msg_iovlen = 1,
				.msg_control = &control,
				.msg_controllen = sizeof control};
	ssize_t length = recvmsg(socket->fd, &header, 0);

	if (length < 0 && errno == EAGAIN && !socket->error)
		return (struct notice){.kind = NOTICE_NONE};
	if (length <= 0)
		return (struct notice){
			.kind = NOTICE_END,
			.value = (uint32_t)(socket->error || !length ? socket->error : errno)};
	if (CMSG_FIRSTHDR(&header))
		memcpy(&info, CMSG_DATA(&control.header), sizeof info);

	struct notice notice = read_notice(buffer, (size_t)length, header.msg_flags, &info);

	if (notice.kind == NOTICE_UP)
		start_heartbeats(socket);
	if (notice.kind == NOTICE_END) {
		notice.value = 0;
		getsockopt(socket->fd, SOL_SOCKET, SO_ERROR, &notice.value, &(socklen_t){sizeof(int)});
	}
	return notice;
}

static void poll_channel(struct channel *channel)
{
	association_serve(channel->association);
}

static uint32_t fragment_size(struct channel *channel)
{
	struct sctp_status status = {0};

	getsockopt(socket_of(channel)->fd, IPPROTO_SCTP, SCTP_STATUS, &status,
		   &(socklen_t){sizeof status});
	return status.sstat_fragmentation_point;
}

/* Discovery would raise the MTU again, since nothing on the path objects to it. */
static void shrink_packets(struct channel *channel, uint32_t size)
{
	struct sctp_status status = {0};
	int fd = socket_of(channel)->fd;

	if (!getsockopt(fd, IPPROTO_SCTP, SCTP_STATUS, &status, &(socklen_t){sizeof status}))
		SET(fd, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
		    .spp_flags = SPP_PMTUD_DISABLE,
		    .spp_pathmtu =
			    status.sstat_primary.spinfo_mtu - status.sstat_fragmentation_point + size);
}

/* SCTP_STATUS would count only up to the last SACK. */
static bool is_acknowledged(struct channel *channel)
{
	uint32_t memory[SK_MEMINFO_VARS] = {0};

	getsockopt(socket_of(channel)->fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory});
	return !memory[SK_MEMINFO_WMEM_QUEUED];
}

static void shut_down(struct channel *channel)
{
	shutdown(socket_of(channel)->fd, SHUT_WR);
}

static void close_channel(struct channel *channel)
{
	SET(socket_of(channel)->fd, SOL_SOCKET, SO_LINGER, struct linger, .l_onoff = 1);
	close_socket(socket_of(channel));
}

const struct backend kernel_backend = {
	.name = "the kernel's SCTP",
	.refusal = "nothing listens there for the kernel's SCTP (see link and sctp-stack at that end)",
	.bind = bind_port,
	.listen = listen_on,
	.unbind = unbind,
	.connect = connect_to,
	.send = send_message,
	.receive = receive,
	.poll = poll_channel,
	.watch = watch,
	.fragment_size = fragment_size,
	.shrink_packets = shrink_packets,
	.is_acknowledged = is_acknowledged,
	.shutdown = shut_down,
	.close = close_channel,
};
