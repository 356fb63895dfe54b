/* Idle connections, under a peer timeout too short for the other tests. */
#include "fixture/fixture.h"

static void take_two_datagrams(void)
{
	for (int id = 0; id < 2; id++) {
		receive(b, .id = id, .length = GRH);
		meet();
		received(b, id, GRH);
		meet();
	}
}

TEST(idle_datagram_connection_closes_and_comes_back)
{
	pair_across(take_two_datagrams, .type = IBV_QPT_UD);
	int before = open_descriptors();
	for (int id = 0; id < 2; id++) {
		for (uint64_t start = now_ms(); open_descriptors() > before;)
			check(patient(start), "the idle connection stayed");
		meet();
		post(a, IBV_WR_SEND, .id = id);
		done(a, id);
		meet();
	}
	undefined(b, 0, GRH);
	child_succeeds();
}

MAIN(CASE(idle_datagram_connection_closes_and_comes_back))
