/* A question goes on being asked while the first call is under way. So an answer that is very late, or
 * a listener that is new, still gets the connection. */
#include "drivers/soft/connect/port_search.h"

#include "base/clock.h"
#include "base/fd.h"
#include "base/netns.h"
#include "base/random.h"
#include "base/settings.h"
#include "drivers/soft/connect/own_port.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/port.h"
#include "stream/tcp.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_PAUSE (10 * MILLISECOND)
/* A call made with no answer may reach the program's own TCP service. */
#define SILENCE_BEFORE_CALL (250 * MILLISECOND)
/* From the start: how long a failed call waits for a host that has said nothing. A refusal is less
 * likely to have come from the wrong program. */
#define SILENCE_AFTER_REFUSAL (250 * MILLISECOND)
#define SILENCE_AFTER_FAILURE SECOND

enum { SILENT_PEERS = 64, ANSWERS_PER_RUN = 16 };

/* The questions to one port of another host. Searches that overlap share them, and so one descriptor.
 */
struct inquiry {
	struct actor actor; /* it watches `udp` */
	struct list node, searches;
	roi_zone zone;
	union address local, peer;
	struct port_query question;
	int udp;
	uint64_t asked_at; /* or 0, once something has come back */
	uint16_t found;	   /* the TCP port that an answer has named */
};

struct port_search {
	struct actor actor;
	struct connection *connection; /* NULL once it has ended */
	struct dial dial;
	struct inquiry *inquiry; /* NULL if the peer is on this host, or cannot be asked */
	struct list in_inquiry;
	bool is_silent;	 /* it has been asked, and nothing has come back */
	uint16_t called; /* the TCP port, or 0 */
	uint64_t began, pause, next_question;

	roi_status failure; /* of the call, or ROI_OK */
	uint64_t fails_at;
	char cause[CAUSE_SIZE];
};

static struct list inquiries;

void port_searches_start(void)
{
	list_init(&inquiries);
}

/* Peers that were reached with no answer, as behind a firewall, and are not waited for again. */
static union address silent_peers[SILENT_PEERS];
static unsigned next_silent_peer;

static union address *find_silent(const union address *peer)
{
	for (union address *known = silent_peers; known < silent_peers + SILENT_PEERS; known++)
		if (address_port(known) == address_port(peer) && address_same_host(known, peer))
			return known;
	return NULL;
}

static void leave_inquiry(struct port_search *search)
{
	struct inquiry *inquiry = search->inquiry;

	list_remove(&search->in_inquiry);
	if (!inquiry || !list_is_empty(&inquiry->searches))
		return;
	list_remove(&inquiry->node);
	actor_stop(&inquiry->actor);
	fd_close(inquiry->udp);
	actor_unref(&inquiry->actor);
}

void port_search_end(struct connection *connection, bool has_connected)
{
	struct port_search *search = connection->search;

	if (!search)
		return;
	if (has_connected && search->is_silent && !find_silent(&search->dial.peer))
		silent_peers[next_silent_peer++ % SILENT_PEERS] = search->dial.peer;
	connection->search = NULL;
	search->connection = NULL;
	actor_stop(&search->actor);
	leave_inquiry(search);
	actor_unref(&search->actor);
}

static void call_listener(struct port_search *search, uint16_t tcp_port)
{
	struct connection *connection = search->connection;
	struct dial dial = search->dial;
	bool is_under_way = connection->handshake && search->called == tcp_port;
	union address *silent = find_silent(&dial.peer);

	if (silent)
		*silent = (union address){0};
	port_search_end(connection, false);
	if (is_under_way)
		return;
	if (connection->handshake)
		handshake_cancel(connection->handshake);
	connection->handshake = NULL;
	address_set_port(&dial.peer, tcp_port);
	dial.offer.knows_peer_is_roi = true;
	connection_call(connection, &dial);
}

