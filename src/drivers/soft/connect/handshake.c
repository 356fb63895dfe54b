#include "drivers/soft/connect/handshake.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/netlink.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/trunk/trunk.h"
#include "link/capture/pcap.h"
#include "link/capture/tap.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ACCEPTS_PER_RUN = 32, DESCRIPTORS_FOR_PROGRAM = 8 };

/* Dials that can wait start together, and so share a wake-up and a packet. */
#define GATHERING_TIME (MILLISECOND / 2)

#define OUT_OF_DESCRIPTORS_PAUSE (100 * MILLISECOND)
/* Callers wait this long for a descriptor to come free, and are then turned away. */
#define OUT_OF_DESCRIPTORS_PATIENCE (300 * MILLISECOND)

struct acceptor {
	struct actor actor;
	struct list node;
	struct link_port *port; /* NULL once closed */
	uint64_t door; /* a secret that callers learn, and by which they then reach it over a trunk */
	roi_zone zone;
	int fd;
	request_handler *handler;
	void *owner;
	struct list pending; /* oldest first */
	uint32_t pending_count;
	uint64_t trims_at;
	uint64_t starved_since; /* or 0 */
	bool is_held;
};

/* It makes room to accept a connection that can then only be closed. */
static int spare_fd;

static struct list acceptors; /* the last to be used comes first */

void handshakes_start(void)
{
	spare_fd = -1;
	list_init(&acceptors);
}

bool trunks_are_used(void)
{
	return settings()->profile != PROFILE_IWARP && settings()->link != LINK_SCTP;
}

static void keep_spare_fd(void)
{
	if (spare_fd < 0)
		spare_fd = FD_OWN(eventfd(0, EFD_CLOEXEC));
}

static void leave_acceptor(struct handshake *handshake)
{
	if (!handshake->acceptor)
		return;
	list_remove(&handshake->node);
	handshake->acceptor->pending_count--;
	handshake->acceptor = NULL;
}

/* The caller drops the reference once the link has a new owner or none. */
static struct link *end(struct handshake *handshake)
{
	struct link *link = handshake->link;

	leave_acceptor(handshake);
	actor_stop(&handshake->actor);
	handshake->link = NULL;
	return link;
}

void handshake_cancel(struct handshake *handshake)
{
	struct link *link = end(handshake);

	link->ops->destroy(link);
	actor_unref(&handshake->actor);
}

void handshake_reject(struct handshake *handshake, const void *private_data, size_t length)
{
	struct link_offer offer = {.private_length = (uint16_t)length};
	struct link *link = end(handshake);

	if (length)
		memcpy(offer.private_data, private_data, length);
	link->ops->answer(link, &offer, false);
	linger(link);
	actor_unref(&handshake->actor);
}

void handshake_log_failure(enum log_level level, const struct link *link, bool dialled)
{
	struct address_text peer = address_text(&link->peer);

	if (strstr(link->failure->cause, peer.text))
		LOG_AT(level, "an %s connection failed: %s", dialled ? "outgoing" : "incoming",
		       link->failure->cause);
	else
		LOG_AT(level, "the connection %s %s failed: %s", dialled ? "to" : "from", peer.text,
		       link->failure->cause);
}

static void report_failure(struct handshake *handshake)
{
	struct link *link = end(handshake);

	if (handshake->ops)
		handshake->ops->failed(handshake->owner, handshake, link);
	else if (link->failure->status == ROI_PROTOCOL_ERROR || link->failure->status == ROI_DENIED)
		handshake_log_failure(LOG_LEVEL_WARN, link, false);
	else if (link->failure->status)
		handshake_log_failure(LOG_LEVEL_INFO, link, false);
	link->ops->destroy(link);
	actor_unref(&handshake->actor);
}

static void give_up(struct handshake *handshake, roi_status status, const char *cause)
{
	struct link_failure *failure = handshake->link->failure;

	failure->status = status;
	snprintf(failure->cause, sizeof failure->cause, "%s", cause);
	report_failure(handshake);
}

