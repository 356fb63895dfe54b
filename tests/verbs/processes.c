/* Two processes: targets that make no call, and peers that stop, die, exit or fork. */
#include "fixture/fixture.h"

#include "../quiet.h"

#include <netinet/in.h>
#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>

#define UNCHECKED __attribute__((no_sanitize("thread")))

TEST(target_makes_no_call)
{
	pair_across(stand_by, .size = 2 * LONG + 64);
	post(a, IBV_WR_RDMA_WRITE, .id = 1, .at = 8, .remote_at = 8, .length = LONG);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = LONG + 8, .remote_at = LONG + 8, .length = LONG);
	post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 3, .add = 0);
	done(a, 1);
	landed(b, 8, a, 8, LONG);
	done(a, 2);
	landed(a, LONG + 8, b, LONG + 8, LONG);
	done(a, 3);
	landed(a, 0, b, 0, 8);
	meet();
	child_succeeds();
}

static void poll_then_stand_by(void)
{
	receive(b);
	received(b, 0, 0);
	meet();
}

TEST(target_that_stops_polling_is_still_served)
{
	pair_across(poll_then_stand_by);
	post(a, IBV_WR_SEND, .id = 1);
	done(a, 1);
	post(a, IBV_WR_RDMA_READ, .id = 2, .length = 8);
	done(a, 2);
	landed(a, 0, b, 0, 8);
}

TEST(poster_that_makes_no_further_call_still_sends)
{
	pair_across(stand_by);
	post(a, IBV_WR_RDMA_WRITE);
	done(a, 0);
	for (size_t i = 0; i < 50; i++)
		post(a, IBV_WR_RDMA_WRITE, .at = 8 * i, .remote_at = 8 * i, .length = 8);
	/* Not by memcmp(), which reads a differing byte twice, and so can return 0 too soon. */
	uint64_t last = peek_word(a, 8 * 49);
	for (uint64_t start = now_ms(); peek_word(b, 8 * 49) != last;)
		check(patient(start), "the Writes were held back");
	landed(b, 0, a, 0, 8 * 50);
}

/* Spins on the last byte as programs do, and then looks at the rest from the back. */
static UNCHECKED bool is_whole_after_last_byte(const uint8_t *memory, size_t length, uint8_t value)
{
	uint64_t start = now_ms();
	for (unsigned spins = 1; __atomic_load_n(&memory[length - 1], __ATOMIC_ACQUIRE) != value;
	     spins++) {
		if (spins % 50000)
			continue;
		sched_yield();
		check(now_ms() - start < PATIENCE_MS, "the Write did not land");
	}
	for (size_t i = length; i > 0; i -= i > length - 64 || i < 61 ? 1 : 61)
		if (((const volatile uint8_t *)memory)[i - 1] != value)
			return false;
	return ((const volatile uint8_t *)memory)[0] == value;
}

TEST(last_byte_lands_last)
{
	const uint32_t lengths[] = {2, 64, 200, 4096, 70000, MIB};
	pair_across(stand_by, .size = MIB);
	memset(b->memory, 0, MIB);
	for (uint8_t value = 1; value <= 120; value++) {
		uint32_t length = lengths[value % COUNT(lengths)];
		memset(a->memory, value, length);
		post(a, IBV_WR_RDMA_WRITE, .length = length);
		assert_true(is_whole_after_last_byte(b->memory, length, value));
		done(a, 0);
	}
	undefined(a, 0, MIB);
	landed(b, 0, a, 0, MIB);
}

static void establish(void)
{
	post(a, IBV_WR_RDMA_WRITE);
	done(a, 0);
}

TEST(killed_peer_fails_outstanding_sends)
{
	pair_across(stand_by, .size = LONG);
	establish();
	receive(a, .id = 3);
	stop_child();
	post(a, IBV_WR_SEND, .id = 1, .length = LONG);
	post(a, IBV_WR_RDMA_READ, .id = 2, .length = 8);
	kill_child();
	failed(a, 1, IBV_WC_RETRY_EXC_ERR);
	failed(a, 2, IBV_WC_WR_FLUSH_ERR);
	receive_failed(a, 3, IBV_WC_WR_FLUSH_ERR);
}

