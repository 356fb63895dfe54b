/* What the device, its port and its address tables report. */
#include "base/clock.h"
#include "base/log.h"
#include "verbs/objects/calls.h"

#include <endian.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

/* "roi" in ASCII. As an IEEE identifier it is locally administered, and so no vendor's. */
enum { VENDOR_ID = 0x726f69, PART_ID = 1 };

/* An IP path has no lanes. Programs rank devices by this nominal 100 Gb/s. */
enum { WIDTH_4X = 2, SPEED_25_GBPS = 32, SPEED_IN_100_MBPS = 1000 };
enum { ODP_FLUSH = 1 << 6, ODP_ATOMIC_WRITE = 1 << 7 };
enum { PHYSICAL_DISABLED = 3, PHYSICAL_LINK_UP = 5 };

/* The kernel's IB_UVERBS_DEVICE_FLUSH_GLOBAL, _FLUSH_PERSISTENT and _ATOMIC_WRITE. */
#define FLUSH_CAPABILITIES (UINT64_C(7) << 38)

int query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed)
	SYMBOL(ibv_query_port_speed);

static int as_int(uint64_t value)
{
	return (int)MIN(value, INT_MAX);
}

/* The caller's header may be older or newer than ours. */
static void copy_sized(void *to, size_t room, const void *from, size_t size)
{
	memset(to, 0, room);
	memcpy(to, from, MIN(room, size));
}

static unsigned device_capabilities(uint32_t flags)
{
	unsigned caps =
		IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_CURR_QP_STATE_MOD;

	if (!(flags & ROI_HCA_IWARP))
		caps |= IBV_DEVICE_RC_RNR_NAK_GEN;
	if (flags & ROI_HCA_SRQ)
		caps |= IBV_DEVICE_SRQ_RESIZE;
	if (flags & ROI_HCA_XRC)
		caps |= IBV_DEVICE_XRC;
	if (flags & ROI_HCA_WINDOWS)
		caps |= IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
			IBV_DEVICE_MEM_MGT_EXTENSIONS;
	if (flags & ROI_HCA_PATH_MIGRATION)
		caps |= IBV_DEVICE_AUTO_PATH_MIG;
	return caps | IBV_DEVICE_RESIZE_MAX_WR;
}

static struct ibv_device_attr basic_attributes(const roi_device_attr *own, const roi_port_attr *port)
{
	struct ibv_device_attr attr = {
		.node_guid = htobe64(own->guid),
		.sys_image_guid = htobe64(own->guid),
		.max_mr_size = own->max_region_size,
		.page_size_cap = ~((uint64_t)sysconf(_SC_PAGESIZE) - 1),
		.vendor_id = VENDOR_ID,
		.vendor_part_id = PART_ID,
		.max_qp = as_int(own->max_qp),
		.max_qp_wr = as_int(own->max_qp_requests),
		.device_cap_flags = device_capabilities(own->flags),
		.max_sge = as_int(MIN(own->max_send_sge, own->max_receive_sge)),
		.max_sge_rd = as_int(own->max_read_sge),
		.max_cq = as_int(own->max_cq),
		.max_cqe = as_int(own->max_cq_entries),
		.max_mr = as_int(own->max_mr),
		.max_pd = as_int(own->max_pd),
		.max_qp_rd_atom = as_int(own->max_read_depth),
		.max_res_rd_atom = as_int((uint64_t)own->max_read_depth * own->max_qp),
		.max_qp_init_rd_atom = as_int(own->max_read_depth),
		.atomic_cap = own->flags & ROI_HCA_ATOMICS ? IBV_ATOMIC_GLOB : IBV_ATOMIC_NONE,
		.max_mw = as_int(own->max_mw),
		.max_mcast_grp = as_int(own->max_multicast_groups),
		.max_mcast_qp_attach = as_int(own->max_group_members),
		.max_total_mcast_qp_attach =
			as_int((uint64_t)own->max_multicast_groups * own->max_group_members),
		.max_ah = as_int(own->max_ah),
		.max_srq = as_int(own->max_srq),
		.max_srq_wr = as_int(own->max_srq_requests),
		.max_srq_sge = as_int(own->max_receive_sge),
		.max_pkeys = (uint16_t)port->pkeys,
		.phys_port_cnt = 1,
	};

	snprintf(attr.fw_ver, sizeof(attr.fw_ver), "%s", roi_version());
	return attr;
}

