/* Requests that fail: which one, with what status, and what is left untouched. */
#include "fixture/fixture.h"

#define AT 64

enum fault {
	WRONG_KEY,
	WRONG_TAG,
	TOO_LONG,
	TOO_EARLY,
	WRAPS,
	NO_RIGHT,
	OTHER_DOMAIN,
	REVOKED,
	FAULTS
};

/* An entry for `length` bytes at AT, with one thing wrong about it. */
static struct ibv_sge faulty(struct end *end, enum fault fault, uint32_t length, unsigned right,
			     bool remote)
{
	unsigned access = ALL_RIGHTS;
	if (fault == NO_RIGHT)
		access = remote ? ALL_RIGHTS & ~right : IBV_ACCESS_REMOTE_READ;
	struct ibv_mr *mr =
		make_mr(fault == OTHER_DOMAIN ? make_pd() : pd, end->memory + AT + (fault == TOO_EARLY),
			length - (fault == TOO_LONG), access);
	struct ibv_sge sge = {(uintptr_t)end->memory + AT, length, remote ? mr->rkey : mr->lkey};
	if (fault == WRONG_KEY)
		sge.lkey ^= 0x5a5a5a00;
	if (fault == WRONG_TAG)
		sge.lkey ^= 1;
	if (fault == WRAPS)
		sge.addr = UINT64_MAX - 7;
	if (fault == REVOKED)
		assert_int_equal(destroy(mr), 0);
	return sge;
}

/* Posts a request between good ones. Those before it take effect, and the one after it does not. */
static void fails_in_its_turn(struct request request, enum ibv_wc_status status)
{
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .length = 8, .unsignalled = true);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = 8, .remote_at = 8, .length = 8);
	post(a, IBV_WR_RDMA_WRITE, .id = 3, .at = 16, .remote_at = 16, .length = 8);
	request.id = 4;
	request.unsignalled = true;
	accepted(post_request(a, request));
	post(a, IBV_WR_RDMA_WRITE, .id = 5, .at = 24, .remote_at = 24, .length = 8,
	     .unsignalled = true);
	done(a, 2);
	done(a, 3);
	assert_int_equal(failed(a, 4, status).qp_num, a->number);
	failed(a, 5, IBV_WC_WR_FLUSH_ERR);
	assert_int_equal(state_of(a), IBV_QPS_ERR);
	landed(b, 0, a, 0, 8);
	landed(a, 8, b, 8, 8);
	landed(b, 16, a, 16, 8);
}

static void refused_by_the_peer(enum ibv_wr_opcode opcode, uint32_t length, unsigned right)
{
	for (enum fault fault = 0; fault < FAULTS; fault++, start_over()) {
		pair(.size = AT + length + 8);
		struct ibv_sge target = faulty(b, fault, length, right, true);
		fails_in_its_turn(REQUEST(.opcode = opcode, .at = AT, .length = length, .add = 1,
					  .remote = &target.addr, .rkey = target.lkey),
				  IBV_WC_REM_ACCESS_ERR);
		raised(IBV_EVENT_QP_ACCESS_ERR, b->qp);
		assert_int_equal(state_of(b), IBV_QPS_ERR);
	}
}

TEST(bad_remote_target_fails_a_write)
{
	refused_by_the_peer(IBV_WR_RDMA_WRITE, 100, IBV_ACCESS_REMOTE_WRITE);
}

TEST(bad_remote_target_fails_a_long_write_before_any_byte)
{
	refused_by_the_peer(IBV_WR_RDMA_WRITE, LONG, IBV_ACCESS_REMOTE_WRITE);
}

TEST(bad_remote_target_fails_a_read)
{
	refused_by_the_peer(IBV_WR_RDMA_READ, 100, IBV_ACCESS_REMOTE_READ);
	refused_by_the_peer(IBV_WR_RDMA_READ, LONG, IBV_ACCESS_REMOTE_READ);
}

TEST(bad_remote_target_fails_an_atomic)
{
	refused_by_the_peer(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, IBV_ACCESS_REMOTE_ATOMIC);
}

static void refused_here(enum ibv_wr_opcode opcode, uint32_t length, bool is_sink)
{
	for (enum fault fault = 0; fault < FAULTS; fault++) {
		if (fault == NO_RIGHT && !is_sink)
			continue;
		pair(.size = AT + length + 8);
		receive(b, .at = AT, .length = length);
		struct ibv_sge sge = faulty(a, fault, length, IBV_ACCESS_LOCAL_WRITE, false);
		fails_in_its_turn(REQUEST(.opcode = opcode, .remote_at = AT, LIST(sge)),
				  IBV_WC_LOC_PROT_ERR);
		assert_int_equal(state_of(b), IBV_QPS_RTS);
		start_over();
	}
}

TEST(bad_local_source_fails_a_send_or_write)
{
	refused_here(IBV_WR_SEND, 100, false);
	refused_here(IBV_WR_RDMA_WRITE, LONG, false);
}

TEST(bad_local_sink_fails_a_read_or_atomic)
{
	refused_here(IBV_WR_RDMA_READ, 200 * KIB, true);
	refused_here(IBV_WR_ATOMIC_FETCH_AND_ADD, 8, true);
}

