/* Two devices in one process, each on a link of its own, under the ib profile and a manager. */
#include "fabric_lab.h"

#include <arpa/inet.h>

#define BLUE "[partition blue]\nkey = 0x10\n"
#define RED "[partition red]\nkey = 0x20\n"

enum { BLUE_KEY = 0x10, RED_KEY = 0x20, DEFAULT_KEY = 0x7fff, FULL = 0x8000, QKEY = 0x77 };
/* The low 15 bits of NEAR and NEAR_2. */
enum { FIRST_LID = 0x0201, SECOND_LID = 0x6401 };

/* The first is `device`. */
static roi_device *second;
static roi_pd *second_pd;

static void open_second(void)
{
	OK(roi_device_open(client, "roi1", &second));
	OK(roi_pd_create(second, &second_pd));
}

static void close_second(void)
{
	OK(roi_pd_destroy(second_pd));
	OK(roi_device_close(second));
}

static int open_both(void **state)
{
	lab_open(state);
	open_second();
	return 0;
}

static int close_both(void **state)
{
	close_second();
	return lab_close(state);
}

static void open_pair(struct pair *pair, roi_qp_type type)
{
	roi_device *first = device;
	roi_pd *first_pd = pd;

	end_open(&pair->a, type, NULL);
	device = second;
	pd = second_pd;
	end_open(&pair->b, type, NULL);
	device = first;
	pd = first_pd;
}

static roi_port_attr port_attr(roi_device *of)
{
	roi_port_attr port = ROI_STRUCT(roi_port_attr);

	OK(roi_port_query(of, &port));
	return port;
}

static void connect_by_lid(struct end *end, const struct end *peer, uint16_t lid)
{
	roi_qp_params params =
		ROI_STRUCT(roi_qp_params, .route.lid = lid, .peer_qp_number = roi_qp_number(peer->qp),
			   .access = ROI_ACCESS_REMOTE_WRITE, .path_mtu = 1024, .timeout = 20,
			   .retry_count = 7, .rnr_retry = ROI_RNR_FOREVER, .state = ROI_QP_RTR);

	enter_partition(end->qp, DEFAULT_KEY, ROI_QP_SET_ACCESS);
	OK(roi_qp_modify(end->qp, &params,
			 ROI_QP_SET_STATE | ROI_QP_SET_ROUTE | ROI_QP_SET_PATH_MTU |
				 ROI_QP_SET_PEER_QP_NUMBER | ROI_QP_SET_RECEIVE_PSN |
				 ROI_QP_SET_PEER_READ_DEPTH | ROI_QP_SET_MIN_RNR_TIMER));
	params.state = ROI_QP_RTS;
	OK(roi_qp_modify(end->qp, &params,
			 ROI_QP_SET_STATE | ROI_QP_SET_SEND_PSN | ROI_QP_SET_TIMEOUT |
				 ROI_QP_SET_RETRY_COUNT | ROI_QP_SET_RNR_RETRY |
				 ROI_QP_SET_READ_DEPTH));
}

static void send_across(struct end *from, struct end *to)
{
	fill(from->buffer, 64, roi_qp_number(from->qp));
	post_receive(to, end_sge(to, 0, 64));
	post_send(from, end_sge(from, 0, 64));
	assert_int_equal(next_completion(from->cq).status, ROI_WC_OK);
	assert_int_equal(next_completion(to->cq).status, ROI_WC_OK);
	assert_memory_equal(from->buffer, to->buffer, 64);
}

static void queue_pairs_of_two_devices_connect_by_lid(void **state)
{
	struct pair pair;

	(void)state;
	open_pair(&pair, ROI_QP_RC);
	assert_int_equal(port_attr(device).lid, FIRST_LID);
	assert_int_equal(port_attr(second).lid, SECOND_LID);
	connect_by_lid(&pair.a, &pair.b, SECOND_LID);
	connect_by_lid(&pair.b, &pair.a, FIRST_LID);
	send_across(&pair.a, &pair.b);
	send_across(&pair.b, &pair.a);
	pair_close(&pair);
}

