/* Memory regions and their keys. */
#include "fixture/fixture.h"

#include <sys/mman.h>
#include <sys/resource.h>

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define WRITABLE (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)
/* At least a page everywhere. */
#define PAGES ((size_t)64 * KIB)

TEST(bounds_are_exact_to_the_byte)
{
	pair();
	uint32_t rkey = region(b, 13, 7, WRITABLE)->rkey;
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .remote_at = 13, .length = 7, .rkey = rkey);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = 100, .remote_at = 19, .length = 1, .rkey = rkey);
	post(a, IBV_WR_RDMA_WRITE, .id = 3, .remote_at = 20, .length = 1, .rkey = rkey);
	done(a, 1);
	done(a, 2);
	failed(a, 3, IBV_WC_REM_ACCESS_ERR);
	landed(b, 13, a, 0, 7);
	landed(a, 100, a, 6, 1);
}

TEST(remote_write_needs_local_write)
{
	a = make_end();
	assert_true(!ibv_reg_mr(pd, a->memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
	assert_true(!ibv_reg_mr(pd, a->memory, 8, IBV_ACCESS_REMOTE_ATOMIC) && errno == EINVAL);
}

TEST(unknown_optional_flags_are_accepted)
{
	pair();
	uint32_t rkey = region(b, 0, 8, WRITABLE | IBV_ACCESS_RELAXED_ORDERING | 1 << 27)->rkey;
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = rkey);
	done(a, 0);
	landed(b, 0, a, 0, 8);
	assert_null(ibv_reg_mr(pd, a->memory, 8, 1 << 19));
}

TEST(memory_without_the_access_is_refused)
{
	uint8_t *pages = make_pages(4 * PAGES, READ_WRITE);
	mprotect(pages + PAGES, PAGES, PROT_READ);
	mprotect(pages + 2 * PAGES, PAGES, PROT_NONE);
	assert_true(!ibv_reg_mr(pd, pages, PAGES + 1, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	assert_true(!ibv_reg_mr(pd, pages, 4 * PAGES, 0) && errno == EFAULT);
	assert_true(!ibv_reg_mr(pd, (void *)PAGES, 1, 0) && errno == EFAULT);
	assert_null(ibv_reg_mr(pd, pages, SIZE_MAX, 0));
	make_mr(pd, pages, 2 * PAGES, IBV_ACCESS_REMOTE_READ);
}

TEST(memlock_limit_does_not_apply)
{
	const size_t size = 256 * MIB;
	struct rlimit limit;
	getrlimit(RLIMIT_MEMLOCK, &limit);
	limit.rlim_cur = limit.rlim_max < 64 * KIB ? limit.rlim_max : 64 * KIB;
	assert_int_equal(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
	uint8_t *pages = make_pages(size, READ_WRITE);
	pair();
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .remote = ADDRESS(pages + size - 8),
	     .rkey = make_mr(pd, pages, size, WRITABLE)->rkey);
	done(a, 0);
	untouched(b);
	assert_memory_equal(pages + size - 8, a->model, 8);
}

TEST(iova_renames_the_addresses)
{
	const uint64_t iovas[] = {0, 0xabcd00000000};
	for (size_t i = 0; i < COUNT(iovas); i++) {
		pair();
		struct ibv_mr *mr = ibv_reg_mr_iova2(pd, b->memory, 100, iovas[i], WRITABLE);
		assert_non_null(mr);
		struct ibv_sge sge = {iovas[i] + 50, 8, mr->lkey};
		receive(b, LIST(sge));
		post(a, IBV_WR_SEND, .id = 1, .length = 8);
		post(a, IBV_WR_RDMA_WRITE, .id = 2, .length = 8, .remote = ADDRESS(iovas[i] + 92),
		     .rkey = mr->rkey);
		post(a, IBV_WR_RDMA_WRITE, .id = 3, .length = 8, .rkey = mr->rkey);
		done(a, 1);
		done(a, 2);
		failed(a, 3, IBV_WC_REM_ACCESS_ERR);
		landed(b, 50, a, 0, 8);
		landed(b, 92, a, 0, 8);
		assert_int_equal(ibv_dereg_mr(mr), 0);
	}
}

static int compare_keys(const void *left, const void *right)
{
	uint32_t x = *(const uint32_t *)left, y = *(const uint32_t *)right;
	return (x > y) - (x < y);
}

static size_t distinct(uint32_t *values, size_t count)
{
	size_t found = 1;
	qsort(values, count, sizeof(*values), compare_keys);
	for (size_t i = 1; i < count; i++)
		found += values[i] != values[i - 1];
	return found;
}

TEST(keys_follow_no_pattern)
{
	enum { KEYS = 1000 };
	uint32_t keys[KEYS], steps[KEYS];
	a = make_end();
	for (size_t i = 0; i < KEYS; i++) {
		struct ibv_mr *mr = region(a, 0, 8, WRITABLE);
		keys[i] = mr->rkey;
		steps[i] = keys[i] - (i ? keys[i - 1] : 0);
		if (i % 2)
			destroy(mr);
	}
	/* Each bound is more than ten standard deviations from what chance gives. */
	for (int bit = 0; bit < 32; bit++) {
		int ones = 0;
		for (size_t i = 0; i < KEYS; i++)
			ones += keys[i] >> bit & 1;
		check(ones > 300 && ones < 700, "bit %d is set in %d keys of %d", bit, ones, KEYS);
	}
	assert_true(distinct(keys, KEYS) > KEYS - 10 && distinct(steps, KEYS) > KEYS - 10);
}

static void register_a_few(void)
{
	for (size_t i = 0; i < 4; i++)
		store_word(b, 8 * i, region(b, 0, 8, WRITABLE)->rkey);
}

TEST(child_does_not_repeat_the_keys_of_its_parent)
{
	a = make_end();
	pair_across(register_a_few);
	child_succeeds();
	uint32_t keys[10] = {a->rkey, b->rkey};
	for (size_t i = 0; i < 4; i++) {
		keys[2 + i] = (uint32_t)load_word(b, 8 * i);
		keys[6 + i] = region(a, 0, 8, WRITABLE)->rkey;
	}
	assert_int_equal(distinct(keys, COUNT(keys)), COUNT(keys));
}

TEST(key_revoked_under_traffic_places_nothing_more)
{
	for (unsigned round = 0; round < 8; round++, start_over()) {
		pair(.size = MIB + 32);
		struct ibv_mr *mr = region(b, 0, MIB, WRITABLE);
		carries(a);
		for (size_t i = 0; i < 32; i++)
			post(a, IBV_WR_RDMA_WRITE, .at = i, .length = MIB, .rkey = mr->rkey);
		usleep(round * 100);
		assert_int_equal(destroy(mr), 0);
		memset(b->memory, 0, MIB);
		undefined(b, 0, MIB);
		for (size_t i = 0; i < 32; i++)
			next_completion(a->send_cq);
	}
}

TEST(memory_may_be_unmapped_once_its_key_is_revoked)
{
	for (unsigned round = 0; round < 8; round++, start_over()) {
		pair(.size = LONG);
		uint8_t *pages = make_pages(LONG, READ_WRITE);
		struct ibv_mr *mr = make_mr(pd, pages, LONG, WRITABLE);
		carries(a);
		for (size_t i = 0; i < 16; i++)
			post(a, IBV_WR_RDMA_READ, .length = LONG, .remote = ADDRESS(pages),
			     .rkey = mr->rkey);
		usleep(round * 100);
		assert_int_equal(destroy(mr), 0);
		assert_int_equal(mprotect(pages, LONG, PROT_NONE), 0);
		for (size_t i = 0; i < 16; i++)
			next_completion(a->send_cq);
		undefined(a, 0, LONG);
	}
}

TEST(receive_whose_region_has_gone_fails)
{
	pair();
	struct ibv_mr *mr = region(b, 0, 8, WRITABLE);
	receive(b, .length = 8, .local = mr);
	assert_int_equal(destroy(mr), 0);
	post(a, IBV_WR_SEND, .length = 8);
	receive_failed(b, 0, IBV_WC_LOC_PROT_ERR);
}

TEST(waiting_send_whose_region_has_gone_fails)
{
	pair();
	struct ibv_mr *mr = region(a, 0, 8 * KIB, 0);
	carries(a);
	post(a, IBV_WR_SEND, .length = 8 * KIB, .local = mr);
	nothing_completes(a);
	assert_int_equal(destroy(mr), 0);
	receive(b, .length = 8 * KIB);
	failed(a, 0, IBV_WC_LOC_PROT_ERR);
}

static enum ibv_wc_status write_with(uint32_t rkey, size_t remote_at)
{
	rejoin(a, b);
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .remote_at = remote_at, .rkey = rkey);
	enum ibv_wc_status status = next_completion(a->send_cq).status;
	if (status == IBV_WC_SUCCESS)
		landed(b, remote_at, a, 0, 8);
	return status;
}

TEST(reregistration_changes_range_rights_and_domain)
{
	struct ibv_pd *other = make_pd();
	pair();
	struct ibv_mr *mr = region(b, 0, 8, IBV_ACCESS_LOCAL_WRITE);
	uint32_t old = mr->rkey;
	assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE), 0);
	assert_int_equal(write_with(old, 0), IBV_WC_SUCCESS);

	assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b->memory, 8, 0), 0);
	assert_int_equal(write_with(old, 0), IBV_WC_REM_ACCESS_ERR);
	old = mr->rkey;
	assert_int_equal(write_with(old, 0), IBV_WC_SUCCESS);

	assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, b->memory + 64, 8, 0),
			 0);
	assert_int_equal(write_with(mr->rkey, 64), IBV_WC_SUCCESS);
	assert_int_equal(write_with(mr->rkey, 0), IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(write_with(old, 0), IBV_WC_REM_ACCESS_ERR);

	assert_int_not_equal(
		ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, (void *)PAGES, 8, 0), 0);
	assert_int_equal(write_with(mr->rkey, 64), IBV_WC_SUCCESS);

	assert_int_equal(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other, NULL, 0, 0), 0);
	assert_int_equal(write_with(mr->rkey, 64), IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(destroy(other), EBUSY);
}

