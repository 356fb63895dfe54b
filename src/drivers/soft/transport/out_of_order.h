/* Placement on arrival: segments that came ahead of their turn go straight into relaxed memory. */
#ifndef ROI_SOFT_OUT_OF_ORDER_H
#define ROI_SOFT_OUT_OF_ORDER_H

#include "drivers/soft/queues/qp.h"

/* For a link that `has_early`, once all that came in order has been taken. */
void place_out_of_order(struct qp *qp);

#endif
