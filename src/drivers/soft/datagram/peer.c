#include "drivers/soft/datagram/peer.h"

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

/* A send queue waits this long for a peer that is connecting or full. After that the peer's datagrams
 * are dropped at once, so that it does not hold up those for others. */
#define PATIENCE SECOND
/* A peer that could not be reached is not dialled again for this long. */
#define REDIAL_DELAY (100 * MILLISECOND)

struct peer_name {
	roi_gid local, remote;
	uint32_t port;
};

struct peer {
	struct progress_source progress;
	struct peer_name name;
	struct peer *next_in_bucket; /* under the table's lock */
	struct dial *dial;	     /* until it is made */
	struct handshake *handshake; /* under the control lock */
	bool has_home;		     /* on a vector, and no longer on the control thread */
	bool was_dialled;
	atomic_bool unflushed;
	uint64_t stuck_since, forget_at;
	uint64_t policy_due; /* its datagrams wait in the link until then, if the policy is awaited */
	uint64_t idle_at;    /* unless the source's activity has risen past `idle_activity` by then */
	unsigned idle_activity;
	bool has_said_goodbye;
};

static struct {
	struct lock lock;
	struct peer *buckets[BUCKETS];
	atomic_uint count;
	uint32_t users; /* under the control lock */
} peers;

void peers_start(void)
{
	memset(&peers, 0, sizeof peers);
}

static struct peer **bucket_of(const struct peer_name *name)
{
	uint32_t host;

	memcpy(&host, name->remote.raw + sizeof name->remote - sizeof host, sizeof host);
	return &peers.buckets[((host ^ name->port) * 0x9e3779b1U >> 16) % BUCKETS];
}

/* With the control lock held. */
static void remove_peer(struct peer *peer)
{
	struct peer **at = bucket_of(&peer->name);

	lock_take(&peers.lock);
	while (*at != peer)
		at = &(*at)->next_in_bucket;
	*at = peer->next_in_bucket;
	peers.count--;
	lock_release(&peers.lock);

	if (peer->handshake)
		handshake_cancel(peer->handshake);
	lock_take(&peer->progress.lock);
	if (peer->progress.link)
		linger(progress_detach(&peer->progress));
	progress_close(&peer->progress);
	lock_release(&peer->progress.lock);
	actor_unref(&peer->progress.actor);
}

/* With the peer's lock held. */
static void lose(struct peer *peer, const char *cause, uint64_t redial_delay)
{
	union address remote = address_from_gid(&peer->name.remote, (uint16_t)peer->name.port);

	log_info("the datagram connection with %s has ended: %s", address_text(&remote).text,
		 peer->has_said_goodbye ? "it was idle" : cause);
	if (peer->progress.link)
		linger(progress_detach(&peer->progress));
	peer->unflushed = false;
	peer->forget_at = clock_now() + redial_delay;
	actor_wake_by(&peer->progress.actor, peer->forget_at);
}

static void flush(struct peer *peer)
{
	struct progress_source *source = &peer->progress;
	enum link_result result = source->link->ops->flush(source->link);

	peer->unflushed = result == LINK_AGAIN;
	progress_set_output(source, result == LINK_DONE	   ? OUTPUT_IDLE
				    : result == LINK_AGAIN ? OUTPUT_BLOCKED
							   : OUTPUT_BROKEN);
}

static void move_to(struct peer *peer, struct cq *cq)
{
	if (!peer->has_home)
		actor_move(&peer->progress.actor, cq->actor.loop);
	peer->has_home = true;
	cq_activate(cq, &peer->progress);
}

static void move_to_receiver(void *context, struct cq *cq)
{
	move_to(context, cq);
}

