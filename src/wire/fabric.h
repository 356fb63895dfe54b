/* The protocol between a process and the fabric manager.
 *
 * A frame is, big-endian: its whole length (4 bytes), kind (1), flags (1), zero (2), id (4), and then
 * the members of the kind's body in order. A text or an array is a count (1) and that many elements.
 * A later release may append to a body or add flags, so bytes left over and unknown flags are skipped.
 * Any other change takes a new version. HELLO gives the client's highest, and WELCOME the one that both
 * will speak; the start of those two and of DONE is the same in every version.
 *
 * The client sends requests, each with an id other than 0, and need not wait between them. The manager
 * answers them in order: with the records that the request names, if any, and then one DONE, all under
 * the request's id. What it pushes has id 0, and never comes between a record and its DONE. A client
 * skips kinds that it does not know; the manager answers them with FABRIC_UNSUPPORTED.
 *
 * All that a client registers, offers, joins or subscribes to ends with its connection. Every update
 * may be repeated, and withdrawing what is not there succeeds.
 *
 * Only the master answers. Any other manager refuses HELLO with FABRIC_NOT_MASTER and closes, and a
 * master that steps down closes every connection. The client then tries its next manager. */
#pragma once

#include <roi/types.h>

enum {
	FABRIC_MAGIC = 0x726f6966, /* "roif" */
	FABRIC_VERSION = 2,
	FABRIC_PORT = 7470, /* where an address names none */
	FABRIC_HEADER_SIZE = 12,
	FABRIC_MAX_FRAME = 2048,

	/* In one message. */
	FABRIC_MAX_GIDS = 32,
	FABRIC_MAX_PKEYS = 64,
	FABRIC_MAX_SERVICE_DATA = 64,
	FABRIC_MAX_CONTROLLER_SERVICES = 16,
	FABRIC_CAUSE_SIZE = 200,

	/* For one node. */
	FABRIC_MAX_SERVICES = 256,
	FABRIC_MAX_JOINS = 256,
	FABRIC_MAX_CONTROLLERS = 16,

	FABRIC_PAGE = 64,	     /* records in one answer */
	FABRIC_FULL_MEMBER = 0x8000, /* in a partition key */
};

enum fabric_kind {
	/* Requests: the body, then the records of the answer. */

	/* `hello`; WELCOME. It comes first, once. */
	FABRIC_HELLO = 1,
	/* Nothing. Any request renews the lease; an idle client sends this every third of it, and gives
	 * up on a manager that has been silent for a whole lease. */
	FABRIC_HEARTBEAT = 2,
	/* `node`; SHARE. Sent again, with the same id, when the node's addresses change. It replaces an
	 * older connection of that id and identity. A client that has not registered may only find and
	 * subscribe. */
	FABRIC_REGISTER = 3,
	/* `topics`, which replace the earlier ones. */
	FABRIC_SUBSCRIBE = 4,
	/* `query.gid` and `query.pkey`; one PATH. FABRIC_NOT_FOUND if no node has the address, and
	 * FABRIC_DENIED if none of those may be reached in that partition. */
	FABRIC_FIND_PATH = 5,

	/* `query`; up to FABRIC_PAGE records, oldest first, with `done.next` if there are more. With
	 * its key empty each lists everything, and otherwise no match is FABRIC_NOT_FOUND. */
	FABRIC_FIND_NODES = 6,	     /* by `gid`; NODE. Its other GIDs are the companions. */
	FABRIC_FIND_SERVICES = 7,    /* by `name`; SERVICE. A node sees those that it may reach. */
	FABRIC_FIND_GROUPS = 8,	     /* by `gid`; GROUP */
	FABRIC_FIND_CONTROLLERS = 9, /* by the node's `gid`; CONTROLLER */

	/* `service`, which replaces this node's of that name and id. Other nodes may offer the name
	   too. */
	FABRIC_OFFER_SERVICE = 10,
	FABRIC_WITHDRAW_SERVICE = 11, /* `service.name` and `service.id` */
	/* `group`; GROUP. The first member creates it, and the last to leave deletes it. A key that is
	 * neither 0 nor the group's is FABRIC_CONFLICT. A group whose Q_Key or traffic class is 0 takes
	 * the first other that is asked for. */
	FABRIC_JOIN = 12,
	FABRIC_LEAVE = 13,		 /* `group.mgid` */
	FABRIC_OFFER_CONTROLLER = 14,	 /* `controller`, which replaces this node's of that GUID */
	FABRIC_WITHDRAW_CONTROLLER = 15, /* `controller.guid` */

	/* From the manager; the body has the kind's name. */
	FABRIC_DONE = 64,
	FABRIC_WELCOME = 65,
	FABRIC_SHARE = 66, /* also pushed, whenever it changes */
	FABRIC_PATH = 67,
	FABRIC_NODE = 68,
	FABRIC_SERVICE = 69,
	FABRIC_GROUP = 70,
	FABRIC_CONTROLLER = 71,
	FABRIC_NOTICE = 72, /* pushed */
};

enum fabric_flags {
	/* On REGISTER and JOIN: an earlier master knew this, so in the grace period it is no news. */
	FABRIC_REPLAY = 1 << 0,
};

enum fabric_result {
	FABRIC_OK = 0,
	FABRIC_NOT_FOUND = 1,
	/* Stands for FABRIC_NOT_FOUND in a new master's grace period, while nodes reregister. Ask
	   again. */
	FABRIC_NOT_YET = 2,
	FABRIC_DENIED = 3,
	FABRIC_CONFLICT = 4,
	FABRIC_LIMIT = 5,
	FABRIC_INVALID = 6,
	FABRIC_UNSUPPORTED = 7, /* the kind, or the version */
	FABRIC_NOT_MASTER = 8,
};

