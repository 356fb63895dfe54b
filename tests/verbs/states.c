/* The queue pair's state machine. */
#include "fixture/fixture.h"

#define STATE(name) (1u << IBV_QPS_##name)

static const enum ibv_qp_type types[] = {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD};

/* Where a program may go from each state. All lead to RESET too, and all but RESET to ERR. */
static const unsigned leads_to[] = {
	[IBV_QPS_RESET] = STATE(INIT),
	[IBV_QPS_INIT] = STATE(INIT) | STATE(RTR),
	[IBV_QPS_RTR] = STATE(RTS),
	[IBV_QPS_RTS] = STATE(RTS) | STATE(SQD),
	[IBV_QPS_SQD] = STATE(RTS) | STATE(SQD),
	[IBV_QPS_SQE] = STATE(RTS),
	[IBV_QPS_ERR] = 0,
};

static void bring_to(struct end *end, enum ibv_qp_state state)
{
	move_to(end, IBV_QPS_RESET);
	for (enum ibv_qp_state step = IBV_QPS_INIT; step <= state && step <= IBV_QPS_RTS; step++)
		move_to(end, step);
	if (state == IBV_QPS_SQE) {
		post(end, IBV_WR_SEND, .at = end->shape.size, .length = 1);
		failed(end, 0, IBV_WC_LOC_PROT_ERR);
	} else if (state > IBV_QPS_RTS) {
		move_to(end, state);
	}
	assert_int_equal(state_of(end), state);
}

static struct end *lone_end(enum ibv_qp_type type)
{
	struct end *end = make_end(.type = type);
	end->ah = make_ah(attributes_of(end, IBV_QPS_RTR).ah_attr);
	return end;
}

static int modify(struct end *end, enum ibv_qp_state state, int mask)
{
	struct ibv_qp_attr attr = attributes_of(end, state);
	return ibv_modify_qp(end->qp, &attr, mask);
}

static void try_transition(struct end *end, enum ibv_qp_state from, enum ibv_qp_state to)
{
	bool allowed = (leads_to[from] | STATE(RESET) | (from ? STATE(ERR) : 0)) & (1u << to);
	bool resumes = to == IBV_QPS_RTS && from >= IBV_QPS_RTS;
	bring_to(end, from);
	int error = modify(end, to, resumes ? IBV_QP_STATE : required_mask(end->shape.type, to));
	check(error == (allowed ? 0 : EINVAL) && state_of(end) == (allowed ? to : from),
	      "type %d from %d to %d gave error %d and state %d", end->shape.type, from, to, error,
	      state_of(end));
}

TEST(every_transition_is_allowed_or_refused)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		struct end *end = lone_end(types[i]);
		for (enum ibv_qp_state from = 0; from <= IBV_QPS_ERR; from++)
			for (enum ibv_qp_state to = 0; to <= IBV_QPS_ERR; to++)
				if (from != IBV_QPS_SQE || types[i] != IBV_QPT_RC)
					try_transition(end, from, to);
	}
}

TEST(each_required_attribute_is_required)
{
	for (size_t i = 0; i < COUNT(types); i++) {
		struct end *end = lone_end(types[i]);
		for (enum ibv_qp_state to = IBV_QPS_INIT; to <= IBV_QPS_RTS; to++) {
			int mask = required_mask(types[i], to);
			bring_to(end, to - 1);
			for (int bit = 2; bit <= mask; bit *= 2)
				check(!(mask & bit) || modify(end, to, mask & ~bit) == EINVAL,
				      "type %d entered %d without attribute %#x", types[i], to, bit);
			assert_int_equal(state_of(end), to - 1);
		}
	}
}

TEST(attribute_out_of_place_is_refused)
{
	const struct {
		enum ibv_qp_type type;
		enum ibv_qp_state to;
		int extra;
	} rows[] = {
		{IBV_QPT_RC, IBV_QPS_INIT, IBV_QP_QKEY},
		{IBV_QPT_RC, IBV_QPS_INIT, IBV_QP_AV},
		{IBV_QPT_RC, IBV_QPS_RTR, IBV_QP_SQ_PSN},
		{IBV_QPT_RC, IBV_QPS_RTS, IBV_QP_DEST_QPN},
		{IBV_QPT_UC, IBV_QPS_RTS, IBV_QP_RNR_RETRY},
		{IBV_QPT_UD, IBV_QPS_RTR, IBV_QP_AV},
		{IBV_QPT_UD, IBV_QPS_INIT, IBV_QP_ACCESS_FLAGS},
	};
	for (size_t i = 0; i < COUNT(rows); i++) {
		struct end *end = lone_end(rows[i].type);
		bring_to(end, rows[i].to - 1);
		int mask = required_mask(rows[i].type, rows[i].to) | rows[i].extra;
		check(modify(end, rows[i].to, mask) == EINVAL, "row %zu was accepted", i);
	}
}

