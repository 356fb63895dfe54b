/* The ibv_wr_* interface. Requests gather here from ibv_wr_start() and are posted together by
 * ibv_wr_complete(), since until then the program may abort them. */
#include "verbs/data_path/request.h"

#include <stdlib.h>

/* The installed header may lack them. */
enum { WITH_FLUSH = 1 << 11, WITH_ATOMIC_WRITE = 1 << 12, FLUSH_LEVEL_MR = 1 };

struct builder {
	struct lock lock; /* from start to complete or abort */
	int error;	  /* the first since the start */
	struct ibv_qp_cap cap;
	roi_send *current, *next_request, *end;
	uint8_t *next_byte; /* scatter lists and inline data follow the requests */
	roi_send spare;	    /* takes the calls that follow a refusal */
	roi_send requests[];
};

static struct builder *builder_of(struct ibv_qp_ex *qp)
{
	return CONTAINER_OF(qp, struct qp, ex)->builder;
}

static COLD void refuse(struct builder *builder, int error, const char *what, size_t limit)
{
	if (!builder->error)
		builder->error = face_refuse("ibv_wr_complete", error, "%s passes the limit of %zu",
					     what, limit);
	builder->current = &builder->spare;
}

static void start(struct ibv_qp_ex *qp)
{
	struct builder *builder = builder_of(qp);

	lock_take(&builder->lock);
	builder->error = 0;
	builder->current = &builder->spare;
	builder->next_request = builder->requests;
	builder->next_byte = (uint8_t *)builder->end;
}

static void abort_all(struct ibv_qp_ex *qp)
{
	lock_release(&builder_of(qp)->lock);
}

static int complete(struct ibv_qp_ex *qp)
{
	struct builder *builder = builder_of(qp);
	uint32_t count = (uint32_t)(builder->next_request - builder->requests);
	int error = builder->error;

	if (LIKELY(!error && count)) {
		roi_qp *handle = FACE(qp, &qp->qp_base)->handle;

		builder->requests[0].flags |= ROI_SEND_ALL_OR_NONE;
		error = face_result("ibv_wr_complete",
				    roi_post_send(handle, builder->requests, count, NULL));
	}
	lock_release(&builder->lock);
	return error;
}

/* Whether data is inline follows from the call that sets it, and not from the flags. */
static inline roi_send *begin(struct ibv_qp_ex *qp, roi_opcode opcode, uint32_t flags, uint32_t key,
			      uint64_t address)
{
	struct builder *builder = builder_of(qp);

	if (UNLIKELY(builder->next_request == builder->end))
		refuse(builder, ENOMEM, "the number of requests", builder->cap.max_send_wr);
	else
		builder->current = builder->next_request++;
	*builder->current = (roi_send){
		.id = qp->wr_id,
		.opcode = opcode,
		.flags = flags | request_flags(qp->wr_flags & ~(unsigned)IBV_SEND_INLINE),
		.remote_key = key,
		.remote_address = address,
	};
	return builder->current;
}

static void add_send(struct ibv_qp_ex *qp)
{
	begin(qp, ROI_OP_SEND, 0, 0, 0);
}

static void add_send_immediate(struct ibv_qp_ex *qp, __be32 immediate)
{
	begin(qp, ROI_OP_SEND, ROI_SEND_IMMEDIATE, 0, 0)->immediate = be32toh(immediate);
}

static void add_send_invalidate(struct ibv_qp_ex *qp, uint32_t key)
{
	begin(qp, ROI_OP_SEND, ROI_SEND_INVALIDATE, key, 0);
}

static void add_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin(qp, ROI_OP_WRITE, 0, key, address);
}

static void add_write_immediate(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 immediate)
{
	begin(qp, ROI_OP_WRITE, ROI_SEND_IMMEDIATE, key, address)->immediate = be32toh(immediate);
}

static void add_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin(qp, ROI_OP_READ, 0, key, address);
}

static void add_compare_swap(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint64_t compare,
			     uint64_t swap)
{
	request_set_atomic(begin(qp, ROI_OP_COMPARE_SWAP, 0, key, address), swap, compare);
}

static void add_fetch_add(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint64_t addend)
{
	request_set_atomic(begin(qp, ROI_OP_FETCH_ADD, 0, key, address), addend, 0);
}

static void add_atomic_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, const void *word)
{
	memcpy(&begin(qp, ROI_OP_ATOMIC_WRITE, 0, key, address)->atomic.operand, word,
	       sizeof(uint64_t));
}

static void add_flush(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, size_t length, uint8_t type,
		      uint8_t level)
{
	roi_send *request = begin(qp, ROI_OP_FLUSH, 0, key, address);

	request->flush.length = length;
	request->flush.access = (uint16_t)(type * ROI_ACCESS_FLUSH_GLOBAL);
	request->flush.whole_region = level;
	if (level > FLUSH_LEVEL_MR)
		refuse(builder_of(qp), EINVAL, "a Flush's selectivity level", FLUSH_LEVEL_MR);
}

static void add_bind(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t key,
		     const struct ibv_mw_bind_info *info)
{
	request_set_bind(begin(qp, ROI_OP_BIND, 0, 0, 0), mw, key, info);
}

static void add_invalidate(struct ibv_qp_ex *qp, uint32_t key)
{
	begin(qp, ROI_OP_INVALIDATE, 0, 0, 0)->invalidate.key = key;
}

