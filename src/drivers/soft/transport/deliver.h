/* Taking segments from a queue pair's link, and handing each to the end that it concerns. */
#ifndef ROI_SOFT_DELIVER_H
#define ROI_SOFT_DELIVER_H

#include "drivers/soft/queues/qp.h"

/* Takes what has come, within a budget. True if there was anything. With the queue pair's lock held. */
bool deliver(struct qp *qp);

#endif
