/* Moving a connection into shared memory, between processes of one user in one network namespace.
 *
 * The initiator's hello carries an invitation. A responder that can take it up does so before it sends
 * its own hello, which says whether it did; the initiator then completes or abandons the invitation.
 * No call blocks. On failure, error_message() gives the reason.
 *
 * The links made here are ready: `ops`, `fd`, `events`, `extended`, `in_memory`, `max_payload` and
 * `max_copied` are set. The caller copies in the owner, addresses, offer, depths and MSNs. */
#pragma once

#include "link/link.h"

enum { SHM_OPTION_SIZE = 32 };

struct shm_invitation;

/* The initiator's first step. `option` is opaque, and goes into its hello. */
roi_status shm_invite(roi_zone zone, uint8_t option[SHM_OPTION_SIZE],
		      struct shm_invitation **invitation);

/* The responder's step. `option` is untrusted. After a failure both ends can stay on their stream. */
roi_status shm_take_up(roi_zone zone, const uint8_t *option, size_t length, struct link **link);

/* The responder's hello says that it took the invitation up, and so has left the stream: a failure
 * here fails the connection. Frees the invitation either way. */
roi_status shm_complete(struct shm_invitation *invitation, struct link **link);

/* Frees an invitation that was not taken up. NULL is ignored. */
void shm_abandon(struct shm_invitation *invitation);
