/* Faults on purpose, as the fault setting asks. Each rule counts its own occasions, and a share is a
 * function of that count and the seed, so a program that does the same gets the same faults. */
#ifndef ROI_SOFT_INJECT_H
#define ROI_SOFT_INJECT_H

#include "base/fault_spec.h"
#include "drivers/soft/queues/qp.h"

/* What is to happen to a request when its turn comes. */
enum injection {
	INJECTED_NOTHING,
	INJECTED_DELAY = 1 << 0,
	INJECTED_DROP = 1 << 1,
	INJECTED_BREAK = 1 << 2,
};

extern bool injecting;
extern atomic_bool injected_outage; /* the port is down */

void inject_start(void);

/* Starts the rules' timers, at the first opening of the device. */
roi_status inject_start_timers(void);

/* Puts calls that may fail on purpose in place of some operations. */
void inject_into_ops(roi_driver_ops *ops);

/* Not ROI_OK, with a message, if the call or the dial is to fail. */
roi_status inject_verb(enum fault_verb verb);
roi_status inject_dial(void);

/* These are called with the queue pair's lock held. */

/* Decides the fate of a request that is being posted. */
void inject_into_request(struct qp *qp, struct request *request);

/* Whether the next request must still wait. It sets a timer for the end of the wait. */
bool inject_holds_back(struct qp *qp, struct request *request);

/* Carries out the next request's fate. True if the request has thereby been dealt with. */
bool inject_fate(struct qp *qp, struct request *request);

#endif
