/* An SCTP stack, as the link needs it. Every call, down or up, is made with the module's lock held, and
 * none blocks. */
#pragma once

#include "link/link.h"
#include "link/sctp/chunk.h"

enum {
	DDP_ADAPTATION = 1,
	STREAMS = 2048, /* each way */
	SACK_DELAY_MS = 10,
	SHORTEST_RTO_MS = 100,
	SMALLEST_SEGMENT = 516,
};

struct association;
struct port;

/* One association's socket. A back end's own structure starts with it. */
struct channel {
	struct association *association;
	union address local, peer;
};

/* A bound port. */
struct binding {
	struct port *port;
};

enum notice_kind {
	NOTICE_NONE, /* nothing more for now */
	NOTICE_DATA,
	NOTICE_UP,	   /* `value` is the number of stream pairs */
	NOTICE_ADAPTATION, /* `value` is the peer's indication */
	NOTICE_END,	   /* `value` is an errno, or 0 after a shutdown */
	NOTICE_OTHER,
};

struct notice {
	enum notice_kind kind;
	uint32_t value;
	/* Of data. */
	uint16_t stream;
	uint32_t protocol;
	size_t length;
	bool ends_message;
};

struct message {
	uint16_t stream;
	uint32_t protocol;
	bool wants_prompt_ack;
	const uint8_t *bytes;
	size_t length;
};

struct backend {
	const char *name;
	const char *refusal; /* what to say when nothing listens */

	/* Sets the port's number in `place`. */
	roi_status (*bind)(struct link_place *place, struct binding **binding);
	roi_status (*listen)(struct binding *binding);
	/* Associations that it accepted live on. */
	void (*unbind)(struct binding *binding);

	/* From `place->local`, and also from the addresses in `own` if its port is set. */
	roi_status (*connect)(const struct link_place *place, const union address *peer,
			      const struct paths *own, struct channel **channel);
	/* Sends it unordered. 0 or an errno; after EAGAIN, association_serve() follows with room. */
	int (*send)(struct channel *channel, const struct message *message);
	/* `buffer` has MAX_MESSAGE bytes. */
	struct notice (*receive)(struct channel *channel, uint8_t *buffer);
	/* Takes in what the network has, without waiting for the thread. */
	void (*poll)(struct channel *channel);
	/* Optional: an owner that has polled now relies on the thread. */
	void (*stop_polling)(struct channel *channel);
	/* Says which of input and room should lead to association_serve(). It may come anyway. */
	void (*watch)(struct channel *channel, bool input, bool room);
	/* The longest message that is not fragmented. */
	uint32_t (*fragment_size)(struct channel *channel);
	/* Lowers that, and the size of packets with it. */
	void (*shrink_packets)(struct channel *channel, uint32_t fragment_size);
	bool (*is_acknowledged)(struct channel *channel);
	/* Optional: takes the addresses that a roi peer has listed. */
	void (*add_paths)(struct channel *channel, const struct paths *peer);
	void (*shutdown)(struct channel *channel);
	/* Aborts the association if it has not ended. */
	void (*close)(struct channel *channel);
};

extern const struct backend kernel_backend, user_backend;

bool kernel_has_sctp(void);
void user_forget_parent(void);

/* Timers that give up on a silent host after about peer-timeout-ms. */
struct patience {
	uint32_t longest_rto_ms; /* also between heartbeats */
	uint16_t retransmissions;
};

struct patience patience(void);

/* The MTU of the route to `peer`, or 0 with errno. A wildcard `source` becomes the route's. */
uint32_t probe_path(roi_zone zone, union address *source, const union address *peer);

/* What a back end calls. */

void sctp_lock(void);
void sctp_unlock(void);
struct roi_loop *sctp_loop(void);

/* Takes over an accepted channel. */
void association_accept(struct port *port, struct channel *channel);
void association_serve(struct association *association);