TEST(on_demand_region_follows_what_is_mapped)
{
	uint8_t *pages = make_pages(PAGES, PROT_NONE);
	pair();
	struct ibv_mr *mr = make_mr(pd, pages, PAGES, WRITABLE | IBV_ACCESS_ON_DEMAND);
	struct ibv_sge all = {(uintptr_t)pages, PAGES, mr->lkey};
	const enum ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE;
	assert_int_equal(ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &all, 1), EFAULT);
	mprotect(pages, PAGES, READ_WRITE);
	assert_int_equal(ibv_advise_mr(pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &all, 1), 0);
	post(a, IBV_WR_RDMA_WRITE, .length = PAGES, .remote = ADDRESS(pages), .rkey = mr->rkey);
	done(a, 0);
	untouched(b);
	assert_memory_equal(pages, a->model, PAGES);
}

TEST(bad_on_demand_page_fails_a_remote_request)
{
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
					      IBV_WR_ATOMIC_FETCH_AND_ADD};
	for (size_t i = 0; i < 2 * COUNT(opcodes) - 1; i++) {
		enum ibv_wr_opcode opcode = opcodes[i % COUNT(opcodes)];
		uint8_t *pages = make_pages(PAGES, opcode == IBV_WR_RDMA_READ ? PROT_NONE : PROT_READ);
		pair();
		post(a, opcode, .length = i < COUNT(opcodes) ? 8 : PAGES, .remote = ADDRESS(pages),
		     .rkey = make_mr(pd, pages, PAGES, WRITABLE | REMOTE_RIGHTS | IBV_ACCESS_ON_DEMAND)
				     ->rkey);
		failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	}
}