/* False if the connection has ended. */
static bool take_arrival(struct peer *peer, const struct arrival *arrival)
{
	struct datagram datagram;

	if (arrival->segment.queue == QUEUE_CONTROL && arrival->segment.control == CONTROL_GOODBYE) {
		lose(peer, "it was idle", 0);
		return false;
	}
	if (!datagram_from_segment(&arrival->segment, &datagram) || datagram.length > PORT_MTU ||
	    (datagram.length && !arrival->payload)) {
		lose(peer, "it sent something that is not a datagram", 0);
		return false;
	}
	progress_note_traffic(&peer->progress);
	peer->progress.segments++;
	datagram_deliver(&(struct delivery){&datagram, arrival->payload, &peer->name.remote,
					    &peer->name.local, move_to_receiver, peer});
	return true;
}

static void peer_poll(struct progress_source *source, bool has_work)
{
	struct peer *peer = CONTAINER_OF(source, struct peer, progress);
	struct link *link = source->link;
	struct arrival arrival;

	source->input_paused = partitions_are_awaited();
	if (!link || source->input_paused)
		return;
	if (has_work && peer->unflushed)
		flush(peer);
	for (int i = 0; i < DATAGRAMS_PER_POLL; i++) {
		enum link_result result = link->ops->receive(link, &arrival);

		if (result == LINK_BROKEN)
			lose(peer, link->failure.cause, 0);
		if (result != LINK_DONE || !take_arrival(peer, &arrival))
			return;
	}
	source->unfinished = true;
}

static void start_idle_time(struct peer *peer, uint64_t now)
{
	peer->idle_activity = peer->progress.activity;
	peer->idle_at = now + settings()->peer_timeout_ms * MILLISECOND * IDLE_TIMEOUTS;
}

/* The peer is the one to close, so that datagrams which cross the goodbye still arrive. */
static void say_goodbye(struct peer *peer, uint64_t now)
{
	struct link *link = peer->progress.link;
	struct segment goodbye = {.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
				  .flags = SEGMENT_LAST,
				  .queue = QUEUE_CONTROL,
				  .control = CONTROL_GOODBYE};
	size_t taken;

	link->ops->send(link, &goodbye, &(struct iovec){0}, 0, LINK_SEND_FORCE, &taken);
	flush(peer);
	peer->has_said_goodbye = true;
	peer->idle_at = now + settings()->peer_timeout_ms * MILLISECOND;
}

static void check_idleness(struct peer *peer, uint64_t now)
{
	/* It knows the peer's other addresses, which a new one would not. */
	bool is_worth_keeping = peer->progress.link->resumable && peers.count <= MAX_DATAGRAM_PEERS / 2;

	if (peer->has_said_goodbye)
		lose(peer, "", 0);
	else if (peer->progress.activity != peer->idle_activity || is_worth_keeping)
		start_idle_time(peer, now);
	else
		say_goodbye(peer, now);
}

static uint64_t peer_on_timer(struct progress_source *source, uint64_t now)
{
	struct peer *peer = CONTAINER_OF(source, struct peer, progress);

	if (source->link && source->input_paused && peer->policy_due <= now)
		lose(peer, POLICY_IS_OVERDUE, 0);
	if (source->link && source->input_paused)
		return peer->policy_due;
	if (source->link && peer->idle_at <= now)
		check_idleness(peer, now);
	if (source->link)
		return peer->idle_at;

	bool is_over = peer->forget_at && peer->forget_at <= now;

	source->wants_control = peer->dial || is_over;
	return is_over ? 0 : peer->forget_at;
}

/* Peers come and go, and datagrams to them are lost in silence. But if the very first cannot be
 * reached, the cause is likely a setting. */
static atomic_bool has_had_outcome;

static void on_ready(void *owner, struct handshake *handshake, struct link *link)
{
	struct peer *peer = owner;

	(void)handshake;
	has_had_outcome = true;
	peer->handshake = NULL;
	lock_take(&peer->progress.lock);
	progress_attach(&peer->progress, link);
	start_idle_time(peer, clock_now());
	peer->policy_due = clock_now() + settings()->connect_timeout_ms * MILLISECOND;
	if (!link->extended)
		lose(peer, "it is not roi, or is in the iwarp profile", REDIAL_DELAY);
	progress_rearm(&peer->progress);
	lock_release(&peer->progress.lock);
}

