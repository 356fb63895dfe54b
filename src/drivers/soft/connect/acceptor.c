#include "drivers/soft/connect/acceptor.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/trunk/trunk.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { ACCEPTS_PER_RUN = 32, DESCRIPTORS_FOR_PROGRAM = 8 };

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
	struct lobby lobby;
	uint64_t trims_at;
	uint64_t starved_since; /* or 0 */
	bool is_held;
};

/* It makes room to accept a connection that can then only be closed. */
static int spare_fd;

static struct list acceptors; /* the last to be used comes first */

void acceptors_start(void)
{
	spare_fd = -1;
	list_init(&acceptors);
}

static void keep_spare_fd(void)
{
	if (spare_fd < 0)
		spare_fd = FD_OWN(eventfd(0, EFD_CLOEXEC));
}

/* A good client sends its request at once, so the oldest silent peer is the one to lose. */
static bool drop_oldest(struct acceptor *acceptor, const char *cause)
{
	struct handshake *oldest = LIST_FIRST_OF(&acceptor->lobby.callers, struct handshake, node);

	if (oldest)
		handshake_give_up(oldest, ROI_NO_RESOURCES, cause);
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
	if (acceptor->lobby.count >= settings()->max_handshakes)
		drop_oldest(acceptor, "too many handshakes are in progress (see max-handshakes)");
	return handshake_admit(link, &acceptor->lobby);
}

static void hear(struct lobby *lobby, struct handshake *handshake)
{
	struct acceptor *acceptor = CONTAINER_OF(lobby, struct acceptor, lobby);

	if (handshake->link->is_carrier)
		trunk_take_call(handshake_release(handshake), acceptor->zone, acceptor->door);
	else
		acceptor->handler(acceptor->owner, handshake);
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

enum close_reason acceptor_take_channel(uint64_t door, struct link *link)
{
	struct acceptor *acceptor = acceptor_behind(door);

	if (!acceptor)
		return CLOSE_NO_DOOR;
	if (acceptor->is_held || acceptor->lobby.count >= settings()->max_handshakes)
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

	LIST_EACH(node, &acceptor->lobby.callers)
		count += !CONTAINER_OF(node, struct handshake, node)->is_put_off;
	return count;
}

/* Reads the oldest of those, and drops it if it has yet to ask. False if there is none. */
static bool hear_or_drop(struct acceptor *acceptor, int error)
{
	LIST_EACH(node, &acceptor->lobby.callers) {
		struct handshake *oldest = CONTAINER_OF(node, struct handshake, node);

		if (oldest->is_put_off)
			continue;
		actor_ref(&oldest->actor);
		handshake_hurry(oldest);
		if (oldest->lobby && !oldest->is_put_off)
			handshake_give_up(oldest, ROI_NO_RESOURCES, strerror(error));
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

	while (acceptor->lobby.count > 1 && (room = fd_room()) < DESCRIPTORS_FOR_PROGRAM &&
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
	/* Before the close, since a caller that comes in answer to it has not waited yet. */
	if (!has_caller(acceptor))
		acceptor->starved_since = 0;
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
			acceptor->starved_since = 0;
			break;
		} else if (status_from_errno(error) != ROI_NO_RESOURCES || thin_out(acceptor, error)) {
			continue;
		} else if (!has_caller(acceptor)) {
			acceptor->starved_since = 0;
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
	*made = (struct acceptor){.port = port,
				  .zone = zone,
				  .fd = fd,
				  .handler = handler,
				  .owner = owner,
				  .lobby.hear = hear};
	list_init(&made->lobby.callers);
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
	LIST_EACH(node, &acceptor->lobby.callers)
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
