/* One lock guards everything here. The loop's thread holds it for each run of an actor. */
#include "manager/server.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/random.h"
#include "fabric/channel.h"
#include "manager/directory.h"
#include "stream/tcp.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum {
	MAX_CLIENTS = 16384,
	/* With this much unsent, a client's further requests wait. */
	PAUSE_BACKLOG = 64 * 1024,
	ACCEPTS_PER_TURN = 64,
	/* Kept from clients, for etcd, the policy and telling one more that there is no room. */
	SPARE_DESCRIPTORS = 32,
};

#define LEASE (DIRECTORY_LEASE_MS * MILLISECOND)
#define LONGEST_TURN (200 * MICROSECOND)
#define ACCEPT_PAUSE (100 * MILLISECOND)

struct session {
	struct actor actor;
	struct client client;
	struct list among_all, among_strangers;
	uint64_t lease_end;
	uint8_t dscp;
	bool dismissed;
	struct fabric_channel channel;
};

static struct {
	pthread_mutex_t lock;
	struct roi_loop *loop;
	struct actor listener;
	int fd;
	struct directory directory;
	uint64_t master_until;
	struct list sessions;
	struct list strangers; /* those that have not said hello, oldest first */
	size_t session_count, most_sessions;
} server = {.lock = PTHREAD_MUTEX_INITIALIZER};

uint64_t lease_clock(void)
{
	struct timespec now;

	clock_gettime(CLOCK_BOOTTIME, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Sessions */

static void close_session(struct session *session)
{
	ASSERT_LOCKED(&server.lock);
	directory_drop(&server.directory, &session->client);
	actor_stop(&session->actor);
	fabric_channel_close(&session->channel);
	list_remove(&session->among_all);
	list_remove(&session->among_strangers);
	server.session_count--;
	actor_unref(&session->actor);
}

/* What is unsent is dropped too, since it would be a former master's word. */
static void stand_by(void)
{
	if (!server.directory.master)
		return;
	directory_stand_by(&server.directory);
	LIST_EACH(link, &server.sessions)
		close_session(CONTAINER_OF(link, struct session, among_all));
}

/* The process may have been stopped at any point, so this comes right before each write. */
static void check_mastership(void)
{
	if (lease_clock() >= server.master_until)
		stand_by();
}

static void send_to_session(struct client *client, const struct fabric_message *message)
{
	struct session *session = CONTAINER_OF(client, struct session, client);

	ASSERT_LOCKED(&server.lock);
	/* Otherwise a flush is on its way, or the socket is full and watched. */
	bool needs_flush = !message->id && !fabric_channel_backlog(&session->channel);

	fabric_channel_send(&session->channel, message);
	if (needs_flush || session->channel.failure)
		actor_kick(&session->actor);
}

static void dismiss_session(struct client *client, const char *cause)
{
	struct session *session = CONTAINER_OF(client, struct session, client);

	log_info("dropping %s: %s", address_text(&session->channel.stream->peer).text, cause);
	session->dismissed = true;
	actor_kick(&session->actor);
}

static const struct client_ops session_client_ops = {send_to_session, dismiss_session};

static bool is_congested(const struct session *session)
{
	return fabric_channel_backlog(&session->channel) >= PAUSE_BACKLOG;
}

/* Returns whether requests may be left. */
static bool answer_requests(struct session *session)
{
	struct fabric_message message;
	uint64_t start = clock_now();

	for (uint64_t now = start; now - start < LONGEST_TURN && !is_congested(session);
	     now = clock_now()) {
		if (session->dismissed || !fabric_channel_receive(&session->channel, &message))
			return false;
		session->lease_end = now + LEASE;
		list_remove(&session->among_strangers);
		directory_answer(&server.directory, &session->client,
				 session->channel.stream->peer_identity, &message, now);
	}
	return true;
}

static void follow_dscp(struct session *session)
{
	int fd = session->channel.stream->fd, traffic_class = server.directory.policy->dscp << 2;

	if (session->dscp == server.directory.policy->dscp)
		return;
	session->dscp = server.directory.policy->dscp;
	setsockopt(fd, IPPROTO_IP, IP_TOS, &traffic_class, sizeof traffic_class);
	setsockopt(fd, IPPROTO_IPV6, IPV6_TCLASS, &traffic_class, sizeof traffic_class);
}

static void flush_session(struct session *session, bool requests_left)
{
	struct fabric_channel *channel = &session->channel;

	follow_dscp(session);

	bool alive = fabric_channel_flush(channel);

	if (alive && channel->paused != is_congested(session)) {
		channel->paused = !channel->paused;
		alive = fabric_channel_flush(channel);
	}
	if (!alive)
		LOG_AT(channel->stream->error == EACCES ? LOG_LEVEL_WARN : LOG_LEVEL_INFO,
		       "dropping %s: %s", address_text(&channel->stream->peer).text, channel->failure);
	if (!alive || session->dismissed) {
		close_session(session);
		return;
	}
	if (requests_left && !channel->paused)
		actor_kick(&session->actor);
	actor_wake_by(&session->actor, session->lease_end);
}

static void serve(struct session *session, uint32_t events)
{
	/* Taken first, so that the manager's own stall does not count against the client. */
	uint64_t now = clock_now();

	fabric_channel_on_event(&session->channel, events);

	bool requests_left = answer_requests(session);

	if (now >= session->lease_end && !session->dismissed)
		directory_dismiss(&server.directory, &session->client, FABRIC_LIMIT,
				  "the client's lease has ended");
	check_mastership();
	if (session->channel.stream)
		flush_session(session, requests_left);
}

static void run_session(struct actor *actor, uint32_t events)
{
	struct session *session = CONTAINER_OF(actor, struct session, actor);

	pthread_mutex_lock(&server.lock);
	if (session->channel.stream)
		serve(session, events);
	pthread_mutex_unlock(&server.lock);
}

static void free_session(struct actor *actor)
{
	free(CONTAINER_OF(actor, struct session, actor));
}

static const struct actor_ops session_ops = {run_session, free_session};

/* The listener */

/* Connections that say nothing must not keep nodes out. */
static bool evict_stranger(void)
{
	struct session *oldest = LIST_FIRST_OF(&server.strangers, struct session, among_strangers);

	if (oldest)
		close_session(oldest);
	return oldest != NULL;
}

static void make_room_for(struct session *session)
{
	char cause[FABRIC_CAUSE_SIZE];

	while (server.session_count >= server.most_sessions && evict_stranger())
		;
	if (server.session_count < server.most_sessions)
		return;
	snprintf(cause, sizeof cause, "the manager has %zu clients, which is %s", server.most_sessions,
		 server.most_sessions < MAX_CLIENTS ? "all that its limit on open files allows"
						    : "the limit");
	log_warn("refusing %s: %s", address_text(&session->channel.stream->peer).text, cause);
	directory_dismiss(&server.directory, &session->client, FABRIC_LIMIT, cause);
}

static void admit(struct stream *stream)
{
	struct session *session = calloc(1, sizeof *session);

	if (!session) {
		stream->ops->close(stream, true);
		return;
	}
	actor_init(&session->actor, &session_ops, server.loop);
	fabric_channel_init(&session->channel, stream, &session->actor);
	session->client.ops = &session_client_ops;
	session->lease_end = clock_now() + LEASE;
	make_room_for(session);
	list_append(&server.sessions, &session->among_all);
	list_append(&server.strangers, &session->among_strangers);
	server.session_count++;
	actor_kick(&session->actor);
}

/* False if it should pause. */
static bool accept_some(void)
{
	for (int turn = 0; turn < ACCEPTS_PER_TURN; turn++) {
		struct stream *stream = stream_accept(server.fd);

		if (stream) {
			admit(stream);
		} else if (errno == EAGAIN) {
			break;
		} else {
			log_warn("cannot accept a client beyond %zu: %s", server.session_count,
				 strerror(errno));
			return false;
		}
	}
	return true;
}

static void run_listener(struct actor *actor, uint32_t events)
{
	(void)events;
	pthread_mutex_lock(&server.lock);
	check_mastership();

	bool accepting = accept_some();

	if (actor_watch(actor, server.fd, accepting ? EPOLLIN : 0) || !accepting)
		actor_wake_by(actor, clock_now() + ACCEPT_PAUSE);
	pthread_mutex_unlock(&server.lock);
}

static const struct actor_ops listener_ops = {.run = run_listener};

/* Raises the limit on open files as far as it goes. */
static size_t room_for_clients(void)
{
	struct rlimit limit = {0};

	getrlimit(RLIMIT_NOFILE, &limit);
	if (!setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max}))
		limit.rlim_cur = limit.rlim_max;
	return limit.rlim_cur > SPARE_DESCRIPTORS ? MIN(limit.rlim_cur - SPARE_DESCRIPTORS, MAX_CLIENTS)
						  : 1;
}