TEST(implicit_region_covers_any_address_and_survives_a_bad_one)
{
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
	struct ibv_mr *all = make_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND);
	struct ibv_sge hole = {(uintptr_t)make_pages(PAGES, PROT_NONE), 8, all->lkey};
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		pair();
		receive(b, .length = 8, .local = all);
		post(a, IBV_WR_SEND, .id = 1, .length = 8, .local = all);
		post(a, opcodes[i], .id = 2, LIST(hole));
		done(a, 1);
		failed(a, 2, IBV_WC_LOC_PROT_ERR);
		landed(b, 0, a, 0, 8);
	}
	pair();
	receive(b, LIST(hole));
	post(a, IBV_WR_SEND, .length = 8);
	receive_failed(b, 0, IBV_WC_LOC_PROT_ERR);
}

TEST(implicit_region_serves_a_peer_at_any_address_and_survives_a_bad_one)
{
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
					      IBV_WR_ATOMIC_FETCH_AND_ADD};
	uint32_t all = make_mr(pd, NULL, SIZE_MAX, ALL_RIGHTS | IBV_ACCESS_ON_DEMAND)->rkey;
	const uint64_t holes[] = {(uintptr_t)make_pages(PAGES, PROT_NONE), 0, UINT64_MAX - 15};
	pair();
	store_word(a, 0, 40);
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		post(a, opcodes[i], .at = 8 * i, .length = 8, .add = 2, .rkey = all);
		done(a, 0);
	}
	holds_word(a, 8, 40);
	holds_word(a, 16, 40);
	holds_word(b, 0, 42);
	for (size_t i = 0; i < COUNT(opcodes) * COUNT(holes); i++) {
		pair();
		post(a, opcodes[i / COUNT(holes)], .length = 8, .remote = &holes[i % COUNT(holes)],
		     .rkey = all);
		failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	}
}

