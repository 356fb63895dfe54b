/* The driver interface: all that the framework knows of a device.
 *
 * The framework creates each handle, checks arguments against the device's attributes, counts
 * resources, refuses to destroy what is in use, and passes structures at their full size. A driver
 * keeps its own state behind the handle with roi_driver_set(). An operation has the contract of the
 * client call of the same name, and reports a failure with roi_driver_fail().
 *
 * "Full size" is the running library's. A plug-in that uses a member from a later release checks the
 * structure's `size` first. */
#ifndef ROI_DRIVER_H
#define ROI_DRIVER_H

#include <roi/roi.h>
#include <sys/uio.h>

ROI_BEGIN_DECLS

/* Every handle starts with its driver's pointer. */
static inline void *roi_driver_get(const void *handle)
{
	return *(void *const *)handle;
}

static inline void roi_driver_set(void *handle, void *data)
{
	*(void **)handle = data;
}

/* What the framework asks a driver to register. It has already mapped a USER_BUF. */
typedef struct roi_driver_region {
	size_t size;
	void *address;
	uint64_t length;
	uint64_t iova;
	uint32_t access;
	bool on_demand; /* pages may be missing at any time */
	bool relaxed;
	bool keeps_keys; /* ROI_MR_KEEP_KEYS */
	bool is_null;	 /* ROI_MR_NULL */
} roi_driver_region;

typedef struct roi_driver_keys {
	uint32_t local, remote;
} roi_driver_keys;

/* Among a connection's flags, from roi_connect(): another address is tried if this one fails. So a
 * driver need not retry a refusal, and should not log it as an error. */
#define ROI_DRIVER_TENTATIVE (1U << 31)

/* An operation left NULL is ROI_NOT_SUPPORTED. Those that destroy cannot fail, and once they return
 * the driver makes no more calls with that handle. */
typedef struct roi_driver_ops {
	size_t size;

	/* `data` is what roi_driver_add_device() was given. */
	roi_status (*device_open)(roi_device *device, void *data);
	void (*device_close)(roi_device *device);
	/* The framework fills in `name`, `driver` and `handler_ids`. */
	roi_status (*device_query)(roi_device *device, roi_device_attr *attr);
	roi_status (*port_query)(roi_device *device, roi_port_attr *attr);
	roi_status (*gid_query)(roi_device *device, uint32_t index, roi_gid_entry *entry);
	roi_status (*pkey_query)(roi_device *device, uint32_t index, uint16_t *pkey);

	roi_status (*pd_create)(roi_pd *pd, roi_device *device);
	void (*pd_destroy)(roi_pd *pd);
	roi_status (*mr_register)(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
				  roi_driver_keys *keys);
	roi_status (*mr_reregister)(roi_mr *mr, roi_pd *pd, const roi_driver_region *region,
				    roi_driver_keys *keys);
	/* A region with no memory yet, for ROI_OP_FAST_REGISTER. Unless `may_sleep`, it must not
	 * allocate, make a system call or wait for a lock. */
	roi_status (*mr_allocate)(roi_mr *mr, roi_pd *pd, bool may_sleep, roi_driver_keys *keys);
	roi_status (*mr_deregister)(roi_mr *mr); /* may be ROI_BUSY */
	roi_status (*mr_prefetch)(roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing);
	roi_status (*mw_create)(roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key);
	void (*mw_destroy)(roi_mw *mw);

	/* `attr->handler_id` is always set. The driver moderates, and calls roi_driver_notify(). */
	roi_status (*cq_create)(roi_cq *cq, roi_device *device, const roi_cq_attr *attr);
	void (*cq_destroy)(roi_cq *cq);
	roi_status (*cq_modify)(roi_cq *cq, const roi_cq_attr *attr, uint32_t changes);
	roi_status (*cq_poll)(roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *count);
	roi_status (*cq_arm)(roi_cq *cq, bool solicited_only);

	/* Makes `count` queue pairs, a power of two, with consecutive numbers from `*number`: all or
	 * none. With more than one they are a datagram range. */
	roi_status (*qp_create)(roi_qp *const *qps, uint32_t count, roi_device *device, roi_pd *pd,
				const roi_qp_attr *attr, uint32_t *number);
	roi_status (*qp_destroy)(roi_qp *qp); /* may be ROI_BUSY */
	roi_status (*qp_modify)(roi_qp *qp, const roi_qp_params *params, uint32_t changes);
	roi_status (*qp_query)(roi_qp *qp, roi_qp_params *params);
	roi_status (*qp_inspect)(roi_qp *qp, roi_qp_report *report);
	/* The framework checks nothing on the data path. `posted` is never NULL. */
	roi_status (*post_send)(roi_qp *qp, const roi_send *requests, uint32_t count, uint32_t *posted);
	roi_status (*post_receive)(roi_qp *qp, const roi_receive *requests, uint32_t count,
				   uint32_t *posted);
	roi_status (*multicast_attach)(roi_qp *qp, const roi_gid *group);
	roi_status (*multicast_detach)(roi_qp *qp, const roi_gid *group);

	roi_status (*srq_create)(roi_srq *srq, roi_pd *pd, const roi_srq_attr *attr);
	void (*srq_destroy)(roi_srq *srq);
	roi_status (*srq_modify)(roi_srq *srq, const roi_srq_attr *attr, uint32_t changes);
	/* Fills in `requests`, `limit` and `number`. */
	roi_status (*srq_query)(roi_srq *srq, roi_srq_attr *attr);
	roi_status (*srq_post)(roi_srq *srq, const roi_receive *requests, uint32_t count,
			       uint32_t *posted);
	roi_status (*xrcd_create)(roi_xrcd *xrcd, roi_device *device);
	void (*xrcd_destroy)(roi_xrcd *xrcd);
	roi_status (*ah_create)(roi_ah *ah, roi_pd *pd, const roi_route *route);
	void (*ah_destroy)(roi_ah *ah);

	roi_status (*connection_create)(roi_connection *connection, roi_device *device,
					const roi_connection_attr *attr);
	void (*connection_destroy)(roi_connection *connection);
	roi_status (*connection_bind)(roi_connection *connection, const struct sockaddr *address);
	roi_status (*connection_listen)(roi_connection *connection, uint32_t backlog);
	roi_status (*connection_dial)(roi_connection *connection, const struct sockaddr *address,
				      const roi_connect_params *params);
	roi_status (*connection_accept)(roi_connection *request, const roi_connect_params *params);
	roi_status (*connection_reject)(roi_connection *request, const void *private_data,
					uint32_t length);
	roi_status (*connection_disconnect)(roi_connection *connection);
	roi_status (*connection_query)(roi_connection *connection, roi_connection_info *info);

	/* Takes the partition keys that the fabric manager gives the port, and fails the queue pairs
	 * that they no longer allow. Without it, the driver's devices follow no manager. */
	void (*pkeys_set)(roi_device *device, const uint16_t *pkeys, uint32_t count, bool *changed);

	/* Optional: roi_progress(), for a thread that last armed a queue of this driver's. */
	roi_status (*progress)(const struct pollfd *fds, uint32_t count, uint64_t timeout_ns);
} roi_driver_ops;

