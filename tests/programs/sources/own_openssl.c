/* A program with its own OpenSSL, which it exports and which must never be called on roi's behalf. It
 * changes its directory, and connects to itself. */
#include <rdma/rdma_cma.h>

#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define OF_ANOTHER_VERSION(name)                                 \
	__attribute__((visibility("default"))) void name(void);  \
	void name(void)                                          \
	{                                                        \
		errx(EXIT_FAILURE, "roi called our own " #name); \
	}

OF_ANOTHER_VERSION(OPENSSL_init_ssl)
OF_ANOTHER_VERSION(SSL_CTX_new)
OF_ANOTHER_VERSION(SSL_new)
OF_ANOTHER_VERSION(SSL_read)
OF_ANOTHER_VERSION(CRYPTO_malloc)
OF_ANOTHER_VERSION(ERR_clear_error)
OF_ANOTHER_VERSION(X509_verify_cert)

static struct rdma_cm_id *await(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(channel, &event) || event->event != type)
		errx(EXIT_FAILURE, "no %s came", rdma_event_str(type));

	struct rdma_cm_id *id = event->id;

	rdma_ack_cm_event(event);
	return id;
}

static void connect_to_self(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct sockaddr_in any = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	struct ibv_qp_init_attr attr = {.cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC}, same = attr;
	struct rdma_cm_id *listener, *caller;

	if (!channel || rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) ||
	    rdma_create_id(channel, &caller, NULL, RDMA_PS_TCP) ||
	    rdma_bind_addr(listener, (struct sockaddr *)&any) || rdma_listen(listener, 1) ||
	    rdma_resolve_addr(caller, NULL, rdma_get_local_addr(listener), 1000) ||
	    rdma_resolve_route(await(channel, RDMA_CM_EVENT_ADDR_RESOLVED), 1000) ||
	    rdma_create_qp(await(channel, RDMA_CM_EVENT_ROUTE_RESOLVED), NULL, &attr) ||
	    rdma_connect(caller, NULL))
		err(EXIT_FAILURE, "cannot call");

	struct rdma_cm_id *called = await(channel, RDMA_CM_EVENT_CONNECT_REQUEST);

	if (rdma_create_qp(called, NULL, &same) || rdma_accept(called, NULL))
		err(EXIT_FAILURE, "cannot accept");
	await(channel, RDMA_CM_EVENT_ESTABLISHED);
	await(channel, RDMA_CM_EVENT_ESTABLISHED);
	puts("connected");
}

int main(void)
{
	if (chdir("/"))
		err(EXIT_FAILURE, "chdir");
	connect_to_self();
	return EXIT_SUCCESS;
}
