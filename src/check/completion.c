/* Completion queues, and matching what they give with the requests that were posted. */
#include "base/settings.h"
#include "check/records.h"

static struct request *oldest_with_id(const struct work_queue *queue, const roi_completion *completion)
{
	LIST_EACH(node, &queue->requests) {
		struct request *request = CONTAINER_OF(node, struct request, link);

		if (request->id == completion->id && (request->signalled || completion->status))
			return request;
	}
	return NULL;
}

static struct request *find_receive(const struct completion_queue *cq, const struct queue_pair *qp,
				    const roi_completion *completion)
{
	struct request *request =
		qp ? oldest_with_id(qp->shared ? &qp->shared->receives : &qp->receives, completion)
		   : NULL;

	LIST_EACH(node, &cq->xrc_queues)
		if (!request)
			request = oldest_with_id(
				&CONTAINER_OF(node, struct shared_queue, xrc_link)->receives,
				completion);
	return request;
}

/* Unsignalled requests often share an id, so the driver's count tells which of them failed. */
static struct request *find_send(struct queue_pair *qp, const roi_completion *completion,
				 const roi_qp_report *failure)
{
	struct request *request = failure ? request_at_message(qp, failure->messages_sent) : NULL;

	if (request && request->id == completion->id && request->opcode == completion->opcode)
		return request;
	return oldest_with_id(&qp->sends, completion);
}

/* The entry that a local protection error is about, as far as the records can tell. */
static const struct piece *faulty_piece(const struct request *request)
{
	for (uint32_t i = 0; i < request->count; i++) {
		const struct piece *piece = &request->pieces[i];
		const struct region *region = region_find(request->queue->driver, piece->key);

		if (!region || !piece->memory.start ||
		    (request->opcode > ROI_OP_WRITE && !(region->access & ROI_ACCESS_LOCAL_WRITE)))
			return piece;
	}
	return request->pieces;
}

static void report_failure(const struct request *request, roi_wc_status status, const char *cause)
{
	struct finding *finding = ERROR("request-failed", {"posted", request->posted});

	/* A peer that has gone, or an injected fault, is not this program's doing. */
	if (status == ROI_WC_RETRY_EXCEEDED_ERR || *settings()->fault)
		finding->grade = GRADE_WARNING;
	if (status == ROI_WC_LOCAL_PROTECTION_ERR && request->count)
		finding_add_key(finding, request->queue->driver, faulty_piece(request)->key);
	report(finding, "%s ended with \"%s\"%s%s", request_text(request).text,
	       roi_wc_status_text(status), *cause ? ": " : "", cause);
}

/* A send's completion stands for the unsignalled ones before it too. */
static void finish_sends(struct request *last, bool succeeded)
{
	LIST_EACH(node, &last->queue->requests) {
		struct request *request = CONTAINER_OF(node, struct request, link);
		bool is_last = request == last;

		if (succeeded && request->opcode <= ROI_OP_WRITE && list_is_linked(&request->use))
			source_verify(request);
		request_drop(request);
		if (is_last)
			break;
	}
}

/* Whatever brings data from a peer may tell the program that earlier sends have arrived. */
static void verify_all_sources(void)
{
	LIST_EACH(node, &records.sources)
		source_verify(CONTAINER_OF(node, struct request, use));
}

static void match(roi_cq *cq, const roi_completion *completion, const roi_qp_report *failure)
{
	struct queue_pair *qp = queue_pair_find(DRIVER(cq), completion->qp_number);
	bool is_receive = completion->opcode >= ROI_OP_RECEIVE;
	struct request *request = is_receive ? find_receive(RECORD(cq), qp, completion)
				  : qp	     ? find_send(qp, completion, failure)
					     : NULL;

	if (qp && completion->status)
		(is_receive ? &qp->receives : &qp->sends)->stopped = true;
	if (completion->opcode > ROI_OP_WRITE && !completion->status)
		verify_all_sources();
	if (!request)
		return;
	if (failure)
		report_failure(request, completion->status, failure->cause);
	if (is_receive)
		request_drop(request);
	else
		finish_sends(request, !completion->status);
}

static void match_failure(roi_cq *cq, const roi_completion *completion)
{
	roi_qp_report failure = {0};

	pthread_mutex_lock(&records.inspecting);
	records_lock();
	const struct queue_pair *qp = queue_pair_find(DRIVER(cq), completion->qp_number);
	records_unlock();
	if (qp)
		failure = queue_pair_inspect(qp);
	pthread_mutex_unlock(&records.inspecting);
	records_lock();
	match(cq, completion, &failure);
	records_unlock();
}

static roi_status cq_poll(roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *count)
{
	roi_status status = DRIVER(cq)->cq_poll(cq, completions, room, count);

	for (uint32_t i = 0; !status && i < *count; i++) {
		if (completions[i].status && completions[i].status != ROI_WC_FLUSHED) {
			match_failure(cq, &completions[i]);
			continue;
		}
		records_lock();
		match(cq, &completions[i], NULL);
		records_unlock();
	}
	return status;
}

static roi_status cq_create(roi_cq *handle, roi_device *device, const roi_cq_attr *attr)
{
	roi_status status = DRIVER(handle)->cq_create(handle, device, attr);

	if (status)
		return status;

	const struct stack *stack = stack_here();

	records_lock();
	struct completion_queue *cq = record_create(handle, sizeof(*cq), "a completion queue", stack);
	cq->entries = attr->entries;
	list_init(&cq->xrc_queues);
	records_unlock();
	return ROI_OK;
}

static roi_status cq_modify(roi_cq *handle, const roi_cq_attr *attr, uint32_t changes)
{
	struct completion_queue *cq = RECORD(handle);
	roi_status status = DRIVER(handle)->cq_modify(handle, attr, changes);

	if (!status && (changes & ROI_CQ_SET_ENTRIES)) {
		records_lock();
		cq->entries = attr->entries;
		records_unlock();
	}
	return status;
}

static void cq_destroy(roi_cq *handle)
{
	DRIVER(handle)->cq_destroy(handle);
	record_destroy(RECORD(handle));
}

void completions_wrap(roi_driver_ops *ops)
{
	ops->cq_create = cq_create;
	ops->cq_modify = cq_modify;
	ops->cq_destroy = cq_destroy;
	ops->cq_poll = cq_poll;
}
