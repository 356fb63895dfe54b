/* A requester that is slow to take its responses, when the responder has a refusal to follow them. */
#include "fixture/fixture.h"

#include <signal.h>

/* More than any link holds. */
#define SIZE (32 * MIB)

static void read_and_then_err(void)
{
	post(b, IBV_WR_RDMA_WRITE, .length = 0);
	done(b, 0);
	post(b, IBV_WR_RDMA_READ, .id = 1, .length = SIZE);
	post(b, IBV_WR_RDMA_WRITE, .id = 2, .flags = IBV_SEND_INLINE, .length = 8, .rkey = ~a->rkey);
	meet();
	done(b, 1);
	failed(b, 2, IBV_WC_REM_ACCESS_ERR);
}

TEST(read_before_a_bad_request_succeeds_though_the_reader_pauses)
{
	pair_across(read_and_then_err, .size = SIZE);
	meet();
	stop_child();
	usleep(1200000);
	kill(child, SIGCONT);
	child_succeeds();
	landed(b, 0, a, 0, SIZE);
}

MAIN(CASE(read_before_a_bad_request_succeeds_though_the_reader_pauses))
