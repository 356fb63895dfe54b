#include "drivers/soft/connect/entrance.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/fd_table.h"
#include "base/guest/intercept.h"
#include "base/netns.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "stream/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#define LOOK_UP_INTERVAL MILLISECOND
#define UDP_RETRY_PAUSE (250 * MILLISECOND)

enum { QUESTIONS_PER_RUN = 64, LOOK_UP_BURST = 64, PORTS = 1 << 16 };

struct entrance {
	struct actor actor; /* it watches `udp` */
	struct list node;
	struct own_port *port;
	struct acceptor *acceptor;
	int udp;	 /* or -1 */
	bool awaits_udp; /* another socket has the port */
	uint16_t tcp_port;
};

static struct list entrances;
static _Atomic unsigned started_generation;
/* A bit for each number that has had an entrance, whose connections may outlast it. */
static _Atomic uint8_t borrowed[PORTS / 8];

void entrances_start(void)
{
	list_init(&entrances);
	/* A child's are its parent's. */
	for (size_t i = 0; i < sizeof borrowed; i++)
		atomic_store_explicit(&borrowed[i], 0, memory_order_relaxed);
	started_generation = fork_generation;
}

static uint16_t number_of(const struct entrance *entrance)
{
	return address_port(&entrance->port->place.local);
}

/* Answering other hosts. */

/* Learns where a question was sent to, and has the answer come from there. The kernel then sends none
 * for a question to a broadcast address or a group. */
static bool take_destination(struct cmsghdr *control, union address *local)
{
	struct in6_pktinfo v6;
	struct in_pktinfo v4;

	if (control && control->cmsg_level == IPPROTO_IP) {
		memcpy(&v4, CMSG_DATA(control), sizeof v4);
		*local = (union address){.v4 = {.sin_family = AF_INET, .sin_addr = v4.ipi_addr}};
		v4 = (struct in_pktinfo){.ipi_spec_dst = v4.ipi_addr};
		memcpy(CMSG_DATA(control), &v4, sizeof v4);
	} else if (control) {
		memcpy(&v6, CMSG_DATA(control), sizeof v6);
		*local = address_from_gid((const roi_gid *)&v6.ipi6_addr, 0);
		if (address_is_link_local(local))
			local->v6.sin6_scope_id = v6.ipi6_ifindex;
		v6.ipi6_ifindex = 0;
		memcpy(CMSG_DATA(control), &v6, sizeof v6);
	}
	return control;
}

/* Anyone can ask, and a look-up takes dozens of system calls under the control lock. */
static bool may_look_up(void)
{
	static uint64_t spent_until;
	uint64_t now = clock_now();

	if (spent_until >= now + LOOK_UP_BURST * LOOK_UP_INTERVAL)
		return false;
	spent_until = MAX(spent_until, now) + LOOK_UP_INTERVAL;
	return true;
}

/* One socket answers for every port space, so also for other processes. False if the caller has to ask
 * again. */
static bool answer(const struct entrance *entrance, union address local, struct port_query *query)
{
	uint16_t found = entrance->tcp_port;

	if (query->space != entrance->port->space) {
		if (!may_look_up())
			return false;
		address_set_port(&local, number_of(entrance));
		found = own_port_look_up(entrance->port->place.zone, query->space, &local);
	}
	query->kind = !found ? PORT_NOBODY : found == number_of(entrance) ? PORT_SAME : PORT_OTHER;
	query->port = query->kind == PORT_OTHER ? found : 0;
	return true;
}

/* False if none waits. */
static bool take_question(const struct entrance *entrance)
{
	_Alignas(struct cmsghdr) uint8_t control[CMSG_SPACE(sizeof(struct in6_pktinfo))] = {0};
	uint8_t bytes[PORT_QUERY_SIZE];
	union address asker, local;
	struct port_query query;
	struct msghdr message = {.msg_name = &asker,
				 .msg_namelen = sizeof asker,
				 .msg_iov = &(struct iovec){bytes, sizeof bytes},
				 .msg_iovlen = 1,
				 .msg_control = control,
				 .msg_controllen = sizeof control};
	ssize_t length = recvmsg(entrance->udp, &message, 0);

	if (length < 0 || !port_query_decode(bytes, (size_t)length, &query) ||
	    query.kind != PORT_QUESTION || !take_destination(CMSG_FIRSTHDR(&message), &local) ||
	    (!entrance->port->place.zone && !port_allows(&local)) || !answer(entrance, local, &query))
		return length >= 0;
	port_query_encode(bytes, &query);
	sendmsg(entrance->udp, &message, 0);
	return true;
}

