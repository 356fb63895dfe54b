/* The driver's operations on queue pairs and on the whole device, which reach into every folder. */
#pragma once

#include "drivers/soft/queues/qp.h"

/* post.c */
roi_status send_post(roi_qp *handle, const roi_send *requests, uint32_t count, uint32_t *posted);

/* qp_ops.c */
roi_status qp_create(roi_qp *const *handles, uint32_t count, roi_device *device, roi_pd *pd,
		     const roi_qp_attr *attr, uint32_t *number);
roi_status qp_destroy(roi_qp *handle);
roi_status qp_inspect(roi_qp *handle, roi_qp_report *report);

/* What qp_inspect() gives. With the control lock held. */
void qp_describe(struct qp *qp, roi_qp_report *report);

/* qp_modify.c */
roi_status qp_modify(roi_qp *handle, const roi_qp_params *params, uint32_t changes);
roi_status qp_query(roi_qp *handle, roi_qp_params *params);
const char *qp_type_name(roi_qp_type type);

/* Goes to ROI_QP_RESET. With the control lock, after qp_lock(); the caller then purges its queues. */
void qp_reset(struct qp *qp);
void qp_purge_completions(struct qp *qp);

/* sweeps.c. With no lock held. */
void partitions_set(roi_device *device, const uint16_t *pkeys, uint32_t count, bool *changed);
void leave_dead_interfaces(void);

/* As a leaving_step (base/guest/leaving.h) does. */
bool send_what_is_owed(void);

/* inject_device.c */

/* Starts the rules' timers, at the first opening of the device. */
roi_status inject_start_timers(void);

/* Puts calls that may fail on purpose in place of some operations. */
void inject_into_ops(roi_driver_ops *ops);
