/* What the parts of the rdma_cm device share.
 *
 * One lock covers every channel, id and event. Commands and libroi's events both take it, and none of
 * it is on the data path. roi_connection_destroy() waits for an event in delivery, so it is never
 * called under the lock: ids are first unlinked onto a list, and freed after.
 *
 * Functions that return an int give 0 or an errno. */
#pragma once

#include "base/address.h"
#include "base/list.h"
#include "verbs/core/face.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_user_cm.h>
#include <semaphore.h>

/* The values of enum rdma_cm_event_type, whose header cannot be included beside the kernel's. */
enum cm_event_type {
	CM_ADDR_RESOLVED = 0,
	CM_ADDR_ERROR = 1,
	CM_ROUTE_RESOLVED = 2,
	CM_CONNECT_REQUEST = 4,
	CM_CONNECT_RESPONSE = 5,
	CM_CONNECT_ERROR = 6,
	CM_UNREACHABLE = 7,
	CM_REJECTED = 8,
	CM_ESTABLISHED = 9,
	CM_DISCONNECTED = 10,
	CM_MULTICAST_JOIN = 12,
	CM_TIMEWAIT_EXIT = 15,
	CM_USER = 18,
	CM_INTERNAL = 19,
};

enum {
	CM_MAX_RETRIES = 7,
	CM_PKEY = 0xffff,
	CM_QKEY = 0x01234567, /* RDMA_UDP_QKEY */
	CM_HOP_LIMIT = 64,
	CM_PORT_MAP_SIZE = (UINT16_MAX + 1) / 8,
	CM_PACKET_LIFETIME = 16, /* 4.096 us << 16, as the kernel assumes of Ethernet */
};

/* The room for private data in each of InfiniBand's messages, less rdma_cm's own header. A receiver
 * is given all of it, padded with zeros. */
enum cm_room {
	CM_ROOM_REQUEST = 56,
	CM_ROOM_REPLY = 196,
	CM_ROOM_REJECT = 148,
	CM_ROOM_LOOKUP = 180,
	CM_ROOM_LOOKUP_REPLY = 136,
};

struct cm_channel {
	int fd; /* -1 once closed; it lives on while threads wait */
	dev_t number;
	dev_t eventfd_device;
	ino_t eventfd_inode;
	unsigned generation;
	unsigned waiters;
	pid_t reader;  /* the thread that last asked for an event, or 0 */
	sem_t arrival; /* posted once for each event, while threads wait */
	struct list events;
	struct list ids;
};

enum cm_state {
	CM_IDLE,
	CM_BOUND,
	CM_LISTENING,
	CM_SEEKING, /* the next hop */
	CM_ADDRESS_KNOWN,
	CM_ROUTE_KNOWN,
	CM_DIALLING,
	CM_REQUESTED, /* by a peer, and not yet answered */
	CM_ACCEPTING,
	CM_CONNECTED,
	CM_ENDED,  /* it was connected */
	CM_FAILED, /* it never was */
};

/* What an id in CM_SEEKING was asked, and the state that it was in. */
struct cm_search {
	struct list node;
	enum cm_state state;
	union address local, peer;
	uint64_t deadline;
};

struct cm_id {
	uint32_t handle;
	uint64_t uid;		    /* librdmacm's pointer; a request has none until it is accepted */
	struct cm_channel *channel; /* NULL for a request that the program has not seen */
	struct list in_channel;
	struct list events;
	struct list groups;
	uint32_t events_reported;

	enum cm_state state;
	enum ibv_qp_type qp_type;
	uint16_t port_space;
	roi_connection *connection; /* from CM_BOUND on */
	uint32_t connection_flags;
	union address local, peer;
	struct cm_search search;
	const struct device *device; /* from CM_BOUND on */
	uint32_t gid_index;	     /* 0 unless `has_gid` */
	bool has_gid, chose_port;
	bool has_route; /* from CM_ROUTE_KNOWN on, and in a request */
	bool has_peer;	/* the peer's request or reply has come */

	/* Options. */
	bool share_port;
	bool v6_only, v6_only_chosen;
	uint8_t traffic_class;
	uint8_t ack_timeout;

	uint8_t read_depth, peer_read_depth;
	uint8_t retry_count, rnr_retry;
	uint32_t peer_qp_number;

	bool disconnect_called;
	struct list in_timewait;
	uint64_t timewait_end;
};

struct cm_group {
	uint32_t handle;
	struct cm_id *id;
	struct list in_id;
	uint32_t events_reported;
};

struct cm_event {
	struct list in_channel, in_id;
	struct cm_id *id;	/* whose count it adds to: for a request, the listener */
	struct cm_id *request;	/* if any */
	struct cm_group *group; /* if any */
	struct rdma_ucm_event_resp body;
};

/* Newer than the kernel's header may be. */
enum { CM_CMD_WRITE_EVENT = 24 };

struct cm_write_event {
	uint32_t id;
	uint32_t reserved;
	uint32_t event;
	uint32_t status;
	uint64_t argument;
};

