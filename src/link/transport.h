/* A transport makes links: it has ports, listens and dials. choose/ picks one by the settings. */
#pragma once

#include "link/link.h"

struct link_port {
	const struct link_transport *transport;
	struct link_place place; /* with the port that was bound */
	int fd;
	void *state; /* the transport's own */
};

/* Each does what the call of that name in link.h does. */
struct link_transport {
	/* Sets `fd`, and the port's number in `place`. */
	roi_status (*open)(struct link_port *port);
	/* Optional. `fd` is closed afterwards. */
	void (*close)(struct link_port *port);
	roi_status (*listen)(struct link_port *port);
	struct link *(*accept)(struct link_port *port);
	/* `port` may be NULL, and stays the caller's. */
	roi_status (*dial)(const struct link_place *place, struct link_port *port,
			   const union address *peer, const struct link_offer *offer,
			   uint64_t patience_ns, struct link **link);
};

/* `place`, for a link whose payloads always arrive whole. */
static inline enum link_result link_place_nothing(struct link *link, const struct iovec *iov, int count,
						  size_t *placed)
{
	(void)link, (void)iov, (void)count;
	*placed = 0;
	return LINK_DONE;
}

/* MPA on a stream, which may move to shared memory during start-up. */
extern const struct link_transport mpa_transport;

roi_status mpa_open_loop(struct link **link);
