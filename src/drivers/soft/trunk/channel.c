#include "drivers/soft/trunk/channel.h"

#include "base/stack.h"
#include "drivers/soft/trunk/opening.h"
#include "wire/wide.h"

#include <stdlib.h>

void channel_watch(struct channel *channel, struct actor *owner)
{
	struct actor *old = channel->watcher;

	if (owner)
		actor_ref(owner);
	channel->watcher = owner;
	if (old)
		actor_unref(old);
}

void channel_explain(struct channel *channel)
{
	static struct link_failure fault = {ROI_BAD_ADDRESS, TERM_NONE, false, "its memory has gone"},
				   closed = {ROI_OK, TERM_NONE, false,
					     "the peer closed the connection"};
	struct link_failure *failure = channel->end == END_BY_FAULT ? &fault : &closed;

	if (channel->end == END_WITH_LANE) {
		failure = &channel->lane->failure;
		failure->term = TERM_NONE;
		channel->link.outwaited = channel->lane->outwaited;
	}
	/* Start-up adds to it, and may go on with another lane. */
	if (channel->opening)
		*channel->link.failure = *failure;
	else
		channel->link.failure = failure;
}

/* Input. */

static enum link_result give_control(struct arrival *arrival, enum control_message control)
{
	*arrival = (struct arrival){.segment = control_segment(0, control),
				    .payload = (const uint8_t *)""};
	return LINK_DONE;
}

/* LINK_AGAIN if there is none. */
COLD static enum link_result give_news(struct channel *channel, struct arrival *arrival)
{
	if (arrival && channel->has_news) {
		channel->has_news = false;
		return give_control(arrival, CONTROL_ESTABLISHED);
	}
	if (arrival && channel->state == CHANNEL_ENDED && channel->end == END_BY_GOODBYE)
		return give_control(arrival, CONTROL_GOODBYE);
	if (channel->state == CHANNEL_ENDED) {
		channel_explain(channel);
		return LINK_BROKEN;
	}
	if (!channel->is_interrupted)
		return LINK_AGAIN;
	channel->is_interrupted = false;
	return LINK_INTERRUPTED;
}

COLD static enum link_result receive_unattached(struct channel *channel, struct arrival *arrival)
{
	lane_lock(channel->lane);
	channel_watch(channel, channel->link.owner);

	enum link_result result = give_news(channel, arrival);

	lane_unlock(channel->lane);
	return result;
}

static enum link_result channel_receive(struct link *link, struct arrival *arrival)
{
	struct channel *channel = channel_of(link);
	struct lane *lane = channel->lane;
	struct lane_input *in = &lane->in;
	enum link_result result;

	if (UNLIKELY(!link->guest))
		return receive_unattached(channel, arrival);
	if (UNLIKELY(channel->state == CHANNEL_ENDED || channel->is_interrupted))
		return give_news(channel, arrival);
	if (in->state == INPUT_STAGED && in->channel == channel) {
		*arrival = in->arrival;
		result = in->result;
	} else if (!in->may_pull || in->state != INPUT_NONE) {
		return LINK_AGAIN;
	} else {
		result = carrier_of(lane)->ops->receive(carrier_of(lane), arrival);
		if (result != LINK_DONE || arrival->segment.channel != channel->id ||
		    UNLIKELY(arrival->segment.flags & (SEGMENT_NOTICE | SEGMENT_COPIED))) {
			lane_stage(lane, arrival, result);
			return LINK_AGAIN;
		}
	}

	bool is_whole = LIKELY(arrival->payload) || !arrival->segment.length;

	in->state = is_whole ? INPUT_NONE : INPUT_PLACING;
	in->channel = is_whole ? NULL : channel;
	in->payload_left = arrival->segment.length;
	if (LIKELY(is_whole || !link->is_unreliable))
		return result;
	/* It is no notice, as it should be. The guest would not hear if the rest were lost. */
	lane_drop_input(lane);
	lane->host.source.unfinished = true;
	return LINK_AGAIN;
}

/* The kernel found the memory missing, which harms the carrier too. Replaying would do so again. */
COLD static void note_fault(struct channel *channel)
{
	const struct link *carrier = carrier_of(channel->lane);

	if (!carrier || carrier->failure->status != ROI_BAD_ADDRESS || channel->lane->has_faulted)
		return;
	channel->lane->has_faulted = true;
	channel_set_state(channel, CHANNEL_ENDED);
	channel->end = END_BY_FAULT;
	channel->link.guest->unfinished = true;
}

