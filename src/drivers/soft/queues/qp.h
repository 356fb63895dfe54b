/* A queue pair, and its states. Its progress source's lock guards it, unless a member says otherwise.
 */
#pragma once

#include "drivers/soft/memory/region_cache.h"
#include "drivers/soft/memory/spans.h"
#include "drivers/soft/progress/cq.h"
#include "drivers/soft/queues/receive_queue.h"
#include "drivers/soft/queues/send_queue.h"

/* The top 16 bits of a number are a TCP port that its process listens on, so that the number leads a
 * peer there. The low 8 pick one of that listener's queue pairs. */
enum { QP_NUMBER_MASK = 0xffffff, QP_INDEX_BITS = 8 };

static inline uint16_t qpn_listener_port(uint32_t qp_number)
{
	return (uint16_t)(qp_number >> QP_INDEX_BITS);
}

/* RNR is InfiniBand's "receiver not ready" (9.7.5.2.8). Here the responder says when it is ready again,
 * and the requester then replays from the first request that was not carried out. */
enum ONE_BYTE requester_state {
	REQUESTER_SENDING,
	REQUESTER_TOLD_RNR,  /* it goes back once the segment in progress has ended, and then waits */
	REQUESTER_REWINDING, /* the same, but the responder is ready already */
	REQUESTER_RNR_WAIT,
	REQUESTER_REPLAYING,   /* its next segment is marked, as the one at which discarding stops */
	REQUESTER_INTERRUPTED, /* until the two ends have resumed */
};

/* After an interruption each end says how far it has got. See transport/replay.h. */
enum resumption {
	RESUMED,
	RESUME_ANSWER_DUE, /* it has heard, and has yet to say */
	/* In these two, what arrives is discarded. */
	RESUME_DUE,
	RESUME_AWAITED,
};

/* In all but the first two, requests are discarded. */
enum ONE_BYTE responder_state {
	RESPONDER_READY,
	RESPONDER_PAUSED,  /* a standard peer cannot be told RNR, so its input waits for a receive */
	RESPONDER_RNR_DUE, /* it has no receive, and has yet to say so */
	RESPONDER_RNR,
	RESPONDER_AWAITING_REPLAY,
	RESPONDER_DROPPING,    /* the rest of an unreliable message */
	RESPONDER_TERMINATING, /* responses to earlier requests go out ahead of the Terminate */
};

/* What this end has sent on the present link. */
struct outbound {
	uint32_t sequence; /* of the next request, or of the one being sent */
	uint32_t acked;	   /* the peer has carried out those before it */
	uint32_t offset;   /* into the request being sent */
	uint32_t reads;	   /* Reads and atomics that await their response */
	uint32_t msn[DDP_QUEUES];
	/* A Read's sink is this plus its sequence: valid once, and only for that Read. */
	uint32_t sink_stag;
	uint32_t response; /* the next to send; earlier ones are kept until the peer is known to have
			      them */
	uint32_t response_offset;
	uint32_t resumed_offsets; /* how far into a request and a response the peer last said that it
				     was */
	enum requester_state state;
	bool segment_is_response; /* the latest one */

	/* Toward a standard peer: a Write has gone, and its Immediate Data follows. */
	bool immediate_is_next;
	bool unflushed;

	/* Unless 0, the most requests in flight. It keeps a slow receiver from having a long queue
	 * replayed for each receive, and grows with acknowledgements until it is lifted. */
	uint32_t window;

	uint32_t migrations; /* of the link, as far as the program has been told */
	unsigned polls_at_direct, direct_run;
	uint32_t given; /* bytes of payload, to the link; it wraps */
	uint64_t rnr_deadline;
	uint64_t rnr_overdue_at; /* with it: when an adapter would give up */
	uint64_t direct_at;
	uint64_t bulk_posted_at;
};

/* The Data Sink of the segment that is arriving. */
enum ONE_BYTE sink {
	SINK_NO_SEGMENT,
	SINK_UNDECIDED,
	SINK_DISCARD,
	SINK_RECEIVE,
	SINK_WRITE,
	SINK_READ
};

