#include "drivers/soft/driver.h"

#include "base/cores.h"
#include "base/fd.h"
#include "base/settings.h"
#include "drivers/soft/connect/deferral.h"
#include "drivers/soft/connect/entrance.h"
#include "drivers/soft/connect/port_search.h"
#include "drivers/soft/connect/qp_number.h"
#include "drivers/soft/datagram/datagram.h"
#include "drivers/soft/datagram/flow.h"
#include "drivers/soft/datagram/multicast.h"
#include "drivers/soft/device/control.h"
#include "drivers/soft/device/lid.h"
#include "drivers/soft/device/partition.h"
#include "drivers/soft/device/port.h"
#include "drivers/soft/monitor.h"
#include "drivers/soft/operations.h"
#include "drivers/soft/progress/linger.h"
#include "drivers/soft/progress/waiter.h"
#include "drivers/soft/report.h"
#include "drivers/soft/transport/inject.h"
#include "drivers/soft/trunk/trunk.h"
#include "link/capture/pcap.h"
#include "link/capture/tap.h"
#include "stream/tls.h"

static unsigned started_generation;

static roi_status device_open(roi_device *device, void *data)
{
	struct nic *nic = data;
	roi_status status = injecting ? inject_start_timers() : ROI_OK;

	if (status || (status = ports_follow()))
		return status;
	report_open();
	roi_driver_set(device, nic);
	nic->opens++;
	monitor_listen();
	return ROI_OK;
}

static void device_close(roi_device *device)
{
	struct nic *nic = roi_driver_get(device);

	nic->opens--;
	control_lock();
	trunks_trim();
	qpn_trim();
	control_unlock();
}

static roi_status device_query(roi_device *device, roi_device_attr *attr)
{
	*attr = ROI_STRUCT(
		roi_device_attr,
		.flags = ROI_HCA_SRQ | ROI_HCA_ATOMICS | ROI_HCA_MASKED_ATOMICS | ROI_HCA_WINDOWS |
			 ROI_HCA_FAST_REGISTER | ROI_HCA_ON_DEMAND | ROI_HCA_TIMESTAMPS |
			 ROI_HCA_USER_BUF | ROI_HCA_DDP | ROI_HCA_CQ_MODERATION | ROI_HCA_ZONES |
			 ROI_HCA_NULL_MR,
		.flags2 = ROI_HCA2_PORT_CHANGE | ROI_HCA2_DMA_MR, .reserved_key = region_reserved_key(),
		.max_region_size = UINT64_MAX, .max_message_size = MAX_MESSAGE, .max_pd = MAX_QUEUES,
		.max_mr = MAX_REGIONS, .max_mw = MAX_WINDOWS, .max_cq = MAX_QUEUES,
		.max_qp = MAX_QUEUES, .max_srq = MAX_QUEUES, .max_cq_entries = MAX_CQ_ENTRIES,
		.max_qp_requests = MAX_QUEUE_REQUESTS, .max_srq_requests = MAX_SRQ_REQUESTS,
		.max_send_sge = MAX_SGE, .max_receive_sge = MAX_SGE, .max_read_sge = MAX_READ_SGE,
		.max_write_sge = MAX_SGE, .max_inline = MAX_INLINE, .max_read_depth = MAX_READ_DEPTH,
		.max_private_data = ROI_MAX_PRIVATE_DATA, .max_area_spans = MAX_AREA_SPANS);
	port_describe(roi_driver_get(device), attr);
	if (settings()->profile == PROFILE_IWARP) {
		attr->flags |= ROI_HCA_IWARP;
		return ROI_OK;
	}
	attr->flags |= ROI_HCA_PATH_MIGRATION | ROI_HCA_UD | ROI_HCA_UC | ROI_HCA_XRC |
		       ROI_HCA_QP_RANGES | ROI_HCA_FLUSH;
	if (lids_are_used())
		attr->flags |= ROI_HCA_LIDS;
	attr->max_ah = MAX_ADDRESS_HANDLES;
	attr->max_qp_range_log2 = MAX_QP_RANGE_LOG2;
	if (settings_want_tls())
		return ROI_OK;
	attr->flags |= ROI_HCA_MULTICAST;
	attr->max_multicast_groups = MAX_MULTICAST_GROUPS;
	attr->max_group_members = MAX_GROUP_MEMBERS;
	return ROI_OK;
}

static roi_status port_query(roi_device *device, roi_port_attr *attr)
{
	attr->active = port_is_active(roi_driver_get(device));
	attr->lid = lid_of_port(roi_driver_get(device));
	attr->mtu = PORT_MTU;
	attr->gids = PORT_GIDS;
	attr->pkeys = partitions_length();
	return ROI_OK;
}

/* A protection domain is only its device, and its handle's address, which keys compare. */
static roi_status pd_create(roi_pd *pd, roi_device *device)
{
	roi_driver_set(pd, roi_driver_get(device));
	return ROI_OK;
}

