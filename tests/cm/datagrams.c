/* The datagram port space. The joins here attach no queue pair, so nothing leaves this host. */
#include "support.h"

enum { LOOKUP_REJECTED = 2 };
enum { ROOM_LOOKUP = 180, ROOM_LOOKUP_REPLY = 136, HEADER_BYTES = 40 };

static void a_lookup_leads_to_the_servers_queue_pair(void **state)
{
	struct rdma_conn_param param = {.private_data = "who", .private_data_len = 3};
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_UDP);
	assert_ok(rdma_connect(pair.client.id, &param));
	struct event request = end_take_request(&pair.server, &pair.listener);
	assert_int_equal(request.private_length, ROOM_LOOKUP);
	assert_string_equal((char *)request.private_data, "who");
	post_receive(&pair.server);
	param.private_data = "you";
	assert_ok(rdma_accept(pair.server.id, &param));

	struct event reply = expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	assert_int_equal(reply.private_length, ROOM_LOOKUP_REPLY);
	assert_string_equal((char *)reply.private_data, "you");
	assert_int_equal(reply.ud.qp_num, pair.server.id->qp->qp_num);
	assert_int_equal(reply.ud.qkey, RDMA_UDP_QKEY);
	post_datagram(&pair.client, &reply.ud, "a datagram");
	assert_int_equal(next_completion(&pair.server).src_qp, pair.client.id->qp->qp_num);
	assert_string_equal(pair.server.buffer + HEADER_BYTES, "a datagram");
	assert_false(is_readable(pair.server.channel->fd, 0));
	assert_false(is_readable(pair.client.channel->fd, 0));
	pair_close(&pair);
}

static void an_answer_survives_its_id(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_UDP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	struct rdma_cm_id *request = expect(&pair.listener, RDMA_CM_EVENT_CONNECT_REQUEST).id;
	assert_ok(rdma_accept(request, &(struct rdma_conn_param){.qp_num = 0x123456}));
	assert_ok(rdma_destroy_id(request));
	assert_int_equal(expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED).ud.qp_num, 0x123456);
	pair_close(&pair);
}

static void a_rejected_lookup_is_unreachable(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_UDP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_reject(pair.server.id, "no", 2));
	struct event event = expect(&pair.client, RDMA_CM_EVENT_UNREACHABLE);
	assert_int_equal(event.status, LOOKUP_REJECTED);
	assert_string_equal((char *)event.private_data, "no");
	pair_close(&pair);
}

static void a_connected_service_does_not_answer_a_lookup(void **state)
{
	struct pair pair = {0};

	(void)state;
	end_open(&pair.listener, RDMA_PS_TCP);
	end_listen(&pair.listener, "127.0.0.1");
	end_open(&pair.client, RDMA_PS_UDP);
	end_resolve(&pair.client, "127.0.0.1", port_of(&pair.listener));
	assert_ok(rdma_connect(pair.client.id, NULL));
	assert_int_equal(expect(&pair.client, RDMA_CM_EVENT_UNREACHABLE).status, LOOKUP_REJECTED);
	assert_false(is_readable(pair.listener.channel->fd, 0));
	pair_close(&pair);
}

static void bind_to_loopback(struct end *end, enum rdma_port_space space)
{
	union ip local = ip("127.0.0.1", 0);

	end_open(end, space);
	assert_ok(rdma_bind_addr(end->id, &local.any));
}

static void a_join_names_the_group(void **state)
{
	union ip group = ip("239.1.2.3", 0), mapped = ip("::ffff:239.1.2.3", 0);
	struct end end;

	(void)state;
	bind_to_loopback(&end, RDMA_PS_UDP);
	assert_ok(rdma_join_multicast(end.id, &group.any, &group));
	struct event joined = expect(&end, RDMA_CM_EVENT_MULTICAST_JOIN);
	assert_ptr_equal(joined.ud.private_data, &group);
	assert_memory_equal(&joined.ud.ah_attr.grh.dgid, &mapped.v6.sin6_addr, sizeof(union ibv_gid));
	assert_int_equal(joined.ud.qp_num, 0xffffff);
	assert_int_equal(joined.ud.qkey, RDMA_UDP_QKEY);
	assert_ok(rdma_leave_multicast(end.id, &group.any));

	assert_ok(rdma_join_multicast(end.id, &group.any, NULL));
	assert_ok(rdma_leave_multicast(end.id, &group.any));
	assert_false(is_readable(end.channel->fd, 0));
	end_close(&end);
}

static void bad_joins_are_refused(void **state)
{
	union ip group = ip("239.1.2.3", 0), unicast = ip("127.0.0.1", 0);
	struct end end;

	(void)state;
	end_open(&end, RDMA_PS_UDP);
	assert_fails(rdma_join_multicast(end.id, &group.any, NULL), EINVAL);
	assert_ok(rdma_bind_addr(end.id, &unicast.any));
	assert_fails(rdma_join_multicast(end.id, &unicast.any, NULL), EINVAL);
	end_close(&end);
	bind_to_loopback(&end, RDMA_PS_TCP);
	assert_fails(rdma_join_multicast(end.id, &group.any, NULL), EINVAL);
	end_close(&end);
}

int test_datagrams(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_lookup_leads_to_the_servers_queue_pair),
		cmocka_unit_test(an_answer_survives_its_id),
		cmocka_unit_test(a_rejected_lookup_is_unreachable),
		cmocka_unit_test(a_connected_service_does_not_answer_a_lookup),
		cmocka_unit_test(a_join_names_the_group),
		cmocka_unit_test(bad_joins_are_refused),
	};

	return cmocka_run_group_tests_name("datagrams", tests, NULL, NULL);
}