/* See transport/ack.h. */
struct ack {
	uint32_t sent;
	bool is_urgent; /* the peer waits for the one that is owed */
	uint16_t age;	/* in polls */
	struct ride ride;
};

/* What this end is receiving. */
struct inbound {
	enum responder_state state;
	enum sink sink;
	uint8_t resumption;    /* enum resumption */
	bool is_deaf;	       /* it is not ready to receive, and its link cannot be paused */
	bool found_corruption; /* since it last resumed */
	uint8_t setbacks : 4,
		corruptions : 4; /* since `progress_mark` last changed, at `progressed_at` */
	uint64_t progressed_at;
	struct arrival arrival;
	uint32_t progress_mark;
	uint32_t placed;
	uint8_t ending[WORD_SIZE]; /* a message's last bytes, kept until its payload is proven */

	uint32_t executed; /* requests */
	uint32_t answered; /* responses that have come whole */
	struct ack ack;
	uint32_t msn[DDP_QUEUES];
	uint32_t write_length; /* so far, of the message in progress */
	uint32_t last_write_length;
	uint32_t send_length; /* placed so far in `receive` */
	uint32_t response_length;
	uint64_t deadline; /* for RESPONDER_TERMINATING, or for paused input */

	/* From here on it outlives the link, and is guarded by qp_lock_receiving(). */
	atomic_bool receive_posted; /* since the responder lacked one */
	bool has_receive;
	uint8_t receive_queue;
	atomic_bool has_turn; /* changed under the lock of `waits_on` */
	struct srq *waits_on;
	struct srq *receive_srq;
};

/* A queue pair's place among those that wait for a shared receive, under that queue's lock. */
struct waiter {
	struct list node;
	uint64_t ticket; /* it keeps this until it gets a receive */
	uint64_t turn_ends_at;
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

/* An alternate path. See transport/migration.h. */
struct migration {
	roi_route route;
	roi_gid peer;	/* where the link led when it was last steered */
	bool is_forced; /* the program has asked for the next move */
	bool is_untold; /* the alternate has replaced a first path that never had a link */
};

enum ONE_BYTE connected_by {
	CONNECTED_OUT_OF_BAND, /* the program gave it its peer's number */
	CONNECTED_BY_ADDRESS,  /* a roi_connection, now or earlier, which also sets its state */
	CONNECTED_BY_RDMA_CM,  /* one with ROI_CONNECTION_MANUAL, as under rdma_cm */
};

enum ONE_BYTE link_state {
	QP_LINK_UNWANTED,
	QP_LINK_DIALLING,
	QP_LINK_AWAITING_POLICY, /* until `fail_at` */
	QP_LINK_CONNECTED,
	QP_LINK_SPENT, /* requests were lost with it, or the connection ended: only a reset allows
			* another
			*/
};

/* The first two are tentative. */
enum dial_purpose { DIALLED_FOR_TRUNK = 1, DIALLED_FOR_CHANNEL, DIALLED_FOR_REQUEST };

/* What a queue pair tells its roi_connection, with any lock held. */
struct connection;

struct connection_ops {
	void (*established)(struct connection *cm);
	void (*hung_up)(struct connection *cm); /* by this end; `ended` follows */
	void (*ended)(struct connection *cm, roi_status status, const char *cause);
};

/* Set before any queue pair has a connection. */
extern const struct connection_ops *tell_cm;

/* How it gets a link. See transport/qp_connection.h. */
struct qp_connection {
	enum link_state state;
	bool has_met_peer;
	bool is_ahead;		/* its link was made before any request needed one */
	bool is_cut_off;	/* the last link broke, and its peer may be well */
	bool was_overdue;	/* and the checker has been told */
	bool path_answers;	/* so dialling need not hurry on to the alternate */
	uint8_t peer_rnr_retry; /* what the peer asked this end to use */
	uint64_t wanted_at;	/* since when a request has waited for a link, or 0 */
	uint64_t idle_at;	/* the last time in an outage at which no request waited */
	uint64_t redial_at;
	uint64_t fail_at; /* pending sends fail then */

