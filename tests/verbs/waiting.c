/* Sleeping on a completion channel. After a run of quick messages the thread that waits moves the
 * traffic itself, and every call must still behave as libc's does. */
#include "fixture/fixture.h"

#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { TRIPS = 300, SHORT_MS = 30 };
enum way { BY_GET, BY_POLL, BY_PPOLL, BY_EPOLL, BY_BARE_CALL, WAYS };

static int epoll_set;

/* As poll() on the channel and one other descriptor, which may be -1. */
static int await_channel(enum way way, int other, int timeout_ms)
{
	struct pollfd fds[] = {{a->channel->fd, POLLIN, 0}, {other, POLLIN, 0}};
	struct timespec timeout = {timeout_ms / 1000, timeout_ms % 1000 * 1000000L};
	struct epoll_event events[2];

	switch (way) {
	case BY_POLL:
		return poll(fds, 2, timeout_ms);
	case BY_PPOLL:
		return ppoll(fds, 2, &timeout, NULL);
	case BY_EPOLL:
		return epoll_wait(epoll_set, events, 2, timeout_ms);
	case BY_BARE_CALL:
		return (int)syscall(SYS_ppoll, fds, 2, &timeout, NULL, 0);
	default:
		return 1;
	}
}

static void echo(void)
{
	for (uint64_t id = 0;; id++) {
		receive(b, .id = id, .length = 8);
		received(b, id, 8);
		post(b, IBV_WR_SEND, .id = id, .length = 8);
		done(b, id);
	}
}

static void watch(int fd)
{
	assert_int_equal(epoll_ctl(epoll_set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {0}}),
			 0);
}

static void begin(void)
{
	pair_across(echo, .channel = true);
	epoll_set = epoll_create1(0);
	watch(a->channel->fd);
	assert_int_equal(ibv_req_notify_cq(a->receive_cq, 0), 0);
}

static void end(void)
{
	close(epoll_set);
	kill_child();
	undefined(a, 0, 8);
	undefined(b, 0, 8);
}

static void make_trips(enum way way, int count)
{
	for (int id = 0; id < count; id++) {
		struct ibv_cq *cq;
		void *context;

		receive(a, .id = id, .length = 8);
		post(a, IBV_WR_SEND, .id = id, .length = 8);
		assert_int_equal(await_channel(way, -1, PATIENCE_MS), 1);
		assert_int_equal(ibv_get_cq_event(a->channel, &cq, &context), 0);
		ibv_ack_cq_events(cq, 1);
		assert_int_equal(ibv_req_notify_cq(cq, 0), 0);
		received(a, id, 8);
		done(a, id);
	}
}

TEST(every_way_of_waiting_gets_one_event_for_each_message)
{
	begin();
	for (enum way first = 0; first < WAYS; first++)
		for (enum way second = 0; second < WAYS; second++) {
			make_trips(first, TRIPS / 10);
			make_trips(second, 2);
			assert_false(readable(a->channel->fd, 0));
		}
	end();
}

TEST(a_timeout_is_waited_out_in_full)
{
	begin();
	for (enum way way = BY_POLL; way <= BY_EPOLL; way++) {
		make_trips(way, TRIPS);
		assert_int_equal(await_channel(way, -1, 0), 0);

		uint64_t start = now_ms();
		assert_int_equal(await_channel(way, -1, SHORT_MS), 0);
		assert_true(now_ms() - start >= SHORT_MS);
	}
	end();
}

TEST(another_descriptor_ends_the_wait)
{
	int ends[2];

	begin();
	assert_int_equal(pipe(ends), 0);
	watch(ends[0]);
	for (enum way way = BY_POLL; way <= BY_EPOLL; way++) {
		make_trips(way, TRIPS);
		assert_int_equal(write(ends[1], "", 1), 1);
		assert_int_equal(await_channel(way, ends[0], PATIENCE_MS), 1);
		assert_int_equal(read(ends[0], &(char){0}, 1), 1);
	}
	close(ends[0]);
	close(ends[1]);
	end();
}

static void ignore(int number)
{
	(void)number;
}

/* It repeats, since one that came just before the call would be lost on any device. */
TEST(a_signal_ends_the_wait)
{
	struct ibv_cq *cq;
	void *context;

	begin();
	sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
	for (enum way way = BY_GET; way <= BY_EPOLL; way++) {
		make_trips(way, TRIPS);
		setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL);
		int result = way == BY_GET ? ibv_get_cq_event(a->channel, &cq, &context)
					   : await_channel(way, -1, PATIENCE_MS);
		int error = errno;
		setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
		assert_int_equal(result, -1);
		assert_int_equal(error, EINTR);
	}
	signal(SIGALRM, SIG_DFL);
	end();
}

#ifdef __SANITIZE_THREAD__ /* It delays handlers. */
#define JUMPING_CASE
#else
#define JUMPING_CASE , CASE(a_handler_may_jump_out_of_the_wait)

static sigjmp_buf way_out;
static volatile sig_atomic_t may_jump;

static void jump(int number)
{
	(void)number;
	if (may_jump)
		siglongjmp(way_out, 1);
}

static void take_alarms(int how)
{
	sigset_t alarm;

	sigemptyset(&alarm);
	sigaddset(&alarm, SIGALRM);
	pthread_sigmask(how, &alarm, NULL);
}

static void *jump_out_of_a_wait(void *microseconds)
{
	take_alarms(SIG_UNBLOCK);
	make_trips(BY_POLL, TRIPS / 10);
	if (!sigsetjmp(way_out, true)) {
		may_jump = true;
		setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, (long)microseconds}}, NULL);
		await_channel(BY_POLL, -1, PATIENCE_MS);
		fail_msg("the handler did not jump");
	}
	may_jump = false;
	make_trips(BY_BARE_CALL, 2);
	return NULL;
}

/* The timers aim at the spin before the sleep. */
TEST(a_handler_may_jump_out_of_the_wait)
{
	begin();
	take_alarms(SIG_BLOCK);
	sigaction(SIGALRM, &(struct sigaction){.sa_handler = jump}, NULL);
	for (long microseconds = 5; microseconds < 60; microseconds += 3) {
		pthread_t thread;

		assert_int_equal(
			pthread_create(&thread, NULL, jump_out_of_a_wait, (void *)microseconds), 0);
		assert_int_equal(pthread_join(thread, NULL), 0);
	}
	signal(SIGALRM, SIG_DFL);
	take_alarms(SIG_UNBLOCK);
	end();
}
#endif

static void *make_trips_and_leave(void *unused)
{
	make_trips(BY_EPOLL, TRIPS);
	return unused;
}

TEST(traffic_goes_on_when_the_waiting_thread_has_ended)
{
	pthread_t thread;

	begin();
	assert_int_equal(pthread_create(&thread, NULL, make_trips_and_leave, NULL), 0);
	assert_int_equal(pthread_join(thread, NULL), 0);
	make_trips(BY_BARE_CALL, 2);
	end();
}

MAIN(CASE(every_way_of_waiting_gets_one_event_for_each_message), CASE(a_timeout_is_waited_out_in_full),
     CASE(another_descriptor_ends_the_wait), CASE(a_signal_ends_the_wait),
     CASE(traffic_goes_on_when_the_waiting_thread_has_ended) JUMPING_CASE)
