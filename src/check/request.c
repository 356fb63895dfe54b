/* Posting. A request is entered before the driver has it, since another thread may poll at once. */
#include "base/opcode.h"
#include "check/records.h"

#include <inttypes.h>
#include <stdlib.h>

/* A longer list is refused by every driver, and its length is not to be trusted. */
enum { MOST_PIECES = 64 };

static const char *opcode_name(roi_opcode opcode)
{
	return opcode < COUNT_OF(opcode_names) ? opcode_names[opcode] : "receive";
}

struct request_text request_text(const struct request *request)
{
	struct request_text phrase;
	char queue[32] = "a shared queue";

	if (request->queue->qp_number)
		snprintf(queue, sizeof(queue), "queue pair %#x", request->queue->qp_number);
	snprintf(phrase.text, sizeof(phrase.text), "%s %#" PRIx64 " of %" PRIu64 " byte%s on %s",
		 opcode_name(request->opcode), request->id, request->length, PLURAL(request->length),
		 queue);
	return phrase;
}

struct request *request_touching(const struct list *uses, struct range memory)
{
	LIST_EACH(node, uses) {
		struct request *request = CONTAINER_OF(node, struct request, use);
		const struct work_queue *queue = request->queue;

		for (uint32_t i = 0; !queue->stopped && i < request->count; i++)
			if (ranges_overlap(request->pieces[i].memory, memory) &&
			    region_find(queue->driver, request->pieces[i].key))
				return request;
	}
	return NULL;
}

struct request *request_at_message(struct queue_pair *qp, uint64_t message)
{
	LIST_EACH(node, &qp->sends.requests) {
		struct request *request = CONTAINER_OF(node, struct request, link);

		if (request->message == message && !opcode_is_local(request->opcode))
			return request;
	}
	return NULL;
}

void request_drop(struct request *request)
{
	assert(records_lock_is_mine());
	if (request->signalled && request->queue->cq)
		request->queue->cq->owed--;
	list_remove(&request->link);
	list_remove(&request->use);
	free(request);
}

void work_queue_clear(struct work_queue *queue)
{
	LIST_EACH(node, &queue->requests)
		request_drop(CONTAINER_OF(node, struct request, link));
}

static void add_piece(struct request *request, const roi_sge *sge, bool is_sink)
{
	struct region *region = region_find(request->queue->driver, sge->key);
	struct piece piece = piece_of(region, sge);

	request->pieces[request->count++] = piece;
	if (!region)
		return;
	region->was_sink |= is_sink;
	if (ranges_overlap(region->hole, piece.memory))
		report(ERROR("stale-region", {"posted", request->posted},
			     {"unmapped", region->unmapped}, {"registered", region->record.created}),
		       "%s uses memory at %#" PRIxPTR
		       " that was unmapped after key %#x was registered; "
		       "an adapter would use the old pages",
		       request_text(request).text, piece.memory.start, sge->key);
}

static void enter(const struct request *like, const roi_sge *list, uint32_t count, bool is_inline)
{
	bool is_sink = like->opcode > ROI_OP_WRITE;

	if (!list || count > MOST_PIECES)
		count = 0;

	struct request *request = records_allocate(sizeof(*request) + count * sizeof(struct piece));

	*request = *like;
	for (uint32_t i = 0; i < count; i++)
		request->length += list[i].length;
	for (uint32_t i = 0; i < count && (is_sink || !is_inline); i++)
		add_piece(request, &list[i], is_sink);
	list_append(&request->queue->requests, &request->link);
	if (request->signalled && request->queue->cq)
		request->queue->cq->owed++;
	if (is_sink)
		list_append(&records.sinks, &request->use);
	else
		source_watch(request);
}

static void enter_send(struct queue_pair *qp, const roi_send *send, const struct stack *stack)
{
	bool is_local = opcode_is_local(send->opcode), has_list = send->opcode < ROI_OP_BIND;

	enter(&(struct request){.queue = &qp->sends,
				.posted = stack,
				.id = send->id,
				.message = qp->next_message,
				.opcode = send->opcode,
				.is_being_posted = true,
				.signalled = qp->signals_all || (send->flags & ROI_SEND_SIGNALED)},
	      send->sge, has_list ? send->sge_count : 0, send->flags & ROI_SEND_INLINE);
	qp->next_message += !is_local;
	if (qp->forbids_reads && send->opcode > ROI_OP_WRITE && !is_local)
		report(WARNING("adapter-limit", {"posted", stack}),
		       "a %s is posted on queue pair %#x, whose max_rd_atomic (initiator_depth under "
		       "rdma_cm) is 0; an adapter may allow none",
		       opcode_name(send->opcode), qp->name.number);
}

