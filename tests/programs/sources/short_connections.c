/* Makes and ends COUNT rdma_cm connections to itself, one after another. The dialling end hangs up. */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>

#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct rdma_cm_id *expect(struct rdma_event_channel *channel, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	MUST(!rdma_get_cm_event(channel, &event));
	if (event->event != type) {
		fprintf(stderr, "%s, status %d\n", rdma_event_str(event->event), event->status);
		exit(1);
	}
	struct rdma_cm_id *id = event->id;
	MUST(!rdma_ack_cm_event(event));
	return id;
}

static struct rdma_cm_id *connect_to(struct rdma_cm_id *listener, struct rdma_cm_id **accepted)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_conn_param param = {0};
	struct rdma_cm_id *id;

	MUST(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	MUST(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 5000));
	expect(channel, RDMA_CM_EVENT_ADDR_RESOLVED);
	MUST(!rdma_resolve_route(id, 5000));
	expect(channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
	MUST(!rdma_connect(id, &param));
	*accepted = expect(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
	MUST(!rdma_accept(*accepted, &param));
	expect(channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
	MUST(!rdma_establish(id));
	expect(listener->channel, RDMA_CM_EVENT_ESTABLISHED);
	return id;
}

int main(int count, char **arguments)
{
	struct sockaddr_in address = {AF_INET, htons(7471), {htonl(INADDR_LOOPBACK)}, {0}};
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener, *accepted;

	MUST(count == 2 && channel && !rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
	MUST(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 0));
	/* This one stays, and so does its port. */
	connect_to(listener, &accepted);
	for (long left = strtol(arguments[1], NULL, 10); left > 0; left--) {
		struct rdma_cm_id *id = connect_to(listener, &accepted);
		struct rdma_event_channel *own = id->channel;

		MUST(!rdma_destroy_id(id));
		rdma_destroy_event_channel(own);
		expect(channel, RDMA_CM_EVENT_DISCONNECTED);
		MUST(!rdma_destroy_id(accepted));
	}
	return 0;
}
