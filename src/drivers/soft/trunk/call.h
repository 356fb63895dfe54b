/* Dialling a carrier, and taking it through its start-up. With the control lock held. */
#pragma once

#include "link/link.h"

struct call;

/* The call is over. It takes over the link if that `is_ready`, and otherwise `link->failure` says why.
 */
typedef void call_outcome(void *context, struct call *call, struct link *link, bool is_ready);

/* As link_dial(). It has no timeout of its own. */
roi_status call_start(const struct link_place *place, const union address *peer,
		      const struct link_offer *offer, uint64_t patience_ns, call_outcome *outcome,
		      void *context, struct call **call);

/* With no outcome. NULL is ignored. */
void call_cancel(struct call *call);

/* It has a port once the peer's host has answered. */
const union address *call_local(const struct call *call);
