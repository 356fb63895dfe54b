/* usrsctp, over the tunnel. Its timers run on the module's thread. Any call that may send a packet
 * needs much stack. */
#include "base/clock.h"
#include "base/stack.h"
#include "link/sctp/tunnel.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <usrsctp.h>

typedef struct socket *stack_socket;
#define SET(socket, level, name, type, ...) \
	usrsctp_setsockopt(socket, level, name, &(type){__VA_ARGS__}, sizeof(type))

#include "link/sctp/sockets_api.h"

enum {
	LARGEST_MTU = 32768,
	DATA_CHUNK_HEADER = 16,
	IPV4_AND_UDP = 20 + 8,
	IPV6_AND_UDP = 40 + 8,
	SEND_BUFFER = 2 << 20,
	/* Loopback has no delay to fill, and a queue this short stays in the cache. */
	LOOPBACK_SEND_BUFFER = 384 << 10,
	SMALLEST_WINDOW = 2 * MAX_MESSAGE,
	MOST_CHUNKS_QUEUED = 8192, /* well within half of the sequence numbers */
	BACKLOG = 128,
};

#define TICK (5 * MILLISECOND)
/* Long enough for a delayed SACK, and for the timer that frees a closed socket. */
#define AFTERMATH (50 * MILLISECOND)
#define LONGEST_STEP_MS UINT64_C(60000)

struct user_channel {
	struct channel channel;
	struct socket *socket;
	struct route *route;
	struct list node;
};

struct user_binding {
	struct binding binding;
	struct socket *socket; /* NULL until it listens */
	struct tunnel *tunnel;
};

static struct list channels = {&channels, &channels};
static struct actor ticker; /* its address is also the one address that usrsctp knows */
static uint64_t ticked_at, busy_until;
static bool is_busy, had_traffic;

static struct user_channel *channel_of(struct channel *channel)
{
	return CONTAINER_OF(channel, struct user_channel, channel);
}

static int output(void *address, void *packet, size_t length, uint8_t tos, uint8_t dont_fragment)
{
	(void)address, (void)tos, (void)dont_fragment;
	tunnel_output(packet, length);
	return 0;
}

static struct sctp_status status_of(struct channel *channel)
{
	struct sctp_status status = {0};

	usrsctp_getsockopt(channel_of(channel)->socket, IPPROTO_SCTP, SCTP_STATUS, &status,
			   &(socklen_t){sizeof status});
	return status;
}

static void handle_timers(void *elapsed_ms)
{
	usrsctp_handle_timers((uint32_t)MIN(*(uint64_t *)elapsed_ms, LONGEST_STEP_MS));
}

static uint64_t run_timers(void)
{
	uint64_t now = clock_now(), elapsed_ms = ticked_at ? (now - ticked_at) / MILLISECOND : 0;

	ticked_at = ticked_at ? ticked_at + elapsed_ms * MILLISECOND : now;
	stack_call_deep(handle_timers, &elapsed_ms);
	return now;
}

static bool any_awaits_peer(void)
{
	LIST_EACH(node, &channels) {
		struct user_channel *user = CONTAINER_OF(node, struct user_channel, node);

		if (user->route->unanswered_since || status_of(&user->channel).sstat_unackdata)
			return true;
	}
	return false;
}

/* usrsctp does not say when its next timer is due. With nothing in flight, that is a heartbeat's. */
static void tick(struct actor *actor, uint32_t events)
{
	(void)events;
	sctp_lock();
	if (had_traffic || (ticked_at >= busy_until && any_awaits_peer()))
		busy_until = clock_now() + AFTERMATH;
	had_traffic = false;

	uint64_t now = run_timers();

	LIST_EACH(node, &channels) {
		struct user_channel *user = CONTAINER_OF(node, struct user_channel, node);

		if (usrsctp_get_events(user->socket) & (SCTP_EVENT_READ | SCTP_EVENT_ERROR))
			association_serve(user->channel.association);
	}
	is_busy = had_traffic || now < busy_until + 2 * TICK;
	if (is_busy || !list_is_empty(&channels))
		actor_wake_by(actor,
			      now + (is_busy ? TICK : 2 * MILLISECOND * patience().longest_rto_ms));
	sctp_unlock();
}

/* Before anything that may start a timer, which would otherwise count from the last slow tick. */
static void keep_ticking(void)
{
	static const struct actor_ops ops = {.run = tick};

	had_traffic = true;
	if (is_busy)
		return;
	is_busy = true;
	if (!ticker.ops)
		actor_init(&ticker, &ops, sctp_loop());
	actor_wake_by(&ticker, run_timers() + TICK);
}

void user_forget_parent(void)
{
	list_init(&channels);
	ticker = (struct actor){0};
	is_busy = false;
	tunnels_forget_parent();
}

