/* Each size that the device reports can be reached, and passing it is refused. */
#include "fixture/fixture.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

static bool can_create_qp(struct ibv_qp_cap cap)
{
	struct ibv_cq *cq = make_cq(1, NULL);
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = cap, .qp_type = IBV_QPT_RC};
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);
	assert_true(qp ? ibv_destroy_qp(qp) == 0 : errno == EINVAL);
	return qp != NULL;
}

TEST(queue_depth)
{
	uint32_t depth = (uint32_t)limits().max_qp_wr;
	assert_false(can_create_qp((struct ibv_qp_cap){.max_send_wr = depth + 1}));
	assert_false(can_create_qp((struct ibv_qp_cap){.max_recv_wr = depth + 1}));
	pair(.depth = depth, .sge = 1);
	for (uint32_t id = 0; id < depth; id++)
		post(a, IBV_WR_SEND, .id = id, .unsignalled = id < depth - 1);
	assert_int_equal(try_post(a, IBV_WR_SEND), ENOMEM);
	for (uint32_t id = 0; id < depth; id++) {
		receive(a);
		receive(b, .id = id);
	}
	assert_int_equal(try_receive(a), ENOMEM);
	done(a, depth - 1);
	for (uint32_t id = 0; id < depth; id++)
		received(b, id, 0);
}

TEST(scatter_entries)
{
	int count = limits().max_sge;
	struct ibv_sge from[count + 1], to[count + 1];
	assert_false(can_create_qp((struct ibv_qp_cap){1, 1, count + 1, 1, 0}));
	assert_false(can_create_qp((struct ibv_qp_cap){1, 1, 1, count + 1, 0}));
	pair(.sge = count);
	for (size_t i = 0; i < COUNT(from); i++) {
		from[i] = piece(a, 100 * i, 10);
		to[i] = piece(b, 20 * i, 10);
	}
	assert_int_equal(try_receive(b, .list = to, .entries = count + 1), EINVAL);
	assert_int_equal(try_post(a, IBV_WR_SEND, .list = from, .entries = count + 1), EINVAL);
	receive(b, .list = to, .entries = count);
	post(a, IBV_WR_SEND, .list = from, .entries = count);
	received(b, 0, 10 * count);
	for (size_t i = 0; i < (size_t)count; i++)
		landed(b, 20 * i, a, 100 * i, 10);

	post(b, IBV_WR_RDMA_READ, .list = to, .entries = limits().max_sge_rd);
	done(b, 0);
	for (size_t i = 0; i < (size_t)limits().max_sge_rd; i++)
		landed(b, 20 * i, a, 10 * i, 10);
}

TEST(inline_size_is_found_by_trying)
{
	uint32_t size = 0;
	for (uint32_t step = 1 << 15; step; step /= 2)
		if (can_create_qp((struct ibv_qp_cap){1, 1, 1, 1, size + step}))
			size += step;
	assert_in_range(size, 64, 32 * KIB);
	pair(.inline_size = size);
	assert_int_equal(try_post(a, IBV_WR_RDMA_WRITE, .length = size + 1, .flags = IBV_SEND_INLINE),
			 EINVAL);
	post(a, IBV_WR_RDMA_WRITE, .length = size, .flags = IBV_SEND_INLINE);
	done(a, 0);
	landed(b, 0, a, 0, size);
}

TEST(reads_in_flight)
{
	int depth = limits().max_qp_rd_atom;
	assert_int_equal(limits().max_qp_init_rd_atom, depth);
	pair(.read_depth = (uint8_t)depth, .depth = 2 * depth);
	for (int id = 0; id < 2 * depth; id++)
		post(a, IBV_WR_RDMA_READ, .id = id, .length = 64 * KIB);
	for (int id = 0; id < 2 * depth; id++)
		done(a, id);
	landed(a, 0, b, 0, 64 * KIB);

	struct end *end = make_end();
	for (enum ibv_qp_state to = IBV_QPS_RTR; to <= IBV_QPS_RTS; to++) {
		struct ibv_qp_attr attr = attributes_of(end, to);
		attr.max_rd_atomic = attr.max_dest_rd_atomic = (uint8_t)(depth + 1);
		assert_int_equal(ibv_modify_qp(end->qp, &attr, required_mask(IBV_QPT_RC, to)), EINVAL);
		move_to(end, to);
	}
}

