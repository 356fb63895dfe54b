/* The link over a mapping: sending, receiving, waking and closing.
 *
 * Segments travel in the rings. The socket carries only the doorbell, a byte that says "look", and by
 * closing says that the peer has gone.
 *
 * Waking. An end that is about to sleep says so, fences, and looks for work; an end that has made work
 * fences, and looks for a sleeper. So one of them sees the other. */
#include "link/shm/shm_link.h"

#include "base/fd.h"
#include "base/settings.h"
#include "base/stack.h"
#include "base/state.h"
#include "link/shm/direct.h"
#include "link/shm/ring.h"
#include "link/shm/room.h"
#include "link/transport.h"
#include "stream/cursor.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MAX_BACKLOG = 256 * 1024, IDLE_POLLS_PER_CHECK = 16384 };

/* A forced segment that found no room. */
struct backlog_entry {
	struct backlog_entry *next;
	struct segment segment;
	uint8_t payload[];
};

enum shm_link_state {
	SHM_LINK_OPEN,
	SHM_LINK_PEER_GONE, /* nothing more is sent, and what the peer wrote can still be read */
	SHM_LINK_ABORTED,   /* nor is anything read */
};

struct shm_link {
	struct link link;
	struct link_notes notes;
	struct shm_writer writer; /* in this end's lane */
	struct shm_reader reader; /* in the peer's */
	uint64_t announced;	  /* the tail at the last flush */
	struct backlog_entry *backlog;
	uint32_t backlog_size;
	uint32_t refused_length; /* while `blocked`, the payload that found no room */
	uint32_t idle_polls;
	bool blocked;
	bool waiting;
	uint8_t state; /* enum shm_link_state */
	struct shm_direct direct;
};

static struct shm_link *shm_of(struct link *link)
{
	return CONTAINER_OF(link, struct shm_link, link);
}

static COLD enum link_result end(struct shm_link *shm, enum shm_link_state state, roi_status status,
				 const char *cause)
{
	static const struct state states[] = {
		[SHM_LINK_OPEN] = {"open", TO(SHM_LINK_PEER_GONE) | TO(SHM_LINK_ABORTED)},
		[SHM_LINK_PEER_GONE] = {"peer gone", TO(SHM_LINK_ABORTED)},
		[SHM_LINK_ABORTED] = {"aborted", 0},
	};
	struct link_failure *failure = shm->link.failure;

	if (shm->state == SHM_LINK_ABORTED)
		return LINK_BROKEN;
	state_change(states, "shm link with port", address_port(&shm->link.peer), shm->state, state);
	shm->state = (uint8_t)state;
	failure->status = status;
	stack_format(failure->cause, sizeof(failure->cause), "%s", cause);
	return LINK_BROKEN;
}

/* The peer's link ends too, since the ring cannot be trusted to carry a Terminate. */
static COLD enum link_result abort_link(struct shm_link *shm, roi_status status, const char *cause)
{
	shm_direct_revoke(&shm->direct, 0);
	shutdown(shm->link.fd, SHUT_RDWR);
	return end(shm, SHM_LINK_ABORTED, status, cause);
}

static COLD enum link_result found_corrupt(struct shm_link *shm)
{
	return abort_link(shm, ROI_PROTOCOL_ERROR, "the shared-memory ring has been overwritten");
}