roi_status server_start(union address *address, const struct policy *policy, bool as_master)
{
	roi_status status;

	if ((status = tcp_bind(0, address, 0, &server.fd)) ||
	    (status = tcp_listen(server.fd, address, 0)))
		return status;
	server.loop = loop_create("roi-manager", NULL);

	int error = server.loop ? loop_start(server.loop) : ENOMEM;

	if (error)
		return fail_errno(error, "cannot start a thread");
	directory_init(&server.directory, policy);
	server.most_sessions = room_for_clients();
	list_init(&server.sessions);
	list_init(&server.strangers);
	if (as_master)
		server_lead_until(UINT64_MAX);
	actor_init(&server.listener, &listener_ops, server.loop);
	actor_kick(&server.listener);
	return ROI_OK;
}

/* The role */

void server_set_policy(const struct policy *policy)
{
	pthread_mutex_lock(&server.lock);
	directory_set_policy(&server.directory, policy);
	/* At once, since the policy may be about to end this manager's term. */
	LIST_EACH(link, &server.sessions) {
		struct session *session = CONTAINER_OF(link, struct session, among_all);

		if (fabric_channel_backlog(&session->channel) && lease_clock() < server.master_until)
			fabric_channel_flush(&session->channel);
	}
	pthread_mutex_unlock(&server.lock);
}

void server_lead_until(uint64_t end)
{
	uint64_t master;

	pthread_mutex_lock(&server.lock);
	server.master_until = end;
	if (!server.directory.master) {
		random_fill(&master, sizeof master);
		directory_lead(&server.directory, master | 1, clock_now());
	}
	check_mastership();
	pthread_mutex_unlock(&server.lock);
}

void server_stand_by(void)
{
	pthread_mutex_lock(&server.lock);
	stand_by();
	pthread_mutex_unlock(&server.lock);
}

void server_explain(const char *why_unfit)
{
	pthread_mutex_lock(&server.lock);
	server.directory.why_unfit = why_unfit;
	pthread_mutex_unlock(&server.lock);
}

bool server_is_master(void)
{
	pthread_mutex_lock(&server.lock);
	check_mastership();

	bool is_master = server.directory.master != 0;

	pthread_mutex_unlock(&server.lock);
	return is_master;
}