static roi_completion send_datagram(struct pair *pair, roi_route route, uint32_t number)
{
	roi_sge sge = end_sge(&pair->a, 0, 4);
	roi_send request = {.opcode = ROI_OP_SEND,
			    .sge = &sge,
			    .sge_count = 1,
			    .datagram = {.qp_number = number, .qkey = QKEY}};

	OK(roi_ah_create(pd, &route, &request.datagram.ah));
	post_receive(&pair->b, end_sge(&pair->b, 0, 64));
	assert_int_equal(perform(&pair->a, request), ROI_WC_OK);
	OK(roi_ah_destroy(request.datagram.ah));
	return next_completion(pair->b.cq);
}

static void a_datagram_has_a_header_only_if_it_was_sent_to_a_gid(void **state)
{
	roi_gid gids[] = {gid_of(NEAR), gid_of(NEAR_2)};
	struct pair pair;

	(void)state;
	open_pair(&pair, ROI_QP_UD);
	OK(roi_qp_start_datagrams(pair.a.qp, QKEY));
	OK(roi_qp_start_datagrams(pair.b.qp, QKEY));

	roi_completion got =
		send_datagram(&pair, (roi_route){.lid = SECOND_LID}, roi_qp_number(pair.b.qp));

	assert_int_equal(got.flags, 0);
	assert_int_equal(got.source_lid, FIRST_LID);
	assert_int_equal(got.length, ROI_DATAGRAM_HEADER + 4);
	got = send_datagram(&pair, (roi_route){.gid = gids[1], .lid = 7}, roi_qp_number(pair.b.qp));
	assert_int_equal(got.flags, ROI_WC_NETWORK_HEADER);
	assert_int_equal(got.source_lid, FIRST_LID);
	assert_int_equal(pair.b.buffer[0] >> 4, 6);
	assert_memory_equal(pair.b.buffer + 8, gids, sizeof(gids));
	pair_close(&pair);
}

static void send_to_group(struct end *end, roi_pd *domain, roi_gid group, uint32_t length)
{
	roi_sge sge = end_sge(end, 0, length);
	roi_send request = {.opcode = ROI_OP_SEND,
			    .sge = &sge,
			    .sge_count = 1,
			    .datagram = {.qp_number = ROI_QP_NUMBER_MULTICAST, .qkey = QKEY}};

	OK(roi_ah_create(domain, &(roi_route){.gid = group}, &request.datagram.ah));
	post_receive(end, end_sge(end, 64, 64));
	OK(roi_post_send(end->qp, &request, 1, NULL));
	assert_int_equal(next_completion(end->cq).length, ROI_DATAGRAM_HEADER + length);
	OK(roi_ah_destroy(request.datagram.ah));
}

/* Each sender hears itself, and the first would have heard the second before that. */
static void multicast_stays_on_its_device(void **state)
{
	roi_gid group = gid_of("239.1.1.2");
	struct pair pair;

	(void)state;
	open_pair(&pair, ROI_QP_UD);
	OK(roi_qp_start_datagrams(pair.a.qp, QKEY));
	OK(roi_qp_start_datagrams(pair.b.qp, QKEY));
	OK(roi_multicast_attach(pair.a.qp, &group));
	OK(roi_multicast_attach(pair.b.qp, &group));
	post_receive(&pair.a, end_sge(&pair.a, 128, 64));
	send_to_group(&pair.b, second_pd, group, 8);
	send_to_group(&pair.a, pd, group, 4);
	OK(roi_multicast_detach(pair.a.qp, &group));
	OK(roi_multicast_detach(pair.b.qp, &group));
	pair_close(&pair);
}

static void a_lid_beyond_the_subnets_is_refused(void **state)
{
	static const uint16_t lids[] = {FIRST_LID + 0x100, FIRST_LID | 0x8000, 0xc001};
	roi_ah *ah;

	(void)state;
	for (size_t i = 0; i < sizeof(lids) / sizeof(*lids); i++) {
		EXPECT(ROI_UNREACHABLE, roi_ah_create(pd, &(roi_route){.lid = lids[i]}, &ah));
		assert_error_names("give a GID");
	}
}

static void the_manager_shows_as_the_sm_lid(void **state)
{
	(void)state;
	assert_int_equal(port_attr(device).sm_lid, FIRST_LID);
	assert_int_equal(port_attr(second).sm_lid, FIRST_LID);
}

