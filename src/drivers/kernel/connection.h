/* Connections over rdma_cm. The driver moves the queue pair, as librdmacm would its own. Everything
 * here runs under the device's lock. */
#pragma once

#include "drivers/kernel/kernel.h"

enum phase { PHASE_NEW, PHASE_LISTENING, PHASE_ASKED, PHASE_PENDING, PHASE_CONNECTED, PHASE_ENDED };

struct kernel_connection {
	roi_connection *handle;
	struct kernel_device *device;
	struct rdma_cm_id *id;
	struct kernel_qp *qp;
	enum phase phase;
	int timeout_ms;
	struct rdma_conn_param offer; /* this end's */
	uint8_t offered_data[UINT8_MAX];
	roi_connection_info info;
};

/* Whether the kernel tied `id` to the device, or to none yet. */
bool connection_is_on(const struct kernel_device *device, const struct rdma_cm_id *id);

/* Takes an InfiniBand queue pair to RTS. On iWARP the kernel does that. */
roi_status connection_ready_qp(struct kernel_connection *connection);

/* Flushes the queue pair and raises the last event, with roi_last_error() as the cause of a failure. */
void connection_end(struct kernel_connection *connection, roi_status status);
