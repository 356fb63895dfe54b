/* Unreliable datagrams and unreliable connections. */
#include "fixture/fixture.h"

#include <arpa/inet.h>
#include <netinet/ip.h>
#include <sys/mman.h>

static uint32_t port_mtu(void)
{
	struct ibv_port_attr port;
	assert_int_equal(ibv_query_port(device, 1, &port), 0);
	return 128u << port.active_mtu;
}

static struct ibv_wc datagram_at(struct end *end, uint32_t length)
{
	struct ibv_wc wc = received(end, 0, GRH + length);
	assert_true(wc.wc_flags & IBV_WC_GRH);
	undefined(end, 0, GRH);
	return wc;
}

TEST(datagram_follows_a_40_byte_header)
{
	const uint32_t lengths[] = {0, 1, 100, port_mtu()};
	pair(.type = IBV_QPT_UD);
	for (size_t i = 0; i < COUNT(lengths); i++) {
		receive(b, .length = GRH + lengths[i]);
		post(a, IBV_WR_SEND, .at = i, .length = lengths[i]);
		done(a, 0);
		assert_int_equal(datagram_at(b, lengths[i]).src_qp, a->number);
		landed(b, GRH, a, i, lengths[i]);
	}
}

static struct ibv_wc send_datagram(void)
{
	receive(b, .length = GRH + 8);
	post(a, IBV_WR_SEND, .length = 8);
	done(a, 0);
	struct ibv_wc wc = datagram_at(b, 8);
	landed(b, GRH, a, 0, 8);
	return wc;
}

TEST(ipv4_header_fills_the_last_20_bytes)
{
	pair(.type = IBV_QPT_UD, .address = "127.0.0.1");
	assert_int_equal(send_datagram().sl, 2);
	const struct iphdr *header = (const void *)(b->model + 20);
	assert_true(header->version == 4 && header->ihl == 5);
	assert_true(header->saddr == htonl(INADDR_LOOPBACK) && header->daddr == header->saddr);
}

TEST(ipv6_header_names_both_gids)
{
	pair(.type = IBV_QPT_UD, .address = "::1");
	send_datagram();
	const struct ibv_grh *header = (const void *)b->model;
	assert_int_equal(ntohl(header->version_tclass_flow) >> 28, 6);
	assert_memory_equal(&header->sgid, &in6addr_loopback, 16);
	assert_memory_equal(&header->dgid, &in6addr_loopback, 16);
}

TEST(completion_gives_the_address_for_a_reply)
{
	const char *const addresses[] = {"127.0.0.1", "::1"};
	for (size_t i = 0; i < COUNT(addresses); i++) {
		pair(.type = IBV_QPT_UD, .address = addresses[i]);
		struct ibv_wc wc = send_datagram();
		struct ibv_ah_attr route;
		assert_int_equal(ibv_init_ah_from_wc(device, 1, &wc, (void *)b->memory, &route), 0);
		b->ah = make_ah(route);
		carries(b);
	}
}

TEST(datagram_with_no_gid_goes_to_this_host)
{
	pair(.type = IBV_QPT_UD, .lid_only = true);
	carries(a);
}

TEST(datagram_takes_immediate_inline_and_scattered_data)
{
	pair(.type = IBV_QPT_UD);
	receive(b, LIST(piece(b, 0, 10), piece(b, 10, GRH - 7), piece(b, 1000, 100)));
	post(a, IBV_WR_SEND_WITH_IMM, .immediate = 7, .flags = IBV_SEND_INLINE,
	     LIST(piece(a, 50, 3), piece(a, 0, 20)));
	struct ibv_wc wc = datagram_at(b, 23);
	assert_true((wc.wc_flags & IBV_WC_WITH_IMM) && ntohl(wc.imm_data) == 7);
	landed(b, GRH, a, 50, 3);
	landed(b, 1000, a, 0, 20);
}