static void on_failed(void *owner, struct handshake *handshake, const struct link *link)
{
	struct peer *peer = owner;

	(void)handshake;
	peer->handshake = NULL;
	if (peer->was_dialled && !atomic_exchange(&has_had_outcome, true))
		log_warn("datagrams to %s are dropped: %s", address_text(&link->peer).text,
			 oob_failure(link));
	lock_take(&peer->progress.lock);
	lose(peer, oob_failure(link), peer->was_dialled ? REDIAL_DELAY : 0);
	lock_release(&peer->progress.lock);
}

static const struct handshake_ops handshake_ops = {.ready = on_ready, .failed = on_failed};

static void peer_control(struct progress_source *source)
{
	struct peer *peer = CONTAINER_OF(source, struct peer, progress);

	control_lock();
	lock_take(&source->lock);

	bool is_over = source->owner != OWNER_NONE && peer->forget_at && peer->forget_at <= clock_now();

	if (source->owner != OWNER_NONE && peer->dial &&
	    handshake_dial(peer->dial, &handshake_ops, peer, &peer->handshake))
		lose(peer, error_message(), REDIAL_DELAY);
	free(peer->dial);
	peer->dial = NULL;
	lock_release(&source->lock);
	if (is_over)
		remove_peer(peer);
	control_unlock();
}

static void peer_free(struct progress_source *source)
{
	struct peer *peer = CONTAINER_OF(source, struct peer, progress);

	free(peer->dial);
	free(peer);
}

/* With the table's lock held. It goes behind others of the same name, which go on being used. */
static struct peer *add_peer(const struct peer_name *name)
{
	static const struct progress_ops ops = {peer_poll, peer_on_timer, peer_control, peer_free,
						NULL};
	struct peer *peer = peers.count < MAX_DATAGRAM_PEERS ? calloc(1, sizeof *peer) : NULL;
	struct peer **at = bucket_of(name);

	if (!peer) {
		log_warn("no room for another datagram connection; a process can have %d",
			 MAX_DATAGRAM_PEERS);
		return NULL;
	}
	progress_init(&peer->progress, &ops, control_loop());
	peer->name = *name;
	while (*at)
		at = &(*at)->next_in_bucket;
	*at = peer;
	peers.count++;
	return peer;
}

void peer_take_request(struct handshake *handshake, const struct dial_message *message)
{
	const struct link *link = handshake->link;
	struct peer_name name = {address_gid(&link->local), address_gid(&link->peer),
				 qpn_listener_port(message->source)};
	struct link_offer offer = {.has_depths = true};

	lock_take(&peers.lock);

	struct peer *peer = peers.users ? add_peer(&name) : NULL;

	lock_release(&peers.lock);
	if (!peer) {
		oob_refuse(handshake, peers.users ? DIAL_BUSY : DIAL_NO_QP);
		return;
	}
	peer->handshake = handshake;
	handshake_claim(handshake, &handshake_ops, peer);
	migration_offer_for_datagrams(message->target, &offer);
	handshake_accept(handshake, &offer);
}

static struct peer *follow(struct peer *const *pointer)
{
	lock_take(&peers.lock);

	struct peer *peer = *pointer;

	lock_release(&peers.lock);
	return peer;
}

void peers_each(void (*visit)(struct progress_source *source))
{
	for (size_t i = 0; peers.users && i < BUCKETS; i++)
		for (struct peer *peer = follow(&peers.buckets[i]); peer;
		     peer = follow(&peer->next_in_bucket))
			visit(&peer->progress);
}

void peers_add_user(void)
{
	peers.users++;
}

void peers_remove_user(void)
{
	if (--peers.users)
		return;
	for (size_t i = 0; i < BUCKETS; i++)
		while (peers.buckets[i])
			remove_peer(peers.buckets[i]);
}

