/* Queue pairs, shared receive queues and address handles.
 *
 * A queue pair is connected through roi/connection.h, or by hand: each end learns the other's GID,
 * number and starting PSN, and goes through InfiniBand's states with roi_qp_modify(). */
#ifndef ROI_QP_H
#define ROI_QP_H

#include <roi/work.h>

ROI_BEGIN_DECLS

typedef enum roi_qp_type {
	ROI_QP_RC = 0, /* reliable connection */
	ROI_QP_UC = 1, /* unreliable connection */
	ROI_QP_UD = 2, /* unreliable datagrams */
	ROI_QP_XRC_SEND = 3,
	ROI_QP_XRC_RECEIVE = 4,
	ROI_QP_DDP = 5, /* DDP with no RDMAP above it */
} roi_qp_type;

typedef enum roi_qp_state {
	ROI_QP_RESET = 0,
	ROI_QP_INIT = 1,
	ROI_QP_RTR = 2,	       /* ready to receive */
	ROI_QP_RTS = 3,	       /* ready to send */
	ROI_QP_DRAIN = 4,      /* finishing the sends that have started, and starting no more */
	ROI_QP_SEND_ERROR = 5, /* an unreliable queue pair's send failed; it still receives */
	ROI_QP_ERROR = 6,
} roi_qp_state;

enum roi_qp_flags {
	ROI_QP_SIGNAL_ALL = 1 << 0,
	/* If the peer agrees, the connection survives a lost path, as under the failover setting, and
	 * raises ROI_QP_MIGRATED_EVENT each time. A ROI_QP_UD follows only the setting. */
	ROI_QP_FAILOVER = 1 << 1,
	/* Copy every attribute but `context` from `original`. A ROI_QP_UD also gets its Q_Key and
	 * partition, and is started as far as it was. It takes no other flag. */
	ROI_QP_CLONE = 1 << 2,
};

typedef struct roi_qp_attr {
	size_t size;
	roi_qp_type type;
	uint32_t flags; /* enum roi_qp_flags */
	roi_cq *send_cq;
	roi_cq *receive_cq;
	roi_srq *srq;	/* receives come from here, if set */
	roi_xrcd *xrcd; /* for ROI_QP_XRC_RECEIVE, which has no domain or queue of its own */
	uint32_t send_requests, receive_requests;
	uint32_t send_sge, receive_sge;
	uint32_t inline_size;
	void *context;
	roi_qp *original; /* with ROI_QP_CLONE */
} roi_qp_attr;

/* Where packets go. */
typedef struct roi_route {
	roi_gid gid;
	uint32_t source_gid_index;
	uint32_t flow_label;
	uint8_t traffic_class;
	uint8_t hop_limit;
	uint16_t lid; /* with ROI_HCA_LIDS, the destination if `gid` is all zeros */
	uint8_t reserved[4];
} roi_route;

/* The destination number of a queue pair whose peer comes from a roi_connection. */
#define ROI_QP_NUMBER_CONNECTED 2
/* The destination number of a multicast datagram. */
#define ROI_QP_NUMBER_MULTICAST 0xffffff
/* As `rnr_retry`: a Send waits for a receive without limit. */
#define ROI_RNR_FOREVER 7

typedef enum roi_migration {
	ROI_MIGRATED = 0,
	ROI_MIGRATION_REARM = 1,
	ROI_MIGRATION_ARMED = 2,
} roi_migration;

/* The values are InfiniBand's, codes included. */
typedef struct roi_qp_params {
	size_t size;
	roi_qp_state state;
	roi_qp_state current_state;
	bool notify_drained;
	bool draining; /* only reported */
	uint16_t pkey_index;
	uint32_t access; /* remote rights from enum roi_access */
	uint32_t qkey;
	roi_route route;
	uint32_t path_mtu; /* in bytes */
	uint32_t peer_qp_number;
	uint32_t receive_psn, send_psn;
	uint8_t read_depth;	 /* Reads and atomics that this end may have in flight */
	uint8_t peer_read_depth; /* and those that it takes from the peer */
	uint8_t min_rnr_timer;
	uint8_t timeout;
	uint8_t retry_count;
	uint8_t rnr_retry;
	roi_migration migration;
	roi_route alternate_route;
	uint32_t send_requests, receive_requests;
} roi_qp_params;

