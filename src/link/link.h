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
#include "wire/resume.h"
#include "wire/terminate.h"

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
	/* A peer's is known at LINK_STEP_READY. On MPA, it and `rnr_retry` come with the request. */
	struct hello_end end;
	/* Of our own offer: a port and addresses at which the peer can resume the link. */
	struct resume_terms resume;
	bool knows_peer_is_roi; /* so a request that is closed unanswered is not made again plainly */
	uint16_t private_length;
	uint8_t private_data[LINK_MAX_PRIVATE_DATA];
};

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
};

struct link_failure {
	/* ROI_OK when the peer closed between segments. */
	roi_status status;
	/* What to send in a Terminate, which the link can still carry; else TERM_NONE. */
	enum term_code term;
	bool accepted; /* in start-up: the peer had accepted before it left */
	char cause[CAUSE_SIZE];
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
	/* Take the whole payload or none of it. Its length is at most `max_copied`. Payloads up to
	   LINK_WHOLE_PAYLOAD are always treated so. */
	LINK_SEND_COPY = 1 << 0,
	/* Take it even if there is no room. For finishing a segment, and for last words. */
	LINK_SEND_FORCE = 1 << 1,
};

/* Memory that a peer on this host may copy to or from by itself. */
struct link_grant {
	uint32_t stag;
	bool readable, writable;
	uint64_t offset; /* the tagged offset of the first byte */
	uint64_t length;
	void *memory;
};

struct link;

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

	/* Queues a segment, counting payload bytes in `*taken`. It may stay in the link until `flush`.
	 * LINK_AGAIN with `mid_segment` set means that it has started: the next call must bring the
	 * rest of its payload, and `segment` is then ignored. After LINK_BROKEN here or from `flush`,
	 * `receive` still gives what had arrived. */
	enum link_result (*send)(struct link *link, const struct segment *segment,
				 const struct iovec *iov, int count, unsigned flags, size_t *taken);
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
	 * peer can lose nothing by `destroy`. */
	enum link_result (*finish)(struct link *link);
	void (*destroy)(struct link *link);

	/* For a link that is `resumable`. */
	void (*steer)(struct link *link, const struct stream_steering *steering);

	/* Optional, all or none: copies across processes. */
	/* Publishes a grant, perhaps in place of an older one. */
	void (*grant)(struct link *link, const struct link_grant *grant);
	/* Withdraws the grant with this STag, or all with 0, and waits for a copy in progress. Unlike
	 * the others, it may be called at any time, and allocates nothing. */
	void (*revoke)(struct link *link, uint32_t stag);
	/* Does a whole Write or Read if the peer has granted it and is not polling; else does nothing.
	 */
	bool (*copy_direct)(struct link *link, bool write, uint32_t stag, uint64_t offset,
			    const struct iovec *iov, int count);
};

struct link {
	const struct link_ops *ops;
	/* Set by the owner before each handshake step and when the link changes hands. A link with
	 * descriptors of its own kicks it. Before a link closes `fd`, it ends the owner's watch. */
	struct actor *owner;
	/* Set by the owner, as in struct stream. They take effect at the next `check_health`. */
	uint32_t silence_limit_ms, retry_ms;

	/* What the owner should wait for; any call may change them. */
	int fd;		   /* or -1 */
	uint32_t events;   /* EPOLLIN, EPOLLOUT */
	uint64_t deadline; /* or 0 */
	bool has_input;	   /* so an owner that polls `fd` must come back whatever that says */

	union address local, peer;
	uint16_t lane; /* tells apart links that share those addresses; the same at both ends */
	const char *peer_identity; /* proven by TLS, or NULL */
	/* From LINK_STEP_REQUESTED; for the dialling end, from the answer. */
	struct link_offer peer_offer;
	bool extended; /* both ends are roi, and all of struct segment travels */

	/* From LINK_STEP_READY. */
	bool in_memory; /* `receive` costs no system call when idle */
	uint16_t ird, ord;
	uint32_t max_payload, max_copied; /* they may change between segments */
	/* MSNs that ready-to-receive messages used, on QUEUE_SEND and QUEUE_READ: 0 or 1. */
	uint8_t msns_sent[2], msns_received[2];

	const void *next_line; /* where the next segment will be written, if in memory; only a hint */

	bool resumable;
	uint32_t migrations; /* how often it has changed its path, and so its addresses */

	uint64_t silence; /* as in struct stream */

	bool has_early; /* after LINK_AGAIN from `receive` */
	bool mid_segment;
	bool outwaited; /* it broke only after the limits that its owner set */
	struct link_failure failure;
};

/* Where and how to dial or listen. */
struct link_place {
	roi_zone zone;
	union address local; /* may be no address when dialling */
	bool v6_only;
	bool share_port;
	bool any_port_will_do; /* to dial from, if that of `local` cannot be had */
	bool plain_ddp;	       /* no RDMAP above: no extension, and no ready-to-receive message */
	uint8_t traffic_class;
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
