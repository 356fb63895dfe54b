/* A link moves DDP segments in order between two ends. The engine sees nothing else of a transport.
 *
 * No call blocks. The owner serialises all calls on one link, and a link keeps no pointer into the
 * caller's memory once a call returns, so that keys can be revoked between calls. */
#pragma once

#include "base/address.h"
#include "base/error.h"
#include "base/loop.h"
#include "stream/stream.h"
#include "wire/hello.h"
#include "wire/terminate.h"
#include "wire/trunk.h"

#include <sys/uio.h>

enum {
	LINK_MAX_PRIVATE_DATA = 512,
	LINK_MAX_IOV = 34, /* the most entries that one call is given */
	LINK_MAX_READ_DEPTH = 128,
	LINK_WHOLE_PAYLOAD = 8192, /* a payload up to this long always arrives in one piece */
};

/* What one end says at start-up. */
struct link_offer {
	uint16_t ird, ord;
	bool has_depths;   /* false from an MPA revision 1 peer, which names none */
	uint8_t rnr_retry; /* for the other end to use; a peer's is known at LINK_STEP_READY, if
			      extended */
	uint16_t pkey;	   /* 0 is the default; a peer's is known at LINK_STEP_READY */
	/* A peer's is known at LINK_STEP_READY. On a channel, all of these come with the request. */
	struct hello_end end;
	struct paths paths;
	uint16_t port;		/* on a channel, the caller's own if it has one */
	struct lane_terms lane; /* between two roi ends on MPA, all that counts */
	bool knows_peer_is_roi; /* so a request that is closed unanswered is not made again plainly */
	uint16_t private_length;
	uint8_t private_data[LINK_MAX_PRIVATE_DATA];
};

/* What every hello between two ends of a connection carries. */
static inline void offer_to_hello(const struct link_offer *offer, struct hello *hello)
{
	hello->version = HELLO_VERSION;
	hello->rnr_retry = MIN(offer->rnr_retry, HELLO_RNR_FOREVER);
	hello->pkey = offer->pkey;
	hello->end = offer->end;
}

static inline void offer_from_hello(struct link_offer *offer, const struct hello *hello)
{
	offer->rnr_retry = hello->rnr_retry;
	offer->pkey = hello->pkey;
	offer->end = hello->end;
}

enum link_step {
	LINK_STEP_PENDING,   /* wait for `events` or `deadline` */
	LINK_STEP_REQUESTED, /* `peer_offer` has come. Repeated, until `answer` or the peer leaves. */
	LINK_STEP_READY,
	LINK_STEP_FAILED, /* see `failure`; with ROI_REJECTED, `peer_offer` holds the private data */
};

enum link_result {
	LINK_DONE,
	LINK_AGAIN,  /* nothing more can be done now */
	LINK_BROKEN, /* see `failure` */
	/* From `receive` and `place`, and only on a lane and its channels, which go on afterwards. */
	LINK_CORRUPT,	  /* the payload's CRC is wrong; the header is right, and the segment is over */
	LINK_INTERRUPTED, /* what was on its way in either direction may be lost */
};

struct link_failure {
	/* ROI_OK when the peer closed between segments. */
	roi_status status;
	/* What to send in a Terminate, which the link can still carry; else TERM_NONE. */
	enum term_code term;
	bool accepted; /* in start-up: the peer had accepted before it left */
	char cause[CAUSE_SIZE];
};

/* What a link's `peer_offer` and `failure` point to. A channel has these only during start-up. */
struct link_notes {
	struct link_offer peer_offer;
	struct link_failure failure;
};

/* A segment whose header the link has proven. It is valid until the next `receive`. */
struct arrival {
	struct segment segment;
	/* The whole payload, proven, or NULL if it must be taken with `place`. In shared memory the
	 * peer can still change it, so copy before parsing. */
	const uint8_t *payload;
	/* The DDP header as it came, for a Terminate to quote, or NULL. Also set with LINK_BROKEN. */
	const uint8_t *raw_header;
	bool placed; /* by `offer_early`; only a link that has that call sets it */
};

/* True if it has placed the payload. It must not call the link. */
typedef bool early_placer(void *context, const struct arrival *arrival);

enum link_send_flags {
	/* The payload's length is at most `max_copied`, and its memory is read only once. */
	LINK_SEND_COPY = 1 << 0,
	LINK_SEND_FORCE = 1 << 1, /* take it even if there is no room, as last words */
};