static roi_connection *dial_near_2(roi_device *from, uint16_t port, roi_qp *qp)
{
	struct sockaddr_in address = ipv4_address(NEAR_2, port);
	roi_connection *connection;

	OK(roi_connection_create(from, NULL, &connection));
	OK(roi_connection_dial(connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = qp)));
	return connection;
}

static void a_wildcard_listener_serves_its_own_device_unless_told(void **state)
{
	struct sockaddr_in any = ipv4_address("0.0.0.0", 0);
	roi_connection *listener, *caller;
	struct pair pair;

	(void)state;
	EXPECT(ROI_ADDRESS_NOT_LOCAL, roi_listen(device, NEAR_2, 0, NULL, &listener));
	OK(roi_listen(device, NULL, 0, NULL, &listener));
	caller = dial_near_2(device, port_of(listener), NULL);
	assert_int_equal(await_event(ROI_CONNECT_FAILED_EVENT, caller).status, ROI_REJECTED);
	OK(roi_connection_destroy(caller));
	OK(roi_connection_destroy(listener));

	open_pair(&pair, ROI_QP_RC);
	OK(roi_connection_create(device,
				 &ROI_STRUCT(roi_connection_attr, .flags = ROI_CONNECTION_ANY_DEVICE),
				 &listener));
	OK(roi_connection_bind(listener, (struct sockaddr *)&any));
	OK(roi_connection_listen(listener, 1));
	pair.a.connection = dial_near_2(device, port_of(listener), pair.a.qp);
	OK(roi_next_request(listener, PATIENCE_MS, &pair.b.connection));
	OK(roi_connection_accept(pair.b.connection, &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp)));
	await_event(ROI_CONNECTED_EVENT, NULL);
	await_event(ROI_CONNECTED_EVENT, NULL);
	send_across(&pair.a, &pair.b);
	pair_close(&pair);
	OK(roi_connection_destroy(listener));
}

static void assert_address(const struct sockaddr_storage *address, const char *text)
{
	struct sockaddr_in found;

	memcpy(&found, address, sizeof(found));
	assert_string_equal(inet_ntoa(found.sin_addr), text);
}

static void paths_and_connections_start_at_the_devices_interface(void **state)
{
	struct sockaddr_in far = ipv4_address(FAR, FAR_PORT);
	roi_connection_info info = ROI_STRUCT(roi_connection_info);
	roi_path path = ROI_STRUCT(roi_path);
	struct sockaddr_storage source;
	uint16_t partition = DEFAULT_KEY;
	struct pair pair;

	(void)state;
	EXPECT(ROI_UNREACHABLE, roi_path_query(second, 0, (struct sockaddr *)&far, &path));
	assert_true(IP("route add default via " FAR_2));
	OK(roi_path_query(second, 0, (struct sockaddr *)&far, &path));
	assert_string_equal(path.interface, "near2");
	OK(roi_route_source(second, 0, (struct sockaddr *)&far, &source));
	assert_address(&source, NEAR_2);
	open_pair(&pair, ROI_QP_RC);
	OK(roi_connect(second, FAR, FAR_PORT, NULL,
		       &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp, .private_data = &partition,
				   .private_data_length = sizeof(partition)),
		       &pair.b.connection));
	OK(roi_connection_query(pair.b.connection, &info));
	assert_address(&info.local, NEAR_2);
	pair_close(&pair);
	assert_true(IP("route del default"));
}

static uint16_t pkey_at(roi_device *of, uint32_t index)
{
	uint16_t pkey;

	OK(roi_pkey_query(of, index, &pkey));
	return pkey;
}

/* The next device to hear that its partitions have changed. */
static roi_device *await_new_keys(void)
{
	for (;;) {
		roi_event event = await_event(ROI_PORT_CHANGE_EVENT, NULL);

		if (event.port_changes & ROI_PORT_CHANGE_PKEY)
			return event.device;
	}
}

