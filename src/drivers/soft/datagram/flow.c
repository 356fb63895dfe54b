#include "drivers/soft/datagram/flow.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/settings.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/transport/migration.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1024, DATAGRAMS_PER_POLL = 32, IDLE_TIMEOUTS = 6 };

/* Copies wait for a link that is not yet made, or is full: so many bytes of one flow, and of all. */
enum { FLOW_BACKLOG = 1 << 20, ALL_BACKLOGS = 64 << 20 };

/* With those used up, a send queue waits this long for the peer to take some. After that the flow's
 * datagrams are dropped at once, so that it does not hold up those for others. */
#define PATIENCE (100 * MILLISECOND)
/* A peer that could not be reached is not dialled again for this long. */
#define REDIAL_DELAY (100 * MILLISECOND)

struct flow_name {
	roi_gid local, remote;
	uint32_t port;
};

struct copy {
	struct list node;
	struct segment segment;
	uint8_t payload[];
};

struct flow {
	struct progress_source progress;
	struct flow_name name;
	struct flow *next_in_bucket; /* under the table's lock */
	struct dial *dial;	     /* until it is made */
	struct handshake *handshake; /* under the control lock */
	struct qp *receiver;	     /* the last, with a reference */
	bool has_home;		     /* on a vector, and no longer on the control thread */
	bool was_dialled;
	atomic_bool is_unanswered; /* its handshake waits for the policy */
	struct list backlog;
	size_t backlog_size;
	atomic_bool is_connected;
	atomic_bool unflushed; /* in the backlog, or in the link */
	uint64_t stuck_since, forget_at;
	uint64_t idle_at; /* unless there is traffic until then */
	bool has_traffic;
	bool has_said_goodbye;
};

static struct {
	struct lock lock;
	struct flow *buckets[BUCKETS];
	atomic_uint count;
	atomic_size_t backlog_size;
	atomic_uint users;
} flows;

void flows_start(void)
{
	memset(&flows, 0, sizeof flows);
}

static struct flow **bucket_of(const struct flow_name *name)
{
	uint32_t host;

	memcpy(&host, name->remote.raw + sizeof name->remote - sizeof host, sizeof host);
	return &flows.buckets[((host ^ name->port) * 0x9e3779b1U >> 16) % BUCKETS];
}

/* These three with the flow's lock held. */

static bool keep(struct flow *flow, const struct segment *segment, const uint8_t *payload)
{
	size_t size = sizeof(struct copy) + segment->length;
	bool has_room =
		flow->backlog_size + size <= FLOW_BACKLOG && flows.backlog_size + size <= ALL_BACKLOGS;
	struct copy *copy = has_room ? malloc(size) : NULL;

	if (!copy)
		return false;
	*copy = (struct copy){.segment = *segment};
	memcpy(copy->payload, payload, segment->length);
	list_append(&flow->backlog, &copy->node);
	flow->backlog_size += size;
	flows.backlog_size += size;
	return true;
}

static bool put(struct link *link, struct segment *segment, const uint8_t *payload)
{
	return link->ops->send(link, segment, &(struct iovec){(void *)payload, segment->length}, 1,
			       0) == LINK_DONE;
}

/* With no link, they are dropped. */
static void empty_backlog(struct flow *flow, struct link *link)
{
	LIST_EACH(node, &flow->backlog) {
		struct copy *copy = CONTAINER_OF(node, struct copy, node);

		if (link && !put(link, &copy->segment, copy->payload))
			return;
		list_remove(node);
		flow->backlog_size -= sizeof *copy + copy->segment.length;
		flows.backlog_size -= sizeof *copy + copy->segment.length;
		flow->stuck_since = 0;
		free(copy);
	}
}

