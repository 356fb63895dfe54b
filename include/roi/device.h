/* Devices, their limits and their port. Every device has one port. */
#ifndef ROI_DEVICE_H
#define ROI_DEVICE_H

#include <roi/status.h>

ROI_BEGIN_DECLS

enum roi_device_flags {
	ROI_HCA_IWARP = 1 << 0, /* iWARP's semantics and not InfiniBand's */
	ROI_HCA_UD = 1 << 1,
	ROI_HCA_UC = 1 << 2,
	ROI_HCA_XRC = 1 << 3,
	ROI_HCA_SRQ = 1 << 4,
	ROI_HCA_ATOMICS = 1 << 5,
	ROI_HCA_MASKED_ATOMICS = 1 << 6,
	ROI_HCA_WINDOWS = 1 << 7,
	ROI_HCA_FAST_REGISTER = 1 << 8,
	ROI_HCA_MULTICAST = 1 << 9,
	ROI_HCA_ON_DEMAND = 1 << 10,
	ROI_HCA_TIMESTAMPS = 1 << 11,
	ROI_HCA_USER_BUF = 1 << 12,
	ROI_HCA_QP_RANGES = 1 << 13,
	ROI_HCA_DDP = 1 << 14,
	ROI_HCA_PATH_MIGRATION = 1 << 15,
	ROI_HCA_CQ_MODERATION = 1 << 16,
	ROI_HCA_ZONES = 1 << 17,
	ROI_HCA_FLUSH = 1 << 18, /* and Atomic Write */
	ROI_HCA_NULL_MR = 1 << 19,
	ROI_HCA_LIDS = 1 << 20, /* InfiniBand's link layer and not Ethernet */
};

enum roi_device_flags2 {
	ROI_HCA2_PORT_CHANGE = 1 << 4,
	ROI_HCA2_DMA_MR = 1 << 11,
};

/* Every limit can be reached, and passing it is refused. Counts are per process. */
typedef struct roi_device_attr {
	size_t size;
	char name[ROI_NAME_SIZE];
	char driver[ROI_NAME_SIZE];
	char interface[ROI_NAME_SIZE]; /* the one that holds GID 0 */
	roi_zone zone;
	uint32_t flags;	       /* enum roi_device_flags */
	uint32_t flags2;       /* enum roi_device_flags2 */
	uint32_t reserved_key; /* local key for any address, with ROI_HCA2_DMA_MR */
	uint64_t guid;
	uint64_t max_region_size;
	uint32_t max_message_size;
	uint32_t max_pd, max_mr, max_mw, max_cq, max_qp, max_srq, max_ah;
	uint32_t max_cq_entries, max_qp_requests, max_srq_requests;
	uint32_t max_send_sge, max_receive_sge, max_read_sge, max_write_sge;
	uint32_t max_inline;
	uint32_t max_read_depth; /* Reads and atomics in flight, in each direction */
	uint32_t max_private_data;
	uint32_t max_multicast_groups, max_group_members;
	uint32_t max_qp_range_log2;
	uint32_t max_area_spans;
	uint32_t handler_ids; /* completion vectors, numbered from 1 */
	uint32_t reserved;
} roi_device_attr;

enum roi_port_caps {
	ROI_PORT_CAP_CLNT_REREG = 1 << 5,
};

typedef struct roi_port_attr {
	size_t size;
	bool active;
	uint32_t caps;	/* enum roi_port_caps */
	uint32_t mtu;	/* the longest datagram */
	uint32_t gids;	/* the GID table's length; some entries are empty */
	uint32_t pkeys; /* the partition table's length */
	/* With ROI_HCA_LIDS: the port's, and that of the latest fabric manager. 0 is none. */
	uint16_t lid, sm_lid;
} roi_port_attr;

typedef struct roi_gid_entry {
	size_t size;
	roi_gid gid;
	uint32_t interface_index;
	char interface[ROI_NAME_SIZE];
	uint32_t reserved;
} roi_gid_entry;

/* Gives the name of the device at `index`, counting from 0, or ROI_NOT_FOUND past the last. */
ROI_API roi_status roi_device_name(roi_client *client, uint32_t index, char name[ROI_NAME_SIZE]);

/* A NULL name opens the default device. ROI_NOT_FOUND if none has the name, and ROI_BAD_SETTING if the
 * settings name an interface or manager that cannot be used. ROI_IBMF_TIMEOUT if a manager is required
 * and silent. */
ROI_API roi_status roi_device_open(roi_client *client, const char *name, roi_device **device);

/* ROI_BUSY while resources are left; the message names them. */
ROI_API roi_status roi_device_close(roi_device *device);

ROI_API roi_status roi_device_query(roi_device *device, roi_device_attr *attr);
ROI_API roi_status roi_port_query(roi_device *device, roi_port_attr *attr);

/* An address keeps its index for as long as it exists. An empty entry is ROI_NOT_FOUND, and an index
 * past the table ROI_INVALID. */
ROI_API roi_status roi_gid_query(roi_device *device, uint32_t index, roi_gid_entry *entry);

/* A partition keeps its index for as long as the port is in it. An empty entry is 0. An index past the
 * table is ROI_INVALID. */
ROI_API roi_status roi_pkey_query(roi_device *device, uint32_t index, uint16_t *pkey);

ROI_END_DECLS

#endif
