#include "used_memory.h"

uint8_t *map(void *where, size_t length, int flags, int fd)
{
	uint8_t *memory = mmap(where, length, READ_WRITE, flags, fd, 0);
	check(memory != MAP_FAILED, "mmap: %s", strerror(errno));
	return memory;
}

enum ibv_wc_status try(enum use use, struct ibv_mr *mr, const void *at, uint32_t length)
{
	static const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
						     IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_SEND};
	struct ibv_sge own = {(uintptr_t)at, length, mr->lkey};

	a->is_scratch = true;
	state_of(b); /* its lock shows ThreadSanitizer the order that the link gives */
	if (use == PEER_SEND)
		receive(b, LIST(own));
	if (use == OWN_SEND)
		receive(a, .length = length);
	if (use >= OWN_SEND)
		post(b, use == OWN_SEND ? IBV_WR_SEND : IBV_WR_RDMA_READ, LIST(own));
	else
		post(a, opcodes[use], .length = use == PEER_ATOMIC ? 8 : length, .remote = ADDRESS(at),
		     .rkey = mr->rkey, .add = 1);

	enum ibv_wc_status status = next_completion((use >= OWN_SEND ? b : a)->send_cq).status;
	if (use == PEER_SEND || (use == OWN_SEND && !status))
		next_completion((use == PEER_SEND ? b : a)->receive_cq);
	state_of(b);
	return status;
}

struct ibv_mr *warm(uint8_t *memory, size_t length)
{
	pair(.size = SIZE);
	struct ibv_mr *mr = make_mr(pd, memory, length, ALL_RIGHTS);
	for (enum use use = 0; use < 2 * USES; use++)
		assert_int_equal(try(use % USES, mr, memory, 8), IBV_WC_SUCCESS);
	memset(memory, OLD, length);
	/* Takes the device's lock, which shows ThreadSanitizer that later requests come after. */
	state_of(b);
	return mr;
}
