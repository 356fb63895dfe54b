/* What stands in for the operations that a driver leaves out. */
#include "framework/host/registry.h"

#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

/* clang-format off */
#define OPERATIONS \
	ACCEPTED(device_open, roi_device *device, void *data) \
	IGNORED(device_close, roi_device *device) \
	REFUSED(device_query, roi_device *device, roi_device_attr *attr) \
	REFUSED(port_query, roi_device *device, roi_port_attr *attr) \
	REFUSED(gid_query, roi_device *device, uint32_t index, roi_gid_entry *entry) \
	REFUSED(pkey_query, roi_device *device, uint32_t index, uint16_t *pkey) \
	REFUSED(pd_create, roi_pd *pd, roi_device *device) \
	IGNORED(pd_destroy, roi_pd *pd) \
	REFUSED(mr_register, roi_mr *mr, roi_pd *pd, const roi_driver_region *region, roi_driver_keys *keys) \
	REFUSED(mr_reregister, roi_mr *mr, roi_pd *pd, const roi_driver_region *region, roi_driver_keys *keys) \
	REFUSED(mr_allocate, roi_mr *mr, roi_pd *pd, bool may_sleep, roi_driver_keys *keys) \
	ACCEPTED(mr_deregister, roi_mr *mr) \
	REFUSED(mr_prefetch, roi_pd *pd, const roi_sge *sge, uint32_t count, bool for_writing) \
	REFUSED(mw_create, roi_mw *mw, roi_pd *pd, roi_mw_type type, uint32_t *key) \
	IGNORED(mw_destroy, roi_mw *mw) \
	REFUSED(cq_create, roi_cq *cq, roi_device *device, const roi_cq_attr *attr) \
	IGNORED(cq_destroy, roi_cq *cq) \
	REFUSED(cq_modify, roi_cq *cq, const roi_cq_attr *attr, uint32_t changes) \
	COUNTED(cq_poll, roi_cq *cq, roi_completion *completions, uint32_t room, uint32_t *done) \
	REFUSED(cq_arm, roi_cq *cq, bool solicited_only) \
	REFUSED(qp_create, roi_qp *const *qps, uint32_t count, roi_device *device, roi_pd *pd, const roi_qp_attr *attr, uint32_t *number) \
	ACCEPTED(qp_destroy, roi_qp *qp) \
	REFUSED(qp_modify, roi_qp *qp, const roi_qp_params *params, uint32_t changes) \
	REFUSED(qp_query, roi_qp *qp, roi_qp_params *params) \
	REFUSED(qp_inspect, roi_qp *qp, roi_qp_report *report) \
	COUNTED(post_send, roi_qp *qp, const roi_send *requests, uint32_t count, uint32_t *done) \
	COUNTED(post_receive, roi_qp *qp, const roi_receive *requests, uint32_t count, uint32_t *done) \
	REFUSED(multicast_attach, roi_qp *qp, const roi_gid *group) \
	REFUSED(multicast_detach, roi_qp *qp, const roi_gid *group) \
	REFUSED(srq_create, roi_srq *srq, roi_pd *pd, const roi_srq_attr *attr) \
	IGNORED(srq_destroy, roi_srq *srq) \
	REFUSED(srq_modify, roi_srq *srq, const roi_srq_attr *attr, uint32_t changes) \
	REFUSED(srq_query, roi_srq *srq, roi_srq_attr *attr) \
	COUNTED(srq_post, roi_srq *srq, const roi_receive *requests, uint32_t count, uint32_t *done) \
	REFUSED(xrcd_create, roi_xrcd *xrcd, roi_device *device) \
	IGNORED(xrcd_destroy, roi_xrcd *xrcd) \
	REFUSED(ah_create, roi_ah *ah, roi_pd *pd, const roi_route *route) \
	IGNORED(ah_destroy, roi_ah *ah) \
	REFUSED(connection_create, roi_connection *connection, roi_device *device, const roi_connection_attr *attr) \
	IGNORED(connection_destroy, roi_connection *connection) \
	REFUSED(connection_bind, roi_connection *connection, const struct sockaddr *address) \
	REFUSED(connection_listen, roi_connection *connection, uint32_t backlog) \
	REFUSED(connection_dial, roi_connection *connection, const struct sockaddr *address, const roi_connect_params *params) \
	REFUSED(connection_accept, roi_connection *request, const roi_connect_params *params) \
	REFUSED(connection_reject, roi_connection *request, const void *private_data, uint32_t length) \
	REFUSED(connection_disconnect, roi_connection *connection) \
	REFUSED(connection_query, roi_connection *connection, roi_connection_info *info)

#define IGNORED(name, ...) static void no_##name(__VA_ARGS__) {}
#define ACCEPTED(name, ...) static roi_status no_##name(__VA_ARGS__) { return ROI_OK; }
#define REFUSED(name, ...) static roi_status no_##name(__VA_ARGS__) { return refuse(#name); }
#define COUNTED(name, ...) static roi_status no_##name(__VA_ARGS__) { *done = 0; return refuse(#name); }

static roi_status refuse(const char *operation)
{
	return fail(ROI_NOT_SUPPORTED, "the device's driver has no operation %s", operation);
}

OPERATIONS /* NOLINT(misc-unused-parameters,readability-non-const-parameter) */

#undef IGNORED
#undef ACCEPTED
#undef REFUSED
#undef COUNTED
#define IGNORED(name, ...) ops->name = ops->name ? ops->name : no_##name;
#define ACCEPTED IGNORED
#define REFUSED IGNORED
#define COUNTED IGNORED

void driver_ops_complete(roi_driver_ops *ops, const roi_driver_ops *given)
{
	memset(ops, 0, sizeof(*ops));
	memcpy(ops, given, MIN(given->size, sizeof(*ops)));
	ops->size = sizeof(*ops);
	OPERATIONS
}
/* clang-format on */
