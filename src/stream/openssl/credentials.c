/* Reading the certificate, key and trusted authorities from their files. */
#include "stream/openssl/module.h"

#include <stdio.h>
#include <string.h>

enum { MAX_CHAIN_BYTES = 32 * 1024, MAX_INTERMEDIATES = 8 };

#define CIPHERS "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"

struct complaint {
	char *text;
	size_t room;
};

/* The default would prompt on the program's terminal. */
static int refuse_passphrase(char *passphrase, int room, int writing, void *asked)
{
	(void)passphrase, (void)room, (void)writing;
	if (asked)
		*(bool *)asked = true;
	return -1;
}

static bool refuse(struct complaint why, const char *setting, const char *path, const char *fault)
{
	snprintf(why.text, why.room, "cannot use %s %.256s: %s", setting, path, fault);
	return false;
}

/* Blames the system if it had a part, then weak keys, and otherwise the contents. */
static bool refuse_file(struct complaint why, const char *setting, const char *path, const char *fault)
{
	for (unsigned long error; (error = ERR_get_error());) {
		int reason = ERR_GET_REASON(error);

		if (ERR_SYSTEM_ERROR(error))
			return refuse(why, setting, path, strerror(reason));
		if (ERR_GET_LIB(error) == ERR_LIB_SSL &&
		    (reason == SSL_R_EE_KEY_TOO_SMALL || reason == SSL_R_CA_KEY_TOO_SMALL ||
		     reason == SSL_R_CA_MD_TOO_WEAK))
			fault = "a key or signature in it is too weak";
	}
	return refuse(why, setting, path, fault);
}

static bool load_key(SSL_CTX *context, const struct tls_settings *files, struct complaint why)
{
	bool is_locked = false;
	BIO *file = BIO_new_file(files->key, "re");
	EVP_PKEY *key =
		file ? PEM_read_bio_PrivateKey(file, NULL, refuse_passphrase, &is_locked) : NULL;
	bool matches = key && X509_check_private_key(SSL_CTX_get0_certificate(context), key) == 1 &&
		       SSL_CTX_use_PrivateKey(context, key) == 1;

	if (!key)
		refuse_file(why, "tls-key", files->key,
			    is_locked ? "it needs a passphrase" : "it holds no private key in PEM");
	else if (!matches)
		snprintf(why.text, why.room, "tls-key %.200s is not the key of tls-cert %.200s",
			 files->key, files->cert);
	EVP_PKEY_free(key);
	BIO_free(file);
	return matches;
}

/* It is only a doubt: the peers may have another tls-ca, or another clock. */
static void judge_own_certificate(SSL_CTX *context, const char *path, struct complaint why)
{
	X509_STORE_CTX *check = X509_STORE_CTX_new();
	STACK_OF(X509) *chain = NULL;

	*why.text = '\0';
	SSL_CTX_get0_chain_certs(context, &chain);
	if (check &&
	    X509_STORE_CTX_init(check, SSL_CTX_get_cert_store(context),
				SSL_CTX_get0_certificate(context), chain) == 1 &&
	    X509_verify_cert(check) != 1)
		snprintf(why.text, why.room, "peers with this tls-ca will refuse tls-cert %.256s: %s",
			 path, X509_verify_cert_error_string(X509_STORE_CTX_get_error(check)));
	X509_STORE_CTX_free(check);
}

static bool load_files(SSL_CTX *context, const struct tls_settings *files, struct complaint why)
{
	if (SSL_CTX_load_verify_file(context, files->ca) != 1)
		return refuse_file(why, "tls-ca", files->ca, "it holds no certificate in PEM");
	if (SSL_CTX_use_certificate_chain_file(context, files->cert) != 1)
		return refuse_file(why, "tls-cert", files->cert, "it holds no certificate in PEM");
	judge_own_certificate(context, files->cert, why);
	return load_key(context, files, why);
}

/* Every connection proves both certificates afresh: there are no tickets, and so no early data. */
static SSL_CTX *make_context(void)
{
	SSL_CTX *context = SSL_CTX_new(TLS_method());

	if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
	    !SSL_CTX_set_ciphersuites(context, CIPHERS)) {
		SSL_CTX_free(context);
		return NULL;
	}
	SSL_CTX_set_security_level(context, 2);
	SSL_CTX_set_num_tickets(context, 0);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	SSL_CTX_clear_options(context, SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
	SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
	SSL_CTX_set_max_cert_list(context, MAX_CHAIN_BYTES);
	/* Whatever tls-ca holds ends a chain, so that an intermediate can be trusted without its root.
	 */
	X509_STORE_set_flags(SSL_CTX_get_cert_store(context), X509_V_FLAG_PARTIAL_CHAIN);
	SSL_CTX_set_verify_depth(context, MAX_INTERMEDIATES);
	SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
	SSL_CTX_set_cert_verify_callback(context, peer_verify, NULL);
	SSL_CTX_set_default_passwd_cb(context, refuse_passphrase);
	return context;
}

struct tls_credentials *credentials_load(const struct tls_settings *settings, char *why, size_t room)
{
	/* Our threads run on while the process exits, and the program's configuration is not ours. */
	uint64_t options = OPENSSL_INIT_NO_ATEXIT | OPENSSL_INIT_NO_LOAD_CONFIG;
	SSL_CTX *context = OPENSSL_init_ssl(options, NULL) ? make_context() : NULL;
	struct tls_credentials *credentials = malloc(sizeof *credentials);
	bool loaded = false;

	if (context && credentials)
		loaded = load_files(context, settings, (struct complaint){why, room});
	else
		snprintf(why, room, "cannot start OpenSSL");
	ERR_clear_error();
	if (!loaded) {
		SSL_CTX_free(context);
		free(credentials);
		return NULL;
	}
	*credentials = (struct tls_credentials){context, settings->names, settings->addresses};
	return credentials;
}
