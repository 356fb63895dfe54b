/* Mutual TLS 1.3, as a stream on another. */
#pragma once

#include "stream/stream.h"
#include "stream/tls_module.h"

/* If the settings ask for TLS, loads the module and reads the files, once for the process. It fails
 * with ROI_BAD_SETTING and a message, the same on every call. */
roi_status tls_start(void);

/* Warns if peers are likely to refuse this end's certificate. Only a process that will use it calls. */
void tls_warn_of_doubts(void);

/* Whether a peer that goes by addresses would accept this end at one. True without TLS. */
bool tls_covers(const union address *address);

/* After tls_start() has succeeded with TLS set. */
extern const struct tls_module *tls_module;
extern struct tls_credentials *tls_credentials;

/* Takes over `lower`, which need not be open. NULL if out of memory, and then that is closed. */
struct stream *tls_wrap(struct stream *lower, bool dials);

/* Whether a peer's first bytes are those of a handshake record or an alert. */
bool tls_is_spoken(const uint8_t *bytes, size_t length);
