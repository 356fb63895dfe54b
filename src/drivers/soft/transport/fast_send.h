/* The quick way out for short Sends and Writes between roi ends. It fails nothing: whatever is out of
 * the ordinary is left for requester_step(). With the queue pair's lock held. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Up to this length, a request can share a segment with others on a link in memory. */
enum { BUNDLED_LENGTH = 256 };

/* Sends the run of short requests that is next, and says whether there was one. */
bool fast_send(struct qp *qp);