#define REFUSES(end, to, member, value)                                                          \
	do {                                                                                     \
		struct ibv_qp_attr attr = attributes_of(end, to);                                \
		attr.member = value;                                                             \
		assert_int_equal(ibv_modify_qp((end)->qp, &attr, required_mask(IBV_QPT_RC, to)), \
				 EINVAL);                                                        \
	} while (0)

TEST(bad_value_is_refused_and_changes_nothing)
{
	a = make_end();
	bring_to(a, IBV_QPS_RESET);
	REFUSES(a, IBV_QPS_INIT, port_num, 2);
	REFUSES(a, IBV_QPS_INIT, pkey_index, 0x7fff);
	move_to(a, IBV_QPS_INIT);
	REFUSES(a, IBV_QPS_RTR, path_mtu, IBV_MTU_4096 + 1);
	REFUSES(a, IBV_QPS_RTR, dest_qp_num, 1 << 24);
	REFUSES(a, IBV_QPS_RTR, min_rnr_timer, 32);
	REFUSES(a, IBV_QPS_RTR, ah_attr.grh.sgid_index, 255);
	move_to(a, IBV_QPS_RTR);
	REFUSES(a, IBV_QPS_RTS, timeout, 32);
	REFUSES(a, IBV_QPS_RTS, retry_cnt, 8);
	REFUSES(a, IBV_QPS_RTS, rnr_retry, 8);
	move_to(a, IBV_QPS_RTS);
	carries(a);
}

TEST(query_returns_what_was_set)
{
	pair(.denied = IBV_ACCESS_REMOTE_ATOMIC, .signal_all = true);
	struct ibv_qp_attr set = attributes_of(a, IBV_QPS_RTS), got;
	struct ibv_qp_init_attr init;
	assert_int_equal(ibv_query_qp(a->qp, &got, (IBV_QP_DEST_QPN << 1) - 1, &init), 0);
#define SAME(member) assert_memory_equal(&got.member, &set.member, sizeof(got.member))
	SAME(qp_state), SAME(path_mtu), SAME(rq_psn), SAME(sq_psn), SAME(dest_qp_num), SAME(port_num);
	SAME(qp_access_flags), SAME(max_rd_atomic), SAME(max_dest_rd_atomic), SAME(min_rnr_timer);
	SAME(timeout), SAME(retry_cnt), SAME(rnr_retry), SAME(ah_attr.grh.dgid);
	SAME(ah_attr.grh.sgid_index), SAME(ah_attr.grh.hop_limit);
	assert_true(init.qp_type == IBV_QPT_RC && init.sq_sig_all && init.qp_context == a);
	assert_true(init.send_cq == a->send_cq && init.recv_cq == a->receive_cq && !init.srq);
}

TEST(posting_needs_the_right_state)
{
	a = make_end();
	for (enum ibv_qp_state now = IBV_QPS_RESET; now <= IBV_QPS_RTR; now++) {
		bring_to(a, now);
		assert_int_equal(try_post(a, IBV_WR_SEND), EINVAL);
		assert_int_equal(try_receive(a), now == IBV_QPS_RESET ? EINVAL : 0);
	}
}

TEST(error_flushes_both_queues_in_order)
{
	pair();
	for (int id = 0; id < 5; id++) {
		receive(a, .id = id);
		post(a, IBV_WR_SEND, .id = id, .unsignalled = id % 2);
	}
	move_to(a, IBV_QPS_ERR);
	for (int id = 0; id < 5; id++) {
		assert_int_equal(receive_failed(a, id, IBV_WC_WR_FLUSH_ERR).qp_num, a->number);
		failed(a, id, IBV_WC_WR_FLUSH_ERR);
	}
	no_event();
}

