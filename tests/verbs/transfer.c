/* Send, Write and Read on a reliable connection, when nothing goes wrong. */
#include "fixture/fixture.h"

#include <arpa/inet.h>

static const uint32_t sizes[] = {0,    1,    2,	   3,	  7,	 8,	63,    64,    65,    255, 1023,
				 1024, 4095, 4097, 16384, 32769, 64750, 65535, 65536, 65537, MIB, LONG};

TEST(send_delivers_every_size)
{
	pair(.size = LONG + 64);
	for (size_t i = 0; i < COUNT(sizes); i++) {
		receive(b, .id = i, .at = 3, .length = LONG);
		post(a, IBV_WR_SEND, .id = i, .at = i, .length = sizes[i]);
		struct ibv_wc wc = received(b, i, sizes[i]);
		assert_int_equal(wc.opcode, IBV_WC_RECV);
		assert_int_equal(wc.wc_flags & (IBV_WC_WITH_IMM | IBV_WC_WITH_INV | IBV_WC_GRH), 0);
		landed(b, 3, a, i, sizes[i]);
		untouched(b);
		wc = done(a, i);
		assert_int_equal(wc.opcode, IBV_WC_SEND);
		assert_int_equal(wc.qp_num, a->number);
	}
}

TEST(write_is_in_place_when_it_completes)
{
	pair(.size = LONG + 64);
	for (size_t i = 0; i < COUNT(sizes); i++) {
		post(a, IBV_WR_RDMA_WRITE, .id = i, .at = i, .remote_at = 5, .length = sizes[i]);
		struct ibv_wc wc = done(a, i);
		assert_int_equal(wc.opcode, IBV_WC_RDMA_WRITE);
		landed(b, 5, a, i, sizes[i]);
		untouched(b);
	}
	/* Each is the first to complete on its queue of `b`. */
	carries(a);
	carries(b);
}

TEST(read_fetches_every_size)
{
	pair(.size = LONG + 64);
	for (size_t i = 0; i < COUNT(sizes); i++) {
		post(a, IBV_WR_RDMA_READ, .id = i, .at = 1, .remote_at = i, .length = sizes[i]);
		struct ibv_wc wc = done(a, i);
		assert_int_equal(wc.opcode, IBV_WC_RDMA_READ);
		assert_int_equal(wc.byte_len, sizes[i]);
		landed(a, 1, b, i, sizes[i]);
		untouched(a);
	}
}

TEST(read_sink_needs_only_local_write)
{
	pair();
	post(a, IBV_WR_RDMA_READ, .length = 100, .local = region(a, 0, 100, IBV_ACCESS_LOCAL_WRITE));
	done(a, 0);
	landed(a, 0, b, 0, 100);
}

TEST(source_needs_no_right)
{
	pair();
	post(a, IBV_WR_RDMA_WRITE, .length = 100, .local = region(a, 0, 100, 0));
	done(a, 0);
	landed(b, 0, a, 0, 100);
}

TEST(empty_write_and_read_need_no_key)
{
	pair();
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .rkey = ~b->rkey, .remote = ADDRESS(0));
	post(a, IBV_WR_RDMA_READ, .id = 2, .rkey = ~b->rkey, .remote = ADDRESS(0));
	done(a, 1);
	done(a, 2);
}

TEST(send_gathers_and_receive_scatters)
{
	pair(.size = MIB);
	receive(b, LIST(piece(b, 500000, 1), piece(b, 9, 0), piece(b, 10, 100006),
			piece(b, 600000, 400000)));
	post(a, IBV_WR_SEND,
	     LIST(piece(a, 900000, 7), piece(a, 1, 300000), piece(a, 5, 0), piece(a, 3, 1)));
	received(b, 0, 300008);
	done(a, 0);
	landed(b, 500000, a, 900000, 1);
	landed(b, 10, a, 900001, 6);
	landed(b, 16, a, 1, 100000);
	landed(b, 600000, a, 100001, 200000);
	landed(b, 800000, a, 3, 1);
}

/* As when several connections place into one buffer at once, but without the race. */
TEST(bytes_overwritten_during_placement_are_no_error)
{
	pair(.size = MIB);
	receive(b, LIST(piece(b, 0, 200000), piece(b, 199000, 1000), piece(b, 199000, 100000)));
	post(a, IBV_WR_SEND, .length = 301000);
	received(b, 0, 301000);
	done(a, 0);
	landed(b, 0, a, 0, 199000);
	undefined(b, 199000, 100000);
}

TEST(write_gathers_and_read_scatters)
{
	pair(.size = MIB);
	post(a, IBV_WR_RDMA_WRITE, .id = 1,
	     LIST(piece(a, 400000, 3), piece(a, 0, 200000), piece(a, 7, 1)));
	done(a, 1);
	landed(b, 0, a, 400000, 3);
	landed(b, 3, a, 0, 200000);
	landed(b, 200003, a, 7, 1);

	post(a, IBV_WR_RDMA_READ, .id = 2, .remote_at = 500000,
	     LIST(piece(a, 900000, 5), piece(a, 1, 0), piece(a, 100, 300000), piece(a, 0, 1)));
	done(a, 2);
	landed(a, 900000, b, 500000, 5);
	landed(a, 100, b, 500005, 300000);
	landed(a, 0, b, 800005, 1);
}

