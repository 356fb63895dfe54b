/* The start-up machine of RFC 6581, which MPA and SCTP share: its phases, the negotiation of depths,
 * ready-to-receive (RTR) messages and roi's hello. Each link carries the Request and the Reply in its
 * own way, and lends the machine a way to send and receive segments. */
#pragma once

#include "link/link.h"
#include "wire/hello.h"
#include "wire/mpa.h"

enum phase {
	PHASE_DIAL, /* a pause before the next attempt */
	PHASE_OPEN,
	PHASE_REQUEST, /* this and the next five name what is awaited */
	PHASE_ANSWER,  /* the owner's */
	PHASE_REPLY,
	PHASE_RTR,
	PHASE_RTR_RESPONSE,
	PHASE_HELLO,
	PHASE_FLUSH, /* on a stream, start-up ends when its last bytes have left */
	PHASE_READY,
	PHASE_FAILED,
};

struct startup_ops {
	/* Queues a whole segment, room or not. */
	void (*send)(struct link *link, const struct segment *segment, const struct iovec *payload);
	enum link_result (*flush)(struct link *link); /* optional */
	enum link_result (*receive)(struct link *link, struct arrival *arrival);
	/* The Request has no flag for roi's extensions, so a mark in an RTR Read offers them. */
	bool marks_rtr;
};

/* It is freed once the link is ready. */
struct startup {
	const struct startup_ops *ops;
	struct link *link;
	enum phase phase;
	bool initiator, plain_ddp;
	bool extend;	   /* offer roi's extensions, or consent to them */
	bool peer_to_peer; /* the peer's flag: an RTR message is due */
	uint8_t rtr;	   /* enum mpa_rtr: the forms that may be used, and then the one that was */
	uint64_t patient_until, redial_pause;
	struct link_offer offer;
};

extern const struct segment startup_empty_write;

static inline enum phase startup_phase(const struct startup *startup)
{
	return startup ? startup->phase : PHASE_READY;
}

static inline struct address_text startup_peer(const struct startup *startup)
{
	return address_text(&startup->link->peer);
}

void startup_init(struct startup *startup, const struct startup_ops *ops, struct link *link,
		  bool plain_ddp);
void startup_initiate(struct startup *startup, const struct link_offer *offer, uint64_t patience_ns);
void startup_enter(struct startup *startup, enum phase phase);
enum link_step startup_outcome(const struct startup *startup);

/* Fails start-up, telling the peer in a Terminate unless `term` is TERM_NONE. */
void startup_abandon(struct startup *startup, roi_status status, enum term_code term,
		     const char *format, ...) PRINTF_LIKE(4) COLD;
/* The same, after the link has said LINK_BROKEN. */
void startup_abandon_broken(struct startup *startup);

/* The pause before a refused call is made again, or 0 if patience has run out. */
uint64_t startup_next_pause(struct startup *startup);

struct mpa_frame startup_compose_request(const struct startup *startup);
/* Takes a Request or a Reply as `peer_offer`. The private data must fit. */
void startup_take_offer(struct startup *startup, const struct mpa_frame *frame, bool enhanced);
/* Also sets `offer`, and the link's depths. */
struct mpa_frame startup_compose_reply(struct startup *startup, const struct link_offer *ours);

/* These are false if start-up has failed, or what they await has not come. */

/* Sets the initiator's depths, and sends the RTR message if one is due. */
bool startup_take_acceptance(struct startup *startup);
/* Answers an RTR Read, unless it is `marked`. */
bool startup_await_rtr(struct startup *startup, bool *marked);
/* The values in `hello` last until the next segment is received. */
bool startup_await_hello(struct startup *startup, bool has_sent_own, struct hello *hello);

/* It adds the version, and what `offer` says. */
void startup_send_hello(struct startup *startup, struct hello hello);
void startup_refuse_first_release(struct startup *startup);
bool startup_is_hello(const struct segment *segment);
