/* The thread that turns the kernel's events into the framework's. Destroying a queue waits until its
 * events are acknowledged, so each is acknowledged only after the framework has heard of it. */
#include "base/fd.h"
#include "base/thread.h"
#include "drivers/kernel/kernel.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum subject { SUBJECT_NONE, SUBJECT_DEVICE, SUBJECT_PORT, SUBJECT_CQ, SUBJECT_SRQ, SUBJECT_QP };

static const struct meaning {
	enum subject subject;
	roi_event_code code;
	roi_status status;
	uint32_t port_changes;
} meanings[] = {
	[IBV_EVENT_DEVICE_FATAL] = {SUBJECT_DEVICE, ROI_DEVICE_FATAL_EVENT, ROI_DEVICE_GONE, 0},
	[IBV_EVENT_PORT_ACTIVE] = {SUBJECT_PORT, ROI_PORT_UP_EVENT, ROI_OK, 0},
	[IBV_EVENT_PORT_ERR] = {SUBJECT_PORT, ROI_PORT_DOWN_EVENT, ROI_OK, 0},
	[IBV_EVENT_GID_CHANGE] = {SUBJECT_PORT, ROI_PORT_CHANGE_EVENT, ROI_OK, ROI_PORT_CHANGE_SGID},
	[IBV_EVENT_PKEY_CHANGE] = {SUBJECT_PORT, ROI_PORT_CHANGE_EVENT, ROI_OK, ROI_PORT_CHANGE_PKEY},
	[IBV_EVENT_SM_CHANGE] = {SUBJECT_PORT, ROI_PORT_CHANGE_EVENT, ROI_OK, ROI_PORT_CHANGE_SM_LID},
	[IBV_EVENT_CLIENT_REREGISTER] = {SUBJECT_PORT, ROI_CLNT_REREG_EVENT, ROI_OK, 0},
	[IBV_EVENT_CQ_ERR] = {SUBJECT_CQ, ROI_CQ_ERROR_EVENT, ROI_CQ_OVERRUN, 0},
	[IBV_EVENT_SRQ_LIMIT_REACHED] = {SUBJECT_SRQ, ROI_SRQ_LIMIT_EVENT, ROI_OK, 0},
	[IBV_EVENT_QP_FATAL] = {SUBJECT_QP, ROI_QP_FATAL_EVENT, ROI_FAILURE, 0},
	[IBV_EVENT_QP_REQ_ERR] = {SUBJECT_QP, ROI_QP_REQUEST_ERROR_EVENT, ROI_PROTOCOL_ERROR, 0},
	[IBV_EVENT_QP_ACCESS_ERR] = {SUBJECT_QP, ROI_QP_ACCESS_ERROR_EVENT, ROI_DENIED, 0},
	[IBV_EVENT_COMM_EST] = {SUBJECT_QP, ROI_QP_ESTABLISHED_EVENT, ROI_OK, 0},
	[IBV_EVENT_SQ_DRAINED] = {SUBJECT_QP, ROI_QP_DRAINED_EVENT, ROI_OK, 0},
	[IBV_EVENT_QP_LAST_WQE_REACHED] = {SUBJECT_QP, ROI_QP_LAST_RECEIVE_EVENT, ROI_OK, 0},
};

static void raise_event(struct kernel_device *device, const struct ibv_async_event *event,
			const struct meaning *meaning)
{
	void *handle = NULL;
	if (meaning->subject == SUBJECT_DEVICE) {
		handle = device->handle;
	} else if (meaning->subject == SUBJECT_PORT && event->element.port_num == KERNEL_PORT) {
		roi_driver_device_event(&roi_driver_plugin, device->context->device->name,
					meaning->code, meaning->port_changes);
	} else if (meaning->subject == SUBJECT_CQ) {
		struct kernel_cq *cq = event->element.cq->cq_context;
		cq->overrun = true;
		handle = cq->handle;
	} else if (meaning->subject == SUBJECT_SRQ) {
		handle = event->element.srq->srq_context;
	} else if (meaning->subject == SUBJECT_QP) {
		handle = event->element.qp->qp_context;
	}
	if (handle)
		roi_driver_event(handle, meaning->code, meaning->status);
}

static void take_asynchronous(struct kernel_device *device)
{
	struct ibv_async_event event;
	if (stock.ibv_get_async_event(device->context, &event))
		return;
	if (event.event_type < COUNT_OF(meanings))
		raise_event(device, &event, &meanings[event.event_type]);
	stock.ibv_ack_async_event(&event);
}

static void take_notification(struct kernel_device *device)
{
	struct ibv_cq *fired;
	void *context;
	if (stock.ibv_get_cq_event(device->completions, &fired, &context))
		return;
	roi_driver_notify(((struct kernel_cq *)context)->handle);
	stock.ibv_ack_cq_events(fired, 1);
}

/* The last source is for waking: to stop, or to let go of its number. */
static bool await(int wake_number, struct pollfd *sources, size_t count)
{
	sources[count - 1].fd = wake_number;
	if (poll(sources, count, -1) < 0)
		return false;
	if (sources[count - 1].revents)
		eventfd_read(wake_number, &(eventfd_t){0});
	return true;
}

static void *serve(void *argument)
{
	static void (*const takers[])(struct kernel_device *) = {take_asynchronous, take_notification,
								 kernel_connection_dispatch};
	struct kernel_device *device = argument;
	struct pollfd sources[] = {
		{device->context->async_fd, POLLIN, 0},
		{device->completions->fd, POLLIN, 0},
		{device->connection_events ? device->connection_events->fd : -1, POLLIN, 0},
		{-1, POLLIN, 0},
	};
	stock_enter();
	/* An event is withdrawn when its object is destroyed, so a read may find nothing. */
	for (size_t i = 0; i < COUNT_OF(takers); i++)
		fcntl(sources[i].fd, F_SETFL, O_NONBLOCK);
	while (!device->stopping) {
		if (!FD_USE(device->wake_fd, await(number, sources, COUNT_OF(sources))))
			continue;
		for (size_t i = 0; i < COUNT_OF(takers); i++) {
			if (sources[i].revents & POLLIN)
				takers[i](device);
			else if (sources[i].revents)
				sources[i].fd = -1; /* the device has gone */
		}
	}
	sem_post(&device->stopped);
	return NULL;
}

roi_status kernel_events_start(struct kernel_device *device)
{
	fd_join_guard();
	device->wake_fd = FD_OWN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
	if (device->wake_fd < 0)
		return stock_fail("eventfd", errno);
	fd_set_waker(device->wake_fd, device->wake_fd);
	sem_init(&device->stopped, 0, 0);
	int error = thread_start("roi-kernel", serve, device);
	if (error)
		fd_close(device->wake_fd);
	return stock_check("pthread_create", error);
}

void kernel_events_stop(struct kernel_device *device)
{
	device->stopping = true;
	FD_USE(device->wake_fd, eventfd_write(number, 1));
	while (sem_wait(&device->stopped))
		continue;
	sem_destroy(&device->stopped);
	fd_close(device->wake_fd);
}
