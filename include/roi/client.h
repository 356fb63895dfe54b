/* Clients, and the events that they receive.
 *
 * Events never overflow: one that repeats before it is delivered is merged, and its change flags add
 * up. A client's events are delivered one at a time, in order. Once an object's destruction has
 * returned, none of its events is being delivered or will be. */
#ifndef ROI_CLIENT_H
#define ROI_CLIENT_H

#include <roi/status.h>

ROI_BEGIN_DECLS

typedef enum roi_client_class {
	ROI_CLASS_GENERIC = 0,
	ROI_CLASS_DM_AGENT = 1, /* may advertise I/O controllers */
} roi_client_class;

typedef enum roi_event_code {
	/* `device_name` says which. */
	ROI_DEVICE_ARRIVED_EVENT = 1,
	ROI_DEVICE_LEFT_EVENT = 2,
	/* `device` says which. */
	ROI_DEVICE_FATAL_EVENT = 3,
	ROI_PORT_UP_EVENT = 4,
	ROI_PORT_DOWN_EVENT = 5,
	ROI_NOTICE_EVENT = 6, /* see roi_notice_get() */
	ROI_PORT_CHANGE_EVENT = 0x100000,
	ROI_CLNT_REREG_EVENT = 0x200000,
	/* `cq` says which. */
	ROI_CQ_ERROR_EVENT = 16,
	/* `srq` says which. */
	ROI_SRQ_LIMIT_EVENT = 24,
	/* `qp` says which. */
	ROI_QP_FATAL_EVENT = 32,
	ROI_QP_REQUEST_ERROR_EVENT = 33, /* a request was malformed */
	ROI_QP_ACCESS_ERROR_EVENT = 34,	 /* a request named a wrong key, range or right */
	ROI_QP_ESTABLISHED_EVENT = 35,	 /* the first request came in ROI_QP_RTR */
	ROI_QP_DRAINED_EVENT = 36,
	ROI_QP_LAST_RECEIVE_EVENT = 37, /* it will take no more from its shared receive queue */
	ROI_QP_MIGRATED_EVENT = 38,
	ROI_QP_MIGRATION_FAILED_EVENT = 39,
	/* `connection` says which. */
	ROI_CONNECT_REQUEST_EVENT = 48, /* a new connection, which the client must destroy */
	ROI_CONNECTED_EVENT = 49,
	ROI_CONNECT_FAILED_EVENT = 50, /* `status` says why */
	ROI_DISCONNECTED_EVENT = 51,   /* `status` is ROI_OK after an orderly end */
} roi_event_code;

enum roi_port_change {
	ROI_PORT_CHANGE_SGID = 0x01,
	ROI_PORT_CHANGE_PKEY = 0x02,
	ROI_PORT_CHANGE_SM_LID = 0x04,
	ROI_PORT_CHANGE_SM_SL = 0x08,
	ROI_PORT_CHANGE_SUB_TIMEOUT = 0x10,
	ROI_PORT_CHANGE_SM_FLAG = 0x20,
	ROI_PORT_CHANGE_REREG = 0x40,
	ROI_PORT_CHANGE_LID = 0x80,
};

typedef struct roi_event {
	size_t size;
	roi_event_code code;
	roi_status status;
	uint32_t port_changes; /* enum roi_port_change */
	roi_device *device;
	roi_cq *cq;
	roi_srq *srq;
	roi_qp *qp;
	roi_connection *connection;
	roi_connection *listener; /* for a connect request */
	void *context;		  /* the object's own; for a connect request, the listener's */
	char device_name[ROI_NAME_SIZE];
} roi_event;

/* Runs on a thread of the library's, with no lock held. It may make any call, and may destroy the
 * event's object. */
typedef void roi_event_handler(void *client_context, const roi_event *event);

typedef struct roi_client_attr {
	uint32_t version; /* ROI_INTERFACE_VERSION; read before anything else */
	roi_client_class client_class;
	size_t size;
	const char *name;	    /* for messages; 1 to 63 bytes */
	roi_event_handler *handler; /* or NULL, to take events with roi_event_get() */
	void *context;
} roi_client_attr;

/* The attributes of a client, in C: ROI_CLIENT(.name = "demo"). */
#define ROI_CLIENT(...) ROI_STRUCT(roi_client_attr, .version = ROI_INTERFACE_VERSION, __VA_ARGS__)

/* Gives a setting for the whole process, in place of its ROI_ variable. `name` is the option's, such as
 * "peer-timeout-ms", and an empty `value` is the default. ROI_BAD_SETTING for an unknown name or a bad
 * value. Call it before any other call: once the settings are in force it is ROI_BAD_STATE, unless it
 * repeats an earlier one. */
ROI_API roi_status roi_setting_set(const char *name, const char *value);

/* Puts the settings in force, so it may fail with ROI_BAD_SETTING. ROI_BAD_VERSION if the client or a
 * plug-in declares another version, and ROI_INVALID for a bad name or class. */
ROI_API roi_status roi_attach(const roi_client_attr *attr, roi_client **client);

/* ROI_BUSY while a device is open. */
ROI_API roi_status roi_detach(roi_client *client);

/* Takes the next event, or gives ROI_TIMEOUT or ROI_INTERRUPTED. ROI_BAD_STATE if the client has a
 * handler. */
ROI_API roi_status roi_event_get(roi_client *client, int timeout_ms, roi_event *event);

/* A descriptor that is readable while events wait. Poll it; do not read or close it. A client with a
 * handler has none, and gets -1. */
ROI_API int roi_event_fd(roi_client *client);

ROI_END_DECLS

#endif
