/* Each flag of the port change event, with its cause and its effect, and partitions. */
#include "fabric_lab.h"

#include <time.h>
#include <unistd.h>

#define BLUE "[partition blue]\nkey = 0x10\n"
#define RED "[partition red]\nkey = 0x20\n"
#define THIS_NODE "[nodes near]\nmatch = " NEAR "\n"

enum { BLUE_KEY = 0x10, RED_KEY = 0x20, DEFAULT_KEY = 0x7fff, FULL = 0x8000, MOST_FDS = 4096 };

static void change_policy(const char *policy, uint32_t flag)
{
	manager_reload(policy);
	assert_int_equal(await_port_changes(flag), flag);
}

static uint16_t pkey_at(uint32_t index)
{
	uint16_t pkey;

	OK(roi_pkey_query(device, index, &pkey));
	return pkey;
}

static roi_qp_state state_of(roi_qp *qp)
{
	roi_qp_params params = {.size = sizeof(params)};

	OK(roi_qp_query(qp, NULL, &params));
	return params.state;
}

static roi_status find(const char *name)
{
	return roi_service_query(device, name, PATIENCE_MS,
				 &(roi_service){.size = sizeof(roi_service)});
}

static void sgid_a_new_address_reaches_the_manager(void **state)
{
	roi_gid gid = gid_of("192.0.2.50");
	roi_node node = {.size = sizeof(node)};

	(void)state;
	assert_true(IP("address add 192.0.2.50/24 dev near"));
	assert_int_equal(await_port_changes(ROI_PORT_CHANGE_SGID), ROI_PORT_CHANGE_SGID);
	OK(roi_node_query(device, &gid, PATIENCE_MS, &node));
	assert_int_equal(node.id, fabric_attr().node);
	assert_true(IP("address del 192.0.2.50/24 dev near"));
	await_port_changes(ROI_PORT_CHANGE_SGID);
	EXPECT(ROI_NOT_FOUND, roi_node_query(device, &gid, PATIENCE_MS, &node));
}

static void pkey_channels_that_are_no_longer_allowed_fail(void **state)
{
	struct end blue, red, datagrams;
	roi_path path = {.size = sizeof(path)};
	roi_gid far = gid_of(FAR);

	(void)state;
	change_policy(BLUE "full = all\n" RED "full = all", ROI_PORT_CHANGE_PKEY);
	OK(roi_path_by_gid(device, &far, RED_KEY, PATIENCE_MS, &path));
	assert_int_equal(pkey_at(path.pkey_index), FULL | RED_KEY);
	OK(connect_far(&blue, BLUE_KEY));
	OK(connect_far(&red, RED_KEY));
	end_open(&datagrams, ROI_QP_UD, NULL);
	enter_partition(datagrams.qp, BLUE_KEY, ROI_QP_SET_QKEY);
	post_receive(&blue, end_sge(&blue, 0, 8));

	manager_reload(BLUE "full = " FAR "\n" RED "full = all");
	assert_int_equal(await_event(ROI_DISCONNECTED_EVENT, blue.connection).status, ROI_DENIED);
	await_port_changes(ROI_PORT_CHANGE_PKEY);
	assert_int_equal(next_completion(blue.cq).status, ROI_WC_FLUSHED);
	assert_int_equal(state_of(datagrams.qp), ROI_QP_ERROR);
	assert_int_equal(pkey_at(path.pkey_index), FULL | RED_KEY);
	assert_int_equal(write_far(&red), ROI_WC_OK);
	EXPECT(ROI_DENIED, roi_path_by_gid(device, &far, BLUE_KEY, PATIENCE_MS, &path));

	change_policy(RED "limited = all", ROI_PORT_CHANGE_PKEY);
	assert_int_equal(state_of(red.qp), ROI_QP_ERROR);
	end_close(&blue);
	end_close(&red);
	end_close(&datagrams);
}

static void connecting_needs_one_partition_and_a_full_member(void **state)
{
	static const struct {
		const char *policy;
		roi_status outcome;
	} cases[] = {
		{BLUE "limited = all", ROI_DENIED},
		{BLUE "full = " NEAR, ROI_DENIED},
		{BLUE "limited = " NEAR "\nfull = " FAR, ROI_OK},
		{BLUE "full = " NEAR "\nlimited = " FAR, ROI_OK},
	};

	(void)state;
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		struct end end;

		change_policy(cases[i].policy, ROI_PORT_CHANGE_PKEY);
		EXPECT(cases[i].outcome, connect_far(&end, BLUE_KEY));
		if (cases[i].outcome)
			assert_error_names("partition");
		else
			assert_int_equal(write_far(&end), ROI_WC_OK);
		end_close(&end);
	}
}

