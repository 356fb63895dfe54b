#include "drivers/soft/trunk/opening.h"

#include "base/stack.h"
#include "drivers/soft/trunk/channel.h"
#include "drivers/soft/trunk/first_call.h"
#include "drivers/soft/trunk/trunks.h"

#include <stdlib.h>
#include <string.h>

/* A listener with no room is asked again, as the kernel's connection manager does. */
#define FIRST_BUSY_PAUSE (2 * MILLISECOND)
#define LONGEST_BUSY_PAUSE (200 * MILLISECOND)

/* Lanes that may end under a channel before it is open, as when both ends find one idle. */
enum { MOST_TRIES = 4 };

/* Offers. */

static struct iovec encode_offer(uint8_t bytes[HELLO_MAX_SIZE], const struct link_offer *offer)
{
	uint8_t paths[PATHS_MAX_SIZE];
	struct hello hello = {.ird = offer->ird, .ord = offer->ord, .port = offer->port};

	offer_to_hello(offer, &hello);
	if (offer->private_length)
		hello.private_data = (struct hello_value){offer->private_data, offer->private_length};
	if (offer->paths.port)
		hello.paths = (struct hello_value){paths, paths_encode(paths, &offer->paths)};
	return (struct iovec){bytes, hello_encode(bytes, &hello)};
}

/* False, after condemning the lane, if it is malformed. */
static bool take_offer(struct lane *lane, struct link_offer *offer, const struct arrival *arrival)
{
	uint8_t bytes[HELLO_MAX_SIZE];
	size_t length = arrival->segment.length;
	struct hello hello;

	/* In memory the peer can still change it. */
	if (length > sizeof bytes ||
	    !hello_decode(memcpy(bytes, arrival->payload, length), length, &hello) ||
	    hello.private_data.length > sizeof offer->private_data) {
		lane_condemn(lane, ROI_PROTOCOL_ERROR, "the peer sent no valid hello for a channel");
		return false;
	}
	*offer = (struct link_offer){.ird = hello.ird,
				     .ord = hello.ord,
				     .has_depths = true,
				     .port = hello.port,
				     .private_length = (uint16_t)hello.private_data.length};
	offer_from_hello(offer, &hello);
	if (hello.private_data.length)
		memcpy(offer->private_data, hello.private_data.bytes, hello.private_data.length);
	paths_decode(hello.paths.bytes, hello.paths.length, &offer->paths);
	return true;
}

static void send_offer(struct channel *channel, enum control_message control)
{
	uint8_t bytes[HELLO_MAX_SIZE];
	struct iovec payload = encode_offer(bytes, &channel->opening->offer);
	struct segment segment = control_segment(channel->id, control);

	segment.length = (uint32_t)payload.iov_len;
	segment.immediate = control == CONTROL_OPEN ? channel->opening->door : 0;
	outbox_add(channel->lane, &segment, &payload);
}

static struct channel *create(void)
{
	struct channel *channel = channel_create();

	if (!channel || !(channel->opening = calloc(1, sizeof *channel->opening))) {
		free(channel);
		return NULL;
	}
	channel->opening->channel = channel;
	link_use_notes(&channel->link, &channel->opening->notes);
	return channel;
}

void opening_free(struct channel *channel)
{
	static struct link_failure no_failure = {.term = TERM_NONE};
	struct opening *opening = channel->opening;

	if (!opening)
		return;
	if (opening->call)
		first_call_leave(opening);
	if (opening->standard)
		opening->standard->ops->destroy(opening->standard);
	free(opening);
	channel->opening = NULL;
	channel->link.peer_offer = NULL;
	channel->link.failure = &no_failure;
}

static void take_addresses(struct channel *channel, const struct trunk *trunk)
{
	struct link *link = &channel->link;

	link->local = trunk->local;
	link->peer = trunk->peer;
	free((char *)link->peer_identity);
	link->peer_identity = *trunk->identity ? strdup(trunk->identity) : NULL;
}

/* Both ends. */