static void await(struct handshake *handshake)
{
	const struct link *link = handshake->link;
	int error = actor_watch(&handshake->actor, link->fd, link->events);
	char cause[CAUSE_SIZE];

	if (error) {
		give_up(handshake, status_from_errno(error), strerror(error));
	} else if (handshake->waits_for_program && address_port(&link->local)) {
		actor_wake_by(&handshake->actor, link->deadline);
	} else if (clock_now() < handshake->deadline) {
		actor_wake_by(&handshake->actor, earlier_deadline(handshake->deadline, link->deadline));
	} else if (handshake->is_put_off) {
		/* A caller that is just closed on would try again as plain iWARP. */
		handshake_reject(handshake, NULL, 0);
	} else {
		snprintf(cause, sizeof cause, "%s did not %s within %u ms",
			 address_text(&link->peer).text,
			 address_port(&link->local) ? "finish start-up" : "answer",
			 handshake->timeout_ms);
		give_up(handshake, ROI_TIMEOUT, cause);
	}
}

static void step(struct handshake *handshake)
{
	struct acceptor *acceptor = handshake->acceptor;

	handshake->link->owner = &handshake->actor;
	switch (handshake->link->ops->handshake(&handshake->link)) {
	case LINK_STEP_READY:
		if (handshake->offer)
			tap_link(handshake->link, handshake->offer, handshake->dialled);
		handshake->ops->ready(handshake->owner, handshake, end(handshake));
		actor_unref(&handshake->actor);
		return;
	case LINK_STEP_FAILED:
		report_failure(handshake);
		return;
	case LINK_STEP_REQUESTED:
		if (acceptor && handshake->link->is_carrier) {
			trunk_take_call(end(handshake), acceptor->zone, acceptor->door);
			actor_unref(&handshake->actor);
			return;
		}
		if (acceptor)
			acceptor->handler(acceptor->owner, handshake);
		break;
	case LINK_STEP_PENDING:
		break;
	}
	if (handshake->link)
		await(handshake);
}

void handshake_hurry(struct handshake *handshake)
{
	actor_ref(&handshake->actor);
	step(handshake);
	actor_unref(&handshake->actor);
}

static void handshake_run(struct actor *actor, uint32_t events)
{
	struct handshake *handshake = CONTAINER_OF(actor, struct handshake, actor);

	(void)events;
	control_lock();
	if (handshake->link)
		step(handshake);
	control_unlock();
}

static void handshake_free(struct actor *actor)
{
	struct handshake *handshake = CONTAINER_OF(actor, struct handshake, actor);

	free(handshake->offer);
	free(handshake);
}

static void keep_for_capture(struct handshake *handshake, const struct link_offer *offer)
{
	if (pcap_is_on() && (handshake->offer = malloc(sizeof *offer)))
		*handshake->offer = *offer;
}

void handshake_set_timeout(struct handshake *handshake, uint32_t timeout_ms)
{
	handshake->timeout_ms = timeout_ms;
	handshake->deadline = clock_now() + timeout_ms * MILLISECOND;
}

/* Takes over the link. */
static struct handshake *handshake_create(struct link *link, uint32_t timeout_ms)
{
	static const struct actor_ops ops = {.run = handshake_run, .free = handshake_free};
	struct handshake *handshake = calloc(1, sizeof *handshake);

	if (!handshake) {
		link->ops->destroy(link);
		return NULL;
	}
	actor_init(&handshake->actor, &ops, control_loop());
	handshake->link = link;
	link->owner = &handshake->actor;
	handshake_set_timeout(handshake, timeout_ms);
	return handshake;
}

/* With no source address, the routing table picks the interface. */
roi_status handshake_check_interface(const struct dial *dial)
{
	const union address *local = dial->port ? link_port_address(dial->port) : &dial->place.local;
	struct net_route route;

	if (!ports_are_confined() || dial->place.zone || !address_is_wildcard(local) ||
	    address_is_wildcard(&dial->peer) || port_is_local(&dial->peer) ||
	    route_find(0, &dial->peer, 0, &route) || port_allows(&route.source))
		return ROI_OK;
	return fail(ROI_ADDRESS_NOT_LOCAL,
		    "the interface or nics setting excludes %s, where the route starts",
		    address_text(&route.source).text);
}