static void describe_paging(const roi_device_attr *own, struct ibv_device_attr_ex *attr)
{
	uint32_t messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
	uint32_t reliable = messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;

	if (!(own->flags & ROI_HCA_ON_DEMAND))
		return;
	attr->odp_caps.general_caps = IBV_ODP_SUPPORT;
	if (own->max_region_size == UINT64_MAX)
		attr->odp_caps.general_caps |= IBV_ODP_SUPPORT_IMPLICIT;
	if (own->flags & ROI_HCA_FLUSH)
		reliable |= ODP_FLUSH | ODP_ATOMIC_WRITE;
	if (own->flags & ROI_HCA_ATOMICS)
		reliable |= IBV_ODP_SUPPORT_ATOMIC;
	attr->odp_caps.per_transport_caps.rc_odp_caps = reliable;
	if (own->flags & ROI_HCA_UC)
		attr->odp_caps.per_transport_caps.uc_odp_caps = messages | IBV_ODP_SUPPORT_WRITE;
	if (own->flags & ROI_HCA_UD)
		attr->odp_caps.per_transport_caps.ud_odp_caps = messages;
	if (own->flags & ROI_HCA_XRC)
		attr->xrc_odp_caps = reliable & ~(uint32_t)IBV_ODP_SUPPORT_RECV;
}

static int query_port(const char *verb, struct ibv_context *context, uint32_t number,
		      roi_port_attr *port)
{
	roi_device *device = context_device(context);

	*port = (roi_port_attr){.size = sizeof(*port)};
	if (!device || check_port(verb, number))
		return errno;
	return face_result(verb, roi_port_query(device, port));
}

int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *input,
		    struct ibv_device_attr_ex *result, size_t size)
{
	const roi_device_attr *own = &device_of(context)->attr;
	roi_port_attr port;

	if (input && input->comp_mask)
		return face_refuse("ibv_query_device_ex", EINVAL, "the input's comp_mask must be 0");
	if (query_port("ibv_query_device", context, ONLY_PORT, &port))
		return errno;

	struct ibv_device_attr_ex attr = {
		.orig_attr = basic_attributes(own, &port),
		.device_cap_flags_ex = device_capabilities(own->flags),
		.max_dm_size = DEVICE_MEMORY_SIZE,
		.phys_port_cnt_ex = 1,
	};
	describe_paging(own, &attr);
	if (own->flags & ROI_HCA_FLUSH)
		attr.device_cap_flags_ex |= FLUSH_CAPABILITIES;
	if (own->flags & ROI_HCA_TIMESTAMPS) {
		attr.completion_timestamp_mask = UINT64_MAX;
		attr.hca_core_clock = SECOND / 1000; /* in kHz */
	}
	if (own->flags & ROI_HCA_CQ_MODERATION)
		attr.cq_mod_caps = (struct ibv_cq_moderation_caps){UINT16_MAX, UINT16_MAX};
	copy_sized(result, size, &attr, sizeof(attr));
	return 0;
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)attr, sizeof(*attr));
}

int query_port_ex(struct ibv_context *context, uint8_t number, struct ibv_port_attr *result,
		  size_t size)
{
	roi_port_attr port;

	if (query_port("ibv_query_port", context, number, &port))
		return errno;

	struct ibv_port_attr attr = {
		.state = port.active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = face_mtu(&port),
		.gid_tbl_len = as_int(port.gids),
		.port_cap_flags = IBV_PORT_CM_SUP | (face_has_lids() ? 0 : IBV_PORT_IP_BASED_GIDS),
		.max_msg_sz = face_attr()->max_message_size,
		.pkey_tbl_len = (uint16_t)port.pkeys,
		.lid = port.lid,
		.sm_lid = port.sm_lid,
		.max_vl_num = 1,
		.active_width = WIDTH_4X,
		.active_speed = SPEED_25_GBPS,
		.phys_state = port.active ? PHYSICAL_LINK_UP : PHYSICAL_DISABLED,
		.link_layer = face_has_lids() ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
	};
	if (port.caps & ROI_PORT_CAP_CLNT_REREG)
		attr.port_cap_flags |= IBV_PORT_CLIENT_REG_SUP;
	copy_sized(result, size, &attr, sizeof(attr));
	return 0;
}

int query_port_compat(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *attr)
{
	return query_port_ex(context, port, (struct ibv_port_attr *)attr,
			     offsetof(struct ibv_port_attr, port_cap_flags2));
}

