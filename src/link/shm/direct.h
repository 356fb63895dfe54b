/* Writes and Reads that the requester carries out by itself, in the target's memory. */
#pragma once

#include "base/lock.h"
#include "link/link.h"
#include "link/shm/layout.h"

/* It bounds how long a post, or a revocation, can take. */
enum { SHM_MAX_DIRECT = 1024 * 1024 };

enum shm_reach { SHM_REACH_UNTRIED, SHM_REACH_PROVEN, SHM_REACH_REFUSED };

struct shm_direct {
	struct shm_lane *own, *peer;
	int socket;

	/* As the requester. */
	pid_t pid; /* from the kernel; 0 if the peer is outside this pid namespace */
	enum shm_reach reach;
	uint64_t alive_until; /* when to ask again whether that process has exited */

	/* As the target. The peer could alter the shared table, so this says what to revoke. */
	struct lock lock;
	_Atomic uint32_t granted[SHM_GRANTS];
	uint32_t granted_to[SHM_GRANTS]; /* channels */
	uint8_t next_evicted;
	bool may_grant; /* /proc shows what the peer's threads are doing */
};

/* Once `pid` is set, and before any copy. */
void shm_direct_check_peer(struct shm_direct *direct);

/* As in struct link_ops. */
void shm_direct_grant(struct shm_direct *direct, const struct link_grant *grant);
void shm_direct_revoke(struct shm_direct *direct, uint32_t stag);
bool shm_direct_copy(struct shm_direct *direct, uint32_t channel, bool write, uint32_t stag,
		     uint64_t offset, const struct iovec *iov, int count);
