/* DDP with no RDMAP above it. */
#include "support.h"

static struct pair pair;

static void open_streams(void)
{
	need(ROI_HCA_DDP);
	pair_open(&pair, ROI_QP_DDP);
	fill(pair.a.buffer, BUFFER_SIZE, 1);
}

static void send_message(roi_ddp_header header, uint32_t length)
{
	roi_sge sge = end_sge(&pair.a, 0, length);

	OK(roi_ddp_send(pair.a.qp, 0, &header, &sge, 1, ROI_SEND_SIGNALED));
}

static roi_ddp_header next_message(roi_completion *completion)
{
	roi_ddp_header header;

	*completion = next_completion(pair.b.cq);
	assert_true(roi_ddp_delivered(completion, &header));
	return header;
}

static void untagged_messages_keep_their_queue_order_and_bits(void **state)
{
	roi_completion completion;

	(void)state;
	open_streams();
	for (uint32_t queue = 0; queue < ROI_DDP_QUEUES; queue++) {
		roi_sge sge = end_sge(&pair.b, queue * 10000, 10000);

		OK(roi_ddp_post_buffer(pair.b.qp, queue, queue, &sge, 1));
	}
	for (uint16_t queue = ROI_DDP_QUEUES; queue-- > 0;)
		send_message((roi_ddp_header){.ulp_byte = (uint8_t)(0xf0 + queue),
					      .queue = queue,
					      .ulp_word = ~0U - queue},
			     queue * 3000U);
	for (uint32_t queue = ROI_DDP_QUEUES; queue-- > 0;) {
		roi_ddp_header header = next_message(&completion);

		assert_false(header.tagged);
		assert_int_equal(header.ulp_byte, 0xf0 + queue);
		assert_int_equal(header.ulp_word, ~0U - queue);
		assert_int_equal(completion.id, queue);
		assert_int_equal(completion.length, queue * 3000);
		assert_memory_equal(pair.b.buffer + queue * 10000, pair.a.buffer, completion.length);
	}
	completion = next_completion(pair.a.cq);
	assert_false(roi_ddp_delivered(&completion, &(roi_ddp_header){0}));
	pair_close(&pair);
}

static void a_tagged_message_is_placed_and_delivered_with_no_buffer(void **state)
{
	roi_completion completion;

	(void)state;
	open_streams();

	roi_ddp_header sent = {.tagged = true,
			       .ulp_byte = 0xa5,
			       .stag = roi_mr_remote_key(pair.b.mr),
			       .offset = (uintptr_t)pair.b.buffer + 1};
	send_message(sent, BUFFER_SIZE - 1);

	roi_ddp_header header = next_message(&completion);
	assert_true(header.tagged);
	assert_int_equal(header.ulp_byte, 0xa5);
	assert_int_equal(header.stag, sent.stag);
	assert_int_equal(completion.length, BUFFER_SIZE - 1);
	assert_memory_equal(pair.b.buffer + 1, pair.a.buffer, BUFFER_SIZE - 1);
	pair_close(&pair);
}

static void a_tagged_message_out_of_bounds_ends_the_stream(void **state)
{
	(void)state;
	open_streams();
	send_message((roi_ddp_header){.tagged = true,
				      .stag = roi_mr_remote_key(pair.b.mr),
				      .offset = (uintptr_t)pair.b.buffer + BUFFER_SIZE - 1},
		     2);
	await_event(ROI_DISCONNECTED_EVENT, pair.a.connection);
	assert_int_equal(pair.b.buffer[BUFFER_SIZE - 1], 0);
	pair_close(&pair);
}

static void misuse_is_refused(void **state)
{
	struct end plain;

	(void)state;
	open_streams();
	end_open(&plain, ROI_QP_RC, NULL);
	EXPECT(ROI_LIMIT, roi_ddp_post_buffer(pair.b.qp, 0, ROI_DDP_QUEUES, NULL, 0));
	EXPECT(ROI_LIMIT,
	       roi_ddp_send(pair.a.qp, 0, &(roi_ddp_header){.queue = ROI_DDP_QUEUES}, NULL, 0, 0));
	EXPECT(ROI_INVALID, roi_ddp_send(plain.qp, 0, &(roi_ddp_header){0}, NULL, 0, 0));
	assert_int_not_equal(roi_post_send(pair.a.qp, &(roi_send){.opcode = ROI_OP_READ}, 1, NULL),
			     ROI_OK);
	end_close(&plain);
	pair_close(&pair);
}

static void a_peer_with_roi_framing_is_refused(void **state)
{
	uint16_t port;

	(void)state;
	need(ROI_HCA_DDP);
	end_open(&pair.a, ROI_QP_RC, NULL);
	end_open(&pair.b, ROI_QP_DDP, NULL);

	roi_connection *listener = listen_at_home(&port);
	struct sockaddr_in address = ipv4_address(home, port);

	OK(roi_connection_create(device, NULL, &pair.a.connection));
	OK(roi_connection_dial(pair.a.connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = pair.a.qp)));
	OK(roi_next_request(listener, PATIENCE_MS, &pair.b.connection));
	OK(roi_connection_accept(pair.b.connection, &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp)));
	assert_int_equal(await_event(ROI_CONNECT_FAILED_EVENT, pair.b.connection).status,
			 ROI_PROTOCOL_ERROR);
	OK(roi_connection_destroy(listener));
	pair_close(&pair);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(untagged_messages_keep_their_queue_order_and_bits),
		DEVICE_TEST(a_tagged_message_is_placed_and_delivered_with_no_buffer),
		DEVICE_TEST(a_tagged_message_out_of_bounds_ends_the_stream),
		DEVICE_TEST(a_peer_with_roi_framing_is_refused),
		DEVICE_TEST(misuse_is_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