static void close_udp(struct entrance *entrance)
{
	actor_watch(&entrance->actor, -1, 0);
	fd_close(entrance->udp);
	entrance->udp = -1;
	entrance->awaits_udp = false;
}

/* Without it, other hosts dial the TCP port of this number. Its holder may be a listener in another
 * space, which answers for this one only until it closes. */
static void open_udp(struct entrance *entrance)
{
	const struct link_place *place = &entrance->port->place;
	int fd = entrance->udp = netns_socket(place->zone, place->local.any.sa_family, SOCK_DGRAM, 0);

	if (fd >= 0 && place->local.any.sa_family == AF_INET) {
		tcp_set_option(fd, IPPROTO_IP, IP_PKTINFO, 1);
	} else if (fd >= 0) {
		tcp_set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, place->v6_only);
		tcp_set_option(fd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
	}
	if (fd >= 0)
		netns_keep_to_host(place->zone, fd);

	int error = fd < 0 || bind(fd, &place->local.any, address_length(&place->local))
			    ? errno
			    : actor_watch(&entrance->actor, fd, EPOLLIN);
	bool is_retry = entrance->awaits_udp;

	entrance->awaits_udp = false;
	if (!error)
		return;
	if (!is_retry)
		log_info("the listener on %s answers no questions by UDP: %s",
			 address_text(&place->local).text, strerror(error));
	close_udp(entrance);
	entrance->awaits_udp = is_retry || error == EADDRINUSE;
	if (entrance->awaits_udp)
		actor_wake_by(&entrance->actor, clock_now() + UDP_RETRY_PAUSE);
}

static void entrance_run(struct actor *actor, uint32_t events)
{
	struct entrance *entrance = CONTAINER_OF(actor, struct entrance, actor);

	(void)events;
	control_lock();
	if (entrance->awaits_udp)
		open_udp(entrance);
	for (int i = 0; i < QUESTIONS_PER_RUN && entrance->udp >= 0 && take_question(entrance); i++)
		continue;
	control_unlock();
}

/* TCP ports. */

static roi_status listen_at(struct link_place place, uint16_t number, struct link_port **tcp)
{
	int fd;

	address_set_port(&place.local, number);

	roi_status status = link_port_open(&place, tcp);

	if (!status && (status = link_port_listen(*tcp, &fd)))
		link_port_close(*tcp);
	return status;
}

static roi_status listen_elsewhere(const struct link_place *place, struct link_port **tcp)
{
	struct port_range range = settings()->port_range;
	uint32_t span = range.last - range.first + 1U, start;
	roi_status status = ROI_ADDRESS_IN_USE;

	random_fill(&start, sizeof start);
	for (uint32_t i = 0; status == ROI_ADDRESS_IN_USE && i < span; i++)
		status = listen_at(*place, (uint16_t)(range.first + (start % span + i) % span), tcp);
	if (status == ROI_ADDRESS_IN_USE)
		return fail(
			ROI_NO_RESOURCES,
			"TCP port %u is taken, and no other is free for its listener (see port-range)",
			address_port(&place->local));
	return status;
}

static roi_status open_tcp(struct entrance *entrance, bool may_borrow, struct link_port **tcp)
{
	const struct link_place *place = &entrance->port->place;
	roi_status status =
		may_borrow ? listen_at(*place, number_of(entrance), tcp) : ROI_ADDRESS_IN_USE;

	if (status == ROI_ADDRESS_IN_USE)
		status = listen_elsewhere(place, tcp);
	if (status)
		return status;

	uint16_t number = address_port(link_port_address(*tcp));

	if ((status = own_port_publish(entrance->port, number))) {
		link_port_close(*tcp);
		return status;
	}
	entrance->tcp_port = number;
	if (number != number_of(entrance))
		log_info("the listener on %s takes calls at TCP port %u, since its own is in use",
			 address_text(&place->local).text, number);
	return ROI_OK;
}

static void entrance_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct entrance, actor));
}

roi_status entrance_open(struct own_port *port, request_handler *handler, void *owner,
			 struct acceptor **acceptor, struct entrance **entrance)
{
	static const struct actor_ops ops = {.run = entrance_run, .free = entrance_free};
	struct entrance *made = malloc(sizeof *made);
	struct link_port *tcp;

	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for a listener");
	*made = (struct entrance){.port = port, .udp = -1};
	borrowed[number_of(made) / 8] |= (uint8_t)(1 << number_of(made) % 8);

