/* A lane losing its carrier, getting another, and ending. search.c finds the other. */
#include "base/settings.h"
#include "base/stack.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/trunk/lane.h"

/* With failover, a path whose host has been silent this long is left. */
#define BLACK_HOLE_TIME (600 * MILLISECOND)
/* A lane with no channel is kept this long, for a program that connects again and again. */
#define IDLE_TIME (5 * SECOND)

/* Up to this many channels hear of a silence as often as it is measured. */
enum { FEW_CHANNELS = 1024 };

/* By a reset, since the peer takes an orderly close for the end of the process. */
static void abort_carrier(struct link *carrier)
{
	if (!carrier)
		return;
	carrier->failure->status = ROI_CONNECTION_LOST;
	carrier->ops->destroy(carrier);
}

void lane_let_go(struct lane *lane)
{
	abort_carrier(lane->left);
	lane->left = NULL;
}

static struct link *detach(struct lane *lane)
{
	struct link *carrier = carrier_of(lane) ? progress_detach(&lane->host.source) : NULL;

	lane->in = (struct lane_input){.has_broken = lane->failure.status};
	lane->striping = (struct striping){0};
	lane->is_unflushed = false;
	lane->is_full = true;
	if (carrier)
		carrier->owner = NULL;
	return carrier;
}

static void interrupt(struct channel *channel)
{
	if (!channel->link.guest || channel->link.is_unreliable)
		return;
	channel->is_interrupted = true;
	channel_alert(channel);
}

void lane_lose(struct lane *lane, enum lane_loss loss, const char *why)
{
	if (lane->state != LANE_UP)
		return;
	log_info("the connection with %s has lost its path: %s", address_text(&lane->peer).text, why);
	stack_format(lane->failure.cause, sizeof lane->failure.cause, "%s", why);
	lane->loss = loss;
	lane->was_closed = carrier_of(lane)->was_closed;
	lane->lost_at = clock_now();
	lane->silent_at_loss = carrier_of(lane)->silence;
	lane_set_state(lane, LANE_LOST);
	if (loss == LOSS_LEFT)
		lane->left = detach(lane);
	else
		abort_carrier(detach(lane));
	lane_each_channel(lane, interrupt);
	actor_kick(&lane->keeper);
	actor_kick(&lane->host.source.actor);
}

static void end_with_lane(struct channel *channel)
{
	channel_end(channel, END_WITH_LANE);
}

/* Guests go first, since they withdraw their grants from the carrier. */
static struct link *end(struct lane *lane, roi_status status, const char *cause)
{
	if (cause != lane->failure.cause)
		stack_format(lane->failure.cause, sizeof lane->failure.cause, "%s", cause);
	lane->failure.status = status;
	lane_set_state(lane, LANE_ENDED);
	lane_each_channel(lane, end_with_lane);
	outbox_clear(&lane->outbox);
	lane_let_go(lane);
	actor_kick(&lane->keeper);
	return detach(lane);
}

void lane_end(struct lane *lane, roi_status status, const char *cause)
{
	if (lane->state == LANE_ENDED)
		return;
	LOG_AT(status == ROI_PROTOCOL_ERROR ? LOG_LEVEL_WARN
	       : lane->channels		    ? LOG_LEVEL_INFO
					    : LOG_LEVEL_DEBUG,
	       "the connection with %s has ended: %s", address_text(&lane->peer).text, cause);
	abort_carrier(end(lane, status, cause));
}

void lane_condemn(struct lane *lane, roi_status status, const char *cause)
{
	if (lane->failure.status || lane->state == LANE_ENDED)
		return;
	lane->failure.status = status;
	stack_format(lane->failure.cause, sizeof lane->failure.cause, "%s", cause);
	lane->in.has_broken = lane->host.source.unfinished = true;
}

void lane_close(struct lane *lane)
{
	struct segment goodbye = control_segment(0, CONTROL_CLOSE);

	if (lane->state == LANE_ENDED)
		return;
	outbox_add(lane, &goodbye, NULL);
	outbox_pump(lane, LINK_SEND_FORCE);

	struct link *carrier = end(lane, ROI_OK, "it was idle");

	if (carrier)
		linger(carrier);
}

/* A close in good order is the end of the peer's process, which the kernel does for it. With failover
 * it is checked, since it may be a proxy's. So is one of a call that its maker may have given up just
 * as it was answered. */
void lane_take_failure(struct lane *lane)
{
	const struct link *carrier = carrier_of(lane);

	if (!carrier)
		return;

	const struct link_failure failure = *carrier->failure;
	bool is_damage = failure.term == TERM_MPA_CRC;

	if (carrier->in_memory || (failure.term != TERM_NONE && !is_damage) ||
	    (carrier->was_closed && !lane->peer_paths.port && !lane->in.is_untried))
		lane_end(lane, carrier->was_closed ? ROI_OK : failure.status, failure.cause);
	else
		lane_lose(lane, carrier->outwaited ? LOSS_SILENCE : LOSS_RESET, failure.cause);
}

