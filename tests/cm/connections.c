/* Connecting, refusing and disconnecting. */
#include "support.h"

#include <pthread.h>

enum { REJECT_NO_SERVICE = 8, REJECT_BY_PROGRAM = 28 };
enum { ROOM_REQUEST = 56, ROOM_REPLY = 196, ROOM_REJECT = 148 };

static struct rdma_conn_param saying(const char *text)
{
	return (struct rdma_conn_param){.private_data = text, .private_data_len = strlen(text)};
}

/* RoCE pads private data to the room in its message, and iWARP does not. */
static void assert_says(const struct event *event, const char *text, size_t room)
{
	char padded[sizeof(event->private_data)] = {0};

	memcpy(padded, text, strlen(text) + 1);
	assert_int_equal(event->private_length, is_iwarp() ? strlen(text) : room);
	assert_memory_equal(event->private_data, padded, sizeof(padded));
}

static struct event expect_rejection(struct end *end, int reason)
{
	struct event event = expect(end, RDMA_CM_EVENT_REJECTED);

	assert_int_equal(event.status, is_iwarp() ? -ECONNREFUSED : reason);
	return event;
}

static struct ibv_qp_attr query(struct end *end)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	int mask = IBV_QP_STATE | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_MAX_DEST_RD_ATOMIC;

	assert_int_equal(ibv_query_qp(end->id->qp, &attr, mask, &init), 0);
	return attr;
}

static void parameters_cross_in_both_directions(void **state)
{
	struct rdma_conn_param ask = saying("request"), answer = saying("reply");
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	ask.initiator_depth = 7;
	ask.responder_resources = 3;
	assert_ok(rdma_connect(pair.client.id, &ask));
	struct event request = end_take_request(&pair.server, &pair.listener);
	assert_ptr_equal(request.listen_id, pair.listener.id);
	assert_says(&request, "request", ROOM_REQUEST);
	assert_int_equal(request.conn.responder_resources, 7);
	assert_int_equal(request.conn.initiator_depth, 3);

	answer.responder_resources = 5;
	answer.initiator_depth = 2;
	assert_ok(rdma_accept(pair.server.id, &answer));
	struct event reply = expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	assert_says(&reply, "reply", ROOM_REPLY);
	assert_int_equal(reply.conn.initiator_depth, 5);
	assert_int_equal(expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED).private_length, 0);
	assert_int_equal(query(&pair.client).qp_state, IBV_QPS_RTS);
	assert_int_equal(query(&pair.client).max_rd_atomic, 5);
	assert_int_equal(query(&pair.server).max_rd_atomic, 2);
	pass_message(&pair.client, &pair.server);
	pair_close(&pair);
}

static void each_end_learns_the_others_number_and_retries(void **state)
{
	struct rdma_conn_param ask = {.retry_count = 3, .rnr_retry_count = 4};
	struct rdma_conn_param answer = {.rnr_retry_count = 5, .flow_control = 1};
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, &ask));
	struct event request = end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, &answer));
	struct event reply = expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);

	/* iWARP carries none of these, and on SCTP a request does not. */
	bool request_tells = !is_iwarp() && !is_sctp();
	uint32_t client = pair.client.id->qp->qp_num, server = pair.server.id->qp->qp_num;
	assert_int_equal(request.conn.qp_num, request_tells ? client : 2);
	assert_int_equal(request.conn.retry_count, request_tells ? 3 : 7);
	assert_int_equal(request.conn.rnr_retry_count, request_tells ? 4 : 7);
	assert_int_equal(request.conn.flow_control, !request_tells);
	assert_true(reply.conn.flow_control && !reply.conn.srq && !request.conn.srq);
	assert_int_equal(reply.conn.qp_num, is_iwarp() ? 2 : server);
	assert_int_equal(reply.conn.rnr_retry_count, is_iwarp() ? 7 : 5);
	if (!is_iwarp()) {
		assert_int_equal(query(&pair.client).dest_qp_num, server);
		assert_int_equal(query(&pair.client).rnr_retry, 5);
		assert_int_equal(query(&pair.server).dest_qp_num, client);
		assert_int_equal(query(&pair.server).retry_cnt, request.conn.retry_count);
	}
	pass_message(&pair.server, &pair.client);
	pair_close(&pair);
}

