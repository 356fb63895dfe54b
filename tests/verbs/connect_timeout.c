/* Waiting out a connect timeout so short that a busy machine could fail the other tests with it. */
#include "fixture/fixture.h"

TEST(peer_that_never_reaches_rtr_fails_at_the_connect_timeout)
{
	a = make_end();
	b = make_end();
	connect_to(a, b);
	uint64_t start = now_ms();
	cannot_reach_its_peer(a);
	assert_true(now_ms() - start >= 1000);
}

MAIN(CASE(peer_that_never_reaches_rtr_fails_at_the_connect_timeout))
