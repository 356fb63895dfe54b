/* Ports and dialling, and what the module has once in a process: its lock, thread and back end. */
#include "base/fd.h"
#include "base/guest/leaving.h"
#include "base/lock.h"
#include "base/log.h"
#include "base/netns.h"
#include "base/settings.h"
#include "link/sctp/sctp.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>

const struct backend *backend;

static struct lock lock;
static atomic_uint contenders;
static struct roi_loop *loop;

void sctp_lock(void)
{
	if (lock_try(&lock))
		return;
	contenders++;
	lock_take(&lock);
	contenders--;
}

bool sctp_try_lock(void)
{
	return !contenders && lock_try(&lock);
}

void sctp_unlock(void)
{
	lock_release(&lock);
}

struct roi_loop *sctp_loop(void)
{
	return loop;
}

struct patience patience(void)
{
	uint32_t timeout = settings()->peer_timeout_ms;
	uint32_t rto = MIN(MAX(timeout / 20, (uint32_t)SHORTEST_RTO_MS), 1000U);

	return (struct patience){rto, (uint16_t)MAX(timeout / rto, 4U)};
}

/* For a sandbox that does not say. Nearly every path carries IPv6's least. */
enum { LIKELY_MTU = 1280, LIKELY_LOOPBACK_MTU = 16384 };

uint32_t probe_path(roi_zone zone, union address *source, const union address *peer)
{
	bool is_v6 = peer->any.sa_family == AF_INET6;
	int fd = netns_socket(zone, peer->any.sa_family, SOCK_DGRAM, 0), mtu = 0;

	address_set_port(source, 0);
	if (fd >= 0 && !bind(fd, &source->any, address_length(source)) &&
	    !connect(fd, &peer->any, address_length(peer)) &&
	    !getsockname(fd, &source->any, &(socklen_t){sizeof *source}) &&
	    getsockopt(fd, is_v6 ? IPPROTO_IPV6 : IPPROTO_IP, is_v6 ? IPV6_MTU : IP_MTU, &mtu,
		       &(socklen_t){sizeof mtu}))
		mtu = address_is_loopback(peer) ? LIKELY_LOOPBACK_MTU : LIKELY_MTU;
	fd_close(fd);
	address_set_port(source, 0);
	return (uint32_t)mtu;
}

static roi_status choose_backend(void)
{
	enum sctp_stack stack = settings()->sctp_stack;
	bool takes_kernel = stack != SCTP_STACK_USER && kernel_has_sctp();

	if (stack == SCTP_STACK_KERNEL && !takes_kernel)
		return fail(ROI_BAD_SETTING, "this kernel has no SCTP (see sctp-stack)");
	backend = takes_kernel ? &kernel_backend : &user_backend;
	log_info("the sctp link uses %s", backend->name);
	return ROI_OK;
}

static roi_status prepare(void)
{
	if (!loop && !(loop = loop_create("roi-sctp", NULL)))
		return fail(ROI_NO_RESOURCES, "out of memory for the sctp link");

	int error = loop_start(loop);

	if (error)
		return fail_errno(error, "cannot start the sctp link's thread");
	return backend ? ROI_OK : choose_backend();
}

static roi_status bind_port(struct link_port *outer, struct port *port)
{
	roi_status status = prepare();

	if (status || (status = backend->bind(&outer->place, &port->binding)))
		return status;
	port->binding->port = port;
	port->fd = outer->fd;
	list_init(&port->requests);
	outer->state = port;
	return ROI_OK;
}

static roi_status open_port(struct link_port *outer)
{
	outer->fd = FD_OWN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (outer->fd < 0)
		return fail_errno(errno, "cannot open a port");

	struct port *port = calloc(1, sizeof *port);

	sctp_lock();

	roi_status status =
		port ? bind_port(outer, port) : fail(ROI_NO_RESOURCES, "out of memory for a port");

	sctp_unlock();
	if (status) {
		fd_close(outer->fd);
		free(port);
	}
	return status;
}

