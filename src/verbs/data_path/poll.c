/* Taking completions, by array and through ibv_cq_ex. */
#include "base/clock.h"
#include "verbs/data_path/calls.h"

#include <endian.h>

/* It is on the stack, and the caller may be a fibre. */
enum { BATCH = 16 };

/* RoCE adapters report the network header's type where InfiniBand has the service level. */
enum { NETWORK_IPV4 = 2 };

static const uint8_t statuses[] = {
	[ROI_WC_OK] = IBV_WC_SUCCESS,
	[ROI_WC_LOCAL_LENGTH_ERR] = IBV_WC_LOC_LEN_ERR,
	[ROI_WC_LOCAL_OP_ERR] = IBV_WC_LOC_QP_OP_ERR,
	[ROI_WC_LOCAL_PROTECTION_ERR] = IBV_WC_LOC_PROT_ERR,
	[ROI_WC_FLUSHED] = IBV_WC_WR_FLUSH_ERR,
	[ROI_WC_BAD_RESPONSE_ERR] = IBV_WC_BAD_RESP_ERR,
	[ROI_WC_LOCAL_ACCESS_ERR] = IBV_WC_LOC_ACCESS_ERR,
	[ROI_WC_REMOTE_INVALID_ERR] = IBV_WC_REM_INV_REQ_ERR,
	[ROI_WC_REMOTE_ACCESS_ERR] = IBV_WC_REM_ACCESS_ERR,
	[ROI_WC_REMOTE_OP_ERR] = IBV_WC_REM_OP_ERR,
	[ROI_WC_RETRY_EXCEEDED_ERR] = IBV_WC_RETRY_EXC_ERR,
	[ROI_WC_RNR_EXCEEDED_ERR] = IBV_WC_RNR_RETRY_EXC_ERR,
	[ROI_WC_GENERAL_ERR] = IBV_WC_GENERAL_ERR,
	[ROI_WC_MEM_MGT_OP_ERR] = IBV_WC_MW_BIND_ERR,
};

/* The installed header may lack them. */
enum { WC_FLUSH = 8, WC_ATOMIC_WRITE = 9 };

static const uint8_t opcodes[UINT8_MAX + 1] = {
	[ROI_OP_SEND] = IBV_WC_SEND,
	[ROI_OP_WRITE] = IBV_WC_RDMA_WRITE,
	[ROI_OP_READ] = IBV_WC_RDMA_READ,
	[ROI_OP_FETCH_ADD] = IBV_WC_FETCH_ADD,
	[ROI_OP_COMPARE_SWAP] = IBV_WC_COMP_SWAP,
	[ROI_OP_BIND] = IBV_WC_BIND_MW,
	[ROI_OP_INVALIDATE] = IBV_WC_LOCAL_INV,
	[ROI_OP_ATOMIC_WRITE] = WC_ATOMIC_WRITE,
	[ROI_OP_FLUSH] = WC_FLUSH,
	[ROI_OP_RECEIVE] = IBV_WC_RECV,
	[ROI_OP_RECEIVE_WRITE] = IBV_WC_RECV_RDMA_WITH_IMM,
};

static COLD enum ibv_wc_status translate_failure(roi_wc_status status)
{
	return status < COUNT_OF(statuses) && statuses[status] ? statuses[status] : IBV_WC_GENERAL_ERR;
}

static inline void translate_flags(const roi_completion *from, struct ibv_wc *wc)
{
	if (from->flags & ROI_WC_IMMEDIATE) {
		wc->wc_flags |= IBV_WC_WITH_IMM;
		wc->imm_data = htobe32((uint32_t)from->immediate);
	}
	if (from->flags & ROI_WC_INVALIDATED) {
		wc->wc_flags |= IBV_WC_WITH_INV;
		wc->invalidated_rkey = from->invalidated_key;
	}
	if (from->flags & ROI_WC_NETWORK_HEADER)
		wc->wc_flags |= IBV_WC_GRH;
	if (from->flags & ROI_WC_IPV4)
		wc->sl = NETWORK_IPV4;
}

