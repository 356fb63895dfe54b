/* The results of calls and of work requests. */
#ifndef ROI_STATUS_H
#define ROI_STATUS_H

#include <roi/types.h>

ROI_BEGIN_DECLS

typedef enum roi_status {
	ROI_OK = 0,
	ROI_FAILURE = 1,       /* the system refused; the message says how */
	ROI_NOT_SUPPORTED = 2, /* this device, profile or peer cannot do that */
	ROI_INVALID = 3,       /* an argument is wrong */
	ROI_NO_RESOURCES = 4,  /* out of memory, descriptors, ports, or a device's objects */
	ROI_LIMIT = 5,	       /* an argument passes a limit that the device reports */
	ROI_BUSY = 6,	       /* other objects still use this one */
	ROI_BAD_STATE = 7,     /* the object's state does not allow that */
	ROI_NOT_FOUND = 8,     /* no such device, host, service or group */
	ROI_TIMEOUT = 9,       /* nothing came before the deadline */
	ROI_IBMF_TIMEOUT = 10, /* the fabric manager was needed and did not answer */
	ROI_QUEUE_FULL = 11,   /* the work queue has no free slot */
	ROI_BAD_ADDRESS = 12,  /* memory is unmapped, or lacks the access asked for */
	ROI_DENIED = 13,       /* a privilege, certificate or partition forbids it */
	ROI_BAD_VERSION = 14,  /* the interface version is not ROI_INTERFACE_VERSION */
	ROI_BAD_SETTING = 15,  /* a ROI_ variable has an unknown name or a bad value */
	ROI_INTERRUPTED = 16,  /* a signal ended the wait */
	ROI_FORKED = 17,       /* the handle belongs to the parent process */
	ROI_DEVICE_GONE = 18,  /* the device has left or died */
	ROI_ADDRESS_IN_USE = 19,
	ROI_ADDRESS_NOT_LOCAL = 20,
	ROI_UNREACHABLE = 21,	 /* no route, or the host is silent */
	ROI_REFUSED = 22,	 /* nothing listens there */
	ROI_REJECTED = 23,	 /* the peer's program said no */
	ROI_PROTOCOL_ERROR = 24, /* the peer broke the protocol */
	ROI_CONNECTION_LOST = 25,
	ROI_CQ_OVERRUN = 26, /* the completion queue overflowed */
	ROI_CQ_SCHED_INVALID = 550,
	ROI_CQ_NO_SCHED_GROUP = 551,
	ROI_CQ_HID_INVALID = 552,
} roi_status;

/* How a work request ended. Any failure moves a connected queue pair to ROI_QP_ERROR. */
typedef enum roi_wc_status {
	ROI_WC_OK = 0,
	ROI_WC_LOCAL_LENGTH_ERR = 1,	 /* the message is too long for the buffer or the device */
	ROI_WC_LOCAL_OP_ERR = 2,	 /* the queue pair, or its peer, cannot do this operation */
	ROI_WC_LOCAL_PROTECTION_ERR = 3, /* a local key, range or right is wrong */
	ROI_WC_FLUSHED = 4,		 /* the queue pair was in error; the outcome is unknown */
	ROI_WC_BAD_RESPONSE_ERR = 5,	 /* the peer's answer broke the protocol */
	ROI_WC_LOCAL_ACCESS_ERR = 6,	 /* the Write that took this receive was refused */
	ROI_WC_REMOTE_INVALID_ERR = 7,	 /* the peer found the request malformed or too long */
	ROI_WC_REMOTE_ACCESS_ERR = 8,	 /* the remote key, range or right is wrong */
	ROI_WC_REMOTE_OP_ERR = 9,	 /* the peer could not carry the request out */
	ROI_WC_RETRY_EXCEEDED_ERR = 10,	 /* the peer is gone or cannot be reached */
	ROI_WC_RNR_EXCEEDED_ERR = 11,	 /* the peer posted no receive in time */
	ROI_WC_GENERAL_ERR = 12,
	ROI_WC_MEM_MGT_OP_ERR = 15, /* a bind, fast registration or invalidation failed */
	ROI_WC_MEM_WIN_BIND_ERR = ROI_WC_MEM_MGT_OP_ERR,
} roi_wc_status;

/* A short fixed description of any value, known or not. */
ROI_API const char *roi_status_text(roi_status status);
ROI_API const char *roi_wc_status_text(roi_wc_status status);

/* The cause of this thread's latest failed call, with the names and numbers involved. It is valid
 * until the thread's next call. */
ROI_API const char *roi_last_error(void);

/* The library's release, such as "0.2.0". */
ROI_API const char *roi_version(void);

ROI_END_DECLS

#endif
