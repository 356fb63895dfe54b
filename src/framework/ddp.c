/* Bare DDP messages, as requests on a queue pair. */
#include "framework/objects/handles.h"

/* Where the upper protocol's byte sits in `immediate`, above its word. */
enum { ULP_BYTE_SHIFT = 32 };

static roi_status check_stream(const roi_qp *stream, uint32_t queue)
{
	if (!stream || stream->type != ROI_QP_DDP)
		return fail(ROI_INVALID, "a DDP stream is a queue pair of type ROI_QP_DDP");
	return check_limit(queue, ROI_DDP_QUEUES - 1, "queue");
}

roi_status roi_ddp_post_buffer(roi_qp *stream, uint64_t id, uint32_t queue, const roi_sge *sge,
			       uint32_t sge_count)
{
	TRY(check_stream(stream, queue));
	return roi_post_receive(stream, &(roi_receive){id, sge, sge_count, queue}, 1, NULL);
}

roi_status roi_ddp_send(roi_qp *stream, uint64_t id, const roi_ddp_header *header, const roi_sge *sge,
			uint32_t sge_count, uint32_t flags)
{
	roi_send request = {.id = id, .flags = flags, .sge = sge, .sge_count = sge_count};

	CHECK_GIVEN(header);
	TRY(check_stream(stream, header->tagged ? 0 : header->queue));
	TRY(check_flags(flags, ROI_SEND_SIGNALED | ROI_SEND_INLINE, "flags"));
	request.immediate = (uint64_t)header->ulp_byte << ULP_BYTE_SHIFT;
	if (header->tagged) {
		request.opcode = ROI_OP_WRITE;
		request.remote_key = header->stag;
		request.remote_address = header->offset;
	} else {
		request.opcode = ROI_OP_SEND;
		request.remote_srq = header->queue;
		request.immediate |= header->ulp_word;
	}
	return roi_post_send(stream, &request, 1, NULL);
}

bool roi_ddp_delivered(const roi_completion *completion, roi_ddp_header *header)
{
	bool tagged = completion->opcode == ROI_OP_RECEIVE_WRITE;

	if (completion->status != ROI_WC_OK || (!tagged && completion->opcode != ROI_OP_RECEIVE))
		return false;
	*header = (roi_ddp_header){
		.tagged = tagged,
		.ulp_byte = (uint8_t)(completion->immediate >> ULP_BYTE_SHIFT),
		.ulp_word = tagged ? 0 : (uint32_t)completion->immediate,
		.stag = tagged ? (uint32_t)completion->id : 0,
	};
	return true;
}
