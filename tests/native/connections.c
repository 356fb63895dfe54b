/* Connecting by name and by address, and the events of a connection. */
#include "../asleep.h"
#include "support.h"

#include <pthread.h>

struct server {
	roi_connection *listener;
	struct end end;
	bool rejects;
	roi_connection_info request;
	roi_status outcome;
	pthread_t thread;
};

static void *answer(void *argument)
{
	struct server *server = argument;
	roi_connect_params params = ROI_STRUCT(roi_connect_params, .qp = server->end.qp,
					       .private_data = "welcome", .private_data_length = 8);

	server->request.size = sizeof(server->request);
	if (roi_next_request(server->listener, PATIENCE_MS, &server->end.connection) ||
	    roi_connection_query(server->end.connection, &server->request))
		return NULL;
	if (server->rejects)
		roi_connection_reject(server->end.connection, NULL, 0);
	else
		server->outcome = roi_accept(server->end.connection, &params);
	return NULL;
}

static uint16_t start_server(struct server *server)
{
	uint16_t port;

	server->listener = listen_at_home(&port);
	end_open(&server->end, ROI_QP_RC, NULL);
	pthread_create(&server->thread, NULL, answer, server);
	return port;
}

static void close_server(struct server *server)
{
	OK(roi_connection_destroy(server->listener));
	end_close(&server->end);
}

static roi_status connect_end(struct end *end, const char *host, uint16_t port)
{
	roi_connect_params params = ROI_STRUCT(roi_connect_params, .qp = end->qp,
					       .private_data = "hello", .private_data_length = 6);

	return roi_connect(device, host, port, NULL, &params, &end->connection);
}

static void one_call_connects_by_name(void **state)
{
	roi_connection_info info = {.size = sizeof(info)};
	struct server server = {0};
	uint16_t port = start_server(&server);
	struct end end;

	(void)state;
	end_open(&end, ROI_QP_RC, NULL);
	OK(connect_end(&end, strcmp(home, "127.0.0.1") ? home : "localhost", port));
	pthread_join(server.thread, NULL);
	OK(server.outcome);
	EXPECT(ROI_TIMEOUT, roi_event_get(client, 0, &(roi_event){.size = sizeof(roi_event)}));
	EXPECT(ROI_BAD_STATE, roi_accept(server.end.connection, &ROI_STRUCT(roi_connect_params)));
	EXPECT(ROI_BAD_STATE, roi_accept(server.listener, &ROI_STRUCT(roi_connect_params)));
	OK(roi_connection_query(end.connection, &info));
	assert_string_equal((char *)info.private_data, "welcome");
	assert_string_equal((char *)server.request.private_data, "hello");

	fill(end.buffer, BUFFER_SIZE, 1);
	assert_int_equal(transfer(&end, ROI_OP_WRITE, end_sge(&end, 0, BUFFER_SIZE),
				  (uintptr_t)server.end.buffer, roi_mr_remote_key(server.end.mr)),
			 ROI_WC_OK);
	OK(roi_connection_disconnect(end.connection));
	await_event(ROI_DISCONNECTED_EVENT, server.end.connection);
	assert_memory_equal(server.end.buffer, end.buffer, BUFFER_SIZE);
	end_close(&end);
	close_server(&server);
}

static void accepting_a_caller_that_has_gone_fails(void **state)
{
	uint16_t port;
	struct pair pair;

	(void)state;
	need_soft_driver();

	roi_connection *listener = listen_at_home(&port);
	struct sockaddr_in address = ipv4_address(home, port);

	end_open(&pair.a, ROI_QP_RC, NULL);
	end_open(&pair.b, ROI_QP_RC, NULL);
	OK(roi_connection_create(device, NULL, &pair.a.connection));
	OK(roi_connection_dial(pair.a.connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = pair.a.qp)));
	OK(roi_next_request(listener, PATIENCE_MS, &pair.b.connection));
	end_close(&pair.a);
	assert_int_not_equal(
		roi_accept(pair.b.connection, &ROI_STRUCT(roi_connect_params, .qp = pair.b.qp)),
		ROI_OK);
	end_close(&pair.b);
	OK(roi_connection_destroy(listener));
}

static void a_failed_connect_says_why_and_can_be_repeated(void **state)
{
	struct server refusing = {.rejects = true}, willing = {0};
	struct end end;

	(void)state;
	end_open(&end, ROI_QP_RC, NULL);
	EXPECT(ROI_NOT_FOUND, connect_end(&end, "", 1));
	EXPECT(ROI_REJECTED, connect_end(&end, home, start_server(&refusing)));
	assert_error_names(home);
	pthread_join(refusing.thread, NULL);
	OK(connect_end(&end, home, start_server(&willing)));
	pthread_join(willing.thread, NULL);
	end_close(&end);
	close_server(&refusing);
	close_server(&willing);
}