static void private_data_fills_its_room_and_no_more(void **state)
{
	uint8_t bytes[UINT8_MAX];
	struct rdma_conn_param param = {.private_data = bytes};
	struct pair pair;

	(void)state;
	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = i + 1;
	pair_prepare(&pair, RDMA_PS_TCP);
	param.private_data_len = is_iwarp() ? UINT8_MAX : ROOM_REQUEST + 1;
	if (!is_iwarp()) {
		assert_fails(rdma_connect(pair.client.id, &param), EINVAL);
		param.private_data_len--;
	}
	assert_ok(rdma_connect(pair.client.id, &param));
	struct event event = end_take_request(&pair.server, &pair.listener);
	assert_memory_equal(event.private_data, bytes, param.private_data_len);

	param.private_data_len = is_iwarp() ? UINT8_MAX : ROOM_REPLY;
	if (!is_iwarp())
		assert_fails(rdma_reject(pair.server.id, bytes, ROOM_REJECT + 1), EINVAL);
	assert_ok(rdma_accept(pair.server.id, &param));
	event = expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	assert_memory_equal(event.private_data, bytes, param.private_data_len);
	pair_close(&pair);
}

static void the_passive_side_may_send_first(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	post_receive(&pair.client);
	assert_ok(rdma_connect(pair.client.id, NULL));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	/* The client has not taken its event, so on RoCE its queue pair is not yet ready. */
	post_text(&pair.server, "first");
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	assert_int_equal(next_completion(&pair.client).status, IBV_WC_SUCCESS);
	assert_string_equal(pair.client.buffer, "first");
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_SUCCESS);
	pair_close(&pair);
}

static void a_rejection_carries_its_data_and_flushes(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	post_receive(&pair.client);
	assert_ok(rdma_connect(pair.client.id, NULL));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_reject(pair.server.id, "busy", 4));
	end_close(&pair.server);
	struct event event = expect_rejection(&pair.client, REJECT_BY_PROGRAM);
	assert_says(&event, "busy", ROOM_REJECT);
	assert_int_equal(next_completion(&pair.client).status, IBV_WC_WR_FLUSH_ERR);
	pair_close(&pair);
}

