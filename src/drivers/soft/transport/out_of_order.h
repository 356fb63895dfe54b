/* Placement on arrival: segments that came ahead of their turn go straight into relaxed memory. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* For a link that `has_early`, once all that came in order has been taken. */
void place_out_of_order(struct qp *qp);
