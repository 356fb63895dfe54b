#include "framework/fabric/manager_client.h"

#include "base/log.h"
#include "base/mutex.h"
#include "base/random.h"
#include "base/settings.h"
#include "fabric/channel.h"
#include "fabric/endpoint.h"
#include "framework/fabric/node.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define START_PATIENCE SECOND
#define GREETING_PATIENCE (2 * SECOND)
/* For a master that was lost lately, so that a dead address does not delay finding its successor. */
#define SUSPECT_PATIENCE (SECOND / 2)
#define SUSPECT_TIME (10 * SECOND)
#define FIRST_PAUSE (50 * MILLISECOND)
#define LONGEST_PAUSE SECOND
#define LONGEST_JITTER SECOND
#define SHORTEST_LEASE (100 * MILLISECOND)

enum { HELLO_ID = 1, REGISTER_ID, UNAWAITED_ID, FIRST_CALL_ID };

/* A run takes no more, so that a manager that never stops talking cannot keep the lock. */
enum { MESSAGES_IN_A_RUN = 256 };

enum phase { STOPPED, PAUSED, GREETING, WELCOMED, REGISTERING, REGISTERED };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static atomic_bool has_thread, addresses_changed;

static struct {
	int cancellation; /* the state of the thread that holds the lock */
	struct actor actor;
	struct fabric_channel channel;
	enum phase phase;
	uint64_t due;	    /* the phase's next step: dialling, registering or a heartbeat */
	uint64_t silent_at; /* the connection is given up then */
	uint64_t lease, pause;
	uint64_t round_began, suspect_until;
	uint64_t master;
	uint8_t dscp;

	struct fabric_endpoints endpoints;
	size_t next, untried; /* of the endpoints, in this round */
	union address peer, master_address;

	/* Since manager_start(). */
	bool has_outcome, was_registered, is_missed, bad_setting;
	char trouble[CAUSE_SIZE];

	struct list calls;
	uint32_t last_id;
} manager;

void manager_lock(void)
{
	int cancellation;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
	pthread_mutex_lock(&lock);
	manager.cancellation = cancellation;
}

void manager_unlock(void)
{
	int cancellation = manager.cancellation;

	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancellation, NULL);
}

bool manager_await(uint64_t deadline)
{
	int cancellation = manager.cancellation;

	ASSERT_LOCKED(&lock);
	mutex_await(&lock, &changed, deadline);
	manager.cancellation = cancellation;
	return !deadline || clock_now() < deadline;
}

void manager_wake(void)
{
	pthread_cond_broadcast(&changed);
}

void manager_forget(void)
{
	pthread_mutex_init(&lock, NULL);
	pthread_cond_init(&changed, NULL);
	has_thread = addresses_changed = false;
	memset(&manager, 0, sizeof(manager));
}

static uint64_t random_below(uint64_t bound)
{
	uint64_t value;

	random_fill(&value, sizeof(value));
	return bound ? value % bound : 0;
}

static void send_registration(void)
{
	struct fabric_message request = {.kind = FABRIC_REGISTER, .id = REGISTER_ID};

	if (manager.was_registered && manager.phase != REGISTERED)
		request.flags = FABRIC_REPLAY;
	addresses_changed = false;
	node_describe(&request.node);
	fabric_channel_send(&manager.channel, &request);
}

/* Calls. */

static void send_calls(uint64_t now)
{
	/* First, since a call may name a new address. */
	if (addresses_changed)
		send_registration();
	LIST_EACH(node, &manager.calls) {
		struct call *call = CONTAINER_OF(node, struct call, waiting);

		if (call->send_at && call->send_at <= now) {
			manager.last_id = MAX(manager.last_id + 1, FIRST_CALL_ID);
			call->request.id = manager.last_id;
			call->send_at = 0;
			fabric_channel_send(&manager.channel, &call->request);
		}
		actor_wake_by(&manager.actor, call->send_at);
	}
}