TEST(read_depth_of_0_counts_as_1)
{
	a = make_end();
	b = make_end();
	a->shape.read_depth = b->shape.read_depth = 0;
	join(a, b);
	post(a, IBV_WR_RDMA_READ, .id = 1, .length = 8);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = 8, .remote_at = 8, .length = 8);
	done(a, 1);
	done(a, 2);
	landed(a, 0, b, 0, 16);
}

TEST(completion_queue_entries)
{
	assert_true(!ibv_create_cq(device, limits().max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);
	assert_true(!ibv_create_cq(device, 0, NULL, NULL, 0) && errno == EINVAL);
	struct ibv_cq *cq = make_cq(limits().max_cqe, NULL);
	assert_int_equal(ibv_resize_cq(cq, limits().max_cqe + 1), EINVAL);
	pair(.cq = cq);
	post(a, IBV_WR_RDMA_WRITE);
	done(a, 0);
}

TEST(shared_queue_depth_and_entries)
{
	uint32_t depth = (uint32_t)limits().max_srq_wr, entries = (uint32_t)limits().max_srq_sge;
	assert_null(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {depth + 1, 1, 0}}));
	assert_null(ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, entries + 1, 0}}));
	struct ibv_srq *wide = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, entries, 0}});
	assert_true(wide && ibv_destroy_srq(wide) == 0);
	b = make_end(.srq = make_srq(depth));
	for (uint32_t i = 0; i < depth; i++)
		receive(b);
	assert_int_equal(try_receive(b), ENOMEM);
}

TEST(message_size)
{
	struct ibv_port_attr port;
	assert_int_equal(ibv_query_port(device, 1, &port), 0);
	uint32_t half = port.max_msg_sz / 2 + 1;
	void *pages = make_pages(half, PROT_READ);
	struct ibv_sge sge = {(uintptr_t)pages, half,
			      make_mr(pd, pages, half, IBV_ACCESS_ON_DEMAND)->lkey};
	pair();
	if (try_post(a, IBV_WR_SEND, LIST(sge, sge)) != EINVAL)
		failed(a, 0, IBV_WC_LOC_LEN_ERR);
}

/* A copy of `model` with a queue pair of its own. */
static void clone_end(struct end *end, const struct end *model)
{
	struct ibv_qp_init_attr_ex attr = {.send_cq = model->send_cq,
					   .recv_cq = model->send_cq,
					   .cap = {1, 1, 1, 1, 0},
					   .qp_type = IBV_QPT_RC,
					   .comp_mask = IBV_QP_INIT_ATTR_PD,
					   .pd = pd};
	*end = *model;
	end->qp = make_qp(&attr);
	end->number = end->qp->qp_num;
	move_to(end, IBV_QPS_INIT);
}

TEST(thousands_of_queue_pairs_leave_the_program_its_descriptors)
{
	enum { ENDS = 2000, SOFT_LIMIT = 1024 };
	static struct end ends[ENDS];
	struct rlimit limit;
	getrlimit(RLIMIT_NOFILE, &limit);
	if (limit.rlim_max < 4 * ENDS + SOFT_LIMIT)
		skip_because("the hard limit on descriptors is too low");
	limit.rlim_cur = SOFT_LIMIT;
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
	pair();
	for (size_t i = 0; i < ENDS; i += 2) {
		clone_end(&ends[i], a);
		clone_end(&ends[i + 1], b);
		join(&ends[i], &ends[i + 1]);
		post(&ends[i], IBV_WR_RDMA_WRITE, .at = i, .remote_at = i, .length = 2);
		done(&ends[i], 0);
		state_of(&ends[i + 1]);
	}
	landed(b, 0, a, 0, ENDS);
	int fd = open("/dev/null", O_RDONLY);
	assert_in_range(fd, 0, SOFT_LIMIT / 2);
	close(fd);
}

MAIN(CASE(queue_depth), CASE(scatter_entries), CASE(inline_size_is_found_by_trying),
     CASE(reads_in_flight), CASE(read_depth_of_0_counts_as_1), CASE(completion_queue_entries),
     CASE(shared_queue_depth_and_entries), CASE(message_size),
     CASE(thousands_of_queue_pairs_leave_the_program_its_descriptors))
