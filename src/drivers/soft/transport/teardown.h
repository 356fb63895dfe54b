/* Taking a queue pair to the error state: its last words, the link's closing, and the flush. Nothing
 * else takes a link away, and neither of these is called from a step that uses it. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* Carries out what queues/failure.h recorded. It is the progress source's `on_failure`. */
void qp_tear_down(struct progress_source *source) COLD;

/* At the program's wish, which the peer hears of as an orderly end. After qp_lock(). */
void qp_shut_down(struct qp *qp);
