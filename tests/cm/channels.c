/* Event channels as descriptors, and the counting of events. */
#include "../asleep.h"
#include "support.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void cause_event(struct rdma_cm_id *id)
{
	union ip peer = ip("127.0.0.1", 1);

	assert_ok(rdma_resolve_addr(id, NULL, &peer.any, PATIENCE_MS));
}

static void the_descriptor_is_readable_while_events_wait(void **state)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *second;
	struct end end;

	(void)state;
	end_open(&end, RDMA_PS_TCP);
	int fd = end.channel->fd;
	assert_true(fcntl(fd, F_GETFD) & FD_CLOEXEC);
	assert_ok(fcntl(fd, F_SETFL, O_NONBLOCK));
	assert_false(is_readable(fd, 0));
	assert_fails(rdma_get_cm_event(end.channel, &event), EAGAIN);

	assert_ok(rdma_create_id(end.channel, &second, NULL, RDMA_PS_TCP));
	cause_event(end.id);
	cause_event(second);
	assert_ptr_equal(expect(&end, RDMA_CM_EVENT_ADDR_RESOLVED).id, end.id);
	assert_true(is_readable(fd, 0));
	assert_ok(rdma_destroy_id(second));
	assert_false(is_readable(fd, 0));
	assert_fails(rdma_get_cm_event(end.channel, &event), EAGAIN);
	end_close(&end);
}

static void each_event_is_an_edge_for_epoll(void **state)
{
	struct epoll_event watch = {.events = EPOLLIN | EPOLLET};
	int poller = epoll_create1(0);
	struct rdma_cm_id *second;
	struct end end;

	(void)state;
	end_open(&end, RDMA_PS_TCP);
	assert_ok(rdma_create_id(end.channel, &second, NULL, RDMA_PS_TCP));
	assert_ok(epoll_ctl(poller, EPOLL_CTL_ADD, end.channel->fd, &watch));
	cause_event(end.id);
	assert_int_equal(epoll_wait(poller, &watch, 1, 0), 1);
	assert_int_equal(epoll_wait(poller, &watch, 1, 0), 0);
	cause_event(second);
	assert_int_equal(epoll_wait(poller, &watch, 1, 0), 1);
	assert_ok(rdma_destroy_id(second));
	end_close(&end);
	close(poller);
}

struct waiter {
	pthread_t thread;
	struct end end;
	int error;
	atomic_int id;
	atomic_bool done;
};

static void *take_event(void *argument)
{
	struct waiter *waiter = argument;
	struct rdma_cm_event *event;

	waiter->id = gettid();
	waiter->error =
		rdma_get_cm_event(waiter->end.channel, &event) ? errno : rdma_ack_cm_event(event);
	waiter->done = true;
	return NULL;
}

static void ignore(int number)
{
	(void)number;
}

/* Signals a thread that waits for an event, until it gives up or `times` run out. */
static void pester(struct waiter *waiter, int flags, int times)
{
	assert_ok(
		sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = flags}, NULL));
	end_open(&waiter->end, RDMA_PS_TCP);
	pthread_create(&waiter->thread, NULL, take_event, waiter);
	for (; falls_asleep(&waiter->id) && times && !waiter->done; times--)
		pthread_kill(waiter->thread, SIGUSR1);
}

static void a_signal_ends_a_wait(void **state)
{
	struct waiter waiter = {0};

	(void)state;
	pester(&waiter, 0, PATIENCE_MS);
	assert_true(waiter.done);
	pthread_join(waiter.thread, NULL);
	assert_int_equal(waiter.error, EINTR);
	end_close(&waiter.end);
}

static void a_restarting_signal_does_not(void **state)
{
	struct waiter waiter = {0};

	(void)state;
	pester(&waiter, SA_RESTART, 10);
	assert_false(waiter.done);
	cause_event(waiter.end.id);
	pthread_join(waiter.thread, NULL);
	assert_int_equal(waiter.error, 0);
	end_close(&waiter.end);
}

static void *destroy_id(void *argument)
{
	struct waiter *waiter = argument;

	waiter->id = gettid();
	waiter->error = rdma_destroy_id(waiter->end.id);
	waiter->end.id = NULL;
	waiter->done = true;
	return NULL;
}

static void destruction_waits_for_the_acknowledgement(void **state)
{
	struct waiter waiter = {0};
	struct rdma_cm_event *event;

	(void)state;
	end_open(&waiter.end, RDMA_PS_TCP);
	cause_event(waiter.end.id);
	assert_ok(rdma_get_cm_event(waiter.end.channel, &event));
	pthread_create(&waiter.thread, NULL, destroy_id, &waiter);
	assert_true(falls_asleep(&waiter.id));
	assert_false(waiter.done);
	assert_ok(rdma_ack_cm_event(event));
	pthread_join(waiter.thread, NULL);
	assert_int_equal(waiter.error, 0);
	end_close(&waiter.end);
}

