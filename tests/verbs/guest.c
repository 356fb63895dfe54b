/* roi as a guest in the process: its messages, its threads, and the wake-ups that it owes. */
#include "fixture/fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/membarrier.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <termios.h>

/* ---- Standard error ---- */

static int far_end = -1;

static void become_stderr(int fd)
{
	assert_int_equal(dup2(fd, STDERR_FILENO), STDERR_FILENO);
	close(fd);
}

static void fill_stderr(void)
{
	assert_int_equal(fcntl(STDERR_FILENO, F_SETFL, O_NONBLOCK), 0);
	while (write(STDERR_FILENO, "", 1) == 1)
		continue;
	assert_int_equal(fcntl(STDERR_FILENO, F_SETFL, 0), 0);
}

static void to_pipe(void)
{
	int ends[2];
	assert_int_equal(pipe(ends), 0);
	far_end = ends[0];
	become_stderr(ends[1]);
}

static void to_named_pipe(void)
{
	char directory[] = "/tmp/roi-test-XXXXXX", path[64];
	assert_non_null(mkdtemp(directory));
	snprintf(path, sizeof(path), "%s/pipe", directory);
	assert_int_equal(mkfifo(path, 0600), 0);
	far_end = open(path, O_RDONLY | O_NONBLOCK);
	become_stderr(open(path, O_WRONLY));
	unlink(path);
	rmdir(directory);
}

static void to_socket(void)
{
	int ends[2];
	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
	far_end = ends[0];
	become_stderr(ends[1]);
}

static void to_terminal(void)
{
	far_end = posix_openpt(O_RDWR | O_NOCTTY);
	assert_int_equal(grantpt(far_end) | unlockpt(far_end), 0);
	become_stderr(open(ptsname(far_end), O_RDWR | O_NOCTTY));
}

static void to_file(void)
{
	become_stderr(memfd_create("log", 0));
}

static void close_far_end(void)
{
	close(far_end);
}

static void stop_terminal(void)
{
	assert_int_equal(tcflow(STDERR_FILENO, TCOOFF), 0);
}

/* The limit is far off, since shared memory counts against it too. */
static void reach_size_limit(void)
{
	const rlim_t limit = 1024 * MIB;
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, limit}), 0);
	assert_int_equal(lseek(STDERR_FILENO, (off_t)limit, SEEK_SET), limit);
}

static void provoke_warning(void)
{
	assert_int_equal(ibv_query_port(device, 7, &(struct ibv_port_attr){0}), EINVAL);
}

static void in_a_child(void (*prepare)(void), void (*body)(void))
{
	if (!fork_child()) {
		child_succeeds();
		return;
	}
	alarm(PATIENCE_MS / 1000);
	disown_all();
	prepare();
	open_device();
	body();
	_exit(0);
}

static void (*spoil)(void);

static void warn_and_go_on(void)
{
	sigset_t blocked;

	pair();
	carries(a);
	spoil();
	provoke_warning();
	post(a, IBV_WR_RDMA_WRITE, .length = 8, .rkey = b->rkey ^ 0x5500);
	failed(a, 0, IBV_WC_REM_ACCESS_ERR);
	pair();
	carries(a);
	assert_false(fcntl(STDERR_FILENO, F_GETFL) & O_NONBLOCK);
	pthread_sigmask(SIG_BLOCK, NULL, &blocked);
	assert_false(sigismember(&blocked, SIGPIPE));
}

TEST(stderr_that_takes_nothing_does_no_harm)
{
	static void (*const rows[][2])(void) = {
		{to_pipe, fill_stderr},	      {to_pipe, close_far_end},
		{to_named_pipe, fill_stderr}, {to_named_pipe, close_far_end},
		{to_socket, fill_stderr},     {to_socket, close_far_end},
		{to_terminal, stop_terminal}, {to_terminal, close_far_end},
		{to_file, reach_size_limit},
	};
	for (size_t row = 0; row < COUNT(rows); row++) {
		spoil = rows[row][1];
		in_a_child(rows[row][0], warn_and_go_on);
	}
}

static void await_text(const char *wanted)
{
	char text[1024] = "";

	for (size_t length = 0; !strstr(text, wanted); length++)
		assert_true(length < sizeof(text) - 1 && readable(far_end, PATIENCE_MS) &&
			    read(far_end, text + length, 1) == 1);
}

static void warn_and_read(void)
{
	provoke_warning();
	await_text("there is no port 7");
}