	/* Changed only with both the control lock and the queue pair's. */
	struct connection *cm;
	enum connected_by by;

	/* Under the control lock alone. */
	uint8_t purpose,
		tried_ahead;  /* enum dial_purpose: of `dialled`, and the last that was tentative */
	bool dial_is_awaited; /* by a request */
	struct handshake *dialled, *accepted;
	struct list parked; /* handshakes that wait for ROI_QP_RTR, or for the present link to end */
};

/* See failure.h. */
struct failure {
	bool is_lost_link;   /* the queue pair may outlive that */
	uint8_t event;	     /* roi_event_code, or 0 */
	uint8_t send_status; /* roi_wc_status, of the oldest pending send */
	uint8_t end_status;  /* roi_status, for its connection */
	uint16_t term;	     /* the last words, unless TERM_NONE */
};

/* What a queue pair that has never had trouble does without. See failure.h. */
struct qp_notes {
	char cause[CAUSE_SIZE], trouble[CAUSE_SIZE];
	struct terminate terminate;
};

/* Of roi_qp_attr, what is needed after creation. */
struct qp_traits {
	void *context;
	uint8_t type;  /* roi_qp_type */
	uint8_t flags; /* enum roi_qp_flags */
	uint8_t send_sge, receive_sge;
	uint16_t inline_size;
	bool has_srq;
};

/* The members of roi_qp_params that are kept as they were given. */
struct qp_params {
	roi_route route;
	struct migration *alternate; /* NULL until one is given */
	uint32_t access, qkey, path_mtu, peer_qp_number, receive_psn, send_psn;
	roi_migration migration;
	uint16_t pkey_index;
	uint8_t read_depth, peer_read_depth, min_rnr_timer, timeout, retry_count, rnr_retry;
	bool notify_drained, draining;
};

struct counters {
	uint64_t messages_sent, messages_received;
	uint64_t bytes_sent, bytes_received;
	uint64_t bytes_read, bytes_served; /* by this end's Reads, and by the peer's */
	uint64_t dropped, direct, placed_early;
	uint32_t errors, migrations;
};

struct qp {
	struct progress_source progress;
	_Atomic roi_qp_state state;
	uint32_t number;
	struct qp_traits attr;
	struct key_scope scope;
	struct cq *send_cq, *receive_cq;
	struct srq *srq; /* for XRC, the one that the latest request named */
	struct send_queue sq;
	struct outbound out;
	struct ring responses;
	struct counters counters;

	union {
		struct ring receives; /* the first of `receive_queue_count` */
		struct waiter waiter; /* if it has none */
	};
	struct inbound in;

