/* Waiting out a connect timeout so short that a busy machine could fail the other tests with it. */
#include "fixture/fixture.h"

TEST(peer_that_never_reaches_rtr_fails_at_the_connect_timeout)
{
	a = make_end();
	b = make_end();
	connect_to(a, b);
	receive(a, .id = 3);
	uint64_t start = now_ms();
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .length = 8);
	post(a, IBV_WR_SEND, .id = 2);
	failed(a, 1, IBV_WC_RETRY_EXC_ERR);
	failed(a, 2, IBV_WC_WR_FLUSH_ERR);
	receive_failed(a, 3, IBV_WC_WR_FLUSH_ERR);
	assert_true(now_ms() - start >= 1000);
}

MAIN(CASE(peer_that_never_reaches_rtr_fails_at_the_connect_timeout))