TEST(wrong_qkey_or_number_is_dropped)
{
	pair(.type = IBV_QPT_UD);
	struct end *gone = make_end(.type = IBV_QPT_UD), *reliable = make_end();
	destroy_qp(gone);
	connect_to(reliable, reliable);
	receive(reliable, .length = KIB);
	receive(b, .length = KIB);
	post(a, IBV_WR_SEND, .id = 1, .length = 1, .qkey = QKEY + 1);
	post(a, IBV_WR_SEND, .id = 2, .length = 2, .destination = gone->number);
	post(a, IBV_WR_SEND, .id = 3, .length = 3, .destination = reliable->number);
	/* The top bit asks for the sender's own Q_Key. */
	post(a, IBV_WR_SEND, .id = 4, .length = 4, .qkey = 0x80000000);
	for (int id = 1; id <= 4; id++)
		done(a, id);
	datagram_at(b, 4);
	landed(b, GRH, a, 0, 4);
}

TEST(datagram_with_no_receive_is_dropped)
{
	pair(.type = IBV_QPT_UD);
	struct end *marker = make_end(.type = IBV_QPT_UD);
	connect_to(marker, a);
	receive(marker, .length = GRH);
	post(a, IBV_WR_SEND, .length = 1);
	post(a, IBV_WR_SEND, .destination = marker->number);
	datagram_at(marker, 0);
	done(a, 0);
	done(a, 0);
	is_empty(b->receive_cq);
	carries(a);
}

TEST(message_too_long_for_its_receive_is_dropped)
{
	for (int i = 0; i < 4; i++) {
		bool is_datagram = i & 1, is_shared = i & 2;
		uint32_t header = is_datagram ? GRH : 0;
		pair(.type = is_datagram ? IBV_QPT_UD : IBV_QPT_UC, .size = LONG,
		     .srq = is_shared ? make_srq(4) : NULL);
		for (int id = 1; id <= 3; id++)
			receive(b, .id = id, .length = header + 7);
		post(a, IBV_WR_SEND, .length = 8);
		post(a, IBV_WR_SEND, .length = is_datagram ? port_mtu() : LONG);
		post(a, IBV_WR_SEND, .at = 100, .length = 7);
		for (int id = 1; is_shared && id <= 2; id++)
			receive_failed(b, id, IBV_WC_REM_INV_REQ_ERR);
		received(b, is_shared ? 3 : 1, header + 7);
		undefined(b, 0, header);
		landed(b, header, a, 100, 7);
		assert_int_equal(state_of(b), IBV_QPS_RTS);
	}
}

TEST(receive_that_was_too_short_is_flushed_first)
{
	pair(.type = IBV_QPT_UD);
	receive(b, .id = 1, .length = GRH);
	receive(b, .id = 2, .length = KIB);
	post(a, IBV_WR_SEND, .length = 8);
	done(a, 0);
	move_to(b, IBV_QPS_ERR);
	receive_failed(b, 1, IBV_WC_WR_FLUSH_ERR);
	receive_failed(b, 2, IBV_WC_WR_FLUSH_ERR);
}

TEST(receive_that_cannot_be_written_fails_the_queue_pair)
{
	pair(.type = IBV_QPT_UD);
	receive(b, .id = 1, .at = b->shape.size, .length = KIB);
	receive(b, .id = 2, .length = KIB);
	post(a, IBV_WR_SEND, .length = 8);
	post(a, IBV_WR_SEND, .length = 8);
	receive_failed(b, 1, IBV_WC_LOC_PROT_ERR);
	assert_int_equal(state_of(b), IBV_QPS_ERR);
	receive_failed(b, 2, IBV_WC_WR_FLUSH_ERR);
}

TEST(datagram_longer_than_the_mtu_fails)
{
	pair(.type = IBV_QPT_UD);
	post(a, IBV_WR_SEND, .length = port_mtu() + 1);
	failed(a, 0, IBV_WC_LOC_LEN_ERR);
}

static void echo_datagrams(void)
{
	for (int id = 0; id < 50; id++)
		receive(b, .id = id, .at = (size_t)id * 64, .length = GRH + 8);
	meet();
	for (int id = 0; id < 50; id++) {
		received(b, id, GRH + 8);
		post(b, IBV_WR_SEND, .at = (size_t)id * 64 + GRH, .length = 8);
		done(b, 0);
	}
	undefined(b, 0, 50 * 64);
	exit(0);
}

