/* What a process tells `roi top`.
 *
 * It listens on an abstract SOCK_SEQPACKET socket, named MONITOR_PREFIX and a random number. To a
 * caller of its own user it sends pages, up to one that is not full, and it reads nothing. Both ends
 * are on one host, so these are plain structures; change MONITOR_VERSION with them. */
#pragma once

#include <roi/qp.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <unistd.h>

#define MONITOR_PREFIX "roi-top-"

enum { MONITOR_VERSION = 1, MONITOR_PAGE_QPS = 32 };

struct monitor_qp {
	uint32_t number;
	uint32_t peer_number; /* 0 if unknown */
	roi_qp_type type;
	uint32_t progress;    /* changes when what it waits for has moved */
	uint32_t unsignalled; /* finished requests, if they alone fill the send queue */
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

static inline bool monitor_peer_is_own_user(int fd)
{
	struct ucred peer;
	socklen_t length = sizeof peer;

	return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) && peer.uid == geteuid();
}