static void each_device_has_the_partitions_of_its_addresses(void **state)
{
	roi_path path = ROI_STRUCT(roi_path);
	roi_gid far = gid_of(FAR_2);

	(void)state;
	manager_reload(BLUE "full = " NEAR_2);
	assert_ptr_equal(await_new_keys(), second);
	assert_int_equal(pkey_at(second, 1), FULL | BLUE_KEY);
	assert_int_equal(pkey_at(device, 1), 0);

	/* One that is not open has its own as soon as it is. */
	close_second();
	manager_reload("[partition default]\nkey = 0x7fff\nfull = " NEAR ", " FAR_2 "\n" RED
		       "full = " NEAR ", " FAR_2 "\nlimited = " NEAR_2);
	assert_ptr_equal(await_new_keys(), device);
	open_second();
	assert_int_equal(pkey_at(device, 1), FULL | RED_KEY);
	assert_int_equal(pkey_at(second, 0), RED_KEY);
	assert_int_equal(pkey_at(second, 1), 0);
	OK(roi_path_by_gid(second, &far, 0, PATIENCE_MS, &path));
	assert_int_equal(path.pkey, FULL | RED_KEY);
}

static void assert_only_source(roi_device *of, uint16_t pkey, const char *address)
{
	roi_source_filter filter = ROI_STRUCT(roi_source_filter, .pkey = pkey);
	roi_source *sources;
	uint32_t count;

	EXPECT(address ? ROI_OK : ROI_NOT_FOUND, roi_source_query(of, &filter, &sources, &count));
	if (!address)
		return;
	assert_int_equal(count, 1);
	assert_address(&sources[0].address, address);
	roi_source_free(sources);
}

static void the_partition_key_selects_source_addresses(void **state)
{
	roi_node node = ROI_STRUCT(roi_node);
	roi_gid added = gid_of("192.0.2.50");

	(void)state;
	assert_true(IP("address add 192.0.2.50/24 dev near"));
	await_port_changes(ROI_PORT_CHANGE_SGID);
	OK(roi_node_query(device, &added, PATIENCE_MS, &node));
	manager_reload(BLUE "full = " NEAR "\n" RED "limited = 192.0.2.50, " NEAR_2);
	await_new_keys();
	assert_only_source(device, BLUE_KEY, NEAR);
	assert_only_source(device, FULL | RED_KEY, "192.0.2.50");
	assert_only_source(second, BLUE_KEY, NULL);
	assert_only_source(second, RED_KEY, NEAR_2);
	assert_only_source(second, DEFAULT_KEY, NEAR_2);
	assert_only_source(second, 0, NEAR_2);
	assert_true(IP("address del 192.0.2.50/24 dev near"));
}

static void a_service_is_offered_at_its_devices_address(void **state)
{
	roi_service service = ROI_STRUCT(roi_service, .name = "mine", .port = 7);
	roi_gid own = gid_of(NEAR_2);

	(void)state;
	OK(roi_service_register(second, &service, PATIENCE_MS));
	OK(roi_service_query(device, "mine", PATIENCE_MS, &service));
	assert_memory_equal(&service.gid, &own, sizeof(own));
}

#define PAIR_TEST(test) cmocka_unit_test_setup_teardown(test, open_both, close_both)

static int run_all(void)
{
	const struct CMUnitTest tests[] = {
		PAIR_TEST(queue_pairs_of_two_devices_connect_by_lid),
		PAIR_TEST(a_datagram_has_a_header_only_if_it_was_sent_to_a_gid),
		PAIR_TEST(multicast_stays_on_its_device),
		PAIR_TEST(a_lid_beyond_the_subnets_is_refused),
		PAIR_TEST(the_manager_shows_as_the_sm_lid),
		PAIR_TEST(a_wildcard_listener_serves_its_own_device_unless_told),
		PAIR_TEST(paths_and_connections_start_at_the_devices_interface),
		PAIR_TEST(a_service_is_offered_at_its_devices_address),
		PAIR_TEST(each_device_has_the_partitions_of_its_addresses),
		PAIR_TEST(the_partition_key_selects_source_addresses),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(int argc, char **argv)
{
	bool is_remote = argc > 1 && !strcmp(argv[1], "remote");

	setenv("ROI_NICS", is_remote ? "" : "roi0=near,roi1=near2", 1);
	setenv("ROI_PROFILE", "ib", 1);
	return lab_main(argc, argv, run_all);
}