	roi_status status = own_port_prepare_to_listen(port);

	if (!status && !(status = open_tcp(made, true, &tcp)) &&
	    (status = acceptor_open(tcp, port->place.zone, handler, owner, acceptor))) {
		own_port_withdraw(port);
		link_port_close(tcp);
	}
	if (status) {
		free(made);
		return status;
	}
	made->acceptor = *acceptor;
	actor_init(&made->actor, &ops, control_loop());
	list_append(&entrances, &made->node);
	if (!address_is_loopback(&port->place.local))
		open_udp(made);
	*entrance = made;
	return ROI_OK;
}

void entrance_close(struct entrance *entrance)
{
	if (!entrance)
		return;
	own_port_withdraw(entrance->port);
	list_remove(&entrance->node);
	close_udp(entrance);
	actor_stop(&entrance->actor);
	actor_unref(&entrance->actor);
}

/* Letting go. */

static void let_go(struct entrance *entrance, int type)
{
	struct link_port *tcp;

	if (type == SOCK_DGRAM)
		close_udp(entrance);
	if (type != SOCK_STREAM || entrance->tcp_port != number_of(entrance))
		return;
	if (open_tcp(entrance, false, &tcp) == ROI_OK)
		acceptor_move(entrance->acceptor, tcp);
	else
		log_warn("cannot give TCP port %u to the program: %s", number_of(entrance),
			 error_message());
}

static void let_all_go(const union address *wanted, int type)
{
	control_lock();
	LIST_EACH(node, &entrances) {
		struct entrance *entrance = CONTAINER_OF(node, struct entrance, node);
		const union address *held = &entrance->port->place.local;

		if (address_port(held) == address_port(wanted) &&
		    (address_is_wildcard(held) || address_is_wildcard(wanted) ||
		     address_same_host(held, wanted)))
			let_go(entrance, type);
	}
	control_unlock();
}

static int option_of(long fd, int name)
{
	int value = 0;

	SYSTEM_CALL(SYS_getsockopt, fd, SOL_SOCKET, name, (long)&value,
		    (long)&(socklen_t){sizeof value});
	return value;
}

static void set_reuse(long fd, int on)
{
	SYSTEM_CALL(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, (long)&on, sizeof on);
}

/* The connections that a listener accepted stay on its TCP port, and only SO_REUSEADDR gets past them.
 */
static long run_past_connections(const struct system_call *call)
{
	long fd = call->arguments[0], result = system_call_run(call);

	if (result != -EADDRINUSE || option_of(fd, SO_TYPE) != SOCK_STREAM ||
	    option_of(fd, SO_REUSEADDR))
		return result;
	set_reuse(fd, 1);
	result = system_call_run(call);
	set_reuse(fd, 0);
	return result;
}

/* A forked child has only a copy of the entrances, and of a lock that may be held. */
static bool is_programs_socket(int fd)
{
	const struct fd_slot *slot = fd_slot(fd);

	return started_generation == fork_generation && !(slot && slot->name) && !control_is_mine() &&
	       SYSTEM_CALL(SYS_getpid, 0) == fd_table->process;
}

/* With SO_REUSEADDR it may be listen() that finds the port taken. No lock is taken unless the kernel
 * has refused the program a port that was borrowed. */
static bool on_bind_or_listen(struct system_call *call)
{
	long fd = call->arguments[0];
	union address own = {0}, wanted;

	call->result = system_call_run(call);
	if (call->result != -EADDRINUSE || !is_programs_socket((int)fd))
		return true;
	SYSTEM_CALL(SYS_getsockname, fd, (long)&own, (long)&(socklen_t){sizeof own});
	if (call->number == SYS_bind && (own.any.sa_family == AF_INET || own.any.sa_family == AF_INET6))
		memcpy(&own, (const void *)call->arguments[1],
		       MIN((socklen_t)call->arguments[2], sizeof own));
	if (!address_from_sockaddr(&wanted, &own.any) ||
	    !(borrowed[address_port(&wanted) / 8] >> address_port(&wanted) % 8 & 1))
		return true;

	int saved = errno;

	let_all_go(&wanted, option_of(fd, SO_TYPE));
	errno = saved;
	call->result = run_past_connections(call);
	return true;
}

void entrances_guard(void)
{
	static atomic_bool is_guarded;

	if (!is_guarded &&
	    !(intercept(SYS_bind, on_bind_or_listen) && intercept(SYS_listen, on_bind_or_listen)))
		log_info("a listener will keep its TCP port from the program: %s", error_message());
	is_guarded = true;
}