TEST(killed_peer_fails_later_sends)
{
	pair_across(stand_by, .size = LONG);
	establish();
	receive(a);
	kill_child();
	/* Nothing shows when an end has noticed that its peer has gone. */
	stays_empty_for(a->receive_cq, GLANCE_MS);
	assert_int_equal(state_of(a), IBV_QPS_RTS);
	post(a, IBV_WR_RDMA_WRITE, .length = LONG);
	failed(a, 0, IBV_WC_RETRY_EXC_ERR);
}

/* What roi does to the port behind a queue pair's number just before it listens there. */
static void allow_reuse_of_port(const struct end *end)
{
	for (int fd = 0; fd < 1 << 16; fd++) {
		struct sockaddr_in6 own = {0}; /* IPv4 has its port in the same place */

		if (!getsockname(fd, (struct sockaddr *)&own, &(socklen_t){sizeof own}) &&
		    own.sin6_family != AF_UNIX && ntohs(own.sin6_port) == end->number >> 8)
			setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
	}
}

TEST(peer_that_is_about_to_listen_is_not_dead)
{
	a = plan_end(SHAPE(), true);
	b = plan_end(SHAPE(), true);
	if (fork_child()) {
		disown_all();
		open_device();
		build_across(b, a);
		allow_reuse_of_port(b);
		meet();
		meet();
		/* Not on to RTS, where it would call first. */
		b->peer = a;
		move_to(b, IBV_QPS_RTR);
		meet();
		destroy_all();
		_exit(0);
	}
	build_across(a, b);
	meet();
	connect_to(a, b);
	post(a, IBV_WR_RDMA_WRITE, .length = 8);
	/* Nothing shows when a call has been refused. */
	stays_empty_for(a->send_cq, GLANCE_MS);
	meet();
	done(a, 0);
	landed(b, 0, a, 0, 8);
	meet();
	child_succeeds();
}

static void post_receives_and_stand_by(void)
{
	for (int i = 0; i < 8; i++)
		receive(b, .length = LONG);
	meet();
	meet();
}

TEST(stopped_peer_is_not_dead)
{
	pair_across(post_receives_and_stand_by, .size = LONG);
	meet();
	establish();
	stop_child();
	/* More than the link holds, for longer than the peer timeout. */
	for (int id = 0; id < 8; id++)
		post(a, IBV_WR_SEND, .id = id, .length = LONG);
	usleep(2500000);
	is_empty(a->send_cq);
	kill(child, SIGCONT);
	for (int id = 0; id < 8; id++)
		done(a, id);
	landed(b, 0, a, 0, LONG);
}

/* Its request fails only once it has dealt with all that came before the connection's end. */
static void find_the_peer_gone(void)
{
	meet();
	post(b, IBV_WR_RDMA_READ);
	assert_int_not_equal(next_completion(b->send_cq).status, IBV_WC_SUCCESS);
}

TEST(nothing_is_placed_after_a_read_is_flushed)
{
	pair_across(find_the_peer_gone, .size = LONG + 8);
	establish();
	stop_child();
	/* The atomic needs the target, so the Read stays outstanding on every link. */
	post(a, IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 1, .add = 0);
	post(a, IBV_WR_RDMA_READ, .id = 2, .at = 8, .length = LONG);
	/* A stopped peer can send nothing that would prove this. */
	stays_empty_for(a->send_cq, GLANCE_MS);
	move_to(a, IBV_QPS_ERR);
	failed(a, 1, IBV_WC_WR_FLUSH_ERR);
	failed(a, 2, IBV_WC_WR_FLUSH_ERR);
	kill(child, SIGCONT);
	meet();
	child_succeeds();
	is_empty(a->send_cq);
}

static void receive_then_exit(void)
{
	receive(b, .length = MIB);
	received(b, 0, MIB);
	exit(0);
}

static void send_then_exit(void)
{
	post(b, IBV_WR_SEND, .length = MIB);
	done(b, 0);
	_exit(0);
}

TEST(exit_right_after_the_last_completion_loses_nothing)
{
	for (int round = 0; round < 5; round++) {
		pair_across(receive_then_exit, .size = MIB);
		post(a, IBV_WR_SEND, .length = MIB);
		child_succeeds();
		done(a, 0);
		landed(b, 0, a, 0, MIB);

		pair_across(send_then_exit, .size = MIB);
		receive(a, .length = MIB);
		child_succeeds();
		received(a, 0, MIB);
		landed(a, 0, b, 0, MIB);
	}
}

static void use_the_device_anew(void)
{
	open_device();
	pair();
	carries(a);
	destroy_all();
}

