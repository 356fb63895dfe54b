#include "drivers/soft/queues/send_queue.h"

#include "base/opcode.h"
#include "drivers/soft/queues/failure.h"

const char *request_name(const struct request *request)
{
	return opcode_names[request->opcode];
}

roi_status send_queue_create(struct send_queue *queue, const roi_qp_attr *attr)
{
	size_t room = MAX(attr->send_sge * sizeof(roi_sge), (attr->inline_size + 7) & ~7U);

	if (attr->type == ROI_QP_UD)
		room += sizeof(struct destination);
	queue->ring.stride = (uint32_t)(sizeof(struct request) + room);
	return ring_resize(&queue->ring, attr->send_requests);
}

/* Frees what the requests from this one on still own. */
COLD static void drop_from(struct send_queue *queue, uint32_t index)
{
	for (; index != queue->ring.end; index++) {
		struct request *request = send_queue_at(queue, index);

		if (request->opcode == ROI_OP_FAST_REGISTER)
			fast_register_drop(&request->fast_register);
	}
}

void send_queue_take_back(struct send_queue *queue, uint32_t count)
{
	drop_from(queue, queue->ring.end - count);
	queue->ring.end -= count;
}

/* It sets a timer for the end of the wait. */
COLD static bool is_delayed(struct qp *qp, struct request *request)
{
	if (clock_now() >= request->not_before)
		request->injection &= (uint8_t)~INJECTED_DELAY;
	else
		actor_wake_by(&qp->progress.actor, request->not_before);
	return request->injection & INJECTED_DELAY;
}

struct request *send_queue_next(struct qp *qp)
{
	const struct send_queue *queue = &qp->sq;
	roi_qp_state state = qp_state(qp);
	uint32_t end = state == ROI_QP_RTS     ? queue->ring.end
		       : state == ROI_QP_DRAIN ? queue->drain_end
					       : queue->sent;

	if (queue->sent == end || queue->halted)
		return NULL;

	struct request *request = send_queue_at(queue, queue->sent);

	return UNLIKELY(request->injection & INJECTED_DELAY) && is_delayed(qp, request) ? NULL
											: request;
}

void send_queue_halt(struct qp *qp, roi_wc_status status, const char *cause)
{
	struct request *request = send_queue_at(&qp->sq, qp->sq.sent++);

	if (!request->status)
		qp_report(qp, "%s %#llx failed: %s", request_name(request),
			  (unsigned long long)request->id, cause);
	request->status = (uint8_t)status;
	qp->sq.halted = true;
	/* An unreliable connection outlives a message that is cut short. The next says that it is new.
	 */
	if (qp->out.offset && !qp_is_reliable(qp))
		qp_set_requester(qp, REQUESTER_REPLAYING);
	qp->out.offset = 0;
	qp->out.immediate_is_next = false;
}

ALWAYS_INLINE void complete(struct qp *qp, const struct request *request, roi_wc_status status)
{
	qp->sq.ring.first = qp->sq.completed;
	qp_complete(qp, qp->send_cq,
		    &(roi_completion){
			    .id = request->id,
			    .status = status,
			    .opcode = request->opcode,
			    .length = request->length,
			    .flags = request->flags & ROI_SEND_IMMEDIATE ? ROI_WC_IMMEDIATE : 0,
		    });
}

/* Passes over acknowledged Sends and Writes that give no completion, which make up most of a stream. */
static inline void pass_unsignalled(struct qp *qp)
{
	const struct ring ring = qp->sq.ring;
	uint32_t at = qp->sq.completed, sent = qp->sq.sent, acked = qp->out.acked;
	uint64_t bytes = 0;

	for (; at != sent; at++) {
		const struct request *request = ring_at(&ring, at);

		if (request->opcode > ROI_OP_WRITE || (request->flags & ROI_SEND_SIGNALED) ||
		    request->status || request->done || (int32_t)(acked - request->sequence) <= 0)
			break;
		bytes += request->length;
	}
	qp->counters.messages_sent += at - qp->sq.completed;
	qp->counters.bytes_sent += bytes;
	qp->sq.completed = at;
}

/* Gives the status of a failed request that is next to complete. */
static inline roi_wc_status complete_finished(struct qp *qp)
{
	struct send_queue *queue = &qp->sq;

	while (queue->completed != queue->sent) {
		const struct request *request = send_queue_at(queue, queue->completed);

		if (UNLIKELY(request->status))
			return request->status;
		if (!request->done && (request_has_response(request) ||
				       (int32_t)(qp->out.acked - request->sequence) <= 0))
			break;
		queue->completed++;
		if (LIKELY(!request_is_local(request))) {
			qp->counters.messages_sent++;
			*(request->opcode == ROI_OP_READ ? &qp->counters.bytes_read
							 : &qp->counters.bytes_sent) += request->length;
		}
		if (request->flags & ROI_SEND_SIGNALED)
			complete(qp, request, ROI_WC_OK);
		else
			pass_unsignalled(qp);
	}
	return ROI_WC_OK;
}

/* An unreliable queue pair goes on receiving: InfiniBand, 10.3.1.6. */
COLD static void enter_send_error(struct qp *qp)
{
	if (qp_is_reliable(qp)) {
		qp_fail_locally(qp, ROI_WC_FLUSHED);
		return;
	}
	qp_set_state(qp, ROI_QP_SEND_ERROR);
	qp->params.draining = false;
	send_queue_flush(qp, ROI_WC_FLUSHED);
}

/* In the order of posting: RFC 5040, 5.5. */
void send_queue_retire(struct qp *qp)
{
	assert(qp->sq.sent - qp->sq.completed <= qp->sq.ring.end - qp->sq.completed);
	if (UNLIKELY(complete_finished(qp))) {
		enter_send_error(qp);
	} else if (UNLIKELY(qp->params.draining) && qp->sq.completed == qp->sq.drain_end) {
		qp->params.draining = false;
		if (qp->params.notify_drained)
			roi_driver_event(qp->handle, ROI_QP_DRAINED_EVENT, ROI_OK);
	}
}

/* A request that has failed keeps its status, even behind earlier ones that are flushed. */
void send_queue_flush(struct qp *qp, roi_wc_status status)
{
	struct send_queue *queue = &qp->sq;
	roi_wc_status own = complete_finished(qp);

	drop_from(queue, queue->completed);
	for (status = own ? own : status; queue->completed != queue->ring.end;
	     status = ROI_WC_FLUSHED) {
		bool has_failed = queue->halted && queue->completed + 1 == queue->sent &&
				  status == ROI_WC_FLUSHED;
		const struct request *request = send_queue_at(queue, queue->completed++);

		complete(qp, request, has_failed ? request->status : status);
	}
	send_queue_drop_all(queue);
}

void send_queue_drop_all(struct send_queue *queue)
{
	drop_from(queue, queue->completed);
	queue->ring.first = queue->completed = queue->sent = queue->drain_end = queue->ring.end;
	queue->halted = false;
}
