/* Completion queues, their channels, and asynchronous events. */
#include "../asleep.h"
#include "fixture/fixture.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <time.h>

static void arm(struct ibv_cq *cq, bool solicited_only)
{
	assert_int_equal(ibv_req_notify_cq(cq, solicited_only), 0);
}

static void take_notification(struct ibv_cq *expected)
{
	struct ibv_cq *cq;
	void *context;
	check(readable(expected->channel->fd, PATIENCE_MS), "no notification came");
	assert_int_equal(ibv_get_cq_event(expected->channel, &cq, &context), 0);
	assert_true(cq == expected && context == expected->cq_context);
}

static void notified(struct ibv_cq *cq)
{
	take_notification(cq);
	ibv_ack_cq_events(cq, 1);
}

static void send_to_b(unsigned flags)
{
	receive(b);
	post(a, IBV_WR_SEND, .flags = flags);
	done(a, 0);
}

/* Both queues of `b` share its channel, and this notification must be the next. */
static void b_is_not_notified(void)
{
	arm(b->send_cq, false);
	post(b, IBV_WR_RDMA_READ);
	notified(b->send_cq);
	done(b, 0);
}

TEST(armed_queue_notifies_once)
{
	pair(.channel = true);
	send_to_b(0);
	arm(b->receive_cq, false);
	b_is_not_notified();
	send_to_b(0);
	notified(b->receive_cq);
	send_to_b(0);
	b_is_not_notified();
}

TEST(solicited_only_waits_for_a_solicited_message_or_an_error)
{
	pair(.channel = true);
	arm(b->receive_cq, true);
	send_to_b(0);
	b_is_not_notified();
	send_to_b(IBV_SEND_SOLICITED);
	notified(b->receive_cq);

	arm(b->receive_cq, true);
	receive(b);
	post(a, IBV_WR_RDMA_WRITE_WITH_IMM, .flags = IBV_SEND_SOLICITED);
	notified(b->receive_cq);

	arm(b->receive_cq, true);
	receive(b);
	move_to(b, IBV_QPS_ERR);
	notified(b->receive_cq);
}

TEST(arming_for_solicited_does_not_narrow_an_armed_queue)
{
	pair(.channel = true);
	arm(b->receive_cq, false);
	arm(b->receive_cq, true);
	send_to_b(0);
	notified(b->receive_cq);
}

static void sleep_for_completion(struct ibv_cq *cq)
{
	struct ibv_wc wc;
	notified(cq);
	arm(cq, false);
	assert_int_equal(ibv_poll_cq(cq, 1, &wc), 1);
	assert_int_equal(wc.status, IBV_WC_SUCCESS);
}

TEST(no_notification_is_lost)
{
	pair(.channel = true);
	arm(a->send_cq, false);
	arm(b->receive_cq, false);
	for (int i = 0; i < 1000; i++) {
		receive(b);
		post(a, IBV_WR_SEND);
		sleep_for_completion(i % 2 ? a->send_cq : b->receive_cq);
		sleep_for_completion(i % 2 ? b->receive_cq : a->send_cq);
	}
}

TEST(descriptors_honour_nonblock_and_go_into_epoll)
{
	struct ibv_cq *cq;
	void *context;
	struct ibv_async_event event;
	struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
	pair(.channel = true);
	assert_int_equal(fcntl(b->channel->fd, F_SETFL, O_NONBLOCK), 0);
	assert_int_equal(fcntl(device->async_fd, F_SETFL, O_NONBLOCK), 0);
	assert_true(ibv_get_cq_event(b->channel, &cq, &context) == -1 && errno == EAGAIN);
	assert_true(ibv_get_async_event(device, &event) == -1 && errno == EAGAIN);

	int epoll = epoll_create1(0);
	assert_int_equal(epoll_ctl(epoll, EPOLL_CTL_ADD, b->channel->fd, &ready), 0);
	for (int i = 0; i < 3; i++) {
		arm(b->receive_cq, false);
		send_to_b(0);
		assert_int_equal(epoll_wait(epoll, &ready, 1, PATIENCE_MS), 1);
		notified(b->receive_cq);
	}
	close(epoll);
}

static void ignore(int signal)
{
	(void)signal;
}

TEST(signal_ends_a_blocking_wait)
{
	struct ibv_cq *cq;
	void *context;
	struct ibv_async_event event;
	timer_t timer;
	const struct timespec period = {.tv_nsec = 5000000};
	/* With the device's threads running, to show that none of them takes the signal. */
	pair(.channel = true);
	carries(a);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
	timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGUSR1}, &timer);
	timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL);
	bool channel_ended = ibv_get_cq_event(b->channel, &cq, &context) == -1 && errno == EINTR;
	bool events_ended = ibv_get_async_event(device, &event) == -1 && errno == EINTR;
	timer_delete(timer);
	assert_true(channel_ended && events_ended);
}

enum { RESTARTED_WAITS = 100 };

static atomic_int signals, waits_begun, waits_failed;

static void count_signal(int signal)
{
	(void)signal;
	signals++;
}

