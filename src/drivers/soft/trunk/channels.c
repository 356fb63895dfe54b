/* A lane's tables of channels, and their ends. A number is free again once both ends have closed it. */
#include "drivers/soft/trunk/opening.h"

#include <stdlib.h>
#include <string.h>

enum { FIRST_TABLE = 16 };

struct channel closing = {.state = CHANNEL_ENDED};

void channel_set_state(struct channel *channel, enum channel_state to)
{
	static const struct state states[] = {
		[CHANNEL_SEEKING] = {"seeking",
				     TO(CHANNEL_OPENING) | TO(CHANNEL_ASKED) | TO(CHANNEL_ENDED)},
		[CHANNEL_OPENING] = {"opening", TO(CHANNEL_AGREED) | TO(CHANNEL_ENDED)},
		[CHANNEL_ASKED] = {"asked", TO(CHANNEL_AGREED) | TO(CHANNEL_ENDED)},
		[CHANNEL_AGREED] = {"agreed", TO(CHANNEL_OPEN) | TO(CHANNEL_ENDED)},
		[CHANNEL_OPEN] = {"open", TO(CHANNEL_ENDED)},
		[CHANNEL_ENDED] = {"ended", TO(CHANNEL_SEEKING)},
	};

	state_change(states, "channel", channel->id, channel->state, to);
	channel->state = (uint8_t)to;
}

static bool grow(struct channel_table *table, uint32_t index)
{
	if (index < table->size)
		return true;
	if (index >= MAX_CHANNELS)
		return false;

	uint32_t size = MAX(round_up_power_of_two(index + 1), (uint32_t)FIRST_TABLE);
	struct channel **slots = reallocarray(table->slots, size, sizeof(struct channel *));

	if (!slots)
		return false;
	memset(slots + table->size, 0, (size - table->size) * sizeof(struct channel *));
	table->slots = slots;
	table->size = size;
	return true;
}

/* The table is kept at most half full while it can grow, so a search is short. 0 if there is none. */
static uint32_t free_index(struct channel_table *table)
{
	if (2 * table->used >= table->size && !grow(table, table->size) &&
	    table->used + 1 >= table->size)
		return 0;
	do
		table->cursor = (table->cursor + 1) & (table->size - 1);
	while (!table->cursor || table->slots[table->cursor]);
	return table->cursor;
}

bool lane_enter(struct lane *lane, struct channel *channel, uint32_t id)
{
	uint32_t side = id ? id & 1 : !lane->is_maker;
	struct channel_table *table = &lane->tables[side];
	uint32_t index = id ? id >> 1 : free_index(table);

	if (!index || !grow(table, index) || table->slots[index])
		return false;
	table->slots[index] = channel;
	table->used++;
	lane->channels++;
	lane->idle_at = 0;
	actor_ref(&lane->host.source.actor);
	channel->lane = lane;
	channel->id = index << 1 | side;
	channel->link.lane = (uint16_t)(channel->id * 61 + lane->id);
	return true;
}

static void set_slot(struct lane *lane, uint32_t id, struct channel *value)
{
	lane->tables[id & 1].slots[id >> 1] = value;
	lane->tables[id & 1].used -= !value;
}

void lane_dismiss(struct channel *channel, enum close_reason reason, const struct iovec *payload)
{
	struct lane *lane = channel->lane;
	struct segment close = control_segment(channel->id, CONTROL_CLOSE);

	if (!channel->id)
		return;
	close.immediate = reason;
	close.length = (uint32_t)payload->iov_len;
	if (lane->state != LANE_ENDED)
		outbox_add(lane, &close, payload);
	if (lane->in.channel == channel)
		lane_drop_input(lane);
	set_slot(lane, channel->id, &closing);
	channel->id = 0;
	if (!--lane->channels)
		actor_kick(&lane->host.source.actor);
}

void channel_alert(struct channel *channel)
{
	if (channel->link.guest)
		guest_visit(channel->link.guest, false);
	else if (channel->watcher)
		actor_kick(channel->watcher);
}

void channel_end(struct channel *channel, enum channel_end end)
{
	if (channel->state == CHANNEL_ENDED)
		return;
	channel_set_state(channel, CHANNEL_ENDED);
	channel->end = (uint8_t)end;
	channel_alert(channel);
}

void lane_take_close(struct lane *lane, const struct arrival *arrival)
{
	uint32_t id = arrival->segment.channel;
	struct channel *channel = lane_find(lane, id);

	if (!id)
		lane_end(lane, ROI_OK, "the peer closed the connection");
	if (!channel)
		return;
	if (channel != &closing)
		lane_dismiss(channel, CLOSE_ENDED, &(struct iovec){0});
	set_slot(lane, id, NULL);
	if (channel != &closing)
		channel_end(channel, opening_take_close(channel, arrival));
}

void lane_each_channel(struct lane *lane, void (*visit)(struct channel *channel))
{
	for (struct channel_table *table = lane->tables; table < lane->tables + 2; table++)
		for (uint32_t i = 0; table->used && i < table->size; i++)
			if (table->slots[i] && table->slots[i] != &closing)
				visit(table->slots[i]);
}