static void note_new_path(struct channel *channel)
{
	struct link *link = &channel->link;

	if (!link->guest)
		return;
	link->local = channel->lane->local;
	link->peer = channel->lane->peer;
	link->silence = 0;
	carrier_of(channel->lane)->silence_limit_ms =
		MAX(carrier_of(channel->lane)->silence_limit_ms, link->silence_limit_ms);
	if (link->has_failover) {
		link->migrations++;
		actor_kick(&link->guest->actor);
	}
}

static void log_new_path(const struct lane *lane, const struct link *carrier)
{
	bool is_unasked = !address_same_host(&carrier->peer, &lane->peer) &&
			  !address_same_host(&carrier->peer, &lane->alternate.peer);

	LOG_AT(is_unasked ? LOG_LEVEL_WARN : LOG_LEVEL_INFO,
	       "the connection with %s goes on with %s after %.1f ms", address_text(&lane->peer).text,
	       address_text(&carrier->peer).text, (double)(clock_now() - lane->lost_at) / MILLISECOND);
}

void lane_adopt(struct lane *lane, struct link *carrier, uint32_t received)
{
	lane_lose(lane, LOSS_RESET, "the peer has called again");
	if (!outbox_confirm(&lane->outbox, received))
		lane_end(lane, ROI_PROTOCOL_ERROR, "the peer counted a notice that was not sent");
	if (lane->state == LANE_ENDED) {
		abort_carrier(carrier);
		return;
	}
	if (lane->state == LANE_LOST) {
		log_new_path(lane, carrier);
		lane->has_moved = true;
		lane->in.is_untried = !lane->is_maker;
	}
	lane_let_go(lane);
	outbox_rewind(&lane->outbox);
	lane->local = carrier->local;
	lane->peer = carrier->peer;
	lane->is_in_memory = carrier->in_memory;
	lane->is_full = false;
	lane->is_unflushed = true;
	lane->told_silence = 0;
	lane->has_faulted = false;
	lane_set_state(lane, LANE_UP);
	progress_attach(&lane->host.source, carrier);
	lane_each_channel(lane, note_new_path);
}

uint64_t lane_silence(const struct lane *lane, uint64_t now)
{
	if (lane->state == LANE_LOST)
		return lane->silent_at_loss + (MAX(now, lane->lost_at) - lane->lost_at);
	return carrier_of(lane) ? carrier_of(lane)->silence : 0;
}

static void tell_silence(struct channel *channel)
{
	if (channel->link.guest) {
		channel->link.silence = channel->lane->told_silence;
		actor_kick(&channel->link.guest->actor);
	} else {
		channel_alert(channel);
	}
}

/* Returns when to look again, if the carrier's own checks will not see to that. */
static uint64_t watch_silence(struct lane *lane, uint64_t now)
{
	uint64_t period = lane->channels <= FEW_CHANNELS ? SHORTEST_SILENCE : HEALTH_CHECK_PERIOD;
	uint64_t silence = lane_silence(lane, now);

	if (silence >= BLACK_HOLE_TIME && lane->peer_paths.port)
		lane_lose(lane, LOSS_SILENCE, "its host has stopped answering");
	if (silence < SHORTEST_SILENCE / 2)
		silence = 0;
	if (silence != lane->told_silence && (!silence || now >= lane->told_at + period / 2)) {
		lane->told_silence = silence;
		lane->told_at = now;
		lane_each_channel(lane, tell_silence);
	}
	return lane->state == LANE_LOST ? MAX(lane->told_at + period, now + period / 2) : 0;
}

static uint64_t watch_idleness(struct lane *lane, uint64_t now)
{
	if (lane->channels)
		return 0;
	if (!lane->idle_at)
		lane->idle_at = now + (lane->flags & LANE_PRIVATE ? SHORTEST_SILENCE : IDLE_TIME);
	if (now < lane->idle_at)
		return lane->idle_at;
	lane_close(lane);
	return 0;
}

/* So that the peer does not keep a few notices for ever. */
static uint64_t watch_count(struct lane *lane, uint64_t now)
{
	if (!lane->outbox.untold || lane->is_in_memory)
		return lane->count_at = 0;
	if (!lane->count_at)
		lane->count_at = now + HEALTH_CHECK_PERIOD;
	if (now < lane->count_at)
		return lane->count_at;
	lane->outbox.owes_count = true;
	lane_flush(lane);
	return lane->count_at = 0;
}

uint64_t lane_on_timer(struct progress_source *source, uint64_t now)
{
	struct lane *lane = lane_of(source);

	if (lane->state == LANE_ENDED)
		return 0;

	uint64_t deadline = earlier_deadline(watch_silence(lane, now), watch_count(lane, now));

	deadline = earlier_deadline(deadline, striping_on_timer(lane, now));
	return earlier_deadline(deadline, watch_idleness(lane, now));
}
