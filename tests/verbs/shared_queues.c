/* Shared receive queues, and XRC. */
#include "fixture/fixture.h"

static struct end *c, *d;

/* `a` sends to `b` and `c` to `d`, which share the queue. */
static struct ibv_srq *two_pairs(enum ibv_qp_type type, uint32_t requests)
{
	struct ibv_srq *srq = make_srq(requests);
	pair_of(SHAPE(.type = type), SHAPE(.type = type, .srq = srq));
	c = make_end(.type = type);
	d = make_end(.type = type, .srq = srq);
	join(c, d);
	return srq;
}

static struct ibv_srq_attr query(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;
	assert_int_equal(ibv_query_srq(srq, &attr), 0);
	return attr;
}

TEST(receives_go_in_order_to_whoever_needs_one)
{
	two_pairs(IBV_QPT_RC, 8);
	for (size_t i = 0; i < 8; i++)
		receive(b, .id = i, .at = 8 * i, .length = 8);
	for (size_t i = 0; i < 8; i++) {
		struct end *sender = i % 3 ? a : c;
		post(sender, IBV_WR_SEND, .length = 8);
		received(sender->peer, i, 8);
		landed(b, 8 * i, sender, 0, 8);
	}
}

TEST(every_type_can_share_a_queue)
{
	const enum ibv_qp_type types[] = {IBV_QPT_UC, IBV_QPT_UD};
	for (size_t i = 0; i < COUNT(types); i++) {
		two_pairs(types[i], 4);
		carries(a);
		carries(c);
	}
}

TEST(queue_pair_with_a_shared_queue_takes_no_receive_of_its_own)
{
	struct ibv_recv_wr wr = {0}, *bad;
	two_pairs(IBV_QPT_RC, 4);
	assert_int_equal(ibv_post_recv(b->qp, &wr, &bad), EINVAL);
}

TEST(empty_queue_makes_every_sender_wait)
{
	two_pairs(IBV_QPT_RC, 4);
	for (int id = 0; id < 10; id++) {
		post(a, IBV_WR_SEND, .id = id);
		post(c, IBV_WR_SEND, .id = id);
	}
	nothing_completes(a);
	nothing_completes(c);
	for (int i = 0; i < 20; i++)
		for (uint64_t start = now_ms(); try_receive(b) == ENOMEM;) {
			struct ibv_wc wc;
			ibv_poll_cq(b->receive_cq, 1, &wc);
			ibv_poll_cq(d->receive_cq, 1, &wc);
			check(patient(start), "a sender was never told of the receives");
		}
	for (int id = 0; id < 10; id++) {
		done(a, id);
		done(c, id);
	}
}

enum { CROWD = 8 };

/* Each sender has a Send waiting at `srq`, in this order, and its receiver completes on `cq`. */
static void line_up(struct end **senders, struct ibv_srq *srq, struct ibv_cq *cq)
{
	for (int i = 0; i < CROWD; i++) {
		senders[i] = make_end();
		join(senders[i], make_end(.srq = srq, .cq = cq));
		post(senders[i], IBV_WR_SEND);
		nothing_completes(senders[i]);
	}
}

TEST(waiters_that_leave_pass_their_turns_on)
{
	struct ibv_cq *cq = make_cq(4, NULL);
	struct end *senders[CROWD], *last;

	line_up(senders, make_srq(4), cq);
	last = senders[CROWD - 1];
	for (int i = 0; i < CROWD - 1; i++)
		move_to(i % 2 ? senders[i] : senders[i]->peer, IBV_QPS_ERR);
	receive(last->peer);
	done(last, 0);
	assert_int_equal(next_completion(cq).qp_num, last->peer->number);
}

static void send_and_stand_by(void)
{
	post(b, IBV_WR_SEND);
	meet();
	meet();
}

