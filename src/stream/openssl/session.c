/* The calls of stream/tls_module.h: TLS sessions, on OpenSSL. */
#include "stream/openssl/module.h"

#include <pthread.h>
#include <stdlib.h>

/* Far inside what RFC 8446 allows one key. */
enum { RECORDS_PER_KEY = 1 << 16 };

/* Held for reading inside OpenSSL, so that a child of fork() finds none of its locks taken. */
static pthread_rwlock_t fork_gate = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static BIO_METHOD *carrier_method;

static void enter(void)
{
	pthread_rwlock_rdlock(&fork_gate);
}

static void leave(void)
{
	pthread_rwlock_unlock(&fork_gate);
}

static void close_gate(void)
{
	pthread_rwlock_wrlock(&fork_gate);
}

static void renew_gate(void)
{
	fork_gate = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
}

static int carrier_read(BIO *bio, char *bytes, size_t room, size_t *got)
{
	struct tls_carrier *carrier = BIO_get_data(bio);

	*got = carrier->get(carrier, bytes, room);
	BIO_clear_retry_flags(bio);
	if (!*got)
		BIO_set_retry_read(bio);
	return *got != 0;
}

static int carrier_write(BIO *bio, const char *bytes, size_t length, size_t *written)
{
	struct tls_carrier *carrier = BIO_get_data(bio);

	BIO_clear_retry_flags(bio);
	*written = carrier->put(carrier, bytes, length) ? length : 0;
	return *written != 0;
}

static long carrier_control(BIO *bio, int command, long number, void *pointer)
{
	(void)bio, (void)number, (void)pointer;
	return command == BIO_CTRL_FLUSH;
}

static void set_up(void)
{
	pthread_atfork(close_gate, leave, renew_gate);
	carrier_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "roi");
	if (!carrier_method)
		return;
	BIO_meth_set_read_ex(carrier_method, carrier_read);
	BIO_meth_set_write_ex(carrier_method, carrier_write);
	BIO_meth_set_ctrl(carrier_method, carrier_control);
}

static struct tls_credentials *load(const struct tls_settings *settings, char *why, size_t room)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, set_up);
	enter();

	struct tls_credentials *credentials = credentials_load(settings, why, room);

	leave();
	return credentials;
}

static bool holds_address(struct tls_credentials *credentials, const union address *address)
{
	enter();

	bool holds = certificate_has_address(SSL_CTX_get0_certificate(credentials->context), address);

	leave();
	return holds;
}

static SSL *make_ssl(struct tls_session *session)
{
	SSL *ssl = SSL_new(session->credentials->context);
	BIO *bio = ssl && carrier_method ? BIO_new(carrier_method) : NULL;

	if (!bio || !SSL_set_app_data(ssl, session)) {
		BIO_free(bio);
		SSL_free(ssl);
		ERR_clear_error();
		return NULL;
	}
	BIO_set_data(bio, session->carrier);
	BIO_set_init(bio, 1);
	SSL_set_bio(ssl, bio, bio);
	(session->carrier->dials ? SSL_set_connect_state : SSL_set_accept_state)(ssl);
	return ssl;
}

static struct tls_session *create(struct tls_credentials *credentials, struct tls_carrier *carrier)
{
	struct tls_session *session = malloc(sizeof *session);

	if (!session)
		return NULL;
	*session = (struct tls_session){.credentials = credentials, .carrier = carrier};
	enter();
	session->ssl = make_ssl(session);
	leave();
	if (session->ssl)
		return session;
	free(session);
	return NULL;
}

static void destroy(struct tls_session *session)
{
	enter();
	SSL_free(session->ssl);
	leave();
	free(session);
}

static COLD int fail_session(struct tls_session *session)
{
	peer_explain_failure(session);
	return TLS_FAILED;
}

/* Of a call that reads, and did not succeed. */
static int outcome(struct tls_session *session, int result)
{
	switch (SSL_get_error(session->ssl, result)) {
	case SSL_ERROR_WANT_READ:
		return TLS_STARVED;
	case SSL_ERROR_ZERO_RETURN:
		return 0;
	default:
		return fail_session(session);
	}
}

/* Seeding the random generator is a cancellation point, and the caller holds locks. */
static int handshake(struct tls_session *session)
{
	int cancel_state;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	enter();

	int result = SSL_do_handshake(session->ssl);

	if (result != 1)
		result = SSL_get_error(session->ssl, result) == SSL_ERROR_WANT_READ
				 ? TLS_STARVED
				 : fail_session(session);
	else
		result = *session->carrier->identity ? 0 : fail_session(session);
	ERR_clear_error();
	leave();
	pthread_setcancelstate(cancel_state, NULL);
	return result;
}

static bool renew_key_if_due(struct tls_session *session)
{
	if (LIKELY(++session->records < RECORDS_PER_KEY))
		return true;
	session->records = 0;
	return SSL_key_update(session->ssl, SSL_KEY_UPDATE_NOT_REQUESTED) == 1;
}

static int seal(struct tls_session *session, const void *bytes, size_t length)
{
	enter();

	bool sealed = renew_key_if_due(session) && SSL_write(session->ssl, bytes, (int)length) > 0;
	int result = sealed ? 0 : fail_session(session);

	leave();
	return result;
}

static ssize_t unseal(struct tls_session *session, void *bytes, size_t room)
{
	enter();

	int result = SSL_read(session->ssl, bytes, (int)MIN(room, (size_t)TLS_MAX_PLAIN));

	if (result <= 0)
		result = outcome(session, result);
	leave();
	return result;
}

static bool has_input(struct tls_session *session)
{
	return SSL_pending(session->ssl) > 0;
}

static int shut(struct tls_session *session)
{
	enter();

	int result = SSL_shutdown(session->ssl) < 0 ? fail_session(session) : 0;

	leave();
	return result;
}

__attribute__((visibility("default"))) const struct tls_module roi_tls_module = {
	.version = ROI_VERSION,
	.load = load,
	.holds_address = holds_address,
	.create = create,
	.destroy = destroy,
	.handshake = handshake,
	.seal = seal,
	.unseal = unseal,
	.has_input = has_input,
	.shut = shut,
};
