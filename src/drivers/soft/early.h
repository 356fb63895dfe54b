/* Placement on arrival: segments that came ahead of their turn go straight into relaxed memory. */
#ifndef ROI_SOFT_EARLY_H
#define ROI_SOFT_EARLY_H

#include "drivers/soft/qp.h"

/* For a link that `has_early`, once all that came in order has been taken. */
void place_early(struct qp *qp);

#endif