/* With the control lock held. */
static void remove_flow(struct flow *flow)
{
	struct flow **at = bucket_of(&flow->name);

	lock_take(&flows.lock);
	while (*at != flow)
		at = &(*at)->next_in_bucket;
	*at = flow->next_in_bucket;
	flows.count--;
	lock_release(&flows.lock);

	if (flow->handshake)
		handshake_cancel(flow->handshake);
	progress_lock(&flow->progress);
	if (flow->progress.link)
		linger(progress_detach(&flow->progress));
	empty_backlog(flow, NULL);
	flow->is_connected = false;
	progress_close(&flow->progress);
	progress_unlock(&flow->progress);
	actor_unref(&flow->progress.actor);
}

/* With the flow's lock held. */
static void lose(struct flow *flow, const char *cause, uint64_t redial_delay)
{
	union address remote = address_from_gid(&flow->name.remote, (uint16_t)flow->name.port);

	log_info("the datagram connection with %s has ended: %s", address_text(&remote).text,
		 flow->has_said_goodbye ? "it was idle" : cause);
	if (flow->progress.link)
		linger(progress_detach(&flow->progress));
	empty_backlog(flow, NULL);
	flow->unflushed = false;
	flow->is_connected = false;
	flow->forget_at = clock_now() + redial_delay;
	actor_wake_by(&flow->progress.actor, flow->forget_at);
}

static void flush(struct flow *flow)
{
	struct progress_source *source = &flow->progress;

	empty_backlog(flow, source->link);

	enum link_result result = source->link->ops->flush(source->link);

	if (result == LINK_DONE && flow->backlog_size)
		result = LINK_AGAIN;
	if (result == LINK_DONE && !flows.users)
		actor_kick(&source->actor);
	flow->unflushed = result == LINK_AGAIN;
	progress_set_output(source, result == LINK_DONE	   ? OUTPUT_IDLE
				    : result == LINK_AGAIN ? OUTPUT_BLOCKED
							   : OUTPUT_BROKEN);
}

static void move_to(struct flow *flow, struct cq *cq)
{
	if (!flow->has_home)
		actor_move(&flow->progress.actor, cq->actor.loop);
	if (flow->progress.host->actor.loop == control_loop())
		actor_move(&flow->progress.host->actor, cq->actor.loop);
	flow->has_home = true;
	cq_activate(cq, &flow->progress);
}

static void move_to_receiver(void *context, struct cq *cq)
{
	move_to(context, cq);
}

/* False if the connection has ended. */
static bool take_arrival(struct flow *flow, const struct arrival *arrival)
{
	struct datagram datagram;

	if (arrival->segment.queue == QUEUE_CONTROL && arrival->segment.control == CONTROL_GOODBYE) {
		lose(flow, "it was idle", 0);
		return false;
	}
	if (arrival->segment.queue == QUEUE_CONTROL && arrival->segment.control == CONTROL_ESTABLISHED)
		return true;
	if (!datagram_from_segment(&arrival->segment, &datagram) || datagram.length > PORT_MTU ||
	    (datagram.length && !arrival->payload)) {
		lose(flow, "it sent something that is not a datagram", 0);
		return false;
	}
	progress_note_traffic(&flow->progress);
	flow->has_traffic = true;
	flow->progress.host->segments++;
	datagram_deliver(&(struct delivery){&datagram, arrival->payload, &flow->name.remote,
					    &flow->name.local, move_to_receiver, flow},
			 &flow->receiver);
	return true;
}

static void flow_poll(struct progress_source *source, bool has_work)
{
	struct flow *flow = CONTAINER_OF(source, struct flow, progress);
	struct link *link = source->link;
	struct arrival arrival;

	if (!link)
		return;
	if (has_work && flow->unflushed)
		flush(flow);
	for (int i = 0; i < DATAGRAMS_PER_POLL; i++) {
		enum link_result result = link->ops->receive(link, &arrival);

		if (result == LINK_BROKEN)
			lose(flow, link->failure->cause, 0);
		if (result != LINK_DONE || !take_arrival(flow, &arrival))
			return;
	}
	source->unfinished = true;
}

static void start_idle_time(struct flow *flow, uint64_t now)
{
	flow->has_traffic = false;
	flow->idle_at = now + settings()->peer_timeout_ms * MILLISECOND * IDLE_TIMEOUTS;
}

