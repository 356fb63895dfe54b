/* The operations of a send queue: what messages call each, and which never reach the peer. */
#pragma once

#include <roi/work.h>

static const char *const opcode_names[] = {
	[ROI_OP_SEND] = "Send",
	[ROI_OP_WRITE] = "Write",
	[ROI_OP_READ] = "Read",
	[ROI_OP_FETCH_ADD] = "fetch-and-add",
	[ROI_OP_COMPARE_SWAP] = "compare-and-swap",
	[ROI_OP_BIND] = "window bind",
	[ROI_OP_INVALIDATE] = "local invalidation",
	[ROI_OP_FAST_REGISTER] = "fast registration",
	[ROI_OP_ATOMIC_WRITE] = "Atomic Write",
	[ROI_OP_FLUSH] = "Flush",
};

static inline bool opcode_is_local(unsigned opcode)
{
	return opcode >= ROI_OP_BIND && opcode <= ROI_OP_FAST_REGISTER;
}