static void agree_on_failover(struct channel *channel)
{
	const struct paths *own = &channel->opening->offer.paths,
			   *peers = &channel->link.peer_offer->paths;
	struct lane *lane = channel->lane;

	if (!own->port || lane->is_in_memory)
		return;
	if (!peers->port) {
		log_warn("the connection with %s will not survive a lost path: the peer has not asked "
			 "for failover",
			 address_text(&channel->link.peer).text);
		return;
	}
	channel->link.has_failover = true;
	lane->own_paths = *own;
	lane->peer_paths = *peers;
}

static enum link_step become_ready(struct channel *channel)
{
	struct link *link = &channel->link;
	const struct link_offer *own = &channel->opening->offer;

	channel_watch(channel, NULL);
	channel_fit_lane(channel);
	agree_on_failover(channel);
	link->ird = MAX(own->ird, link->peer_offer->ord);
	link->ord = MIN(own->ord, link->peer_offer->ird);
	link->deadline = 0;
	return LINK_STEP_READY;
}

void opening_establish(struct channel *channel)
{
	struct segment established = control_segment(channel->id, CONTROL_ESTABLISHED);
	unsigned none = 0;

	if (channel->state != CHANNEL_AGREED)
		return;
	if (channel->opening->is_opener)
		outbox_add(channel->lane, &established, NULL);
	else
		send_offer(channel, CONTROL_ACCEPT);
	channel_set_state(channel, CHANNEL_OPEN);
	atomic_compare_exchange_strong(&channel->lane->affinity, &none, channel->link.affinity);
	opening_free(channel);
}

PRINTF_LIKE(3)
static enum link_step fail_to_open(struct channel *channel, roi_status status, const char *format, ...)
{
	channel->link.failure->status = status;
	FORMAT_INTO(channel->link.failure->cause, format);
	return LINK_STEP_FAILED;
}

/* The end that is asked. */

void opening_take_open(struct lane *lane, const struct arrival *arrival)
{
	uint32_t id = arrival->segment.channel;

	if ((id & 1) != lane->is_maker || id < 2 || id >> 1 >= MAX_CHANNELS || lane_find(lane, id)) {
		lane_condemn(lane, ROI_PROTOCOL_ERROR,
			     "the peer opened a channel by a number that it cannot use");
		return;
	}
	if (lane->outbox.size > OUTBOX_LIMIT) {
		lane_condemn(lane, ROI_PROTOCOL_ERROR,
			     "the peer opens channels and does not take the answers");
		return;
	}

	struct channel *channel = create();

	if (!channel || !take_offer(lane, channel->link.peer_offer, arrival) ||
	    !lane_enter(lane, channel, id)) {
		lane_condemn(lane, ROI_NO_RESOURCES, "there is no memory for a channel");
		if (channel)
			channel->link.ops->destroy(&channel->link);
		return;
	}
	if (lane->newcomer_count == MAX_NEWCOMERS) {
		lane_dismiss(channel, CLOSE_BUSY, &(struct iovec){0});
		actor_unref(&lane->host.source.actor);
		channel->lane = NULL;
		channel->link.ops->destroy(&channel->link);
		return;
	}
	channel_set_state(channel, CHANNEL_ASKED);
	channel->opening->door = arrival->segment.immediate;
	list_append(&lane->newcomers, &channel->opening->node);
	if (!lane->newcomer_count++)
		actor_kick(&lane->keeper);
}

static void turn_down(struct channel *channel, enum close_reason reason, const struct iovec *payload)
{
	lane_lock(channel->lane);
	lane_dismiss(channel, reason, payload);
	channel_watch(channel, NULL);
	channel_end(channel, END_BY_REJECTION);
	lane_unlock(channel->lane);
}

