/* The fabric manager's directory: paths, nodes, services, multicast groups and I/O controllers.
 *
 * With the manager setting, a process is a node for as long as it has the software device open.
 * Without it, or on another device, these calls are ROI_NOT_SUPPORTED. Nothing is cached.
 *
 * A call that gets no answer in time is ROI_IBMF_TIMEOUT. ROI_NOT_FOUND is always the manager's own
 * word, and ROI_DENIED is its partition policy's. ROI_INVALID is for an empty or overlong name, and a
 * GID that is all zeros or, for a group, not a multicast address. Passing a stated limit is ROI_LIMIT.
 *
 * What is registered, joined, advertised or subscribed to belongs to the open device, and ends with it.
 * It is given again to each new master, with ROI_CLNT_REREG_EVENT, unless the policy turns that off.
 * Every update may be repeated, and undoing what is not there succeeds. An update that timed out still
 * stands, and takes effect when a manager answers, unless that refuses it.
 *
 * Names that come from other nodes may hold any byte, so escape them before showing them. */
#ifndef ROI_FABRIC_H
#define ROI_FABRIC_H

#include <roi/zone.h>

ROI_BEGIN_DECLS

/* As a timeout here: the one that the policy sets. */
#define ROI_FABRIC_DEADLINE (-2)

#define ROI_MAX_NODE_GIDS 32
#define ROI_MAX_SERVICE_DATA 64
#define ROI_MAX_CONTROLLER_SERVICES 16

/* The comments name the flag of ROI_PORT_CHANGE_EVENT that tells of a change. */
typedef struct roi_fabric_attr {
	size_t size;
	uint64_t node;	 /* this process */
	uint64_t master; /* SM_LID: new after a restart or takeover; 0 before the first */
	struct sockaddr_storage address; /* the latest master's */
	uint32_t timeout_ms;		 /* SUB_TIMEOUT: what ROI_FABRIC_DEADLINE stands for */
	uint8_t dscp;			 /* SM_SL: on traffic to the manager */
	bool manager_barred;		 /* SM_FLAG: this host may not run the master */
	bool registered;		 /* with a master, now */
	uint8_t reserved;
} roi_fabric_attr;

/* What this process last heard. It asks nothing. */
ROI_API roi_status roi_fabric_query(roi_device *device, roi_fabric_attr *attr);

/* These three give roi_path_query()'s path to a node, with a partition in which it may be reached. A
 * `pkey` of 0 takes the first that will do. By service, `destination` has the service's port.
 * ROI_UNREACHABLE if no route leads there. */
ROI_API roi_status roi_path_by_gid(roi_device *device, const roi_gid *gid, uint16_t pkey,
				   int timeout_ms, roi_path *path);
ROI_API roi_status roi_path_by_address(roi_device *device, roi_zone zone,
				       const struct sockaddr *destination, uint16_t pkey,
				       int timeout_ms, roi_path *path);
ROI_API roi_status roi_path_by_service(roi_device *device, const char *name, int timeout_ms,
				       roi_path *path);

/* These two give another path to the node that `primary` leads to, in its zone and partition: to the
 * given one of that node's addresses, or with NULL to any, through another interface if there is one.
 * ROI_UNREACHABLE if there is no other path. ROI_INVALID if the address is another node's. */
ROI_API roi_status roi_alternate_by_gid(roi_device *device, const roi_path *primary, const roi_gid *gid,
					int timeout_ms, roi_path *path);
ROI_API roi_status roi_alternate_by_address(roi_device *device, const roi_path *primary,
					    const struct sockaddr *destination, int timeout_ms,
					    roi_path *path);

/* Checks a path against the queue pair's partition, loads it as the alternate route and arms it. The
 * queue pair is in ROI_QP_RTS, and both ends connected with ROI_QP_FAILOVER. ROI_NOT_SUPPORTED outside
 * zone 0, and otherwise as roi_qp_modify(). */
ROI_API roi_status roi_alternate_set(roi_qp *qp, const roi_path *path, int timeout_ms);

typedef struct roi_node {
	size_t size;
	uint64_t id;
	uint64_t guid; /* its device's */
	uint32_t pid;
	char host[ROI_NAME_SIZE], program[ROI_NAME_SIZE]; /* as it says itself */
	char identity[ROI_NAME_SIZE];			  /* as TLS proved; empty without */
	uint32_t reserved;
} roi_node;

/* Processes on one host share their GIDs. These two tell of the one that has been there longest. The
 * companions are its other GIDs, and there may be none. */
ROI_API roi_status roi_node_query(roi_device *device, const roi_gid *gid, int timeout_ms,
				  roi_node *node);
