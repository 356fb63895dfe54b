/* The limit under TLS: OpenSSL alone on a socket, with roi's cipher and large buffers.
 *
 *   bare_tls PEM SIZE ROUNDS            the server; PEM holds a certificate and its key
 *   bare_tls PEM SIZE ROUNDS ADDRESS    the client, which prints messages a second */
#include "bare.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>

enum { READ_AHEAD = 128 * 1024, WRITE_BEHIND = 256 * 1024 };

static int open_socket(const char *address)
{
	struct sockaddr_in at = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;

	setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
	setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
	/* As roi has within a host. */
	setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
	if (address && inet_pton(AF_INET, address, &at.sin_addr) != 1)
		errx(EXIT_FAILURE, "%s is not an IPv4 address", address);
	if (address ? connect(fd, (void *)&at, sizeof(at))
		    : bind(fd, (void *)&at, sizeof(at)) || listen(fd, 1))
		err(EXIT_FAILURE, "port %d", PORT);
	return address ? fd : accept(fd, NULL, NULL);
}

static SSL *open_tls(const char *pem, const char *address)
{
	SSL_CTX *context = SSL_CTX_new(TLS_method());

	if (!context || !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
	    !SSL_CTX_use_certificate_chain_file(context, pem) ||
	    !SSL_CTX_use_PrivateKey_file(context, pem, SSL_FILETYPE_PEM))
		errx(EXIT_FAILURE, "cannot use %s", pem);
	SSL_CTX_set_read_ahead(context, 1);
	SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD);

	SSL *ssl = SSL_new(context);

	if (!ssl || !SSL_set_fd(ssl, open_socket(address)) ||
	    (address ? SSL_connect : SSL_accept)(ssl) != 1)
		errx(EXIT_FAILURE, "the handshake failed");

	/* Otherwise each record of 16 KiB is a system call. */
	BIO *buffer = BIO_new(BIO_f_buffer()), *socket = SSL_get_wbio(ssl);

	if (!buffer || !BIO_set_write_buffer_size(buffer, WRITE_BEHIND) || !BIO_up_ref(socket))
		errx(EXIT_FAILURE, "out of memory");
	SSL_set0_wbio(ssl, BIO_push(buffer, socket));
	return ssl;
}

static void move(SSL *ssl, bool sends, char *bytes, size_t length)
{
	for (size_t done = 0, part; done < length; done += part)
		if (!(sends ? SSL_write_ex(ssl, bytes + done, length - done, &part)
			    : SSL_read_ex(ssl, bytes + done, length - done, &part)))
			errx(EXIT_FAILURE, "the other end has gone");
	if (sends && BIO_flush(SSL_get_wbio(ssl)) != 1)
		errx(EXIT_FAILURE, "the other end has gone");
}

int main(int count, char **arguments)
{
	struct run run = start_run(count - 2, arguments + 2, "bare_tls PEM");
	SSL *ssl = open_tls(arguments[1], run.address);
	double start = now();

	for (size_t round = 0; round < run.rounds; round++)
		move(ssl, run.address, run.buffer, run.size);
	move(ssl, !run.address, run.buffer, 1);
	report_rate(&run, start);
	SSL_free(ssl);
	free(run.buffer);
	return EXIT_SUCCESS;
}