TEST(request_posted_in_error_is_flushed)
{
	pair();
	move_to(a, IBV_QPS_ERR);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .length = 8, .unsignalled = true);
	receive(a, .id = 2);
	failed(a, 1, IBV_WC_WR_FLUSH_ERR);
	receive_failed(a, 2, IBV_WC_WR_FLUSH_ERR);
}

TEST(queue_pair_in_error_serves_nothing)
{
	pair();
	carries(a);
	move_to(b, IBV_QPS_ERR);
	post(a, IBV_WR_RDMA_WRITE, .length = MIB / 16);
	failed(a, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(reset_and_destroy_drop_requests_and_their_completions)
{
	pair();
	for (int round = 0; round < 2; round++) {
		receive(a);
		post(a, IBV_WR_SEND);
		move_to(a, IBV_QPS_ERR);
		if (round == 0)
			rejoin(a, b);
		else
			destroy_qp(a);
		is_empty(a->send_cq);
		is_empty(a->receive_cq);
	}
}

TEST(queue_pair_is_reusable_after_reset)
{
	pair();
	for (int round = 0; round < 20; round++) {
		carries(round % 2 ? a : b);
		post(a, IBV_WR_SEND, .length = 8);
		post(b, IBV_WR_RDMA_WRITE, .length = 8, .rkey = ~a->rkey);
		failed(b, 0, IBV_WC_REM_ACCESS_ERR);
		rejoin(a, b);
	}
}

TEST(reset_queue_pair_may_take_a_new_peer)
{
	pair();
	carries(a);
	move_to(a, IBV_QPS_RESET);
	move_to(a, IBV_QPS_INIT);
	join(a, make_end());
	carries(a);
	carries(a->peer);
	post(b, IBV_WR_RDMA_WRITE, .length = 8);
	failed(b, 0, IBV_WC_RETRY_EXC_ERR);
}

TEST(rights_may_change_in_rts)
{
	pair();
	post(a, IBV_WR_RDMA_READ, .length = 32 * KIB);
	done(a, 0);
	landed(a, 0, b, 0, 32 * KIB);
	b->shape.denied = IBV_ACCESS_REMOTE_WRITE;
	assert_int_equal(modify(b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS), 0);
	post(a, IBV_WR_RDMA_WRITE, .length = 64 * KIB);
	failed(a, 0, IBV_WC_REM_INV_REQ_ERR);
}

static bool draining(const struct end *end)
{
	struct ibv_qp_attr attr;
	struct ibv_qp_init_attr init;
	assert_int_equal(ibv_query_qp(end->qp, &attr, IBV_QP_STATE, &init), 0);
	return attr.sq_draining;
}

TEST(drain_finishes_what_has_started_and_holds_the_rest)
{
	struct ibv_qp_attr drain = {.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
	pair();
	carries(a);
	post(a, IBV_WR_SEND, .id = 1);
	nothing_completes(a);
	assert_int_equal(ibv_modify_qp(a->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .length = 8);
	nothing_completes(a);
	no_event();
	assert_true(draining(a));

	receive(b);
	received(b, 0, 0);
	done(a, 1);
	raised(IBV_EVENT_SQ_DRAINED, a->qp);
	assert_false(draining(a));
	nothing_completes(a);
	untouched(b);
	carries(b);

	move_to(a, IBV_QPS_RTS);
	done(a, 2);
	landed(b, 0, a, 0, 8);
}

TEST(drain_raises_its_event_only_when_asked)
{
	pair();
	move_to(a, IBV_QPS_SQD);
	no_event();
}

MAIN(CASE(every_transition_is_allowed_or_refused), CASE(each_required_attribute_is_required),
     CASE(attribute_out_of_place_is_refused), CASE(bad_value_is_refused_and_changes_nothing),
     CASE(query_returns_what_was_set), CASE(posting_needs_the_right_state),
     CASE(error_flushes_both_queues_in_order), CASE(request_posted_in_error_is_flushed),
     CASE(queue_pair_in_error_serves_nothing),
     CASE(reset_and_destroy_drop_requests_and_their_completions),
     CASE(queue_pair_is_reusable_after_reset), CASE(reset_queue_pair_may_take_a_new_peer),
     CASE(rights_may_change_in_rts), CASE(drain_finishes_what_has_started_and_holds_the_rest),
     CASE(drain_raises_its_event_only_when_asked))