ROI_API roi_status roi_node_companions(roi_device *device, const roi_gid *gid, int timeout_ms,
				       roi_gid companions[ROI_MAX_NODE_GIDS], uint32_t *count);

typedef struct roi_service {
	size_t size;
	char name[ROI_NAME_SIZE];
	uint64_t id;
	uint64_t node; /* only reported */
	roi_gid gid;   /* one of the port's; all zeros takes the first */
	uint16_t port;
	uint16_t pkey; /* the partition that sees it; 0 is each of this node's */
	uint32_t data_length;
	uint8_t data[ROI_MAX_SERVICE_DATA];
} roi_service;

/* Replaces this process's service of that name and id. A process has at most 256. Several nodes may
 * offer a name, and a query gives the oldest offer. */
ROI_API roi_status roi_service_register(roi_device *device, const roi_service *service, int timeout_ms);
ROI_API roi_status roi_service_deregister(roi_device *device, const char *name, uint64_t id,
					  int timeout_ms);
ROI_API roi_status roi_service_query(roi_device *device, const char *name, int timeout_ms,
				     roi_service *service);

typedef struct roi_group {
	size_t size;
	roi_gid gid; /* a multicast address */
	uint32_t qkey;
	uint32_t members; /* only reported: nodes */
	uint16_t pkey;
	uint8_t traffic_class;
	uint8_t reserved[5];
} roi_group;

/* The first member creates a group, and the last to leave deletes it. A key of 0 takes the group's,
 * and one that differs from it is ROI_INVALID, but a group whose Q_Key or traffic class is 0 takes the
 * first other that is asked for. Joining fills `group` in; roi_multicast_attach() then
 * brings its datagrams to a queue pair. A process is in at most 256. */
ROI_API roi_status roi_group_join(roi_device *device, roi_group *group, int timeout_ms);
ROI_API roi_status roi_group_leave(roi_device *device, const roi_gid *gid, int timeout_ms);
ROI_API roi_status roi_group_query(roi_device *device, const roi_gid *gid, int timeout_ms,
				   roi_group *group);

typedef struct roi_controller_service {
	uint64_t id;
	char name[ROI_NAME_SIZE];
} roi_controller_service;

/* An I/O controller. The numbers mean what its users agree on. */
typedef struct roi_controller {
	uint64_t guid;
	uint64_t node; /* only reported, as is `gid` */
	roi_gid gid;
	uint32_t vendor, device;
	uint16_t io_class, io_subclass, protocol, protocol_version;
	char name[ROI_NAME_SIZE];
	uint32_t service_count;
	uint32_t reserved[9];
	roi_controller_service services[ROI_MAX_CONTROLLER_SERVICES];
} roi_controller;

/* For a client of ROI_CLASS_DM_AGENT; any other gets ROI_DENIED. It replaces this process's controller
 * of that GUID. A process has at most 16. */
ROI_API roi_status roi_controller_advertise(roi_device *device, const roi_controller *controller,
					    int timeout_ms);
ROI_API roi_status roi_controller_withdraw(roi_device *device, uint64_t guid, int timeout_ms);

/* Lists those at a GID, or with NULL the fabric's, or returns ROI_NOT_FOUND. ROI_LIMIT past 16,384. */
ROI_API roi_status roi_controller_list(roi_device *device, const roi_gid *gid, int timeout_ms,
				       roi_controller **controllers, uint32_t *count);
ROI_API void roi_controller_free(roi_controller *controllers);

enum roi_notice_topic {
	ROI_NOTICE_NODE_CAME = 1 << 0,
	ROI_NOTICE_NODE_WENT = 1 << 1,
	ROI_NOTICE_GROUP_CREATED = 1 << 2,
	ROI_NOTICE_GROUP_DELETED = 1 << 3,
	ROI_NOTICE_MANAGER_LOST = 1 << 4, /* what happens until it is back gives no notice */
	ROI_NOTICE_MANAGER_BACK = 1 << 5,
};

typedef struct roi_notice {
	size_t size;
	uint32_t topic;	 /* one of enum roi_notice_topic */
	uint32_t missed; /* notices dropped just before this one: only the latest 256 wait */
	uint64_t node;	 /* or the member that caused it */
	roi_gid gid;	 /* the node's first, or the group's */
} roi_notice;

/* `topics` replace the device's earlier ones. Notices raise ROI_NOTICE_EVENT, whose repeats merge, so
 * take them until there is none. */
ROI_API roi_status roi_notice_subscribe(roi_device *device, uint32_t topics, int timeout_ms);

/* Takes the next notice, or returns ROI_TIMEOUT. */
ROI_API roi_status roi_notice_get(roi_device *device, int timeout_ms, roi_notice *notice);

ROI_END_DECLS

#endif