static void *initialise(void *unused)
{
	usrsctp_init_nothreads(0, output, NULL);
	return unused;
}

static roi_status start_stack(void)
{
	static bool started;

	if (started)
		return ROI_OK;

	/* It starts one thread even so, which must take after ours and not after the program's. */
	int error = thread_call(initialise, NULL);

	if (error)
		return fail_errno(error, "cannot start usrsctp");
	started = true;
	usrsctp_enable_crc32c_offload();
	usrsctp_sysctl_set_sctp_max_chunks_on_queue(MOST_CHUNKS_QUEUED);
	usrsctp_sysctl_set_sctp_delayed_sack_time_default(SACK_DELAY_MS);
	usrsctp_sysctl_set_sctp_enable_sack_immediately(1);
	/* DDP needs no extension, and each is more that a peer could reach. */
	usrsctp_sysctl_set_sctp_asconf_enable(0);
	usrsctp_sysctl_set_sctp_auth_enable(0);
	usrsctp_sysctl_set_sctp_ecn_enable(0);
	usrsctp_sysctl_set_sctp_pr_enable(0);
	usrsctp_sysctl_set_sctp_reconfig_enable(0);
	usrsctp_register_address(&ticker);
	return ROI_OK;
}

static struct sockaddr_conn alias_address(uint16_t alias)
{
	return (struct sockaddr_conn){
		.sconn_family = AF_CONN, .sconn_port = htons(alias), .sconn_addr = &ticker};
}

/* An association's can only be lowered. */
static void set_mtu(struct socket *socket, uint32_t mtu, sa_family_t family)
{
	uint32_t headers = (family == AF_INET6 ? IPV6_AND_UDP : IPV4_AND_UDP) + SCTP_COMMON_HEADER;

	SET(socket, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
	    .spp_address.ss_family = AF_CONN, .spp_flags = SPP_PMTUD_DISABLE,
	    .spp_pathmtu = (MIN(MAX(mtu, 576U), (uint32_t)LARGEST_MTU) - headers) & ~3U);
}

static void fit_to_path(struct socket *socket, uint32_t mtu, const union address *local,
			const union address *peer)
{
	set_mtu(socket, mtu, peer->any.sa_family);
	if (address_is_loopback(peer) || address_same_host(local, peer))
		SET(socket, SOL_SOCKET, SO_SNDBUF, int, LOOPBACK_SEND_BUFFER);
}

/* Accepted sockets inherit these. The window is what the UDP socket can hold. */
static void tune(struct socket *socket, const struct tunnel *tunnel)
{
	struct patience wait = patience();

	SET(socket, SOL_SOCKET, SO_SNDBUF, int, SEND_BUFFER);
	SET(socket, SOL_SOCKET, SO_RCVBUF, int,
	    (int)MAX(tunnel->receive_buffer / 2, (uint32_t)SMALLEST_WINDOW));
	SET(socket, IPPROTO_SCTP, SCTP_FRAGMENT_INTERLEAVE, int, 0);
	set_timers(socket, wait);
	SET(socket, IPPROTO_SCTP, SCTP_PEER_ADDR_PARAMS, struct sctp_paddrparams,
	    .spp_hbinterval = wait.longest_rto_ms, .spp_pathmaxrxt = wait.retransmissions,
	    .spp_flags = SPP_HB_ENABLE);
}

static int subscribe(struct socket *socket, uint16_t type)
{
	return SET(socket, IPPROTO_SCTP, SCTP_EVENT, struct sctp_event, .se_type = type, .se_on = 1);
}

static void close_now(void *socket)
{
	usrsctp_close(socket);
}

static void close_socket(struct socket *socket)
{
	int error = errno;

	SET(socket, SOL_SOCKET, SO_LINGER, struct linger, .l_onoff = 1);
	keep_ticking();
	stack_call_deep(close_now, socket);
	errno = error;
}

static struct socket *open_socket(const struct tunnel *tunnel, uint32_t mtu, sa_family_t family)
{
	struct socket *socket = usrsctp_socket(AF_CONN, SOCK_STREAM, IPPROTO_SCTP, NULL, NULL, 0, NULL);
	struct sockaddr_conn address = alias_address(tunnel->alias);

	if (!socket)
		return NULL;
	tune(socket, tunnel);
	set_mtu(socket, mtu, family);
	if (usrsctp_set_non_blocking(socket, 1) || set_up_for_ddp(socket) ||
	    SET(socket, IPPROTO_SCTP, SCTP_REUSE_PORT, int, 1) ||
	    subscribe(socket, SCTP_ASSOC_CHANGE) || subscribe(socket, SCTP_ADAPTATION_INDICATION) ||
	    usrsctp_bind(socket, (struct sockaddr *)&address, sizeof address)) {
		close_socket(socket);
		return NULL;
	}
	return socket;
}