void opening_admit_newcomers(struct lane *lane)
{
	struct list newcomers;

	list_init(&newcomers);
	lane_lock(lane);
	list_splice(&newcomers, &lane->newcomers);
	lane->newcomer_count = 0;
	lane_unlock(lane);
	LIST_EACH(node, &newcomers) {
		struct opening *opening = CONTAINER_OF(node, struct opening, node);
		struct channel *channel = opening->channel;

		list_remove(node);
		take_addresses(channel, lane->trunk);

		enum close_reason refusal = trunk_hooks->take_channel(opening->door, &channel->link);

		if (refusal) {
			turn_down(channel, refusal, &(struct iovec){0});
			channel->link.ops->destroy(&channel->link);
		}
	}
}

bool channel_is_from_self(const struct link *link)
{
	return link->ops->establish && channel_of(link)->lane->trunk &&
	       trunk_is_to_self(channel_of(link)->lane->trunk);
}

void opening_answer(struct link *link, const struct link_offer *offer, bool accept)
{
	struct channel *channel = channel_of(link);
	uint8_t bytes[HELLO_MAX_SIZE];

	if (!accept) {
		struct iovec payload = encode_offer(bytes, offer);

		turn_down(channel, CLOSE_REJECTED, &payload);
		return;
	}
	lane_lock(channel->lane);
	if (channel->state == CHANNEL_ASKED) {
		channel->opening->offer = *offer;
		link->awaits_peer = true;
		channel_set_state(channel, CHANNEL_AGREED);
	}
	lane_unlock(channel->lane);
}

static enum link_step step_as_asked(struct channel *channel)
{
	if (channel->state == CHANNEL_ASKED)
		return LINK_STEP_REQUESTED;
	if (channel->state == CHANNEL_AGREED)
		return become_ready(channel);
	return fail_to_open(channel, ROI_CONNECTION_LOST,
			    "the connection with %s ended before its request was answered",
			    address_text(&channel->link.peer).text);
}

/* The end that opens. */

roi_status channel_dial(const struct link_place *place, const union address *peer,
			const struct link_offer *offer, uint64_t patience_ns, struct link **link)
{
	struct channel *channel = create();

	if (!channel)
		return fail(ROI_NO_RESOURCES, "out of memory for a connection");

	struct opening *opening = channel->opening;

	opening->is_opener = true;
	opening->offer = *offer;
	opening->place = *place;
	opening->peer = channel->link.peer = *peer;
	opening->patience = patience_ns;
	opening->calls_alone = !offer->knows_peer_is_roi;
	*link = &channel->link;
	return ROI_OK;
}

void opening_take_accept(struct channel *channel, const struct arrival *arrival)
{
	if (channel->state != CHANNEL_OPENING ||
	    !take_offer(channel->lane, channel->link.peer_offer, arrival))
		return;
	channel_set_state(channel, CHANNEL_AGREED);
	channel->was_agreed = true;
	channel_alert(channel);
}

enum channel_end opening_take_close(struct channel *channel, const struct arrival *arrival)
{
	uint64_t reason = channel->state == CHANNEL_OPENING ? arrival->segment.immediate : CLOSE_ENDED;

	if (reason == CLOSE_REJECTED && take_offer(channel->lane, channel->link.peer_offer, arrival))
		return END_BY_REJECTION;
	return reason == CLOSE_NO_DOOR ? END_BY_NO_DOOR
	       : reason == CLOSE_BUSY  ? END_BY_BUSY
				       : END_BY_PEER;
}

/* False if the lane has ended, or is full. */
static bool open_on(struct channel *channel, struct lane *lane, const struct route *route)
{
	take_addresses(channel, lane->trunk);
	address_set_port(&channel->link.peer, address_port(&route->peer));
	channel->opening->door = route->door;
	lane_lock(lane);

	bool is_entered = lane->state != LANE_ENDED && lane_enter(lane, channel, 0);

	if (is_entered) {
		channel_watch(channel, channel->link.owner);
		channel_set_state(channel, CHANNEL_OPENING);
		send_offer(channel, CONTROL_OPEN);
	}
	lane_unlock(lane);
	return is_entered;
}

static enum link_step seek(struct channel *channel)
{
	struct opening *opening = channel->opening;
	struct link *link = &channel->link;

