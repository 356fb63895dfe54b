/* Turning requests, responses and acknowledgements into segments. With the queue pair's lock held. */
#ifndef ROI_SOFT_TRANSMIT_H
#define ROI_SOFT_TRANSMIT_H

#include "drivers/soft/qp.h"

/* Sends what it can, within a budget, and an acknowledgement that is owed if `acknowledge`. */
void transmit(struct qp *qp, bool acknowledge);

/* The same after a post. While earlier requests are unacknowledged and a poll is sure to come, it lets
 * the new ones gather in the link. */
void transmit_posted(struct qp *qp, uint32_t count);

/* Gives the link the posts that were waiting for a burst, before sending stops. */
void transmit_deferred(struct qp *qp);

/* Gives the link a segment of the oldest response, if it is between messages. */
void transmit_responses(struct qp *qp);

/* Whether anything but an acknowledgement waits to be sent. */
bool transmit_is_due(struct qp *qp);

/* Ends the link's output: the segment in progress, and then the Terminate, or else what is owed and
 * perhaps a goodbye. It leaves the link fit only for closing. */
void transmit_last_words(struct qp *qp, bool goodbye);

#endif
