/* A lane: a carrier, and the channels that share it. Its source's lock guards it and them, unless a
 * member says otherwise. */
#pragma once

#include "drivers/soft/progress/guest.h"
#include "drivers/soft/trunk/outbox.h"
#include "drivers/soft/trunk/striping.h"

enum {
	/* That each end can have open on a lane: a process's queue pairs, and as many connections. */
	MAX_CHANNELS = 1 << 17,
	/* That a peer has opened, and no listener has seen yet. */
	MAX_NEWCOMERS = 4096,
};

enum channel_state {
	CHANNEL_SEEKING, /* for a lane */
	CHANNEL_OPENING,
	CHANNEL_ASKED,
	CHANNEL_AGREED, /* and this end has yet to say that it takes segments */
	CHANNEL_OPEN,
	CHANNEL_ENDED,
};

/* Why a channel has ended. */
enum channel_end {
	END_BY_PEER,
	END_BY_GOODBYE, /* which it was not attached to hear */
	END_BY_REJECTION,
	END_BY_NO_DOOR,
	END_BY_BUSY,
	END_WITH_LANE,
	END_BY_FAULT, /* of its own memory */
};

struct channel {
	struct lane *lane; /* with a reference */
	uint32_t id;	   /* 0 once it has left the lane's table */
	uint8_t state;	   /* enum channel_state */
	uint8_t end;	   /* enum channel_end */
	bool was_agreed;
	bool is_interrupted, has_news; /* of its lane, and of CONTROL_ESTABLISHED, for its owner */
	struct actor *watcher;	       /* its owner until it has a guest, with a reference */
	struct opening *opening;       /* until it is open; see opening.c */
	struct link link;
};

/* The channels that one end has opened, by their numbers. */
struct channel_table {
	struct channel **slots;
	uint32_t size, cursor, used;
};

enum lane_state {
	LANE_JOINING, /* it has yet to have a carrier */
	LANE_UP,
	LANE_LOST,
	LANE_ENDED,
};

enum lane_loss { LOSS_NONE, LOSS_RESET, LOSS_SILENCE, LOSS_LEFT };

struct lane_input {
	enum { INPUT_NONE, INPUT_STAGED, INPUT_PLACING } state;
	bool may_pull; /* the channel that is being visited may take what follows too */
	bool has_broken;
	bool is_untried;	 /* the carrier resumed the lane, and has brought nothing yet */
	enum link_result result; /* of the staged segment */
	uint32_t payload_left;
	struct channel *channel; /* whose segment it is, or NULL to drop it */
	struct arrival arrival;
};

struct lane {
	struct progress_host host; /* its link is the carrier */
	struct lane_input in;
	bool is_polling, is_unflushed;
	bool is_full;	/* a segment has found no room since the last turns */
	unsigned sends; /* rises with each segment */
	uint64_t bytes;
	struct channel_table tables[2]; /* the maker's, and the other end's */
	struct outbox outbox;
	struct striping striping;

	_Atomic enum lane_state state;
	atomic_uint channels;
	atomic_uint affinity;
	struct list newcomers;
	uint32_t newcomer_count;
	uint64_t idle_at, count_at;

	/* They never change. Only a lane's maker gives it a new carrier. */
	uint32_t id;
	uint8_t flags, traffic_class;
	bool is_maker;
	union address dialled; /* by its maker */

	/* Of the last carrier. */
	union address local, peer;
	bool is_in_memory, has_moved;
	bool has_faulted; /* and a channel has been blamed */

	struct paths own_paths, peer_paths; /* with ports, once a channel has agreed on failover */
	struct link_steering alternate;
	struct link *left; /* kept open at first, so that the peer does not search as well */
	enum lane_loss loss;
	bool was_closed; /* in good order, by the peer or a proxy */
	uint64_t lost_at, silent_at_loss, told_at, told_silence;
	struct link_failure failure;
	uint32_t patience_ms; /* of its most patient channel, when that was last asked */
	bool outwaited;

	/* Under the control lock. */
	struct actor keeper;
	struct trunk *trunk;
	struct list in_trunk;
	uint32_t epoch;
	struct search *search;
	struct strand_calls *strand_calls;
	unsigned strand_rounds;
};