/* What a link with failover is told. */
struct link_steering {
	union address local, peer; /* the path to try first; no `peer` leaves that as it was */
	const char *leave_because; /* if set, it leaves the present path now */
};

/* Memory that a peer on this host may copy to or from by itself. */
struct link_grant {
	uint32_t channel, stag;
	bool readable, writable;
	uint64_t offset; /* the tagged offset of the first byte */
	uint64_t length;
	void *memory;
};

struct link;
struct progress_source;

struct link_ops {
	const char *name;

	/* Advances start-up, which may replace `*link`, destroying the old one. The owner times it out.
	 */
	enum link_step (*handshake)(struct link **link);
	/* Accepts or rejects a request. After a rejection the owner calls only `finish` and `destroy`.
	 */
	void (*answer)(struct link *link, const struct link_offer *offer, bool accept);

	/* Gives the next segment, and is called only when the last one's payload has been taken. After
	 * a read that fell short it says LINK_AGAIN once, without asking the kernel. */
	enum link_result (*receive)(struct link *link, struct arrival *arrival);
	/* Moves payload into `iov`, which holds no more than remains, counting bytes in `*placed`.
	 * LINK_DONE once `iov` is full and, if that ends the payload, the payload is proven: so it may
	 * be called again with nothing left to fill. */
	enum link_result (*place)(struct link *link, const struct iovec *iov, int count,
				  size_t *placed);

	/* While `has_early`: offers, once each, the segments that lie beyond a gap and continue a
	 * message whose start `receive` has given. `receive` gives them again in their turn. */
	void (*offer_early)(struct link *link, early_placer *place, void *context);

	/* Queues a whole segment, or with LINK_AGAIN none of it. It may stay in the link until `flush`.
	 * After LINK_BROKEN here or from `flush`, `receive` still gives what had arrived. */
	enum link_result (*send)(struct link *link, struct segment *segment, const struct iovec *iov,
				 int count, unsigned flags);
	/* LINK_DONE when the transport has all that was queued. */
	enum link_result (*flush)(struct link *link);

	/* Says whether the owner relies on `fd` to learn of input and of room, or polls. It relies on
	 * it at first, and calls this before each wait. True if there is work that `fd` will not show.
	 */
	bool (*set_waiting)(struct link *link, bool waiting);
	/* Called when `fd` has events, when `deadline` passes and when the owner is kicked, before the
	 * calls above. */
	void (*on_event)(struct link *link, uint32_t events, uint64_t now);
	/* Called about once a second after traffic, until it returns false. It frees what an idle link
	 * does not need, and notices a dead host, which `receive` then reports. */
	bool (*check_health)(struct link *link, uint64_t now);

	/* Closes gracefully: flushes, ends this direction and discards input. LINK_AGAIN until the
	 * peer can lose nothing by `destroy`. `events` has EPOLLOUT while the kernel lacks some. */
	enum link_result (*finish)(struct link *link);
	void (*destroy)(struct link *link);

	/* Only a channel has these two. The first tells the peer that this end takes segments, as its
	 * first `send` does too. */
	void (*establish)(struct link *link);
	void (*steer)(struct link *link, const struct link_steering *steering);

	/* Optional, all or none: copies across processes. */
	/* Publishes a grant, perhaps in place of an older one. */
	void (*grant)(struct link *link, const struct link_grant *grant);
	/* Withdraws the grant with this STag, or all with 0, and waits for a copy in progress. Unlike
	 * the others, it may be called at any time, and allocates nothing. */
	void (*revoke)(struct link *link, uint32_t stag);
	/* Does a whole Write or Read if the peer has granted it and is not polling; else does nothing.
	 */
	bool (*copy_direct)(struct link *link, uint32_t channel, bool write, uint32_t stag,
			    uint64_t offset, const struct iovec *iov, int count);
};