enum roi_qp_changes {
	ROI_QP_SET_STATE = 1 << 0,
	ROI_QP_SET_CURRENT_STATE = 1 << 1,
	ROI_QP_SET_NOTIFY_DRAINED = 1 << 2,
	ROI_QP_SET_ACCESS = 1 << 3,
	ROI_QP_SET_PKEY_INDEX = 1 << 4,
	ROI_QP_SET_PORT = 1 << 5, /* has no member, since there is one port */
	ROI_QP_SET_QKEY = 1 << 6,
	ROI_QP_SET_ROUTE = 1 << 7,
	ROI_QP_SET_PATH_MTU = 1 << 8,
	ROI_QP_SET_TIMEOUT = 1 << 9,
	ROI_QP_SET_RETRY_COUNT = 1 << 10,
	ROI_QP_SET_RNR_RETRY = 1 << 11,
	ROI_QP_SET_RECEIVE_PSN = 1 << 12,
	ROI_QP_SET_READ_DEPTH = 1 << 13,
	ROI_QP_SET_ALTERNATE_ROUTE = 1 << 14,
	ROI_QP_SET_MIN_RNR_TIMER = 1 << 15,
	ROI_QP_SET_SEND_PSN = 1 << 16,
	ROI_QP_SET_PEER_READ_DEPTH = 1 << 17,
	ROI_QP_SET_MIGRATION = 1 << 18,
	ROI_QP_SET_CAPACITY = 1 << 19, /* send_requests and receive_requests */
	ROI_QP_SET_PEER_QP_NUMBER = 1 << 20,
};

typedef enum roi_qp_wait {
	ROI_WAIT_NOTHING = 0,
	ROI_WAIT_CONNECTION = 1,    /* for the peer to answer, or to reach ROI_QP_RTR */
	ROI_WAIT_PEER_RECEIVE = 2,  /* for the peer to post a receive */
	ROI_WAIT_LOCAL_RECEIVE = 3, /* the peer's Send waits for a receive here */
	ROI_WAIT_ACKNOWLEDGEMENT = 4,
	ROI_WAIT_RESPONSE = 5, /* to a Read or atomic */
	ROI_WAIT_LINK = 6,     /* for the peer to take more bytes */
	ROI_WAIT_STATE = 7,    /* for the program to move this end to ROI_QP_RTR or ROI_QP_RTS */
} roi_qp_wait;

/* For diagnosis and monitoring. The counters run from the queue pair's creation. The texts but `link`
 * are for people. */
typedef struct roi_qp_report {
	size_t size;
	roi_qp_state state;
	roi_qp_wait waiting;
	char link[16];		  /* "tcp", "shm" and so on; empty while there is none */
	char peer[ROI_NAME_SIZE]; /* its address, as text */
	uint32_t sends_pending, receives_posted;
	uint64_t messages_sent, messages_received;
	uint64_t bytes_sent, bytes_received;
	uint64_t errors;
	uint64_t dropped;      /* unreliable messages with no receive, or a wrong key */
	uint64_t direct;       /* Writes and Reads that this end copied by itself */
	uint64_t placed_early; /* segments placed before earlier ones had come */
	uint64_t migrations;   /* changes of path */
	char cause[256];       /* of the first error since the last reset */
	/* The TCP paths that now carry it: more than one under the multipath setting. */
	uint64_t path_count;
	char paths[1024]; /* "LOCAL to PEER" for each, with commas between */
} roi_qp_report;

/* `pd` is NULL for ROI_QP_XRC_RECEIVE alone. The queue pair starts in ROI_QP_RESET. ROI_LIMIT if a size
 * passes the device's. ROI_INVALID for an unknown type, or for a queue or flag that the type lacks or
 * cannot have. */
ROI_API roi_status roi_qp_create(roi_pd *pd, const roi_qp_attr *attr, roi_qp **qp);

/* Makes 2^`count_log2` of ROI_QP_UD with consecutive numbers, or none. Datagrams sent to the first
 * number are spread over them by a hash of the sender. Each is destroyed by itself. Another type, or
 * ROI_QP_CLONE, is ROI_INVALID. ROI_LIMIT past `max_qp_range_log2`, or as for roi_qp_create(). */
ROI_API roi_status roi_qp_create_range(roi_pd *pd, const roi_qp_attr *attr, uint32_t count_log2,
				       roi_qp **qps);

/* Takes a new ROI_QP_UD to ROI_QP_RTS. It receives the datagrams that carry `qkey`. ROI_INVALID for
 * another type, and otherwise as roi_qp_modify(). */
ROI_API roi_status roi_qp_start_datagrams(roi_qp *qp, uint32_t qkey);

/* Pending requests are dropped with no completion, and its completions that wait are removed.
 * ROI_BUSY while it is in a multicast group. */
ROI_API roi_status roi_qp_destroy(roi_qp *qp);