TEST(bad_last_entry_sends_nothing)
{
	pair(.size = AT + LONG);
	struct ibv_sge last = faulty(a, WRONG_KEY, 8, 0, false);
	fails_in_its_turn(REQUEST(.opcode = IBV_WR_RDMA_WRITE, .remote_at = AT,
				  LIST(piece(a, AT, LONG - 8), last)),
			  IBV_WC_LOC_PROT_ERR);
}

TEST(bad_receive_buffer_fails_both_ends)
{
	for (enum fault fault = 0; fault < FAULTS; fault++, start_over()) {
		pair();
		struct ibv_sge sge = faulty(b, fault, 100, IBV_ACCESS_LOCAL_WRITE, false);
		receive(b, .id = 1, LIST(sge));
		receive(b, .id = 2, .length = 100);
		fails_in_its_turn(REQUEST(.opcode = IBV_WR_SEND, .at = AT, .length = 100),
				  IBV_WC_REM_OP_ERR);
		receive_failed(b, 1, IBV_WC_LOC_PROT_ERR);
		receive_failed(b, 2, IBV_WC_WR_FLUSH_ERR);
	}
}

TEST(send_one_byte_too_long_fails_both_ends)
{
	const uint32_t lengths[] = {1, 100, LONG};
	for (size_t i = 0; i < COUNT(lengths); i++, start_over()) {
		pair(.size = AT + lengths[i]);
		receive(b, .id = 1, .at = AT, .length = lengths[i] - 1);
		receive(b, .id = 2, .at = AT, .length = lengths[i]);
		fails_in_its_turn(REQUEST(.opcode = IBV_WR_SEND, .at = AT, .length = lengths[i]),
				  IBV_WC_REM_INV_REQ_ERR);
		receive_failed(b, 1, IBV_WC_LOC_LEN_ERR);
		receive_failed(b, 2, IBV_WC_WR_FLUSH_ERR);
		undefined(b, AT, lengths[i] - 1);
	}
}

TEST(refused_write_with_immediate_delivers_nothing)
{
	pair();
	receive(b, .id = 1);
	fails_in_its_turn(
		REQUEST(.opcode = IBV_WR_RDMA_WRITE_WITH_IMM, .at = AT, .length = 8, .rkey = ~b->rkey),
		IBV_WC_REM_ACCESS_ERR);
	assert_int_not_equal(next_completion(b->receive_cq).status, IBV_WC_SUCCESS);
}

TEST(queue_pair_rights_apply_beside_those_of_the_region)
{
	const struct {
		enum ibv_wr_opcode opcode;
		unsigned right;
	} rows[] = {
		{IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE},
		{IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ},
		{IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC},
	};
	for (size_t i = 0; i < COUNT(rows); i++, start_over()) {
		pair(.denied = rows[i].right, .size = MIB);
		carries(a);
		post(a, rows[i].opcode, .length = i < 2 ? MIB : 8, .add = 1);
		failed(a, 0, IBV_WC_REM_INV_REQ_ERR);
	}
}

TEST(misaligned_atomic_is_an_invalid_request)
{
	pair();
	fails_in_its_turn(
		REQUEST(.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .at = AT, .remote_at = AT + 4, .add = 1),
		IBV_WC_REM_INV_REQ_ERR);
	raised(IBV_EVENT_QP_REQ_ERR, b->qp);
}

TEST(long_read_before_a_bad_request_still_succeeds)
{
	pair(.size = LONG);
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_READ, .id = 2, .length = LONG);
	post(a, IBV_WR_RDMA_WRITE, .id = 3, .flags = IBV_SEND_INLINE, .length = 8, .rkey = ~b->rkey);
	done(a, 1);
	done(a, 2);
	failed(a, 3, IBV_WC_REM_ACCESS_ERR);
	landed(a, 0, b, 0, LONG);
}

TEST(failure_harms_only_its_own_connection)
{
	struct ibv_cq *cq = make_cq(16, NULL);
	pair_of(SHAPE(.cq = cq), SHAPE());
	struct end *c = make_end(.cq = cq), *d = make_end();
	join(c, d);
	carries(c);
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = ~b->rkey);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	carries(c);
	carries(d);
}

TEST(malformed_request_is_refused_at_the_post)
{
	pair();
	assert_int_not_equal(try_post(a, IBV_WR_TSO), 0);
	assert_int_not_equal(try_post(a, (enum ibv_wr_opcode)99), 0);
	carries(a);
}

MAIN(CASE(bad_remote_target_fails_a_write), CASE(bad_remote_target_fails_a_long_write_before_any_byte),
     CASE(bad_remote_target_fails_a_read), CASE(bad_remote_target_fails_an_atomic),
     CASE(bad_local_source_fails_a_send_or_write), CASE(bad_local_sink_fails_a_read_or_atomic),
     CASE(bad_last_entry_sends_nothing), CASE(bad_receive_buffer_fails_both_ends),
     CASE(send_one_byte_too_long_fails_both_ends), CASE(refused_write_with_immediate_delivers_nothing),
     CASE(queue_pair_rights_apply_beside_those_of_the_region),
     CASE(misaligned_atomic_is_an_invalid_request), CASE(long_read_before_a_bad_request_still_succeeds),
     CASE(failure_harms_only_its_own_connection), CASE(malformed_request_is_refused_at_the_post))