TEST(stopped_waiter_does_not_hold_up_the_next)
{
	struct ibv_srq *srq = make_srq(4);

	pair_across_of(NULL, send_and_stand_by, SHAPE(.srq = srq), SHAPE());
	meet();
	catch_up(a);
	stop_child();
	c = make_end();
	d = make_end(.srq = srq);
	join(c, d);
	post(c, IBV_WR_SEND);
	nothing_completes(c);
	receive(d);
	done(c, 0);
	received(d, 0, 0);
	kill_child();
}

TEST(limit_raises_one_event_and_disarms)
{
	struct ibv_srq *srq = two_pairs(IBV_QPT_RC, 8);
	for (int id = 0; id < 6; id++)
		receive(b, .id = id);
	assert_int_equal(ibv_modify_srq(srq, &(struct ibv_srq_attr){.srq_limit = 4}, IBV_SRQ_LIMIT), 0);
	assert_int_equal(query(srq).srq_limit, 4);
	for (int id = 0; id < 5; id++) {
		post(a, IBV_WR_SEND);
		received(b, id, 0);
		if (id == 2)
			raised(IBV_EVENT_SRQ_LIMIT_REACHED, srq);
		no_event();
	}
	assert_int_equal(query(srq).srq_limit, 0);
	struct ibv_srq_attr beyond = {.srq_limit = query(srq).max_wr + 1};
	assert_int_equal(ibv_modify_srq(srq, &beyond, IBV_SRQ_LIMIT), EINVAL);
}

TEST(error_raises_one_last_wqe_event_and_the_others_go_on)
{
	two_pairs(IBV_QPT_RC, 8);
	carries(a);
	receive(b, .id = 1);
	move_to(b, IBV_QPS_ERR);
	raised(IBV_EVENT_QP_LAST_WQE_REACHED, b->qp);
	move_to(b, IBV_QPS_ERR);
	no_event();
	post(c, IBV_WR_SEND);
	received(d, 1, 0);
	is_empty(b->receive_cq);
}

TEST(bad_message_costs_one_receive)
{
	two_pairs(IBV_QPT_RC, 8);
	receive(b, .id = 1);
	receive(b, .id = 2);
	post(a, IBV_WR_SEND, .length = 1);
	receive_failed(b, 1, IBV_WC_LOC_LEN_ERR);
	post(c, IBV_WR_SEND);
	received(d, 2, 0);
}

TEST(buffers_belong_to_the_domain_of_the_queue)
{
	pair_of(SHAPE(), SHAPE(.srq = make_srq(4), .pd = make_pd()));
	receive(b, .length = 8, .local = make_mr(pd, b->memory, 8, IBV_ACCESS_LOCAL_WRITE));
	post(a, IBV_WR_SEND, .length = 8);
	received(b, 0, 8);
	landed(b, 0, a, 0, 8);
}

TEST(resizing_keeps_the_receives)
{
	struct ibv_srq *srq = two_pairs(IBV_QPT_RC, 4);
	uint32_t id = 0;
	carries(a);
	for (uint32_t size = 8; size <= 32; size *= 2) {
		while (id < query(srq).max_wr)
			receive(b, .id = id++);
		assert_int_equal(try_receive(b), ENOMEM);
		assert_int_equal(
			ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = size}, IBV_SRQ_MAX_WR), 0);
	}
	assert_int_not_equal(ibv_modify_srq(srq, &(struct ibv_srq_attr){.max_wr = 2}, IBV_SRQ_MAX_WR),
			     0);
	for (uint32_t i = 0; i < id; i++) {
		post(a, IBV_WR_SEND);
		received(b, i, 0);
	}
}

static struct ibv_xrcd *xrc_pair(void)
{
	struct ibv_xrcd *xrcd = make_xrcd();
	pair_of(SHAPE(.type = IBV_QPT_XRC_SEND), SHAPE(.type = IBV_QPT_XRC_RECV, .xrcd = xrcd));
	return xrcd;
}

