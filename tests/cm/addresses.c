/* Binding, resolving and the options that bear on them. */
#include "support.h"

static void set_flag(struct end *end, int option, int value)
{
	assert_ok(rdma_set_option(end->id, RDMA_OPTION_ID, option, &value, sizeof(value)));
}

static void only_a_specific_address_gives_a_device(void **state)
{
	struct end anywhere, here;

	(void)state;
	end_open(&anywhere, RDMA_PS_TCP);
	end_listen(&anywhere, "0.0.0.0");
	assert_null(anywhere.id->verbs);
	assert_int_not_equal(port_of(&anywhere), 0);

	end_open(&here, RDMA_PS_TCP);
	end_listen(&here, "127.0.0.1");
	assert_string_equal(ibv_get_device_name(here.id->verbs->device), "roi0");
	assert_int_equal(here.id->port_num, 1);
	end_close(&here);
	end_close(&anywhere);
}

static void loopback_with_a_port_gives_a_device_at_once(void **state)
{
	static const char *const hosts[] = {"127.0.0.1", "127.0.0.2", "::1", "::ffff:127.0.0.1"};
	struct end end;

	(void)state;
	for (size_t i = 0; i < sizeof(hosts) / sizeof(hosts[0]); i++) {
		end_open(&end, RDMA_PS_TCP);
		end_listen(&end, hosts[i]);
		assert_non_null(end.id->verbs);
		union ip address = ip(hosts[i], port_of(&end));
		end_close(&end);

		end_open(&end, RDMA_PS_TCP);
		assert_ok(rdma_bind_addr(end.id, &address.any));
		assert_non_null(end.id->verbs);
		end_close(&end);
	}
}

static void loopback_carries_a_connection_in_each_family(void **state)
{
	(void)state;
	for (int v6 = 0; v6 < 2; v6++) {
		const char *host = v6 ? "::1" : "127.0.0.1";
		struct pair pair = {0};

		end_open(&pair.listener, RDMA_PS_TCP);
		end_listen(&pair.listener, host);
		end_open(&pair.client, RDMA_PS_TCP);
		end_resolve(&pair.client, host, port_of(&pair.listener));
		end_add_qp(&pair.client);
		pair_join(&pair);
		pass_message(&pair.client, &pair.server);
		pair_close(&pair);
	}
}

static void listening_binds_an_unbound_id(void **state)
{
	struct pair pair = {0};

	(void)state;
	end_open(&pair.listener, RDMA_PS_TCP);
	assert_ok(rdma_listen(pair.listener.id, 0));
	end_open(&pair.client, RDMA_PS_TCP);
	end_resolve(&pair.client, "127.0.0.1", port_of(&pair.listener));
	end_add_qp(&pair.client);
	pair_join(&pair);
	pair_close(&pair);
}

static void a_refused_bind_leaves_the_id_usable(void **state)
{
	struct end first, second;

	(void)state;
	listen_at(&first, RDMA_PS_TCP, "127.0.0.1", quiet_port());
	union ip taken = ip("127.0.0.1", port_of(&first)), foreign = ip("203.0.113.77", 0);
	end_open(&second, RDMA_PS_TCP);
	assert_fails(rdma_bind_addr(second.id, &taken.any), EADDRINUSE);
	assert_fails(rdma_bind_addr(second.id, &foreign.any), EADDRNOTAVAIL);
	end_close(&first);
	assert_ok(rdma_bind_addr(second.id, &taken.any));
	assert_fails(rdma_bind_addr(second.id, &taken.any), EINVAL);
	end_close(&second);
}

static void a_port_is_shared_until_an_id_listens(void **state)
{
	struct end first, second, third;
	union ip address = ip("127.0.0.1", quiet_port());

	(void)state;
	end_open(&first, RDMA_PS_TCP);
	set_flag(&first, RDMA_OPTION_ID_REUSEADDR, 1);
	assert_ok(rdma_bind_addr(first.id, &address.any));
	end_open(&second, RDMA_PS_TCP);
	set_flag(&second, RDMA_OPTION_ID_REUSEADDR, 1);
	assert_ok(rdma_bind_addr(second.id, &address.any));
	assert_ok(rdma_listen(second.id, 0));
	end_open(&third, RDMA_PS_TCP);
	set_flag(&third, RDMA_OPTION_ID_REUSEADDR, 1);
	assert_fails(rdma_bind_addr(third.id, &address.any), EADDRINUSE);
	end_close(&first);
	end_close(&second);
	end_close(&third);
}

static void both_ends_report_the_same_addresses(void **state)
{
	struct pair pair;

	(void)state;
	pair_connect(&pair);
	struct rdma_addr *client = &pair.client.id->route.addr, *server = &pair.server.id->route.addr;
	assert_int_not_equal(port_of(&pair.client), 0);
	assert_int_equal(client->src_sin.sin_addr.s_addr, server->dst_sin.sin_addr.s_addr);
	/* Over SCTP the connection comes from its association's port. */
	if (!is_sctp())
		assert_memory_equal(&client->src_sin, &server->dst_sin, sizeof(client->src_sin));
	assert_memory_equal(&client->dst_sin, &server->src_sin, sizeof(client->dst_sin));
	assert_memory_equal(&client->addr.ibaddr.dgid, &server->addr.ibaddr.sgid,
			    sizeof(union ibv_gid));
	assert_int_equal(client->addr.ibaddr.pkey, 0xffff);
	pair_close(&pair);
}

