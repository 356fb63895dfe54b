/* Posting lists of requests. They are translated in batches, with no lock. */
#include "verbs/data_path/request.h"

#include <stdlib.h>

/* The caller may be a fibre, so the stack holds only short batches. */
enum { SHORT_BATCH = 8, LONG_BATCH = 64, RECEIVE_BATCH = 32 };

static const struct {
	uint8_t opcode, flags;
} operations[] = {
	[IBV_WR_RDMA_WRITE] = {ROI_OP_WRITE, 0},
	[IBV_WR_RDMA_WRITE_WITH_IMM] = {ROI_OP_WRITE, ROI_SEND_IMMEDIATE},
	[IBV_WR_SEND] = {ROI_OP_SEND, 0},
	[IBV_WR_SEND_WITH_IMM] = {ROI_OP_SEND, ROI_SEND_IMMEDIATE},
	[IBV_WR_RDMA_READ] = {ROI_OP_READ, 0},
	[IBV_WR_ATOMIC_CMP_AND_SWP] = {ROI_OP_COMPARE_SWAP, 0},
	[IBV_WR_ATOMIC_FETCH_AND_ADD] = {ROI_OP_FETCH_ADD, 0},
	[IBV_WR_LOCAL_INV] = {ROI_OP_INVALIDATE, 0},
	[IBV_WR_BIND_MW] = {ROI_OP_BIND, 0},
	[IBV_WR_SEND_WITH_INV] = {ROI_OP_SEND, ROI_SEND_INVALIDATE},
};

static bool translate_operands(const struct ibv_send_wr *wr, roi_send *request)
{
	switch (wr->opcode) {
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		request->remote_key = wr->wr.atomic.rkey;
		request_set_atomic(request, wr->wr.atomic.swap, wr->wr.atomic.compare_add);
		return true;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		request->remote_key = wr->wr.atomic.rkey;
		request_set_atomic(request, wr->wr.atomic.compare_add, 0);
		return true;
	case IBV_WR_LOCAL_INV:
		request->sge_count = 0;
		request->invalidate.key = wr->invalidate_rkey;
		return true;
	case IBV_WR_BIND_MW:
		if (!wr->bind_mw.mw || wr->bind_mw.mw->type != IBV_MW_TYPE_2)
			return false;
		request_set_bind(request, wr->bind_mw.mw, wr->bind_mw.rkey, &wr->bind_mw.bind_info);
		return true;
	default:
		request->remote_key = wr->invalidate_rkey;
		return true;
	}
}

/* False if the request has no translation. Members that an operation ignores are copied all the
 * same, which is cheaper than choosing. */
static inline bool translate_send(enum ibv_qp_type type, const struct ibv_send_wr *wr,
				  roi_send *request)
{
	if (UNLIKELY(wr->opcode >= COUNT_OF(operations)))
		return false;
	request->id = wr->wr_id;
	request->opcode = operations[wr->opcode].opcode;
	request->flags = operations[wr->opcode].flags | request_flags(wr->send_flags);
	request->sge = (const roi_sge *)wr->sg_list;
	request->sge_count = (uint32_t)wr->num_sge;
	request->remote_key = wr->wr.rdma.rkey;
	request->remote_address = wr->wr.rdma.remote_addr;
	request->immediate = be32toh(wr->imm_data);
	request->remote_srq = type == IBV_QPT_XRC_SEND ? wr->qp_type.xrc.remote_srqn : 0;
	request->reserved = 0;
	if (type == IBV_QPT_UD && request->opcode == ROI_OP_SEND)
		request_set_datagram(request, wr->wr.ud.ah, wr->wr.ud.remote_qpn,
				     wr->wr.ud.remote_qkey);
	return LIKELY(wr->opcode <= IBV_WR_RDMA_READ) || translate_operands(wr, request);
}

static COLD int refuse_send(struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	if (bad)
		*bad = wr;
	if (wr->opcode == IBV_WR_BIND_MW)
		return face_refuse("ibv_post_send", EINVAL, "IBV_WR_BIND_MW needs a window of type 2");
	return face_refuse("ibv_post_send", EINVAL, "the device has no operation %u", wr->opcode);
}

static COLD int send_failed(roi_status status, struct ibv_send_wr *wr, uint32_t posted,
			    struct ibv_send_wr **bad)
{
	while (posted--)
		wr = wr->next;
	if (bad)
		*bad = wr;
	return face_failed("ibv_post_send", status);
}