static enum link_result channel_place(struct link *link, const struct iovec *iov, int count,
				      size_t *placed)
{
	struct channel *channel = channel_of(link);
	struct lane_input *in = &channel->lane->in;
	struct link *carrier = carrier_of(channel->lane);

	*placed = 0;
	if (UNLIKELY(in->channel != channel || channel->state == CHANNEL_ENDED ||
		     channel->is_interrupted))
		return give_news(channel, NULL);

	enum link_result result = carrier->ops->place(carrier, iov, count, placed);

	in->payload_left -= (uint32_t)*placed;
	if (UNLIKELY(result == LINK_BROKEN)) {
		in->has_broken = channel->lane->host.source.unfinished = true;
		note_fault(channel);
		return LINK_AGAIN;
	}
	if (result != LINK_AGAIN && !in->payload_left) {
		in->state = INPUT_NONE;
		in->channel = NULL;
	}
	return result;
}

/* Output. */

static void channel_establish(struct link *link)
{
	struct channel *channel = channel_of(link);

	if (!link->guest)
		lane_lock(channel->lane);
	opening_establish(channel);
	if (link->guest)
		lane_settle(channel->lane);
	else
		lane_unlock(channel->lane);
}

static enum link_result put(struct channel *channel, struct segment *segment, const struct iovec *iov,
			    int count, unsigned flags)
{
	if (LIKELY(lane_put(channel->lane, segment, iov, count, flags))) {
		channel->link.next_line = carrier_of(channel->lane)->next_line;
		return LINK_DONE;
	}
	note_fault(channel);
	return LINK_AGAIN;
}

/* The guest has lowered `max_payload` for these. */
static enum link_result put_copy(struct channel *channel, struct segment *segment,
				 const struct iovec *iov, int count)
{
	struct link *link = &channel->link;

	segment->flags |= SEGMENT_COPIED;

	enum link_result result = put(channel, segment, iov, count, LINK_SEND_COPY);

	segment->flags &= (uint8_t)~SEGMENT_COPIED;
	if (result == LINK_DONE && !(link->copied_bytes -= MIN(link->copied_bytes, segment->length)))
		link->max_payload = carrier_of(channel->lane)->max_payload;
	return result;
}

NEVER_INLINE enum link_result send_slowly(struct channel *channel, struct segment *segment,
					  const struct iovec *iov, int count, unsigned flags)
{
	struct link *link = &channel->link;
	struct lane *lane = channel->lane;

	if (channel->state == CHANNEL_ENDED)
		return LINK_BROKEN;
	if (flags & LINK_SEND_FORCE) {
		outbox_add(lane, segment, iov);
		return LINK_DONE;
	}
	opening_establish(channel);
	if (link->awaits_peer)
		return LINK_AGAIN;
	if (link->is_unreliable && !link->in_memory) {
		if (lane->outbox.size >= OUTBOX_WINDOW)
			return LINK_AGAIN;
		outbox_add(lane, segment, iov);
		return LINK_DONE;
	}
	if (!outbox_pump(lane, 0))
		return LINK_AGAIN;
	return link->copied_bytes ? put_copy(channel, segment, iov, count)
				  : put(channel, segment, iov, count, flags);
}

static enum link_result channel_send(struct link *link, struct segment *segment,
				     const struct iovec *iov, int count, unsigned flags)
{
	struct channel *channel = channel_of(link);

	segment->channel = channel->id;
	if (UNLIKELY(channel->state != CHANNEL_OPEN || flags || link->awaits_peer ||
		     link->is_unreliable || link->copied_bytes || channel->lane->outbox.unsent))
		return send_slowly(channel, segment, iov, count, flags);
	return put(channel, segment, iov, count, 0);
}

/* What the carrier has not taken is the lane's to send. In a poll, one flush serves all channels. */
static enum link_result channel_flush(struct link *link)
{
	struct lane *lane = channel_of(link)->lane;

	if (LIKELY(link->guest) && !lane->is_polling && lane->is_unflushed)
		lane_flush_soon(lane);
	return LINK_DONE;
}

