#include "drivers/soft/trunk/striping.h"

#include "base/settings.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/trunk/call.h"
#include "drivers/soft/trunk/trunks.h"

#include <stdlib.h>
#include <string.h>

#define CALL_TIME (2 * SECOND)

struct strand_calls {
	struct lane *lane;
	uint32_t epoch;
	uint64_t deadline;
	struct call *calls[MAX_STRANDS];
};

static uint64_t first_strands(unsigned count)
{
	return count >= MAX_STRANDS ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

static uint64_t present(const struct lane *lane)
{
	return is_stripe(carrier_of(lane)) ? stripe_strands(carrier_of(lane)) : 1;
}

/* It concerns this carrier alone, so it is no notice. */
static void say(struct lane *lane, enum control_message word)
{
	struct segment segment = control_segment(0, word);

	lane->striping.told = segment.msn = lane->striping.width.wanted;
	segment.immediate = present(lane);
	lane_put(lane, &segment, &(struct iovec){0}, 0, LINK_SEND_FORCE);
}

static void close_strands(struct lane *lane)
{
	for (struct link *strand;
	     is_stripe(carrier_of(lane)) && (strand = stripe_remove(carrier_of(lane)));)
		linger(strand);
}

/* Brings the strands into line with what the two ends want. */
static void settle(struct lane *lane)
{
	struct striping *striping = &lane->striping;
	unsigned own = MAX(striping->width.wanted, 1U), most = MAX(own, striping->peers);

	if (lane->is_maker && !striping->is_retiring && most == 1 && present(lane) != 1) {
		striping->is_retiring = true;
		say(lane, CONTROL_RETIRE);
	}
	if (lane->is_maker)
		striping->announced = striping->is_retiring ? 0 : present(lane);
	if (is_stripe(carrier_of(lane)))
		stripe_use(carrier_of(lane), striping->announced & first_strands(own));
	striping->width.has_strands = !(first_strands(own) & ~(striping->announced | 1));
	if (striping->told != striping->width.wanted)
		say(lane, CONTROL_WIDTH);
}

static void ask_for_calls(struct lane *lane)
{
	lane->striping.wants_calls = lane->is_maker;
	if (lane->is_maker)
		actor_kick(&lane->keeper);
}

static void review(struct lane *lane, uint64_t now, bool is_backlogged)
{
	struct width *width = &lane->striping.width;
	unsigned before = width->wanted;

	width_review(width, now, lane->bytes, is_backlogged, settings()->lanes);
	if (width->wanted == before)
		return;
	log_info("the connection with %s %s %u of its strands", address_text(&lane->peer).text,
		 width->phase == WIDTH_ON_TRIAL ? "tries" : "keeps", MAX(width->wanted, 1U));
	if (width->wanted > before)
		ask_for_calls(lane);
	settle(lane);
	/* For the word that says so. */
	lane->host.source.unfinished = true;
	actor_wake_by(&lane->host.source.actor, width_deadline(width));
}

/* Multipath has ways of its own. */
void striping_note_backlog(struct lane *lane)
{
	carrier_of(lane)->was_backlogged = false;
	if (settings()->multipath)
		return;
	review(lane, clock_now(), true);
}

uint64_t striping_on_timer(struct lane *lane, uint64_t now)
{
	if (lane->state != LANE_UP)
		return 0;
	if (has_passed(width_deadline(&lane->striping.width), now)) {
		review(lane, now, false);
	}
	return width_deadline(&lane->striping.width);
}

/* Whoever hears CONTROL_RETIRE has read all that the other put on the strands. */
void striping_take_word(struct lane *lane, const struct segment *segment)
{
	struct striping *striping = &lane->striping;
	unsigned before = striping->peers;

	if (lane->is_in_memory)
		return;
	/* The answer goes even if there is no room, so a peer must not be able to ask for ever. */
	if (segment->control == CONTROL_RETIRE && !lane->is_maker && !striping->unretired--) {
		lane_condemn(lane, ROI_PROTOCOL_ERROR, "the peer retired strands that it never had");
		return;
	}
	striping->peers = MIN(segment->msn, settings()->lanes);
	if (!lane->is_maker)
		striping->announced = segment->control == CONTROL_RETIRE ? 0 : segment->immediate;
	if (segment->control == CONTROL_RETIRE && (striping->is_retiring || !lane->is_maker)) {
		striping->is_retiring = false;
		close_strands(lane);
		if (!lane->is_maker)
			say(lane, CONTROL_RETIRE);
		ask_for_calls(lane);
	} else if (striping->peers > before) {
		ask_for_calls(lane);
	}
	settle(lane);
}

void striping_add(struct lane *lane, unsigned number, struct link *strand)
{
	struct progress_source *source = &lane->host.source;
	struct link *stripe = !source->link || lane->striping.is_retiring ? NULL
			      : is_stripe(source->link)			  ? source->link
									  : stripe_wrap(source->link);

	lane->striping.unretired++;
	if (!stripe) {
		strand->ops->destroy(strand);
		return;
	}
	source->link = stripe;
	stripe_add(stripe, number, strand);
	if (lane->is_maker)
		say(lane, CONTROL_WIDTH);
	settle(lane);
	source->unfinished = true;
}

/* The maker's calls. */

void striping_stop_calling(struct lane *lane)
{
	for (size_t i = 0; lane->strand_calls && i < MAX_STRANDS; i++)
		call_cancel(lane->strand_calls->calls[i]);
	free(lane->strand_calls);
	lane->strand_calls = NULL;
}

static void on_outcome(void *context, struct call *call, struct link *link, bool is_ready)
{
	struct strand_calls *calls = context;
	struct lane *lane = calls->lane;
	unsigned number = 0;

	while (calls->calls[number] != call)
		number++;
	calls->calls[number] = NULL;
	if (!is_ready) {
		log_info("the connection with %s gets no further strand: %s",
			 address_text(&link->peer).text, link->failure->cause);
		return;
	}
	lane_lock(lane);
	if (link->is_carrier && trunk_is_proven(lane->trunk, link) && calls->epoch == lane->epoch)
		striping_add(lane, number, link);
	else
		link->ops->destroy(link);
	lane_unlock(lane);
}

/* `peer` is where the carrier leads, and so its port took a call once. If the listener has gone, the
 * next trial uses the port that the peer keeps. */
static void call_strand(struct strand_calls *calls, unsigned number, union address local,
			union address peer)
{
	const struct lane *lane = calls->lane;
	struct link_offer offer = lane_offer(lane, LANE_STRAND);

	offer.lane.received = number;
	address_set_port(&local, 0);
	if (lane->trunk->peers.port && lane->strand_rounds % 2 == 0)
		address_set_port(&peer, lane->trunk->peers.port);

	struct link_place place = lane_place(lane, &local, &peer);

	call_start(&place, &peer, &offer, 0, on_outcome, calls, &calls->calls[number]);
}

void striping_call(struct lane *lane)
{
	struct striping *striping = &lane->striping;
	uint64_t now = clock_now(), missing = 0;

	if (lane->strand_calls &&
	    (lane->strand_calls->epoch != lane->epoch || now >= lane->strand_calls->deadline))
		striping_stop_calling(lane);
	lane_lock(lane);
	if (lane->state == LANE_UP && striping->wants_calls && !striping->is_retiring)
		missing = first_strands(MAX(striping->width.wanted, striping->peers)) & ~present(lane);
	striping->wants_calls = false;

	union address local = lane->local, peer = lane->peer;

	lane_unlock(lane);
	if (missing && !lane->strand_calls &&
	    (lane->strand_calls = calloc(1, sizeof *lane->strand_calls))) {
		*lane->strand_calls = (struct strand_calls){
			.lane = lane, .epoch = lane->epoch, .deadline = now + CALL_TIME};
		lane->strand_rounds++;
	}
	if (!lane->strand_calls)
		return;
	for (unsigned number = 1; number < MAX_STRANDS; number++)
		if ((missing >> number & 1) && !lane->strand_calls->calls[number])
			call_strand(lane->strand_calls, number, local, peer);
	actor_wake_by(&lane->keeper, lane->strand_calls->deadline);
}