static struct call *find_call(uint32_t id)
{
	LIST_EACH(node, &manager.calls) {
		struct call *call = CONTAINER_OF(node, struct call, waiting);

		if (!call->send_at && call->request.id == id)
			return call;
	}
	return NULL;
}

static void take_answer(struct call *call, const struct fabric_message *message, uint64_t now)
{
	call_take(call, message, now);
	if (call->finished) {
		list_remove(&call->waiting);
		manager_wake();
	}
}

roi_status manager_ask(const struct fabric_message *request, uint64_t deadline, struct answer *answer)
{
	struct call call = {.request = *request, .answer = answer, .send_at = clock_now()};

	ASSERT_LOCKED(&lock);
	list_append(&manager.calls, &call.waiting);
	/* At once, so that an update goes out in its order even if its caller does not wait. */
	if (manager.phase == REGISTERED)
		send_calls(call.send_at);
	actor_kick(&manager.actor);
	while (!call.finished && manager_await(deadline))
		;
	list_remove(&call.waiting);

	roi_status status = call_outcome(&call, manager.phase == REGISTERED ? NULL : manager.trouble);
	if (status) {
		free(answer->records);
		*answer = (struct answer){0};
	}
	return status;
}

void manager_tell(struct fabric_message request)
{
	ASSERT_LOCKED(&lock);
	if (manager.phase != REGISTERED)
		return;
	request.id = UNAWAITED_ID;
	fabric_channel_send(&manager.channel, &request);
	actor_kick(&manager.actor);
}

/* Finding the master. */

static bool is_required(void)
{
	return settings()->manager_required == TRISTATE_ON;
}

static const char *meanwhile(void)
{
	if (manager.master_address.any.sa_family || is_required())
		return "";
	return settings()->manager_required == TRISTATE_OFF
		       ? ", and until then is a full member of the default partition"
		       : ", and until then holds traffic with other processes (see manager-required)";
}

static void end_round(uint64_t now)
{
	uint64_t pause = manager.pause / 2 + random_below(manager.pause / 2);

	if (!manager.is_missed && !manager.bad_setting)
		log_warn("no fabric manager answers (%s); roi will keep trying%s", manager.trouble,
			 meanwhile());
	manager.is_missed = manager.has_outcome = true;
	manager.due = MAX(now, manager.round_began + pause);
	manager.pause = MIN(2 * manager.pause, LONGEST_PAUSE);
	manager_wake();
}

static void give_up(const char *reason, uint64_t now)
{
	bool was_serving = manager.phase == REGISTERED;
	char escaped[CAUSE_SIZE - ROI_NAME_SIZE - 2];

	log_escape(escaped, sizeof(escaped), reason);
	snprintf(manager.trouble, sizeof(manager.trouble), "%s: %s", address_text(&manager.peer).text,
		 escaped);
	log_info("left the fabric manager at %s", manager.trouble);
	fabric_channel_close(&manager.channel);
	manager.phase = PAUSED;
	manager.due = now;
	LIST_EACH(node, &manager.calls)
		call_start_over(CONTAINER_OF(node, struct call, waiting), now);
	if (was_serving) {
		/* Every node has lost it at this moment. */
		manager.due += random_below(2 * FIRST_PAUSE);
		manager.untried = 0;
		manager.suspect_until = now + SUSPECT_TIME;
		notices_spread(&(struct fabric_notice){.topic = ROI_NOTICE_MANAGER_LOST});
	} else if (!manager.untried) {
		end_round(now);
	}
}

/* A name server may be slow, so the lock is released. */
static void start_round(void)
{
	struct fabric_endpoints endpoints;

	manager_unlock();
	roi_status status = fabric_resolve(settings()->manager, &endpoints);
	manager_lock();
	if (manager.phase != PAUSED)
		return;
	manager.round_began = clock_now();
	if (!status)
		manager.endpoints = endpoints;
	manager.bad_setting = status == ROI_INVALID;
	manager.untried = manager.endpoints.count;
	if (!manager.untried) {
		snprintf(manager.trouble, sizeof(manager.trouble), "%s", error_message());
		end_round(clock_now());
	}
}

