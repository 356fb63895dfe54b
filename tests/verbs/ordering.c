/* The order of effects and of completions, signalling, and the slots of the send queue. */
#include "fixture/fixture.h"

#include <pthread.h>

TEST(requests_complete_in_the_order_posted)
{
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_READ, IBV_WR_SEND, IBV_WR_RDMA_WRITE};
	pair(.size = 3 * MIB);
	for (uint32_t i = 0; i < 60; i++) {
		uint32_t length = i % 4 ? i : MIB;
		size_t at = (size_t)i % 3 * MIB;
		if (opcodes[i % 3] == IBV_WR_SEND)
			receive(b, .id = i, .at = at, .length = length);
		post(a, opcodes[i % 3], .id = i, .at = at, .remote_at = at, .length = length);
	}
	for (uint32_t i = 0; i < 60; i++)
		done(a, i);
	for (uint32_t i = 1; i < 60; i += 3)
		received(b, i, i % 4 ? i : MIB);
	landed(a, 0, b, 0, MIB);
	landed(b, MIB, a, MIB, 2 * MIB);
}

TEST(send_is_delivered_after_earlier_writes)
{
	pair(.size = LONG);
	receive(b);
	post(a, IBV_WR_RDMA_WRITE, .length = LONG, .unsignalled = true);
	post(a, IBV_WR_SEND);
	received(b, 0, 0);
	landed(b, 0, a, 0, LONG);
}

TEST(later_write_wins)
{
	pair(.size = LONG + 64);
	carries(a);
	/* Long and short ones alternate, since a link may carry them in different ways. */
	for (uint32_t i = 0; i < 8; i++)
		post(a, IBV_WR_RDMA_WRITE, .id = i, .at = i, .length = i % 2 ? 32 : LONG);
	for (uint32_t i = 0; i < 8; i++)
		done(a, i);
	landed(b, 0, a, 7, 32);
	landed(b, 32, a, 6 + 32, LONG - 32);
}

TEST(read_sees_earlier_writes)
{
	pair(.size = 2 * LONG);
	post(a, IBV_WR_RDMA_WRITE, .length = LONG, .unsignalled = true);
	post(a, IBV_WR_RDMA_READ, .at = LONG, .length = LONG);
	done(a, 0);
	landed(b, 0, a, 0, LONG);
	landed(a, LONG, a, 0, LONG);
}

TEST(fenced_write_leaves_an_earlier_read_its_data)
{
	pair(.size = LONG + 8);
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .flags = IBV_SEND_FENCE, .at = LONG, .remote_at = LONG - 8,
	     .length = 8);
	done(a, 1);
	done(a, 2);
	landed(a, 0, b, 0, LONG);
	landed(b, LONG - 8, a, LONG, 8);
}

TEST(fenced_send_forwards_what_a_read_fetched)
{
	pair(.size = LONG + 100);
	receive(b, .at = LONG, .length = 100);
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = LONG);
	post(a, IBV_WR_SEND, .id = 2, .flags = IBV_SEND_FENCE, .at = LONG - 100, .length = 100);
	done(a, 1);
	done(a, 2);
	received(b, 0, 100);
	landed(a, 0, b, 0, LONG);
	landed(b, LONG, b, LONG - 100, 100);
}

TEST(reads_beyond_the_depth_wait_their_turn)
{
	pair(.read_depth = 1);
	for (size_t i = 0; i < 64; i++)
		post(a, IBV_WR_RDMA_READ, .id = i, .at = i * KIB, .remote_at = i * KIB, .length = KIB);
	for (size_t i = 0; i < 64; i++)
		done(a, i);
	landed(a, 0, b, 0, 64 * KIB);
}

TEST(only_signalled_requests_complete)
{
	pair();
	for (int i = 0; i < 12; i++)
		post(a, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, .id = i,
		     .unsignalled = i % 5 != 4);
	done(a, 4);
	done(a, 9);
	carries(a);
}

TEST(signal_all_overrides_the_request)
{
	pair(.signal_all = true);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .unsignalled = true);
	done(a, 1);
}

static uint32_t send_depth(const struct end *end)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	assert_int_equal(ibv_query_qp(end->qp, &attr, IBV_QP_CAP, &init), 0);
	return init.cap.max_send_wr;
}

TEST(unsignalled_requests_keep_their_slots)
{
	pair(.depth = 8);
	uint32_t depth = send_depth(a);
	for (uint32_t i = 0; i < depth; i++) {
		receive(b, .id = i);
		post(a, IBV_WR_SEND, .unsignalled = true);
		received(b, i, 0);
	}
	nothing_completes(a);
	assert_int_equal(try_post(a, IBV_WR_SEND), ENOMEM);
}

