/* The link over a mapping that two ends share. */
#pragma once

#include "link/link.h"

struct shm_peer {
	int socket;
	pid_t pid;
};

/* On success the link owns `room`, which has been filled (room.h), and the peer's socket. */
roi_status shm_link_open(void *room, const struct shm_peer *peer, bool initiator, struct link **link);
