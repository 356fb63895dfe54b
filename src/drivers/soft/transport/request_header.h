/* What a request puts in its segments' headers, whether it goes by a burst or step by step. */
#ifndef ROI_SOFT_REQUEST_HEADER_H
#define ROI_SOFT_REQUEST_HEADER_H

#include "drivers/soft/queues/qp.h"

static inline enum rdmap_opcode send_opcode(const struct request *request, bool invalidates)
{
	if (request->flags & ROI_SEND_SOLICITED)
		return invalidates ? RDMAP_SEND_SOLICITED_INVALIDATE : RDMAP_SEND_SOLICITED;
	return invalidates ? RDMAP_SEND_INVALIDATE : RDMAP_SEND;
}

/* These two are for roi ends only. */

static inline uint8_t ack_flag(const struct request *request)
{
	return request->flags & ROI_SEND_SIGNALED ? SEGMENT_WANTS_ACK : 0;
}

static inline uint8_t immediate_flags(const struct request *request)
{
	if (LIKELY(!(request->flags & ROI_SEND_IMMEDIATE)))
		return 0;
	return SEGMENT_IMMEDIATE | (request->flags & ROI_SEND_SOLICITED ? SEGMENT_SOLICITED : 0);
}

#endif