TEST(inline_data_is_copied_at_the_post_with_no_key)
{
	char text[] = "copied at the post";
	struct ibv_sge head = {(uintptr_t)text, 6, 0},
		       tail = {(uintptr_t)text + 6, sizeof(text) - 6, 0};
	pair();
	/* With no receive yet, both can arrive only after the buffer has changed. */
	post(a, IBV_WR_SEND, .id = 1, .flags = IBV_SEND_INLINE, LIST(head, tail));
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .flags = IBV_SEND_INLINE, .remote_at = 100,
	     LIST(head, tail));
	memset(text, 0, sizeof(text));
	nothing_completes(a);
	receive(b, .length = 64);
	received(b, 0, sizeof(text));
	done(a, 1);
	done(a, 2);
	expect_bytes(b, 0, "copied at the post", sizeof(text));
	expect_bytes(b, 100, "copied at the post", sizeof(text));
}

static void expect_immediate(struct ibv_wc wc, enum ibv_wc_opcode opcode, uint32_t value)
{
	assert_int_equal(wc.opcode, opcode);
	assert_true(wc.wc_flags & IBV_WC_WITH_IMM);
	assert_int_equal(ntohl(wc.imm_data), value);
}

TEST(send_with_immediate_takes_one_receive)
{
	const uint32_t lengths[] = {0, 10, LONG};
	pair(.size = LONG);
	for (uint32_t i = 0; i < COUNT(lengths); i++) {
		receive(b, .id = i, .length = LONG);
		post(a, IBV_WR_SEND_WITH_IMM, .id = i, .length = lengths[i],
		     .immediate = 0x81020300 + i);
		expect_immediate(received(b, i, lengths[i]), IBV_WC_RECV, 0x81020300 + i);
		landed(b, 0, a, 0, lengths[i]);
		assert_int_equal(done(a, i).opcode, IBV_WC_SEND);
	}
	carries(a);
}

TEST(write_with_immediate_takes_one_receive_and_leaves_its_buffer)
{
	const uint32_t lengths[] = {0, 10, LONG};
	pair(.size = LONG + 8);
	for (uint32_t i = 0; i < COUNT(lengths); i++) {
		receive(b, .id = i, .length = i == 1 ? 0 : 8);
		post(a, IBV_WR_RDMA_WRITE_WITH_IMM, .id = i, .length = lengths[i], .remote_at = 8,
		     .immediate = i);
		expect_immediate(received(b, i, lengths[i]), IBV_WC_RECV_RDMA_WITH_IMM, i);
		landed(b, 8, a, 0, lengths[i]);
		assert_int_equal(done(a, i).opcode, IBV_WC_RDMA_WRITE);
	}
	carries(a);
}

TEST(long_messages_cross_without_deadlock)
{
	enum { ROUNDS = 8 };
	pair(.size = 3 * LONG);
	for (int i = 0; i < 2 * ROUNDS; i++) {
		struct end *end = i % 2 ? a : b;
		post(end, IBV_WR_RDMA_WRITE, .unsignalled = true, .remote_at = LONG, .length = LONG);
		post(end, IBV_WR_RDMA_READ, .id = i, .at = 2 * LONG, .length = LONG);
	}
	for (int i = 0; i < 2 * ROUNDS; i++)
		done(i % 2 ? a : b, i);
	for (size_t at = LONG; at < 3 * LONG; at += LONG) {
		landed(a, at, b, 0, LONG);
		landed(b, at, a, 0, LONG);
	}
}

TEST(extended_interface_posts_a_batch_or_nothing)
{
	pair(.send_ops = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);
	receive(b, .at = 100, .length = 10);
	qp->wr_flags = IBV_SEND_SIGNALED;

	ibv_wr_start(qp);
	ibv_wr_rdma_write(qp, b->rkey, (uintptr_t)b->memory + 200);
	ibv_wr_set_sge(qp, a->mr->lkey, (uintptr_t)a->memory, 10);
	ibv_wr_abort(qp);

	ibv_wr_start(qp);
	qp->wr_id = 1;
	ibv_wr_rdma_write(qp, b->rkey, (uintptr_t)b->memory);
	ibv_wr_set_sge(qp, a->mr->lkey, (uintptr_t)a->memory, 10);
	qp->wr_id = 2;
	ibv_wr_send(qp);
	ibv_wr_set_inline_data(qp, a->memory + 10, 10);
	assert_int_equal(ibv_wr_complete(qp), 0);
	done(a, 1);
	done(a, 2);
	received(b, 0, 10);
	landed(b, 0, a, 0, 10);
	landed(b, 100, a, 10, 10);
}

MAIN(CASE(send_delivers_every_size), CASE(write_is_in_place_when_it_completes),
     CASE(read_fetches_every_size), CASE(read_sink_needs_only_local_write), CASE(source_needs_no_right),
     CASE(empty_write_and_read_need_no_key), CASE(send_gathers_and_receive_scatters),
     CASE(bytes_overwritten_during_placement_are_no_error), CASE(write_gathers_and_read_scatters),
     CASE(inline_data_is_copied_at_the_post_with_no_key), CASE(send_with_immediate_takes_one_receive),
     CASE(write_with_immediate_takes_one_receive_and_leaves_its_buffer),
     CASE(long_messages_cross_without_deadlock), CASE(extended_interface_posts_a_batch_or_nothing))
