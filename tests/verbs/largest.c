/* Messages of 1 GiB. They take too much time and memory to repeat under each sanitizer. */
#include "fixture/fixture.h"

#include <sys/mman.h>

#define GIB ((size_t)1 << 30)
#define STRIDE (4096 / sizeof(uint64_t) - 1)

static struct ibv_sge gibibyte(uint64_t **words, uint32_t *rkey)
{
	*words = make_pages(GIB, PROT_READ | PROT_WRITE);
	madvise(*words, GIB, MADV_HUGEPAGE);
	struct ibv_mr *mr = make_mr(pd, *words, GIB, ALL_RIGHTS);
	*rkey = mr->rkey;
	return (struct ibv_sge){(uintptr_t)*words, GIB, mr->lkey};
}

static void stamp(uint64_t *words, uint64_t round)
{
	for (size_t i = 0; i < GIB / 8; i += STRIDE)
		words[i] = round << 32 | i;
	words[GIB / 8 - 1] = ~round;
}

TEST(each_operation_moves_1_gib)
{
	uint64_t *ours, *theirs;
	uint32_t rkey;
	struct ibv_sge local = gibibyte(&ours, &rkey), remote = gibibyte(&theirs, &rkey);
	const enum ibv_wr_opcode opcodes[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ};
	pair();
	receive(b, LIST(remote));
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		stamp(opcodes[i] == IBV_WR_RDMA_READ ? theirs : ours, i + 1);
		post(a, opcodes[i], LIST(local), .remote = &remote.addr, .rkey = rkey);
		done(a, 0);
		assert_true(ours[GIB / 8 - 1] == ~(i + 1) && !memcmp(ours, theirs, GIB));
	}
	received(b, 0, GIB);
}

MAIN(CASE(each_operation_moves_1_gib))
