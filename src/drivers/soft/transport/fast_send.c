#include "drivers/soft/transport/fast_send.h"

#include "drivers/soft/transport/request_header.h"
#include "drivers/soft/transport/segmenter.h"
#include "wire/bundle.h"

enum { LONGEST_BURST = 64, BUNDLE_SIZE = 2048 };

static inline bool can_start(const struct qp *qp)
{
	const struct outbound *out = &qp->out;

	return qp->progress.link->extended && !qp->progress.link->mid_segment && !out->offset &&
	       !out->window && !(out->must_rewind | out->awaits_receive | out->replay) &&
	       !qp->in.rejected && !qp->sq.halted &&
	       atomic_load_explicit(&qp->state, memory_order_relaxed) == ROI_QP_RTS;
}

/* The payload of a Send or Write of one piece and at most `longest` bytes, or NULL. */
ALWAYS_INLINE const void *payload_of(struct qp *qp, const struct request *request, uint32_t longest)
{
	if (UNLIKELY(request->opcode > ROI_OP_WRITE || request->length - 1 >= longest ||
		     (request->flags & (ROI_SEND_FENCE | ROI_SEND_INVALIDATE)) || request->status ||
		     request->injection))
		return NULL;
	if (request->flags & ROI_SEND_INLINE)
		return request->sge;
	return request->sge_count == 1 ? region_cache_memory(&qp->scope, 0, request->sge) : NULL;
}

static inline uint8_t ulp_of(const struct request *request, bool is_send)
{
	return (uint8_t)(RDMAP_VERSION_1 | (is_send ? send_opcode(request, false) : RDMAP_WRITE));
}

static inline uint8_t flags_of(const struct request *request, bool is_send)
{
	return (uint8_t)((is_send ? 0 : SEGMENT_TAGGED) | ack_flag(request) | immediate_flags(request));
}

static inline uint64_t immediate_of(const struct request *request)
{
	return request->flags & ROI_SEND_IMMEDIATE ? request->immediate : 0;
}

static inline bool send_alone(struct qp *qp)
{
	struct request *request = send_queue_at(&qp->sq, qp->sq.sent);
	const void *payload = payload_of(
		qp, request, MIN(qp->progress.link->max_payload, (uint32_t)LINK_WHOLE_PAYLOAD));

	if (!payload)
		return false;

	bool is_send = request->opcode == ROI_OP_SEND;
	struct segment header = {
		.ulp = ulp_of(request, is_send),
		.flags = flags_of(request, is_send),
		.immediate = immediate_of(request),
		.message_length = request->length,
		.target = qp->attr.type == ROI_QP_XRC_SEND ? request->remote_srq : 0,
	};

	if (is_send) {
		header.msn = qp->out.msn[QUEUE_SEND];
	} else {
		header.tagged_offset = request->remote_address;
		header.stag = request->remote_key;
	}
	if (!segmenter_send_short(qp, &header, payload, request->length))
		return false;
	qp->out.msn[QUEUE_SEND] += is_send;
	request->sequence = qp->out.sequence++;
	qp->sq.sent++;
	return true;
}

ALWAYS_INLINE size_t put_request(uint8_t *at, const struct request *request, const void *payload,
				 bool is_send)
{
	return bundle_put(at,
			  &(struct bundled){
				  .word = is_send ? immediate_of(request) : request->remote_address,
				  .stag = is_send ? 0 : request->remote_key,
				  .length = (uint16_t)request->length,
				  .ulp = ulp_of(request, is_send),
				  .flags = flags_of(request, is_send),
			  },
			  payload);
}

/* Fewer lines cross between the cores, and the link is called once. */
static bool send_bundle(struct qp *qp)
{
	uint64_t bundle[BUNDLE_SIZE / sizeof(uint64_t)];
	uint8_t *start = (uint8_t *)bundle, *at = start;
	uint32_t next = qp->sq.sent, lead = qp->out.sequence - next, sends = 0;

	for (; next != qp->sq.ring.end && at <= start + BUNDLE_SIZE - bundled_size(BUNDLED_LENGTH);
	     next++) {
		struct request *request = send_queue_at(&qp->sq, next);
		const void *payload = payload_of(qp, request, BUNDLED_LENGTH);

		if (UNLIKELY(!payload))
			break;
		if (request->opcode == ROI_OP_SEND) {
			at += put_request(at, request, payload, true);
			sends++;
		} else if (!(request->flags & ROI_SEND_IMMEDIATE)) {
			at += put_request(at, request, payload, false);
		} else {
			break;
		}
		request->sequence = next + lead;
	}

	size_t size = (size_t)(at - start);
	struct segment header = {.ulp = RDMAP_VERSION_1 | RDMAP_EXTENSION,
				 .queue = QUEUE_CONTROL,
				 .control = CONTROL_BUNDLE,
				 .message_length = (uint32_t)size};

	if (!size || !segmenter_send_short(qp, &header, bundle, (uint32_t)size))
		return false;
	qp->out.msn[QUEUE_SEND] += sends;
	qp->out.sequence = next + lead;
	qp->sq.sent = next;
	return true;
}

NEVER_INLINE bool send_several(struct qp *qp)
{
	bool bundles = qp->progress.link->in_memory && qp->attr.type != ROI_QP_XRC_SEND;
	unsigned count = 0;

	while (count < LONGEST_BURST && qp->sq.sent != qp->sq.ring.end &&
	       ((bundles && send_bundle(qp)) || send_alone(qp)))
		count++;
	return count;
}

bool fast_send(struct qp *qp)
{
	if (UNLIKELY(!can_start(qp)))
		return false;

	bool sent = qp->sq.ring.end - qp->sq.sent == 1 ? send_alone(qp) : send_several(qp);

	region_cache_finish(&qp->holds);
	return sent;
}
