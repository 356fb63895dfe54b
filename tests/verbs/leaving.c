/* A process that leaves by another way than exit() still gives its peers what they are owed. */
#include "fixture/fixture.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/time.h>

enum { ROUNDS = 3, MESSAGES = 8 };

static char *const true_command[] = {"/bin/true", NULL};

static void by_exit(void)
{
	_exit(0);
}

static void by_quick_exit(void)
{
	quick_exit(0);
}

static void by_syscall(void)
{
	syscall(SYS_exit_group, 0);
}

static void by_execv(void)
{
	execv(*true_command, true_command);
}

static void by_execlp(void)
{
	execlp("true", "true", NULL);
}

static void by_fexecve(void)
{
	fexecve(open(*true_command, O_PATH), true_command, environ);
}

static void by_execveat(void)
{
	execveat(AT_FDCWD, *true_command, true_command, environ, 0);
}

static void exit_on_signal(int number)
{
	(void)number;
	_Exit(0);
}

static void by_signal_handler(void)
{
	signal(SIGUSR1, exit_on_signal);
	raise(SIGUSR1);
	/* ThreadSanitizer puts the handler off until an atomic operation. */
	for (atomic_uint spins = 0;;)
		spins++;
}

static void (*leave)(void);

/* A program that polls and answers at once has its acknowledgements and posts held back. */
static void answer(int count)
{
	for (int i = 0; i < count; i++) {
		receive(b);
		post(b, IBV_WR_SEND, .unsignalled = true);
		struct ibv_wc completion;
		for (uint64_t start = now_ms(); !ibv_poll_cq(b->receive_cq, 1, &completion);)
			check(now_ms() - start < PATIENCE_MS, "no message came");
	}
}

static void ask(int count)
{
	for (int i = 0; i < count; i++) {
		receive(a);
		received(a, 0, 0);
		post(a, IBV_WR_SEND);
		done(a, 0);
	}
}

static void receive_and_leave(void)
{
	answer(MESSAGES);
	leave();
	abort();
}

static void post_and_leave(void)
{
	answer(MESSAGES);
	meet();
	for (int i = 0; i < 100; i++)
		ibv_poll_cq(b->send_cq, 1, &(struct ibv_wc){0});
	for (int i = 0; i < MESSAGES; i++)
		post(b, IBV_WR_SEND, .unsignalled = true);
	leave();
	abort();
}

static void nothing_is_lost(void)
{
	for (int round = 0; round < ROUNDS; round++) {
		pair_across(receive_and_leave);
		ask(MESSAGES);
		child_succeeds();
		start_over();

		pair_across(post_and_leave);
		ask(MESSAGES);
		for (int i = 0; i < MESSAGES; i++)
			receive(a);
		meet();
		for (int i = 0; i < MESSAGES; i++)
			received(a, 0, 0);
		child_succeeds();
		start_over();
	}
}

#define LEAVING(way)               \
	TEST(leaving_##way)        \
	{                          \
		leave = way;       \
		nothing_is_lost(); \
	}
LEAVING(by_exit)
LEAVING(by_quick_exit)
LEAVING(by_syscall)
LEAVING(by_execv)
LEAVING(by_execlp)
LEAVING(by_fexecve)
LEAVING(by_execveat)
LEAVING(by_signal_handler)

static void fail_to_exec(void)
{
	answer(MESSAGES);
	assert_int_equal(execv("/dev/null", true_command), -1);
	assert_int_equal(errno, EACCES);
	answer(MESSAGES);
}

TEST(program_goes_on_after_a_failed_exec)
{
	pair_across(fail_to_exec);
	ask(2 * MESSAGES);
	child_succeeds();
}

static void work_until_signal(void)
{
	signal(SIGALRM, exit_on_signal);
	setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 20000}, NULL);
	for (;;) {
		post(b, IBV_WR_RDMA_READ);
		while (!ibv_poll_cq(b->send_cq, 1, &(struct ibv_wc){0}))
			;
	}
}

TEST(signal_handler_leaves_from_inside_a_verb)
{
	for (int round = 0; round < ROUNDS; round++) {
		pair_across(work_until_signal);
		child_succeeds();
		start_over();
	}
}

MAIN(CASE(leaving_by_exit), CASE(leaving_by_quick_exit), CASE(leaving_by_syscall),
     CASE(leaving_by_execv), CASE(leaving_by_execlp), CASE(leaving_by_fexecve),
     CASE(leaving_by_execveat), CASE(leaving_by_signal_handler),
     CASE(program_goes_on_after_a_failed_exec), CASE(signal_handler_leaves_from_inside_a_verb))