/* Within one host, so that every link carries the keys. */
static void partitions_hold_on_every_link(void **state)
{
	struct pair pair;
	uint16_t port;

	(void)state;
	change_policy(BLUE "full = all", ROI_PORT_CHANGE_PKEY);
	for (int same = 1; same >= 0; same--) {
		roi_connection *listener = listen_at_home(&port);
		struct sockaddr_in address = ipv4_address(home, port);

		end_open(&pair.a, ROI_QP_RC, NULL);
		end_open(&pair.b, ROI_QP_RC, NULL);
		enter_partition(pair.a.qp, BLUE_KEY, ROI_QP_SET_ACCESS);
		enter_partition(pair.b.qp, same ? BLUE_KEY : DEFAULT_KEY, ROI_QP_SET_ACCESS);
		OK(roi_connection_create(device, NULL, &pair.a.connection));
		OK(roi_connection_dial(pair.a.connection, (struct sockaddr *)&address,
				       &ROI_STRUCT(roi_connect_params, .qp = pair.a.qp)));
		OK(roi_next_request(listener, PATIENCE_MS, &pair.b.connection));
		OK(roi_connection_accept(pair.b.connection,
					 &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp)));
		for (int ends = 0; ends < 2; ends++)
			assert_int_equal(
				await_event(same ? ROI_CONNECTED_EVENT : ROI_CONNECT_FAILED_EVENT, NULL)
					.status,
				same ? ROI_OK : ROI_DENIED);
		OK(roi_connection_destroy(listener));
		pair_close(&pair);
	}
}

static void start_datagrams_in(struct end *end, uint16_t partition)
{
	end_open(end, ROI_QP_UD, NULL);
	enter_partition(end->qp, partition, ROI_QP_SET_QKEY);
	OK(roi_qp_modify(end->qp, &ROI_STRUCT(roi_qp_params, .state = ROI_QP_RTR), ROI_QP_SET_STATE));
	OK(roi_qp_modify(end->qp, &ROI_STRUCT(roi_qp_params, .state = ROI_QP_RTS),
			 ROI_QP_SET_STATE | ROI_QP_SET_SEND_PSN));
}

static void datagrams_need_one_partition_and_a_full_member(void **state)
{
	static const struct {
		uint16_t source, sink;
		bool arrives;
	} cases[] = {
		{BLUE_KEY, BLUE_KEY, true}, {BLUE_KEY, DEFAULT_KEY, false}, {RED_KEY, RED_KEY, false}};

	(void)state;
	change_policy(BLUE "full = all\n" RED "limited = all", ROI_PORT_CHANGE_PKEY);
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		roi_qp_report report = {.size = sizeof(report)};
		struct end source, sink;

		start_datagrams_in(&source, cases[i].source);
		start_datagrams_in(&sink, cases[i].sink);
		post_receive(&sink, end_sge(&sink, 0, ROI_DATAGRAM_HEADER));

		roi_send request = {
			.datagram = {.qp_number = roi_qp_number(sink.qp), .qkey = FAR_QKEY}};
		OK(roi_ah_create(pd, &home_route, &request.datagram.ah));
		assert_int_equal(perform(&source, request), ROI_WC_OK);
		for (int waited = 0; !report.dropped && !report.messages_received; waited++) {
			assert_true(waited < PATIENCE_MS);
			usleep(1000);
			OK(roi_qp_inspect(sink.qp, &report));
		}
		assert_int_equal(report.messages_received, cases[i].arrives);
		OK(roi_ah_destroy(request.datagram.ah));
		end_close(&source);
		end_close(&sink);
	}
}

static void a_join_comes_back_with_its_partition(void **state)
{
	roi_group group = ROI_STRUCT(roi_group, .gid = gid_of("239.2.2.2"), .pkey = BLUE_KEY);

	(void)state;
	change_policy(BLUE "full = all", ROI_PORT_CHANGE_PKEY);
	OK(roi_group_join(device, &group, PATIENCE_MS));
	change_policy("", ROI_PORT_CHANGE_PKEY);
	EXPECT(ROI_NOT_FOUND, roi_group_query(device, &group.gid, PATIENCE_MS, &group));
	change_policy(BLUE "full = all", ROI_PORT_CHANGE_PKEY);
	OK(roi_group_query(device, &group.gid, PATIENCE_MS, &group));
}

static void the_first_policy_fails_what_it_forbids(void **state)
{
	struct end end;

	process_end(&manager_pid);
	close_device(state);
	open_device(state);
	end_open(&end, ROI_QP_UD, NULL);
	enter_partition(end.qp, DEFAULT_KEY, ROI_QP_SET_QKEY);
	manager_start("[partition default]\nkey = 0x7fff\nfull = " FAR);
	await_port_changes(ROI_PORT_CHANGE_PKEY);
	assert_int_equal(state_of(end.qp), ROI_QP_ERROR);
	end_close(&end);
}

static void sm_lid_queries_go_to_the_new_master(void **state)
{
	uint64_t first = fabric_attr().master;

	(void)state;
	process_end(&manager_pid);
	manager_start("grace-ms = 20000");
	assert_int_equal(await_port_changes(ROI_PORT_CHANGE_SM_LID), ROI_PORT_CHANGE_SM_LID);
	assert_int_not_equal(fabric_attr().master, first);
	OK(find(FAR_SERVICE));
}

