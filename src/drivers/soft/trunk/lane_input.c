/* A lane's input: each segment goes to its channel's guest, or is the lane's own business. */
#include "base/buffer.h"
#include "drivers/soft/trunk/opening.h"

/* One poll's share, in visits and in the engine's count of segments. */
enum { VISITS = 256, SEGMENTS = 256 };

static bool is_control(const struct segment *segment, enum control_message control)
{
	return !(segment->flags & SEGMENT_TAGGED) && segment->queue == QUEUE_CONTROL &&
	       segment->control == control;
}

static void take_count(struct lane *lane, uint32_t count)
{
	if (!outbox_confirm(&lane->outbox, count))
		lane_condemn(lane, ROI_PROTOCOL_ERROR, "the peer counted a notice that was not sent");
	lane->host.source.unfinished |= !list_is_empty(&lane->host.blocked);
}

/* False if its guest is to hear of it. */
static bool take_established(struct channel *channel)
{
	if (!channel->link.awaits_peer || channel->state != CHANNEL_OPEN)
		return true;
	channel->link.awaits_peer = false;
	if (channel->link.guest) {
		channel->link.guest->unfinished = true;
		return false;
	}
	channel->has_news = true;
	channel_alert(channel);
	return true;
}

/* False if it is for the channel's guest as well. */
static bool take_notice(struct lane *lane, const struct arrival *arrival)
{
	const struct segment *segment = &arrival->segment;
	struct channel *channel = lane_find(lane, segment->channel);

	outbox_note_received(&lane->outbox, segment->length);
	lane->is_unflushed |= lane->outbox.owes_count;
	progress_note_traffic(&lane->host.source);
	if (is_control(segment, CONTROL_OPEN))
		opening_take_open(lane, arrival);
	else if (is_control(segment, CONTROL_CLOSE))
		lane_take_close(lane, arrival);
	else if (!channel || channel == &closing)
		return true;
	else if (is_control(segment, CONTROL_ACCEPT))
		opening_take_accept(channel, arrival);
	else
		return is_control(segment, CONTROL_ESTABLISHED) && take_established(channel);
	return true;
}

/* A connection with no queue pair carries nothing, so whatever comes means that it has ended. */
static void take_for_nobody(struct channel *channel, const struct segment *segment)
{
	if (!is_control(segment, CONTROL_RESUME) && !is_control(segment, CONTROL_ACK))
		channel_end(channel, END_BY_GOODBYE);
}

bool lane_stage(struct lane *lane, const struct arrival *arrival, enum link_result result)
{
	struct lane_input *in = &lane->in;

	if (result == LINK_AGAIN || result == LINK_BROKEN) {
		in->has_broken |= result == LINK_BROKEN;
		return false;
	}
	if (arrival != &in->arrival)
		in->arrival = *arrival;
	in->state = INPUT_STAGED;
	in->result = result;
	in->channel = NULL;
	return true;
}

/* For all but a guest's ordinary segments. It gives the channel whose guest is to have it, or NULL. */
COLD static struct channel *route_slowly(struct lane *lane)
{
	struct segment *segment = &lane->in.arrival.segment;
	bool is_notice = segment->flags & SEGMENT_NOTICE;

	segment->flags &= (uint8_t) ~(SEGMENT_NOTICE | SEGMENT_COPIED);
	if (lane->in.result == LINK_CORRUPT && (is_notice || !segment->channel)) {
		lane_lose(lane, LOSS_RESET, "a notice's CRC is wrong");
		return NULL;
	}
	if (is_notice && take_notice(lane, &lane->in.arrival))
		return NULL;
	if (!segment->channel && is_control(segment, CONTROL_ACK))
		take_count(lane, segment->ack);
	if (!segment->channel &&
	    (is_control(segment, CONTROL_WIDTH) || is_control(segment, CONTROL_RETIRE)))
		striping_take_word(lane, segment);

	struct channel *channel = lane_find(lane, segment->channel);

	if (!channel || channel == &closing || channel->state == CHANNEL_ENDED)
		return NULL;
	if (channel->link.guest)
		return channel;
	take_for_nobody(channel, segment);
	return NULL;
}

static inline void route(struct lane *lane)
{
	struct lane_input *in = &lane->in;
	const struct segment *segment = &in->arrival.segment;
	struct channel *channel = lane_find(lane, segment->channel);

	if (UNLIKELY((segment->flags & (SEGMENT_NOTICE | SEGMENT_COPIED)) || !channel ||
		     channel->state != CHANNEL_OPEN || !channel->link.guest))
		channel = route_slowly(lane);
	in->channel = channel;
	if (UNLIKELY(!channel) && in->state == INPUT_STAGED)
		lane_drop_input(lane);
}

void lane_drop_input(struct lane *lane)
{
	struct lane_input *in = &lane->in;

	in->channel = NULL;
	if (in->state != INPUT_STAGED)
		return;
	in->payload_left = in->arrival.segment.length;
	in->state = in->arrival.payload || !in->payload_left ? INPUT_NONE : INPUT_PLACING;
}

/* The rest of a payload whose channel has gone. False if it must wait for more. */
COLD static bool discard_payload(struct lane *lane)
{
	struct lane_input *in = &lane->in;
	struct link *carrier = carrier_of(lane);
	uint8_t spare[256], *borrowed = buffer_borrow();
	enum link_result result;

	do {
		size_t room = borrowed ? BUFFER_SIZE : sizeof spare, placed = 0;
		struct iovec scratch = {borrowed ? borrowed : spare, MIN(room, in->payload_left)};

		result = carrier->ops->place(carrier, &scratch, 1, &placed);
		in->payload_left -= (uint32_t)placed;
	} while (result == LINK_DONE && in->payload_left);
	buffer_return(borrowed);
	in->has_broken |= result == LINK_BROKEN;
	if (result == LINK_AGAIN || result == LINK_BROKEN)
		return false;
	in->state = INPUT_NONE;
	return true;
}

static inline bool pull(struct lane *lane)
{
	struct link *carrier = carrier_of(lane);

	return lane_stage(lane, &lane->in.arrival, carrier->ops->receive(carrier, &lane->in.arrival));
}

/* Nothing stays staged afterwards, so the carrier can be replaced between polls. */
NEVER_INLINE void take_segments(struct lane *lane)
{
	struct progress_source *source = &lane->host.source;
	struct lane_input *in = &lane->in;
	unsigned segments = source->segments;

	in->is_untried = false;
	for (unsigned visits = 1;; visits++) {
		bool goes_on = visits < VISITS && source->segments - segments < SEGMENTS;

		source->unfinished |= !goes_on;
		if (in->state == INPUT_STAGED && !in->channel)
			route(lane);
		if (in->channel) {
			struct progress_source *guest = in->channel->link.guest;

			in->may_pull = goes_on;
			guest_visit(guest, false);
			in->may_pull = false;
			/* One that has left stopped early, and no descriptor shows what is buffered. */
			if (in->state != INPUT_STAGED && progress_is_guest(guest))
				return;
		} else if (!source->link || in->has_broken ||
			   (in->state == INPUT_PLACING && !discard_payload(lane)) || !goes_on ||
			   !pull(lane)) {
			return;
		}
	}
}

void lane_take_input(struct lane *lane)
{
	if (lane->in.state != INPUT_NONE || pull(lane))
		take_segments(lane);
	else
		lane->host.source.was_quiet = true;
}
