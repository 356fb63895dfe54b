/* A Send that finds no receive: waiting, replay, and giving up. */
#include "fixture/fixture.h"

#include <signal.h>

TEST(send_waits_for_a_receive)
{
	pair(.size = LONG);
	post(a, IBV_WR_SEND, .length = LONG);
	nothing_completes(a);
	untouched(b);
	receive(b, .length = LONG);
	received(b, 0, LONG);
	done(a, 0);
	landed(b, 0, a, 0, LONG);
}

TEST(write_with_immediate_waits_for_a_receive)
{
	pair(.size = LONG);
	post(a, IBV_WR_RDMA_WRITE_WITH_IMM, .length = LONG);
	nothing_completes(a);
	receive(b);
	received(b, 0, LONG);
	done(a, 0);
	landed(b, 0, a, 0, LONG);
}

TEST(requests_behind_a_waiting_send_wait_too)
{
	pair(.size = MIB);
	post(a, IBV_WR_SEND, .id = 1);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .at = 64, .remote_at = 64, .length = MIB - 64);
	post(a, IBV_WR_RDMA_READ, .id = 3, .length = 8);
	nothing_completes(a);
	untouched(a);
	untouched(b);
	receive(b);
	for (int id = 1; id <= 3; id++)
		done(a, id);
	landed(b, 64, a, 64, MIB - 64);
	landed(a, 0, b, 0, 8);
}

TEST(requests_before_a_waiting_send_complete)
{
	pair(.size = LONG + 8);
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .at = LONG, .remote_at = LONG, .length = 8);
	post(a, IBV_WR_SEND, .id = 3);
	done(a, 1);
	done(a, 2);
	landed(a, 0, b, 0, LONG);
	landed(b, LONG, a, LONG, 8);
	nothing_completes(a);
	receive(b);
	done(a, 3);
}

TEST(other_direction_flows_while_a_send_waits)
{
	pair();
	post(a, IBV_WR_SEND, .id = 1);
	nothing_completes(a);
	carries(b);
	post(b, IBV_WR_RDMA_READ, .id = 2, .length = 100);
	done(b, 2);
	landed(b, 0, a, 0, 100);
	receive(b);
	done(a, 1);
}

TEST(replay_runs_each_request_once)
{
	enum { ROUNDS = 20, RESULTS = 1024, READS = 2048, MESSAGES = 4096 };
	pair();
	store_word(b, 0, 0);
	for (size_t i = 0; i < ROUNDS; i++) {
		post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 3 * i, .at = RESULTS + 8 * i, .add = 1);
		post(a, IBV_WR_SEND, .id = 3 * i + 1, .at = MESSAGES + 8 * i, .length = 8);
		post(a, IBV_WR_RDMA_READ, .id = 3 * i + 2, .at = READS + 8 * i,
		     .remote_at = MESSAGES + 8 * i, .length = 8);
	}
	for (size_t i = 0; i < ROUNDS; i++) {
		done(a, 3 * i);
		holds_word(a, RESULTS + 8 * i, i);
		holds_word(b, 0, i + 1);
		receive(b, .id = i, .at = MESSAGES + 8 * i, .length = 8);
		received(b, i, 8);
		done(a, 3 * i + 1);
		done(a, 3 * i + 2);
	}
	landed(b, MESSAGES, a, MESSAGES, 8 * ROUNDS);
	landed(a, READS, a, MESSAGES, 8 * ROUNDS);
}

TEST(both_ends_may_wait_at_once)
{
	pair(.size = 2 * MIB);
	for (int i = 0; i < 8; i++) {
		post(a, IBV_WR_SEND, .id = i, .at = i, .length = MIB - 8);
		post(b, IBV_WR_SEND, .id = i, .at = i, .length = MIB - 8);
	}
	for (int i = 0; i < 16; i++) {
		struct end *end = i % 2 ? a : b;
		receive(end, .at = MIB, .length = MIB);
		received(end, 0, MIB - 8);
		landed(end, MIB, end->peer, i / 2, MIB - 8);
		done(end->peer, i / 2);
	}
}