static bool dials_suspect(uint64_t now)
{
	return now < manager.suspect_until && manager.endpoints.count > 1 &&
	       address_equal(&manager.peer, &manager.master_address);
}

static void dial_next(uint64_t now)
{
	manager.untried--;
	manager.peer = manager.endpoints.addresses[manager.next++ % manager.endpoints.count];

	struct stream_route route = {.peer = manager.peer,
				     .traffic_class = (uint8_t)(manager.dscp << 2)};
	if (!fabric_channel_dial(&manager.channel, &route, &manager.actor, HELLO_ID)) {
		give_up(error_message(), now);
		return;
	}
	manager.phase = GREETING;
	manager.due = 0;
	manager.silent_at = now + (dials_suspect(now) ? SUSPECT_PATIENCE : GREETING_PATIENCE);
}

/* Serving it. */

static void take_welcome(const struct fabric_welcome *welcome, uint64_t now)
{
	if (welcome->version != FABRIC_VERSION) {
		fail(ROI_BAD_VERSION, "it speaks version %u, and this process version %d",
		     welcome->version, FABRIC_VERSION);
		give_up(error_message(), now);
		return;
	}
	manager.master = welcome->master;
	manager.lease = MAX(welcome->lease_ms * MILLISECOND, SHORTEST_LEASE);
	manager.phase = WELCOMED;

	uint64_t spread = MIN(welcome->grace_ms * MILLISECOND, manager.lease) / 4;
	manager.due = now + (manager.was_registered ? random_below(MIN(spread, LONGEST_JITTER)) : 0);
}

static void apply_dscp(uint8_t dscp)
{
	int fd = manager.channel.stream->fd, traffic_class = dscp << 2;

	if (manager.peer.any.sa_family == AF_INET6)
		setsockopt(fd, IPPROTO_IPV6, IPV6_TCLASS, &traffic_class, sizeof(traffic_class));
	else
		setsockopt(fd, IPPROTO_IP, IP_TOS, &traffic_class, sizeof(traffic_class));
	manager.dscp = dscp;
}

/* The first share on a connection says that the node is registered. */
static void take_share(const struct fabric_share *share)
{
	apply_dscp(share->dscp);
	if (manager.phase == REGISTERED) {
		node_take_share(share);
		return;
	}
	log_info("registered with the fabric manager at %s", address_text(&manager.peer).text);
	manager.phase = REGISTERED;
	manager.master_address = manager.peer;
	manager.pause = FIRST_PAUSE;
	node_find_manager(manager.master, share, manager.was_registered);
	manager.has_outcome = manager.was_registered = true;
	manager.is_missed = false;
	manager_wake();
}

static void take_refusal(const struct fabric_message *message, uint64_t now)
{
	if (!message->id || manager.phase != REGISTERED)
		give_up(message->done.cause, now);
	else
		log_warn("the fabric manager refused an update: %s", message->done.cause);
}

static void take_message(const struct fabric_message *message, uint64_t now)
{
	struct call *call = find_call(message->id);

	if (call)
		take_answer(call, message, now);
	else if (message->kind == FABRIC_WELCOME && manager.phase == GREETING)
		take_welcome(&message->welcome, now);
	else if (message->kind == FABRIC_SHARE && manager.phase >= REGISTERING)
		take_share(&message->share);
	else if (message->kind == FABRIC_NOTICE && manager.phase == REGISTERED)
		notices_take(&message->notice);
	else if (message->kind == FABRIC_DONE && message->done.result && message->id < FIRST_CALL_ID)
		take_refusal(message, now);
	if (manager.phase >= WELCOMED)
		manager.silent_at = now + manager.lease;
}

static void receive_messages(uint64_t now)
{
	struct fabric_message message;

	for (unsigned i = 0; i < MESSAGES_IN_A_RUN; i++) {
		if (manager.phase < GREETING || !fabric_channel_receive(&manager.channel, &message))
			return;
		take_message(&message, now);
	}
	actor_kick(&manager.actor);
}

