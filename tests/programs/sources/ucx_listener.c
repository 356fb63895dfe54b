/* Usage: ucx_listener PORT [SERVER]. A client sends a stream through UCX's listener, and gets it back.
 */
#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define MUST(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), exit(1)))

enum { BYTES = 200000 };

static ucp_worker_h worker;
static char sent[BYTES], received[BYTES];

static void progress(void)
{
	if (!ucp_worker_progress(worker))
		usleep(100);
}

static void finish(ucs_status_ptr_t request)
{
	MUST(!UCS_PTR_IS_ERR(request));
	while (request && ucp_request_check_status(request) == UCS_INPROGRESS)
		progress();
	MUST(!request || ucp_request_check_status(request) == UCS_OK);
}

static void send_all(ucp_ep_h ep, const char *bytes)
{
	finish(ucp_stream_send_nbx(ep, bytes, BYTES, &(ucp_request_param_t){0}));
}

static void receive_all(ucp_ep_h ep)
{
	ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
				     .flags = UCP_STREAM_RECV_FLAG_WAITALL};

	finish(ucp_stream_recv_nbx(ep, received, BYTES, &(size_t){0}, &param));
}

static void on_request(ucp_conn_request_h request, void *place)
{
	*(ucp_conn_request_h *)place = request;
}

/* It runs until it is killed. */
static void serve(ucs_sock_addr_t address)
{
	ucp_ep_params_t accepted = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST};
	ucp_listener_params_t params = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
						      UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
					.sockaddr = address,
					.conn_handler = {on_request, &accepted.conn_request}};
	ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
	ucp_listener_h listener;
	ucp_ep_h ep;

	MUST(ucp_listener_create(worker, &params, &listener) == UCS_OK);
	MUST(ucp_listener_query(listener, &attr) == UCS_OK);
	fprintf(stderr, "port %u listens\n", ntohs(((struct sockaddr_in *)&attr.sockaddr)->sin_port));
	while (!accepted.conn_request)
		progress();
	MUST(ucp_ep_create(worker, &accepted, &ep) == UCS_OK);
	receive_all(ep);
	send_all(ep, received);
	for (;;)
		progress();
}

static void call(ucs_sock_addr_t address)
{
	ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
				  .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
				  .sockaddr = address};
	ucp_ep_h ep;

	for (int i = 0; i < BYTES; i++)
		sent[i] = (char)(i % 251);
	MUST(ucp_ep_create(worker, &params, &ep) == UCS_OK);
	send_all(ep, sent);
	receive_all(ep);
	MUST(memcmp(sent, received, BYTES) == 0);
	printf("%d bytes came back\n", BYTES);
}

int main(int argc, char **argv)
{
	ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_STREAM};
	struct sockaddr_in address = {.sin_family = AF_INET};
	ucp_context_h context;

	MUST(argc > 1 && (argc == 2 || inet_pton(AF_INET, argv[2], &address.sin_addr) == 1));
	address.sin_port = htons(strtoul(argv[1], NULL, 10));
	MUST(ucp_init(&params, NULL, &context) == UCS_OK);
	MUST(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
	(argc == 2 ? serve : call)((ucs_sock_addr_t){(struct sockaddr *)&address, sizeof address});
	return 0;
}
