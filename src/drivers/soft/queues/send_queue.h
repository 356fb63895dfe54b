/* A send queue: its requests, and completing them in order. */
#pragma once

#include "base/opcode.h"
#include "drivers/soft/memory/region.h"
#include "drivers/soft/queues/ring.h"

struct qp;

/* Where a datagram goes. An address handle is one of these, less the last two members. */
struct destination {
	roi_gid source, gid;
	uint8_t source_gid_index, traffic_class, hop_limit;
	bool is_this_host, is_multicast, is_by_lid;
	uint32_t qp_number, qkey;
};

/* What is to happen to a request on purpose, when its turn comes. */
enum injection {
	INJECTED_NOTHING,
	INJECTED_DELAY = 1 << 0,
	INJECTED_DROP = 1 << 1,
	INJECTED_BREAK = 1 << 2,
	INJECTED_CHECK = 1 << 3, /* the checker is told when it is sent */
};

struct request {
	uint64_t id;
	uint8_t opcode;	   /* roi_opcode */
	uint8_t flags;	   /* enum roi_send_flags */
	uint8_t status;	   /* roi_wc_status, once it has failed */
	bool done;	   /* with no acknowledgement to wait for */
	uint8_t injection; /* enum injection */
	uint32_t length;
	uint32_t sequence; /* its number among the requests on the link */
	uint32_t remote_key;
	uint64_t remote_address, immediate;
	uint64_t not_before; /* with INJECTED_DELAY */
	uint32_t remote_srq, sge_count;
	union {
		struct {
			uint64_t operand, compare, operand_mask, compare_mask;
		} atomic;
		struct bind_request bind;
		struct fast_register_request fast_register;
	};
	roi_sge sge[]; /* or inline data */
};

/* ring.first <= completed <= sent <= ring.end */
struct send_queue {
	struct ring ring;
	uint32_t completed; /* those before it keep their slots until one of them gives a completion */
	uint32_t sent;	    /* the next to send, or the one being sent */
	uint32_t drain_end; /* in ROI_QP_DRAIN, where sending stops */
	bool halted;	    /* a request has failed, and waits for earlier ones to complete */
};

roi_status send_queue_create(struct send_queue *queue, const roi_qp_attr *attr);

static inline struct request *send_queue_at(const struct send_queue *queue, uint32_t index)
{
	return ring_at(&queue->ring, index);
}

/* Whether it is a Read, or one of those that travel as atomics. */
static inline bool request_has_response(const struct request *request)
{
	return request->opcode >= ROI_OP_READ && !opcode_is_local(request->opcode);
}

static inline bool request_is_local(const struct request *request)
{
	return opcode_is_local(request->opcode);
}

/* A datagram's destination follows its scatter list, at the end of the slot. */
static inline struct destination *request_destination(const struct send_queue *queue,
						      struct request *request)
{
	return (struct destination *)(void *)((uint8_t *)request + queue->ring.stride) - 1;
}

/* "Send", "Write" and so on. */
const char *request_name(const struct request *request);

/* Forgets the latest requests, which have not been started. */
void send_queue_take_back(struct send_queue *queue, uint32_t count);

/* The request to send next, or NULL if there is none or the state keeps it back. */
struct request *send_queue_next(struct qp *qp);

/* Fails the next request for a local reason. It completes after those before it. */
void send_queue_halt(struct qp *qp, roi_wc_status status, const char *cause);

/* Completes what has finished. A failed request moves the queue pair to an error state. */
void send_queue_retire(struct qp *qp);

/* Completes what has finished, then the next with `status`, and the rest as flushed. */
void send_queue_flush(struct qp *qp, roi_wc_status status);

void send_queue_drop_all(struct send_queue *queue);