TEST(messages_reach_every_kind_of_stream)
{
	in_a_child(to_pipe, warn_and_read);
	in_a_child(to_named_pipe, warn_and_read);
	in_a_child(to_socket, warn_and_read);
	in_a_child(to_terminal, warn_and_read);
}

static void lose_two_and_read(void)
{
	fill_stderr();
	provoke_warning();
	provoke_warning();
	for (char bytes[4096]; readable(far_end, 0);)
		assert_true(read(far_end, bytes, sizeof(bytes)) > 0);
	provoke_warning();
	await_text(" 2 messages were left out");
	await_text("there is no port 7");
}

TEST(lost_messages_are_counted)
{
	in_a_child(to_pipe, lose_two_and_read);
}

static void warn_with_sigpipe_blocked(void)
{
	sigset_t only;

	sigemptyset(&only);
	sigaddset(&only, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &only, NULL);
	close_far_end();
	provoke_warning();
	assert_int_equal(sigtimedwait(&only, NULL, &(struct timespec){0}), -1);
	raise(SIGPIPE);
	provoke_warning();
	assert_int_equal(sigtimedwait(&only, NULL, &(struct timespec){0}), SIGPIPE);
}

TEST(only_the_programs_own_sigpipe_stays_pending)
{
	in_a_child(to_pipe, warn_with_sigpipe_blocked);
}

/* ---- Threads ---- */

static cpu_set_t first_cpus;
static int first_policy;

static void pin_and_change_policy(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
	assert_int_equal(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}), 0);
}

/* A sanitizer has threads too, which keep the program's name. */
static bool is_named_by_roi(pid_t thread)
{
	char text[64];
	snprintf(text, sizeof(text), "/proc/self/task/%d/comm", thread);
	FILE *file = fopen(text, "re");
	if (!file)
		return false;
	bool named = fgets(text, sizeof(text), file) && !strstr(text, "verbs-guest");
	fclose(file);
	return named;
}

static void look_at_threads(void)
{
	int count = 0;

	pair();
	carries(a);
	DIR *threads = opendir("/proc/self/task");
	assert_non_null(threads);
	for (struct dirent *entry; (entry = readdir(threads));) {
		pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
		cpu_set_t cpus;

		if (!thread || !is_named_by_roi(thread))
			continue;
		assert_int_equal(sched_getaffinity(thread, sizeof(cpus), &cpus), 0);
		assert_true(CPU_EQUAL(&cpus, &first_cpus));
		assert_int_equal(sched_getscheduler(thread), first_policy);
		count++;
	}
	closedir(threads);
	assert_true(count >= 3);
}

/* It comes first: a child would not start again the thread that usrsctp has in its parent. */
TEST(threads_are_scheduled_as_the_process_was_at_first)
{
	assert_int_equal(sched_getaffinity(0, sizeof(first_cpus), &first_cpus), 0);
	first_policy = sched_getscheduler(0);
	in_a_child(pin_and_change_policy, look_at_threads);
}

/* The kernel refuses the command to a process that has not registered. */
TEST(membarrier_is_registered_before_the_first_post)
{
	assert_int_equal(syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0), 0);
}

/* ---- Waking ---- */

static _Thread_local bool complete_on_yield;

__attribute__((visibility("default"))) int sched_yield(void)
{
	if (complete_on_yield) {
		complete_on_yield = false;
		post(a, IBV_WR_SEND, .id = 7);
	}
	return (int)syscall(SYS_sched_yield);
}

/* A new thread, since one that has met a crowded CPU naps and does not yield. */
static void *poll_until_it_yields(void *completion)
{
	int count = 0;

	complete_on_yield = true;
	for (uint64_t start = now_ms(); complete_on_yield && now_ms() - start < PATIENCE_MS;)
		count = ibv_poll_cq(a->send_cq, 1, completion);
	return count == 1 ? completion : NULL;
}

TEST(poll_returns_what_came_while_it_gave_way)
{
	struct ibv_wc completion;
	pthread_t poller;
	void *found;

	a = make_end();
	move_to(a, IBV_QPS_ERR);
	assert_int_equal(pthread_create(&poller, NULL, poll_until_it_yields, &completion), 0);
	assert_int_equal(pthread_join(poller, &found), 0);
	assert_non_null(found);
	assert_int_equal(completion.wr_id, 7);
}