static inline void translate(const roi_completion *from, struct ibv_wc *wc)
{
	*wc = (struct ibv_wc){
		.wr_id = from->id,
		.opcode = opcodes[(uint8_t)from->opcode],
		.byte_len = from->length,
		.qp_num = from->qp_number,
		.src_qp = from->source_qp,
		.pkey_index = from->pkey_index,
		.slid = from->source_lid,
	};
	if (UNLIKELY(from->status))
		wc->status = translate_failure(from->status);
	else if (from->flags)
		translate_flags(from, wc);
}

NEVER_INLINE int poll_several(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	roi_completion batch[BATCH];
	int total = 0;

	while (total < room) {
		uint32_t count;
		roi_status status = roi_cq_poll(FACE(cq, cq)->handle, batch,
						(uint32_t)MIN(room - total, BATCH), &count);

		if (UNLIKELY(status))
			return total ? total : -face_failed("ibv_poll_cq", status);
		for (uint32_t i = 0; i < count; i++)
			translate(&batch[i], &wc[total++]);
		if (count < BATCH)
			break;
	}
	return total;
}

int cq_poll(struct ibv_cq *cq, int room, struct ibv_wc *wc)
{
	if (room != 1)
		return poll_several(cq, room, wc);

	roi_completion completion;
	uint32_t count;
	roi_status status = roi_cq_poll(FACE(cq, cq)->handle, &completion, 1, &count);

	if (UNLIKELY(status))
		return -face_failed("ibv_poll_cq", status);
	if (count)
		translate(&completion, wc);
	return (int)count;
}

static struct cq *reader_of(struct ibv_cq_ex *cq)
{
	return CONTAINER_OF(cq, struct cq, ex);
}

/* One at a time, since the program may stop after any of them. */
static int next_poll(struct ibv_cq_ex *ex)
{
	struct cq *cq = reader_of(ex);
	roi_completion completion;
	uint32_t count;
	roi_status status = roi_cq_poll(cq->handle, &completion, 1, &count);

	if (UNLIKELY(status))
		return face_failed("ibv_next_poll", status);
	if (!count)
		return ENOENT;
	translate(&completion, &cq->current);
	cq->timestamp = completion.timestamp;
	ex->wr_id = cq->current.wr_id;
	ex->status = cq->current.status;
	return 0;
}

static void end_poll(struct ibv_cq_ex *ex)
{
	lock_release(&reader_of(ex)->polling);
}

static int start_poll(struct ibv_cq_ex *ex, struct ibv_poll_cq_attr *attr)
{
	struct cq *cq = reader_of(ex);

	if (UNLIKELY(attr && attr->comp_mask))
		return face_refuse("ibv_start_poll", EINVAL, "comp_mask must be 0");
	if (!cq->single_threaded)
		lock_take(&cq->polling);

	int error = next_poll(ex);
	if (error)
		end_poll(ex);
	return error;
}

#define READER(type, member)                            \
	static type read_##member(struct ibv_cq_ex *cq) \
	{                                               \
		return reader_of(cq)->current.member;   \
	}

READER(enum ibv_wc_opcode, opcode)
READER(uint32_t, vendor_err)
READER(uint32_t, byte_len)
READER(__be32, imm_data)
READER(uint32_t, qp_num)
READER(uint32_t, src_qp)
READER(unsigned, wc_flags)
READER(uint32_t, slid)
READER(uint8_t, sl)
READER(uint8_t, dlid_path_bits)

static uint64_t read_timestamp(struct ibv_cq_ex *cq)
{
	return reader_of(cq)->timestamp;
}

static uint64_t read_wall_clock(struct ibv_cq_ex *cq)
{
	uint64_t age = clock_now() - reader_of(cq)->timestamp;
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec - age;
}

void cq_install_reader(struct ibv_cq_ex *cq)
{
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_vendor_err = read_vendor_err;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	cq->read_completion_ts = read_timestamp;
	cq->read_completion_wallclock_ns = read_wall_clock;
}