/* Takes over the socket. */
static struct channel *wrap(struct socket *socket, struct route *route)
{
	struct user_channel *user = route && !route->user ? calloc(1, sizeof *user) : NULL;

	if (!user) {
		close_socket(socket);
		return NULL;
	}
	user->socket = socket;
	user->route = route;
	user->channel.local = route->local;
	user->channel.peer = route->remote;
	address_set_port(&user->channel.local, address_port(&route->tunnel->place.local));
	address_set_port(&user->channel.peer, route->peer_port);
	route_use(route, user);
	list_append(&channels, &user->node);
	keep_ticking();
	return &user->channel;
}

static void accept_all(const struct user_binding *listener)
{
	struct sockaddr_conn from;
	struct socket *socket;

	while ((socket = usrsctp_accept(listener->socket, (struct sockaddr *)&from,
					&(socklen_t){sizeof from}))) {
		struct channel *channel = wrap(socket, route_by_alias(ntohs(from.sconn_port)));

		if (!channel)
			continue;

		union address source = channel->local;

		usrsctp_set_non_blocking(socket, 1);
		fit_to_path(socket, probe_path(listener->tunnel->place.zone, &source, &channel->peer),
			    &channel->local, &channel->peer);
		association_accept(listener->binding.port, channel);
	}
}

struct input {
	struct route *route;
	const uint8_t *packet;
	size_t length;
};

static void take_input(void *argument)
{
	const struct input *input = argument;
	const struct route *route = input->route;
	const uint8_t *packet = input->packet;
	const struct user_binding *listener = route->tunnel->listener;

	if (packet && packet[SCTP_COMMON_HEADER] != CHUNK_HEARTBEAT &&
	    packet[SCTP_COMMON_HEADER] != CHUNK_HEARTBEAT_ACK)
		keep_ticking();
	if (packet)
		usrsctp_conninput(&ticker, packet, input->length, 0);
	if (route->user)
		association_serve(((struct user_channel *)route->user)->channel.association);
	else if (listener)
		accept_all(listener);
}

void user_input(struct route *route, const uint8_t *packet, size_t length)
{
	stack_call_deep(take_input, &(struct input){route, packet, length});
}

static roi_status bind_port(struct link_place *place, struct binding **binding)
{
	struct user_binding *user = calloc(1, sizeof *user);

	if (!user)
		return fail(ROI_NO_RESOURCES, "out of memory for a port");

	roi_status status = start_stack();

	if (!status)
		status = tunnel_open(place, false, &user->tunnel);
	if (status)
		free(user);
	else
		*binding = &user->binding;
	return status;
}

static roi_status listen_on(struct binding *binding)
{
	struct user_binding *user = CONTAINER_OF(binding, struct user_binding, binding);
	struct socket *socket = NULL;

	if (user->tunnel->listener)
		errno = EADDRINUSE;
	else
		socket = open_socket(user->tunnel, LARGEST_MTU, AF_INET);
	if (socket && !usrsctp_listen(socket, BACKLOG)) {
		user->socket = socket;
		user->tunnel->listener = user;
		return ROI_OK;
	}
	if (socket)
		close_socket(socket);
	return fail_errno(errno, "cannot listen on %s", address_text(&user->tunnel->place.local).text);
}

static void unbind(struct binding *binding)
{
	struct user_binding *user = CONTAINER_OF(binding, struct user_binding, binding);

	if (user->socket) {
		close_socket(user->socket);
		user->tunnel->listener = NULL;
	}
	tunnel_release(user->tunnel);
	free(user);
}

static void close_channel(struct channel *channel)
{
	struct user_channel *user = channel_of(channel);

	close_socket(user->socket);
	route_destroy(user->route);
	list_remove(&user->node);
	free(user);
}

/* NULL with errno. */
static struct channel *open_channel(struct tunnel *tunnel, const union address *source,
				    const union address *peer, uint32_t mtu)
{
	struct socket *socket = open_socket(tunnel, mtu, peer->any.sa_family);
	struct channel *channel =
		socket ? wrap(socket, route_create(tunnel, source, peer, address_port(peer))) : NULL;

	if (!channel)
		return NULL;

	struct sockaddr_conn address = alias_address(channel_of(channel)->route->alias);

	fit_to_path(socket, mtu, source, peer);
	if (!usrsctp_connect(socket, (struct sockaddr *)&address, sizeof address) ||
	    errno == EINPROGRESS)
		return channel;
	close_channel(channel);
	return NULL;
}

