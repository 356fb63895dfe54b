#include "drivers/soft/transport/fast_send.h"

#include "drivers/soft/transport/request_header.h"
#include "drivers/soft/transport/segmenter.h"
#include "wire/bundle.h"

enum { LONGEST_BURST = 64, BUNDLE_SIZE = 2048 };

/* By members: a joint load that covers a flag just written waits for every earlier store, the ring's
 * too. */
static inline bool can_start(const struct qp *qp)
{
	const volatile struct outbound *out = &qp->out;

	return qp->progress.link->extended && !out->offset && !out->window &&
	       out->state == REQUESTER_SENDING && qp->in.state != RESPONDER_TERMINATING &&
	       !qp->sq.halted && qp_state(qp) == ROI_QP_RTS;
}

/* The payload of a Send or Write of one piece and at most `longest` bytes, or NULL. */
ALWAYS_INLINE const void *payload_of(struct qp *qp, const struct request *request, uint32_t longest)
{
	const volatile struct request *fresh = request;

	if (UNLIKELY(request->opcode > ROI_OP_WRITE || request->length - 1 >= longest ||
		     (request->flags & (ROI_SEND_FENCE | ROI_SEND_INVALIDATE)) || fresh->status ||
		     fresh->injection))
		return NULL;
	if (request->flags & ROI_SEND_INLINE)
		return request->sge;
	return request->sge_count == 1
		       ? region_cache_memory(&qp->regions, qp->scope.pd, 0, request->sge)
		       : NULL;
}

static inline bool send_alone(struct qp *qp)
{
	struct request *request = send_queue_at(&qp->sq, qp->sq.sent);
	const void *payload = payload_of(
		qp, request, MIN(qp->progress.link->max_payload, (uint32_t)LINK_WHOLE_PAYLOAD));

	if (!payload)
		return false;

	int queue = request->opcode == ROI_OP_SEND ? QUEUE_SEND : TAGGED;
	struct segment header = {0};

	data_header(&header, qp, request, queue, true);
	if (!segmenter_send_short(qp, &header, payload, request->length))
		return false;
	request_sent(qp, request, queue);
	return true;
}

ALWAYS_INLINE size_t put_request(uint8_t *at, const struct qp *qp, const struct request *request,
				 const void *payload, int queue)
{
	struct segment header = {.length = request->length};

	data_header(&header, qp, request, queue, true);
	return bundle_put(at,
			  &(struct bundled){
				  .word = queue == TAGGED ? header.tagged_offset : header.immediate,
				  .stag = header.stag,
				  .length = (uint16_t)header.length,
				  .ulp = header.ulp,
				  .flags = header.flags,
			  },
			  payload);
}

/* Fewer lines cross between the cores, and the link is called once: 1.6 times the rate at 8 bytes. */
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
			at += put_request(at, qp, request, payload, QUEUE_SEND);
			sends++;
		} else if (!(request->flags & ROI_SEND_IMMEDIATE)) {
			at += put_request(at, qp, request, payload, TAGGED);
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

	region_cache_finish(&qp->regions);
	return sent;
}
