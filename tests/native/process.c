/* A native program's ways with its process: closing and replacing descriptors, and leaving. */
#include "support.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NUMBERS = 64, EXIT_LAST = 42 };

static void start_afresh(void)
{
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	alarm(3 * PATIENCE_MS / 1000);
	assert_int_equal(open_device(NULL), 0);
}

static void carry(struct pair *pair)
{
	post_receive(&pair->b, end_sge(&pair->b, 0, 8));
	assert_int_equal(transfer(&pair->a, ROI_OP_SEND, end_sge(&pair->a, 0, 8), 0, 0), ROI_WC_OK);
	assert_int_equal(next_completion(pair->b.cq).status, ROI_WC_OK);
}

static int close_and_replace(void)
{
	struct pair before, after;
	struct stat status;

	start_afresh();
	pair_open(&before, ROI_QP_RC);
	closefrom(3);
	carry(&before);

	int file = memfd_create("the program's", 0);

	for (int fd = 3; fd < NUMBERS; fd++)
		assert_int_equal(dup2(file, fd), fd);
	carry(&before);
	pair_open(&after, ROI_QP_RC);
	carry(&after);
	pair_close(&before);
	pair_close(&after);
	close_device(NULL);
	for (int fd = 3; fd < NUMBERS; fd++)
		assert_true(!fstat(fd, &status) && S_ISREG(status.st_mode) && !status.st_size);
	return 0;
}

static void descriptors_survive(void **state)
{
	(void)state;
	assert_int_equal(run_in_child(close_and_replace), 0);
}

static bool is_last;

static void tell_whether_last(void)
{
	_exit(is_last ? EXIT_LAST : 1);
}

static void *outlive_main(void *main_thread)
{
	struct pair pair;

	pthread_join(*(pthread_t *)main_thread, NULL);
	pair_open(&pair, ROI_QP_RC);
	/* Nothing can prove that an exit will not come too soon, so this gives one time to show. */
	usleep(200 * 1000);
	carry(&pair);
	is_last = true;
	return NULL;
}

static int end_main_thread(void)
{
	static pthread_t main_thread, other;

	start_afresh();
	atexit(tell_whether_last);
	main_thread = pthread_self();
	pthread_create(&other, NULL, outlive_main, &main_thread);
	pthread_exit(NULL);
}

static void process_ends_with_the_programs_last_thread(void **state)
{
	(void)state;
	assert_int_equal(WEXITSTATUS(run_in_child(end_main_thread)), EXIT_LAST);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(descriptors_survive),
		cmocka_unit_test(process_ends_with_the_programs_last_thread),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
