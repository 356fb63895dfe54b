/* Handing out queue pair numbers, and the listeners that they lead to (queues/qp.h). */
#pragma once

#include "drivers/soft/connect/acceptor.h"
#include "drivers/soft/queues/qp.h"

/* `take_request` serves the listeners. */
void qpn_start(request_handler *take_request);

/* These nine are called with the control lock held. */

/* Gives `count` queue pairs, a power of two, consecutive numbers. */
roi_status qpn_assign(struct qp *const *qps, uint32_t count);
void qpn_release(const struct qp *qp);

/* The ports are only reserved until a peer may need to call one. This has them all listen, for good. */
roi_status qpn_take_calls(void);

/* As in struct trunk_hooks. */
uint16_t qpn_hold_port(bool may_start);
void qpn_release_port(uint16_t port);

/* Whether some process of this host has the number's port, listening or not. */
bool qpn_is_held_here(uint32_t qp_number);

/* Closes the listeners that have no queue pair. */
void qpn_trim(void);
void qpn_each(void (*visit)(struct qp *qp, void *context), void *context);

/* The queue pair with the lowest number that is at least this, or NULL. */
struct qp *qpn_first_from(uint32_t qp_number);

/* The queue pair with a reference held, or NULL. Any lock may be held. */
struct qp *qpn_get(uint32_t qp_number);

/* Whether the number's listener is this process's. */
bool qpn_is_ours(uint32_t qp_number);
