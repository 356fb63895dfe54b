/* Connections made by address and port, and the listeners that take them. */
#pragma once

#include "drivers/soft/queues/qp.h"

roi_status connection_create(roi_connection *handle, roi_device *device,
			     const roi_connection_attr *attr);
void connection_destroy(roi_connection *handle);
roi_status connection_bind(roi_connection *handle, const struct sockaddr *address);
roi_status connection_listen(roi_connection *handle, uint32_t backlog);
roi_status connection_dial(roi_connection *handle, const struct sockaddr *address,
			   const roi_connect_params *params);
roi_status connection_accept(roi_connection *handle, const roi_connect_params *params);
roi_status connection_reject(roi_connection *handle, const void *private_data, uint32_t length);
roi_status connection_disconnect(roi_connection *handle);
roi_status connection_query(roi_connection *handle, roi_connection_info *info);

/* Parts a queue pair from its connection, if it has one. With the control lock and its own. */
void connection_release_qp(struct qp *qp);