/* The peer is the one to close, so that datagrams which cross the goodbye still arrive. */
static void say_goodbye(struct flow *flow, uint64_t now)
{
	struct link *link = flow->progress.link;
	struct segment goodbye = {.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
				  .flags = SEGMENT_LAST,
				  .queue = QUEUE_CONTROL,
				  .control = CONTROL_GOODBYE};

	link->ops->send(link, &goodbye, &(struct iovec){0}, 0, LINK_SEND_FORCE);
	flush(flow);
	flow->has_said_goodbye = true;
	flow->idle_at = now + settings()->peer_timeout_ms * MILLISECOND;
}

static void check_idleness(struct flow *flow, uint64_t now)
{
	/* It knows the peer's other addresses, which a new one would not. */
	bool is_worth_keeping =
		flow->progress.link->has_failover && flows.count <= MAX_DATAGRAM_FLOWS / 2;

	if (flow->has_said_goodbye)
		lose(flow, "", 0);
	else if (flow->has_traffic || flow->unflushed || is_worth_keeping)
		start_idle_time(flow, now);
	else
		say_goodbye(flow, now);
}

static uint64_t flow_on_timer(struct progress_source *source, uint64_t now)
{
	struct flow *flow = CONTAINER_OF(source, struct flow, progress);

	if (source->link && !flows.users && !flow->unflushed)
		lose(flow, "no datagram queue pair is left", 0);
	if (source->link && flow->idle_at <= now)
		check_idleness(flow, now);
	if (source->link)
		return flow->idle_at;

	bool is_over = flow->forget_at && flow->forget_at <= now;

	source->wants_control = flow->dial || is_over || flow->is_unanswered;
	return is_over ? 0 : flow->forget_at;
}

/* Peers come and go, and datagrams to them are lost in silence. But if the very first cannot be
 * reached, the cause is likely a setting. */
static atomic_bool has_had_outcome;

static void on_ready(void *owner, struct handshake *handshake, struct link *link)
{
	struct flow *flow = owner;

	(void)handshake;
	has_had_outcome = true;
	flow->handshake = NULL;
	progress_lock(&flow->progress);
	progress_attach(&flow->progress, link);
	start_idle_time(flow, clock_now());
	link->is_unreliable = true;
	flow->is_connected = true;
	if (link->ops->establish)
		link->ops->establish(link);
	if (!link->extended)
		lose(flow, "it is not roi, or is in the iwarp profile", REDIAL_DELAY);
	progress_move(&flow->progress);
	progress_rearm(&flow->progress);
	progress_unlock(&flow->progress);
}

static void on_failed(void *owner, struct handshake *handshake, const struct link *link)
{
	struct flow *flow = owner;
	bool was_unanswered = atomic_exchange(&flow->is_unanswered, false);

	(void)handshake;
	flow->handshake = NULL;
	if (flow->was_dialled && !atomic_exchange(&has_had_outcome, true))
		log_warn("datagrams to %s are dropped: %s", address_text(&link->peer).text,
			 oob_failure(link));
	progress_lock(&flow->progress);
	lose(flow, was_unanswered ? POLICY_IS_OVERDUE : oob_failure(link),
	     flow->was_dialled ? REDIAL_DELAY : 0);
	progress_unlock(&flow->progress);
}

static const struct handshake_ops handshake_ops = {.ready = on_ready, .failed = on_failed};

/* With the control lock held. */
static void answer(struct flow *flow)
{
	struct link_offer offer = {.has_depths = true};

	flow->is_unanswered = partitions_are_awaited();
	if (flow->is_unanswered)
		return;
	migration_offer_for_datagrams(oob_request_of(flow->handshake).target, &offer);
	handshake_accept(flow->handshake, &offer);
}

