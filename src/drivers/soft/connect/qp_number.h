/* Queue pair numbers. The top 16 bits are a port that this process listens on, so that a number leads a
 * peer here; the low 8 pick one of that listener's queue pairs. */
#ifndef ROI_SOFT_QP_NUMBER_H
#define ROI_SOFT_QP_NUMBER_H

#include "drivers/soft/queues/qp.h"

enum { QP_INDEX_BITS = 8 };

static inline uint16_t qpn_listener_port(uint32_t qp_number)
{
	return (uint16_t)(qp_number >> QP_INDEX_BITS);
}

void qpn_start(void);

/* These five are called with the control lock held. */

/* Gives `count` queue pairs, a power of two, consecutive numbers. */
roi_status qpn_assign(struct qp *const *qps, uint32_t count);
void qpn_release(const struct qp *qp);

/* Closes the listeners that have no queue pair. */
void qpn_trim(void);
void qpn_each(void (*visit)(struct qp *qp, void *context), void *context);

/* The queue pair with the lowest number that is at least this, or NULL. */
struct qp *qpn_first_from(uint32_t qp_number);

/* The queue pair with a reference held, or NULL. Any lock may be held. */
struct qp *qpn_get(uint32_t qp_number);

/* Whether the number's listener is this process's. */
bool qpn_is_ours(uint32_t qp_number);

#endif