static inline struct lane *lane_of(struct progress_source *source)
{
	return CONTAINER_OF(source, struct lane, host.source);
}

static inline struct link *carrier_of(const struct lane *lane)
{
	return lane->host.source.link;
}

static inline void lane_lock(struct lane *lane)
{
	progress_lock(&lane->host.source);
}

/* It sends what was queued, and sees to what is left. */
void lane_unlock(struct lane *lane);

/* lane.c */

/* With a first reference, which is its keeper's. NULL if out of memory. */
struct lane *lane_create(const struct actor_ops *keeper);
void lane_set_state(struct lane *lane, enum lane_state to);

/* The carrier has not taken a segment. */
void lane_note_refusal(struct lane *lane, enum link_result result) COLD;
void lane_flush(struct lane *lane);

/* While one of our threads makes connections, its keeper flushes once for all that are ready. */
void lane_flush_soon(struct lane *lane);

/* The same with a rearm, unless the lane is in a poll, which does both. */
void lane_settle(struct lane *lane);

/* False if it must be tried again. */
ALWAYS_INLINE bool lane_put(struct lane *lane, struct segment *segment, const struct iovec *iov,
			    int count, unsigned flags)
{
	struct link *carrier = carrier_of(lane);
	enum link_result result =
		LIKELY(carrier) ? carrier->ops->send(carrier, segment, iov, count, flags) : LINK_AGAIN;

	lane->is_unflushed = true;
	if (UNLIKELY(result != LINK_DONE)) {
		lane_note_refusal(lane, result);
		return false;
	}
	lane->sends++;
	lane->bytes += segment->length;
	return true;
}

/* lane_input.c */

void lane_take_input(struct lane *lane);

/* Keeps what the carrier has just given for whoever it is meant for. False if that is nothing. */
bool lane_stage(struct lane *lane, const struct arrival *arrival, enum link_result result);

/* Nobody takes the present segment. */
void lane_drop_input(struct lane *lane);

/* outage.c. No guest may be on the stack for the first three. */

/* The carrier's input has ended. */
void lane_take_failure(struct lane *lane) COLD;
void lane_lose(struct lane *lane, enum lane_loss loss, const char *why) COLD;
void lane_end(struct lane *lane, roi_status status, const char *cause) COLD;

/* Has the next poll end it. */
void lane_condemn(struct lane *lane, roi_status status, const char *cause) COLD;

/* With the control lock held too. The peer has had `received` notices. */
void lane_adopt(struct lane *lane, struct link *carrier, uint32_t received);

/* Closes the carrier that it has left. */
void lane_let_go(struct lane *lane);

/* Tells the peer, and ends it. */
void lane_close(struct lane *lane);
uint64_t lane_on_timer(struct progress_source *source, uint64_t now);

/* For how long the peer's host has owed an answer. */
uint64_t lane_silence(const struct lane *lane, uint64_t now);

/* channels.c */

static inline struct channel *channel_of(const struct link *link)
{
	return CONTAINER_OF(link, struct channel, link);
}

/* In a table: this end has closed it, and the other has yet to. */
extern struct channel closing;

/* A channel's number is twice its index in a table, plus that table's. Index 0 is unused. */
static inline struct channel *lane_find(const struct lane *lane, uint32_t id)
{
	const struct channel_table *table = &lane->tables[id & 1];

	return id >> 1 < table->size ? table->slots[id >> 1] : NULL;
}

/* Gives the channel the peer's choice of number, or with 0 one of this end's. False if it cannot. */
bool lane_enter(struct lane *lane, struct channel *channel, uint32_t id);

/* Sends CONTROL_CLOSE unless that has been done. The channel may be freed afterwards. */
void lane_dismiss(struct channel *channel, enum close_reason reason, const struct iovec *payload);

/* The peer has sent it. */
void lane_take_close(struct lane *lane, const struct arrival *arrival);

/* `visit` may dismiss the channel. */
void lane_each_channel(struct lane *lane, void (*visit)(struct channel *channel));

void channel_set_state(struct channel *channel, enum channel_state to);

/* Has its guest or its owner look at it. A guest does so at once, and may destroy it. */
void channel_alert(struct channel *channel);
void channel_end(struct channel *channel, enum channel_end end);