TEST(fork_under_traffic_is_harmless)
{
	assert_int_equal(ibv_fork_init(), 0);
	pair(.size = MIB);
	for (int round = 0; round < 6; round++) {
		for (int id = 0; id < 16; id++)
			post(a, IBV_WR_RDMA_WRITE, .id = id, .at = round, .length = MIB - 8);
		if (fork_child()) {
			if (round % 2)
				destroy_all();
			disown_all();
			if (round % 3)
				use_the_device_anew();
			_exit(0);
		}
		for (int id = 0; id < 16; id++)
			done(a, id);
		child_succeeds();
		landed(b, 0, a, round, MIB - 8);
	}
}

static int lifeline[2];

static void leave_a_child_behind(void)
{
	meet();
	if (fork_when_quiet() == 0) {
		close(lifeline[1]);
		_exit(readable(lifeline[0], 2 * PATIENCE_MS));
	}
	meet();
	meet();
}

TEST(child_does_not_keep_its_dead_parent_connected)
{
	assert_int_equal(pipe(lifeline), 0);
	pair_across(leave_a_child_behind);
	establish();
	meet();
	meet();
	kill_child();
	post(a, IBV_WR_SEND);
	failed(a, 0, IBV_WC_RETRY_EXC_ERR);
	close(lifeline[0]);
	close(lifeline[1]);
}

static long context_switches(void)
{
	struct rusage usage;
	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_nvcsw + usage.ru_nivcsw;
}

static long cpu_ms(void)
{
	struct rusage usage;
	getrusage(RUSAGE_SELF, &usage);
	return (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000 +
	       (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1000;
}

static bool is_quiet_for_half_a_second(void)
{
	long switches = context_switches(), used = cpu_ms();
	usleep(500000);
	/* The allowance is for this thread, and for a sanitizer's own. */
	return context_switches() - switches <= 12 && cpu_ms() - used <= 50;
}

TEST(idle_connection_uses_no_cpu)
{
	pair();
	carries(a);
	carries(b);
	/* A Send that waits for a receive is idle too. */
	post(a, IBV_WR_SEND);
	/* The device has that to deal with first, and perhaps the connections of earlier tests. */
	for (uint64_t start = now_ms(); !is_quiet_for_half_a_second();)
		check(patient(start), "the device does not come to rest");
}

/* How many descriptors `count` new pairs take. */
static int cost_of_pairs(enum ibv_qp_type type, int count, bool used)
{
	int before = open_descriptors();
	for (int i = 0; i < count; i++) {
		pair(.type = type);
		if (used)
			carries(a);
	}
	return open_descriptors() - before;
}

TEST(connections_are_opened_sparingly)
{
	enum { PAIRS = 30, LANES = 8 };
	/* The first completion queues each open a lane, which is not a cost of their queue pairs. */
	cost_of_pairs(IBV_QPT_RC, 2 * LANES, true);
	cost_of_pairs(IBV_QPT_UD, 2, true);
	assert_true(cost_of_pairs(IBV_QPT_RC, PAIRS, false) < PAIRS / 2);
	assert_true(cost_of_pairs(IBV_QPT_UD, PAIRS, true) < PAIRS / 2);
	assert_true(cost_of_pairs(IBV_QPT_RC, PAIRS, true) < PAIRS / 2);
}

TEST(descriptors_come_back)
{
	int before = 0;
	for (int round = 0; round < 40; round++) {
		if (round == 10)
			before = open_descriptors();
		pair(.channel = true);
		carries(a);
		start_over();
	}
	for (uint64_t start = now_ms(); open_descriptors() > before;)
		check(patient(start), "%d descriptors became %d", before, open_descriptors());
}

MAIN(CASE(target_makes_no_call), CASE(target_that_stops_polling_is_still_served),
     CASE(poster_that_makes_no_further_call_still_sends), CASE(last_byte_lands_last),
     CASE(killed_peer_fails_outstanding_sends), CASE(killed_peer_fails_later_sends),
     CASE(peer_that_is_about_to_listen_is_not_dead), CASE(stopped_peer_is_not_dead),
     CASE(nothing_is_placed_after_a_read_is_flushed),
     CASE(exit_right_after_the_last_completion_loses_nothing), CASE(fork_under_traffic_is_harmless),
     CASE(child_does_not_keep_its_dead_parent_connected), CASE(idle_connection_uses_no_cpu),
     CASE(connections_are_opened_sparingly), CASE(descriptors_come_back))
