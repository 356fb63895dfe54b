/* The process's client and devices, and the reporting of failures. */
#include "base/checker.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/nics.h"
#include "base/settings.h"
#include "verbs/core/objects.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

pthread_mutex_t face_lock = PTHREAD_MUTEX_INITIALIZER;
pthread_mutex_t face_renewing = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t face_acknowledged = PTHREAD_COND_INITIALIZER;
unsigned face_generation;
struct registry registry;

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static roi_client *client;
static struct device devices[MAX_NICS], *listed[MAX_NICS] = {devices};
static atomic_uint listed_count;
static void (*_Atomic connection_handler)(const roi_event *event);

/* Another thread may have been anywhere, so the child touches none of the old state. */
static void forget_parent(void)
{
	face_generation++;
	pthread_mutex_init(&opening, NULL);
	pthread_mutex_init(&face_lock, NULL);
	pthread_mutex_init(&face_renewing, NULL);
	pthread_cond_init(&face_acknowledged, NULL);
	client = NULL;
	listed_count = 0;
}

static void start_once(void)
{
	pthread_atfork(NULL, NULL, forget_parent);
}

static void handle_event(void *context, const roi_event *event)
{
	void (*handler)(const roi_event *) = connection_handler;

	(void)context;
	if (!event->connection)
		async_deliver(event);
	else if (handler && !event->qp)
		handler(event);
}

static void describe(struct device *device)
{
	struct ibv_device *ibv = &device->ibv;
	bool iwarp = device->attr.flags & ROI_HCA_IWARP;

	ibv->node_type = iwarp ? IBV_NODE_RNIC : IBV_NODE_CA;
	ibv->transport_type = iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
	snprintf(ibv->name, sizeof(ibv->name), "%s", device->attr.name);
	snprintf(ibv->dev_name, sizeof(ibv->dev_name), "uverbs%u", (unsigned)(device - devices));
	snprintf(ibv->dev_path, sizeof(ibv->dev_path), "/sys/class/infiniband_verbs/%s", ibv->dev_name);
	snprintf(ibv->ibdev_path, sizeof(ibv->ibdev_path), "/sys/class/infiniband/%s", ibv->name);
}

static roi_status report_opening(roi_status status)
{
	if (status) {
		log_error("cannot open the RDMA device: %s", roi_last_error());
		errno = face_errno(status);
	}
	return status;
}

static roi_status open_device(struct device *device, const char *name)
{
	device->handle = NULL;
	device->memory_used = 0;
	device->attr.size = sizeof(device->attr);

	roi_status status = roi_device_open(client, name, &device->handle);

	if (!status && (status = roi_device_query(device->handle, &device->attr))) {
		roi_device_close(device->handle);
		device->handle = NULL;
	}
	if (!status)
		describe(device);
	return status;
}

static roi_status attach(void)
{
	registry = (struct registry){0};
	list_init(&registry.contexts);
	list_init(&registry.xrc_files);

	roi_status status = roi_attach(&ROI_CLIENT(.name = "verbs", .handler = handle_event), &client);

	checking_join();
	fd_join_guard();
	return status;
}

/* Those of the nics setting, unless the device setting names a plug-in's. One that fails is left out.
 */
static void open_devices(void)
{
	const char *nics = settings()->nics, *chosen = settings()->device;
	struct nic_spec nic;
	unsigned count = 0;

	if (!client && report_opening(attach()))
		return;
	if (*chosen && nics_find(nics, chosen, strlen(chosen)) < 0) {
		listed_count = !report_opening(open_device(devices, NULL));
		return;
	}
	for (unsigned i = 0; nics_at(nics, i, &nic); i++)
		if (!report_opening(open_device(&devices[i], nic.name)))
			listed[count++] = &devices[i];
	listed_count = count;
}

struct device *face_device(unsigned index)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (UNLIKELY(!listed_count)) {
		pthread_once(&once, start_once);
		pthread_mutex_lock(&opening);
		if (!listed_count)
			open_devices();
		pthread_mutex_unlock(&opening);
	}
	return index < listed_count ? listed[index] : NULL;
}