static void flow_control(struct progress_source *source)
{
	struct flow *flow = CONTAINER_OF(source, struct flow, progress);

	control_lock();
	progress_lock(source);

	bool is_over = source->owner != OWNER_NONE && flow->forget_at && flow->forget_at <= clock_now();

	if (source->owner != OWNER_NONE && flow->dial &&
	    handshake_dial(flow->dial, &handshake_ops, flow, &flow->handshake))
		lose(flow, error_message(), REDIAL_DELAY);
	free(flow->dial);
	flow->dial = NULL;
	progress_unlock(source);
	if (is_over)
		remove_flow(flow);
	else if (flow->is_unanswered && source->owner != OWNER_NONE)
		answer(flow);
	control_unlock();
}

static void flow_free(struct progress_source *source)
{
	struct flow *flow = CONTAINER_OF(source, struct flow, progress);

	if (flow->receiver)
		actor_unref(&flow->receiver->progress.actor);
	free(flow->dial);
	free(flow);
}

/* With the table's lock held. It goes behind others of the same name, which go on being used. */
static struct flow *add_flow(const struct flow_name *name)
{
	static const struct progress_ops ops = {flow_poll, flow_on_timer, flow_control, flow_free,
						NULL};
	struct flow *flow = flows.count < MAX_DATAGRAM_FLOWS ? calloc(1, sizeof *flow) : NULL;
	struct flow **at = bucket_of(name);

	if (!flow) {
		log_warn("no room for another datagram connection; a process can have %d",
			 MAX_DATAGRAM_FLOWS);
		return NULL;
	}
	progress_init(&flow->progress, &ops, control_loop());
	list_init(&flow->backlog);
	flow->name = *name;
	while (*at)
		at = &(*at)->next_in_bucket;
	*at = flow;
	flows.count++;
	return flow;
}

void flow_take_request(struct handshake *handshake, const struct dial_message *message)
{
	const struct link *link = handshake->link;
	struct flow_name name = {address_gid(&link->local), address_gid(&link->peer),
				 qpn_listener_port(message->source)};

	lock_take(&flows.lock);

	struct flow *flow = flows.users ? add_flow(&name) : NULL;

	lock_release(&flows.lock);
	if (!flow) {
		oob_refuse(handshake, flows.users ? DIAL_BUSY : DIAL_NO_QP);
		return;
	}
	flow->handshake = handshake;
	handshake_claim(handshake, &handshake_ops, flow);
	answer(flow);
}

static struct flow *follow(struct flow *const *pointer)
{
	lock_take(&flows.lock);

	struct flow *flow = *pointer;

	lock_release(&flows.lock);
	return flow;
}

void flows_each(void (*visit)(struct progress_source *source))
{
	for (size_t i = 0; flows.count && i < BUCKETS; i++)
		for (struct flow *flow = follow(&flows.buckets[i]); flow;
		     flow = follow(&flow->next_in_bucket))
			visit(&flow->progress);
}

void flows_add_user(void)
{
	flows.users++;
}

void flows_remove_user(void)
{
	if (--flows.users)
		return;
	/* Datagrams that have completed must still go. Their flow ends when they have. */
	for (size_t i = 0; i < BUCKETS; i++)
		for (struct flow *flow = flows.buckets[i], *next; flow; flow = next) {
			next = flow->next_in_bucket;
			if (!flow->unflushed)
				remove_flow(flow);
		}
}

bool flows_have_output(void)
{
	bool found = false;

	for (size_t i = 0; flows.count && i < BUCKETS; i++) {
		lock_take(&flows.lock);
		for (struct flow *flow = flows.buckets[i]; flow; flow = flow->next_in_bucket)
			found |= flow->unflushed;
		lock_release(&flows.lock);
	}
	return found;
}

static struct dial *prepare_dial(const struct qp *qp, const struct destination *to)
{
	struct dial_message message = {
		.kind = DIAL_DATAGRAMS, .target = to->qp_number, .source = qp->number};
	struct dial *dial = malloc(sizeof *dial);

