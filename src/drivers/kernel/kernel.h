/* The driver over the kernel's RDMA devices. Each device is its first port.
 *
 * Locks are taken in this order: the device's, a queue pair's, a completion queue's. */
#pragma once

#include "base/list.h"
#include "drivers/kernel/request_table.h"
#include "drivers/kernel/stock.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>

enum { KERNEL_PORT = 1, KERNEL_MAX_SGE = 32, KERNEL_MAX_READ_DEPTH = 128 };

struct kernel_device {
	roi_device *handle;
	struct ibv_context *context;
	struct ibv_device_attr limits;
	bool iwarp;
	uint32_t max_inline;
	struct ibv_comp_channel *completions;
	struct rdma_event_channel *connection_events; /* NULL if the kernel has no rdma_cm */
	pthread_mutex_t lock;			      /* covers every connection */
	int wake_fd;
	atomic_bool stopping;
	sem_t stopped;
};

struct kernel_cq {
	roi_cq *handle;
	struct ibv_cq *cq;
	pthread_mutex_t lock;
	void *shared_receivers; /* a tsearch() tree of the queue pairs here that have an SRQ */
	/* Completions taken from the device ahead of the program, to clean out a queue pair's. */
	roi_completion *early;
	uint32_t early_count, early_room;
	atomic_bool overrun;
};

struct kernel_qp {
	uint32_t number; /* first: it is the key in `shared_receivers` */
	roi_qp *handle;
	struct kernel_device *device;
	struct ibv_qp *qp;
	struct kernel_cq *send_cq, *receive_cq;
	roi_qp_attr attr;
	struct kernel_connection *connection; /* under the device's lock */
	pthread_mutex_t lock;
	struct request_table sends, receives;
	bool holding; /* sends wait in `held` for the connection */
	struct list held;
};

struct kernel_srq {
	struct ibv_srq *srq;
	uint32_t sge;
	pthread_mutex_t lock;
	struct request_table receives;
};

static inline roi_status kernel_no_memory(void)
{
	return roi_driver_fail(ROI_NO_RESOURCES, "out of memory");
}

/* Each file fills in its own operations. */
void kernel_device_ops(roi_driver_ops *ops);
void kernel_memory_ops(roi_driver_ops *ops);
void kernel_cq_ops(roi_driver_ops *ops);
void kernel_qp_ops(roi_driver_ops *ops);
void kernel_srq_ops(roi_driver_ops *ops);
void kernel_work_ops(roi_driver_ops *ops);
void kernel_connection_ops(roi_driver_ops *ops);

/* The thread that turns the kernel's events into the framework's. */
roi_status kernel_events_start(struct kernel_device *device);
void kernel_events_stop(struct kernel_device *device);

/* The rights that this driver knows, which have the same values in verbs. */
unsigned kernel_access(unsigned access);
struct ibv_ah_attr kernel_route_to_verbs(const roi_route *route);

/* Tells a queue of a queue pair that takes receives from an SRQ, and makes it forget one. */
bool kernel_cq_add_receiver(struct kernel_cq *cq, struct kernel_qp *qp);
void kernel_cq_remove_receiver(struct kernel_cq *cq, struct kernel_qp *qp);

/* Removes the waiting completions of a queue pair that makes no more. */
void kernel_cq_clean(struct kernel_cq *cq, uint32_t qp_number);

/* Sends wait from the first call until the second, which posts them, or drops them unless `post`. */
void kernel_work_hold(struct kernel_qp *qp);
void kernel_work_release(struct kernel_qp *qp, bool post);

/* Handles one event from `connection_events`, if there is one. */
void kernel_connection_dispatch(struct kernel_device *device);

/* Ends the connection, if any, of a queue pair that is being destroyed. */
void kernel_connection_abandon(struct kernel_qp *qp);