roi_status handshake_dial(const struct dial *dial, const struct handshake_ops *ops, void *owner,
			  struct handshake **handshake)
{
	struct link_place place = dial->place;
	struct link *link;
	roi_status status = injecting ? inject_dial(dial->nic) : ROI_OK;

	if (status || (status = handshake_check_interface(dial))) {
		link_port_close(dial->port);
		return status;
	}
	if (!place.zone)
		place.interface_index = port_binding(
			dial->port ? link_port_address(dial->port) : &place.local, &dial->peer);
	if (dial->peer.any.sa_family == AF_UNSPEC)
		status = link_open_loop(&link);
	else if (trunks_are_used() && !place.plain_ddp)
		status = channel_dial(&place, &dial->peer, &dial->offer, dial->patience_ns, &link);
	else
		status = link_dial(&place, dial->port, &dial->peer, &dial->offer, dial->patience_ns,
				   &link);
	if (status)
		return status;
	*handshake = handshake_create(link, dial->timeout_ms ? dial->timeout_ms
							     : settings()->connect_timeout_ms);
	if (!*handshake)
		return fail(ROI_NO_RESOURCES, "no memory for a connection");
	(*handshake)->ops = ops;
	(*handshake)->owner = owner;
	(*handshake)->dialled = true;
	(*handshake)->waits_for_program = dial->waits_for_program;
	keep_for_capture(*handshake, &dial->offer);
	if (dial->can_wait)
		actor_wake_by(&(*handshake)->actor,
			      (clock_now() / GATHERING_TIME + 1) * GATHERING_TIME);
	else
		actor_kick(&(*handshake)->actor);
	return ROI_OK;
}

void handshake_claim(struct handshake *handshake, const struct handshake_ops *ops, void *owner)
{
	leave_acceptor(handshake);
	handshake->is_put_off = false;
	handshake->ops = ops;
	handshake->owner = owner;
	handshake_set_timeout(handshake, settings()->connect_timeout_ms);
}

void handshake_put_off(struct handshake *handshake)
{
	if (!handshake->is_put_off)
		handshake_set_timeout(handshake, settings()->connect_timeout_ms);
	handshake->is_put_off = true;
}

void handshake_accept(struct handshake *handshake, const struct link_offer *offer)
{
	keep_for_capture(handshake, offer);
	handshake->link->ops->answer(handshake->link, offer, true);
	handshake_set_timeout(handshake, settings()->connect_timeout_ms);
	actor_kick(&handshake->actor);
}

/* A good client sends its request at once, so the oldest silent peer is the one to lose. */
static bool drop_oldest(struct acceptor *acceptor, const char *cause)
{
	struct handshake *oldest = LIST_FIRST_OF(&acceptor->pending, struct handshake, node);

	if (oldest)
		give_up(oldest, ROI_NO_RESOURCES, cause);
	return oldest != NULL;
}

/* Takes over the link. NULL if it was dropped. */
static struct handshake *admit(struct acceptor *acceptor, struct link *link)
{
	if (!acceptor->zone && !port_allows(&link->local)) {
		log_warn("dropped a connection from %s: the interface or nics setting excludes %s",
			 address_text(&link->peer).text, address_text(&link->local).text);
		link->ops->destroy(link);
		return NULL;
	}
	if (acceptor->pending_count >= settings()->max_handshakes)
		drop_oldest(acceptor, "too many handshakes are in progress (see max-handshakes)");

	struct handshake *handshake = handshake_create(link, settings()->handshake_timeout_ms);

	if (!handshake)
		return NULL;
	handshake->acceptor = acceptor;
	list_append(&acceptor->pending, &handshake->node);
	acceptor->pending_count++;
	if (!link->ops->establish)
		actor_kick(&handshake->actor);
	return handshake;
}

