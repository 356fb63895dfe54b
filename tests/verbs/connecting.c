/* Connecting by hand: addresses, who gets there first, and peers that are not there. */
#include "fixture/fixture.h"

#include <netinet/in.h>
#include <pthread.h>

TEST(ipv6_carries_every_operation)
{
	pair(.address = "::1", .size = 2 * MIB);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .length = MIB);
	post(b, IBV_WR_RDMA_READ, .id = 2, .at = MIB, .length = MIB);
	done(a, 1);
	done(b, 2);
	landed(b, 0, a, 0, MIB);
	landed(b, MIB, a, 0, MIB);
	carries(a);
}

TEST(no_gid_means_this_host)
{
	pair(.lid_only = true);
	carries(a);
	carries(b);
}

TEST(gid_indexes_0_and_1_both_work)
{
	for (int index = 0; index < 2; index++) {
		struct end *ends[] = {make_end(), make_end()};
		for (int i = 0; i < 2; i++) {
			ends[i]->peer = ends[!i];
			struct ibv_qp_attr attr = attributes_of(ends[i], IBV_QPS_RTR);
			attr.ah_attr.grh.sgid_index = (uint8_t)index;
			assert_int_equal(ibv_query_gid(device, 1, index, &attr.ah_attr.grh.dgid), 0);
			assert_true(attr.ah_attr.grh.dgid.global.interface_id != 0);
			assert_int_equal(ibv_modify_qp(ends[i]->qp, &attr,
						       required_mask(IBV_QPT_RC, IBV_QPS_RTR)),
					 0);
			move_to(ends[i], IBV_QPS_RTS);
		}
		carries(ends[0]);
	}
}

TEST(queue_pair_connects_to_itself)
{
	a = make_end(.size = 3 * LONG + KIB);
	connect_to(a, a);
	post(a, IBV_WR_SEND, .id = 1);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .remote_at = LONG, .length = LONG);
	post(a, IBV_WR_RDMA_READ, .id = 3, .at = 2 * LONG, .remote_at = LONG, .length = LONG);
	/* Any later message would wait behind the Send, so none can prove this. */
	stays_empty_for(a->send_cq, GLANCE_MS);
	receive(a);
	received(a, 0, 0);
	for (int id = 1; id <= 3; id++)
		done(a, id);
	landed(a, LONG, a, 0, LONG);
	landed(a, 2 * LONG, a, 0, LONG);
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = ~a->rkey);
	assert_int_not_equal(next_completion(a->send_cq).status, IBV_WC_SUCCESS);
}

TEST(either_end_may_send_first)
{
	for (int first = 0; first < 2; first++) {
		pair();
		carries(first ? a : b);
		carries(first ? b : a);
	}
}

TEST(data_is_held_until_the_peer_reaches_rtr)
{
	a = make_end();
	b = make_end();
	receive(b, .length = 8);
	connect_to(a, b);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .at = 8, .remote_at = 8, .length = 8);
	post(a, IBV_WR_SEND, .id = 2, .length = 8);
	/* An end in INIT can send nothing that would prove this. */
	stays_empty_for(a->send_cq, GLANCE_MS);
	is_empty(b->receive_cq);
	untouched(b);

	b->peer = a;
	move_to(b, IBV_QPS_RTR);
	done(a, 1);
	done(a, 2);
	received(b, 0, 8);
	landed(b, 0, a, 0, 16);
}

TEST(responder_in_rtr_serves_reads_and_is_told_once)
{
	a = make_end();
	b = make_end();
	b->peer = a;
	move_to(b, IBV_QPS_RTR);
	connect_to(a, b);
	post(a, IBV_WR_RDMA_READ, .length = 8);
	done(a, 0);
	landed(a, 0, b, 0, 8);
	raised(IBV_EVENT_COMM_EST, b->qp);
	carries(a);
	no_event();
}

static void *send_one(void *end)
{
	post(end, IBV_WR_SEND, .length = 8);
	return NULL;
}

TEST(both_ends_dial_at_once)
{
	pair();
	for (int round = 0; round < 100; round++, rejoin(a, b)) {
		pthread_t thread;
		receive(a, .at = 8, .length = 8);
		receive(b, .at = 8, .length = 8);
		assert_int_equal(pthread_create(&thread, NULL, send_one, b), 0);
		usleep((unsigned)round % 10 * 10);
		send_one(a);
		pthread_join(thread, NULL);
		received(a, 0, 8);
		received(b, 0, 8);
		done(a, 0);
		done(b, 0);
	}
	landed(a, 8, b, 0, 8);
	landed(b, 8, a, 0, 8);
}

TEST(number_that_does_not_exist_fails_then_flushes)
{
	a = make_end();
	b = make_end();
	destroy_qp(b);
	connect_to(a, b);
	cannot_reach_its_peer(a);
}

TEST(number_of_no_process_fails_then_flushes)
{
	/* A number starts with a port. This one is ours, and nothing listens on it. */
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
	socklen_t length = sizeof(address);
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	assert_int_equal(bind(fd, (struct sockaddr *)&address, length), 0);
	assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &length), 0);
	a = make_end();
	b = make_end();
	b->number = (uint32_t)ntohs(address.sin_port) << 8 | 1;
	connect_to(a, b);
	cannot_reach_its_peer(a);
	close(fd);
}

TEST(queue_pair_serves_only_the_peer_that_it_names)
{
	pair();
	struct end *stranger = make_end();
	stranger->psn = a->psn;
	connect_to(stranger, b);
	cannot_reach_its_peer(stranger);
	carries(a);
}

TEST(wrong_starting_psn_is_not_served)
{
	a = make_end();
	b = make_end();
	connect_to(b, a);
	a->psn ^= 0x800000;
	connect_to(a, b);
	cannot_reach_its_peer(a);
}

TEST(end_stays_ready_when_its_peer_goes)
{
	pair();
	carries(a);
	receive(a, .id = 1);
	destroy_qp(b);
	/* Nothing shows when an end has noticed that its peer has gone. */
	stays_empty_for(a->receive_cq, GLANCE_MS);
	no_event();
	assert_int_equal(state_of(a), IBV_QPS_RTS);
	post(a, IBV_WR_SEND, .id = 2);
	failed(a, 2, IBV_WC_RETRY_EXC_ERR);
	receive_failed(a, 1, IBV_WC_WR_FLUSH_ERR);
}

TEST(receiver_that_is_destroyed_at_once_still_acknowledges)
{
	for (int round = 0; round < 20; round++) {
		pair();
		receive(b);
		post(a, IBV_WR_SEND);
		received(b, 0, 0);
		destroy_qp(b);
		done(a, 0);
	}
}

MAIN(CASE(ipv6_carries_every_operation), CASE(no_gid_means_this_host),
     CASE(gid_indexes_0_and_1_both_work), CASE(queue_pair_connects_to_itself),
     CASE(either_end_may_send_first), CASE(data_is_held_until_the_peer_reaches_rtr),
     CASE(responder_in_rtr_serves_reads_and_is_told_once), CASE(both_ends_dial_at_once),
     CASE(number_that_does_not_exist_fails_then_flushes), CASE(number_of_no_process_fails_then_flushes),
     CASE(queue_pair_serves_only_the_peer_that_it_names), CASE(wrong_starting_psn_is_not_served),
     CASE(end_stays_ready_when_its_peer_goes),
     CASE(receiver_that_is_destroyed_at_once_still_acknowledges))