static void *wait_again_and_again(void *unused)
{
	struct ibv_cq *cq;
	void *context;
	/* gcc 12's ThreadSanitizer drops a thread's first signal if it is just then preparing for one.
	 */
	raise(SIGUSR1);
	for (int i = 0; i < RESTARTED_WAITS; i++) {
		waits_failed += ibv_req_notify_cq(b->receive_cq, false) != 0;
		waits_begun++;
		while (ibv_get_cq_event(b->channel, &cq, &context))
			waits_failed++;
		ibv_ack_cq_events(cq, 1);
	}
	return unused;
}

TEST(signal_with_restart_ends_no_wait_although_another_would)
{
	pthread_t thread;
	pair(.channel = true);
	carries(a);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
	sigaction(SIGUSR2, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART},
		  NULL);
	assert_int_equal(pthread_create(&thread, NULL, wait_again_and_again, NULL), 0);
	for (int i = 0; i < RESTARTED_WAITS; i++) {
		while (waits_begun == i)
			usleep(50);
		pthread_kill(thread, SIGUSR2);
		while (signals == i)
			usleep(50);
		send_to_b(0);
		next_completion(b->receive_cq);
	}
	pthread_join(thread, NULL);
	signal(SIGUSR2, SIG_DFL);
	assert_int_equal(waits_failed, 0);
}

static atomic_bool destroyed;
static atomic_int destroyer;

static void *destroy_in_background(void *object)
{
	destroyer = gettid();
	destroyed = destroy(object) == 0;
	return NULL;
}

static pthread_t begin_destroying(void *object)
{
	pthread_t thread;
	destroyed = false;
	destroyer = 0;
	assert_int_equal(pthread_create(&thread, NULL, destroy_in_background, object), 0);
	assert_true(falls_asleep(&destroyer));
	assert_false(destroyed);
	return thread;
}

TEST(destroying_a_queue_waits_for_the_acknowledgement)
{
	pair(.channel = true);
	arm(b->receive_cq, false);
	send_to_b(0);
	take_notification(b->receive_cq);
	destroy_qp(b);
	pthread_t thread = begin_destroying(b->receive_cq);
	ibv_ack_cq_events(b->receive_cq, 1);
	pthread_join(thread, NULL);
	assert_true(destroyed);
}

static void provoke_event_at_b(void)
{
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = ~b->rkey);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	assert_true(readable(device->async_fd, PATIENCE_MS));
}

TEST(destroying_a_queue_pair_waits_for_the_acknowledgement)
{
	struct ibv_async_event event;
	pair();
	provoke_event_at_b();
	assert_int_equal(ibv_get_async_event(device, &event), 0);
	pthread_t thread = begin_destroying(b->qp);
	ibv_ack_async_event(&event);
	pthread_join(thread, NULL);
	assert_true(destroyed);
}

TEST(events_not_yet_taken_go_with_their_object)
{
	pair(.channel = true);
	arm(b->receive_cq, false);
	send_to_b(0);
	provoke_event_at_b();
	destroy_qp(b);
	assert_int_equal(destroy(b->receive_cq), 0);
	assert_false(readable(b->channel->fd, 0));
	no_event();
}

TEST(object_in_use_cannot_be_destroyed)
{
	struct ibv_srq *srq = make_srq(8);
	pair_of(SHAPE(.channel = true, .pd = make_pd()), SHAPE(.srq = srq));
	assert_int_equal(destroy(a->send_cq), EBUSY);
	assert_int_equal(destroy(a->channel), EBUSY);
	assert_int_equal(destroy(a->shape.pd), EBUSY);
	assert_int_equal(destroy(srq), EBUSY);
	carries(a);
}

TEST(overflow_raises_an_event_and_keeps_what_was_held)
{
	struct ibv_cq *small = make_cq(4, NULL);
	struct ibv_wc wc;
	pair_of(SHAPE(.cq = small), SHAPE());
	for (int id = 0; id <= small->cqe; id++)
		post(a, IBV_WR_RDMA_WRITE, .id = id);
	raised(IBV_EVENT_CQ_ERR, small);
	for (int id = 0; id < small->cqe; id++)
		done(a, id);
	assert_true(ibv_poll_cq(small, 1, &wc) < 0);

	pair();
	carries(a);
}

TEST(resizing_keeps_completions_in_order)
{
	struct ibv_cq *cq = make_cq(8, NULL);
	pair_of(SHAPE(), SHAPE(.cq = cq));
	for (int id = 0; id < 40; id++) {
		receive(b, .id = id);
		post(a, IBV_WR_SEND);
		done(a, 0);
		if (id < 5)
			received(b, id, 0);
		if (id == 11) {
			assert_int_not_equal(ibv_resize_cq(cq, 6), 0);
			assert_int_equal(ibv_resize_cq(cq, 1000), 0);
			assert_true(cq->cqe >= 1000);
		}
	}
	assert_int_equal(ibv_resize_cq(cq, 35), 0);
	for (int id = 5; id < 40; id++)
		received(b, id, 0);
}

