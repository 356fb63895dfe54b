/* The device gives as many objects of each kind as it reports, and no more. */
#include "fixture/fixture.h"

/* `create` gives exactly `count` objects, and one more once one has gone. */
#define REACHES(count, create, verb)                                               \
	do {                                                                       \
		int total = (count);                                               \
		void **objects = calloc((size_t)total, sizeof(*objects));          \
		for (int i = 0; i < total; i++)                                    \
			check((objects[i] = (create)), "only %d of %d", i, total); \
		assert_true(!(create) && errno == ENOMEM);                         \
		assert_true(verb(objects[0]) == 0 && (objects[0] = (create)));     \
		for (int i = 0; i < total; i++)                                    \
			assert_int_equal(verb(objects[i]), 0);                     \
		free(objects);                                                     \
	} while (0)

TEST(number_of_domains_and_address_handles)
{
	struct ibv_ah_attr route = route_between("127.0.0.1", "127.0.0.1");
	REACHES(limits().max_pd - 1, ibv_alloc_pd(device), ibv_dealloc_pd);
	REACHES(limits().max_ah, ibv_create_ah(pd, &route), ibv_destroy_ah);
}

TEST(number_of_regions_and_windows)
{
	static char byte;
	REACHES(limits().max_mr, ibv_reg_mr(pd, &byte, 1, IBV_ACCESS_ON_DEMAND), ibv_dereg_mr);
	REACHES(limits().max_mw, ibv_alloc_mw(pd, IBV_MW_TYPE_1), ibv_dealloc_mw);
}

TEST(number_of_queues)
{
	struct ibv_srq_init_attr attr = {.attr = {1, 1, 0}};
	REACHES(limits().max_cq, ibv_create_cq(device, 1, NULL, NULL, 0), ibv_destroy_cq);
	REACHES(limits().max_srq, ibv_create_srq(pd, &attr), ibv_destroy_srq);
}

TEST(number_of_queue_pairs)
{
	struct ibv_cq *cq = make_cq(1, NULL);
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1, 0}, .qp_type = IBV_QPT_RC};
	REACHES(limits().max_qp, ibv_create_qp(pd, &attr), ibv_destroy_qp);
}

MAIN(CASE(number_of_domains_and_address_handles), CASE(number_of_regions_and_windows),
     CASE(number_of_queues), CASE(number_of_queue_pairs))
