/* Records of queue pairs and shared receive queues. */
#include "check/records.h"

#include <search.h>

struct queue_pair *queue_pair_find(const roi_driver_ops *driver, uint32_t number)
{
	struct name **found =
		tfind(&(struct name){driver, number}, &records.queue_pairs_by_number, compare_names);

	assert(records_lock_is_mine());
	return found ? CONTAINER_OF(*found, struct queue_pair, name) : NULL;
}

roi_qp_report queue_pair_inspect(const struct queue_pair *qp)
{
	roi_qp_report report = ROI_STRUCT(roi_qp_report);

	assert(!records_lock_is_mine());
	qp->name.driver->qp_inspect(qp->handle, &report);
	return report;
}

static void work_queue_init(struct work_queue *queue, struct name name, const roi_cq *cq)
{
	pthread_mutex_init(&queue->posting, NULL);
	list_init(&queue->requests);
	queue->cq = RECORD(cq);
	queue->driver = name.driver;
	queue->qp_number = name.number;
}

static void enter(roi_qp *handle, uint32_t number, const roi_qp_attr *attr, const struct stack *stack)
{
	struct queue_pair *qp = record_create(handle, sizeof(*qp), "a queue pair", stack);

	qp->name = (struct name){DRIVER(handle), number};
	qp->handle = handle;
	qp->signals_all = attr->flags & ROI_QP_SIGNAL_ALL;
	qp->shared = RECORD(attr->srq);
	work_queue_init(&qp->sends, qp->name, attr->send_cq);
	work_queue_init(&qp->receives, qp->name, attr->receive_cq);
	list_append(&records.queue_pairs, &qp->link);
	records_index(&qp->name, &records.queue_pairs_by_number, compare_names);
}

static roi_status qp_create(roi_qp *const *qps, uint32_t count, roi_device *device, roi_pd *pd,
			    const roi_qp_attr *attr, uint32_t *number)
{
	roi_status status = DRIVER(device)->qp_create(qps, count, device, pd, attr, number);

	if (status)
		return status;

	const struct stack *stack = stack_here();

	limits_check_queue(stack, MAX(attr->send_sge, attr->receive_sge), attr->inline_size);
	pthread_mutex_lock(&records.inspecting);
	records_lock();
	for (uint32_t i = 0; i < count; i++)
		enter(qps[i], *number + i, attr, stack);
	records_unlock();
	stalls_watch();
	pthread_mutex_unlock(&records.inspecting);
	return ROI_OK;
}

static roi_status qp_destroy(roi_qp *handle)
{
	struct queue_pair *qp = RECORD(handle);

	pthread_mutex_lock(&records.inspecting);

	roi_status status = DRIVER(handle)->qp_destroy(handle);

	if (!status) {
		records_lock();
		work_queue_clear(&qp->sends);
		work_queue_clear(&qp->receives);
		list_remove(&qp->link);
		tdelete(&qp->name, &records.queue_pairs_by_number, compare_names);
		records_unlock();
		record_destroy(&qp->record);
	}
	pthread_mutex_unlock(&records.inspecting);
	return status;
}

static void note_state(struct queue_pair *qp, roi_qp_state state)
{
	uint64_t sent = state == ROI_QP_RESET ? queue_pair_inspect(qp).messages_sent : 0;

	records_lock();
	qp->sends.stopped = qp->receives.stopped = state == ROI_QP_ERROR;
	if (state == ROI_QP_RESET) {
		work_queue_clear(&qp->sends);
		work_queue_clear(&qp->receives);
		qp->next_message = sent;
		qp->forbids_reads = false;
	}
	records_unlock();
}

static void note_read_depth(struct queue_pair *qp, uint8_t depth)
{
	records_lock();
	qp->forbids_reads = !depth;
	records_unlock();
}

static roi_status qp_modify(roi_qp *handle, const roi_qp_params *params, uint32_t changes)
{
	roi_status status = DRIVER(handle)->qp_modify(handle, params, changes);
	bool sets_state = changes & ROI_QP_SET_STATE;

	if (!status && changes & ROI_QP_SET_ROUTE)
		limits_check_route(&params->route);
	if (!status && changes & ROI_QP_SET_READ_DEPTH)
		note_read_depth(RECORD(handle), params->read_depth);
	if (!status && sets_state)
		note_state(RECORD(handle), params->state);
	/* Code that tears down asks for the error state whatever the state is, and loses nothing. */
	if (status && !(sets_state && params->state == ROI_QP_ERROR))
		report_misuse(status, "bad-modify", stack_here());
	return status;
}

static roi_status srq_create(roi_srq *handle, roi_pd *pd, const roi_srq_attr *attr)
{
	roi_status status = DRIVER(handle)->srq_create(handle, pd, attr);

	if (status)
		return status;

	const struct stack *stack = stack_here();
	struct completion_queue *cq = attr->xrcd ? RECORD(attr->cq) : NULL;

	limits_check_queue(stack, attr->sge, 0);
	records_lock();
	struct shared_queue *srq = record_create(handle, sizeof(*srq), "a shared receive queue", stack);
	work_queue_init(&srq->receives, (struct name){DRIVER(handle), 0}, NULL);
	if (cq)
		list_append(&cq->xrc_queues, &srq->xrc_link);
	records_unlock();
	return ROI_OK;
}

static void srq_destroy(roi_srq *handle)
{
	struct shared_queue *srq = RECORD(handle);

	DRIVER(handle)->srq_destroy(handle);
	records_lock();
	work_queue_clear(&srq->receives);
	list_remove(&srq->xrc_link);
	records_unlock();
	record_destroy(&srq->record);
}

void queues_wrap(roi_driver_ops *ops)
{
	ops->qp_create = qp_create;
	ops->qp_destroy = qp_destroy;
	ops->qp_modify = qp_modify;
	ops->srq_create = srq_create;
	ops->srq_destroy = srq_destroy;
}