static void requests_beyond_the_backlog_wait_for_room(void **state)
{
	enum { BACKLOG = 1024, CALLS = BACKLOG + 100 };
	static struct rdma_cm_id *calls[CALLS], *requests[CALLS];
	struct rdma_conn_param param = {.qp_num = 1};
	struct end listener, caller;

	(void)state;
	end_open(&listener, RDMA_PS_TCP);
	end_listen(&listener, "127.0.0.1");
	end_open(&caller, RDMA_PS_TCP);
	for (size_t i = 0; i < CALLS; i++) {
		struct end call = {.channel = caller.channel};

		assert_ok(rdma_create_id(call.channel, &call.id, NULL, RDMA_PS_TCP));
		end_resolve(&call, "127.0.0.1", port_of(&listener));
		calls[i] = call.id;
	}
	for (size_t i = 0; i < CALLS; i++) {
		assert_ok(rdma_connect(calls[i], &param));
		if (i < BACKLOG)
			requests[i] = expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	}
	assert_false(is_readable(caller.channel->fd, 100));
	for (size_t i = 0; i < CALLS; i++) {
		assert_ok(rdma_reject(requests[i], "heard", 5));
		assert_ok(rdma_destroy_id(requests[i]));
		assert_memory_equal(expect(&caller, RDMA_CM_EVENT_REJECTED).private_data, "heard", 5);
		if (i + BACKLOG < CALLS)
			requests[i + BACKLOG] = expect(&listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	}
	for (size_t i = 0; i < CALLS; i++)
		assert_ok(rdma_destroy_id(calls[i]));
	end_close(&caller);
	end_close(&listener);
}

static void bind_and_call(struct pair *pair)
{
	union ip address = ip("127.0.0.1", 0);

	end_open(&pair->listener, RDMA_PS_TCP);
	assert_ok(rdma_bind_addr(pair->listener.id, &address.any));
	end_open(&pair->client, RDMA_PS_TCP);
	end_resolve(&pair->client, "127.0.0.1", port_of(&pair->listener));
	end_add_qp(&pair->client);
	assert_ok(rdma_connect(pair->client.id, NULL));
}

static void a_port_where_nothing_listens_rejects(void **state)
{
	struct pair pair = {0};

	(void)state;
	bind_and_call(&pair);
	expect_rejection(&pair.client, REJECT_NO_SERVICE);
	pair_close(&pair);
}

static void a_listener_that_is_a_moment_late_is_reached(void **state)
{
	struct pair pair = {0};

	(void)state;
	bind_and_call(&pair);
	usleep(5000);
	assert_ok(rdma_listen(pair.listener.id, 0));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	pair_close(&pair);
}

static void closing_a_listener_rejects_its_waiting_requests(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	assert_true(is_readable(pair.listener.channel->fd, PATIENCE_MS));
	end_close(&pair.listener);
	expect_rejection(&pair.client, REJECT_BY_PROGRAM);
	pair_close(&pair);
}

static void a_request_outlives_its_listener(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	end_take_request(&pair.server, &pair.listener);
	end_close(&pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	pass_message(&pair.server, &pair.client);
	pair_close(&pair);
}

static void both_ends_disconnect_at_once(void **state)
{
	struct pair pair;

	(void)state;
	pair_connect(&pair);
	assert_ok(rdma_disconnect(pair.client.id));
	assert_ok(rdma_disconnect(pair.server.id));
	assert_int_equal(expect(&pair.client, RDMA_CM_EVENT_DISCONNECTED).status, 0);
	assert_int_equal(expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED).status, 0);
	if (!is_iwarp()) {
		expect(&pair.client, RDMA_CM_EVENT_TIMEWAIT_EXIT);
		expect(&pair.server, RDMA_CM_EVENT_TIMEWAIT_EXIT);
	}
	pair_close(&pair);
}

static void one_end_disconnects_after_the_other_has_gone(void **state)
{
	struct ibv_wc completion;
	struct pair pair;

	(void)state;
	pair_connect(&pair);
	post_receive(&pair.server);
	assert_ok(rdma_disconnect(pair.client.id));
	expect(&pair.client, RDMA_CM_EVENT_DISCONNECTED);
	end_close(&pair.client);
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	if (!is_iwarp())
		assert_int_equal(ibv_poll_cq(pair.server.cq, 1, &completion), 0);
	assert_ok(rdma_disconnect(pair.server.id));
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_WR_FLUSH_ERR);
	assert_ok(rdma_disconnect(pair.server.id));
	pair_close(&pair);
}

static void a_connection_that_ends_at_once_is_still_reported_in_order(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	/* On RoCE it is established only once the client has taken its event. */
	if (is_iwarp() || is_sctp())
		expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	assert_ok(rdma_disconnect(pair.server.id));
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	end_close(&pair.server);
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair.client, RDMA_CM_EVENT_DISCONNECTED);
	pair_close(&pair);
}

static void destroying_an_id_disconnects_its_peer(void **state)
{
	struct pair pair;

	(void)state;
	pair_connect(&pair);
	end_close(&pair.server);
	expect(&pair.client, RDMA_CM_EVENT_DISCONNECTED);
	pair_close(&pair);
}

static void move(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = {.qp_state = state};
	int mask;

	assert_ok(rdma_init_qp_attr(id, &attr, &mask));
	assert_int_equal(ibv_modify_qp(qp, &attr, mask), 0);
}

