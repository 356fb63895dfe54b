/* A lane's polls, and its output: the guests' turns, and one flush for them all. */
#include "drivers/soft/trunk/lane.h"

#include "drivers/soft/device/control.h"

#include <stdlib.h>

void lane_set_state(struct lane *lane, enum lane_state to)
{
	static const struct state states[] = {
		[LANE_JOINING] = {"joining", TO(LANE_UP) | TO(LANE_ENDED)},
		[LANE_UP] = {"up", TO(LANE_LOST) | TO(LANE_ENDED)},
		[LANE_LOST] = {"lost", TO(LANE_UP) | TO(LANE_ENDED)},
		[LANE_ENDED] = {"ended", 0},
	};

	assert(progress_is_mine(&lane->host.source));
	state_change(states, "lane", lane->id, lane->state, to);
	lane->state = to;
}

void lane_note_refusal(struct lane *lane, enum link_result result)
{
	struct progress_source *source = &lane->host.source;

	lane->is_full = true;
	if (!source->link)
		return;
	/* What has arrived is still to be read, and may tell a better cause. */
	source->unfinished |= result == LINK_BROKEN && source->output != OUTPUT_BROKEN;
	progress_set_output(source, result == LINK_BROKEN ? OUTPUT_BROKEN : OUTPUT_BLOCKED);
}

void lane_flush(struct lane *lane)
{
	struct link *carrier = carrier_of(lane);

	if (!carrier)
		return;
	if (UNLIKELY(lane->outbox.unsent || lane->outbox.owes_count))
		outbox_pump(lane, 0);

	enum link_result result = carrier->ops->flush(carrier);

	lane->is_unflushed = result == LINK_AGAIN;
	if (UNLIKELY(result == LINK_AGAIN && carrier->has_room))
		progress_set_output(&lane->host.source, OUTPUT_BLOCKED);
	else if (UNLIKELY(result != LINK_DONE))
		lane_note_refusal(lane, result);
	if (UNLIKELY(carrier->was_backlogged))
		striping_note_backlog(lane);
}

void lane_flush_soon(struct lane *lane)
{
	if (UNLIKELY(lock_thread_is_ours) && control_is_mine() && !lane->is_in_memory &&
	    lane->host.source.output < OUTPUT_BLOCKED)
		actor_kick(&lane->keeper);
	else
		lane_flush(lane);
}

void lane_settle(struct lane *lane)
{
	if (lane->is_polling)
		return;
	if (lane->is_unflushed)
		lane_flush_soon(lane);
	progress_rearm(&lane->host.source);
}

void lane_unlock(struct lane *lane)
{
	lane_settle(lane);
	progress_unlock(&lane->host.source);
}

/* Takes the guest at the head of a list, and gives it its turn. */
static struct progress_source *give_turn(struct list *turns)
{
	struct progress_source *guest = CONTAINER_OF(turns->next, struct progress_source, in_host);

	list_remove(&guest->in_host);
	guest_visit(guest, true);
	/* It is enlisted again when the peer speaks. */
	if (UNLIKELY(guest->link && guest->link->awaits_peer))
		list_remove(&guest->in_host);
	return guest;
}

/* They go round while there is room. One that could send nothing keeps its place. */
static void serve_blocked(struct lane *lane)
{
	struct list turns, *blocked = &lane->host.blocked;

	list_init(&turns);
	list_splice(&turns, blocked);
	while (!lane->is_full && !list_is_empty(&turns)) {
		unsigned sends = lane->sends;
		struct progress_source *guest = give_turn(&turns);

		if (lane->is_full && sends == lane->sends && list_is_linked(&guest->in_host) &&
		    guest->is_in_blocked) {
			list_remove(&guest->in_host);
			list_append(turns.next, &guest->in_host);
		}
	}
	list_splice(&turns, blocked);
	list_splice(blocked, &turns);
}

static void serve_guests(struct lane *lane)
{
	struct progress_source *source = &lane->host.source;
	bool was_blocked = source->output == OUTPUT_BLOCKED;
	struct list turns;

	source->owes_ack = false;
	lane->is_full = !source->link || source->output == OUTPUT_BROKEN;
	progress_set_output(source, OUTPUT_IDLE);
	if (UNLIKELY(was_blocked))
		lane_flush(lane);
	list_init(&turns);
	list_splice(&turns, &lane->host.ready);
	if (UNLIKELY(!list_is_empty(&lane->host.blocked)))
		serve_blocked(lane);
	while (!list_is_empty(&turns))
		give_turn(&turns);
	if (lane->is_unflushed)
		lane_flush(lane);
}

COLD static void meet_trouble(struct lane *lane)
{
	const char *leave_because = lane->alternate.leave_because;

	lane->alternate.leave_because = NULL;
	if (lane->failure.status)
		lane_end(lane, lane->failure.status, lane->failure.cause);
	else if (leave_because)
		lane_lose(lane, LOSS_LEFT, leave_because);
	else
		lane_take_failure(lane);
	lane->in.has_broken = false;
}

static void lane_poll(struct progress_source *source, bool has_work)
{
	struct lane *lane = lane_of(source);
	unsigned sends = lane->sends;

	lane->is_polling = true;
	if (has_work) {
		serve_guests(lane);
		sends = lane->sends;
	}
	if (LIKELY(source->link && !lane->in.has_broken && !source->only_sends))
		lane_take_input(lane);
	if (UNLIKELY(lane->in.has_broken))
		meet_trouble(lane);
	if (lane->is_unflushed && (sends != lane->sends || source->output < OUTPUT_BLOCKED))
		lane_flush(lane);
	lane->is_polling = false;
}

static void lane_free(struct progress_source *source)
{
	struct lane *lane = lane_of(source);

	outbox_clear(&lane->outbox);
	free(lane->tables[0].slots);
	free(lane->tables[1].slots);
	free(lane);
}

struct lane *lane_create(const struct actor_ops *keeper)
{
	static const struct progress_ops ops = {
		.poll = lane_poll, .on_timer = lane_on_timer, .free = lane_free};
	struct lane *lane = calloc(1, sizeof *lane);

	if (!lane || !host_init(&lane->host, &ops, control_loop())) {
		free(lane);
		return NULL;
	}
	actor_init(&lane->keeper, keeper, control_loop());
	list_init(&lane->newcomers);
	return lane;
}