	roi_qp *handle;
	struct nic *nic;
	struct qp_params params;
	struct failure failure;
	uint8_t receive_queue_count;
	bool announced;		    /* ROI_QP_ESTABLISHED_EVENT has been raised */
	bool warned_of_length;	    /* under qp_lock_receiving() */
	atomic_bool overflowed;	    /* a completion of its own was lost */
	atomic_bool receive_failed; /* for a datagram, where its own lock could not be taken */
	uint16_t range_size;	    /* for the first of a datagram range */
	uint16_t groups;	    /* under the control lock */
	struct region_cache regions;
	struct qp_connection connection;
	struct qp_notes *notes; /* or NULL */
	/* By its type, or NULL. */
	union {
		struct datagram_qp *datagram;
		struct lock *datagram_lock; /* the first member of that */
		struct xrc_member *xrc;
		struct ring *further_receives; /* for ROI_QP_DDP */
		void *of_type;
	};
	struct receive receive; /* the one that was taken, with room for what its queue's can have */
};

static inline struct xrcd *qp_xrcd(const struct qp *qp)
{
	return qp->attr.type == ROI_QP_XRC_RECEIVE ? qp->xrc->xrcd : NULL;
}

static inline struct ring *qp_receives(struct qp *qp, uint32_t queue)
{
	return queue ? &qp->further_receives[queue - 1] : &qp->receives;
}

/* Both of its locks. Unlocking carries out a failure, and sees to what is left: progress_rearm(). */
void qp_lock(struct qp *qp);
void qp_unlock(struct qp *qp);

ALWAYS_INLINE void qp_lock_receiving(struct qp *qp)
{
	if (qp->attr.type == ROI_QP_UD)
		lock_take(qp->datagram_lock);
	else
		progress_lock(&qp->progress);
}

ALWAYS_INLINE void qp_unlock_receiving(struct qp *qp)
{
	if (qp->attr.type == ROI_QP_UD)
		lock_release(qp->datagram_lock);
	else
		progress_unlock(&qp->progress);
}

const char *qp_state_name(roi_qp_state state);

void qp_set_state(struct qp *qp, roi_qp_state to);
void qp_set_requester(struct qp *qp, enum requester_state to);
void qp_set_responder(struct qp *qp, enum responder_state to);
void qp_set_resumption(struct qp *qp, enum resumption to);

/* Nothing but a reset leads out of QP_LINK_SPENT. */
void qp_set_link_state(struct qp *qp, enum link_state to);

/* Forget all that belonged to a link. */
void qp_clear_outbound(struct qp *qp);
void qp_clear_inbound(struct qp *qp);

static inline roi_qp_state qp_state(const struct qp *qp)
{
	return atomic_load_explicit(&qp->state, memory_order_relaxed);
}

static inline bool qp_is_reliable(const struct qp *qp)
{
	return qp->attr.type != ROI_QP_UC && qp->attr.type != ROI_QP_UD;
}

/* Whether requests on its link are acknowledged. */
static inline bool qp_uses_acks(const struct qp *qp)
{
	return qp->progress.link->extended && qp->attr.type != ROI_QP_UC;
}

static inline bool qp_has_pending_send(const struct qp *qp)
{
	return qp->sq.completed != qp->sq.ring.end;
}

static inline bool qp_owes_response(const struct qp *qp)
{
	return qp->out.response != qp->responses.end;
}

/* The queue whose vector serves it, or NULL. */
static inline struct cq *qp_home(const struct qp *qp)
{
	return qp->receive_cq ? qp->receive_cq : qp->send_cq;
}

static inline bool qp_must_rewind(const struct qp *qp)
{
	return qp->out.state == REQUESTER_TOLD_RNR || qp->out.state == REQUESTER_REWINDING;
}

/* Whether this end waits for the peer to post a receive, or the other way round. */
static inline bool qp_awaits_receive(const struct qp *qp)
{
	return qp->out.state == REQUESTER_TOLD_RNR || qp->out.state == REQUESTER_RNR_WAIT;
}

static inline bool qp_lacks_receive(const struct qp *qp)
{
	return qp->in.state >= RESPONDER_PAUSED && qp->in.state <= RESPONDER_RNR;
}

/* The buffers of the receive that was taken. They are in a shared queue's domain, for which `scope` is
 * filled in. */
ALWAYS_INLINE struct buffer_list receive_buffers(const struct qp *qp, struct key_scope *scope)
{
	*scope = qp->scope;
	if (qp->in.receive_srq)
		scope->pd = qp->in.receive_srq->pd;
	return (struct buffer_list){qp->receive.sge, qp->receive.sge_count, ROI_ACCESS_LOCAL_WRITE,
				    scope};
}

static inline struct buffer_list request_buffers(const struct qp *qp, const struct request *request)
{
	uint32_t right = request_has_response(request) ? ROI_ACCESS_LOCAL_WRITE : 0;

	return (struct buffer_list){request->sge, request->sge_count, right, &qp->scope};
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

	assert(qp->in.has_receive);
	completion->id = qp->receive.id;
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
