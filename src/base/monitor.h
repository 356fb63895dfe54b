/* What a process tells `roi top`, and whoever reads a device's counters.
 *
 * It listens on an abstract SOCK_SEQPACKET socket, named MONITOR_PREFIX and a random number. To a
 * caller of its own user it sends a summary. If the caller then shuts down its sending, pages follow,
 * up to one that is not full, and then pages of lanes in the same way. It reads nothing. Both ends are
 * on one host, so these are plain structures; change MONITOR_VERSION with them. */
#pragma once

#include "base/nics.h"
#include "base/totals.h"

#include <limits.h>
#include <roi/qp.h>
#include <stdbool.h>
#include <sys/types.h>

#define MONITOR_PREFIX "roi-top-"

enum { MONITOR_VERSION = 3, MONITOR_PAGE_QPS = 32, MONITOR_PAGE_LANES = 128, MONITOR_NAME_SIZE = 64 };

enum resource {
	RESOURCE_PD,
	RESOURCE_CQ,
	RESOURCE_QP,
	RESOURCE_CONNECTION,
	RESOURCE_MR,
	RESOURCE_SRQ,
	RESOURCES
};

struct monitor_device {
	char name[ROI_NAME_SIZE];
	struct totals totals; /* less what the process has reported already */
	uint32_t resources[RESOURCES];
};

/* Fills in `resources` for the device of that `name`. */
typedef void resource_counter(struct monitor_device *device);

struct monitor_summary {
	uint32_t version;
	uint32_t count;
	char host[HOST_NAME_MAX + 1];
	struct monitor_device devices[MAX_NICS];
};

struct monitor_qp {
	uint32_t device; /* its place in the summary */
	uint32_t send_psn, receive_psn;
	uint32_t number;
	uint32_t peer_number; /* 0 if unknown */
	roi_qp_type type;
	uint32_t progress;    /* changes when what it waits for has moved */
	uint32_t unsignalled; /* finished requests, if they alone fill the send queue */
	uint32_t shares_receives, shared_receives; /* whether it does, and how many are posted there */
	uint32_t completions; /* that wait in its completion queues, which others may share */
	roi_qp_report report; /* with no link, `peer` and `cause` tell of the one that it wants */
};

struct monitor_page {
	uint32_t version;
	uint32_t count;
	struct monitor_qp qps[MONITOR_PAGE_QPS]; /* by rising number; only `count` are sent */
};

static inline size_t monitor_page_size(uint32_t count)
{
	return offsetof(struct monitor_page, qps) + count * sizeof(struct monitor_qp);
}

enum monitor_lane_state {
	MONITOR_JOINING,
	MONITOR_UP,
	MONITOR_LOST,
	MONITOR_ENDED,
	MONITOR_LANE_STATES
};

struct monitor_lane {
	uint32_t starts_trunk; /* or else it is of the same as the one before */
	uint32_t in_memory;
	uint32_t state; /* enum monitor_lane_state */
	uint32_t channels;
	char local[MONITOR_NAME_SIZE], peer[MONITOR_NAME_SIZE]; /* its trunk's hosts */
};

struct monitor_lanes {
	uint32_t version;
	uint32_t count;
	struct monitor_lane lanes[MONITOR_PAGE_LANES];
};

bool monitor_peer_is_own_user(int fd);
pid_t monitor_peer(int fd);

/* The rest is for callers. */

struct monitor_listener {
	char inode[32]; /* as the link in /proc/PID/fd reads */
	char name[MONITOR_NAME_SIZE];
};

/* Visits the listeners in `table`, which is some process's net/unix in /proc. */
void monitor_each_listener(const char *table,
			   void (*visit)(const struct monitor_listener *listener, void *context),
			   void *context);

/* Connects a new socket. Returns 0 or an errno, which is EACCES for another user's listener. */
int monitor_call(int fd, const struct monitor_listener *listener);

void monitor_ask_for_pages(int fd);

enum process_state { PROCESS_GONE, PROCESS_STOPPED, PROCESS_RUNNING };

/* Whether a process can answer at all, and its name unless it is gone. */
enum process_state monitor_look_at(pid_t pid, char name[MONITOR_NAME_SIZE]);

/* Each takes the next message and checks it, without waiting. Returns 0 or an errno: EAGAIN if it has
 * not come, ECONNRESET if it never will, and EPROTO for another version's. */
int monitor_take_summary(int fd, struct monitor_summary *summary);
int monitor_take_page(int fd, struct monitor_page *page);
int monitor_take_lanes(int fd, struct monitor_lanes *page);
