/* A descriptor that is readable while a queue holds something. It rings for each arrival, even
 * behind another, since an edge-triggered epoll expects that.
 *
 * The queue's lock guards it. The write comes after that lock is released, so that the thread that
 * wakes does not run into it. The program may set or clear O_NONBLOCK on the descriptor. */
#pragma once

#include <roi/status.h>

struct doorbell {
	int fd;
	uint64_t rings; /* not yet read */
};

roi_status doorbell_open(struct doorbell *doorbell);

/* Under the lock. The caller owes a doorbell_ring() once it has released it. */
void doorbell_raise(struct doorbell *doorbell);
void doorbell_ring(const struct doorbell *doorbell);

/* Under the lock, when the queue is empty. */
void doorbell_lower(struct doorbell *doorbell);

/* The deadline of a client's timeout, as in base/clock.h. */
uint64_t deadline_after(int timeout_ms);

/* Without the lock. ROI_TIMEOUT and ROI_INTERRUPTED say that no `awaited` came. After ROI_OK the
 * queue may still be empty. */
roi_status doorbell_wait(const struct doorbell *doorbell, uint64_t deadline, const char *awaited);
