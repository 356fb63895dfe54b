#include "support.h"

#include <arpa/inet.h>
#include <poll.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

bool is_sctp(void)
{
	const char *link = getenv("ROI_LINK");

	return link && !strcmp(link, "sctp");
}

bool is_iwarp(void)
{
	const char *profile = getenv("ROI_PROFILE");

	return profile && strcmp(profile, "iwarp") == 0;
}

union ip ip(const char *text, uint16_t port)
{
	union ip address;

	memset(&address, 0, sizeof(address));
	address.any.sa_family = strchr(text, ':') ? AF_INET6 : AF_INET;
	address.v4.sin_port = htons(port);
	void *host = strchr(text, ':') ? (void *)&address.v6.sin6_addr : (void *)&address.v4.sin_addr;
	assert_int_equal(inet_pton(address.any.sa_family, text, host), 1);
	return address;
}

uint16_t port_of(const struct end *end)
{
	return ntohs(rdma_get_src_port(end->id));
}

bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) == 1;
}

static struct event copy_event(const struct rdma_cm_event *event)
{
	struct event copy = {.id = event->id,
			     .listen_id = event->listen_id,
			     .status = event->status,
			     .conn = event->param.conn,
			     .ud = event->param.ud,
			     .private_length = event->param.conn.private_data_len};

	if (copy.private_length)
		memcpy(copy.private_data, event->param.conn.private_data, copy.private_length);
	return copy;
}

struct event expect(const struct end *end, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	if (!is_readable(end->channel->fd, PATIENCE_MS))
		fail_msg("%s did not come", rdma_event_str(type));
	assert_ok(rdma_get_cm_event(end->channel, &event));
	struct event copy = copy_event(event);
	enum rdma_cm_event_type came = event->event;
	assert_ok(rdma_ack_cm_event(event));
	assert_string_equal(rdma_event_str(came), rdma_event_str(type));
	return copy;
}

static void open_channel(struct end *end)
{
	*end = (struct end){.channel = rdma_create_event_channel()};
	assert_non_null(end->channel);
}

void end_open(struct end *end, enum rdma_port_space space)
{
	open_channel(end);
	assert_ok(rdma_create_id(end->channel, &end->id, end, space));
}

/* Binds `fd` to the first free one of every `step` ports. */
static uint16_t bind_first_free(int fd, uint16_t port, uint16_t step)
{
	for (;; port += step) {
		union ip address = ip("0.0.0.0", port);

		if (bind(fd, &address.any, sizeof(address.v4)) == 0)
			return port;
		assert_int_equal(errno, EADDRINUSE);
	}
}

uint16_t quiet_port(void)
{
	enum { FIRST = 20000, RANGE = 100, RANGES = 100 };
	static uint16_t range;

	/* Suites run side by side, so each has a range, whose first port it holds until it exits. */
	if (!range)
		range = bind_first_free(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0),
					FIRST + getpid() % RANGES * RANGE, RANGE);

	int fd = socket(AF_INET, SOCK_STREAM, 0);
	uint16_t port = bind_first_free(fd, range + 1, 1);

	close(fd);
	return port;
}

int open_bound(struct end *end, enum rdma_port_space space, const char *host, uint16_t port,
	       bool reuses)
{
	union ip address = ip(host, port);

	end_open(end, space);
	assert_ok(rdma_set_option(end->id, RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &(int){reuses},
				  sizeof(int)));
	return rdma_bind_addr(end->id, &address.any) ? errno : 0;
}

void listen_at(struct end *end, enum rdma_port_space space, const char *host, uint16_t port)
{
	assert_int_equal(open_bound(end, space, host, port, false), 0);
	assert_ok(rdma_listen(end->id, 0));
}

void end_listen(struct end *end, const char *address)
{
	union ip local = ip(address, 0);

	assert_ok(rdma_bind_addr(end->id, &local.any));
	assert_ok(rdma_listen(end->id, 0));
}