/* A full socket has bells enough, and a closed one is noticed by reading. */
static void ring_bell(struct shm_link *shm)
{
	send(shm->link.fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static COLD void read_socket(struct shm_link *shm)
{
	char bells[64];
	long got = recv(shm->link.fd, bells, sizeof(bells), MSG_DONTWAIT);

	if (!got || (got < 0 && errno != EAGAIN && errno != EINTR))
		end(shm, SHM_LINK_PEER_GONE, ROI_OK, "the peer closed the connection");
}

/* It follows a fence. */
static void wake_peer(struct shm_link *shm)
{
	_Atomic uint32_t *state = &shm->reader.lane->state;
	uint32_t expected = SHM_WAITING;

	if (UNLIKELY(atomic_load_explicit(state, memory_order_relaxed) == SHM_WAITING) &&
	    atomic_compare_exchange_strong(state, &expected, SHM_RUNG))
		ring_bell(shm);
}

static void announce(struct shm_link *shm)
{
	if (shm->announced == shm->writer.tail)
		return;
	shm->announced = shm->writer.tail;
	shm_fence();
	wake_peer(shm);
}

static void give_room(struct shm_link *shm)
{
	_Atomic uint32_t *wanted = &shm->reader.lane->wants_room;

	shm_reader_publish(&shm->reader);
	shm_fence();
	if (UNLIKELY(atomic_load_explicit(wanted, memory_order_relaxed)) && atomic_exchange(wanted, 0))
		wake_peer(shm);
}

/* An owner that polls does not watch the socket, so the link looks at it now and then. If the peer has
 * gone, the next call takes what it wrote last. */
static enum link_result found_nothing(struct shm_link *shm)
{
	if (UNLIKELY(shm->state != SHM_LINK_OPEN))
		return LINK_BROKEN;
	if (UNLIKELY(++shm->idle_polls % IDLE_POLLS_PER_CHECK == 0 ||
		     atomic_load_explicit(&shm->reader.lane->state, memory_order_relaxed) ==
			     SHM_CLOSED) &&
	    !shm->waiting)
		read_socket(shm);
	return LINK_AGAIN;
}

static enum link_result shm_receive(struct link *link, struct arrival *arrival)
{
	struct shm_link *shm = shm_of(link);
	enum shm_outcome outcome;

	arrival->raw_header = NULL;
	if (UNLIKELY(shm->state == SHM_LINK_ABORTED))
		return LINK_BROKEN;
	/* No lap is empty, so two jumps in a row are a lie. */
	for (unsigned jumps = 0; jumps < 2; jumps++) {
		if (shm_reader_should_publish(&shm->reader))
			give_room(shm);
		outcome = shm_reader_take(&shm->reader, &arrival->segment, &arrival->payload);
		if (outcome == SHM_WAIT)
			return found_nothing(shm);
		if (UNLIKELY(outcome == SHM_CORRUPT))
			break;
		if (LIKELY(arrival->payload))
			return LINK_DONE;
	}
	return found_corrupt(shm);
}

static enum shm_outcome ask_for_room(struct shm_link *shm)
{
	atomic_store(&shm->writer.lane->wants_room, 1);
	shm_fence();
	return shm_writer_reserve(&shm->writer, shm->refused_length);
}

static enum link_result reserve(struct shm_link *shm, uint32_t length)
{
	enum shm_outcome outcome = shm_writer_reserve(&shm->writer, length);

	if (UNLIKELY(outcome == SHM_WAIT)) {
		shm->refused_length = length;
		if (shm->waiting)
			outcome = ask_for_room(shm);
		announce(shm);
	}
	/* That an acknowledgement fits is no use to the data that did not. */
	shm->blocked = outcome == SHM_WAIT || (shm->blocked && length < shm->refused_length);
	if (LIKELY(outcome == SHM_OK))
		return LINK_DONE;
	return outcome == SHM_WAIT ? LINK_AGAIN : found_corrupt(shm);
}

static COLD enum link_result backlog_append(struct shm_link *shm, const struct segment *segment,
					    const struct iovec *iov)
{
	uint32_t size = (uint32_t)sizeof(struct backlog_entry) + segment->length;
	struct backlog_entry **last = &shm->backlog, *entry;

	entry = shm->backlog_size + size <= MAX_BACKLOG ? malloc(size) : NULL;
	if (!entry)
		return abort_link(shm, ROI_NO_RESOURCES,
				  "no memory for what the peer has not yet read");
	entry->next = NULL;
	entry->segment = *segment;
	cursor_gather(&(struct cursor){iov, 0}, entry->payload, segment->length);
	while (*last)
		last = &(*last)->next;
	*last = entry;
	shm->backlog_size += size;
	return LINK_DONE;
}

static void backlog_drop_first(struct shm_link *shm)
{
	struct backlog_entry *entry = shm->backlog;

	shm->backlog = entry->next;
	shm->backlog_size -= (uint32_t)sizeof(*entry) + entry->segment.length;
	free(entry);
}

static COLD enum link_result send_backlog(struct shm_link *shm)
{
	while (shm->backlog) {
		struct backlog_entry *entry = shm->backlog;
		struct iovec payload = {entry->payload, entry->segment.length};
		enum link_result result = reserve(shm, entry->segment.length);

		if (result != LINK_DONE)
			return result;
		shm_writer_put(&shm->writer, &entry->segment, &payload, 1);
		backlog_drop_first(shm);
	}
	return LINK_DONE;
}

static enum link_result shm_send(struct link *link, struct segment *segment, const struct iovec *iov,
				 int count, unsigned flags)
{
	struct shm_link *shm = shm_of(link);
	enum link_result result = UNLIKELY(shm->state != SHM_LINK_OPEN) ? LINK_BROKEN : LINK_DONE;

	if (UNLIKELY(shm->backlog) && result == LINK_DONE)
		result = send_backlog(shm);
	if (LIKELY(result == LINK_DONE))
		result = reserve(shm, segment->length);
	if (LIKELY(result == LINK_DONE))
		shm_writer_put(&shm->writer, segment, iov, count);
	else if (result == LINK_AGAIN && (flags & LINK_SEND_FORCE))
		result = backlog_append(shm, segment, iov);
	link->next_line = shm_record_at(shm->writer.lane, shm->writer.tail);
	return result;
}

static enum link_result shm_flush(struct link *link)
{
	struct shm_link *shm = shm_of(link);
	enum link_result result = UNLIKELY(shm->state != SHM_LINK_OPEN) ? LINK_BROKEN : LINK_DONE;

	if (UNLIKELY(shm->backlog) && result == LINK_DONE)
		result = send_backlog(shm);
	announce(shm);
	return result;
}

/* Room is reported once: the owner may no longer want it. */
static bool room_has_come(struct shm_link *shm)
{
	if (!shm->blocked)
		return false;
	shm->blocked = ask_for_room(shm) == SHM_WAIT;
	announce(shm);
	return !shm->blocked;
}

static bool shm_set_waiting(struct link *link, bool waiting)
{
	struct shm_link *shm = shm_of(link);

	shm->waiting = waiting;
	atomic_store_explicit(&shm->writer.lane->state, waiting ? SHM_WAITING : SHM_POLLING,
			      memory_order_relaxed);
	if (!waiting)
		return false;
	if (shm->reader.published != shm->reader.head)
		give_room(shm);
	else
		shm_fence();
	return shm->state != SHM_LINK_ABORTED &&
	       (room_has_come(shm) || shm_reader_has_input(&shm->reader));
}

static void shm_on_event(struct link *link, uint32_t events, uint64_t now)
{
	(void)now;
	if (events)
		read_socket(shm_of(link));
}

/* An overwritten record or state would look like silence for ever, so the writer checks what is still
 * unread, and rings again. */
static bool shm_check_health(struct link *link, uint64_t now)
{
	struct shm_link *shm = shm_of(link);
	enum shm_outcome unread;
	bool untrimmed;

	(void)now;
	if (!shm->waiting)
		read_socket(shm);
	if (shm->state != SHM_LINK_OPEN)
		return false;
	unread = shm_writer_audit(&shm->writer);
	if (unread == SHM_CORRUPT) {
		found_corrupt(shm);
		return false;
	}
	untrimmed = shm_writer_trim(&shm->writer);
	announce(shm);
	if (unread == SHM_WAIT)
		ring_bell(shm);
	return untrimmed || unread == SHM_WAIT || !shm->waiting;
}

/* Bounded, since the peer may keep writing. */
static void discard_input(struct shm_link *shm)
{
	struct arrival arrival;

	for (unsigned i = 0; i < SHM_RING_SIZE / SHM_LINE; i++)
		if (shm_receive(&shm->link, &arrival) != LINK_DONE)
			return;
}

/* The mapping outlives this end, so what is in the ring is as good as delivered. */
static enum link_result shm_finish(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	shm_direct_revoke(&shm->direct, 0);
	if (shm->backlog) {
		/* The peer may be finishing too, and waiting for room as this end is. */
		read_socket(shm);
		shm_set_waiting(link, true);
		discard_input(shm);
	}
	if (shm_flush(link) == LINK_AGAIN)
		return LINK_AGAIN;
	shutdown(link->fd, SHUT_WR);
	atomic_store(&shm->writer.lane->state, SHM_CLOSED);
	return LINK_DONE;
}

static void shm_destroy(struct link *link)
{
	struct shm_link *shm = shm_of(link);

	shm_direct_revoke(&shm->direct, 0);
	if (link->owner && link->owner->fd == link->fd)
		actor_watch(link->owner, -1, 0);
	fd_close(link->fd);
	while (shm->backlog)
		backlog_drop_first(shm);
	shm_writer_release(&shm->writer);
	shm_room_free(MIN(shm->writer.lane, shm->reader.lane));
	free((char *)link->peer_identity); /* a copy, from the link that this one replaced */
	free(shm);
}

/* Start-up is over before this link is made. */
static enum link_step shm_handshake(struct link **link)
{
	(void)link;
	return LINK_STEP_READY;
}

static void shm_grant(struct link *link, const struct link_grant *grant)
{
	struct shm_link *shm = shm_of(link);

	if (shm->state == SHM_LINK_OPEN)
		shm_direct_grant(&shm->direct, grant);
}

static void shm_revoke(struct link *link, uint32_t stag)
{
	shm_direct_revoke(&shm_of(link)->direct, stag);
}

static bool shm_copy_direct(struct link *link, uint32_t channel, bool write, uint32_t stag,
			    uint64_t offset, const struct iovec *iov, int count)
{
	struct shm_link *shm = shm_of(link);

	return shm->state == SHM_LINK_OPEN &&
	       shm_direct_copy(&shm->direct, channel, write, stag, offset, iov, count);
}

#define RING_OPS                                                                                    \
	.name = "shm", .handshake = shm_handshake, .receive = shm_receive,                          \
	.place = link_place_nothing, .send = shm_send, .flush = shm_flush,                          \
	.set_waiting = shm_set_waiting, .on_event = shm_on_event, .check_health = shm_check_health, \
	.finish = shm_finish, .destroy = shm_destroy

static const struct link_ops ring_ops = {RING_OPS};
static const struct link_ops direct_ops = {RING_OPS, .grant = shm_grant, .revoke = shm_revoke,
					   .copy_direct = shm_copy_direct};

roi_status shm_link_open(void *room, const struct shm_peer *peer, bool initiator, struct link **link)
{
	struct shm_link *shm = calloc(1, sizeof(*shm));
	struct shm_lane *lanes = room;
	bool is_direct = settings()->direct_copy;

	if (!shm)
		return fail(ROI_NO_RESOURCES, "no memory for a link");
	shm_writer_init(&shm->writer, &lanes[!initiator]);
	shm->reader.lane = &lanes[initiator];
	shm->waiting = true;
	shm->direct = (struct shm_direct){.own = shm->writer.lane,
					  .peer = shm->reader.lane,
					  .socket = peer->socket,
					  .pid = peer->pid};
	if (is_direct)
		shm_direct_check_peer(&shm->direct);
	shm->link = (struct link){
		.ops = is_direct ? &direct_ops : &ring_ops,
		.fd = peer->socket,
		.events = EPOLLIN,
		.extended = true,
		.in_memory = true,
		.max_payload = SHM_MAX_PAYLOAD,
		.max_copied = SHM_MAX_PAYLOAD,
	};
	link_use_notes(&shm->link, &shm->notes);
	*link = &shm->link;
	return ROI_OK;
}
