/* Queue pair numbers. The top 16 bits are a port that this process listens on, so that a number leads a
 * peer here; the low 8 pick one of that listener's queue pairs. */
#ifndef ROI_SOFT_NUMBERS_H
#define ROI_SOFT_NUMBERS_H

#include "drivers/soft/qp.h"

enum { QP_INDEX_BITS = 8 };

static inline uint16_t number_port(uint32_t qp_number)
{
	return (uint16_t)(qp_number >> QP_INDEX_BITS);
}

void numbers_start(void);

/* These five are called with the control lock held. */

/* Gives `count` queue pairs, a power of two, consecutive numbers. */
roi_status numbers_assign(struct qp *const *qps, uint32_t count);
void numbers_release(const struct qp *qp);

/* Closes the listeners that have no queue pair. */
void numbers_trim(void);
void numbers_each(void (*visit)(struct qp *qp, void *context), void *context);

/* The queue pair with the lowest number that is at least this, or NULL. */
struct qp *numbers_first_from(uint32_t qp_number);

/* The queue pair with a reference held, or NULL. Any lock may be held. */
struct qp *numbers_hold(uint32_t qp_number);

/* Whether the number's listener is this process's. */
bool numbers_are_ours(uint32_t qp_number);

#endif
