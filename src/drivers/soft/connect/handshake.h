/* Links in start-up. Everything here, callbacks included, runs with the control lock held, and but for
 * handshake_dial() with no source's. */
#pragma once

#include "base/log.h"
#include "link/link.h"

struct handshake;

/* After `ready` or `failed` the handshake is gone. */
struct handshake_ops {
	/* Takes over the link. */
	void (*ready)(void *owner, struct handshake *handshake, struct link *link);
	/* `link->failure` says why. */
	void (*failed)(void *owner, struct handshake *handshake, const struct link *link);
};

/* Where an acceptor's callers wait until their requests are claimed. */
struct lobby {
	struct list callers; /* oldest first */
	uint32_t count;
	/* Must claim, reject, release or put off the request. */
	void (*hear)(struct lobby *lobby, struct handshake *handshake);
};

struct handshake {
	struct actor actor;
	struct link *link; /* NULL once it has ended */
	const struct handshake_ops *ops;
	void *owner;
	struct lobby *lobby; /* or NULL */
	struct list node;    /* in the lobby, and then free for the owner's use */
	uint32_t timeout_ms;
	uint64_t deadline;
	struct link_offer *offer; /* this end's, kept only for a capture */
	bool dialled, waits_for_program;
	bool is_put_off; /* by the acceptor's handler */
};

/* Whether connections between roi ends are channels of trunks. */
bool trunks_are_used(void);

/* Starts dialling. See link_dial(), which takes over `port`. */
struct dial {
	const struct nic *nic; /* NULL if it is for none in particular */
	struct link_place place;
	struct link_port *port;
	union address peer; /* no address: a link to itself */
	struct link_offer offer;
	uint64_t patience_ns;
	uint32_t timeout_ms;
	/* The timeout covers only the host's answer. A roi peer that runs times the rest itself. */
	bool waits_for_program;
	bool can_wait; /* a moment for others, unless its actor is kicked */
};

/* Fails if the settings forbid the call, as handshake_dial() would. */
roi_status handshake_check_interface(const struct dial *dial);

roi_status handshake_dial(const struct dial *dial, const struct handshake_ops *ops, void *owner,
			  struct handshake **handshake);

/* Takes over the link of a caller. NULL if there is no memory. */
struct handshake *handshake_admit(struct link *link, struct lobby *lobby);

/* From now. */
void handshake_set_timeout(struct handshake *handshake, uint32_t timeout_ms);

/* Gives a request an owner, and the connect-timeout setting from now. */
void handshake_claim(struct handshake *handshake, const struct handshake_ops *ops, void *owner);

/* Accepts a claimed request. The result comes later, never during this call. */
void handshake_accept(struct handshake *handshake, const struct link_offer *offer);

/* Takes the next step now, which spares a thread's wake-up. The result may come during this call. */
void handshake_hurry(struct handshake *handshake);

/* These three end the handshake with no callback. The first gives up its link to the caller. */
struct link *handshake_release(struct handshake *handshake);
void handshake_reject(struct handshake *handshake, const void *private_data, size_t length);
void handshake_cancel(struct handshake *handshake);

/* Ends it as a failure. */
void handshake_give_up(struct handshake *handshake, roi_status status, const char *cause);

void handshake_log_failure(enum log_level level, const struct link *link, bool dialled);

/* Leaves a request with its acceptor, which offers it again after acceptor_wake(), and rejects it after
 * the connect-timeout setting. */
void handshake_put_off(struct handshake *handshake);