void end_resolve(struct end *end, const char *address, uint16_t port)
{
	union ip peer = ip(address, port);

	assert_ok(rdma_resolve_addr(end->id, NULL, &peer.any, PATIENCE_MS));
	expect(end, RDMA_CM_EVENT_ADDR_RESOLVED);
	assert_ok(rdma_resolve_route(end->id, PATIENCE_MS));
	expect(end, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void end_add_qp(struct end *end)
{
	end->cq = ibv_create_cq(end->id->verbs, 2 * QUEUE_DEPTH, NULL, NULL, 0);
	assert_non_null(end->cq);
	struct ibv_qp_init_attr attr = {.qp_type = end->id->qp_type,
					.send_cq = end->cq,
					.recv_cq = end->cq,
					.cap = {QUEUE_DEPTH, QUEUE_DEPTH, 1, 1, 0},
					.sq_sig_all = 1};
	assert_ok(rdma_create_qp(end->id, NULL, &attr));
	end->mr = ibv_reg_mr(end->id->pd, end->buffer, sizeof(end->buffer),
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE);
	assert_non_null(end->mr);
}

struct event end_take_request(struct end *server, const struct end *listener)
{
	struct event request = expect(listener, RDMA_CM_EVENT_CONNECT_REQUEST);

	open_channel(server);
	server->id = request.id;
	assert_ok(rdma_migrate_id(server->id, server->channel));
	end_add_qp(server);
	return request;
}

void end_close(struct end *end)
{
	if (end->id && end->id->qp)
		rdma_destroy_qp(end->id);
	if (end->mr)
		assert_int_equal(ibv_dereg_mr(end->mr), 0);
	if (end->cq)
		assert_int_equal(ibv_destroy_cq(end->cq), 0);
	if (end->id)
		assert_ok(rdma_destroy_id(end->id));
	if (end->channel)
		rdma_destroy_event_channel(end->channel);
	*end = (struct end){0};
}

void pair_prepare(struct pair *pair, enum rdma_port_space space)
{
	*pair = (struct pair){0};
	end_open(&pair->listener, space);
	end_listen(&pair->listener, "127.0.0.1");
	end_open(&pair->client, space);
	end_resolve(&pair->client, "127.0.0.1", port_of(&pair->listener));
	end_add_qp(&pair->client);
}

void pair_join(struct pair *pair)
{
	assert_ok(rdma_connect(pair->client.id, NULL));
	end_take_request(&pair->server, &pair->listener);
	assert_ok(rdma_accept(pair->server.id, NULL));
	expect(&pair->client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair->server, RDMA_CM_EVENT_ESTABLISHED);
}

void pair_connect(struct pair *pair)
{
	pair_prepare(pair, RDMA_PS_TCP);
	pair_join(pair);
}

void pair_close(struct pair *pair)
{
	end_close(&pair->client);
	end_close(&pair->server);
	end_close(&pair->listener);
}

void post_receive(struct end *end)
{
	struct ibv_sge piece = {(uintptr_t)end->buffer, sizeof(end->buffer), end->mr->lkey};
	struct ibv_recv_wr request = {.sg_list = &piece, .num_sge = 1}, *refused;

	assert_int_equal(ibv_post_recv(end->id->qp, &request, &refused), 0);
}

void post_text(struct end *end, const char *text)
{
	struct ibv_sge piece = {(uintptr_t)end->buffer, strlen(text) + 1, end->mr->lkey};
	struct ibv_send_wr request = {.opcode = IBV_WR_SEND, .sg_list = &piece, .num_sge = 1}, *refused;

	memcpy(end->buffer, text, piece.length);
	assert_int_equal(ibv_post_send(end->id->qp, &request, &refused), 0);
}

void post_datagram(struct end *from, struct rdma_ud_param *to, const char *text)
{
	struct ibv_ah *ah = ibv_create_ah(from->id->pd, &to->ah_attr);
	struct ibv_sge piece = {(uintptr_t)from->buffer, strlen(text) + 1, from->mr->lkey};
	struct ibv_send_wr *refused, request = {.opcode = IBV_WR_SEND,
						.sg_list = &piece,
						.num_sge = 1,
						.wr.ud = {ah, to->qp_num, to->qkey}};

	assert_non_null(ah);
	memcpy(from->buffer, text, piece.length);
	assert_int_equal(ibv_post_send(from->id->qp, &request, &refused), 0);
	assert_int_equal(ibv_destroy_ah(ah), 0);
}

struct ibv_wc next_completion(struct end *end)
{
	time_t deadline = time(NULL) + PATIENCE_MS / 1000;
	struct ibv_wc completion;
	int count;

	while ((count = ibv_poll_cq(end->cq, 1, &completion)) == 0 && time(NULL) < deadline)
		sched_yield();
	assert_int_equal(count, 1);
	return completion;
}

void pass_message(struct end *from, struct end *to)
{
	memset(to->buffer, 0, sizeof(to->buffer));
	post_receive(to);
	post_text(from, "a message");
	assert_int_equal(next_completion(to).status, IBV_WC_SUCCESS);
	assert_int_equal(next_completion(from).status, IBV_WC_SUCCESS);
	assert_string_equal(to->buffer, "a message");
}