static struct acceptor *acceptor_behind(uint64_t door)
{
	LIST_EACH(node, &acceptors) {
		if (CONTAINER_OF(node, struct acceptor, node)->door != door)
			continue;
		list_remove(node);
		list_append(acceptors.next, node);
		return CONTAINER_OF(node, struct acceptor, node);
	}
	return NULL;
}

enum close_reason handshake_take_channel(uint64_t door, struct link *link)
{
	struct acceptor *acceptor = acceptor_behind(door);

	if (!acceptor)
		return CLOSE_NO_DOOR;
	if (acceptor->is_held || acceptor->pending_count >= settings()->max_handshakes)
		return CLOSE_BUSY;
	address_set_port(&link->local, address_port(link_port_address(acceptor->port)));

	struct handshake *handshake = admit(acceptor, link);

	/* Its request is whole, so it need not wait among those that are pending. */
	if (handshake)
		handshake_hurry(handshake);
	return CLOSE_ENDED;
}

/* With no descriptor free, accepting fails even if nobody calls. Not through libc, which may be a
 * preloaded library's. */
static bool has_caller(const struct acceptor *acceptor)
{
	struct pollfd listener = {.fd = fd_number(acceptor->fd), .events = POLLIN};

	return syscall(SYS_ppoll, &listener, 1, &(struct timespec){0}, NULL, 0) != 0;
}

/* The pending callers whose request has not been read. */
static uint32_t count_unheard(const struct acceptor *acceptor)
{
	uint32_t count = 0;

	LIST_EACH(node, &acceptor->pending)
		count += !CONTAINER_OF(node, struct handshake, node)->is_put_off;
	return count;
}

/* Reads the oldest of those, and drops it if it has yet to ask. False if there is none. */
static bool hear_or_drop(struct acceptor *acceptor, int error)
{
	LIST_EACH(node, &acceptor->pending) {
		struct handshake *oldest = CONTAINER_OF(node, struct handshake, node);

		if (oldest->is_put_off)
			continue;
		actor_ref(&oldest->actor);
		step(oldest);
		if (oldest->acceptor && !oldest->is_put_off)
			give_up(oldest, ROI_NO_RESOURCES, strerror(error));
		actor_unref(&oldest->actor);
		return true;
	}
	return false;
}

/* For when the program has used more than its share. False if it tried nobody. */
static bool thin_out(struct acceptor *acceptor, int error)
{
	uint32_t count = MIN(count_unheard(acceptor) / 2, (uint32_t)DESCRIPTORS_FOR_PROGRAM);

	for (uint32_t i = 0; i < count; i++)
		hear_or_drop(acceptor, error);
	return count;
}

/* Callers that have said nothing yet must stop short of the last descriptors, or one that has could
 * not be served. */
static void leave_room(struct acceptor *acceptor)
{
	long room;

	while (acceptor->pending_count > 1 && (room = fd_room()) < DESCRIPTORS_FOR_PROGRAM &&
	       count_unheard(acceptor) > MAX(room, 1))
		hear_or_drop(acceptor, EMFILE);
}

/* False if the caller has to wait. */
static bool turn_away_starved(struct acceptor *acceptor, int error)
{
	uint64_t now = clock_now();

	if (!acceptor->starved_since)
		acceptor->starved_since = now;
	/* A trunk that was only dialled ahead may hold the descriptor that this caller needs, and may
	 * fall idle only later. */
	if (now >= acceptor->trims_at) {
		acceptor->trims_at = now + OUT_OF_DESCRIPTORS_PAUSE;
		if (trunks_trim())
			acceptor->starved_since = now;
	}
	if (now - acceptor->starved_since < OUT_OF_DESCRIPTORS_PATIENCE)
		return false;
	fd_close(spare_fd);
	spare_fd = -1;

	struct link *link = link_port_accept(acceptor->port);

	log_error("cannot accept a connection on %s: %s%s",
		  address_text(link_port_address(acceptor->port)).text, strerror(error),
		  error == EMFILE ? " (see ulimit -Hn)" : "");
	if (link)
		link->ops->destroy(link);
	keep_spare_fd();
	return link != NULL;
}

