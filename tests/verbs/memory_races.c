/* Registered memory that another thread or a signal handler acts on at the same time. */
#include "used_memory.h"

#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Another thread, which does one thing again and again. */
static struct {
	pthread_t thread;
	void (*act)(void);
	atomic_bool stops;
	atomic_uint rounds;
	uint8_t *memory;
	int fd;
} rival;

static void *run_rival(void *unused)
{
	for (; !rival.stops; rival.rounds++)
		rival.act();
	return unused;
}

static void start_rival(void (*act)(void))
{
	rival.act = act;
	rival.stops = false;
	rival.rounds = 0;
	assert_int_equal(pthread_create(&rival.thread, NULL, run_rival, NULL), 0);
}

static void stop_rival(void)
{
	rival.stops = true;
	pthread_join(rival.thread, NULL);
}

static void fail_to_map(void)
{
	syscall(SYS_mmap, rival.memory, (size_t)SIZE, READ_WRITE, MAP_SHARED | MAP_FIXED, -1, 0L);
	usleep(1);
}

TEST(requests_succeed_during_a_call_that_fails)
{
	struct ibv_mr *mr = warm(rival.memory = make_pages(SIZE, READ_WRITE), SIZE);
	unsigned failures = 0;

	start_rival(fail_to_map);
	while (rival.rounds < 200 && !failures)
		failures += try(PEER_WRITE, mr, rival.memory, 8) != IBV_WC_SUCCESS;
	stop_rival();
	assert_int_equal(failures, 0);
}

static void cut_and_restore(void)
{
	if (!ftruncate(rival.fd, 0) && !ftruncate(rival.fd, SIZE))
		usleep(1);
}

TEST(truncation_during_an_atomic_gives_no_signal)
{
	struct sigaction before, after;

	rival.fd = memfd_create("truncated", MFD_CLOEXEC);
	assert_int_equal(ftruncate(rival.fd, SIZE), 0);
	uint8_t *memory = map(NULL, SIZE, MAP_SHARED, rival.fd);

	sigaction(SIGBUS, NULL, &before);
	for (int round = 0; round < 20; round++) {
		struct ibv_mr *mr = warm(memory, SIZE);

		start_rival(cut_and_restore);
		while (rival.rounds < 20 && try(PEER_ATOMIC, mr, memory, 8) == IBV_WC_SUCCESS)
			continue;
		stop_rival();
		start_over();
	}
	sigaction(SIGBUS, NULL, &after);
	assert_ptr_equal(after.sa_handler, before.sa_handler);
	munmap(memory, SIZE);
	close(rival.fd);
}

static atomic_uint handled, handler_failures;
static pthread_t interrupted;

static void interrupt(void)
{
	unsigned before = handled;

	pthread_kill(interrupted, SIGUSR1);
	do
		usleep(20);
	while (handled == before && !rival.stops);
}

static void start_interrupting(void (*handler)(int))
{
	handled = handler_failures = 0;
	interrupted = pthread_self();
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
	start_rival(interrupt);
}

static void protect_in_handler(int signal)
{
	int saved = errno;

	(void)signal;
	if (mprotect(rival.memory, SIZE, PROT_NONE))
		handler_failures += errno != ENOMEM;
	mprotect(rival.memory, SIZE, READ_WRITE);
	handled++;
	errno = saved;
}

TEST(signal_handler_that_protects_a_region_in_use_returns)
{
	struct ibv_mr *mr = warm(rival.memory = make_pages(SIZE, READ_WRITE), SIZE);
	unsigned failures = 0;

	start_interrupting(protect_in_handler);
	while (handled < 20 && !failures)
		failures += try(OWN_SEND, mr, rival.memory, SIZE) != IBV_WC_SUCCESS;
	stop_rival();
	assert_int_equal(failures + handler_failures, 0);
}

enum { VICTIMS = 4 };

static void replace_in_handler(int signal)
{
	int saved = errno;

	(void)signal;
	if (handled < VICTIMS)
		handler_failures += syscall(SYS_mmap, rival.memory + handled * PAGE, PAGE, READ_WRITE,
					    PRIVATE | MAP_FIXED, -1, 0L) < 0;
	handled++;
	errno = saved;
}

TEST(signal_handler_that_interrupts_a_watched_call_is_watched)
{
	for (int round = 0; round < 8; round++) {
		uint8_t *memory = rival.memory = make_pages(VICTIMS * PAGE, READ_WRITE);
		uint8_t *other = make_pages(PAGE, READ_WRITE);
		struct ibv_mr *mr = warm(memory, VICTIMS * PAGE);

		for (int i = 0; i < 200; i++)
			make_mr(pd, other, PAGE, 0);
		start_interrupting(replace_in_handler);
		/* Each goes through those regions under a lock, and affects none. */
		while (handled < VICTIMS)
			syscall(SYS_mprotect, other, PAGE, PROT_READ);
		stop_rival();
		assert_int_equal(handler_failures, 0);
		assert_int_equal(try(PEER_WRITE, mr, memory + round % VICTIMS * PAGE, 8),
				 IBV_WC_REM_ACCESS_ERR);
		start_over();
	}
}

static void register_once(void)
{
	ibv_dereg_mr(ibv_reg_mr(pd, rival.memory, 1, 0));
}

static int ignore_object(struct dl_phdr_info *object, size_t size, void *unused)
{
	(void)object, (void)size, (void)unused;
	return 0;
}

/* The loader is asked about memory that is a library's. */
TEST(child_of_a_fork_during_registration_can_use_the_loader)
{
	int status = 0;

	pair();
	rival.memory = (uint8_t *)strerrordesc_np(ENOENT);
	start_rival(register_once);
	for (int i = 0; i < 50 && !status; i++) {
		pid_t child = fork();

		if (!child) {
			signal(SIGALRM, SIG_DFL);
			alarm(20);
			_exit(dl_iterate_phdr(ignore_object, NULL));
		}
		waitpid(child, &status, 0);
	}
	stop_rival();
	assert_int_equal(status, 0);
}

MAIN(CASE(requests_succeed_during_a_call_that_fails), CASE(truncation_during_an_atomic_gives_no_signal),
     CASE(signal_handler_that_protects_a_region_in_use_returns),
     CASE(signal_handler_that_interrupts_a_watched_call_is_watched),
     CASE(child_of_a_fork_during_registration_can_use_the_loader))