ROI_API uint32_t roi_qp_number(const roi_qp *qp);

/* Applies the members that `changes` names, or none: InfiniBand's rules say which each change of state
 * needs and allows. ROI_BAD_STATE if they allow no such change, or `current_state` is wrong.
 * ROI_INVALID for a member that is missing, not allowed, or names an empty GID or P_Key entry, and
 * ROI_LIMIT for one that is too large. */
ROI_API roi_status roi_qp_modify(roi_qp *qp, const roi_qp_params *params, uint32_t changes);

/* Either result may be NULL. */
ROI_API roi_status roi_qp_query(roi_qp *qp, roi_qp_attr *attr, roi_qp_params *params);

/* It takes locks that the data path needs, so keep it off that path. */
ROI_API roi_status roi_qp_inspect(roi_qp *qp, roi_qp_report *report);

/* Posts requests in order and stops at the first that is refused. `posted`, unless NULL, says how many
 * were taken. The arrays may be reused at once, and the buffers after completion. The refusals are
 * ROI_QUEUE_FULL; ROI_BAD_STATE before ROI_QP_RTS; ROI_LIMIT for too many scatter entries or inline
 * bytes; and ROI_INVALID for an opcode that the type lacks, or an operand that is missing. */
ROI_API roi_status roi_post_send(roi_qp *qp, const roi_send *requests, uint32_t count,
				 uint32_t *posted);

/* The same for receives. ROI_QUEUE_FULL; ROI_BAD_STATE in ROI_QP_RESET; ROI_LIMIT for too many scatter
 * entries; and ROI_INVALID if it has no such queue of its own. */
ROI_API roi_status roi_post_receive(roi_qp *qp, const roi_receive *requests, uint32_t count,
				    uint32_t *posted);

/* Starts or stops the delivery of a group's datagrams to a ROI_QP_UD. Attaching twice is the same as
 * once. With a fabric manager, the process counts as a member for as long as it has a queue pair
 * attached; these calls tell the manager, and do not wait for it. ROI_INVALID for another type, a GID
 * that is no group's, or leaving a group that it is not in. ROI_NO_RESOURCES past
 * `max_multicast_groups` or `max_group_members`. */
ROI_API roi_status roi_multicast_attach(roi_qp *qp, const roi_gid *group);
ROI_API roi_status roi_multicast_detach(roi_qp *qp, const roi_gid *group);

typedef struct roi_srq_attr {
	size_t size;
	uint32_t requests;
	uint32_t sge;
	uint32_t limit; /* raise ROI_SRQ_LIMIT_EVENT once, when fewer than this remain */
	roi_xrcd *xrcd; /* for XRC, with `cq` */
	roi_cq *cq;
	void *context;
	uint32_t number; /* only reported: what XRC senders name */
	uint32_t reserved;
} roi_srq_attr;

enum roi_srq_changes {
	ROI_SRQ_SET_REQUESTS = 1 << 0,
	ROI_SRQ_SET_LIMIT = 1 << 1,
};

/* ROI_INVALID for 0 requests, or only one of `xrcd` and `cq`. ROI_LIMIT if a size passes the
 * device's. */
ROI_API roi_status roi_srq_create(roi_pd *pd, const roi_srq_attr *attr, roi_srq **srq);

/* ROI_BUSY while a queue pair uses it. */
ROI_API roi_status roi_srq_destroy(roi_srq *srq);

/* ROI_INVALID for a size below what is posted or below the limit, and ROI_LIMIT past
 * `max_srq_requests`. */
ROI_API roi_status roi_srq_modify(roi_srq *srq, const roi_srq_attr *attr, uint32_t changes);

ROI_API roi_status roi_srq_query(roi_srq *srq, roi_srq_attr *attr);

/* As roi_post_receive(): ROI_QUEUE_FULL, or ROI_LIMIT for too many scatter entries. */
ROI_API roi_status roi_srq_post(roi_srq *srq, const roi_receive *requests, uint32_t count,
				uint32_t *posted);

/* An XRC domain is confined to one process. */
ROI_API roi_status roi_xrcd_create(roi_device *device, roi_xrcd **xrcd);

/* ROI_BUSY while a queue pair or shared receive queue is in it. */
ROI_API roi_status roi_xrcd_destroy(roi_xrcd *xrcd);

/* A request needs its address handle only during the post. ROI_INVALID if the source GID entry is
 * empty. */
ROI_API roi_status roi_ah_create(roi_pd *pd, const roi_route *route, roi_ah **ah);
ROI_API roi_status roi_ah_destroy(roi_ah *ah);

ROI_END_DECLS

#endif
