/* Creating, opening and destroying queue pairs. */
#include "base/mutex.h"
#include "verbs/objects/calls.h"

#include <search.h>
#include <stdlib.h>

static const char create_verb[] = "ibv_create_qp";

/* Numbers are given in runs, so the registry's tree has a node for each run. */
enum { RUN = 64 };

struct run {
	uint32_t first, used;
	struct endpoint *endpoints[RUN];
};

static int compare_runs(const void *a, const void *b)
{
	uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;

	return (x > y) - (x < y);
}

static struct run *run_of(uint32_t number)
{
	struct run **found =
		tfind(&(uint32_t){number - number % RUN}, &registry.endpoints, compare_runs);

	ASSERT_LOCKED(&face_lock);
	return found ? *found : NULL;
}

static struct endpoint *find_locked(uint32_t number)
{
	struct run *run = run_of(number);

	return run ? run->endpoints[number % RUN] : NULL;
}

static bool add_locked(struct endpoint *endpoint)
{
	struct run *run = run_of(endpoint->number);

	if (!run) {
		if (!(run = calloc(1, sizeof(*run))))
			return false;
		run->first = endpoint->number - endpoint->number % RUN;
		if (!tsearch(run, &registry.endpoints, compare_runs)) {
			free(run);
			return false;
		}
	}
	run->endpoints[endpoint->number % RUN] = endpoint;
	run->used++;
	return true;
}

static void remove_locked(const struct endpoint *endpoint)
{
	struct run *run = run_of(endpoint->number);

	if (!run)
		return;
	run->endpoints[endpoint->number % RUN] = NULL;
	if (--run->used)
		return;
	tdelete(run, &registry.endpoints, compare_runs);
	free(run);
}

roi_qp *face_find_qp(uint32_t number)
{
	if (!face_device(0))
		return NULL;
	pthread_mutex_lock(&face_lock);
	struct endpoint *endpoint = find_locked(number);
	roi_qp *handle = endpoint ? endpoint->handle : NULL;
	pthread_mutex_unlock(&face_lock);
	return handle;
}

static void join_locked(struct qp *qp, struct endpoint *endpoint)
{
	ASSERT_LOCKED(&face_lock);
	qp->endpoint = endpoint;
	qp->handle = endpoint->handle;
	qp->ibv.qp_num = endpoint->number;
	list_append(&endpoint->openers, &qp->opener);
}

/* The queue pair ends with its last opener. */
static void leave(struct qp *qp)
{
	struct endpoint *endpoint = qp->endpoint;

	pthread_mutex_lock(&face_lock);
	list_remove(&qp->opener);
	bool last = list_is_empty(&endpoint->openers);
	if (last)
		remove_locked(endpoint);
	pthread_mutex_unlock(&face_lock);
	if (last) {
		face_result("ibv_destroy_qp", roi_qp_destroy(endpoint->handle));
		free(endpoint->alternate_path);
		free(endpoint);
	}
}

static struct qp *allocate(const char *verb, struct ibv_context *context, enum ibv_qp_type type,
			   bool is_extended)
{
	size_t size =
		is_extended ? sizeof(struct qp) : offsetof(struct qp, ibv) + sizeof(struct ibv_qp);
	struct qp *qp = context_device(context) ? face_allocate(verb, size) : NULL;

	if (!qp)
		return NULL;
	qp->ibv.context = context;
	qp->ibv.qp_type = type;
	pthread_mutex_init(&qp->ibv.mutex, NULL);
	pthread_cond_init(&qp->ibv.cond, NULL);
	list_init(&qp->groups);
	return qp;
}

static struct ibv_qp *finish(struct qp *qp)
{
	struct ibv_qp *ibv = &qp->ibv;

	ibv->handle = object_add(&qp->object, ibv->context, KIND_QP);
	if (!qp->xrcd)
		OBJECT_USE(qp, FACE(pd, ibv->pd));
	OBJECT_USE(qp, FACE(cq, ibv->send_cq));
	if (ibv->recv_cq != ibv->send_cq)
		OBJECT_USE(qp, FACE(cq, ibv->recv_cq));
	OBJECT_USE(qp, FACE(srq, ibv->srq));
	OBJECT_USE(qp, qp->xrcd);
	if (ibv->qp_type == IBV_QPT_UD)
		FACE(pd, ibv->pd)->datagram_qps++;
	return ibv;
}

