/* Fetch-and-add and compare-and-swap. */
#include "fixture/fixture.h"

#include <pthread.h>

#define ADDERS 4
#define ADDS 500

TEST(fetch_and_add_returns_the_old_value_and_wraps)
{
	pair();
	store_word(b, 8, UINT64_MAX - 1);
	post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .at = 3, .remote_at = 8, .add = 0x100000005);
	struct ibv_wc wc = done(a, 0);
	assert_true(wc.opcode == IBV_WC_FETCH_ADD && wc.byte_len == 8);
	holds_word(a, 3, UINT64_MAX - 1);
	holds_word(b, 8, 0x100000003);
}

TEST(compare_and_swap_swaps_only_on_a_full_match)
{
	const uint64_t old = 0x0102030405060708;
	pair();
	store_word(b, 0, old);
	post(a, IBV_WR_ATOMIC_CMP_AND_SWP, .compare = old ^ 1ull << 63, .swap = 1);
	post(a, IBV_WR_ATOMIC_CMP_AND_SWP, .at = 8, .compare = old, .swap = ~old);
	done(a, 0);
	assert_int_equal(done(a, 0).opcode, IBV_WC_COMP_SWAP);
	holds_word(a, 0, old);
	holds_word(a, 8, old);
	holds_word(b, 0, ~old);
}

TEST(atomic_sees_an_earlier_write_and_a_later_read_sees_it)
{
	pair();
	store_word(a, 0, 40);
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .unsignalled = true);
	post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .at = 8, .add = 2, .unsignalled = true);
	post(a, IBV_WR_RDMA_READ, .at = 16, .length = 8);
	done(a, 0);
	holds_word(a, 8, 40);
	holds_word(a, 16, 42);
	holds_word(b, 0, 42);
}

TEST(result_buffer_must_hold_8_bytes)
{
	pair();
	if (try_post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 4, .add = 1) != EINVAL)
		failed(a, 0, IBV_WC_LOC_LEN_ERR);
	move_to(a, IBV_QPS_ERR);
	post(a, IBV_WR_SEND, .id = 1);
	failed(a, 1, IBV_WC_WR_FLUSH_ERR);
}

static void *add_ones(void *argument)
{
	struct end *end = argument;
	for (size_t i = 0; i < ADDS; i++)
		post(end, IBV_WR_ATOMIC_FETCH_AND_ADD, .at = 8 * i, .add = 1,
		     .unsignalled = i < ADDS - 1, .remote = ADDRESS(b->memory), .rkey = b->rkey);
	done(end, 0);
	return NULL;
}

TEST(additions_from_many_connections_each_happen_once)
{
	struct end *adders[ADDERS];
	pthread_t threads[ADDERS];
	bool seen[ADDERS * ADDS] = {false};
	b = make_end();
	store_word(b, 0, 0);
	for (int i = 0; i < ADDERS; i++) {
		adders[i] = make_end(.depth = ADDS);
		join(adders[i], make_end());
	}
	for (int i = 0; i < ADDERS; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, add_ones, adders[i]), 0);
	for (int i = 0; i < ADDERS; i++) {
		pthread_join(threads[i], NULL);
		state_of(adders[i]->peer);
		for (size_t j = 0; j < ADDS; j++) {
			uint64_t old = load_word(adders[i], 8 * j);
			assert_true(old < COUNT(seen) && !seen[old]);
			seen[old] = true;
		}
	}
	holds_word(b, 0, COUNT(seen));
}

MAIN(CASE(fetch_and_add_returns_the_old_value_and_wraps),
     CASE(compare_and_swap_swaps_only_on_a_full_match),
     CASE(atomic_sees_an_earlier_write_and_a_later_read_sees_it), CASE(result_buffer_must_hold_8_bytes),
     CASE(additions_from_many_connections_each_happen_once))
