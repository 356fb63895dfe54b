/* Completion queues, their notifications, and the vectors that serve them.
 *
 * A vector is a thread that does the network work of its queues while the program does not poll, and
 * runs their handlers. */
#ifndef ROI_CQ_H
#define ROI_CQ_H

#include <roi/work.h>

ROI_BEGIN_DECLS

enum roi_cq_flags {
	ROI_CQ_TIMESTAMPS = 1 << 0,
	ROI_CQ_HID = 1 << 3, /* put the queue on vector `handler_id` */
};

/* Runs on the queue's vector with no lock held, and may destroy the queue. While it runs, that
 * vector does nothing else. */
typedef void roi_cq_handler(roi_cq *cq, void *context);

typedef struct roi_cq_attr {
	size_t size;
	uint32_t entries;
	uint32_t flags;	     /* enum roi_cq_flags */
	uint32_t handler_id; /* read only with ROI_CQ_HID, and always reported */
	roi_cq_sched *sched; /* take this group's vectors in turn; NULL is the default group */
	/* Where notifications go: at most one of the two. */
	roi_cq_handler *handler;
	roi_notifier *notifier;
	void *context;
	/* An armed queue notifies after this many completions, or this long after the first. With
	 * either 0 it notifies at once. */
	uint32_t moderation_count;
	uint32_t moderation_us;
} roi_cq_attr;

enum roi_cq_changes {
	ROI_CQ_SET_ENTRIES = 1 << 0, /* never below the number that wait */
	ROI_CQ_SET_HANDLER_ID = 1 << 1,
	ROI_CQ_SET_MODERATION = 1 << 2,
};

/* ROI_INVALID for 0 entries, for both a handler and a notifier, or for both ROI_CQ_HID and `sched`.
 * ROI_LIMIT past `max_cq_entries`. ROI_CQ_HID_INVALID or ROI_CQ_SCHED_INVALID for a bad id or
 * handle. */
ROI_API roi_status roi_cq_create(roi_device *device, const roi_cq_attr *attr, roi_cq **cq);

/* ROI_BUSY while a queue uses it. Notifications not yet taken are dropped. */
ROI_API roi_status roi_cq_destroy(roi_cq *cq);

ROI_API roi_status roi_cq_query(roi_cq *cq, roi_cq_attr *attr);

/* Applies the members that `changes` names. It is safe under load. It refuses what roi_cq_create()
 * does, and with ROI_INVALID fewer entries than wait. */
ROI_API roi_status roi_cq_modify(roi_cq *cq, const roi_cq_attr *attr, uint32_t changes);

/* Takes up to `room` completions without waiting, and moves the queue's connections if none waits.
 * After an overflow it gives what it holds, and then ROI_CQ_OVERRUN. */
ROI_API roi_status roi_cq_poll(roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *count);

/* Asks for one notification, on the next completion or on the next that is solicited or failed. Those
 * that already wait raise none: poll after arming. */
ROI_API roi_status roi_cq_arm(roi_cq *cq, bool solicited_only);

/* Takes one completion from a queue that has no handler or notifier. It polls briefly, then sleeps.
 * ROI_OK means that one was taken: see its own `status` too. Otherwise ROI_TIMEOUT, ROI_INTERRUPTED or
 * ROI_CQ_OVERRUN, and ROI_BAD_STATE for a queue that has either. */
ROI_API roi_status roi_cq_wait(roi_cq *cq, int timeout_ms, roi_completion *completion);

/* A notifier gathers the notifications of any number of queues behind one descriptor. */
ROI_API roi_status roi_notifier_create(roi_device *device, roi_notifier **notifier);

/* ROI_BUSY while a queue uses it. */
ROI_API roi_status roi_notifier_destroy(roi_notifier *notifier);

/* Readable while notifications wait. Poll it; do not read or close it. */
ROI_API int roi_notifier_fd(roi_notifier *notifier);

/* Takes the next notification, giving its queue and that queue's context; either may be NULL. With none
 * it gives ROI_TIMEOUT or ROI_INTERRUPTED. With ROI_FOREVER, a signal handler that has SA_RESTART does
 * not end the wait. */
ROI_API roi_status roi_notifier_get(roi_notifier *notifier, int timeout_ms, roi_cq **cq,
				    void **context);

struct pollfd;

/* For a thread that is about to sleep on descriptors of its own, a notifier's among them. It first
 * moves the traffic of the queues that it has armed, so that a message need not pass through another
 * thread. ROI_OK says that a notification has been given or one of `fds` is ready: look without
 * waiting, and call again if there is nothing. After ROI_TIMEOUT, which comes within 10 ms, sleep as
 * usual. It may also give ROI_INTERRUPTED. roi_notifier_get() does all this by itself. */
ROI_API roi_status roi_progress(const struct pollfd *fds, uint32_t count, uint64_t timeout_ns);

/* What to do when no group has the name. */
enum roi_cq_sched_flags {
	ROI_CQS_EXACT_SCHED_GROUP = 1 << 1, /* fail with ROI_CQ_NO_SCHED_GROUP */
	ROI_CQS_SCHED_GROUP = 1 << 2,	    /* take the default group */
};

/* Gives a handle on a group of vectors that the sched-groups setting reserves. `flags` is exactly one
 * of the two, or the call is ROI_INVALID. */
ROI_API roi_status roi_cq_sched_create(roi_device *device, const char *name, uint32_t flags,
				       roi_cq_sched **sched);

/* Queues keep their vectors. Any later use of the handle is ROI_CQ_SCHED_INVALID. */
ROI_API roi_status roi_cq_sched_destroy(roi_device *device, roi_cq_sched *sched);

typedef struct roi_handler_attr {
	size_t size;
	roi_device *device;
	int thread_id; /* as gettid() gives it */
	/* An eventfd. After eventfd_write(fd, 1), even from a signal handler, the vector calls the
	 * handler of each of its queues, armed or not. Writes may merge. Do not read or close it. */
	int fd;
	uint64_t cpus[16]; /* where it may run: CPU n is bit n % 64 of word n / 64 */
	char group[ROI_NAME_SIZE];
} roi_handler_attr;

/* Describes a vector, starting its thread if need be. A bad id is ROI_CQ_HID_INVALID. */
ROI_API roi_status roi_handler_query(roi_device *device, uint32_t handler_id, roi_handler_attr *attr);

ROI_END_DECLS

#endif