TEST(datagrams_cross_processes_and_outlive_their_sender)
{
	pair_across(echo_datagrams, .type = IBV_QPT_UD);
	meet();
	for (size_t i = 0; i < 50; i++) {
		receive(a, .at = KIB + 64 * i, .length = GRH + 8);
		post(a, IBV_WR_SEND, .at = 8 * i, .length = 8, .unsignalled = true);
	}
	child_succeeds();
	for (size_t i = 0; i < 50; i++) {
		received(a, 0, GRH + 8);
		undefined(a, KIB + 64 * i, GRH);
		landed(a, KIB + 64 * i + GRH, a, 8 * i, 8);
	}
	post(a, IBV_WR_SEND, .length = 8);
	done(a, 0);
}

/* Enough for its queue's polls to take the traffic over from the device's thread. */
static void poll_in_vain(struct end *end)
{
	for (int i = 0; i < 100; i++)
		assert_int_equal(ibv_poll_cq(end->receive_cq, 1, &(struct ibv_wc){0}), 0);
}

enum { BURST = 50, MOST_BURSTS = 32, SLOT = 64 };

static bool polls_first;
static int bursts;
static enum ending { STANDS_BY, DESTROYS, EXITS } ending;

static void send_bursts(void)
{
	meet();
	post(b, IBV_WR_SEND, .unsignalled = true);
	for (int burst = 0; burst < bursts; burst++) {
		meet();
		if (polls_first)
			poll_in_vain(b);
		for (size_t i = 0; i < BURST; i++)
			post(b, IBV_WR_SEND, .at = 8 * i, .length = 8, .unsignalled = true);
	}
	if (ending == EXITS)
		exit(0);
	if (ending == DESTROYS)
		destroy_qp(b);
	stand_by();
}

static void take_burst(void)
{
	for (size_t i = 0; i < BURST; i++)
		receive(a, .id = i, .at = SLOT * i, .length = GRH + 8);
	meet();
	for (size_t i = 0; i < BURST; i++) {
		received(a, i, GRH + 8);
		undefined(a, SLOT * i, GRH);
		landed(a, SLOT * i + GRH, b, 8 * i, 8);
	}
}

/* The time allowed is for all the bursts, so one that waits for a check of the link's health does not
 * pass. */
static void bursts_arrive(int count, enum ending way)
{
	bursts = count;
	ending = way;
	for (int polls = 0; polls < 2; polls++, start_over()) {
		polls_first = polls;
		pair_across(send_bursts, .type = IBV_QPT_UD, .depth = 1 + BURST * MOST_BURSTS);
		receive(a, .length = GRH);
		meet();
		datagram_at(a, 0);

		uint64_t start = now_ms();

		for (int burst = 0; burst < bursts; burst++) {
			check(in_time(start), "only %d bursts came", burst);
			take_burst();
		}
		if (ending != EXITS)
			meet();
		child_succeeds();
	}
}

TEST(burst_of_datagrams_arrives_with_no_further_call)
{
	bursts_arrive(MOST_BURSTS, STANDS_BY);
}

TEST(burst_of_datagrams_arrives_though_its_sender_is_destroyed_at_once)
{
	bursts_arrive(1, DESTROYS);
}

TEST(burst_of_datagrams_arrives_though_its_process_exits_at_once)
{
	bursts_arrive(1, EXITS);
}

/* A datagram to itself is dropped, and completes as it is posted. */
static void post_filler(void)
{
	post(a, IBV_WR_SEND, .destination = a->number, .qkey = QKEY + 1);
}

/* The time allowed is for all the echoes, so a timer that lets one in now and then does not pass. */
TEST(messages_reach_a_program_that_never_finds_its_queue_empty)
{
	pair_across_of(NULL, echo_datagrams, SHAPE(.type = IBV_QPT_UD, .cq = make_cq(8, NULL)),
		       SHAPE(.type = IBV_QPT_UD));
	meet();

	uint64_t start = now_ms();

	for (size_t i = 0; i < 50; i++) {
		receive(a, .id = 1, .at = KIB, .length = GRH + 8);
		poll_in_vain(a);
		post_filler();
		post(a, IBV_WR_SEND, .at = 8 * i, .length = 8, .unsignalled = true);
		for (; next_completion(a->receive_cq).wr_id != 1; post_filler())
			check(in_time(start), "only %zu echoes came", i);
		done(a, 0);
		undefined(a, KIB, GRH);
		landed(a, KIB + GRH, a, 8 * i, 8);
	}
	child_succeeds();
}

