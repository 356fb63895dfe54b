/* Binding, listening and dialling. */
#include "stream/tcp.h"

#include "base/error.h"
#include "base/fd.h"
#include "base/netns.h"
#include "stream/congestion.h"
#include "stream/multipath.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/socket.h>

static void set_reuse(int fd, bool reuse)
{
	tcp_set_option(fd, SOL_SOCKET, SO_REUSEADDR, reuse);
}

void tcp_set_traffic_class(int fd, uint8_t traffic_class)
{
	if (!traffic_class)
		return;
	/* An IPv6 socket may have an IPv4 peer. An IPv4 socket refuses the second, to no harm. */
	tcp_set_option(fd, IPPROTO_IP, IP_TOS, traffic_class);
	tcp_set_option(fd, IPPROTO_IPV6, IPV6_TCLASS, traffic_class);
}

static int bind_to(int fd, const union address *address)
{
	return bind(fd, &address->any, address_length(address));
}

static roi_status fail_to_bind(int fd, const union address *address)
{
	fd_close(fd);
	return fail_errno(errno, "cannot bind %s", address_text(address).text);
}

bool tcp_reuse_is_fixed_at_bind(void)
{
	static atomic_int answer; /* 0 until it is known */
	union address address = {
		.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};

	if (answer)
		return answer > 0;

	int first = netns_socket(0, AF_INET, SOCK_STREAM, 0),
	    second = netns_socket(0, AF_INET, SOCK_STREAM, 0);

	if (second >= 0 && !bind_to(first, &address) &&
	    !getsockname(first, &address.any, &(socklen_t){sizeof address})) {
		set_reuse(first, true);
		set_reuse(second, true);
		answer = bind_to(second, &address) && errno == EADDRINUSE ? 1 : -1;
	}
	fd_close(first);
	fd_close(second);
	return answer > 0;
}

/* Sockets with SO_REUSEADDR may share a port until one listens, so the option is on only for the
 * moment it takes to get past old connections. It is off at first because the kernel remembers that a
 * port's first socket had it, and then lets others in without looking. */
static int bind_exclusively(int fd, const union address *address)
{
	int result = bind_to(fd, address);

	if (result == 0 || errno != EADDRINUSE || !address_port(address))
		return result;
	set_reuse(fd, true);
	result = bind_to(fd, address);
	if (result == 0)
		set_reuse(fd, false);
	return result;
}

static int open_socket(roi_zone zone, const union address *address, bool may_leave_host)
{
	int fd = may_leave_host ? multipath_socket(zone, address->any.sa_family) : -1;

	if (fd < 0)
		fd = netns_socket(zone, address->any.sa_family, SOCK_STREAM, IPPROTO_TCP);
	if (fd >= 0)
		congestion_defer(fd);
	return fd;
}

roi_status tcp_bind(roi_zone zone, union address *address, unsigned flags, int *fd)
{
	bool is_strict = flags & TCP_BIND_STRICT;
	bool is_shared = !is_strict && (flags & TCP_BIND_SHARED || tcp_reuse_is_fixed_at_bind());
	int bound = open_socket(zone, address, !address_is_loopback(address));
	socklen_t length = sizeof *address;

	if (bound < 0)
		return fail_errno(errno, "cannot open a socket for %s", address_text(address).text);
	if (address->any.sa_family == AF_INET6)
		tcp_set_option(bound, IPPROTO_IPV6, IPV6_V6ONLY, !!(flags & TCP_BIND_V6_ONLY));
	if (is_shared)
		set_reuse(bound, true);
	if ((is_shared || is_strict ? bind_to : bind_exclusively)(bound, address) != 0 ||
	    getsockname(bound, &address->any, &length) != 0)
		return fail_to_bind(bound, address);
	*fd = bound;
	return ROI_OK;
}

roi_status tcp_listen(int fd, const union address *address, uint8_t traffic_class)
{
	/* Connections inherit it, so that they do not keep the next listener out. */
	set_reuse(fd, true);
	tcp_set_traffic_class(fd, traffic_class);
	if (listen(fd, INT_MAX) != 0)
		return fail_errno(errno, "cannot listen on %s", address_text(address).text);
	return ROI_OK;
}

void tcp_lend_port(int fd)
{
	set_reuse(fd, true);
}

/* These concern one waiting connection, not the listener. */
static bool is_passing_error(int error)
{
	return error == EINTR || error == ECONNABORTED || error == EPROTO || error == ENETDOWN ||
	       error == ENETUNREACH || error == EHOSTDOWN || error == EHOSTUNREACH;
}

struct stream *tcp_accept(int listener)
{
	int fd;

	do
		fd = FD_OWN(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	while (fd < 0 && is_passing_error(errno));
	return fd < 0 ? NULL : tcp_stream_create(fd, 0);
}

/* A wildcard of either family leaves the address to the route, and keeps its port. */
static union address source_of(const struct stream_route *route)
{
	union address source = {.any.sa_family = route->peer.any.sa_family};

	if (route->local.any.sa_family == AF_UNSPEC)
		return source;
	if (!address_is_wildcard(&route->local))
		return route->local;
	address_set_port(&source, address_port(&route->local));
	return source;
}

static int bind_source(int fd, const union address *source)
{
	if (address_port(source))
		set_reuse(fd, true);
	else if (address_is_wildcard(source))
		return 0;
	else /* so that one local port can serve many peers */
		tcp_set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
	return bind_to(fd, source);
}

static roi_status start_connecting(int fd, const union address *peer, struct stream **stream)
{
	bool started = connect(fd, &peer->any, address_length(peer)) == 0 || errno == EINPROGRESS;

	*stream = tcp_stream_create(fd, started ? 0 : errno);
	return *stream ? ROI_OK : fail(ROI_NO_RESOURCES, "out of memory for a connection");
}

static roi_status dial_from(union address source, const struct stream_route *route,
			    struct stream **stream)
{
	if (source.any.sa_family != route->peer.any.sa_family)
		return fail(ROI_UNREACHABLE, "cannot reach %s from %s: the IP versions differ",
			    address_text(&route->peer).text, address_text(&source).text);

	int fd = open_socket(route->zone, &source,
			     !address_is_loopback(&route->peer) &&
				     !address_same_host(&source, &route->peer));

	if (fd < 0)
		return fail_errno(errno, "cannot open a socket to %s", address_text(&route->peer).text);
	/* Before Linux 5.7 it needs privilege, and the route from the source is taken instead. */
	if (route->interface_index)
		tcp_set_option(fd, SOL_SOCKET, SO_BINDTOIFINDEX, (int)route->interface_index);
	if (bind_source(fd, &source) != 0)
		return fail_to_bind(fd, &source);
	tcp_set_traffic_class(fd, route->traffic_class);
	return start_connecting(fd, &route->peer, stream);
}

roi_status tcp_dial(const struct stream_route *route, struct stream **stream)
{
	union address source = source_of(route);
	roi_status status = dial_from(source, route, stream);
	/* Another connection joins the same two ports. gVisor gives the second error. */
	bool is_twin = !status && ((*stream)->error == EADDRNOTAVAIL || (*stream)->error == EADDRINUSE);

	if (!route->any_port_will_do || (status != ROI_ADDRESS_IN_USE && !is_twin))
		return status;
	if (is_twin)
		(*stream)->ops->close(*stream, true);
	address_set_port(&source, 0);
	return dial_from(source, route, stream);
}

roi_status tcp_dial_self(struct stream **stream)
{
	union address self = {.v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
	int fd = -1;
	roi_status status = tcp_bind(0, &self, 0, &fd);

	return status ? status : start_connecting(fd, &self, stream);
}