static int translate_type(enum ibv_qp_type type, roi_qp_type *result)
{
	static const struct {
		enum ibv_qp_type verbs;
		roi_qp_type own;
	} types[] = {
		{IBV_QPT_RC, ROI_QP_RC},
		{IBV_QPT_UC, ROI_QP_UC},
		{IBV_QPT_UD, ROI_QP_UD},
		{IBV_QPT_XRC_SEND, ROI_QP_XRC_SEND},
		{IBV_QPT_XRC_RECV, ROI_QP_XRC_RECEIVE},
	};

	for (size_t i = 0; i < COUNT_OF(types); i++) {
		if (types[i].verbs == type) {
			*result = types[i].own;
			return 0;
		}
	}
	return face_refuse(create_verb,
			   type == IBV_QPT_RAW_PACKET || type == IBV_QPT_DRIVER ? EOPNOTSUPP : EINVAL,
			   "the device has no queue pair of type %u", type);
}

static int check_init(const struct ibv_qp_init_attr_ex *init)
{
	const char *verb = "ibv_create_qp_ex";
	uint32_t mask = init->comp_mask;

	if (check_mask(verb, "comp_mask", mask,
		       IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD | IBV_QP_INIT_ATTR_CREATE_FLAGS |
			       IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) ||
	    (mask & IBV_QP_INIT_ATTR_CREATE_FLAGS &&
	     check_mask(verb, "create_flags", init->create_flags, 0)) ||
	    (mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && builder_check(init)))
		return errno;
	if (init->qp_type == IBV_QPT_XRC_RECV) {
		if (!(mask & IBV_QP_INIT_ATTR_XRCD) || !init->xrcd)
			return face_refuse(verb, EINVAL, "an XRC receiver needs an XRC domain");
	} else if (!(mask & IBV_QP_INIT_ATTR_PD) || !init->pd) {
		return face_refuse(verb, EINVAL, "it needs a protection domain");
	}
	return 0;
}

/* Adapters put inline data where the scatter list would be, and programs use that without asking. */
static uint32_t unasked_inline_size(uint32_t entries)
{
	enum { MOST_ENTRIES = 4 };

	return MIN(MIN(entries, MOST_ENTRIES) * (uint32_t)sizeof(struct ibv_sge),
		   face_attr()->max_inline);
}

/* Members that the type has no use for may hold anything, so each side is taken only if it exists. */
static void take_send_side(struct qp *qp, const struct ibv_qp_init_attr_ex *init, roi_qp_attr *attr)
{
	qp->ibv.pd = init->pd;
	qp->ibv.send_cq = init->send_cq;
	attr->send_cq = init->send_cq ? FACE(cq, init->send_cq)->handle : NULL;
	attr->flags = init->sq_sig_all ? ROI_QP_SIGNAL_ALL : 0;
	attr->send_requests = init->cap.max_send_wr;
	attr->send_sge = init->cap.max_send_sge;
	attr->inline_size = MAX(init->cap.max_inline_data, unasked_inline_size(attr->send_sge));
}

static void take_receive_side(struct qp *qp, const struct ibv_qp_init_attr_ex *init, roi_qp_attr *attr)
{
	qp->ibv.recv_cq = init->recv_cq;
	qp->ibv.srq = init->srq;
	attr->receive_cq = init->recv_cq ? FACE(cq, init->recv_cq)->handle : NULL;
	if (init->srq) {
		attr->srq = FACE(srq, init->srq)->handle;
	} else {
		attr->receive_requests = init->cap.max_recv_wr;
		attr->receive_sge = init->cap.max_recv_sge;
	}
}

static int create_endpoint(struct qp *qp, roi_qp_attr *attr)
{
	roi_pd *domain = qp->ibv.pd ? pd_handle(qp->ibv.pd) : NULL;
	struct endpoint *endpoint;

	if ((qp->ibv.pd && !domain) || !(endpoint = face_allocate(create_verb, sizeof(*endpoint))))
		return errno;
	list_init(&endpoint->openers);
	attr->context = endpoint;
	if (face_result(create_verb, roi_qp_create(domain, attr, &endpoint->handle))) {
		face_discard(endpoint);
		return errno;
	}
	endpoint->number = roi_qp_number(endpoint->handle);
	pthread_mutex_lock(&face_lock);
	join_locked(qp, endpoint);
	bool added = add_locked(endpoint);
	pthread_mutex_unlock(&face_lock);
	if (added)
		return 0;
	leave(qp);
	return face_refuse(create_verb, ENOMEM, "out of memory");
}