int query_port_speed(struct ibv_context *context, uint32_t number, uint64_t *speed)
{
	roi_port_attr port;

	if (query_port("ibv_query_port_speed", context, number, &port))
		return errno;
	*speed = port.active ? SPEED_IN_100_MBPS : 0;
	return 0;
}

int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	(void)context;
	if (check_mask("ibv_query_rt_values_ex", "comp_mask", values->comp_mask,
		       IBV_VALUES_MASK_RAW_CLOCK))
		return errno;
	/* As on adapters, the whole count of ticks goes in the nanoseconds. */
	if (values->comp_mask)
		values->raw_clock = (struct timespec){.tv_nsec = (long)clock_now()};
	return 0;
}

/* Programs find the end of a table by reading past it, so that is no warning. An empty entry
 * is ENODATA, and leaves `entry` zero. */
static int read_gid(const char *verb, struct ibv_context *context, uint32_t port, uint32_t index,
		    struct ibv_gid_entry *entry)
{
	roi_device *device = context_device(context);
	roi_gid_entry own = {.size = sizeof(own)};

	*entry = (struct ibv_gid_entry){0};
	if (!device || check_port(verb, port))
		return errno;

	roi_status status = roi_gid_query(device, index, &own);
	if (status == ROI_NOT_FOUND)
		return errno = ENODATA;
	if (status) {
		log_info("%s: %s", verb, roi_last_error());
		return errno = face_errno(status);
	}
	memcpy(entry->gid.raw, own.gid.raw, sizeof(own.gid));
	entry->gid_index = index;
	entry->port_num = port;
	entry->gid_type = face_is_iwarp() || face_has_lids() ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2;
	entry->ndev_ifindex = own.interface_index;
	return 0;
}

EXPORT int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry;
	int error = read_gid(__func__, context, port, (uint32_t)index, &entry);

	if (error && error != ENODATA)
		return -1;
	*gid = entry.gid;
	return 0;
}

/* Private to rdma-core, but its tools call it. The type is 1 for RoCE v2, else 0. */
EXPORT int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned index, int *type)
{
	struct ibv_gid_entry entry;
	int error = read_gid(__func__, context, port, index, &entry);

	if (error && error != ENODATA)
		return -1;
	*type = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
	return 0;
}

static int check_gid_request(const char *verb, uint32_t flags, size_t entry_size)
{
	if (flags || entry_size < sizeof(struct ibv_gid_entry))
		return face_refuse(verb, EINVAL, "flags must be 0, and an entry at least %zu bytes",
				   sizeof(struct ibv_gid_entry));
	return 0;
}

EXPORT int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
			     struct ibv_gid_entry *result, uint32_t flags, size_t entry_size)
{
	const char *verb = "ibv_query_gid_ex";
	struct ibv_gid_entry entry;

	if (check_gid_request(verb, flags, entry_size) || read_gid(verb, context, port, index, &entry))
		return errno;
	copy_sized(result, entry_size, &entry, sizeof(entry));
	return 0;
}

EXPORT ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
				    size_t room, uint32_t flags, size_t entry_size)
{
	const char *verb = "ibv_query_gid_table";
	roi_port_attr port;
	size_t count = 0;

	if (check_gid_request(verb, flags, entry_size) || query_port(verb, context, ONLY_PORT, &port))
		return -errno;
	for (uint32_t index = 0; index < port.gids; index++) {
		struct ibv_gid_entry entry;

		if (read_gid(verb, context, ONLY_PORT, index, &entry))
			continue;
		if (count == room)
			return -face_refuse(verb, EINVAL, "the table has more than %zu entries", room);
		copy_sized((char *)entries + count++ * entry_size, entry_size, &entry, sizeof(entry));
	}
	return (ssize_t)count;
}

EXPORT int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	roi_device *device = context_device(context);
	uint16_t own;

	if (!device || check_port(__func__, port))
		return -1;

	roi_status status = roi_pkey_query(device, (uint32_t)index, &own);
	if (status && status != ROI_NOT_FOUND) {
		log_info("%s: %s", __func__, roi_last_error());
		errno = face_errno(status);
		return -1;
	}
	*pkey = status ? 0 : htobe16(own);
	return 0;
}

EXPORT int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	__be16 found;

	for (int index = 0; !ibv_query_pkey(context, port, index, &found); index++) {
		if (found == pkey)
			return index;
	}
	return -1;
}
