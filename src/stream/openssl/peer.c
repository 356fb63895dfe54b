/* Judging a peer's certificate, and the words for each refusal. */
#include "stream/openssl/module.h"

#include <arpa/inet.h>
#include <errno.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <string.h>

static PRINTF_LIKE(3) void explain(struct tls_carrier *carrier, int error, const char *format, ...)
{
	va_list arguments;

	if (carrier->error)
		return;
	carrier->error = error;
	va_start(arguments, format);
	vsnprintf(carrier->reason, sizeof carrier->reason, format, arguments);
	va_end(arguments);
}

/* False unless it is printable ASCII that fits, so an identity is never cut and is safe to show. A
 * wildcard names no one host. */
static bool copy_name(char identity[CAUSE_SIZE], const char *name, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (name[i] <= ' ' || name[i] > '~' || name[i] == '*')
			return false;
	if (!length || length >= CAUSE_SIZE)
		return false;
	memcpy(identity, name, length);
	identity[length] = '\0';
	return true;
}

static bool write_name(char identity[CAUSE_SIZE], const GENERAL_NAME *name)
{
	const ASN1_STRING *value = GENERAL_NAME_get0_value(name, NULL);
	const unsigned char *bytes = ASN1_STRING_get0_data(value);
	size_t length = (size_t)ASN1_STRING_length(value);

	if (name->type == GEN_DNS)
		return copy_name(identity, (const char *)bytes, length);
	return (length == sizeof(struct in_addr) || length == sizeof(struct in6_addr)) &&
	       inet_ntop(length == sizeof(struct in_addr) ? AF_INET : AF_INET6, bytes, identity,
			 CAUSE_SIZE);
}

static bool write_first(char identity[CAUSE_SIZE], const GENERAL_NAMES *names, int type)
{
	for (int i = 0; i < sk_GENERAL_NAME_num(names); i++) {
		const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);

		if (name->type == type && write_name(identity, name))
			return true;
	}
	return false;
}

bool certificate_has_address(X509 *certificate, const union address *address)
{
	bool is_v4 = address->any.sa_family == AF_INET;
	const void *bytes = is_v4 ? (const void *)&address->v4.sin_addr : &address->v6.sin6_addr;
	size_t length = is_v4 ? sizeof address->v4.sin_addr : sizeof address->v6.sin6_addr;

	return X509_check_ip(certificate, bytes, length, 0) == 1;
}

static bool shares_an_address(X509 *certificate, const GENERAL_NAMES *names)
{
	for (int i = 0; i < sk_GENERAL_NAME_num(names); i++) {
		const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);

		if (name->type == GEN_IPADD &&
		    X509_check_ip(certificate, ASN1_STRING_get0_data(name->d.iPAddress),
				  (size_t)ASN1_STRING_length(name->d.iPAddress), 0) == 1)
			return true;
	}
	return false;
}

/* Within a host the peer may come from any local address, such as loopback's. */
static bool fits_address(const struct tls_session *session, X509 *certificate,
			 const GENERAL_NAMES *names)
{
	return certificate_has_address(certificate, session->carrier->peer) ||
	       (session->carrier->within_host &&
		shares_an_address(SSL_get_certificate(session->ssl), names));
}

/* Not X509_check_host(), which lets a leading dot match a wildcard, and then looks no further. */
static bool is_listed(const char *list, const char *name)
{
	size_t name_length = strlen(name);

	for (size_t length; *list; list += length + (list[length] == ',')) {
		length = strcspn(list, ",");
		if ((*list == '.' ? length > 1 && name_length > length : name_length == length) &&
		    OPENSSL_strncasecmp(name + name_length - length, list, length) == 0)
			return true;
	}
	return false;
}

static bool find_listed(const char *list, const GENERAL_NAMES *names, int type,
			char identity[CAUSE_SIZE])
{
	char text[CAUSE_SIZE];

	for (int i = 0; i < sk_GENERAL_NAME_num(names); i++) {
		const GENERAL_NAME *name = sk_GENERAL_NAME_value(names, i);

		if (name->type == type && write_name(text, name) && is_listed(list, text))
			return write_name(identity, name);
	}
	return false;
}

static bool fits_names(const struct tls_credentials *wanted, const GENERAL_NAMES *names,
		       char identity[CAUSE_SIZE])
{
	return find_listed(wanted->names, names, GEN_DNS, identity) ||
	       find_listed(wanted->addresses, names, GEN_IPADD, identity);
}