static int post_in_batches(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad,
			   roi_send *batch, uint32_t room)
{
	while (wr) {
		struct ibv_send_wr *first = wr;
		uint32_t count = 0, posted = 0;

		for (; wr && count < room && translate_send(qp->qp_type, wr, &batch[count]); count++)
			wr = wr->next;
		if (UNLIKELY(!count))
			return refuse_send(first, bad);

		roi_status status = roi_post_send(FACE(qp, qp)->handle, batch, count, &posted);
		if (UNLIKELY(status))
			return send_failed(status, first, posted, bad);
	}
	return 0;
}

static bool is_long(const struct ibv_send_wr *wr)
{
	for (uint32_t count = 0; wr && count < SHORT_BATCH; count++)
		wr = wr->next;
	return wr != NULL;
}

NEVER_INLINE int post_send_list(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = FACE(qp, ibv);
	roi_send batch[SHORT_BATCH];

	if (!is_long(wr))
		return post_in_batches(ibv, wr, bad, batch, SHORT_BATCH);

	roi_send *own = atomic_exchange(&qp->batch, NULL);

	if (UNLIKELY(!own) && !(own = malloc(LONG_BATCH * sizeof(roi_send))))
		return post_in_batches(ibv, wr, bad, batch, SHORT_BATCH);

	int error = post_in_batches(ibv, wr, bad, own, LONG_BATCH);

	free(atomic_exchange(&qp->batch, own));
	return error;
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	roi_send request;
	uint32_t posted;

	if (!wr || wr->next || wr->opcode > IBV_WR_RDMA_READ || qp->qp_type != IBV_QPT_RC)
		return post_send_list(qp, wr, bad);
	translate_send(IBV_QPT_RC, wr, &request);

	roi_status status = roi_post_send(FACE(qp, qp)->handle, &request, 1, &posted);

	return UNLIKELY(status) ? send_failed(status, wr, 0, bad) : 0;
}

int post_bind(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	uint32_t key = ibv_inc_rkey(mw->rkey);
	roi_send request = {
		.id = bind->wr_id, .opcode = ROI_OP_BIND, .flags = request_flags(bind->send_flags)};

	request_set_bind(&request, mw, key, &bind->bind_info);
	if (face_result("ibv_bind_mw", roi_post_send(FACE(qp, qp)->handle, &request, 1, NULL)))
		return errno;
	mw->rkey = key;
	return 0;
}

static COLD int receive_failed(const char *verb, roi_status status, struct ibv_recv_wr *wr,
			       uint32_t posted, struct ibv_recv_wr **bad)
{
	while (posted--)
		wr = wr->next;
	if (bad)
		*bad = wr;
	return face_failed(verb, status);
}

static inline roi_receive translate_receive(const struct ibv_recv_wr *wr)
{
	return (roi_receive){.id = wr->wr_id,
			     .sge = (const roi_sge *)wr->sg_list,
			     .sge_count = (uint32_t)wr->num_sge};
}

/* To `qp`, or if that is NULL to `srq`. */
NEVER_INLINE int post_receives(roi_qp *qp, roi_srq *srq, struct ibv_recv_wr *wr,
			       struct ibv_recv_wr **bad)
{
	roi_receive batch[RECEIVE_BATCH];

	while (wr) {
		struct ibv_recv_wr *first = wr;
		uint32_t count = 0, posted = 0;

		for (; wr && count < RECEIVE_BATCH; wr = wr->next)
			batch[count++] = translate_receive(wr);

		roi_status status = qp ? roi_post_receive(qp, batch, count, &posted)
				       : roi_srq_post(srq, batch, count, &posted);
		if (UNLIKELY(status))
			return receive_failed(qp ? "ibv_post_recv" : "ibv_post_srq_recv", status, first,
					      posted, bad);
	}
	return 0;
}

int post_receive(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	if (!wr || wr->next)
		return post_receives(FACE(qp, qp)->handle, NULL, wr, bad);

	roi_receive request = translate_receive(wr);
	uint32_t posted;
	roi_status status = roi_post_receive(FACE(qp, qp)->handle, &request, 1, &posted);

	return UNLIKELY(status) ? receive_failed("ibv_post_recv", status, wr, 0, bad) : 0;
}

int post_shared_receive(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return post_receives(NULL, FACE(srq, srq)->handle, wr, bad);
}