/* Texts hold no zero byte and are terminated here, but may hold anything else. */

struct fabric_hello {
	uint32_t magic;
	uint16_t version; /* the client's highest */
};

struct fabric_welcome {
	uint16_t version;
	uint64_t master;   /* never 0, and new after each restart or takeover */
	uint32_t lease_ms; /* a client that is silent for this long is dropped */
	uint32_t grace_ms; /* what is left of it; spread reregistration over a small part */
};

/* With id 0, it says why the manager is about to close the connection. */
struct fabric_done {
	uint8_t result;
	uint64_t next; /* for `query.after`, or 0 at the end */
	char cause[FABRIC_CAUSE_SIZE];
};

/* A node is one process. Several may have the same addresses. */
struct fabric_node {
	uint64_t id; /* random, not 0, and kept for the process's life */
	uint64_t guid;
	uint32_t pid;
	char host[ROI_NAME_SIZE];
	char program[ROI_NAME_SIZE];
	char identity[ROI_NAME_SIZE]; /* the manager fills it in from TLS */
	/* The policy is matched against all of them, so leave out loopback and link-local addresses
	 * where there are others. */
	uint8_t gid_count;
	roi_gid gids[FABRIC_MAX_GIDS];
	/* Only in NODE: those of its share. */
	uint8_t pkey_count;
	uint16_t pkeys[FABRIC_MAX_PKEYS];
};

/* What one address alone would be given. Bit N of a mask is for the share's Nth key. */
struct fabric_membership {
	roi_gid gid;
	uint64_t member, full;
};

/* A node's share of the policy. */
struct fabric_share {
	uint8_t dscp;	     /* for traffic to the manager */
	uint32_t timeout_ms; /* the default deadline of queries */
	bool manager_barred;
	bool reregister;
	uint8_t pkey_count;		  /* may be 0 */
	uint16_t pkeys[FABRIC_MAX_PKEYS]; /* the default partition's comes first, if it is a member */
	/* The node's addresses. The body ends before these if each has all of the node's keys. */
	uint8_t address_count;
	struct fabric_membership addresses[FABRIC_MAX_GIDS];
};

/* A port's partitions are those of its addresses, which `owns` picks out. One with none that the share
 * lists gets what all of them have. Fills in the keys of `narrow`. */
void fabric_share_narrow(struct fabric_share *narrow, const struct fabric_share *share,
			 bool (*owns)(const void *port, const roi_gid *gid), const void *port);
void fabric_share_of_address(struct fabric_share *narrow, const struct fabric_share *share,
			     const roi_gid *gid);

struct fabric_query {
	roi_gid gid;
	uint16_t pkey; /* its low 15 bits; 0 is the first partition that will do */
	uint64_t after;
	char name[ROI_NAME_SIZE];
};

struct fabric_path {
	uint16_t pkey, peer_pkey; /* as in each end's table */
	struct fabric_node node;
};

struct fabric_service {
	uint64_t node; /* the manager fills it in */
	char name[ROI_NAME_SIZE];
	uint64_t id;
	roi_gid gid; /* one of the node's; all zeros becomes its first */
	uint16_t port;
	uint16_t pkey; /* 0 is any of the node's partitions */
	uint8_t data_length;
	uint8_t data[FABRIC_MAX_SERVICE_DATA];
};

struct fabric_group {
	roi_gid mgid;
	uint32_t qkey;
	uint16_t pkey; /* created with 0, it takes the creator's first */
	uint8_t traffic_class;
	uint32_t members; /* nodes; the manager fills it in */
};

struct fabric_controller {
	uint64_t node; /* the manager fills in these two */
	roi_gid gid;
	uint64_t guid;
	uint32_t vendor, device;
	uint16_t io_class, io_subclass, protocol, protocol_version;
	char name[ROI_NAME_SIZE];
	uint8_t service_count;
	struct fabric_controller_service {
		uint64_t id;
		char name[ROI_NAME_SIZE];
	} services[FABRIC_MAX_CONTROLLER_SERVICES];
};

enum fabric_topic {
	FABRIC_NODE_CAME = 1 << 0,
	FABRIC_NODE_WENT = 1 << 1,
	FABRIC_GROUP_CREATED = 1 << 2,
	FABRIC_GROUP_DELETED = 1 << 3,
};

struct fabric_notice {
	uint32_t topic;
	uint64_t node; /* or the member that caused it */
	roi_gid gid;   /* the node's first, or the group's */
};

struct fabric_message {
	uint8_t kind, flags;
	uint32_t id;
	union {
		struct fabric_controller controller; /* the largest, so that {0} clears all */
		struct fabric_hello hello;
		struct fabric_welcome welcome;
		struct fabric_done done;
		struct fabric_node node;
		struct fabric_share share;
		struct fabric_query query;
		struct fabric_path path;
		struct fabric_service service;
		struct fabric_group group;
		struct fabric_notice notice;
		uint32_t topics;
	};
};

/* Returns the length written, at most FABRIC_MAX_FRAME. Counts and texts are cut to their limits. */
size_t fabric_encode(uint8_t *bytes, const struct fabric_message *message);

/* Decodes the frame at the start of `bytes`. Returns its length, 0 if it is not all there yet, or -1 if
 * it is malformed. An unknown kind has no body. */
int fabric_decode(const uint8_t *bytes, size_t length, struct fabric_message *message);