static roi_status connect_to(const struct link_place *place, const union address *peer,
			     const struct paths *own, struct channel **channel)
{
	struct link_place bound = *place;
	union address source = place->local;
	uint32_t mtu = probe_path(place->zone, &source, peer);
	struct tunnel *tunnel;

	if (!mtu)
		return fail_errno(errno, "cannot connect to %s", address_text(peer).text);
	bound.local = own->port ? (union address){.any.sa_family = peer->any.sa_family} : source;

	roi_status status = start_stack();

	if (status || (status = tunnel_open(&bound, true, &tunnel)))
		return status;
	if (!(*channel = open_channel(tunnel, &source, peer, mtu)))
		status = fail_errno(errno, "cannot connect to %s", address_text(peer).text);
	tunnel_release(tunnel);
	return status;
}

struct sending {
	struct socket *socket;
	const struct message *message;
	int error;
};

static void send_now(void *argument)
{
	struct sending *job = argument;
	const struct message *message = job->message;
	struct sctp_sndinfo info = send_info(message);

	keep_ticking();
	if (usrsctp_sendv(job->socket, message->bytes, message->length, NULL, 0, &info, sizeof info,
			  SCTP_SENDV_SNDINFO, 0) < 0)
		job->error = errno;
}

static int send_message(struct channel *channel, const struct message *message)
{
	struct sending job = {channel_of(channel)->socket, message, 0};

	stack_call_deep(send_now, &job);
	return job.error;
}

static struct notice next_notice(struct channel *channel, uint8_t *buffer)
{
	const struct user_channel *user = channel_of(channel);
	struct sctp_rcvinfo info = {0};
	unsigned info_type = 0;
	int flags = 0;
	ssize_t length = usrsctp_recvv(user->socket, buffer, MAX_MESSAGE, NULL, NULL, &info,
				       &(socklen_t){sizeof info}, &info_type, &flags);
	int error = length < 0 ? errno : 0;

	if (error == EAGAIN && !(error = user->route->error))
		return (struct notice){.kind = NOTICE_NONE};
	if (length <= 0)
		return (struct notice){.kind = NOTICE_END,
				       .value = (uint32_t)(error == ECONNABORTED ? ETIMEDOUT : error)};

	struct notice notice = read_notice(buffer, (size_t)length, flags, &info);
	/* After a loss, the socket's error says whether the peer aborted or fell silent. */
	bool is_loss = notice.value == SCTP_COMM_LOST || notice.value == SCTP_CANT_STR_ASSOC;

	if (notice.kind == NOTICE_END)
		return (struct notice){.kind = is_loss ? NOTICE_OTHER : NOTICE_END};
	return notice;
}

struct receiving {
	struct channel *channel;
	uint8_t *buffer;
	struct notice notice;
};

static void receive_now(void *argument)
{
	struct receiving *job = argument;

	job->notice = next_notice(job->channel, job->buffer);
}

static struct notice receive(struct channel *channel, uint8_t *buffer)
{
	struct receiving job = {.channel = channel};

	job.buffer = buffer;
	stack_call_deep(receive_now, &job);
	return job.notice;
}

static void poll_channel(struct channel *channel)
{
	tunnel_poll(channel_of(channel)->route->tunnel);
}

static void stop_polling(struct channel *channel)
{
	tunnel_stop_polling(channel_of(channel)->route->tunnel);
}

/* Input and room come only with packets, and each packet serves its association. */
static void watch(struct channel *channel, bool input, bool room)
{
	(void)channel, (void)input, (void)room;
}

static uint32_t fragment_size(struct channel *channel)
{
	return status_of(channel).sstat_fragmentation_point;
}

static void shrink_packets(struct channel *channel, uint32_t size)
{
	set_mtu(channel_of(channel)->socket,
		size + DATA_CHUNK_HEADER + SCTP_COMMON_HEADER + IPV4_AND_UDP, AF_INET);
}

static bool is_acknowledged(struct channel *channel)
{
	return !status_of(channel).sstat_unackdata;
}

static void add_paths(struct channel *channel, const struct paths *peer)
{
	route_add_paths(channel_of(channel)->route, peer);
}

static void shut_down_now(void *socket)
{
	usrsctp_shutdown(socket, SHUT_WR);
}

static void shut_down(struct channel *channel)
{
	keep_ticking();
	stack_call_deep(shut_down_now, channel_of(channel)->socket);
}

const struct backend user_backend = {
	.name = "usrsctp over UDP",
	.refusal = "nothing listens there for SCTP in UDP (see link and sctp-stack at that end)",
	.bind = bind_port,
	.listen = listen_on,
	.unbind = unbind,
	.connect = connect_to,
	.send = send_message,
	.receive = receive,
	.poll = poll_channel,
	.stop_polling = stop_polling,
	.watch = watch,
	.fragment_size = fragment_size,
	.shrink_packets = shrink_packets,
	.is_acknowledged = is_acknowledged,
	.add_paths = add_paths,
	.shutdown = shut_down,
	.close = close_channel,
};