struct ibv_qp *qp_create_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *init)
{
	roi_qp_attr attr = {.size = sizeof(attr)};
	struct qp *qp;

	if (translate_type(init->qp_type, &attr.type) || check_init(init) ||
	    !(qp = allocate(create_verb, context, init->qp_type,
			    init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS)))
		return NULL;
	qp->ibv.qp_context = init->qp_context;
	if (init->qp_type == IBV_QPT_XRC_RECV) {
		qp->xrcd = FACE(xrcd, init->xrcd);
		attr.xrcd = qp->xrcd->handle;
	} else {
		take_send_side(qp, init, &attr);
		if (init->qp_type != IBV_QPT_XRC_SEND)
			take_receive_side(qp, init, &attr);
	}
	if (create_endpoint(qp, &attr))
		return face_discard(qp);
	/* An XRC receiver has no use for it, but librdmacm takes an id's domain from its queue pair. */
	if (init->comp_mask & IBV_QP_INIT_ATTR_PD)
		qp->ibv.pd = init->pd;
	roi_qp_query(qp->handle, &attr, NULL);
	init->cap = qp_capacity(&attr);
	if (init->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && builder_create(qp, &init->cap)) {
		leave(qp);
		errno = ENOMEM;
		return face_discard(qp);
	}
	return finish(qp);
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *init)
{
	struct ibv_qp_init_attr_ex extended = {
		.qp_context = init->qp_context,
		.send_cq = init->send_cq,
		.recv_cq = init->recv_cq,
		.srq = init->srq,
		.cap = init->cap,
		.qp_type = init->qp_type,
		.sq_sig_all = init->sq_sig_all,
		.comp_mask = IBV_QP_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_qp *qp = qp_create_ex(pd->context, &extended);

	init->cap = extended.cap;
	return qp;
}

static int check_open(const char *verb, const struct ibv_qp_open_attr *attr)
{
	const uint32_t needed = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;

	if (check_mask(verb, "comp_mask", attr->comp_mask, needed | IBV_QP_OPEN_ATTR_CONTEXT))
		return errno;
	if ((attr->comp_mask & needed) != needed || !attr->xrcd || attr->qp_type != IBV_QPT_XRC_RECV)
		return face_refuse(verb, EINVAL, "it needs a number, a domain and IBV_QPT_XRC_RECV");
	return 0;
}

struct ibv_qp *qp_open(struct ibv_context *context, struct ibv_qp_open_attr *attr)
{
	const char *verb = "ibv_open_qp";
	roi_qp_params params = {.size = sizeof(params)};
	struct qp *qp;

	if (check_open(verb, attr) || !(qp = allocate(verb, context, IBV_QPT_XRC_RECV, false)))
		return NULL;
	qp->xrcd = FACE(xrcd, attr->xrcd);
	if (attr->comp_mask & IBV_QP_OPEN_ATTR_CONTEXT)
		qp->ibv.qp_context = attr->qp_context;
	pthread_mutex_lock(&face_lock);
	struct endpoint *endpoint = find_locked(attr->qp_num);
	struct xrcd *domain =
		endpoint ? CONTAINER_OF(endpoint->openers.next, struct qp, opener)->xrcd : NULL;
	if (domain && domain->handle == qp->xrcd->handle)
		join_locked(qp, endpoint);
	pthread_mutex_unlock(&face_lock);
	if (!qp->endpoint) {
		face_refuse(verb, EINVAL, "this process has no queue pair %#x in that domain",
			    attr->qp_num);
		return face_discard(qp);
	}
	roi_qp_query(qp->handle, NULL, &params);
	qp->ibv.state = (enum ibv_qp_state)params.state;
	return finish(qp);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *ibv)
{
	struct qp *qp = FACE(qp, ibv);

	if (check_alive(__func__, &qp->object))
		return errno;
	if (!object_is_inherited(&qp->object)) {
		if (!list_is_empty(&qp->groups))
			return face_refuse(__func__, EBUSY, "queue pair %#x is in a multicast group",
					   ibv->qp_num);
		object_retire(__func__, &qp->object);
		leave(qp);
		if (ibv->qp_type == IBV_QPT_UD)
			FACE(pd, ibv->pd)->datagram_qps--;
		object_remove(__func__, &qp->object, ROI_OK);
	}
	free(qp->builder);
	free(qp->batch);
	qp->handle = NULL;
	ibv->context = &destroyed_context;
	object_free(&qp->object, qp);
	return 0;
}