static struct session *take_request(struct port *port)
{
	struct session *session = LIST_FIRST_OF(&port->requests, struct session, request_node);

	if (session) {
		list_remove(&session->request_node);
		port->request_count--;
	}
	return session;
}

static void close_port(struct link_port *outer)
{
	struct port *port = outer->state;

	sctp_lock();
	backend->unbind(port->binding);
	associations_leave_port(port);
	for (struct session *session; (session = take_request(port));) {
		session_terminate(session);
		session_free(session);
	}
	sctp_unlock();
	free(port);
}

static roi_status listen_on(struct link_port *outer)
{
	const struct port *port = outer->state;

	sctp_lock();

	roi_status status = backend->listen(port->binding);

	sctp_unlock();
	return status;
}

bool port_add_request(struct port *port, struct session *session)
{
	if (port->request_count >= MAX(settings()->max_handshakes, (uint32_t)STREAMS))
		return false;
	list_append(&port->requests, &session->request_node);
	if (!port->request_count++)
		eventfd_write(port->fd, 1);
	return true;
}

static struct link *accept_from(struct link_port *outer)
{
	eventfd_t count;

	sctp_lock();

	struct session *session = take_request(outer->state);

	if (!session)
		eventfd_read(outer->fd, &count);
	sctp_unlock();
	errno = EAGAIN;
	return session ? &session->link : NULL;
}

static roi_status start_dialling(const struct link_place *place, const union address *peer,
				 const struct link_offer *offer, uint64_t patience_ns,
				 struct link **link)
{
	struct session *session = session_create(place->plain_ddp);

	if (!session)
		return fail(ROI_NO_RESOURCES, "out of memory for a connection");
	startup_initiate(session->startup, offer, patience_ns);
	session->place = *place;
	session->link.peer = *peer;
	session->enhanced = settings()->mpa_revision == 2;

	roi_status status = association_join(session);

	if (status)
		session_free(session);
	else
		*link = &session->link;
	return status;
}

/* Sessions share the association's port, so a bound port gives only its address. */
static roi_status dial(const struct link_place *place, struct link_port *port,
		       const union address *peer, const struct link_offer *offer, uint64_t patience_ns,
		       struct link **link)
{
	union address local = port ? port->place.local : place->local;

	if (local.any.sa_family == AF_UNSPEC || address_is_wildcard(&local))
		local = (union address){.any.sa_family = peer->any.sa_family};
	if (local.any.sa_family != peer->any.sa_family)
		return fail(ROI_UNREACHABLE, "cannot reach %s from %s: the IP versions differ",
			    address_text(peer).text, address_text(&local).text);
	address_set_port(&local, 0);

	struct link_place from = *place;

	from.local = local;
	sctp_lock();

	roi_status status = prepare();

	if (!status)
		status = start_dialling(&from, peer, offer, patience_ns, link);
	sctp_unlock();
	return status;
}

/* The lock is held across fork(), so that usrsctp is whole in the child. */
static void forget_parent(void)
{
	loop = NULL;
	contenders = 0;
	lock = (struct lock){0};
	associations_start();
	user_forget_parent();
}

/* usrsctp ends with the process, and the kernel drops what was sent if any input is unread. */
static bool leave_peers(enum leaving how)
{
	if (!lock_try(&lock))
		return false;

	bool idle = !loop || !backend, done = idle || !associations_have_output();

	if (done && !idle && how != LEAVING_BY_EXEC)
		associations_abort();
	sctp_unlock();
	return done;
}

const struct link_transport *transport_start(void)
{
	static const struct link_transport transport = {.open = open_port,
							.close = close_port,
							.listen = listen_on,
							.accept = accept_from,
							.dial = dial};

	associations_start();
	leaving_add(leave_peers);
	pthread_atfork(sctp_lock, sctp_unlock, forget_parent);
	return &transport;
}
