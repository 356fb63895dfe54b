/* Memory windows, and invalidation. `b` binds them and `a` uses them. */
#include "fixture/fixture.h"

#define AT 100
#define LENGTH 50
#define BINDABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND)

static struct ibv_mw_bind_info over(struct ibv_mr *mr, unsigned rights)
{
	return (struct ibv_mw_bind_info){mr, (uintptr_t)b->memory + AT, LENGTH, rights};
}

/* Posts a bind in the way of the window's type, and returns the new key. */
static uint32_t post_bind(struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	if (mw->type == IBV_MW_TYPE_2) {
		mw->rkey = ibv_inc_rkey(mw->rkey);
		post(b, IBV_WR_BIND_MW, .mw = mw, .rkey = mw->rkey, .bind = info);
	} else {
		struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED, .bind_info = info};
		assert_int_equal(ibv_bind_mw(b->qp, mw, &bind), 0);
	}
	return mw->rkey;
}

static uint32_t bound(struct ibv_mw *mw, struct ibv_mw_bind_info info)
{
	uint32_t rkey = post_bind(mw, info);
	assert_int_equal(done(b, 0).opcode, IBV_WC_BIND_MW);
	return rkey;
}

static uint32_t writable_window(enum ibv_mw_type type)
{
	return bound(make_mw(type), over(b->mr, IBV_ACCESS_REMOTE_WRITE));
}

#define opens(end, rkey) HERE(expect_write(end, rkey, LENGTH, IBV_WC_SUCCESS))
#define is_shut(end, rkey) HERE(expect_write(end, rkey, LENGTH, IBV_WC_REM_ACCESS_ERR))

static void expect_write(struct end *end, uint32_t rkey, uint32_t length, enum ibv_wc_status status)
{
	static size_t from;
	accepted(try_post(end, IBV_WR_RDMA_WRITE, .at = ++from, .length = length, .rkey = rkey,
			  .remote = ADDRESS(b->memory + AT)));
	expect_completion(end->send_cq, 0, status);
	state_of(end->peer);
	if (status == IBV_WC_SUCCESS)
		expect_bytes(b, AT, end->model + from, length);
}

TEST(window_grants_its_own_range_and_rights)
{
	for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		pair();
		struct ibv_mr *mr = region(b, 0, KIB, BINDABLE);
		uint32_t rkey = bound(make_mw(type), over(mr, IBV_ACCESS_REMOTE_WRITE));
		opens(a, rkey);
		expect_write(a, rkey, LENGTH + 1, IBV_WC_REM_ACCESS_ERR);

		pair();
		post(a, IBV_WR_RDMA_READ, .remote_at = AT, .length = 1, .rkey = writable_window(type));
		failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	}
}

TEST(unbound_or_freed_window_grants_nothing)
{
	for (enum ibv_mw_type type = IBV_MW_TYPE_1; type <= IBV_MW_TYPE_2; type++) {
		pair();
		is_shut(a, make_mw(type)->rkey);

		pair();
		struct ibv_mw *mw = make_mw(type);
		uint32_t rkey = bound(mw, over(b->mr, IBV_ACCESS_REMOTE_WRITE));
		assert_int_equal(destroy(b->mr), EBUSY);
		assert_int_equal(destroy(mw), 0);
		is_shut(a, rkey);
	}
}

TEST(window_key_is_no_local_key)
{
	pair();
	struct ibv_sge sge = {(uintptr_t)b->memory + AT, 8, writable_window(IBV_MW_TYPE_1)};
	post(b, IBV_WR_RDMA_WRITE, LIST(sge));
	failed(b, 0, IBV_WC_LOC_PROT_ERR);
}

TEST(bad_bind_fails)
{
	const struct {
		size_t length;
		unsigned access;
	} regions[] = {
		{KIB, IBV_ACCESS_LOCAL_WRITE},
		{KIB, IBV_ACCESS_MW_BIND},
		{AT + LENGTH - 1, BINDABLE},
	};
	for (size_t i = 0; i < COUNT(regions); i++) {
		pair();
		struct ibv_mr *mr = region(b, 0, regions[i].length, regions[i].access);
		post_bind(make_mw(IBV_MW_TYPE_2), over(mr, IBV_ACCESS_REMOTE_WRITE));
		failed(b, 0, IBV_WC_MW_BIND_ERR);
		assert_int_equal(state_of(b), IBV_QPS_ERR);
	}
}

TEST(rebinding_type_1_revokes_the_old_key)
{
	for (int length = 0; length <= LENGTH; length += LENGTH) {
		pair();
		struct ibv_mw *mw = make_mw(IBV_MW_TYPE_1);
		struct ibv_mw_bind_info info = over(b->mr, IBV_ACCESS_REMOTE_WRITE);
		uint32_t old = bound(mw, info);
		info.length = (uint64_t)length;
		uint32_t rkey = bound(mw, info);
		if (length)
			opens(a, rkey);
		else
			assert_int_equal(destroy(b->mr), 0);
		is_shut(a, old);
	}
}