const roi_device_attr *face_attr(void)
{
	return &listed[0]->attr;
}

bool face_is_iwarp(void)
{
	return face_attr()->flags & ROI_HCA_IWARP;
}

bool face_has_lids(void)
{
	return face_attr()->flags & ROI_HCA_LIDS;
}

roi_port_attr face_port(const struct device *device)
{
	roi_port_attr port = ROI_STRUCT(roi_port_attr);

	roi_port_query(device->handle, &port);
	return port;
}

enum ibv_mtu face_mtu(const roi_port_attr *port)
{
	enum ibv_mtu mtu = IBV_MTU_4096;

	while (mtu > IBV_MTU_256 && 128U << mtu > port->mtu)
		mtu--;
	return mtu;
}

void face_set_connection_handler(void (*handler)(const roi_event *event))
{
	connection_handler = handler;
}

int face_errno(roi_status status)
{
	static const int errors[] = {
		[ROI_FAILURE] = EIO,
		[ROI_NOT_SUPPORTED] = EOPNOTSUPP,
		[ROI_NO_RESOURCES] = ENOMEM,
		[ROI_BUSY] = EBUSY,
		[ROI_NOT_FOUND] = ENOENT,
		[ROI_TIMEOUT] = ETIMEDOUT,
		[ROI_IBMF_TIMEOUT] = ETIMEDOUT,
		[ROI_QUEUE_FULL] = ENOMEM,
		[ROI_BAD_ADDRESS] = EFAULT,
		[ROI_DENIED] = EACCES,
		[ROI_INTERRUPTED] = EINTR,
		[ROI_FORKED] = EBADF,
		[ROI_DEVICE_GONE] = ENODEV,
		[ROI_ADDRESS_IN_USE] = EADDRINUSE,
		[ROI_ADDRESS_NOT_LOCAL] = EADDRNOTAVAIL,
		[ROI_UNREACHABLE] = ENETUNREACH,
		[ROI_REFUSED] = ECONNREFUSED,
		[ROI_REJECTED] = ECONNREFUSED,
		[ROI_PROTOCOL_ERROR] = EPROTO,
		[ROI_CONNECTION_LOST] = ECONNRESET,
		[ROI_CQ_OVERRUN] = EOVERFLOW,
	};

	if (status == ROI_OK)
		return 0;
	return (size_t)status < COUNT_OF(errors) && errors[status] ? errors[status] : EINVAL;
}

static int report(bool is_probe, const char *verb, int error, const char *cause)
{
	if (checker && !is_probe && (error == EINVAL || error == EBUSY || error == EFAULT))
		checker->refused(verb, cause);
	else
		LOG_AT(is_probe ? LOG_LEVEL_INFO : LOG_LEVEL_WARN, "%s: %s", verb, cause);
	errno = error;
	return error;
}

int face_failed(const char *verb, roi_status status)
{
	bool is_probe = status == ROI_NOT_SUPPORTED || status == ROI_LIMIT || status == ROI_QUEUE_FULL;
	char cause[2 * CAUSE_SIZE] = "";

	/* A program may meet a full queue in its fast path. */
	if (!is_probe || log_enabled(LOG_LEVEL_INFO))
		in_verbs_terms(cause, sizeof(cause), verb, roi_last_error());
	return report(is_probe, verb, face_errno(status), cause);
}

int face_refuse(const char *verb, int error, const char *format, ...)
{
	char cause[CAUSE_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(cause, sizeof(cause), format, arguments);
	va_end(arguments);
	if (error == EINVAL && checking_note_misuse(verb, cause))
		return errno = error;
	return report(error == EOPNOTSUPP || error == ENODATA, verb, error, cause);
}

int check_port(const char *verb, uint32_t port)
{
	if (port == ONLY_PORT)
		return 0;
	return face_refuse(verb, EINVAL, "there is no port %u; the device has port 1 alone", port);
}

int check_mask(const char *verb, const char *name, uint64_t mask, uint64_t known)
{
	if (!(mask & ~known))
		return 0;
	return face_refuse(verb, EOPNOTSUPP, "bits %#jx of %s are not supported",
			   (uintmax_t)(mask & ~known), name);
}