	if (dial && oob_prepare(dial, qp->nic, &to->gid, to->source_gid_index, &message)) {
		free(dial);
		return NULL;
	}
	if (!dial)
		return NULL;
	migration_offer_for_datagrams(qp->number, &dial->offer);
	migration_choose_lane(qp, &dial->place);
	dial->waits_for_program = true;
	return dial;
}

/* With a reference held. NULL if the table is full. */
static struct flow *find_or_dial(const struct qp *qp, const struct destination *to,
				 const struct flow_name *name)
{
	lock_take(&flows.lock);

	struct flow *flow = *bucket_of(name);

	while (flow && memcmp(&flow->name, name, sizeof *name) != 0)
		flow = flow->next_in_bucket;

	struct dial *dial = flow ? NULL : prepare_dial(qp, to);

	if (dial && (flow = add_flow(name))) {
		flow->dial = dial;
		flow->was_dialled = true;
		actor_kick(&flow->progress.actor);
	} else {
		free(dial);
	}
	if (flow)
		actor_ref(&flow->progress.actor);
	lock_release(&flows.lock);
	return flow;
}

static enum flow_result wait_or_drop(struct flow *flow)
{
	uint64_t now = clock_now();

	if (flow->forget_at)
		return flow->forget_at <= now ? FLOW_LATER : FLOW_LOST;
	if (!flow->stuck_since)
		flow->stuck_since = now;
	return now - flow->stuck_since < PATIENCE ? FLOW_LATER : FLOW_LOST;
}

static enum flow_result send_locked(struct flow *flow, const struct datagram *datagram,
				    const uint8_t *payload)
{
	struct link *link = flow->progress.link;
	struct segment segment = datagram_to_segment(datagram);

	if (flow->forget_at || flow->progress.output == OUTPUT_BROKEN || flow->has_said_goodbye)
		return wait_or_drop(flow);
	flow->unflushed = true;
	if (!(link && !flow->backlog_size && put(link, &segment, payload)) &&
	    !keep(flow, &segment, payload))
		return wait_or_drop(flow);
	flow->stuck_since = 0;
	flow->has_traffic = true;
	progress_note_traffic(&flow->progress);
	return FLOW_TAKEN;
}

enum flow_result flow_send(struct qp *qp, const struct destination *to, const struct datagram *datagram,
			   const uint8_t *payload)
{
	struct flow_name name = {to->source, to->gid, qpn_listener_port(to->qp_number)};

	if (qp->datagram->flow && (qp->datagram->flow->progress.owner == OWNER_NONE ||
				   memcmp(&qp->datagram->flow->name, &name, sizeof name) != 0)) {
		flow_flush(qp);
		flow_forget(qp);
	}
	if (!qp->datagram->flow && (!name.port || !(qp->datagram->flow = find_or_dial(qp, to, &name))))
		return FLOW_LOST;
	progress_lock(&qp->datagram->flow->progress);

	enum flow_result result = send_locked(qp->datagram->flow, datagram, payload);

	progress_unlock(&qp->datagram->flow->progress);
	return result;
}

bool flow_leads_to(const struct qp *qp, const struct destination *to)
{
	const struct flow *flow = qp->datagram->flow;

	return flow && flow->is_connected && flow->name.port == qpn_listener_port(to->qp_number) &&
	       !memcmp(&flow->name.remote, &to->gid, sizeof to->gid);
}

void flow_flush(struct qp *qp)
{
	struct flow *flow = qp->datagram->flow;

	if (!flow)
		return;
	progress_lock(&flow->progress);
	if (flow->progress.link && flow->unflushed) {
		if (progress_gathers(&flow->progress, false) && !flow->backlog_size &&
		    flow->progress.output < OUTPUT_BLOCKED)
			progress_set_output(&flow->progress, OUTPUT_GATHERING);
		else
			flush(flow);
		move_to(flow, qp->receive_cq);
		progress_rearm(&flow->progress);
	}
	progress_unlock(&flow->progress);
}

void flow_forget(struct qp *qp)
{
	if (qp->datagram->flow)
		actor_unref(&qp->datagram->flow->progress.actor);
	qp->datagram->flow = NULL;
}