/* Those that have heard nothing yet are the newest. */
static void end_silence(struct inquiry *inquiry)
{
	inquiry->asked_at = 0;
	for (struct list *node = inquiry->searches.prev; node != &inquiry->searches;
	     node = node->prev) {
		struct port_search *search = CONTAINER_OF(node, struct port_search, in_inquiry);

		if (!search->is_silent && !inquiry->found)
			break;
		search->is_silent = false;
		actor_kick(&search->actor);
	}
}

/* The TCP port that an answer names, or 0. */
static uint16_t take_answers(struct inquiry *inquiry)
{
	for (int i = 0; i < ANSWERS_PER_RUN && !inquiry->found; i++) {
		uint8_t bytes[PORT_QUERY_SIZE];
		struct port_query answer;
		ssize_t length = recv(inquiry->udp, bytes, sizeof bytes, 0);

		if (length < 0) {
			if (errno != EAGAIN)
				end_silence(inquiry);
			break;
		}
		if (!port_query_decode(bytes, (size_t)length, &answer) ||
		    answer.kind == PORT_QUESTION ||
		    memcmp(answer.token, inquiry->question.token, sizeof answer.token) != 0)
			continue;
		if (answer.kind != PORT_NOBODY) {
			inquiry->found = answer.port ? answer.port : address_port(&inquiry->peer);
			actor_watch(&inquiry->actor, -1, 0);
		}
		end_silence(inquiry);
	}
	return inquiry->found;
}

static void ask(struct port_search *search, uint64_t now)
{
	struct inquiry *inquiry = search->inquiry;
	uint8_t bytes[PORT_QUERY_SIZE];

	search->next_question = now + search->pause;
	search->pause *= 2;
	if (!inquiry || (inquiry->asked_at && now < inquiry->asked_at + FIRST_PAUSE))
		return;
	inquiry->asked_at = now;
	port_query_encode(bytes, &inquiry->question);
	if (send(inquiry->udp, bytes, sizeof bytes, 0) < 0)
		end_silence(inquiry);
}

static bool is_on_this_host(const struct dial *dial)
{
	return address_is_loopback(&dial->peer) || address_is_wildcard(&dial->peer) ||
	       (!dial->place.zone && port_is_local(&dial->peer));
}

static uint16_t look(struct port_search *search)
{
	const struct dial *dial = &search->dial;

	if (search->inquiry)
		return take_answers(search->inquiry);
	return is_on_this_host(dial)
		       ? own_port_look_up(dial->place.zone,
					  own_port_space(search->connection->attr.flags), &dial->peer)
		       : 0;
}

/* When to call with no answer. The wait comes on top of the timeout, so a short one shortens it. */
static uint64_t time_to_call(const struct port_search *search)
{
	const struct dial *dial = &search->dial;
	uint64_t timeout =
		(dial->timeout_ms ? dial->timeout_ms : settings()->connect_timeout_ms) * MILLISECOND;

	if (!search->is_silent || find_silent(&dial->peer))
		return search->began;
	return search->began + MIN(SILENCE_BEFORE_CALL, timeout / 4);
}

/* Each call that it ends with may end the search. */
static void step(struct port_search *search, uint64_t now)
{
	uint16_t found = look(search);

	if (found) {
		call_listener(search, found);
		return;
	}
	if (search->failure && (!search->is_silent || now >= search->fails_at)) {
		char cause[CAUSE_SIZE];

		memcpy(cause, search->cause, sizeof cause);
		connection_give_up(search->connection, &search->dial.peer, search->failure, cause);
		return;
	}
	if (now >= search->next_question)
		ask(search, now);
	actor_wake_by(&search->actor, earlier_deadline(search->next_question, search->fails_at));
	if (search->called)
		return;
	if (now < time_to_call(search)) {
		actor_wake_by(&search->actor, time_to_call(search));
	} else {
		struct dial dial = search->dial;

		search->called = address_port(&dial.peer);
		connection_call(search->connection, &dial);
	}
}

static void search_run(struct actor *actor, uint32_t events)
{
	struct port_search *search = CONTAINER_OF(actor, struct port_search, actor);

	(void)events;
	control_lock();
	if (search->connection)
		step(search, clock_now());
	control_unlock();
}

static void search_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct port_search, actor));
}

