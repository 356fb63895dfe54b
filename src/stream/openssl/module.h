/* What the parts of the TLS module share.
 *
 * OpenSSL is linked in and hidden, so its state and error queue are this module's alone. The queue is
 * empty between calls. */
#pragma once

#include "stream/tls_module.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

struct tls_credentials {
	SSL_CTX *context;
	const char *names, *addresses; /* as in struct tls_settings */
};

struct tls_session {
	SSL *ssl;
	const struct tls_credentials *credentials;
	struct tls_carrier *carrier;
	uint32_t records; /* sealed under the present key */
};

struct tls_credentials *credentials_load(const struct tls_settings *settings, char *why, size_t room);

bool certificate_has_address(X509 *certificate, const union address *address);

/* In place of OpenSSL's own verification, which it includes. */
int peer_verify(X509_STORE_CTX *store, void *unused);

/* Gives the carrier the cause of a failed call, and empties the error queue. */
void peer_explain_failure(struct tls_session *session);