static struct request *newest(const struct work_queue *queue)
{
	return list_is_empty(&queue->requests)
		       ? NULL
		       : CONTAINER_OF(queue->requests.prev, struct request, link);
}

static void check_room(const struct work_queue *queue, const struct stack *stack)
{
	const struct completion_queue *cq = queue->cq;

	if (cq && cq->owed > cq->entries)
		report(WARNING("cq-too-small", {"completion queue created", cq->record.created},
			       {"posted", stack}),
		       "%" PRIu64 " posted requests may complete into a queue of %u entries; it "
		       "overflows unless it is polled in time",
		       cq->owed, cq->entries);
}

/* A full queue is only back-pressure if a completion will come to empty it. */
static void check_signalling(const struct queue_pair *qp, uint32_t capacity, const struct stack *stack)
{
	const struct list *requests = &qp->sends.requests;
	uint32_t unsignalled = 0;

	for (const struct list *node = requests->prev;
	     node != requests && !CONTAINER_OF(node, struct request, link)->signalled;
	     node = node->prev)
		unsignalled++;
	if (capacity && unsignalled >= capacity)
		report(ERROR("unsignalled", {"posted", stack},
			     {"queue pair created", qp->record.created}),
		       "the send queue of queue pair %#x is full for good: its %u requests are all "
		       "unsignalled, and only a completion frees their slots; signal one in every %u",
		       qp->name.number, capacity, capacity);
}

static uint32_t send_capacity(roi_qp *handle)
{
	roi_qp_params params = ROI_STRUCT(roi_qp_params);

	return DRIVER(handle)->qp_query(handle, &params) ? 0 : params.send_requests;
}

static roi_status post_send(roi_qp *handle, const roi_send *requests, uint32_t count, uint32_t *posted)
{
	struct queue_pair *qp = RECORD(handle);
	const struct stack *stack = stack_here();

	pthread_mutex_lock(&qp->sends.posting);
	records_lock();
	for (uint32_t i = 0; i < count; i++)
		enter_send(qp, &requests[i], stack);
	records_unlock();

	roi_status status = DRIVER(handle)->post_send(handle, requests, count, posted);
	uint32_t capacity = status == ROI_QUEUE_FULL ? send_capacity(handle) : 0;

	records_lock();
	for (uint32_t i = *posted; i < count && newest(&qp->sends); i++) {
		qp->next_message = newest(&qp->sends)->message;
		request_drop(newest(&qp->sends));
	}
	for (struct list *node = qp->sends.requests.prev;
	     node != &qp->sends.requests && CONTAINER_OF(node, struct request, link)->is_being_posted;
	     node = node->prev)
		CONTAINER_OF(node, struct request, link)->is_being_posted = false;
	check_room(&qp->sends, stack);
	if (capacity)
		check_signalling(qp, capacity, stack);
	records_unlock();
	pthread_mutex_unlock(&qp->sends.posting);
	report_misuse(status, "bad-request", stack);
	return status;
}

/* To `qp`, or if that is NULL to `srq`. */
static roi_status post_receives(struct work_queue *queue, roi_qp *qp, roi_srq *srq,
				const roi_receive *requests, uint32_t count, uint32_t *posted)
{
	const struct stack *stack = stack_here();
	struct request like = {
		.queue = queue, .posted = stack, .opcode = ROI_OP_RECEIVE, .signalled = true};

	pthread_mutex_lock(&queue->posting);
	records_lock();
	for (uint32_t i = 0; i < count; i++) {
		like.id = requests[i].id;
		enter(&like, requests[i].sge, requests[i].sge_count, false);
	}
	records_unlock();

	roi_status status = qp ? queue->driver->post_receive(qp, requests, count, posted)
			       : queue->driver->srq_post(srq, requests, count, posted);

	records_lock();
	for (uint32_t i = *posted; i < count && newest(queue); i++)
		request_drop(newest(queue));
	check_room(queue, stack);
	records_unlock();
	pthread_mutex_unlock(&queue->posting);
	report_misuse(status, "bad-request", stack);
	return status;
}

static roi_status post_receive(roi_qp *handle, const roi_receive *requests, uint32_t count,
			       uint32_t *posted)
{
	struct queue_pair *qp = RECORD(handle);

	return post_receives(&qp->receives, handle, NULL, requests, count, posted);
}

static roi_status srq_post(roi_srq *handle, const roi_receive *requests, uint32_t count,
			   uint32_t *posted)
{
	struct shared_queue *srq = RECORD(handle);

	return post_receives(&srq->receives, NULL, handle, requests, count, posted);
}

void requests_wrap(roi_driver_ops *ops)
{
	ops->post_send = post_send;
	ops->post_receive = post_receive;
	ops->srq_post = srq_post;
}
