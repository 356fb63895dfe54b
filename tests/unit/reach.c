/* An atomic update of a word whose page may go at any moment. */
#include "base/guest/reach.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmocka.h>

static volatile sig_atomic_t signals_seen;

static uint64_t add_one(const void *context, uint64_t word)
{
	(void)context;
	return word + 1;
}

static uint64_t truncate_first(const void *fd, uint64_t word)
{
	return word + (uint64_t)ftruncate(*(const int *)fd, 0);
}

static void a_fault_is_a_failure_even_with_signals_blocked(void **state)
{
	int fd = memfd_create("word", MFD_CLOEXEC);
	uint64_t original, *word;
	sigset_t all, before, after;

	(void)state;
	assert_int_equal(ftruncate(fd, sizeof *word), 0);
	word = mmap(NULL, sizeof *word, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	*word = 41;
	assert_true(reach_word(word, add_one, NULL, &original));
	assert_int_equal(original, 41);
	assert_int_equal(*word, 42);

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, &before);
	assert_false(reach_word(word, truncate_first, &fd, &original));
	munmap(word, sizeof *word);
	assert_false(reach_word(word, add_one, NULL, &original));
	sigprocmask(SIG_SETMASK, &before, &after);
	assert_true(sigismember(&after, SIGBUS) && sigismember(&after, SIGSEGV));
	close(fd);
}

static void count_signal(int signal)
{
	(void)signal;
	signals_seen++;
}

static uint64_t signal_and_install(const void *context, uint64_t word)
{
	(void)context;
	syscall(SYS_tgkill, getpid(), gettid(), SIGBUS);
	signal(SIGSEGV, count_signal);
	return word;
}

static void the_program_keeps_its_signals_and_handlers(void **state)
{
	uint64_t word = 0, original;

	(void)state;
	signal(SIGBUS, count_signal);
	assert_true(reach_word(&word, signal_and_install, NULL, &original));
	assert_int_equal(signals_seen, 1);
	(void)raise(SIGBUS);
	(void)raise(SIGSEGV);
	assert_int_equal(signals_seen, 3);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_fault_is_a_failure_even_with_signals_blocked),
		cmocka_unit_test(the_program_keeps_its_signals_and_handlers),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
