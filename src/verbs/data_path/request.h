/* The parts of a send request that ibv_post_send() and the ibv_wr_* calls translate alike. */
#pragma once

#include "verbs/data_path/calls.h"

#include <endian.h>

_Static_assert(sizeof(struct ibv_sge) == sizeof(roi_sge) &&
		       offsetof(struct ibv_sge, length) == offsetof(roi_sge, length) &&
		       offsetof(struct ibv_sge, lkey) == offsetof(roi_sge, key),
	       "scatter lists pass through uncopied");
_Static_assert(SAME(IBV_SEND_SOLICITED, ROI_SEND_SOLICITED) && SAME(IBV_SEND_INLINE, ROI_SEND_INLINE),
	       "these flags pass through unchanged");

static inline uint32_t request_flags(unsigned flags)
{
	return (flags & IBV_SEND_SIGNALED ? ROI_SEND_SIGNALED : 0) |
	       (flags & IBV_SEND_FENCE ? ROI_SEND_FENCE : 0) |
	       (flags & (IBV_SEND_SOLICITED | IBV_SEND_INLINE));
}

static inline void request_set_atomic(roi_send *request, uint64_t operand, uint64_t compare)
{
	request->atomic.operand = operand;
	request->atomic.compare = compare;
	request->atomic.operand_mask = 0;
	request->atomic.compare_mask = 0;
}

/* A missing address handle is for the device to refuse. */
static inline void request_set_datagram(roi_send *request, struct ibv_ah *ah, uint32_t qp_number,
					uint32_t qkey)
{
	request->datagram.ah = ah ? FACE(ah, ah)->handle : NULL;
	request->datagram.qp_number = qp_number;
	request->datagram.qkey = qkey;
}

static inline void request_set_bind(roi_send *request, struct ibv_mw *mw, uint32_t key,
				    const struct ibv_mw_bind_info *info)
{
	request->sge_count = 0;
	request->bind.mw = FACE(mw, mw)->handle;
	request->bind.address = info->addr;
	request->bind.length = info->length;
	request->bind.region_key = info->mr ? info->mr->lkey : 0;
	request->bind.access = info->mw_access_flags & REMOTE_ACCESS;
	request->bind.key_tag = (uint8_t)key;
	request->bind.zero_based = info->mw_access_flags & IBV_ACCESS_ZERO_BASED;
}