static void pd_destroy(roi_pd *pd)
{
	(void)pd;
}

static roi_driver_ops ops;
static const roi_driver driver = {
	.version = ROI_INTERFACE_VERSION, .size = sizeof driver, .name = "soft", .ops = &ops};

static const roi_driver_ops plain_ops = {
	.size = sizeof plain_ops,
	.device_open = device_open,
	.device_close = device_close,
	.device_query = device_query,
	.port_query = port_query,
	.gid_query = port_gid_query,
	.pkey_query = partitions_query,
	.pkeys_set = partitions_set,
	.pd_create = pd_create,
	.pd_destroy = pd_destroy,
	.mr_register = region_register,
	.mr_reregister = region_reregister,
	.mr_allocate = region_allocate,
	.mr_deregister = region_deregister,
	.mr_prefetch = region_prefetch,
	.mw_create = window_create,
	.mw_destroy = window_destroy,
	.cq_create = cq_create,
	.cq_destroy = cq_destroy,
	.cq_modify = cq_modify,
	.cq_poll = cq_poll,
	.cq_arm = cq_arm,
	.progress = waiter_wait,
	.qp_create = qp_create,
	.qp_destroy = qp_destroy,
	.qp_modify = qp_modify,
	.qp_query = qp_query,
	.qp_inspect = qp_inspect,
	.post_send = send_post,
	.post_receive = receive_post,
	.multicast_attach = multicast_attach,
	.multicast_detach = multicast_detach,
	.srq_create = srq_create,
	.srq_destroy = srq_destroy,
	.srq_modify = srq_modify,
	.srq_query = srq_query,
	.srq_post = srq_post,
	.xrcd_create = xrcd_create,
	.xrcd_destroy = xrcd_destroy,
	.ah_create = address_handle_create,
	.ah_destroy = address_handle_destroy,
	.connection_create = connection_create,
	.connection_destroy = connection_destroy,
	.connection_bind = connection_bind,
	.connection_listen = connection_listen,
	.connection_dial = connection_dial,
	.connection_accept = connection_accept,
	.connection_reject = connection_reject,
	.connection_disconnect = connection_disconnect,
	.connection_query = connection_query,
};

static void warn_of_settings(void)
{
	tls_warn_of_doubts();
	if (settings()->multipath && settings()->link == LINK_SCTP)
		log_warn("multipath does nothing on the sctp link: it needs TCP");
}

static void follow_interfaces(void)
{
	leave_dead_interfaces();
	multicast_follow_interfaces();
}

static bool report_on_leaving(enum leaving how)
{
	return started_generation != fork_generation || report_write(how);
}

static bool send_on_leaving(enum leaving how)
{
	(void)how;
	return started_generation != fork_generation || send_what_is_owed();
}

static void take_request(void *unused, struct handshake *handshake)
{
	struct dial_message message = oob_request_of(handshake);

	(void)unused;
	(message.kind == DIAL_DATAGRAMS ? flow_take_request : oob_take_request)(handshake, &message);
}

roi_status soft_driver_start(struct roi_loop *(*vector_loop)(uint32_t handler_id),
			     resource_counter *count_resources)
{
	static const struct trunk_hooks hooks = {acceptor_take_channel, qpn_hold_port,
						 qpn_release_port};

	fd_follow_forks();
	cores_start();
	control_start(vector_loop);
	cqs_start();
	acceptors_start();
	entrances_start();
	own_ports_start();
	port_searches_start();
	lease_timers_start();
	linger_start();
	qpn_start(take_request);
	trunks_start(&hooks);
	deferrals_start();
	report_start();
	flows_start();
	monitor_start(count_resources);
	multicast_start();
	taps_start();
	inject_start();
	warn_of_settings();
	ops = plain_ops;
	if (injecting)
		inject_into_ops(&ops);
	started_generation = fork_generation;
	/* The report comes first, since a peer may never take what it is owed. */
	leaving_add(report_on_leaving);
	leaving_add(send_on_leaving);

	roi_status status = regions_start();

	if (status || (status = pcap_start()) || (status = ports_start(&driver, follow_interfaces)))
		return status;
	partitions_start();
	for (unsigned i = 0; !status && i < nic_count; i++)
		status = roi_driver_add_device(&driver, nics[i].spec.name, &nics[i]);
	return status;
}

void soft_driver_each_gid(const roi_driver *which, void (*visit)(void *context, const roi_gid *gid),
			  void *context)
{
	union address address;

	if (which != &driver)
		return;
	EACH_NIC(nic) {
		for (uint32_t index = 0; index < PORT_GIDS; index++) {
			if (!port_source(nic, index, &address, NULL))
				continue;

			roi_gid gid = address_gid(&address);

			visit(context, &gid);
		}
	}
}
