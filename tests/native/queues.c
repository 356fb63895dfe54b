/* What every driver's work queues must do alike. */
#include "support.h"

enum { DEPTH = 64 };

static void reopen_qp(struct end *end, roi_srq *srq, uint32_t inline_size)
{
	roi_qp_attr attr = {.size = sizeof(attr)};

	OK(roi_qp_query(end->qp, &attr, NULL));
	OK(roi_qp_destroy(end->qp));
	attr.srq = srq;
	attr.inline_size = inline_size;
	OK(roi_qp_create(pd, &attr, &end->qp));
}

static void prepare(struct end *end)
{
	OK(roi_qp_modify(end->qp,
			 &ROI_STRUCT(roi_qp_params, .state = ROI_QP_INIT,
				     .access = ROI_ACCESS_REMOTE_WRITE | ROI_ACCESS_REMOTE_READ),
			 ROI_QP_SET_STATE | ROI_QP_SET_PKEY_INDEX | ROI_QP_SET_PORT |
				 ROI_QP_SET_ACCESS));
}

static void move_to(struct end *end, roi_qp_state state)
{
	OK(roi_qp_modify(end->qp, &ROI_STRUCT(roi_qp_params, .state = state), ROI_QP_SET_STATE));
}

static void aim(struct end *end, const struct end *peer, roi_qp_type type)
{
	roi_qp_params params = ROI_STRUCT(roi_qp_params, .state = ROI_QP_RTR, .route = home_route,
					  .path_mtu = 1024, .peer_qp_number = roi_qp_number(peer->qp),
					  .read_depth = 1, .peer_read_depth = 1, .timeout = 14,
					  .retry_count = 7, .rnr_retry = ROI_RNR_FOREVER);
	uint32_t to_receive = ROI_QP_SET_STATE | ROI_QP_SET_ROUTE | ROI_QP_SET_PATH_MTU |
			      ROI_QP_SET_PEER_QP_NUMBER | ROI_QP_SET_RECEIVE_PSN;
	uint32_t to_send = ROI_QP_SET_STATE | ROI_QP_SET_SEND_PSN;

	if (type == ROI_QP_RC) {
		to_receive |= ROI_QP_SET_PEER_READ_DEPTH | ROI_QP_SET_MIN_RNR_TIMER;
		to_send |= ROI_QP_SET_TIMEOUT | ROI_QP_SET_RETRY_COUNT | ROI_QP_SET_RNR_RETRY |
			   ROI_QP_SET_READ_DEPTH;
	}
	prepare(end);
	OK(roi_qp_modify(end->qp, &params, to_receive));
	params.state = ROI_QP_RTS;
	OK(roi_qp_modify(end->qp, &params, to_send));
}

static void send_by_hand(roi_qp_type type)
{
	struct pair pair;
	roi_qp_params params = {.size = sizeof(params)};

	end_open(&pair.a, type, NULL);
	end_open(&pair.b, type, NULL);
	aim(&pair.a, &pair.b, type);
	aim(&pair.b, &pair.a, type);
	OK(roi_qp_query(pair.a.qp, NULL, &params));
	assert_int_equal(params.state, ROI_QP_RTS);
	assert_int_equal(params.peer_qp_number, roi_qp_number(pair.b.qp));
	fill(pair.a.buffer, 3000, 1);
	post_receive(&pair.b, end_sge(&pair.b, 0, 3000));
	post_send(&pair.a, end_sge(&pair.a, 0, 3000));
	assert_int_equal(next_completion(pair.a.cq).status, ROI_WC_OK);
	assert_int_equal(next_completion(pair.b.cq).length, 3000);
	assert_memory_equal(pair.a.buffer, pair.b.buffer, 3000);
	pair_close(&pair);
}

static void both_kinds_of_connection_are_made_by_hand(void **state)
{
	(void)state;
	need(ROI_HCA_UC);
	send_by_hand(ROI_QP_RC);
	send_by_hand(ROI_QP_UC);
}

