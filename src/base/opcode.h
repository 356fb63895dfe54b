/* What messages call each operation of a send queue. */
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
};