/* The identity does not depend on the address, so that it is the same on every path. */
static bool identify(struct tls_session *session, X509 *certificate)
{
	struct tls_carrier *carrier = session->carrier;
	const struct tls_credentials *wanted = session->credentials;
	bool has_list = *wanted->names || *wanted->addresses;
	GENERAL_NAMES *names = X509_get_ext_d2i(certificate, NID_subject_alt_name, NULL, NULL);
	bool is_named = write_first(carrier->identity, names, GEN_DNS) ||
			write_first(carrier->identity, names, GEN_IPADD);
	bool fits = is_named && (has_list ? fits_names(wanted, names, carrier->identity)
					  : fits_address(session, certificate, names));

	GENERAL_NAMES_free(names);
	if (!is_named)
		explain(carrier, EACCES, "the peer's certificate names no host in subjectAltName");
	else if (!fits)
		explain(carrier, EACCES, "the peer's certificate is another host's (%.80s): %s",
			carrier->identity,
			has_list ? "it has no name in tls-names" : "it lacks the peer's address");
	return fits;
}

/* Returns the error whose alert tells the peer the same cause. */
static int explain_chain(struct tls_carrier *carrier, const X509_STORE_CTX *store)
{
	int error = X509_STORE_CTX_get_error(store);
	const char *whose = X509_STORE_CTX_get_error_depth(store) ? "a certificate above the peer's"
								  : "the peer's certificate";

	switch (error) {
	case X509_V_ERR_CERT_HAS_EXPIRED:
		explain(carrier, EACCES, "%s has expired", whose);
		return error;
	case X509_V_ERR_CERT_NOT_YET_VALID:
		explain(carrier, EACCES, "%s is not yet valid", whose);
		return X509_V_ERR_CERT_HAS_EXPIRED;
	case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT:
	case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
	case X509_V_ERR_UNABLE_TO_VERIFY_LEAF_SIGNATURE:
	case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
	case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
	case X509_V_ERR_CERT_SIGNATURE_FAILURE:
		explain(carrier, EACCES, "the peer's certificate is another authority's, not tls-ca's");
		return X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT;
	default:
		explain(carrier, EACCES, "%s is unfit: %s", whose,
			X509_verify_cert_error_string(error));
		return X509_V_ERR_INVALID_PURPOSE;
	}
}

int peer_verify(X509_STORE_CTX *store, void *unused)
{
	SSL *ssl = X509_STORE_CTX_get_ex_data(store, SSL_get_ex_data_X509_STORE_CTX_idx());
	struct tls_session *session = SSL_get_app_data(ssl);

	(void)unused;
	if (X509_verify_cert(store) != 1)
		X509_STORE_CTX_set_error(store, explain_chain(session->carrier, store));
	else if (!identify(session, X509_STORE_CTX_get0_cert(store)))
		X509_STORE_CTX_set_error(store, X509_V_ERR_HOSTNAME_MISMATCH);
	else
		return 1;
	return 0;
}

#define ALERT(name) (SSL_AD_REASON_OFFSET + SSL_AD_##name)
#define REFUSED "the peer refused this end's certificate as "
#define ALTERED " failed its integrity check: it was changed on the way"

static const struct {
	int reason, error;
	const char *text;
} causes[] = {
	{SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE, EACCES, "the peer has no certificate"},
	{SSL_R_UNSUPPORTED_PROTOCOL, EACCES, "the peer does not speak TLS 1.3"},
	{SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC, EBADMSG, "a TLS record from the peer" ALTERED},
	{ALERT(BAD_RECORD_MAC), EBADMSG, "a TLS record to the peer" ALTERED},
	{ALERT(PROTOCOL_VERSION), EACCES, "the peer does not speak TLS 1.3"},
	{ALERT(CERTIFICATE_REQUIRED), EACCES, "the peer got no certificate from this end"},
	{ALERT(CERTIFICATE_EXPIRED), EACCES, REFUSED "expired, or not yet valid"},
	{ALERT(UNKNOWN_CA), EACCES, REFUSED "another authority's"},
	{ALERT(BAD_CERTIFICATE), EACCES, REFUSED "another host's"},
	{ALERT(UNSUPPORTED_CERTIFICATE), EACCES, REFUSED "unfit for this use"},
};

void peer_explain_failure(struct tls_session *session)
{
	const char *first = ERR_reason_error_string(ERR_peek_error());

	for (unsigned long error; (error = ERR_get_error());)
		for (size_t i = 0; i < COUNT_OF(causes); i++)
			if (ERR_GET_LIB(error) == ERR_LIB_SSL &&
			    ERR_GET_REASON(error) == causes[i].reason)
				explain(session->carrier, causes[i].error, "%s", causes[i].text);
	if (first)
		explain(session->carrier, *session->carrier->identity ? EBADMSG : EACCES,
			"TLS failed: %s", first);
	else
		explain(session->carrier, ENOMEM, "TLS ran out of buffer space");
}