static void the_route_carries_the_options(void **state)
{
	uint8_t traffic_class = 0x68, timeout = 14;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct pair pair = {0};

	(void)state;
	end_open(&pair.listener, RDMA_PS_TCP);
	end_listen(&pair.listener, "127.0.0.1");
	end_open(&pair.client, RDMA_PS_TCP);
	struct rdma_cm_id *id = pair.client.id;
	assert_ok(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class, 1));
	assert_ok(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &timeout, 1));
	end_resolve(&pair.client, "127.0.0.1", port_of(&pair.listener));
	end_add_qp(&pair.client);
	pair_join(&pair);

	assert_int_equal(id->route.num_paths, is_iwarp() ? 0 : 1);
	if (!is_iwarp()) {
		assert_int_equal(id->route.path_rec->traffic_class, traffic_class);
		assert_int_equal(ibv_query_qp(id->qp, &attr, IBV_QP_AV | IBV_QP_TIMEOUT, &init), 0);
		assert_int_equal(attr.ah_attr.grh.traffic_class, traffic_class);
		assert_int_equal(attr.timeout, timeout);
		assert_int_equal(attr.path_mtu, id->route.path_rec->mtu);
	}
	pair_close(&pair);
}

static void bad_options_are_refused(void **state)
{
	uint8_t byte = 32;
	struct end end;
	int flag = 1;

	(void)state;
	end_open(&end, RDMA_PS_TCP);
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &flag, 4), EINVAL);
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &byte, 1),
		     EINVAL);
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &byte, 1), EINVAL);
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, NULL, 4), EFAULT);
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, 99, &flag, 4), ENOSYS);
	end_listen(&end, "127.0.0.1");
	assert_fails(rdma_set_option(end.id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &flag, 4), EINVAL);
	end_close(&end);
}

static void call_listener(struct pair *pair, const char *address, bool is_taken)
{
	end_open(&pair->client, RDMA_PS_TCP);
	end_resolve(&pair->client, address, port_of(&pair->listener));
	end_add_qp(&pair->client);
	if (is_taken) {
		pair_join(pair);
		pass_message(&pair->client, &pair->server);
	} else {
		assert_ok(rdma_connect(pair->client.id, NULL));
		expect(&pair->client, RDMA_CM_EVENT_REJECTED);
	}
	end_close(&pair->client);
	end_close(&pair->server);
}

static void afonly_acts_as_ipv6_v6only(void **state)
{
	union ip anywhere = ip("::", 0);
	struct pair pair = {0};
	struct end holder;

	(void)state;
	for (int only = 0; only <= 1; only++) {
		/* A port that is chosen for IPv6 alone may be another program's over IPv4. */
		end_open(&pair.listener, RDMA_PS_TCP);
		set_flag(&pair.listener, RDMA_OPTION_ID_AFONLY, 0);
		assert_ok(rdma_bind_addr(pair.listener.id, &anywhere.any));
		union ip over_ipv4 = ip("127.0.0.1", port_of(&pair.listener));

		/* The option may still change after the bind. The holder takes what it frees. */
		end_open(&holder, RDMA_PS_TCP);
		set_flag(&pair.listener, RDMA_OPTION_ID_AFONLY, 1);
		assert_ok(rdma_bind_addr(holder.id, &over_ipv4.any));
		if (!only)
			end_close(&holder);
		set_flag(&pair.listener, RDMA_OPTION_ID_AFONLY, only);
		assert_ok(rdma_listen(pair.listener.id, 0));
		call_listener(&pair, "::1", true);
		call_listener(&pair, "127.0.0.1", !only);
		end_close(&holder);
		end_close(&pair.listener);
	}
}

static void wildcard_and_mapped_destinations_reach_this_host(void **state)
{
	struct pair pair = {0};

	(void)state;
	end_open(&pair.listener, RDMA_PS_TCP);
	end_listen(&pair.listener, "127.0.0.1");
	call_listener(&pair, "0.0.0.0", true);
	call_listener(&pair, "::ffff:127.0.0.1", true);
	end_close(&pair.listener);
}

static void steps_out_of_order_are_refused(void **state)
{
	union ip peer = ip("127.0.0.1", 1), other_family = ip("::1", 0);
	struct rdma_conn_param param = {0};
	struct end end;

	(void)state;
	end_open(&end, RDMA_PS_TCP);
	assert_fails(rdma_resolve_addr(end.id, &other_family.any, &peer.any, 100), EINVAL);
	assert_ok(rdma_resolve_addr(end.id, NULL, &peer.any, 100));
	expect(&end, RDMA_CM_EVENT_ADDR_RESOLVED);
	assert_fails(rdma_resolve_addr(end.id, NULL, &peer.any, 100), EINVAL);
	assert_fails(rdma_connect(end.id, &param), EINVAL);
	assert_fails(rdma_listen(end.id, 0), EINVAL);
	assert_fails(rdma_accept(end.id, &param), EINVAL);
	assert_fails(rdma_reject(end.id, NULL, 0), EINVAL);
	assert_fails(rdma_disconnect(end.id), EINVAL);
	end_close(&end);
}

int test_addresses(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(only_a_specific_address_gives_a_device),
		cmocka_unit_test(loopback_with_a_port_gives_a_device_at_once),
		cmocka_unit_test(loopback_carries_a_connection_in_each_family),
		cmocka_unit_test(listening_binds_an_unbound_id),
		cmocka_unit_test(a_refused_bind_leaves_the_id_usable),
		cmocka_unit_test(a_port_is_shared_until_an_id_listens),
		cmocka_unit_test(both_ends_report_the_same_addresses),
		cmocka_unit_test(the_route_carries_the_options),
		cmocka_unit_test(bad_options_are_refused),
		cmocka_unit_test(afonly_acts_as_ipv6_v6only),
		cmocka_unit_test(wildcard_and_mapped_destinations_reach_this_host),
		cmocka_unit_test(steps_out_of_order_are_refused),
	};

	return cmocka_run_group_tests_name("addresses", tests, NULL, NULL);
}