static void send_what_is_due(uint64_t now)
{
	if (manager.due && manager.due <= now) {
		if (manager.phase == WELCOMED) {
			send_registration();
			manager.phase = REGISTERING;
		} else {
			fabric_channel_send(
				&manager.channel,
				&(struct fabric_message){.kind = FABRIC_HEARTBEAT, .id = UNAWAITED_ID});
		}
		manager.due = now + manager.lease / 3;
	}
	if (manager.phase == REGISTERED)
		send_calls(now);
}

static void serve(uint32_t events, uint64_t now)
{
	fabric_channel_on_event(&manager.channel, events);
	receive_messages(now);
	if (manager.phase < GREETING)
		return;
	send_what_is_due(now);
	if (!fabric_channel_flush(&manager.channel))
		give_up(manager.channel.failure, now);
	else if (manager.silent_at <= now)
		give_up("it is silent", now);
	else
		actor_wake_by(&manager.actor, manager.silent_at);
}

static void run(struct actor *actor, uint32_t events)
{
	manager_lock();
	if (manager.phase == PAUSED && manager.due <= clock_now()) {
		if (!manager.untried)
			start_round();
		if (manager.phase == PAUSED && manager.untried)
			dial_next(clock_now());
	}
	if (manager.phase >= GREETING)
		serve(events, clock_now());
	if (manager.phase != STOPPED)
		actor_wake_by(actor, manager.due);
	manager_unlock();
}

static roi_status start_thread(void)
{
	/* It keeps its first reference, so it is never freed. */
	static const struct actor_ops ops = {.run = run};
	struct roi_loop *loop = loop_create("roi-fabric", NULL);

	if (!loop)
		return fail(ROI_NO_RESOURCES, "out of memory for the fabric manager's client");

	int error = loop_start(loop);
	if (error)
		return fail_errno(error, "cannot start the thread for the fabric manager");
	actor_init(&manager.actor, &ops, loop);
	list_init(&manager.calls);
	has_thread = true;
	return ROI_OK;
}

static bool may_open(void)
{
	return is_required() ? manager.was_registered : manager.has_outcome;
}

static roi_status await_start(uint64_t now)
{
	uint64_t deadline =
		now + (is_required() ? settings()->connect_timeout_ms * MILLISECOND : START_PATIENCE);

	while (!may_open() && !manager.bad_setting && manager_await(deadline))
		;
	if (manager.bad_setting)
		return fail(ROI_BAD_SETTING, "ROI_MANAGER: %s", manager.trouble);
	if (is_required() && !may_open())
		return fail(ROI_IBMF_TIMEOUT, "ROI_MANAGER_REQUIRED is on, and no manager answers: %s",
			    manager.trouble);
	return ROI_OK;
}

roi_status manager_start(void)
{
	uint64_t now = clock_now();

	ASSERT_LOCKED(&lock);
	if (!has_thread)
		TRY(start_thread());
	if (manager.phase == STOPPED) {
		manager.phase = PAUSED;
		manager.due = now;
		manager.pause = FIRST_PAUSE;
		manager.next = manager.untried = 0;
		manager.has_outcome = manager.was_registered = false;
		manager.is_missed = manager.bad_setting = false;
		snprintf(manager.trouble, sizeof(manager.trouble), "none has been reached yet");
		actor_kick(&manager.actor);
	}
	return await_start(now);
}

void manager_stop(void)
{
	ASSERT_LOCKED(&lock);
	fabric_channel_close(&manager.channel);
	manager.phase = STOPPED;
}

void manager_note_addresses(void)
{
	addresses_changed = true;
	if (has_thread)
		actor_kick(&manager.actor);
}

void manager_describe(roi_fabric_attr *attr)
{
	ASSERT_LOCKED(&lock);
	memcpy(&attr->address, &manager.master_address, sizeof(manager.master_address));
	attr->registered = manager.phase == REGISTERED;
}