static int watch_edges(int fd)
{
	int set = epoll_create1(EPOLL_CLOEXEC);
	assert_int_equal(
		epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){.events = EPOLLIN | EPOLLET}),
		0);
	return set;
}

static void await_edge(int set)
{
	assert_int_equal(epoll_wait(set, &(struct epoll_event){0}, 1, PATIENCE_MS), 1);
}

TEST(completion_event_behind_another_gives_an_edge)
{
	pair(.channel = true);
	int set = watch_edges(a->channel->fd);
	for (int i = 0; i < 3; i++) {
		assert_int_equal(ibv_req_notify_cq(a->send_cq, 0), 0);
		post(a, IBV_WR_RDMA_WRITE, .id = i);
		await_edge(set);
		done(a, i);
	}
	for (int i = 0; i < 3; i++) {
		struct ibv_cq *cq;
		void *context;

		assert_true(readable(a->channel->fd, 0));
		assert_int_equal(ibv_get_cq_event(a->channel, &cq, &context), 0);
		ibv_ack_cq_events(cq, 1);
	}
	assert_false(readable(a->channel->fd, 0));
	close(set);
}

TEST(asynchronous_event_behind_another_gives_an_edge)
{
	struct ibv_srq *srq = make_srq(4);
	struct end *ends[3];
	int set = watch_edges(device->async_fd);

	for (size_t i = 0; i < COUNT(ends); i++) {
		ends[i] = make_end(.srq = srq);
		move_to(ends[i], IBV_QPS_ERR);
		await_edge(set);
	}
	for (size_t i = 0; i < COUNT(ends); i++)
		raised(IBV_EVENT_QP_LAST_WQE_REACHED, ends[i]->qp);
	assert_false(readable(device->async_fd, 0));
	close(set);
}

/* ---- Garbage collectors ---- */

static _Thread_local uintptr_t stack_start, stack_size;
static _Atomic unsigned interruptions, strays;

static void note_the_stack(int number)
{
	(void)number;
	interruptions++;
	/* NOLINTNEXTLINE(bugprone-signal-handler) */
	strays += (uintptr_t)__builtin_frame_address(0) - stack_start >= stack_size;
}

static void *write_while_interrupted(void *stack)
{
	struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGUSR2};
	timer_t timer;

	stack_start = (uintptr_t)((stack_t *)stack)->ss_sp;
	stack_size = ((stack_t *)stack)->ss_size;
	event._sigev_un._tid = gettid();
	assert_int_equal(timer_create(CLOCK_MONOTONIC, &event, &timer), 0);
	timer_settime(timer, 0, &(struct itimerspec){{0, 500000}, {0, 500000}}, NULL);
	while (interruptions < 200) {
		post(a, IBV_WR_RDMA_WRITE, .length = 64 * KIB);
		done(a, 0);
	}
	timer_delete(timer);
	return NULL;
}

/* A collector stops a thread with a signal, and scans from there to the top of the thread's stack. */
TEST(signal_finds_a_small_thread_on_its_own_stack)
{
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
	const size_t size = 2 * MIB;
#else
	const size_t size = (size_t)PTHREAD_STACK_MIN + 48 * KIB;
#endif
	stack_t stack = {.ss_sp = make_pages(size, PROT_READ | PROT_WRITE), .ss_size = size};
	pthread_attr_t attr;
	pthread_t thread;

	pair(.size = 64 * KIB);
	signal(SIGUSR2, note_the_stack);
	pthread_attr_init(&attr);
	pthread_attr_setstack(&attr, stack.ss_sp, size);
	assert_int_equal(pthread_create(&thread, &attr, write_while_interrupted, &stack), 0);
	pthread_join(thread, NULL);
	pthread_attr_destroy(&attr);
	landed(b, 0, a, 0, 64 * KIB);
	assert_int_equal(strays, 0);
}

MAIN(CASE(threads_are_scheduled_as_the_process_was_at_first),
     CASE(membarrier_is_registered_before_the_first_post), CASE(stderr_that_takes_nothing_does_no_harm),
     CASE(messages_reach_every_kind_of_stream), CASE(lost_messages_are_counted),
     CASE(only_the_programs_own_sigpipe_stays_pending), CASE(poll_returns_what_came_while_it_gave_way),
     CASE(completion_event_behind_another_gives_an_edge),
     CASE(asynchronous_event_behind_another_gives_an_edge),
     CASE(signal_finds_a_small_thread_on_its_own_stack))
