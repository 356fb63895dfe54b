/* DDP (RFC 5041) alone, for protocols that do not need RDMAP.
 *
 * A stream is a queue pair of type ROI_QP_DDP, connected like any other. Its messages are delivered in
 * the order sent. Each carries the bits that DDP reserves for the upper protocol, and completes at the
 * source as ROI_OP_WRITE if it is tagged and ROI_OP_SEND if not. */
#ifndef ROI_DDP_H
#define ROI_DDP_H

#include <roi/work.h>

ROI_BEGIN_DECLS

/* Queues of untagged buffers, numbered from 0. */
#define ROI_DDP_QUEUES 4

typedef struct roi_ddp_header {
	bool tagged;
	uint8_t ulp_byte;
	uint16_t queue;	   /* untagged, when sending */
	uint32_t ulp_word; /* untagged */
	uint32_t stag;	   /* tagged: the remote key of a region that the sink lets peers write */
	uint32_t reserved;
	uint64_t offset; /* tagged, when sending: the address in that region */
} roi_ddp_header;

/* Posts a buffer for the next untagged message on `queue`. Tagged messages need none. It refuses as
 * roi_post_receive() does, with ROI_INVALID another type of queue pair, and with ROI_LIMIT a queue past
 * the last. */
ROI_API roi_status roi_ddp_post_buffer(roi_qp *stream, uint64_t id, uint32_t queue, const roi_sge *sge,
				       uint32_t sge_count);

/* Posts a message. `flags` may hold ROI_SEND_SIGNALED and ROI_SEND_INLINE. It refuses likewise, and as
 * roi_post_send() does. */
ROI_API roi_status roi_ddp_send(roi_qp *stream, uint64_t id, const roi_ddp_header *header,
				const roi_sge *sge, uint32_t sge_count, uint32_t flags);

/* If the completion delivers a message, gives its header and returns true. An untagged message is in
 * the buffer that the completion's `id` names. */
ROI_API bool roi_ddp_delivered(const roi_completion *completion, roi_ddp_header *header);

ROI_END_DECLS

#endif