static void a_send_posted_while_dialling_waits_with_its_inline_data(void **state)
{
	char text[] = "early";
	roi_sge sge = {(uintptr_t)text, sizeof(text), 0};
	roi_send send = {.flags = ROI_SEND_INLINE | ROI_SEND_IMMEDIATE,
			 .sge = &sge,
			 .sge_count = 1,
			 .immediate = 0x01020304};
	struct pair pair;
	uint16_t port;
	roi_connection *listener = listen_at_home(&port);
	struct sockaddr_in address = ipv4_address(home, port);

	(void)state;
	end_open(&pair.a, ROI_QP_RC, NULL);
	end_open(&pair.b, ROI_QP_RC, NULL);
	reopen_qp(&pair.a, NULL, sizeof(text));
	OK(roi_connection_create(device, NULL, &pair.a.connection));
	OK(roi_connection_dial(pair.a.connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = pair.a.qp)));
	OK(roi_post_send(pair.a.qp, &send, 1, NULL));
	text[0] = 'x';
	OK(roi_next_request(listener, PATIENCE_MS, &pair.b.connection));
	OK(roi_connection_accept(pair.b.connection, &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp)));
	post_receive(&pair.b, end_sge(&pair.b, 0, sizeof(text)));
	assert_int_equal(next_completion(pair.b.cq).immediate, 0x01020304);
	assert_string_equal((char *)pair.b.buffer, "early");
	OK(roi_connection_destroy(listener));
	pair_close(&pair);
}

static void a_signalled_completion_frees_the_slots_before_it(void **state)
{
	roi_send writes[DEPTH + 1] = {0};
	struct pair pair;
	uint32_t posted;

	(void)state;
	pair_open(&pair, ROI_QP_RC);
	for (int i = 0; i <= DEPTH; i++)
		writes[i] = (roi_send){.id = i, .opcode = ROI_OP_WRITE};
	writes[DEPTH - 1].flags = ROI_SEND_SIGNALED;
	for (int round = 0; round < 3; round++) {
		OK(roi_post_send(pair.a.qp, writes, DEPTH - 1, NULL));
		EXPECT(ROI_QUEUE_FULL, roi_post_send(pair.a.qp, writes + DEPTH - 1, 2, &posted));
		assert_int_equal(posted, 1);
		assert_int_equal(next_completion(pair.a.cq).id, DEPTH - 1);
	}
	pair_close(&pair);
}

static void an_array_is_posted_up_to_a_refusal_or_not_at_all(void **state)
{
	roi_send requests[] = {{.id = 1, .flags = ROI_SEND_SIGNALED | ROI_SEND_ALL_OR_NONE},
			       {.opcode = ROI_OP_RECEIVE}};
	struct pair pair;
	uint32_t posted;

	(void)state;
	need_soft_driver();
	pair_open(&pair, ROI_QP_RC);
	post_receive(&pair.b, end_sge(&pair.b, 0, 8));
	EXPECT(ROI_INVALID, roi_post_send(pair.a.qp, requests, 2, &posted));
	assert_int_equal(posted, 0);
	requests[0] = (roi_send){.id = 2, .flags = ROI_SEND_SIGNALED};
	EXPECT(ROI_INVALID, roi_post_send(pair.a.qp, requests, 2, &posted));
	assert_int_equal(posted, 1);
	assert_int_equal(next_completion(pair.a.cq).id, 2);
	pair_close(&pair);
}

static void atomics_return_the_old_value(void **state)
{
	static uint64_t counter;
	struct pair pair;
	roi_mr *mr;

	(void)state;
	need(ROI_HCA_ATOMICS);
	pair_open(&pair, ROI_QP_RC);
	counter = 5;
	OK(roi_mr_register(pd,
			   &ROI_STRUCT(roi_mr_attr, .address = &counter, .length = sizeof(counter),
				       .access = ALL_RIGHTS | ROI_ACCESS_REMOTE_ATOMIC),
			   &mr));

	roi_sge result = end_sge(&pair.a, 0, sizeof(counter));
	roi_send request = {.opcode = ROI_OP_FETCH_ADD,
			    .sge = &result,
			    .sge_count = 1,
			    .remote_key = roi_mr_remote_key(mr),
			    .remote_address = (uintptr_t)&counter,
			    .atomic = {.operand = 2, .compare = 7}};

	assert_int_equal(perform(&pair.a, request), ROI_WC_OK);
	assert_memory_equal(pair.a.buffer, &(uint64_t){5}, sizeof(counter));
	request.opcode = ROI_OP_COMPARE_SWAP;
	assert_int_equal(perform(&pair.a, request), ROI_WC_OK);
	assert_memory_equal(pair.a.buffer, &(uint64_t){7}, sizeof(counter));
	OK(roi_mr_deregister(mr));
	assert_int_equal(counter, 2);
	pair_close(&pair);
}

