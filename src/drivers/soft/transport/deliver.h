/* Taking segments from a queue pair's link, and handing each to the end that it concerns. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Takes what has come, within a budget. True if there was anything. With the queue pair's lock held. */
bool deliver(struct qp *qp);