	if (opening->has_failed)
		return LINK_STEP_FAILED;
	if (opening->call) {
		link->local = first_call_local(opening->call);
		return LINK_STEP_PENDING;
	}
	link->deadline = opening->retry_at > clock_now() ? opening->retry_at : 0;
	if (link->deadline)
		return LINK_STEP_PENDING;

	const struct route *route = route_look_up(&opening->place, &opening->peer);

	if (route && opening->place.wants_only_trunk)
		return fail_to_open(channel, ROI_OK, "it has a trunk");

	struct lane *lane =
		route ? trunk_choose_lane(route, &opening->place, lane_flags_for(opening)) : NULL;

	if (lane && open_on(channel, lane, route))
		return LINK_STEP_PENDING;
	opening->wants_new_trunk |= route != NULL;
	address_set_port(&link->local, 0);

	roi_status status = first_call_join(opening);

	return status ? fail_to_open(channel, status, "%s", error_message()) : LINK_STEP_PENDING;
}

/* LINK_STEP_PENDING if it is worth another try. */
static enum link_step judge_end(struct channel *channel)
{
	struct opening *opening = channel->opening;
	struct address_text peer = address_text(&channel->link.peer);

	if (channel->end == END_BY_REJECTION)
		return fail_to_open(channel, ROI_REJECTED, "%s rejected the connection", peer.text);
	if (channel->end == END_BY_BUSY) {
		opening->pause = MIN(MAX(2 * opening->pause, FIRST_BUSY_PAUSE), LONGEST_BUSY_PAUSE);
		opening->retry_at = clock_now() + opening->pause;
		return LINK_STEP_PENDING;
	}
	channel_explain(channel);

	roi_status status = channel->link.failure->status;

	if ((channel->end == END_BY_NO_DOOR || channel->end == END_WITH_LANE) &&
	    status != ROI_PROTOCOL_ERROR && ++opening->tries < MOST_TRIES)
		return LINK_STEP_PENDING;
	return status ? LINK_STEP_FAILED
		      : fail_to_open(channel, ROI_CONNECTION_LOST,
				     "%s closed the connection without answering", peer.text);
}

static enum link_step step_as_opener(struct channel *channel)
{
	struct lane *lane = channel->lane;

	if (channel->was_agreed)
		return become_ready(channel);
	if (channel->state == CHANNEL_ENDED)
		return judge_end(channel);
	/* By which its owner tells whether the host answers. */
	address_set_port(&channel->link.local,
			 lane_silence(lane, clock_now()) ? 0 : address_port(&lane->trunk->local));
	return LINK_STEP_PENDING;
}

/* Takes the channel off a lane on which it could not open. */
static void start_again(struct channel *channel)
{
	struct lane *lane = channel->lane;

	if (channel->end == END_BY_NO_DOOR)
		route_forget(&channel->opening->place, &channel->opening->peer, channel->opening->door);
	lane_lock(lane);
	lane_dismiss(channel, CLOSE_ENDED, &(struct iovec){0});
	channel_set_state(channel, CHANNEL_SEEKING);
	lane_unlock(lane);
	channel->lane = NULL;
	channel->link.outwaited = false;
	actor_unref(&lane->host.source.actor);
}

enum link_step opening_step(struct link **link)
{
	struct channel *channel = channel_of(*link);
	struct opening *opening = channel->opening;
	struct lane *lane = channel->lane;

	if (opening->standard) {
		opening->standard->owner = (*link)->owner;
		*link = opening->standard;
		opening->standard = NULL;
		channel->link.ops->destroy(&channel->link);
		return LINK_STEP_READY;
	}
	if (!lane)
		return seek(channel);
	lane_lock(lane);
	channel_watch(channel, channel->link.owner);

	enum link_step step = opening->is_opener ? step_as_opener(channel) : step_as_asked(channel);
	bool tries_again = step == LINK_STEP_PENDING && channel->state == CHANNEL_ENDED;

	lane_unlock(lane);
	if (!tries_again)
		return step;
	start_again(channel);
	return seek(channel);
}