static void a_port_in_use_is_refused(void **state)
{
	uint16_t port;
	roi_connection *listener = listen_at_home(&port), *other;

	(void)state;
	EXPECT(ROI_ADDRESS_IN_USE, roi_listen(device, home, port, NULL, &other));
	EXPECT(ROI_TIMEOUT, roi_next_request(listener, 1, &other));
	OK(roi_connection_destroy(listener));
}

static void dial(struct end *end, uint16_t port)
{
	struct sockaddr_in address = ipv4_address(home, port);

	end_open(end, ROI_QP_RC, NULL);
	OK(roi_connection_create(device, &ROI_STRUCT(roi_connection_attr, .context = end),
				 &end->connection));
	OK(roi_connection_dial(end->connection, (struct sockaddr *)&address,
			       &ROI_STRUCT(roi_connect_params, .qp = end->qp)));
}

static void a_request_carries_its_listener_and_context(void **state)
{
	uint16_t port;
	roi_connection *listener = listen_at_home(&port);
	struct end end;

	(void)state;
	roi_connection_set_context(listener, &port);
	dial(&end, port);

	roi_event event = await_event(ROI_CONNECT_REQUEST_EVENT, NULL);
	assert_ptr_equal(event.listener, listener);
	assert_ptr_equal(event.context, &port);
	OK(roi_connection_destroy(event.connection));
	event = await_event(ROI_CONNECT_FAILED_EVENT, end.connection);
	assert_int_equal(event.status, ROI_REJECTED);
	assert_ptr_equal(event.context, &end);
	OK(roi_connection_destroy(listener));
	end_close(&end);
}

static void undelivered_requests_die_with_their_listener(void **state)
{
	roi_event event = {.size = sizeof(event)};
	uint16_t port;
	roi_connection *listener = listen_at_home(&port);
	struct end end;

	(void)state;
	dial(&end, port);
	assert_true(readable_within(roi_event_fd(client), PATIENCE_MS));
	OK(roi_connection_destroy(listener));
	do {
		OK(roi_event_get(client, PATIENCE_MS, &event));
		assert_int_not_equal(event.code, ROI_CONNECT_REQUEST_EVENT);
	} while (event.code != ROI_CONNECT_FAILED_EVENT);
	assert_int_equal(event.status, ROI_REJECTED);
	end_close(&end);
}

static void only_a_listener_has_requests(void **state)
{
	roi_connection *idle, *request;

	(void)state;
	OK(roi_connection_create(device, NULL, &idle));
	EXPECT(ROI_BAD_STATE, roi_next_request(idle, ROI_FOREVER, &request));
	OK(roi_connection_destroy(idle));
}

static void too_much_private_data_is_refused(void **state)
{
	static const char data[1024];
	roi_connection *connection;
	uint16_t port;
	roi_connection *listener = listen_at_home(&port);
	roi_connect_params params = ROI_STRUCT(roi_connect_params, .private_data = data,
					       .private_data_length = limits.max_private_data + 1);

	(void)state;
	EXPECT(ROI_LIMIT, roi_connect(device, home, port, NULL, &params, &connection));
	assert_error_names("private_data_length");
	OK(roi_connection_destroy(listener));
}

static void *send_late(void *end)
{
	atomic_int main_thread = getpid();

	falls_asleep(&main_thread);
	post_send(end, end_sge(end, 0, 5));
	return NULL;
}

static void waiting_sleeps_until_a_completion_or_the_deadline(void **state)
{
	roi_completion completion;
	struct pair pair;
	pthread_t thread;

	(void)state;
	pair_open(&pair, ROI_QP_RC);
	post_receive(&pair.b, end_sge(&pair.b, 0, 16));
	EXPECT(ROI_TIMEOUT, roi_cq_wait(pair.b.cq, 0, &completion));
	EXPECT(ROI_TIMEOUT, roi_cq_wait(pair.b.cq, 5, &completion));
	pthread_create(&thread, NULL, send_late, &pair.a);
	OK(roi_cq_wait(pair.b.cq, ROI_FOREVER, &completion));
	assert_int_equal(completion.length, 5);
	assert_ptr_equal(completion.qp_context, &pair.b);
	pthread_join(thread, NULL);
	pair_close(&pair);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		DEVICE_TEST(one_call_connects_by_name),
		DEVICE_TEST(a_failed_connect_says_why_and_can_be_repeated),
		DEVICE_TEST(accepting_a_caller_that_has_gone_fails),
		DEVICE_TEST(a_port_in_use_is_refused),
		DEVICE_TEST(a_request_carries_its_listener_and_context),
		DEVICE_TEST(undelivered_requests_die_with_their_listener),
		DEVICE_TEST(only_a_listener_has_requests),
		DEVICE_TEST(too_much_private_data_is_refused),
		DEVICE_TEST(waiting_sleeps_until_a_completion_or_the_deadline),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