TEST(signalled_completion_frees_the_slots_before_it)
{
	pair(.depth = 8);
	uint32_t depth = send_depth(a);
	for (uint32_t round = 0; round < 100; round++) {
		for (uint32_t i = 1; i <= depth; i++)
			post(a, IBV_WR_RDMA_WRITE, .id = round, .unsignalled = i < depth);
		done(a, round);
	}
}

TEST(list_is_posted_up_to_its_first_bad_request)
{
	pair();
	struct ibv_sge many[64] = {0};
	struct ibv_send_wr *bad, list[3];
	for (int i = 0; i < 3; i++)
		list[i] = (struct ibv_send_wr){.wr_id = i,
					       .next = i < 2 ? &list[i + 1] : NULL,
					       .sg_list = many,
					       .num_sge = i == 1 ? COUNT(many) : 0,
					       .opcode = IBV_WR_RDMA_WRITE,
					       .send_flags = IBV_SEND_SIGNALED};
	assert_int_equal(ibv_post_send(a->qp, list, &bad), EINVAL);
	assert_ptr_equal(bad, &list[1]);
	done(a, 0);
	carries(a);
}

/* Lists are translated in batches, so these lengths straddle the batches' sizes. */
TEST(list_of_any_length_runs_in_order_up_to_its_bad_request)
{
	static const int lengths[] = {7, 8, 9, 63, 64, 65, 150};
	struct ibv_send_wr list[151], *bad;

	pair(.depth = 256, .signal_all = true);
	for (size_t row = 0; row < COUNT(lengths); row++) {
		int good = lengths[row];

		for (int i = 0; i < good; i++)
			list[i] = (struct ibv_send_wr){
				.wr_id = i, .opcode = IBV_WR_RDMA_WRITE, .next = &list[i + 1]};
		list[good] = (struct ibv_send_wr){.opcode = IBV_WR_TSO};
		assert_int_equal(ibv_post_send(a->qp, list, &bad), EINVAL);
		assert_ptr_equal(bad, &list[good]);
		for (int i = 0; i < good; i++)
			done(a, i);
	}
}

enum { POSTERS = 2, POSTS_EACH = 600, SLOTS = 512 };

/* A Send's id is also its immediate data, and chooses its bytes. A refusal shows as a missing Send. */
static void *post_in_turn(void *first_id)
{
	for (uint32_t id = (uint32_t)(uintptr_t)first_id; id < POSTERS * POSTS_EACH; id += POSTERS) {
		uint64_t start = now_ms();

		while (try_post(a, IBV_WR_SEND_WITH_IMM, .id = id, .immediate = id,
				.at = 8 * (id % SLOTS), .length = 8,
				.flags = id % 3 ? 0 : IBV_SEND_INLINE) == ENOMEM)
			if (!patient(start))
				return NULL;
	}
	return NULL;
}

TEST(two_threads_post_to_one_queue_pair_each_in_its_own_order)
{
	pthread_t threads[POSTERS];
	uint32_t counts[POSTERS] = {0};

	pair(.depth = SLOTS);
	carries(a);
	for (size_t i = 0; i < SLOTS; i++)
		receive(b, .id = i, .at = 8 * i, .length = 8);
	for (uintptr_t i = 0; i < POSTERS; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, post_in_turn, (void *)i), 0);
	for (size_t i = 0; i < (size_t)POSTERS * POSTS_EACH; i++) {
		uint32_t id = be32toh(received(b, i, 8).imm_data);

		assert_int_equal(id / POSTERS, counts[id % POSTERS]++);
		landed(b, 8 * (i % SLOTS), a, 8 * (id % SLOTS), 8);
		receive(b, .id = i + SLOTS, .at = 8 * (i % SLOTS), .length = 8);
		done(a, id);
	}
	for (int i = 0; i < POSTERS; i++)
		pthread_join(threads[i], NULL);
	nothing_completes(a);
	is_empty(b->receive_cq);
}

MAIN(CASE(two_threads_post_to_one_queue_pair_each_in_its_own_order),
     CASE(list_of_any_length_runs_in_order_up_to_its_bad_request),
     CASE(requests_complete_in_the_order_posted), CASE(send_is_delivered_after_earlier_writes),
     CASE(later_write_wins), CASE(read_sees_earlier_writes),
     CASE(fenced_write_leaves_an_earlier_read_its_data), CASE(fenced_send_forwards_what_a_read_fetched),
     CASE(reads_beyond_the_depth_wait_their_turn), CASE(only_signalled_requests_complete),
     CASE(signal_all_overrides_the_request), CASE(unsignalled_requests_keep_their_slots),
     CASE(signalled_completion_frees_the_slots_before_it),
     CASE(list_is_posted_up_to_its_first_bad_request))
