/* What the TLS stream (tls.c) and the module that holds OpenSSL (openssl/) know of each other. The
 * module turns bytes into records and back, and does no I/O but to read its files. */
#pragma once

#include "base/address.h"
#include "base/error.h"

#include <sys/types.h>

enum { TLS_MAX_PLAIN = 16384, TLS_RECORD_OVERHEAD = 22 };

/* What calls return in place of 0 or a count. */
enum { TLS_STARVED = -1, TLS_FAILED = -2 };

struct tls_settings {
	const char *ca, *cert, *key;
	/* With commas between. Addresses are as inet_ntop() writes them. Both empty if none is given.
	 */
	const char *names, *addresses;
};

/* The stream's side of a session. */
struct tls_carrier {
	/* Gives up to `room` bytes that have arrived, or none for now. */
	size_t (*get)(struct tls_carrier *carrier, void *bytes, size_t room);
	/* Takes all the bytes, or fails for good. */
	bool (*put)(struct tls_carrier *carrier, const void *bytes, size_t length);

	bool dials, within_host;
	const union address *peer;

	/* From the module: the peer's name after the handshake, or the cause after TLS_FAILED. */
	char identity[CAUSE_SIZE], reason[CAUSE_SIZE];
	int error; /* EACCES for a refusal by either end, else EBADMSG or ENOMEM */
};

struct tls_credentials;
struct tls_session;

struct tls_module {
	const char *version; /* ROI_VERSION */

	/* They last as long as the process, as `settings` must. NULL after writing the reason;
	 * otherwise `why` is empty, or says why peers are likely to refuse them. */
	struct tls_credentials *(*load)(const struct tls_settings *settings, char *why, size_t room);
	/* Whether this end's certificate holds the address. */
	bool (*holds_address)(struct tls_credentials *credentials, const union address *address);

	/* NULL if out of memory. */
	struct tls_session *(*create)(struct tls_credentials *credentials, struct tls_carrier *carrier);
	void (*destroy)(struct tls_session *session);

	/* 0 once the peer is proven. The dialling end hears of its own refusal only from `unseal`. */
	int (*handshake)(struct tls_session *session);
	/* Makes one record of 1 to TLS_MAX_PLAIN bytes. */
	int (*seal)(struct tls_session *session, const void *bytes, size_t length);
	/* Gives proven bytes from one record, or 0 if the peer has ended its direction. */
	ssize_t (*unseal)(struct tls_session *session, void *bytes, size_t room);
	/* Whether `unseal` has given only a part of a record. */
	bool (*has_input)(struct tls_session *session);
	/* Ends this direction. */
	int (*shut)(struct tls_session *session);
};

#define TLS_MODULE_SYMBOL "roi_tls_module"