/* The parent names each destination in its memory, and 0 at the end. */
static void send_where_told(void)
{
	for (uint32_t number; meet(), (number = (uint32_t)load_word(a, 0));) {
		post(b, IBV_WR_SEND, .length = 8, .destination = number);
		done(b, 0);
		meet();
	}
}

static void have_sent_to(uint32_t number)
{
	store_word(a, 0, number);
	meet();
	meet();
}

static void peer_reaches(struct end *end)
{
	receive(end, .at = KIB, .length = GRH + 8);
	have_sent_to(end->number);
	assert_int_equal(received(end, 0, GRH + 8).src_qp, b->number);
	undefined(end, KIB, GRH);
	landed(end, KIB + GRH, b, 0, 8);
}

static struct end *make_receiver(void)
{
	struct end *end = make_end(.type = IBV_QPT_UD);

	connect_to(end, b);
	return end;
}

static uint32_t use_a_number(void)
{
	struct ibv_qp_init_attr attr = {
		.qp_type = IBV_QPT_UD, .send_cq = a->send_cq, .recv_cq = a->receive_cq};
	struct ibv_qp *qp = ibv_create_qp(pd, &attr);

	assert_non_null(qp);

	uint32_t number = qp->qp_num;

	assert_int_equal(ibv_destroy_qp(qp), 0);
	return number;
}

/* Numbers come round in a fixed order. One lap finds the one before, and the next stops there. */
static void make_next(uint32_t number)
{
	uint64_t start = now_ms();
	uint32_t before = use_a_number();

	for (uint32_t next; (next = use_a_number()) != number; before = next)
		check(in_time(start), "the number was not used again");
	while (use_a_number() != before)
		check(in_time(start), "the numbers came in another order");
}

TEST(datagrams_from_one_peer_follow_its_receivers_as_they_come_and_go)
{
	pair_across(send_where_told, .type = IBV_QPT_UD);

	struct end *first = make_receiver();

	peer_reaches(first);
	destroy_qp(first);

	struct end *second = make_receiver();

	receive(a, .at = KIB, .length = GRH + 8);
	have_sent_to(first->number);
	peer_reaches(second);
	is_empty(a->receive_cq);
	destroy_qp(second);
	make_next(second->number);

	struct end *heir = make_receiver();

	assert_int_equal(heir->number, second->number);
	peer_reaches(heir);
	peer_reaches(a);
	peer_reaches(heir);
	store_word(a, 0, 0);
	meet();
	child_succeeds();
}

TEST(send_error_stops_only_the_send_queue)
{
	const enum ibv_qp_type types[] = {IBV_QPT_UD, IBV_QPT_UC};
	for (size_t i = 0; i < COUNT(types); i++) {
		pair(.type = types[i]);
		post(a, IBV_WR_SEND, .id = 1, .at = a->shape.size, .length = 1);
		post(a, IBV_WR_SEND, .id = 2);
		failed(a, 1, IBV_WC_LOC_PROT_ERR);
		failed(a, 2, IBV_WC_WR_FLUSH_ERR);
		assert_int_equal(state_of(a), IBV_QPS_SQE);
		carries(b);
		move_to(a, IBV_QPS_RTS);
		carries(a);
	}
}

TEST(operation_that_the_type_lacks_is_refused)
{
	pair(.type = IBV_QPT_UD);
	assert_int_equal(try_post(a, IBV_WR_RDMA_WRITE), EINVAL);
	pair(.type = IBV_QPT_UC);
	assert_int_equal(try_post(a, IBV_WR_RDMA_READ), EINVAL);
	assert_int_equal(try_post(a, IBV_WR_ATOMIC_CMP_AND_SWP), EINVAL);
}

TEST(unreliable_connection_sends_and_writes)
{
	pair(.type = IBV_QPT_UC, .size = 2 * LONG);
	receive(b, .id = 1, .length = LONG);
	receive(b, .id = 2);
	post(a, IBV_WR_SEND, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_WRITE_WITH_IMM, .id = 2, .at = LONG, .remote_at = LONG, .length = LONG);
	done(a, 1);
	done(a, 2);
	received(b, 1, LONG);
	received(b, 2, LONG);
	landed(b, 0, a, 0, 2 * LONG);
}