static void waiting_events_migrate_with_their_id(void **state)
{
	struct pair pair;

	(void)state;
	pair_prepare(&pair, RDMA_PS_TCP);
	assert_ok(rdma_connect(pair.client.id, NULL));
	struct rdma_event_channel *old = pair.listener.channel;
	assert_true(is_readable(old->fd, PATIENCE_MS));
	pair.listener.channel = rdma_create_event_channel();
	assert_ok(rdma_migrate_id(pair.listener.id, pair.listener.channel));
	assert_false(is_readable(old->fd, 0));
	rdma_destroy_event_channel(old);

	end_take_request(&pair.server, &pair.listener);
	assert_ok(rdma_accept(pair.server.id, NULL));
	expect(&pair.client, RDMA_CM_EVENT_ESTABLISHED);
	pair_close(&pair);
}

static void a_replaced_descriptor_is_the_programs_again(void **state)
{
	const char text[] = "more bytes than a command's header";
	struct rdma_event_channel *channel = rdma_create_event_channel();
	int file = memfd_create("file", 0);
	struct stat status;

	(void)state;
	assert_ok(fstat(channel->fd, &status));
	assert_true(S_ISCHR(status.st_mode));
	assert_int_equal(dup2(file, channel->fd), channel->fd);
	assert_int_equal(write(channel->fd, text, sizeof(text)), sizeof(text));
	assert_ok(fstat(channel->fd, &status));
	assert_true(S_ISREG(status.st_mode));
	assert_int_equal(status.st_size, sizeof(text));
	rdma_destroy_event_channel(channel);
	close(file);
}

static void malformed_commands_are_refused(void **state)
{
	enum { CREATE_ID = 0, LISTEN = 7 };
	struct {
		uint32_t command;
		uint16_t in, out;
		uint32_t words[6];
	} bad[] = {{1000, 24, 0, {0}},	  {LISTEN, 200, 0, {0}},   {LISTEN, 4, 0, {0}},
		   {LISTEN, 8, 0, {~0U}}, {CREATE_ID, 24, 0, {0}}, {CREATE_ID, 24, 4, {0}}};
	const int errors[] = {EINVAL, EINVAL, EINVAL, ENOENT, ENOSPC, EFAULT};
	int fd = open("/dev/infiniband/rdma_cm", O_RDWR);

	(void)state;
	for (size_t i = 0; i < sizeof(errors) / sizeof(errors[0]); i++)
		assert_fails(write(fd, &bad[i], sizeof(bad[i])), errors[i]);
	assert_ok(close(fd));
}

static void closing_by_range_ends_the_channel(void **state)
{
	static struct end end; /* librdmacm cannot free an id that has lost its channel */
	struct end next;
	eventfd_t count;

	(void)state;
	end_open(&end, RDMA_PS_TCP);
	end_listen(&end, "127.0.0.1");
	union ip address = ip("127.0.0.1", port_of(&end));
	int fd = end.channel->fd, own = eventfd(0, EFD_NONBLOCK);
	assert_ok(close_range(fd, fd, 0));
	assert_int_equal(fcntl(own, F_DUPFD, fd), fd);
	assert_int_equal(write(fd, &(eventfd_t){1}, sizeof(count)), sizeof(count));
	assert_ok(eventfd_read(own, &count));
	assert_int_equal(count, 1);

	end_open(&next, RDMA_PS_TCP);
	assert_ok(rdma_bind_addr(next.id, &address.any));
	end_close(&next);
	rdma_destroy_event_channel(end.channel);
	close(own);
}

int test_channels(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_descriptor_is_readable_while_events_wait),
		cmocka_unit_test(each_event_is_an_edge_for_epoll),
		cmocka_unit_test(a_signal_ends_a_wait),
		cmocka_unit_test(a_restarting_signal_does_not),
		cmocka_unit_test(destruction_waits_for_the_acknowledgement),
		cmocka_unit_test(waiting_events_migrate_with_their_id),
		cmocka_unit_test(a_replaced_descriptor_is_the_programs_again),
		cmocka_unit_test(closing_by_range_ends_the_channel),
		cmocka_unit_test(malformed_commands_are_refused),
	};

	return cmocka_run_group_tests_name("channels", tests, NULL, NULL);
}
