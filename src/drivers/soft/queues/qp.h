/* A queue pair. Its source's lock guards it, unless a member says otherwise. */
#ifndef ROI_SOFT_QP_H
#define ROI_SOFT_QP_H

#include "drivers/soft/datagram/pending.h"
#include "drivers/soft/memory/region_cache.h"
#include "drivers/soft/progress/cq.h"
#include "drivers/soft/queues/receive_queue.h"
#include "drivers/soft/queues/send_queue.h"

enum { QP_NUMBER_MASK = 0xffffff };

/* What this end has sent on the present link. */
struct outbound {
	uint32_t sequence; /* of the next request, or of the one being sent */
	uint32_t acked;	   /* the peer has carried out those before it */
	uint32_t offset;   /* into the request being sent */
	uint32_t reads;	   /* Reads and atomics that await their response */
	uint32_t msn[DDP_QUEUES];
	uint32_t sink_stag; /* a Read's sink is this plus its sequence: valid once, and only for that
			       Read */
	uint32_t response_offset;

	/* A segment that the link has taken in part. */
	uint32_t segment_left;
	bool segment_is_response;
	bool abandoned; /* its memory has gone */

	bool immediate_is_next; /* toward a standard peer, the Write has gone and its Immediate Data
				   follows */
	bool unflushed;
	bool responses_turn;

	/* The peer had no receive: go back to `acked`, wait until it has one, and mark the replay. */
	bool must_rewind, awaits_receive, replay;
	uint64_t rnr_deadline;
	/* Unless 0, the most requests in flight. It keeps a slow receiver from having a long queue
	 * replayed for each receive, and grows with acknowledgements until it is lifted. */
	uint32_t window;

	uint32_t migrations; /* of the link, as far as the program has been told */
	unsigned polls_at_direct;
	uint64_t direct_at;
	uint64_t bulk_posted_at;
};

/* What is to be done with a segment's payload. */
enum sink { SINK_UNDECIDED, SINK_DISCARD, SINK_RECEIVE, SINK_WRITE, SINK_READ };

/* See ack.h. */
struct ack {
	uint32_t sent;
	bool is_urgent;	  /* the peer waits for the one that is owed */
	unsigned age;	  /* in visits */
	int credit;	  /* above 0, the program has been answering at once */
	uint64_t bare_at; /* when one went out alone, if nothing has been posted since */
	uint64_t ride_by;
};

/* What this end is receiving. */
struct inbound {
	struct arrival arrival;
	bool has_arrival;
	bool was_quiet; /* the last visit found nothing */
	enum sink sink;
	uint32_t placed;
	uint8_t ending[8]; /* a message's last bytes, kept until its payload is proven */

	uint32_t executed; /* requests */
	struct ack ack;
	uint32_t msn[DDP_QUEUES];
	uint32_t write_length; /* so far, of the message in progress */
	uint32_t last_write_length;
	uint32_t send_length; /* placed so far in `receive` */
	uint32_t response_length;

	bool discarding; /* requests, until one is marked as a replay; on UC, until the message ends */
	bool rejected;	 /* all further requests, while responses go out ahead of the Terminate */
	uint64_t deadline; /* for those responses, or for paused input */

	/* From here on it outlives the link, and is guarded by `receive_lock`. */
	bool starved; /* the peer waits for a receive */
	bool owes_not_ready;
	atomic_bool receive_posted;
	struct srq *waits_on;
	struct list waiter; /* under that queue's lock */
	bool has_receive;
	uint8_t receive_queue;
	struct srq *receive_srq;
	struct receive receive;
};

/* A Read or atomic that the peer has asked for. */
struct response {
	bool is_atomic;
	const roi_pd *pd;
	uint32_t msn;
	union {
		struct read_request read;
		struct atomic_response atomic;
	};
};

/* See migration.h. */
struct migration {
	roi_gid peer;	/* the link's, when it was armed */
	bool is_forced; /* by the program, which awaits the outcome */
	bool is_untold; /* the alternate was taken before there was a link */
};

/* How it gets a link. */
struct qp_connection {
	/* Changed only with both the control lock and the queue pair's. */
	struct connection *manager;
	bool managed;	  /* by a connection, now or earlier: it never dials by hand */
	bool keeps_ready; /* after the peer's orderly disconnect */
	bool takes_peer_rnr;

	/* Under the control lock alone. */
	struct handshake *dialled, *accepted;
	struct list parked; /* handshakes that wait for ROI_QP_RTR, or for the present link to end */