TEST(every_vector_notifies)
{
	struct ibv_comp_channel *channel = make_channel();
	assert_null(ibv_create_cq(device, 8, NULL, channel, device->num_comp_vectors));
	for (int vector = 0; vector < device->num_comp_vectors; vector++) {
		struct ibv_cq *cq = ibv_create_cq(device, 8, &vector, channel, vector);
		assert_non_null(cq);
		pair_of(SHAPE(), SHAPE(.cq = cq));
		arm(cq, false);
		send_to_b(0);
		notified(cq);
		destroy_qp(b);
		assert_int_equal(ibv_destroy_cq(cq), 0);
	}
}

static uint64_t next_timestamp(struct ibv_cq_ex *cq, uint64_t id)
{
	struct ibv_poll_cq_attr attr = {0};
	for (uint64_t start = now_ms(); ibv_start_poll(cq, &attr) != 0;)
		check(patient(start), "no completion came");
	assert_true(cq->wr_id == id && cq->status == IBV_WC_SUCCESS);
	assert_int_equal(ibv_wc_read_opcode(cq), IBV_WC_RECV);
	assert_int_equal(ibv_wc_read_qp_num(cq), b->number);
	uint64_t timestamp = ibv_wc_read_completion_ts(cq);
	ibv_end_poll(cq);
	return timestamp;
}

static uint64_t device_clock(void)
{
	struct ibv_values_ex values = {.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
	assert_int_equal(ibv_query_rt_values_ex(device, &values), 0);
	return (uint64_t)values.raw_clock.tv_sec * 1000000000 + (uint64_t)values.raw_clock.tv_nsec;
}

TEST(timestamp_is_the_time_of_completion)
{
	struct ibv_cq_init_attr_ex attr = {
		.cqe = 8, .wc_flags = IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP};
	struct ibv_cq_ex *cq = ibv_create_cq_ex(device, &attr);
	assert_non_null(cq);
	pair_of(SHAPE(), SHAPE(.cq = ibv_cq_ex_to_cq(cq)));
	uint64_t before = device_clock();
	send_to_b(0);
	state_of(b);
	uint64_t after = device_clock(), timestamp = next_timestamp(cq, 0);
	assert_in_range(timestamp, before, after);
	destroy_qp(b);
	assert_int_equal(ibv_destroy_cq(ibv_cq_ex_to_cq(cq)), 0);
}

/* One queue pair's part in a rally. Its requests carry its index. */
struct player {
	struct end *end;
	uint32_t sent, received;
};

static void serve(struct player *players, size_t i)
{
	uint32_t serial = players[i].sent++;

	receive(players[i].end->peer, .id = i ^ 1, .at = KIB, .length = 8);
	post(players[i].end, IBV_WR_SEND_WITH_IMM, .id = i, .at = 8 * (serial % 64), .length = 8,
	     .immediate = serial);
}

/* A poll visits at most 64. All stay busy until the slowest has finished, so none may be starved. */
TEST(more_busy_queue_pairs_than_a_poll_visits_all_make_progress)
{
	enum { PLAYERS = 80, ROUNDS = 10 };
	struct ibv_cq *cq = make_cq(64 * PLAYERS, NULL);
	struct player players[PLAYERS] = {0};
	unsigned unfinished = PLAYERS, outstanding = PLAYERS;

	for (size_t i = 0; i < PLAYERS; i++)
		players[i].end = make_end(.cq = cq, .size = 2 * KIB);
	for (size_t i = 0; i < PLAYERS; i += 2) {
		join(players[i].end, players[i + 1].end);
		serve(players, i);
	}
	for (uint64_t start = now_ms(); outstanding; outstanding--) {
		struct ibv_wc wc = next_completion(cq);
		struct player *player = &players[wc.wr_id];

		check(in_time(start), "%u queue pairs were starved", unfinished);
		assert_int_equal(wc.status, IBV_WC_SUCCESS);
		assert_int_equal(wc.qp_num, player->end->number);
		if (wc.opcode == IBV_WC_SEND)
			continue;
		assert_int_equal(be32toh(wc.imm_data), player->received);
		landed(player->end, KIB, player->end->peer, 8 * (player->received % 64), 8);
		unfinished -= ++player->received == ROUNDS;
		if (unfinished) {
			serve(players, wc.wr_id);
			outstanding += 2;
		}
	}
}

MAIN(CASE(more_busy_queue_pairs_than_a_poll_visits_all_make_progress), CASE(armed_queue_notifies_once),
     CASE(solicited_only_waits_for_a_solicited_message_or_an_error),
     CASE(arming_for_solicited_does_not_narrow_an_armed_queue), CASE(no_notification_is_lost),
     CASE(descriptors_honour_nonblock_and_go_into_epoll), CASE(signal_ends_a_blocking_wait),
     CASE(signal_with_restart_ends_no_wait_although_another_would),
     CASE(destroying_a_queue_waits_for_the_acknowledgement),
     CASE(destroying_a_queue_pair_waits_for_the_acknowledgement),
     CASE(events_not_yet_taken_go_with_their_object), CASE(object_in_use_cannot_be_destroyed),
     CASE(overflow_raises_an_event_and_keeps_what_was_held), CASE(resizing_keeps_completions_in_order),
     CASE(every_vector_notifies), CASE(timestamp_is_the_time_of_completion))