static void a_shared_receive_names_its_queue_pair(void **state)
{
	struct pair pair;
	roi_srq *srq;

	(void)state;
	need(ROI_HCA_SRQ);
	OK(roi_srq_create(pd, &ROI_STRUCT(roi_srq_attr, .requests = 2, .sge = 1), &srq));
	end_open(&pair.a, ROI_QP_RC, NULL);
	end_open(&pair.b, ROI_QP_RC, NULL);
	reopen_qp(&pair.b, srq, 0);
	pair_connect(&pair);
	for (uint64_t id = 0; id < 5; id++) {
		roi_sge sge = end_sge(&pair.b, 0, 8);

		OK(roi_srq_post(srq, &(roi_receive){.id = id, .sge = &sge, .sge_count = 1}, 1, NULL));
		post_send(&pair.a, end_sge(&pair.a, 0, 8));

		roi_completion completion = next_completion(pair.b.cq);

		assert_int_equal(completion.id, id);
		assert_ptr_equal(completion.qp_context, &pair.b);
	}
	pair_close(&pair);
	OK(roi_srq_destroy(srq));
}

static void destroying_a_queue_pair_removes_only_its_completions(void **state)
{
	roi_qp_attr attr = {.size = sizeof(attr)};
	struct end kept, doomed;
	roi_completion completion;

	(void)state;
	end_open(&kept, ROI_QP_RC, NULL);
	doomed = kept;
	OK(roi_qp_query(kept.qp, &attr, NULL));
	OK(roi_qp_create(pd, &attr, &doomed.qp));
	for (struct end **end = (struct end *[]){&doomed, &kept, NULL}; *end; end++) {
		prepare(*end);
		post_receive(*end, end_sge(*end, 0, 8));
		post_receive(*end, end_sge(*end, 0, 8));
		move_to(*end, ROI_QP_ERROR);
	}
	OK(roi_qp_destroy(doomed.qp));
	for (int i = 0; i < 2; i++) {
		completion = next_completion(kept.cq);
		assert_int_equal(completion.qp_number, roi_qp_number(kept.qp));
		assert_int_equal(completion.status, ROI_WC_FLUSHED);
		assert_int_equal(completion.opcode, ROI_OP_RECEIVE);
	}
	EXPECT(ROI_TIMEOUT, roi_cq_wait(kept.cq, 0, &completion));
	end_close(&kept);
}

static void failover_is_granted_only_by_a_device_that_has_it(void **state)
{
	roi_qp_attr attr = {.size = sizeof(attr)};
	struct end end;
	roi_qp *qp;

	(void)state;
	end_open(&end, ROI_QP_RC, NULL);
	OK(roi_qp_query(end.qp, &attr, NULL));
	attr.flags |= ROI_QP_FAILOVER;
	EXPECT(ROI_INVALID, roi_qp_create(NULL, &attr, &qp));
	if (limits.flags & ROI_HCA_PATH_MIGRATION) {
		OK(roi_qp_create(pd, &attr, &qp));
		OK(roi_qp_destroy(qp));
	} else {
		EXPECT(ROI_NOT_SUPPORTED, roi_qp_create(pd, &attr, &qp));
	}
	end_close(&end);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(both_kinds_of_connection_are_made_by_hand),
		DEVICE_TEST(a_send_posted_while_dialling_waits_with_its_inline_data),
		DEVICE_TEST(a_signalled_completion_frees_the_slots_before_it),
		DEVICE_TEST(an_array_is_posted_up_to_a_refusal_or_not_at_all),
		DEVICE_TEST(atomics_return_the_old_value),
		DEVICE_TEST(a_shared_receive_names_its_queue_pair),
		DEVICE_TEST(destroying_a_queue_pair_removes_only_its_completions),
		DEVICE_TEST(failover_is_granted_only_by_a_device_that_has_it),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
