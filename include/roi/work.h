/* Work requests and completions. They travel in arrays, so their sizes are fixed: leave the reserved
 * members zero. */
#ifndef ROI_WORK_H
#define ROI_WORK_H

#include <roi/status.h>

ROI_BEGIN_DECLS

/* One entry of a scatter list. */
typedef struct roi_sge {
	uint64_t address;
	uint32_t length;
	uint32_t key;
} roi_sge;

typedef enum roi_opcode {
	ROI_OP_SEND = 0,
	ROI_OP_WRITE = 1,
	ROI_OP_READ = 2,
	ROI_OP_FETCH_ADD = 3,
	ROI_OP_COMPARE_SWAP = 4,
	ROI_OP_BIND = 5,
	ROI_OP_INVALIDATE = 6,
	ROI_OP_FAST_REGISTER = 7,
	/* With ROI_HCA_FLUSH, toward a roi peer. They have no scatter list, and count as atomics do
	 * against the read depth. */
	ROI_OP_ATOMIC_WRITE = 8, /* stores `atomic.operand` whole; it needs the remote write right */
	ROI_OP_FLUSH = 9,	 /* makes earlier Writes visible to all, or persistent */
	/* Only in completions. */
	ROI_OP_RECEIVE = 128,
	ROI_OP_RECEIVE_WRITE = 129, /* a Write with immediate data; the buffer is untouched */
} roi_opcode;

/* As in verbs, a flag has no effect on an opcode that it does not concern. */
enum roi_send_flags {
	/* Give a completion on success too. It frees the slots of the unsignalled requests before it.
	 */
	ROI_SEND_SIGNALED = 1 << 0,
	ROI_SEND_FENCE = 1 << 1,       /* start only when earlier Reads and atomics have finished */
	ROI_SEND_SOLICITED = 1 << 2,   /* wake a receiver that waits for solicited completions */
	ROI_SEND_INLINE = 1 << 3,      /* copy the data during the post, with no key */
	ROI_SEND_IMMEDIATE = 1 << 4,   /* a Send or Write carries `immediate`, and takes a receive */
	ROI_SEND_INVALIDATE = 1 << 5,  /* a Send revokes the peer's `remote_key` */
	ROI_SEND_MASKED = 1 << 6,      /* an atomic uses its masks, as in RFC 7306 */
	ROI_SEND_ALL_OR_NONE = 1 << 7, /* on an array's first: if any is refused, none is posted */
};

typedef struct roi_send {
	uint64_t id;
	roi_opcode opcode;
	uint32_t flags; /* enum roi_send_flags */
	const roi_sge *sge;
	uint32_t sge_count;
	uint32_t remote_key;
	uint64_t remote_address;
	uint64_t immediate;
	uint32_t remote_srq; /* XRC: the number of the peer's shared receive queue */
	uint32_t reserved;
	union {
		/* The target is 8 aligned bytes in the peer's byte order. Its old value lands in the
		 * scatter list. */
		struct {
			uint64_t operand; /* to add, or to swap in */
			uint64_t compare;
			uint64_t operand_mask;
			uint64_t compare_mask;
		} atomic;
		struct {
			roi_ah *ah;
			uint32_t qp_number;
			uint32_t qkey; /* with the top bit set, the queue pair's own is sent */
		} datagram;
		struct {
			roi_mw *mw;
			uint64_t address;
			uint64_t length;     /* 0 unbinds a ROI_MW_PER_PD window */
			uint32_t region_key; /* the region's local key */
			uint16_t access;     /* remote rights from enum roi_access */
			uint8_t key_tag;     /* the low 8 bits of the window's new key */
			bool zero_based;     /* requests address the first byte as 0 */
		} bind;
		struct {
			roi_mr *mr;
			roi_area *area;
			uint64_t iova;
			uint16_t access;
			uint8_t key_tag;
		} fast_register;
		struct {
			uint32_t key;
		} invalidate;
		struct {
			uint64_t length;   /* from `remote_address` */
			uint16_t access;   /* one ROI_ACCESS_FLUSH_ right or both: what is asked for */
			bool whole_region; /* instead of that range */
		} flush;
	};
} roi_send;

typedef struct roi_receive {
	uint64_t id;
	const roi_sge *sge;
	uint32_t sge_count;
	uint32_t queue; /* DDP's queue number on a ROI_QP_DDP, else 0 */
} roi_receive;

enum roi_completion_flags {
	ROI_WC_IMMEDIATE = 1 << 0,
	ROI_WC_INVALIDATED = 1 << 1,
	ROI_WC_SOLICITED = 1 << 2,
	ROI_WC_NETWORK_HEADER = 1 << 3, /* the buffer starts with ROI_DATAGRAM_HEADER bytes */
	ROI_WC_IPV4 = 1 << 4,		/* that header is IPv4's, in the last 20 of those bytes */
};

/* What precedes the data of a received datagram, and counts in its length. One that was sent to a LID
 * leaves this room too, but lacks ROI_WC_NETWORK_HEADER. */
#define ROI_DATAGRAM_HEADER 40

/* After a failure only `id`, `status`, `opcode`, `qp_number` and `qp_context` are meaningful. */
typedef struct roi_completion {
	uint64_t id;
	roi_wc_status status;
	roi_opcode opcode;
	uint32_t length;
	uint32_t flags; /* enum roi_completion_flags */
	uint64_t immediate;
	uint32_t qp_number;
	uint32_t source_qp; /* of a datagram */
	uint32_t invalidated_key;
	uint16_t pkey_index;
	uint16_t source_lid; /* of a datagram, with ROI_HCA_LIDS */
	uint64_t timestamp;  /* CLOCK_MONOTONIC nanoseconds, with ROI_CQ_TIMESTAMPS */
	void *qp_context;
} roi_completion;

ROI_END_DECLS

#endif