bool peers_have_output(void)
{
	bool found = false;

	for (size_t i = 0; peers.users && i < BUCKETS; i++) {
		lock_take(&peers.lock);
		for (struct peer *peer = peers.buckets[i]; peer; peer = peer->next_in_bucket)
			found |= peer->unflushed;
		lock_release(&peers.lock);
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
	if (dial)
		migration_offer_for_datagrams(qp->number, &dial->offer);
	return dial;
}

/* With a reference held. NULL if the table is full. */
static struct peer *find_or_dial(const struct qp *qp, const struct destination *to,
				 const struct peer_name *name)
{
	lock_take(&peers.lock);

	struct peer *peer = *bucket_of(name);

	while (peer && memcmp(&peer->name, name, sizeof *name) != 0)
		peer = peer->next_in_bucket;

	struct dial *dial = peer ? NULL : prepare_dial(qp, to);

	if (dial && (peer = add_peer(name))) {
		peer->dial = dial;
		peer->was_dialled = true;
		actor_kick(&peer->progress.actor);
	} else {
		free(dial);
	}
	if (peer)
		actor_ref(&peer->progress.actor);
	lock_release(&peers.lock);
	return peer;
}

static enum peer_result wait_or_drop(struct peer *peer, enum peer_result reason)
{
	uint64_t now = clock_now();

	if (peer->forget_at)
		return peer->forget_at <= now ? reason : PEER_LOST;
	if (!peer->stuck_since)
		peer->stuck_since = now;
	return now - peer->stuck_since < PATIENCE ? reason : PEER_LOST;
}

static enum peer_result send_locked(struct peer *peer, const struct datagram *datagram,
				    const uint8_t *payload)
{
	struct link *link = peer->progress.link;
	struct segment segment = datagram_to_segment(datagram);
	struct iovec iov = {(void *)payload, datagram->length};
	size_t taken = 0;

	if (!link || peer->progress.output == OUTPUT_BROKEN || peer->has_said_goodbye)
		return wait_or_drop(peer, PEER_CONNECTING);
	peer->unflushed = true;
	if (link->ops->send(link, &segment, &iov, datagram->length != 0, LINK_SEND_COPY, &taken) !=
	    LINK_DONE)
		return wait_or_drop(peer, PEER_LATER);
	peer->stuck_since = 0;
	progress_note_traffic(&peer->progress);
	return PEER_TAKEN;
}

enum peer_result peer_send(struct qp *qp, const struct destination *to, const struct datagram *datagram,
			   const uint8_t *payload)
{
	struct peer_name name = {to->source, to->gid, qpn_listener_port(to->qp_number)};

	if (qp->datagram->peer && (qp->datagram->peer->progress.owner == OWNER_NONE ||
				   memcmp(&qp->datagram->peer->name, &name, sizeof name) != 0)) {
		peer_flush(qp);
		peer_forget(qp);
	}
	if (!qp->datagram->peer && (!name.port || !(qp->datagram->peer = find_or_dial(qp, to, &name))))
		return PEER_LOST;
	lock_take(&qp->datagram->peer->progress.lock);

	enum peer_result result = send_locked(qp->datagram->peer, datagram, payload);

	lock_release(&qp->datagram->peer->progress.lock);
	return result;
}

void peer_flush(struct qp *qp)
{
	struct peer *peer = qp->datagram->peer;

	if (!peer)
		return;
	lock_take(&peer->progress.lock);
	if (peer->progress.link && peer->unflushed) {
		flush(peer);
		move_to(peer, qp->receive_cq);
		progress_rearm(&peer->progress);
	}
	lock_release(&peer->progress.lock);
}

void peer_forget(struct qp *qp)
{
	if (qp->datagram->peer)
		actor_unref(&qp->datagram->peer->progress.actor);
	qp->datagram->peer = NULL;
}