TEST(type_1_serves_its_domain_and_type_2_one_peer)
{
	pair();
	struct end *other = make_end();
	join(other, make_end());
	opens(other, writable_window(IBV_MW_TYPE_1));
	uint32_t rkey = writable_window(IBV_MW_TYPE_2);
	is_shut(other, rkey);
	opens(a, rkey);
}

TEST(type_2_may_be_zero_based)
{
	pair();
	uint32_t rkey = bound(make_mw(IBV_MW_TYPE_2),
			      over(b->mr, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED));
	post(a, IBV_WR_RDMA_READ, .length = 8, .remote = ADDRESS(2), .rkey = rkey);
	done(a, 0);
	landed(a, 0, b, AT + 2, 8);
}

TEST(type_2_must_be_invalidated_before_it_is_bound_again)
{
	pair();
	struct ibv_mw *mw = make_mw(IBV_MW_TYPE_2);
	struct ibv_mw_bind_info info = over(b->mr, IBV_ACCESS_REMOTE_WRITE);
	post(b, IBV_WR_LOCAL_INV, .rkey = bound(mw, info));
	assert_int_equal(done(b, 0).opcode, IBV_WC_LOCAL_INV);
	opens(a, bound(mw, info));
	post_bind(mw, info);
	failed(b, 0, IBV_WC_MW_BIND_ERR);
}

TEST(local_invalidation_revokes)
{
	pair();
	uint32_t rkey = writable_window(IBV_MW_TYPE_2);
	post(b, IBV_WR_LOCAL_INV, .rkey = rkey);
	done(b, 0);
	is_shut(a, rkey);
}

TEST(send_with_invalidate_revokes_after_the_writes_before_it)
{
	pair();
	uint32_t rkey = writable_window(IBV_MW_TYPE_2);
	post(a, IBV_WR_RDMA_WRITE, .remote_at = AT, .length = LENGTH, .rkey = rkey,
	     .unsignalled = true);
	post(a, IBV_WR_SEND_WITH_INV, .length = 8, .rkey = rkey);
	nothing_completes(a);
	receive(b, .length = 8);
	struct ibv_wc wc = received(b, 0, 8);
	assert_true((wc.wc_flags & IBV_WC_WITH_INV) && wc.invalidated_rkey == rkey);
	done(a, 0);
	landed(b, 0, a, 0, 8);
	landed(b, AT, a, 0, LENGTH);
	is_shut(a, rkey);
}

TEST(peer_cannot_invalidate_a_key_that_others_share)
{
	for (int of_window = 0; of_window < 2; of_window++) {
		pair();
		uint32_t rkey = of_window ? writable_window(IBV_MW_TYPE_1) : b->rkey;
		receive(b);
		post(a, IBV_WR_SEND_WITH_INV, .rkey = rkey);
		assert_int_not_equal(next_completion(a->send_cq).status, IBV_WC_SUCCESS);
		assert_int_not_equal(next_completion(b->receive_cq).status, IBV_WC_SUCCESS);
		rejoin(a, b);
		opens(a, rkey);
	}
}

TEST(bind_takes_effect_before_the_send_behind_it_and_only_once)
{
	pair();
	post(b, IBV_WR_SEND, .id = 1);
	uint32_t rkey = post_bind(make_mw(IBV_MW_TYPE_2), over(b->mr, IBV_ACCESS_REMOTE_WRITE));
	post(b, IBV_WR_SEND, .id = 2);
	for (int i = 0; i < 2; i++) {
		catch_up(a);
		is_empty(a->receive_cq);
		receive(a);
		received(a, 0, 0);
	}
	opens(a, rkey);
	done(b, 1);
	done(b, 0);
	done(b, 2);
}

TEST(type_2_does_not_outlive_its_queue_pair)
{
	pair();
	uint32_t rkey = writable_window(IBV_MW_TYPE_2);
	destroy_qp(b);
	struct end *other = make_end();
	join(other, make_end());
	is_shut(other, rkey);
}

MAIN(CASE(window_grants_its_own_range_and_rights), CASE(unbound_or_freed_window_grants_nothing),
     CASE(window_key_is_no_local_key), CASE(bad_bind_fails), CASE(rebinding_type_1_revokes_the_old_key),
     CASE(type_1_serves_its_domain_and_type_2_one_peer), CASE(type_2_may_be_zero_based),
     CASE(type_2_must_be_invalidated_before_it_is_bound_again), CASE(local_invalidation_revokes),
     CASE(send_with_invalidate_revokes_after_the_writes_before_it),
     CASE(peer_cannot_invalidate_a_key_that_others_share),
     CASE(bind_takes_effect_before_the_send_behind_it_and_only_once),
     CASE(type_2_does_not_outlive_its_queue_pair))