struct link {
	const struct link_ops *ops;
	/* Set by the owner before each handshake step and when the link changes hands. A link with
	 * descriptors of its own kicks it. Before a link closes `fd`, it ends the owner's watch. */
	struct actor *owner;
	/* Set by the owner, as in struct stream. It takes effect at the next `check_health`. */
	uint32_t silence_limit_ms;
	uint32_t affinity; /* set by a guest, as in struct link_place */
	/* Of a channel: its lane, and what has been attached to it. From then on the lane's lock is
	 * held for every call, and before then no source's is. See drivers/soft/progress/progress.h. */
	struct progress_source *host, *guest;
	uint32_t copied_bytes; /* set by the guest: so many more payloads' bytes go as SEGMENT_COPIED */
	bool is_unreliable;    /* set by the guest: it cannot replay, so the lane keeps copies */
	bool outwaited;	       /* it broke only after the limits that its owner set */

	/* What the owner should wait for; any call may change them. */
	bool has_input;	   /* so an owner that polls `fd` must come back whatever that says */
	int fd;		   /* or -1 */
	uint32_t events;   /* EPOLLIN, EPOLLOUT */
	uint64_t deadline; /* or 0 */

	union address local, peer;
	const char *peer_identity; /* proven by TLS, or NULL */
	/* From LINK_STEP_REQUESTED; for the dialling end, from the answer. A channel's lasts until
	 * `establish`. */
	struct link_offer *peer_offer;
	uint16_t lane;	  /* tells apart links with the same addresses; the same at both ends */
	bool extended;	  /* both ends are roi, and all of struct segment travels */
	bool is_carrier;  /* and on MPA, so it is for a lane, and its offers hold only `lane` */
	bool awaits_peer; /* a channel that was accepted, until CONTROL_ESTABLISHED comes */

	/* From LINK_STEP_READY. */
	bool in_memory; /* `receive` costs no system call when idle */
	bool has_failover;
	uint16_t ird, ord;
	uint32_t max_payload, max_copied; /* they may change between segments */
	/* MSNs that ready-to-receive messages used, on QUEUE_SEND and QUEUE_READ: 0 or 1. */
	uint8_t msns_sent[2], msns_received[2];

	const void *next_line; /* where the next segment will be written, if in memory; only a hint */

	uint64_t silence;    /* as in struct stream */
	uint32_t migrations; /* how often its lane has been resumed, perhaps at other addresses */

	bool was_backlogged; /* between hosts, much has waited for the path; the owner clears it */
	bool has_room;	     /* after LINK_AGAIN from `flush`: on another strand */
	bool has_early;	     /* after LINK_AGAIN from `receive` */
	bool was_closed;     /* by the peer and in good order, though perhaps within a segment */
	struct link_failure *failure;
};

static inline void link_use_notes(struct link *link, struct link_notes *notes)
{
	link->peer_offer = &notes->peer_offer;
	link->failure = &notes->failure;
	link->failure->term = TERM_NONE;
}

/* Where and how to dial or listen. */
struct link_place {
	roi_zone zone;
	union address local; /* may be no address when dialling */
	bool v6_only;
	bool share_port;
	bool is_probe;	       /* only asks whether the port is held, so it gets past no socket */
	bool any_port_will_do; /* to dial from, if that of `local` cannot be had */
	bool plain_ddp;	       /* no RDMAP above: no extension, and no ready-to-receive message */
	uint8_t traffic_class;
	/* Of a channel. */
	uint32_t affinity;   /* those with the same share a lane, and others do so only if they must */
	bool wants_own_lane; /* since it chooses its path */
	bool wants_only_trunk;	  /* it fails with ROI_OK once there is one */
	uint32_t interface_index; /* to dial through, or 0 for the route's */
};

/* A bound local port. It can listen, or be given to link_dial(). */
struct link_port;

roi_status link_port_open(const struct link_place *place, struct link_port **port);
void link_port_close(struct link_port *port);
const union address *link_port_address(const struct link_port *port);

/* Gives the descriptor that is readable while peers wait. */
roi_status link_port_listen(struct link_port *port, int *fd);

/* The next incoming link, not yet through its handshake. NULL with errno: EAGAIN if none waits. */
struct link *link_port_accept(struct link_port *port);

/* Starts dialling by the link that the settings choose. It takes over `port`, which may be NULL. A
 * refusal is retried for `patience_ns`, since programs announce a port just before they listen. */
roi_status link_dial(const struct link_place *place, struct link_port *port, const union address *peer,
		     const struct link_offer *offer, uint64_t patience_ns, struct link **link);

/* A link that receives what it sends, for a queue pair connected to itself. Its first handshake step
 * is LINK_STEP_READY, or soon. */
roi_status link_open_loop(struct link **link);