/* A command in progress. What the caller left out of `in` is zero, and so is all of `out` at first. */
struct cm_call {
	struct cm_channel *channel;
	struct cm_id *id;   /* the one that the command names */
	struct list doomed; /* ids to free once the lock is released */
	union {
		struct rdma_ucm_create_id create_id;
		struct rdma_ucm_destroy_id destroy_id;
		struct rdma_ucm_bind_ip bind_ip;
		struct rdma_ucm_resolve_ip resolve_ip;
		struct rdma_ucm_connect connect;
		struct rdma_ucm_listen listen;
		struct rdma_ucm_accept accept;
		struct rdma_ucm_reject reject;
		struct rdma_ucm_init_qp_attr init_qp_attr;
		struct rdma_ucm_set_option set_option;
		struct rdma_ucm_notify notify;
		struct rdma_ucm_join_ip_mcast join;
		struct rdma_ucm_migrate_id migrate_id;
		struct cm_write_event write_event;
	} in;
	union {
		uint32_t handle;
		uint32_t events_reported;
		struct rdma_ucm_query_route_resp route;
		struct ib_uverbs_qp_attr qp_attr;
		struct rdma_ucm_event_resp event;
	} out;
};

static inline bool cm_is_datagram(const struct cm_id *id)
{
	return id->qp_type == IBV_QPT_UD;
}

static inline void *cm_context(const struct cm_id *id)
{
	return (void *)(uintptr_t)id->handle;
}

/* channel.c */

void cm_lock(void);
void cm_unlock(void);
/* The channel that `fd` still is, or NULL. */
struct cm_channel *cm_channel_find(int fd);
bool cm_channel_is_inherited(const struct cm_channel *channel);
void cm_channel_add(struct cm_channel *channel, struct cm_event *event);
void cm_channel_remove(struct cm_channel *channel, struct cm_event *event);
/* Waits until an event has come, as a read of the descriptor would: it may release the lock, and the
 * thread may be cancelled if `cancel_state` allows. */
int cm_channel_wait(struct cm_channel *channel, int cancel_state);
/* Whether another thread takes its events, with calls that block. */
bool cm_channel_has_blocking_reader(const struct cm_channel *channel);

/* handles.c: small numbers for objects of one kind. */

struct handles {
	struct handle_slot *slots;
	uint32_t capacity;
	uint32_t first_free;
};

bool handles_add(struct handles *handles, void *object, uint32_t *handle);
void *handles_find(const struct handles *handles, uint32_t handle);
void handles_remove(struct handles *handles, uint32_t handle);

/* id.c */

/* NULL if out of memory. */
struct cm_id *cm_id_new(enum ibv_qp_type qp_type);
struct cm_id *cm_id_find(uint32_t handle);
void cm_id_adopt(struct cm_id *id, struct cm_channel *channel);
/* Makes it unreachable, with its waiting events and the requests among them, and adds to `doomed`. */
void cm_id_unlink(struct cm_id *id, struct list *doomed);
/* Without the lock. */
void cm_ids_free(struct list *doomed);
void cm_ids_after_fork(void);
/* Sets the bit of each id's local port. */
void cm_ids_mark_ports(uint8_t map[CM_PORT_MAP_SIZE]);
int cm_create_id(struct cm_call *call);
int cm_destroy_id(struct cm_call *call);
int cm_migrate_id(struct cm_call *call);
int cm_set_option(struct cm_call *call);

/* event.c */

/* Queues an event for the caller to fill in before it releases the lock. NULL if out of memory. */
struct cm_event *cm_event_post(struct cm_id *id, enum cm_event_type type, int status);
void cm_event_discard(struct cm_event *event);
int cm_get_event(struct cm_call *call);
int cm_write_event(struct cm_call *call);

/* address.c */

bool cm_id_has_device(const struct cm_id *id);
/* Finds the device and the GID that go with `id->local`. */
void cm_id_locate(struct cm_id *id);
struct ib_uverbs_ah_attr cm_route_to(const struct cm_id *id, const union address *destination);
enum ibv_mtu cm_path_mtu(const struct cm_id *id);
/* Binds again if options that only binding applies have changed. */
int cm_id_rebind(struct cm_id *id);
/* Posts the outcome, or gives EINPROGRESS if the next hop has not answered and it `may_wait`. */
int cm_id_resolve(struct cm_id *id, union address local, union address peer, bool may_wait);
int cm_bind(struct cm_call *call);
int cm_listen(struct cm_call *call);
int cm_resolve_address(struct cm_call *call);
int cm_resolve_route(struct cm_call *call);
int cm_query_route(struct cm_call *call);

/* seeking.c */

/* Goes on resolving until the timeout. */
int cm_seek(struct cm_id *id, const union address *local, const union address *peer,
	    uint32_t timeout_ms);
void cm_seeking_after_fork(void);

/* connect.c */

int cm_connect(struct cm_call *call);
int cm_accept(struct cm_call *call);
int cm_reject(struct cm_call *call);
int cm_disconnect(struct cm_call *call);
int cm_notify(struct cm_call *call);

/* report.c */

/* Turns libroi's events into rdma_cm's. It takes the lock. */
void cm_report(const roi_event *event);

/* qp_attr.c */

int cm_init_qp_attr(struct cm_call *call);

/* multicast.c */

int cm_join(struct cm_call *call);
int cm_leave(struct cm_call *call);
void cm_groups_drop(struct cm_id *id);
void cm_groups_after_fork(void);

/* timewait.c */

/* Reports CM_TIMEWAIT_EXIT a little later. */
void cm_timewait_enter(struct cm_id *id);
void cm_timewait_after_fork(void);
/* Releases the lock meanwhile. */
void cm_sleep_until(uint64_t deadline);
