/* Answering a call for a lane: the first of a trunk, another, or one that resumes. */
#include "base/settings.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/trunk/search.h"
#include "drivers/soft/trunk/trunks.h"

#include <string.h>

static void turn_away(struct link *carrier, struct lane_terms answer)
{
	carrier->ops->answer(carrier, &(struct link_offer){.lane = answer}, false);
	linger(carrier);
}

/* With the lane's lock held, so that its count of notices stands. A new socket always has room for the
 * answer. */
static void welcome(struct lane *lane, struct link *carrier, struct lane_terms answer)
{
	const struct lane_terms call = carrier->peer_offer->lane;

	lane_lose(lane, LOSS_RESET, "the peer has called again");
	answer.word = LANE_WELCOME;
	answer.received = lane->outbox.received;
	carrier->ops->answer(carrier, &(struct link_offer){.lane = answer}, true);
	if (carrier->ops->handshake(&carrier) == LINK_STEP_READY) {
		lane->epoch = call.epoch;
		lane_adopt(lane, carrier, call.received);
		actor_kick(&lane->keeper);
		return;
	}
	if (carrier->failure->status == ROI_NOT_SUPPORTED)
		log_warn("%s", carrier->failure->cause);
	if (lane->state == LANE_JOINING)
		lane_end(lane, ROI_CONNECTION_LOST, carrier->failure->cause);
	linger(carrier);
}

static void welcome_new_lane(struct trunk *trunk, struct link *carrier, struct lane_terms answer)
{
	struct lane *lane = trunk_add_lane(trunk, &carrier->peer_offer->lane, NULL);

	if (!lane) {
		turn_away(carrier, (struct lane_terms){.word = LANE_FULL});
		trunk_drop_if_bare(trunk);
		return;
	}
	lane_lock(lane);
	welcome(lane, carrier, answer);
	lane_unlock(lane);
}

static void take_first(struct link *carrier, roi_zone zone, uint64_t door)
{
	const struct lane_terms *call = &carrier->peer_offer->lane;
	struct trunk *trunk =
		call->word == LANE_FIRST ? trunk_twin_by_token(carrier, zone, call->token) : NULL;

	if (trunk) {
		turn_away(carrier, trunk_describe_to_twin(trunk, door));
		return;
	}

	/* The listener that was called may close, and another host can reach this one already. */
	bool is_from_afar = !address_is_loopback(&carrier->peer) &&
			    !address_same_host(&carrier->local, &carrier->peer);
	struct lane_terms answer = trunk_propose(LANE_WELCOME, zone, is_from_afar);

	answer.door = door;
	if ((trunk = trunk_create(carrier, zone, &answer, false)))
		welcome_new_lane(trunk, carrier, answer);
	else
		turn_away(carrier, (struct lane_terms){.word = LANE_FULL});
}

static enum lane_word take_strand(struct lane *lane, struct link *strand, struct lane_terms answer)
{
	uint32_t number = strand->peer_offer->lane.received;

	if (lane->state != LANE_UP || strand->peer_offer->lane.epoch != lane->epoch)
		return LANE_NOTED;
	if (!number || number >= settings()->lanes)
		return LANE_FULL;
	answer.word = LANE_WELCOME;
	strand->ops->answer(strand, &(struct link_offer){.lane = answer}, true);
	if (strand->ops->handshake(&strand) == LINK_STEP_READY)
		striping_add(lane, number, strand);
	else
		linger(strand);
	return 0;
}

/* With the lane's lock held. Gives the word with which to turn the call away, or 0. */
static enum lane_word take_for_lane(struct lane *lane, struct link *carrier, struct lane_terms answer)
{
	const struct lane_terms *call = &carrier->peer_offer->lane;

	if (lane->state == LANE_ENDED || lane->is_in_memory ||
	    lane->is_maker != (call->word == LANE_POKE))
		return LANE_UNKNOWN;
	if (call->word == LANE_POKE) {
		search_take_poke(lane, carrier);
		return LANE_NOTED;
	}
	if (call->word == LANE_STRAND)
		return take_strand(lane, carrier, answer);
	if (call->word != LANE_RESUME)
		return LANE_UNKNOWN;
	if ((int32_t)(call->epoch - lane->epoch) <= 0)
		return LANE_NOTED;
	welcome(lane, carrier, answer);
	return 0;
}

void trunk_take_call(struct link *carrier, roi_zone zone, uint64_t door)
{
	const struct lane_terms *call = &carrier->peer_offer->lane;

	carrier->owner = NULL;
	if (call->word <= LANE_FRESH) {
		take_first(carrier, zone, door);
		return;
	}

	struct trunk *trunk = trunk_named(call->name);
	struct lane_terms answer = {.word = LANE_UNKNOWN};

	if (!trunk || trunk->zone != zone || !trunk_is_proven(trunk, carrier)) {
		log_info("turned away a call from %s for a trunk that it does not have",
			 address_text(&carrier->peer).text);
		turn_away(carrier, answer);
		return;
	}

	struct lane *lane = trunk_find_lane(trunk, call->lane);

	memcpy(answer.proof, trunk->own.proof, PROOF_SIZE);
	if (!lane && call->word == LANE_ADD && (call->lane & 1) == trunk->is_maker) {
		welcome_new_lane(trunk, carrier, answer);
		return;
	}
	if (lane) {
		lane_lock(lane);
		answer.word = (uint8_t)take_for_lane(lane, carrier, answer);
		lane_unlock(lane);
	}
	if (answer.word)
		turn_away(carrier, answer);
}