TEST(null_region_gives_zeros_and_takes_anything)
{
	static const uint8_t zeros[LONG];
	struct ibv_mr *null = ibv_alloc_null_mr(pd);
	assert_true(null && null->length == SIZE_MAX);
	pair(.size = LONG + 8);
	post(a, IBV_WR_RDMA_READ, .length = LONG, .local = null);
	post(a, IBV_WR_ATOMIC_CMP_AND_SWP, .local = null, .compare = ~load_word(b, 0));
	receive(b, LIST((struct ibv_sge){0, 100, null->lkey}, piece(b, 0, 8)));
	post(a, IBV_WR_SEND, .length = 108);
	post(a, IBV_WR_RDMA_WRITE, .length = LONG, .remote_at = 8, .local = null);
	for (int i = 0; i < 4; i++)
		done(a, 0);
	received(b, 0, 108);
	landed(b, 0, a, 100, 8);
	expect_bytes(b, 8, zeros, LONG);
	assert_int_not_equal(ibv_rereg_mr(null, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, WRITABLE),
			     0);
	post(a, IBV_WR_RDMA_READ, .length = 8, .rkey = null->lkey);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	assert_int_equal(ibv_dereg_mr(null), 0);
}

TEST(implicit_region_grants_only_its_rights)
{
	struct ibv_mr *all = make_mr(pd, NULL, SIZE_MAX, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ON_DEMAND);
	pair();
	post(a, IBV_WR_RDMA_READ, .length = 8, .rkey = all->lkey);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
}

TEST(device_memory_is_a_zero_based_region)
{
	uint8_t copy[8];
	struct ibv_dm *dm = ibv_alloc_dm(device, &(struct ibv_alloc_dm_attr){.length = 64});
	assert_non_null(dm);
	struct ibv_mr *mr = ibv_reg_dm_mr(pd, dm, 16, 32, WRITABLE | IBV_ACCESS_ZERO_BASED);
	assert_non_null(mr);
	pair();
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .remote = ADDRESS(24), .rkey = mr->rkey);
	done(a, 0);
	untouched(b);
	assert_int_equal(ibv_memcpy_from_dm(copy, dm, 40, 8), 0);
	assert_memory_equal(copy, a->model, 8);
	assert_int_not_equal(ibv_memcpy_to_dm(dm, 57, copy, 8), 0);
	assert_int_equal(ibv_dereg_mr(mr), 0);
	assert_int_equal(ibv_free_dm(dm), 0);
}

MAIN(CASE(bounds_are_exact_to_the_byte), CASE(remote_write_needs_local_write),
     CASE(unknown_optional_flags_are_accepted), CASE(memory_without_the_access_is_refused),
     CASE(memlock_limit_does_not_apply), CASE(iova_renames_the_addresses), CASE(keys_follow_no_pattern),
     CASE(child_does_not_repeat_the_keys_of_its_parent),
     CASE(key_revoked_under_traffic_places_nothing_more),
     CASE(memory_may_be_unmapped_once_its_key_is_revoked), CASE(receive_whose_region_has_gone_fails),
     CASE(waiting_send_whose_region_has_gone_fails),
     CASE(reregistration_changes_range_rights_and_domain),
     CASE(on_demand_region_follows_what_is_mapped), CASE(bad_on_demand_page_fails_a_remote_request),
     CASE(implicit_region_covers_any_address_and_survives_a_bad_one),
     CASE(implicit_region_serves_a_peer_at_any_address_and_survives_a_bad_one),
     CASE(null_region_gives_zeros_and_takes_anything), CASE(implicit_region_grants_only_its_rights),
     CASE(device_memory_is_a_zero_based_region))