static void the_program_may_move_its_own_queue_pair(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	struct rdma_cm_id *id = pair.client.id;
	struct ibv_qp *qp = id->qp;
	id->qp = NULL;
	assert_ok(rdma_connect(id, &(struct rdma_conn_param){.qp_num = qp->qp_num}));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	expect(&pair.client, is_iwarp() ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE);
	if (!is_iwarp()) {
		move(id, qp, IBV_QPS_INIT);
		move(id, qp, IBV_QPS_RTR);
		move(id, qp, IBV_QPS_RTS);
		assert_ok(rdma_establish(id));
	}
	id->qp = qp;
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	assert_int_equal(rdma_notify(pair.server.id, IBV_EVENT_COMM_EST) ? errno : 0,
			 is_iwarp() ? 0 : EISCONN);
	pass_message(&pair.client, &pair.server);
	pair_close(&pair);
}

static void a_connection_may_carry_private_data_alone(void **state)
{
	struct rdma_conn_param ask = saying("request"), answer = saying("reply");
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	rdma_destroy_qp(pair.client.id);
	assert_ok(rdma_connect(pair.client.id, &ask));
	end_take_request(&pair.server, &pair.listener);
	rdma_destroy_qp(pair.server.id);
	answer.srq = 1;
	assert_ok(rdma_accept(pair.server.id, &answer));
	struct event reply = expect(&pair.client, is_iwarp() ? RDMA_CM_EVENT_ESTABLISHED
							     : RDMA_CM_EVENT_CONNECT_RESPONSE);
	assert_int_equal(reply.conn.srq, !is_iwarp());
	assert_says(&reply, "reply", ROOM_REPLY);
	if (!is_iwarp())
		assert_ok(rdma_establish(pair.client.id));
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	assert_ok(rdma_disconnect(pair.server.id));
	expect(&pair.client, RDMA_CM_EVENT_DISCONNECTED);
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	pair_close(&pair);
}

static void *connect_many_times(void *unused)
{
	for (int i = 0; i < 25; i++) {
		struct pair pair;

		pair_connect(&pair);
		pass_message(&pair.client, &pair.server);
		/* Destruction then meets the events that this causes. */
		assert_ok(rdma_disconnect(i % 2 ? pair.client.id : pair.server.id));
		pair_close(&pair);
	}
	return unused;
}

static void threads_connect_and_destroy_side_by_side(void **state)
{
	pthread_t threads[4];

	(void)state;
	for (size_t i = 0; i < 4; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, connect_many_times, NULL), 0);
	for (size_t i = 0; i < 4; i++)
		assert_int_equal(pthread_join(threads[i], NULL), 0);
}

int test_connections(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(parameters_cross_in_both_directions),
		cmocka_unit_test(each_end_learns_the_others_number_and_retries),
		cmocka_unit_test(private_data_fills_its_room_and_no_more),
		cmocka_unit_test(the_passive_side_may_send_first),
		cmocka_unit_test(a_rejection_carries_its_data_and_flushes),
		cmocka_unit_test(requests_beyond_the_backlog_wait_for_room),
		cmocka_unit_test(a_port_where_nothing_listens_rejects),
		cmocka_unit_test(a_listener_that_is_a_moment_late_is_reached),
		cmocka_unit_test(closing_a_listener_rejects_its_waiting_requests),
		cmocka_unit_test(a_request_outlives_its_listener),
		cmocka_unit_test(both_ends_disconnect_at_once),
		cmocka_unit_test(one_end_disconnects_after_the_other_has_gone),
		cmocka_unit_test(a_connection_that_ends_at_once_is_still_reported_in_order),
		cmocka_unit_test(destroying_an_id_disconnects_its_peer),
		cmocka_unit_test(the_program_may_move_its_own_queue_pair),
		cmocka_unit_test(a_connection_may_carry_private_data_alone),
		cmocka_unit_test(threads_connect_and_destroy_side_by_side),
	};

	return cmocka_run_group_tests_name("connections", tests, NULL, NULL);
}