static void inquiry_run(struct actor *actor, uint32_t events)
{
	struct inquiry *inquiry = CONTAINER_OF(actor, struct inquiry, actor);

	(void)events;
	control_lock();
	if (!list_is_empty(&inquiry->searches))
		take_answers(inquiry);
	control_unlock();
}

static void inquiry_free(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct inquiry, actor));
}

/* Whatever keeps the question from being asked, the call finds it too and reports it. */
static struct inquiry *open_inquiry(const struct dial *dial, const union address *local, uint8_t space)
{
	static const struct actor_ops ops = {.run = inquiry_run, .free = inquiry_free};
	struct inquiry *inquiry = malloc(sizeof *inquiry);

	if (!inquiry)
		return NULL;

	int fd = netns_socket(dial->place.zone, dial->peer.any.sa_family, SOCK_DGRAM, 0);

	*inquiry = (struct inquiry){.zone = dial->place.zone,
				    .local = *local,
				    .peer = dial->peer,
				    .question = {.kind = PORT_QUESTION, .space = space},
				    .udp = fd};
	list_init(&inquiry->searches);
	actor_init(&inquiry->actor, &ops, control_loop());
	if (fd < 0 ||
	    (!address_is_wildcard(local) && bind(fd, &local->any, address_length(local)) != 0) ||
	    connect(fd, &dial->peer.any, address_length(&dial->peer)) != 0 ||
	    actor_watch(&inquiry->actor, fd, EPOLLIN)) {
		fd_close(fd);
		free(inquiry);
		return NULL;
	}
	tcp_set_traffic_class(fd, dial->place.traffic_class);
	random_fill(inquiry->question.token, sizeof inquiry->question.token);
	list_append(&inquiries, &inquiry->node);
	return inquiry;
}

static struct inquiry *find_inquiry(const struct dial *dial, const union address *local, uint8_t space)
{
	LIST_EACH(node, &inquiries) {
		struct inquiry *inquiry = CONTAINER_OF(node, struct inquiry, node);

		if (address_equal(&inquiry->peer, &dial->peer) &&
		    address_equal(&inquiry->local, local) && inquiry->zone == dial->place.zone &&
		    inquiry->question.space == space && !inquiry->found)
			return inquiry;
	}
	return open_inquiry(dial, local, space);
}

static void join_inquiry(struct port_search *search)
{
	union address local = search->dial.place.local;

	address_set_port(&local, 0);
	search->inquiry =
		find_inquiry(&search->dial, &local, own_port_space(search->connection->attr.flags));
	if (!search->inquiry)
		return;
	list_append(&search->inquiry->searches, &search->in_inquiry);
	search->is_silent = true;
}

void port_search_start(struct connection *connection, const struct dial *dial)
{
	static const struct actor_ops ops = {.run = search_run, .free = search_free};
	struct port_search *search = malloc(sizeof *search);

	if (!search) {
		connection_fail(connection, ROI_NO_RESOURCES, "no memory for a connection");
		return;
	}
	*search = (struct port_search){
		.connection = connection,
		.dial = *dial,
		.began = clock_now(),
		.pause = FIRST_PAUSE,
	};
	actor_init(&search->actor, &ops, control_loop());
	connection->search = search;
	if (!is_on_this_host(dial) && handshake_check_interface(dial) == ROI_OK)
		join_inquiry(search);
	step(search, search->began);
}

bool port_search_takes_failure(struct connection *connection, roi_status status, const char *cause)
{
	struct port_search *search = connection->search;

	if (!search || status == ROI_TIMEOUT)
		return false;

	uint16_t found = look(search);

	if (found && found != search->called) {
		call_listener(search, found);
		return true;
	}
	if (!search->is_silent || status == ROI_REJECTED)
		return false;
	search->failure = status;
	search->fails_at =
		search->began + (status == ROI_REFUSED ? SILENCE_AFTER_REFUSAL : SILENCE_AFTER_FAILURE);
	snprintf(search->cause, sizeof search->cause, "%s", cause);
	actor_wake_by(&search->actor, search->fails_at);
	return true;
}