static void accept_some(struct acceptor *acceptor)
{
	keep_spare_fd();
	for (int i = 0; i < ACCEPTS_PER_RUN && !acceptor->is_held; i++) {
		struct link *link = link_port_accept(acceptor->port);
		int error = link ? 0 : errno;

		if (link) {
			acceptor->starved_since = 0;
			admit(acceptor, link);
			leave_room(acceptor);
		} else if (error == EAGAIN) {
			break;
		} else if (status_from_errno(error) != ROI_NO_RESOURCES || thin_out(acceptor, error)) {
			continue;
		} else if (!has_caller(acceptor)) {
			break;
		} else if (!hear_or_drop(acceptor, error) && !turn_away_starved(acceptor, error)) {
			actor_watch(&acceptor->actor, -1, 0);
			actor_wake_by(&acceptor->actor, clock_now() + OUT_OF_DESCRIPTORS_PAUSE);
			return;
		}
	}
	if (!acceptor->is_held && actor_watch(&acceptor->actor, acceptor->fd, EPOLLIN))
		actor_wake_by(&acceptor->actor, clock_now() + OUT_OF_DESCRIPTORS_PAUSE);
}

static void acceptor_run(struct actor *actor, uint32_t events)
{
	struct acceptor *acceptor = CONTAINER_OF(actor, struct acceptor, actor);

	(void)events;
	control_lock();
	if (acceptor->port && !acceptor->is_held)
		accept_some(acceptor);
	control_unlock();
}

static void acceptor_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct acceptor, actor));
}

roi_status acceptor_open(struct link_port *port, roi_zone zone, request_handler *handler, void *owner,
			 struct acceptor **acceptor)
{
	static const struct actor_ops ops = {.run = acceptor_run, .free = acceptor_free};
	int fd;
	roi_status status = control_need_loop();

	if (status || (status = link_port_listen(port, &fd)))
		return status;

	struct acceptor *made = malloc(sizeof *made);

	if (!made)
		return fail(ROI_NO_RESOURCES, "no memory for a listener");
	*made = (struct acceptor){
		.port = port, .zone = zone, .fd = fd, .handler = handler, .owner = owner};
	list_init(&made->pending);
	actor_init(&made->actor, &ops, control_loop());

	int error = actor_watch(&made->actor, fd, EPOLLIN);

	if (error) {
		free(made);
		return fail_errno(error, "cannot watch a listener");
	}
	keep_spare_fd();
	random_fill(&made->door, sizeof made->door);
	list_append(&acceptors, &made->node);
	*acceptor = made;
	return ROI_OK;
}

void acceptor_move(struct acceptor *acceptor, struct link_port *port)
{
	struct link *link;

	for (uint32_t i = 0;
	     i < settings()->max_handshakes && (link = link_port_accept(acceptor->port)); i++)
		admit(acceptor, link);
	actor_watch(&acceptor->actor, -1, 0);
	link_port_close(acceptor->port);
	acceptor->port = port;
	/* The old port may come to be another listener's. */
	random_fill(&acceptor->door, sizeof acceptor->door);
	link_port_listen(port, &acceptor->fd);
	actor_kick(&acceptor->actor);
}

void acceptor_hold(struct acceptor *acceptor)
{
	acceptor->is_held = true;
	actor_watch(&acceptor->actor, -1, 0);
}

/* Those that were put off run first, and may hold it again. */
void acceptor_wake(struct acceptor *acceptor)
{
	LIST_EACH(node, &acceptor->pending)
		actor_kick(&CONTAINER_OF(node, struct handshake, node)->actor);
	acceptor->is_held = false;
	actor_kick(&acceptor->actor);
}

void acceptor_close(struct acceptor *acceptor)
{
	while (drop_oldest(acceptor, "the listener has closed"))
		continue;
	list_remove(&acceptor->node);
	actor_stop(&acceptor->actor);
	link_port_close(acceptor->port);
	acceptor->port = NULL;
	actor_unref(&acceptor->actor);
}