/* The rest. A channel has no descriptor, and its lane looks after its health. */

static bool channel_set_waiting(struct link *link, bool waiting)
{
	(void)link, (void)waiting;
	return false;
}

static void channel_on_event(struct link *link, uint32_t events, uint64_t now)
{
	(void)link, (void)events, (void)now;
}

static enum link_result channel_finish(struct link *link)
{
	(void)link;
	return LINK_DONE;
}

static void channel_destroy(struct link *link)
{
	struct channel *channel = channel_of(link);
	struct lane *lane = channel->lane;

	if (lane && !link->guest)
		lane_lock(lane);
	if (lane)
		lane_dismiss(channel, CLOSE_ENDED, &(struct iovec){0});
	if (lane && link->guest)
		lane_settle(lane);
	else if (lane)
		lane_unlock(lane);
	channel_watch(channel, NULL);
	opening_free(channel);
	if (lane)
		actor_unref(&lane->host.source.actor);
	free((char *)link->peer_identity);
	free(channel);
}

static void channel_steer(struct link *link, const struct link_steering *steering)
{
	struct lane *lane = channel_of(link)->lane;

	if (steering->peer.any.sa_family) {
		lane->alternate.local = steering->local;
		lane->alternate.peer = steering->peer;
	}
	if (!steering->leave_because || lane->state != LANE_UP)
		return;
	lane->alternate.leave_because = steering->leave_because;
	lane->in.has_broken = lane->host.source.unfinished = true;
}

static void channel_grant(struct link *link, const struct link_grant *grant)
{
	struct channel *channel = channel_of(link);
	struct link *carrier = carrier_of(channel->lane);
	struct link_grant own = *grant;

	own.channel = channel->id;
	if (channel->state == CHANNEL_OPEN)
		carrier->ops->grant(carrier, &own);
}

/* A lane in memory keeps its carrier for as long as it has guests. */
static void channel_revoke(struct link *link, uint32_t stag)
{
	struct link *carrier = carrier_of(channel_of(link)->lane);

	carrier->ops->revoke(carrier, stag);
}

static bool channel_copy_direct(struct link *link, uint32_t unused, bool write, uint32_t stag,
				uint64_t offset, const struct iovec *iov, int count)
{
	struct channel *channel = channel_of(link);
	struct link *carrier = carrier_of(channel->lane);

	(void)unused;
	return channel->state == CHANNEL_OPEN &&
	       carrier->ops->copy_direct(carrier, channel->id, write, stag, offset, iov, count);
}

#define CHANNEL_OPS                                                                                 \
	.handshake = opening_step, .answer = opening_answer, .receive = channel_receive,            \
	.place = channel_place, .send = channel_send, .flush = channel_flush,                       \
	.set_waiting = channel_set_waiting, .on_event = channel_on_event, .finish = channel_finish, \
	.destroy = channel_destroy, .establish = channel_establish, .steer = channel_steer

static const struct link_ops tcp_ops = {.name = "tcp", CHANNEL_OPS};
static const struct link_ops ring_ops = {.name = "shm", CHANNEL_OPS};
static const struct link_ops direct_ops = {.name = "shm",
					   CHANNEL_OPS,
					   .grant = channel_grant,
					   .revoke = channel_revoke,
					   .copy_direct = channel_copy_direct};

void channel_fit_lane(struct channel *channel)
{
	struct lane *lane = channel->lane;
	const struct link *carrier = carrier_of(lane);
	struct link *link = &channel->link;

	link->host = &lane->host.source;
	link->in_memory = lane->is_in_memory;
	link->max_copied = carrier ? carrier->max_copied : WIDE_MAX_COPIED;
	link->max_payload = carrier ? carrier->max_payload : WIDE_MAX_COPIED;
	if (lane->is_in_memory)
		link->ops = carrier && carrier->ops->grant ? &direct_ops : &ring_ops;
	if (lane->has_moved) {
		link->local = lane->local;
		link->peer = lane->peer;
	}
}

struct channel *channel_create(void)
{
	struct channel *channel = calloc(1, sizeof *channel);

	if (!channel)
		return NULL;
	channel->link.ops = &tcp_ops;
	channel->link.fd = -1;
	channel->link.extended = true;
	return channel;
}
