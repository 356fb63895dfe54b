/* Turning requests, responses and acknowledgements into segments. With the queue pair's lock held. */
#pragma once

#include "drivers/soft/transport/fast_send.h"

/* Sends what it can, within a budget, and an acknowledgement that is owed if `acknowledge`. */
void transmit(struct qp *qp, bool acknowledge);

/* The same after a post. The new requests gather in the link if progress_gathers() says so. */
void transmit_posted(struct qp *qp);

/* In a stream of short posts to a link in memory, several wait to go as one burst. Like anything that
 * is gathered, they go at the next poll or when the lease ends. False if `last` must go now. */
static inline bool transmit_defer(struct qp *qp, const struct request *last)
{
	/* With this many requests unacknowledged, posts are a stream; and this many make a burst. */
	enum { STREAM_DEPTH = 4, BURST = 32 };
	struct progress_source *source = &qp->progress;

	/* The program's next posts may depend on a signalled one's completion. */
	if ((last->flags & (ROI_SEND_SIGNALED | ROI_SEND_FENCE | ROI_SEND_INVALIDATE)) ||
	    qp->out.sequence - qp->out.acked < STREAM_DEPTH || qp->sq.ring.end - qp->sq.sent >= BURST ||
	    last->length - 1 >= BUNDLED_LENGTH || progress_owner(source->host) != OWNER_POLLER ||
	    !source->link->in_memory || qp->out.window || source->output >= OUTPUT_BLOCKED)
		return false;
	if (UNLIKELY(source->output == OUTPUT_IDLE)) {
		progress_set_output(source, OUTPUT_GATHERING);
		qp->out.unflushed = true;
		progress_rearm(source);
	}
	return true;
}

/* Gives the link the posts that were waiting for a burst, before sending stops. */
void transmit_deferred(struct qp *qp);

/* Gives the link a segment of the oldest response, if it is between messages and has room. */
void transmit_responses(struct qp *qp);

/* Whether anything but an acknowledgement waits to be sent. */
bool transmit_is_due(struct qp *qp);

/* Ends the link's output: the Terminate, or else what is owed and
 * perhaps a goodbye. It leaves the link fit only for closing. */
void transmit_last_words(struct qp *qp, bool goodbye);
