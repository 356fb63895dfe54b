/* Opening a device, and what it reports. */
#include "drivers/kernel/kernel.h"

#include <endian.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>

/* rdma_cm's room for private data in a request, after its own header. */
enum { PRIVATE_DATA_INFINIBAND = 56, PRIVATE_DATA_IWARP = 248, INLINE_CEILING = 1024 };

static bool takes_inline(struct ibv_pd *pd, struct ibv_cq *cq, uint32_t size)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq,
		.recv_cq = cq,
		.qp_type = IBV_QPT_RC,
		.cap = {1, 1, 1, 1, size},
	};
	struct ibv_qp *qp = stock.ibv_create_qp(pd, &attr);
	if (qp)
		stock.ibv_destroy_qp(qp);
	return qp != NULL;
}

/* Verbs has no query for this limit. */
static uint32_t find_max_inline(struct ibv_context *context)
{
	struct ibv_pd *pd = stock.ibv_alloc_pd(context);
	struct ibv_cq *cq = stock.ibv_create_cq(context, 2, NULL, NULL, 0);
	uint32_t size = pd && cq ? INLINE_CEILING : 0;
	while (size && !takes_inline(pd, cq, size))
		size /= 2;
	if (cq)
		stock.ibv_destroy_cq(cq);
	if (pd)
		stock.ibv_dealloc_pd(pd);
	return size;
}

static void device_free(struct kernel_device *device)
{
	if (device->connection_events)
		stock.rdma_destroy_event_channel(device->connection_events);
	if (device->completions)
		stock.ibv_destroy_comp_channel(device->completions);
	if (device->context)
		stock.ibv_close_device(device->context);
	pthread_mutex_destroy(&device->lock);
	free(device);
}

static roi_status device_prepare(struct kernel_device *device, struct ibv_device *found)
{
	stock_enter();
	device->iwarp = found->transport_type == IBV_TRANSPORT_IWARP;
	device->context = stock.ibv_open_device(found);
	if (!device->context)
		return stock_fail("ibv_open_device", 0);
	int error = stock.ibv_query_device(device->context, &device->limits);
	if (error)
		return stock_fail("ibv_query_device", error);
	device->completions = stock.ibv_create_comp_channel(device->context);
	if (!device->completions)
		return stock_fail("ibv_create_comp_channel", 0);
	device->connection_events = stock.rdma_create_event_channel();
	device->max_inline = find_max_inline(device->context);
	return kernel_events_start(device);
}

static roi_status device_open(roi_device *handle, void *data)
{
	struct kernel_device *device = calloc(1, sizeof(*device));
	if (!device)
		return kernel_no_memory();
	device->handle = handle;
	pthread_mutex_init(&device->lock, NULL);
	roi_status status = device_prepare(device, data);
	if (status != ROI_OK) {
		device_free(device);
		return status;
	}
	roi_driver_set(handle, device);
	return ROI_OK;
}

static void device_close(roi_device *handle)
{
	struct kernel_device *device = roi_driver_get(handle);
	kernel_events_stop(device);
	device_free(device);
}

static roi_status read_port(const struct kernel_device *device, struct ibv_port_attr *port)
{
	*port = (struct ibv_port_attr){0};
	return stock_check("ibv_query_port",
			   stock.ibv_query_port(device->context, KERNEL_PORT,
						(struct _compat_ibv_port_attr *)port));
}

static roi_status port_query(roi_device *handle, roi_port_attr *attr)
{
	struct ibv_port_attr port;
	roi_status status = read_port(roi_driver_get(handle), &port);
	attr->active = port.state == IBV_PORT_ACTIVE;
	attr->caps = port.port_cap_flags & IBV_PORT_CLIENT_REG_SUP ? ROI_PORT_CAP_CLNT_REREG : 0;
	attr->mtu = 128U << port.active_mtu;
	attr->gids = (uint32_t)port.gid_tbl_len;
	attr->pkeys = port.pkey_tbl_len;
	return status;
}