	struct migration migration;
	bool wants_dial;
	bool awaits_policy; /* and `fail_at` limits that wait */
	bool path_answers;  /* so dialling need not hurry on to the alternate */
	bool spent; /* requests were lost with the link, or the connection ended: no other can follow */
	uint64_t redial_at;
	uint64_t fail_at; /* pending sends fail then */
	char trouble[CAUSE_SIZE];
};

struct counters {
	uint64_t messages_sent, messages_received;
	uint64_t bytes_sent, bytes_received;
	uint64_t bytes_read, bytes_served; /* by this end's Reads, and by the peer's */
	uint64_t errors, dropped, direct, placed_early, migrations;
};

struct qp {
	struct progress_source progress;
	_Atomic roi_qp_state state;
	uint32_t number;
	roi_qp_attr attr;
	struct key_scope scope;
	struct cq *send_cq, *receive_cq;
	struct srq *srq; /* for XRC, the one that the latest request named */
	struct send_queue sq;
	struct outbound out;
	struct ring responses;
	struct counters counters;

	/* The source's lock, but for a datagram queue pair `datagram_lock`: its receiving side is
	 * reached from many connections. A change of state takes both. */
	struct lock *receive_lock;
	struct lock datagram_lock;
	uint32_t receive_queue_count;
	struct ring receives[DDP_QUEUES];
	struct inbound in;

	roi_qp *handle;
	roi_qp_params params;
	bool announced;		    /* ROI_QP_ESTABLISHED_EVENT has been raised */
	atomic_bool overflowed;	    /* a completion of its own was lost */
	struct terminate terminate; /* the last words, unless its fault is TERM_NONE */
	roi_event_code error_event;
	struct holds holds;
	struct qp_connection connection;
	struct peer *peer; /* of its latest datagram */
	struct pendings pendings;
	struct staging *staging;
	uint32_t range_size; /* for the first of a datagram range */
	struct xrcd *xrcd;
	/* Under the control lock. */
	unsigned groups;
	struct list on_vector, in_xrcd;
	char cause[CAUSE_SIZE];
};

roi_status qp_create(roi_qp *const *handles, uint32_t count, roi_device *device, roi_pd *pd,
		     const roi_qp_attr *attr, uint32_t *number);
roi_status qp_destroy(roi_qp *handle);
roi_status qp_modify(roi_qp *handle, const roi_qp_params *params, uint32_t changes);
roi_status qp_query(roi_qp *handle, roi_qp_params *params);
roi_status qp_inspect(roi_qp *handle, roi_qp_report *report);

/* What qp_inspect() gives. With the control lock held. */
void qp_describe(struct qp *qp, roi_qp_report *report);

const char *qp_state_name(roi_qp_state state);
const char *qp_type_name(roi_qp_type type);

/* Both of its locks. */
void qp_lock(struct qp *qp);
void qp_unlock(struct qp *qp);

/* Goes to ROI_QP_RESET. With the control lock and both of its own; the caller then purges its queues.
 */
void qp_reset(struct qp *qp);

/* With the control lock, and none of its own. */
void qp_purge_completions(struct qp *qp);

/* The counters of every queue pair that the process has had. With the control lock held. */
struct counters qp_totals(void);
void qps_start(void);

static inline bool qp_is_reliable(const struct qp *qp)
{
	return qp->attr.type != ROI_QP_UC && qp->attr.type != ROI_QP_UD;
}

/* Whether requests on its link are acknowledged. */
static inline bool qp_uses_acks(const struct qp *qp)
{
	return qp->progress.link->extended && qp->attr.type != ROI_QP_UC;
}

ALWAYS_INLINE void qp_complete(struct qp *qp, struct cq *cq, roi_completion *completion)
{
	completion->qp_number = qp->number;
	completion->qp_context = qp->attr.context;
	if (UNLIKELY(!cq_push(cq, *completion)) && !atomic_exchange(&qp->overflowed, true))
		actor_kick(&qp->progress.actor);
}

/* Completes the receive that was taken. It fills in what identifies it. */
ALWAYS_INLINE void receive_complete(struct qp *qp, roi_completion *completion)
{
	const struct srq *srq = qp->in.receive_srq;

	completion->id = qp->in.receive.id;
	qp->in.has_receive = false;
	qp_complete(qp, srq && srq->cq ? srq->cq : qp->receive_cq, completion);
}

/* Notes traffic, and has both of its queues' polls move it. */
static inline void qp_activate(struct qp *qp)
{
	progress_note_traffic(&qp->progress);
	if (qp->send_cq)
		cq_activate(qp->send_cq, &qp->progress);
	if (qp->receive_cq && qp->receive_cq != qp->send_cq)
		cq_activate(qp->receive_cq, &qp->progress);
}

#endif