TEST(rnr_retry_zero_fails_the_send)
{
	pair(.impatient = true, .rnr_retry = 0);
	post(a, IBV_WR_RDMA_WRITE, .id = 1);
	post(a, IBV_WR_SEND, .id = 2);
	post(a, IBV_WR_RDMA_WRITE, .id = 3, .length = 8);
	done(a, 1);
	failed(a, 2, IBV_WC_RNR_RETRY_EXC_ERR);
	failed(a, 3, IBV_WC_WR_FLUSH_ERR);
	receive(b);
	assert_int_equal(state_of(b), IBV_QPS_RTS);
	/* This fails only behind all that `a` has sent, and the receive is still there to be flushed.
	 */
	post(b, IBV_WR_RDMA_READ, .id = 4);
	failed(b, 4, IBV_WC_RETRY_EXC_ERR);
	receive_failed(b, 0, IBV_WC_WR_FLUSH_ERR);
}

TEST(rnr_retry_zero_is_harmless_with_receives_posted)
{
	pair(.impatient = true, .rnr_retry = 0);
	for (int i = 0; i < 100; i++)
		carries(a);
}

TEST(finite_rnr_retry_waits_at_least_50_ms)
{
	pair(.impatient = true, .rnr_retry = 1);
	carries(a);
	uint64_t start = now_ms();
	post(a, IBV_WR_SEND);
	failed(a, 0, IBV_WC_RNR_RETRY_EXC_ERR);
	assert_true(now_ms() - start >= 50);
}

TEST(finite_rnr_retry_succeeds_when_the_receive_comes_in_time)
{
	pair(.impatient = true, .rnr_retry = 6);
	/* Code 0 is the longest timer, 655 ms. */
	struct ibv_qp_attr attr = {.min_rnr_timer = 0};
	assert_int_equal(ibv_modify_qp(b->qp, &attr, IBV_QP_MIN_RNR_TIMER), 0);
	post(a, IBV_WR_SEND);
	nothing_completes(a);
	/* Time is the subject here: this is twice the shortest wait. */
	stays_empty_for(a->send_cq, 100);
	receive(b);
	done(a, 0);
}

enum { LONGER_THAN_A_LINK_HOLDS = 32 * MIB };

static void receive_late(void)
{
	struct ibv_qp_attr attr = {.min_rnr_timer = 0};
	assert_int_equal(ibv_modify_qp(b->qp, &attr, IBV_QP_MIN_RNR_TIMER), 0);
	meet();
	meet();
	catch_up(b);
	receive(b, .length = LONGER_THAN_A_LINK_HOLDS);
	received(b, 0, LONGER_THAN_A_LINK_HOLDS);
	meet();
}

TEST(replay_may_outlast_the_rnr_timer)
{
	pair_across(receive_late, .size = LONGER_THAN_A_LINK_HOLDS, .impatient = true, .rnr_retry = 1);
	uint64_t first_word = load_word(a, 0);
	meet();
	post(a, IBV_WR_SEND, .length = LONGER_THAN_A_LINK_HOLDS);
	meet();
	for (uint64_t start = now_ms(); peek_word(b, 0) != first_word;)
		check(patient(start), "the replay did not start");
	stop_child();
	/* The timer is 655 ms. */
	usleep(700 * 1000);
	kill(child, SIGCONT);
	done(a, 0);
	meet();
	landed(b, 0, a, 0, LONGER_THAN_A_LINK_HOLDS);
}

TEST(waiting_send_fails_when_the_peer_goes)
{
	pair();
	carries(a);
	post(a, IBV_WR_SEND);
	nothing_completes(a);
	destroy_qp(b);
	failed(a, 0, IBV_WC_RETRY_EXC_ERR);
}

MAIN(CASE(send_waits_for_a_receive), CASE(write_with_immediate_waits_for_a_receive),
     CASE(requests_behind_a_waiting_send_wait_too), CASE(requests_before_a_waiting_send_complete),
     CASE(other_direction_flows_while_a_send_waits), CASE(replay_runs_each_request_once),
     CASE(both_ends_may_wait_at_once), CASE(rnr_retry_zero_fails_the_send),
     CASE(rnr_retry_zero_is_harmless_with_receives_posted), CASE(finite_rnr_retry_waits_at_least_50_ms),
     CASE(finite_rnr_retry_succeeds_when_the_receive_comes_in_time),
     CASE(replay_may_outlast_the_rnr_timer), CASE(waiting_send_fails_when_the_peer_goes))