/* Makes a queue in the domain, and directs the receives of `b` to it. */
static uint32_t xrc_target(struct ibv_xrcd *xrcd)
{
	uint32_t number;
	b->receive_cq = make_cq(16, NULL);
	b->shape.srq = make_xrc_srq(xrcd, b->receive_cq);
	assert_int_equal(ibv_get_srq_num(b->shape.srq, &number), 0);
	return number;
}

TEST(xrc_send_chooses_its_queue)
{
	struct ibv_xrcd *xrcd = xrc_pair();
	uint32_t first = xrc_target(xrcd);
	struct ibv_cq *first_cq = b->receive_cq;
	receive(b, .id = 1, .length = 8);
	uint32_t second = xrc_target(xrcd);

	post(a, IBV_WR_SEND, .id = 2, .at = 8, .length = 8, .srq_number = second);
	post(a, IBV_WR_SEND, .id = 1, .length = 8, .srq_number = first);
	/* An XRC receiver can send nothing that would prove this. */
	stays_empty_for(first_cq, GLANCE_MS);
	receive(b, .id = 2, .at = 8, .length = 8);
	received(b, 2, 8);
	assert_int_equal(next_completion(first_cq).wr_id, 1);
	done(a, 2);
	done(a, 1);
	landed(b, 0, a, 0, 16);
	assert_int_equal(destroy(xrcd), EBUSY);
}

TEST(xrc_reaches_the_memory_of_the_queue_that_it_names)
{
	uint32_t number = xrc_target(xrc_pair());
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .at = 8, .remote_at = 8, .length = 8, .srq_number = number);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = 16, .remote_at = 16, .length = 8,
	     .srq_number = number);
	post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 3, .srq_number = number);
	post(a, IBV_WR_RDMA_WRITE, .id = 4, .length = 8, .srq_number = number,
	     .rkey = make_mr(make_pd(), b->memory, 8, ALL_RIGHTS)->rkey);
	for (int id = 1; id <= 3; id++)
		done(a, id);
	failed(a, 4, IBV_WC_REM_ACCESS_ERR);
	landed(b, 8, a, 8, 8);
	landed(a, 16, b, 16, 8);
	landed(a, 0, b, 0, 8);
}

TEST(xrc_cannot_name_a_queue_of_another_domain)
{
	xrc_pair();
	uint32_t number = xrc_target(make_xrcd());
	receive(b, .length = 8);
	post(a, IBV_WR_SEND, .length = 8, .srq_number = number);
	failed(a, 0, IBV_WC_REM_INV_REQ_ERR);
}

TEST(xrc_receiver_takes_its_completions_with_it)
{
	uint32_t number = xrc_target(xrc_pair());
	receive(b, .length = 8);
	post(a, IBV_WR_SEND, .length = 8, .srq_number = number);
	done(a, 0);
	landed(b, 0, a, 0, 8);
	assert_int_equal(destroy(b->shape.srq), 0);
	destroy_qp(b);
	is_empty(b->receive_cq);
}

MAIN(CASE(receives_go_in_order_to_whoever_needs_one), CASE(every_type_can_share_a_queue),
     CASE(queue_pair_with_a_shared_queue_takes_no_receive_of_its_own),
     CASE(empty_queue_makes_every_sender_wait), CASE(limit_raises_one_event_and_disarms),
     CASE(waiters_that_leave_pass_their_turns_on), CASE(stopped_waiter_does_not_hold_up_the_next),
     CASE(error_raises_one_last_wqe_event_and_the_others_go_on), CASE(bad_message_costs_one_receive),
     CASE(buffers_belong_to_the_domain_of_the_queue), CASE(resizing_keeps_the_receives),
     CASE(xrc_send_chooses_its_queue), CASE(xrc_reaches_the_memory_of_the_queue_that_it_names),
     CASE(xrc_cannot_name_a_queue_of_another_domain), CASE(xrc_receiver_takes_its_completions_with_it))
