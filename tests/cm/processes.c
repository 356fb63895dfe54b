/* Children, and peers that die. */
#include "support.h"

#include "../quiet.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static pid_t start_child(void)
{
	pid_t child = fork_when_quiet();

	assert_int_not_equal(child, -1);
	if (child == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		/* A failed assertion must end the child, and not take it on to the next test. */
		setenv("CMOCKA_TEST_ABORT", "1", 1);
	}
	return child;
}

static void await_success(pid_t child)
{
	int status;

	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static void a_child_drops_what_it_inherited_and_disturbs_nothing(void **state)
{
	struct rdma_cm_event *event;
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	assert_true(is_readable(pair.listener.channel->fd, PATIENCE_MS));
	pid_t child = start_child();
	if (child == 0) {
		assert_fails(rdma_get_cm_event(pair.listener.channel, &event), EACCES);
		pair_close(&pair);
		_exit(0);
	}
	await_success(child);
	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	expect(&pair.server, RDMA_CM_EVENT_ESTABLISHED);
	pass_message(&pair.client, &pair.server);
	pair_close(&pair);
}

/* As a child does that is about to exec, in the memory that it shares with its parent. */
static pid_t close_in_vfork(int fd)
{
	pid_t child = vfork(); /* NOLINT */

	if (child == 0)
		_exit(close(fd)); /* NOLINT */
	return child;
}

static void a_child_of_vfork_may_close_a_channel(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
#ifndef __SANITIZE_THREAD__ /* ThreadSanitizer's vfork() is a fork() that it does not follow. */
	await_success(close_in_vfork(pair.listener.channel->fd));
#else
	(void)close_in_vfork;
#endif
	pair_join(&pair);
	pair_close(&pair);
}

/* The child connects with the device that librdmacm opened in the parent. */
static pid_t start_client(struct pair *pair, void (*then)(struct end *client))
{
	*pair = (struct pair){0};
	end_open(&pair->listener, RDMA_PS_TCP);
	end_listen(&pair->listener, "127.0.0.1");
	pid_t child = start_child();
	if (child == 0) {
		uint16_t port = port_of(&pair->listener);

		end_close(&pair->listener);
		end_open(&pair->client, RDMA_PS_TCP);
		end_resolve(&pair->client, "127.0.0.1", port);
		end_add_qp(&pair->client);
		assert_ok(rdma_connect(pair->client.id, NULL));
		expect(&pair->client, RDMA_CM_EVENT_ESTABLISHED);
		then(&pair->client);
		_exit(0);
	}
	end_take_request(&pair->server, &pair->listener);
	post_receive(&pair->server);
	assert_ok(rdma_accept(pair->server.id, NULL));
	expect(&pair->server, RDMA_CM_EVENT_ESTABLISHED);
	return child;
}

static void say_goodbye(struct end *client)
{
	post_text(client, "goodbye");
	assert_int_equal(next_completion(client).status, IBV_WC_SUCCESS);
}

static void a_peer_that_exits_after_its_completion_loses_nothing(void **state)
{
	struct pair pair;

	(void)state;
	await_success(start_client(&pair, say_goodbye));
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_SUCCESS);
	assert_string_equal(pair.server.buffer, "goodbye");
	pair_close(&pair);
}

static void a_peer_that_exits_flushes_nothing(void **state)
{
	struct ibv_wc completion;
	struct pair pair;

	(void)state;
	await_success(start_client(&pair, say_goodbye));
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_SUCCESS);
	post_receive(&pair.server);
	assert_int_equal(ibv_poll_cq(pair.server.cq, 1, &completion), 0);
	assert_ok(rdma_disconnect(pair.server.id));
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_WR_FLUSH_ERR);
	pair_close(&pair);
}

static void linger(struct end *client)
{
	say_goodbye(client);
	pause();
}

static void a_killed_peer_disconnects(void **state)
{
	struct pair pair;

	(void)state;
	pid_t child = start_client(&pair, linger);
	assert_int_equal(next_completion(&pair.server).status, IBV_WC_SUCCESS);
	assert_ok(kill(child, SIGKILL));
	assert_int_equal(waitpid(child, NULL, 0), child);
	expect(&pair.server, RDMA_CM_EVENT_DISCONNECTED);
	post_text(&pair.server, "anyone?");
	assert_int_equal(next_completion(&pair.server).status,
			 is_iwarp() ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
	assert_ok(rdma_disconnect(pair.server.id));
	pair_close(&pair);
}

static void receive_a_datagram(uint16_t port)
{
	enum { HEADER_BYTES = 40 };
	struct end end;

	end_open(&end, RDMA_PS_UDP);
	end_resolve(&end, "127.0.0.1", port);
	end_add_qp(&end);
	post_receive(&end);
	struct rdma_conn_param param = {.private_data = &end.id->qp->qp_num, .private_data_len = 4};
	assert_ok(rdma_connect(end.id, &param));
	assert_int_equal(next_completion(&end).status, IBV_WC_SUCCESS);
	assert_string_equal(end.buffer + HEADER_BYTES, "as posted");
}

/* UCX reuses such a buffer early, and on an adapter gets away with it. */
static void the_first_datagram_to_a_process_is_read_at_its_post(void **state)
{
	struct pair pair = {0};
	struct rdma_ud_param to = {.qkey = RDMA_UDP_QKEY, .ah_attr = {.is_global = 1, .port_num = 1}};

	(void)state;
	end_open(&pair.listener, RDMA_PS_UDP);
	end_listen(&pair.listener, "127.0.0.1");
	pid_t child = start_child();
	if (child == 0) {
		receive_a_datagram(port_of(&pair.listener));
		_exit(0);
	}
	struct event request = end_take_request(&pair.server, &pair.listener);
	memcpy(&to.qp_num, request.private_data, sizeof(to.qp_num));
	to.ah_attr.grh.dgid = pair.server.id->route.addr.addr.ibaddr.dgid;
	post_datagram(&pair.server, &to, "as posted");
	memset(pair.server.buffer, 0, sizeof(pair.server.buffer));
	await_success(child);
	pair_close(&pair);
}

int test_processes(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_child_drops_what_it_inherited_and_disturbs_nothing),
		cmocka_unit_test(a_child_of_vfork_may_close_a_channel),
		cmocka_unit_test(a_peer_that_exits_after_its_completion_loses_nothing),
		cmocka_unit_test(a_killed_peer_disconnects),
	};
	const struct CMUnitTest on_roce[] = {
		cmocka_unit_test(a_peer_that_exits_flushes_nothing),
		cmocka_unit_test(the_first_datagram_to_a_process_is_read_at_its_post),
	};
	int failed = cmocka_run_group_tests_name("processes", tests, NULL, NULL);

	return failed + (is_iwarp() ? 0 : cmocka_run_group_tests(on_roce, NULL, NULL));
}