static roi_status gid_query(roi_device *handle, uint32_t index, roi_gid_entry *entry)
{
	const struct kernel_device *device = roi_driver_get(handle);
	struct ibv_gid_entry found;
	int error =
		stock._ibv_query_gid_ex(device->context, KERNEL_PORT, index, &found, 0, sizeof(found));
	if (error == ENODATA)
		return roi_driver_fail(ROI_NOT_FOUND, "GID %u is empty", index);
	if (error)
		return stock_fail("ibv_query_gid_ex", error);
	memcpy(entry->gid.raw, found.gid.raw, sizeof(entry->gid.raw));
	entry->interface_index = found.ndev_ifindex;
	if (!if_indextoname(found.ndev_ifindex, entry->interface))
		entry->interface[0] = '\0';
	return ROI_OK;
}

static roi_status pkey_query(roi_device *handle, uint32_t index, uint16_t *pkey)
{
	const struct kernel_device *device = roi_driver_get(handle);
	__be16 found;
	if (stock.ibv_query_pkey(device->context, KERNEL_PORT, (int)index, &found))
		return roi_driver_fail(ROI_INVALID, "the partition table has no index %u", index);
	*pkey = be16toh(found);
	return ROI_OK;
}

/* Only what this driver carries through to the device. */
static uint32_t flags_of(const struct kernel_device *device)
{
	uint32_t flags = device->iwarp ? ROI_HCA_IWARP : ROI_HCA_UD | ROI_HCA_UC;
	if (device->limits.max_srq)
		flags |= ROI_HCA_SRQ;
	if (device->limits.atomic_cap != IBV_ATOMIC_NONE)
		flags |= ROI_HCA_ATOMICS;
	if (!device->iwarp && device->limits.max_mcast_grp)
		flags |= ROI_HCA_MULTICAST;
	return flags;
}

static void describe_limits(const struct ibv_device_attr *limits, roi_device_attr *attr)
{
	attr->guid = be64toh(limits->node_guid);
	attr->max_region_size = limits->max_mr_size;
	attr->max_pd = (uint32_t)limits->max_pd;
	attr->max_mr = (uint32_t)limits->max_mr;
	attr->max_cq = (uint32_t)limits->max_cq;
	attr->max_qp = (uint32_t)limits->max_qp;
	attr->max_srq = (uint32_t)limits->max_srq;
	attr->max_ah = (uint32_t)limits->max_ah;
	attr->max_cq_entries = (uint32_t)limits->max_cqe;
	attr->max_qp_requests = (uint32_t)limits->max_qp_wr;
	attr->max_srq_requests = (uint32_t)limits->max_srq_wr;
	attr->max_send_sge = (uint32_t)MIN(limits->max_sge, KERNEL_MAX_SGE);
	attr->max_receive_sge = attr->max_write_sge = attr->max_send_sge;
	attr->max_read_sge = (uint32_t)MIN(limits->max_sge_rd, KERNEL_MAX_SGE);
	attr->max_read_depth = (uint32_t)MIN(MIN(limits->max_qp_rd_atom, limits->max_qp_init_rd_atom),
					     KERNEL_MAX_READ_DEPTH);
	attr->max_multicast_groups = (uint32_t)limits->max_mcast_grp;
	attr->max_group_members = (uint32_t)limits->max_mcast_qp_attach;
}

static roi_status device_query(roi_device *handle, roi_device_attr *attr)
{
	const struct kernel_device *device = roi_driver_get(handle);
	roi_gid_entry first = {0};
	if (gid_query(handle, 0, &first) == ROI_OK)
		memcpy(attr->interface, first.interface, sizeof(attr->interface));
	describe_limits(&device->limits, attr);
	attr->flags = flags_of(device);
	attr->flags2 = ROI_HCA2_PORT_CHANGE;
	attr->max_inline = device->max_inline;
	attr->max_private_data = device->iwarp ? PRIVATE_DATA_IWARP : PRIVATE_DATA_INFINIBAND;

	struct ibv_port_attr port;
	roi_status status = read_port(device, &port);
	attr->max_message_size = port.max_msg_sz;
	return status;
}

void kernel_device_ops(roi_driver_ops *ops)
{
	ops->device_open = device_open;
	ops->device_close = device_close;
	ops->device_query = device_query;
	ops->port_query = port_query;
	ops->gid_query = gid_query;
	ops->pkey_query = pkey_query;
}