TEST(unreliable_connection_drops_what_it_cannot_place)
{
	pair(.type = IBV_QPT_UC, .size = LONG);
	post(a, IBV_WR_SEND, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_WRITE, .id = 2, .length = LONG, .rkey = ~b->rkey);
	post(a, IBV_WR_RDMA_WRITE, .id = 3, .length = 8);
	for (int id = 1; id <= 3; id++)
		done(a, id);
	uint64_t word = load_word(a, 0);
	for (uint64_t start = now_ms(); peek_word(b, 0) != word;)
		check(patient(start), "the good Write did not land");
	landed(b, 0, a, 0, 8);
	carries(a);
}

/* Its memory ends part of the way through. */
static void cut_short(enum ibv_wr_opcode opcode)
{
	uint8_t *pages = make_pages(2 * MIB, PROT_READ);
	struct ibv_mr *mr = make_mr(pd, pages, 2 * MIB, IBV_ACCESS_ON_DEMAND);
	assert_int_equal(mprotect(pages + MIB, MIB, PROT_NONE), 0);
	post(a, opcode, LIST({(uintptr_t)pages, 2 * MIB, mr->lkey}));
	failed(a, 0, IBV_WC_LOC_PROT_ERR);
	move_to(a, IBV_QPS_RTS);
}

TEST(unreliable_write_that_was_cut_short_is_no_part_of_the_next)
{
	pair(.type = IBV_QPT_UC, .size = 2 * MIB);
	receive(b);
	cut_short(IBV_WR_RDMA_WRITE);
	post(a, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8);
	received(b, 0, 8);
	undefined(b, 0, MIB);
}

TEST(unreliable_send_that_was_cut_short_is_dropped_alone)
{
	pair(.type = IBV_QPT_UC);
	cut_short(IBV_WR_SEND);
	post(a, IBV_WR_RDMA_WRITE, .length = 8);
	uint64_t word = load_word(a, 0);
	for (uint64_t start = now_ms(); peek_word(b, 0) != word;)
		check(patient(start), "the Write did not land");
	landed(b, 0, a, 0, 8);
}

TEST(unreliable_connection_does_not_notice_its_peer_going)
{
	pair(.type = IBV_QPT_UC);
	carries(a);
	destroy_qp(b);
	for (int i = 0; i < 3; i++) {
		post(a, IBV_WR_SEND, .length = 8);
		done(a, 0);
		/* Nothing shows when an end has noticed that its peer has gone. */
		stays_empty_for(a->send_cq, GLANCE_MS);
	}
}

MAIN(CASE(datagram_follows_a_40_byte_header), CASE(ipv4_header_fills_the_last_20_bytes),
     CASE(ipv6_header_names_both_gids), CASE(completion_gives_the_address_for_a_reply),
     CASE(datagram_with_no_gid_goes_to_this_host),
     CASE(datagram_takes_immediate_inline_and_scattered_data), CASE(wrong_qkey_or_number_is_dropped),
     CASE(datagram_with_no_receive_is_dropped), CASE(message_too_long_for_its_receive_is_dropped),
     CASE(receive_that_was_too_short_is_flushed_first), CASE(datagram_longer_than_the_mtu_fails),
     CASE(receive_that_cannot_be_written_fails_the_queue_pair),
     CASE(datagrams_cross_processes_and_outlive_their_sender),
     CASE(burst_of_datagrams_arrives_with_no_further_call),
     CASE(burst_of_datagrams_arrives_though_its_sender_is_destroyed_at_once),
     CASE(burst_of_datagrams_arrives_though_its_process_exits_at_once),
     CASE(messages_reach_a_program_that_never_finds_its_queue_empty),
     CASE(datagrams_from_one_peer_follow_its_receivers_as_they_come_and_go),
     CASE(send_error_stops_only_the_send_queue), CASE(operation_that_the_type_lacks_is_refused),
     CASE(unreliable_connection_sends_and_writes),
     CASE(unreliable_connection_drops_what_it_cannot_place),
     CASE(unreliable_write_that_was_cut_short_is_no_part_of_the_next),
     CASE(unreliable_send_that_was_cut_short_is_dropped_alone),
     CASE(unreliable_connection_does_not_notice_its_peer_going))