typedef struct roi_driver {
	uint32_t version; /* ROI_INTERFACE_VERSION; read before anything else */
	size_t size;
	const char *name;
	const roi_driver_ops *ops;
	/* Adds the driver's devices. It runs once in a process, and again in a child of fork() that
	 * attaches: there it must forget its earlier state without touching it. It must not attach. */
	roi_status (*start)(const struct roi_driver *driver);
} roi_driver;

/* What a plug-in defines. The drivers setting names the shared objects to load. */
ROI_API extern const roi_driver roi_driver_plugin;

/* A device arrives or leaves; clients hear of both. ROI_BUSY if the name is taken, ROI_LIMIT past 64
 * devices, and ROI_BAD_VERSION. */
ROI_API roi_status roi_driver_add_device(const roi_driver *driver, const char *name, void *data);
ROI_API void roi_driver_remove_device(const roi_driver *driver, const char *name);

/* Sets the message for roi_last_error(), and returns `status`. */
ROI_API roi_status roi_driver_fail(roi_status status, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* The next four never call into the driver or the client, so a driver may hold its locks. */

/* Raises an event on a queue, queue pair, connection or open device. */
ROI_API void roi_driver_event(void *handle, roi_event_code code, roi_status status);

/* Raises a port or device event on every open instance of a device. */
ROI_API void roi_driver_device_event(const roi_driver *driver, const char *name, roi_event_code code,
				     uint32_t port_changes);

/* An armed completion queue fires. */
ROI_API void roi_driver_notify(roi_cq *cq);

/* Makes the handle for a request that came to `listener`, holding `data`, stores it in `*request`,
 * and raises ROI_CONNECT_REQUEST_EVENT. */
ROI_API roi_status roi_driver_connect_request(roi_connection *listener, void *data,
					      roi_connection **request);

/* The memory of an area, for ROI_OP_FAST_REGISTER. `on_demand` says whether pages may be missing. */
ROI_API const struct iovec *roi_driver_area(const roi_area *area, uint32_t *count, bool *on_demand);

ROI_END_DECLS

#endif