static int traffic_class_to_manager(void)
{
	for (int fd = 0; fd < MOST_FDS; fd++) {
		struct sockaddr_in peer = {0};
		socklen_t length = sizeof(peer);
		int value;

		if (getpeername(fd, (struct sockaddr *)&peer, &length) || peer.sin_family != AF_INET ||
		    ntohs(peer.sin_port) != MANAGER_PORT)
			continue;
		length = sizeof(value);
		assert_int_equal(getsockopt(fd, IPPROTO_IP, IP_TOS, &value, &length), 0);
		return value;
	}
	return -1;
}

static void sm_sl_marks_the_traffic_to_the_manager(void **state)
{
	(void)state;
	change_policy("dscp = 46", ROI_PORT_CHANGE_SM_SL);
	assert_int_equal(fabric_attr().dscp, 46);
	assert_int_equal(traffic_class_to_manager(), 46 << 2);
	change_policy("dscp = 0", ROI_PORT_CHANGE_SM_SL);
	assert_int_equal(traffic_class_to_manager(), 0);
}

static void sub_timeout_sets_the_default_deadline(void **state)
{
	roi_service service = {.size = sizeof(service)};
	struct timespec start, stop;

	(void)state;
	change_policy("timeout-ms = 200", ROI_PORT_CHANGE_SUB_TIMEOUT);
	assert_int_equal(fabric_attr().timeout_ms, 200);
	manager_pause();
	clock_gettime(CLOCK_MONOTONIC, &start);
	EXPECT(ROI_IBMF_TIMEOUT, roi_service_query(device, FAR_SERVICE, ROI_FABRIC_DEADLINE, &service));
	clock_gettime(CLOCK_MONOTONIC, &stop);
	assert_in_range((stop.tv_sec - start.tv_sec) * 1000 + (stop.tv_nsec - start.tv_nsec) / 1000000,
			199, 4500);
}

static void sm_flag_makes_the_manager_here_step_down(void **state)
{
	enum { SHORT_TIMEOUT_MS = 200 };

	(void)state;
	OK(roi_notice_subscribe(device, ROI_NOTICE_MANAGER_LOST, PATIENCE_MS));
	change_policy(THIS_NODE "manager = no", ROI_PORT_CHANGE_SM_FLAG);
	assert_true(fabric_attr().manager_barred);
	await_notice(ROI_NOTICE_MANAGER_LOST);
	EXPECT(ROI_IBMF_TIMEOUT, roi_notice_subscribe(device, 0, SHORT_TIMEOUT_MS));
	manager_reload("");
	await_port_changes(ROI_PORT_CHANGE_SM_FLAG);
	assert_false(fabric_attr().manager_barred);
	assert_true(fabric_attr().registered);
}

static bool can_reregister(void)
{
	roi_port_attr port = {.size = sizeof(port)};

	OK(roi_port_query(device, &port));
	return port.caps & ROI_PORT_CAP_CLNT_REREG;
}

static void rereg_turns_the_replay_off_and_on(void **state)
{
	(void)state;
	assert_true(can_reregister());
	OK(roi_service_register(device, &ROI_STRUCT(roi_service, .name = "mine"), PATIENCE_MS));
	change_policy(THIS_NODE "reregister = no", ROI_PORT_CHANGE_REREG);
	assert_false(can_reregister());
	process_end(&manager_pid);
	manager_start(THIS_NODE "reregister = no");
	await_port_changes(ROI_PORT_CHANGE_SM_LID);
	EXPECT(ROI_NOT_FOUND, find("mine"));
	EXPECT(ROI_TIMEOUT, roi_event_get(client, 0, &(roi_event){.size = sizeof(roi_event)}));
	change_policy("", ROI_PORT_CHANGE_REREG);
	await_event(ROI_CLNT_REREG_EVENT, NULL);
	OK(find("mine"));
}

static int run_all(void)
{
	const struct CMUnitTest tests[] = {
		LAB_TEST(sgid_a_new_address_reaches_the_manager),
		LAB_TEST(pkey_channels_that_are_no_longer_allowed_fail),
		LAB_TEST(connecting_needs_one_partition_and_a_full_member),
		LAB_TEST(partitions_hold_on_every_link),
		LAB_TEST(datagrams_need_one_partition_and_a_full_member),
		LAB_TEST(a_join_comes_back_with_its_partition),
		LAB_TEST(the_first_policy_fails_what_it_forbids),
		LAB_TEST(sm_lid_queries_go_to_the_new_master),
		LAB_TEST(sm_sl_marks_the_traffic_to_the_manager),
		LAB_TEST(sub_timeout_sets_the_default_deadline),
		LAB_TEST(sm_flag_makes_the_manager_here_step_down),
		LAB_TEST(rereg_turns_the_replay_off_and_on),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv)
{
	return lab_main(argc, argv, run_all);
}