static void set_datagram(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qp_number, uint32_t qkey)
{
	request_set_datagram(builder_of(qp)->current, ah, qp_number, qkey);
}

static void set_srq(struct ibv_qp_ex *qp, uint32_t number)
{
	builder_of(qp)->current->remote_srq = number;
}

static size_t room_for(size_t entries, size_t inline_bytes)
{
	return (entries + (inline_bytes + sizeof(roi_sge) - 1) / sizeof(roi_sge)) * sizeof(roi_sge);
}

/* A scatter list for the current request, with room behind it. NULL after a refusal. */
static inline roi_sge *attach_list(struct builder *builder, size_t entries, size_t inline_bytes)
{
	roi_send *request = builder->current;
	roi_sge *list = (roi_sge *)builder->next_byte;

	if (UNLIKELY(request == &builder->spare || request->sge)) {
		refuse(builder, EINVAL, "the number of data setters for a request", 1);
		return NULL;
	}
	builder->next_byte += room_for(entries, inline_bytes);
	request->sge = list;
	request->sge_count = (uint32_t)entries;
	return list;
}

static void set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *entries)
{
	struct builder *builder = builder_of(qp);

	if (UNLIKELY(count > builder->cap.max_send_sge)) {
		refuse(builder, EINVAL, "the scatter list", builder->cap.max_send_sge);
		return;
	}

	roi_sge *list = attach_list(builder, count, 0);
	for (size_t i = 0; list && i < count; i++)
		list[i] = (roi_sge){entries[i].addr, entries[i].length, entries[i].lkey};
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length)
{
	set_sge_list(qp, 1, &(struct ibv_sge){address, length, key});
}

static void set_inline_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *pieces)
{
	struct builder *builder = builder_of(qp);
	size_t length = 0;

	for (size_t i = 0; i < count; i++) {
		if (UNLIKELY(pieces[i].length > builder->cap.max_inline_data - length)) {
			refuse(builder, EINVAL, "the inline data", builder->cap.max_inline_data);
			return;
		}
		length += pieces[i].length;
	}

	roi_sge *list = length ? attach_list(builder, 1, length) : NULL;
	if (!list)
		return;

	void *bytes = list + 1;
	*list = (roi_sge){.address = (uintptr_t)bytes, .length = (uint32_t)length};
	builder->current->flags |= ROI_SEND_INLINE;
	for (size_t i = 0; i < count; i++) {
		if (pieces[i].length)
			bytes = mempcpy(bytes, pieces[i].addr, pieces[i].length);
	}
}

static void set_inline(struct ibv_qp_ex *qp, void *address, size_t length)
{
	set_inline_list(qp, 1, &(struct ibv_data_buf){address, length});
}

static uint64_t supported_operations(enum ibv_qp_type type, uint32_t device_flags)
{
	const uint64_t sends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
	uint64_t connected = sends | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
			     IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW |
			     IBV_QP_EX_WITH_SEND_WITH_INV;

	if (type == IBV_QPT_UD)
		return sends;
	if (type == IBV_QPT_UC)
		return connected;
	if (device_flags & ROI_HCA_ATOMICS)
		connected |= IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	if (device_flags & ROI_HCA_FLUSH)
		connected |= WITH_FLUSH | WITH_ATOMIC_WRITE;
	return connected | IBV_QP_EX_WITH_RDMA_READ;
}

int builder_check(const struct ibv_qp_init_attr_ex *init)
{
	return check_mask("ibv_create_qp_ex", "send_ops_flags", init->send_ops_flags,
			  supported_operations(init->qp_type, face_attr()->flags));
}

static void install(struct ibv_qp_ex *qp)
{
	qp->wr_start = start;
	qp->wr_complete = complete;
	qp->wr_abort = abort_all;
	qp->wr_send = add_send;
	qp->wr_send_imm = add_send_immediate;
	qp->wr_send_inv = add_send_invalidate;
	qp->wr_rdma_write = add_write;
	qp->wr_rdma_write_imm = add_write_immediate;
	qp->wr_rdma_read = add_read;
	qp->wr_atomic_cmp_swp = add_compare_swap;
	qp->wr_atomic_fetch_add = add_fetch_add;
	qp->wr_bind_mw = add_bind;
	qp->wr_local_inv = add_invalidate;
	qp->wr_set_ud_addr = set_datagram;
	qp->wr_set_xrc_srqn = set_srq;
	qp->wr_set_sge = set_sge;
	qp->wr_set_sge_list = set_sge_list;
	qp->wr_set_inline_data = set_inline;
	qp->wr_set_inline_data_list = set_inline_list;
}

/* There is room for a whole send queue, but only the pages that a batch reaches are touched. */
int builder_create(struct qp *qp, const struct ibv_qp_cap *cap)
{
	size_t data = MAX(room_for(cap->max_send_sge, 0), room_for(1, cap->max_inline_data));
	struct builder *builder =
		malloc(sizeof(*builder) + cap->max_send_wr * (sizeof(roi_send) + data));

	if (!builder)
		return face_refuse("ibv_create_qp_ex", ENOMEM, "out of memory");
	*builder = (struct builder){.cap = *cap, .end = builder->requests + cap->max_send_wr};
	qp->builder = builder;
	install(&qp->ex);
	qp->wr_atomic_write = add_atomic_write;
	qp->wr_flush = add_flush;
	return 0;
}

EXPORT struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	return FACE(qp, qp)->builder ? &FACE(qp, qp)->ex : NULL;
}
